"""Reverts to the program version from before the last install."""

import os
import sys
from pathlib import Path

from edge.core.errors import InputError


def revert_installation() -> None:
    """Replace this process with the installer's revert script."""
    script = Path(sys.prefix, "share/flawd/revert")
    if not script.exists():
        raise InputError(
            "flawd was not installed by systemd/install, so there is no earlier program; "
            "for an installed service, run `sudo flawd-revert`"
        )
    os.execv(script, [str(script)])
