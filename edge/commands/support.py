"""The `support` command."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from edge.app.default_paths import DEFAULT_CONFIG
from edge.commands.options import ConfigOption


def support(
    config: ConfigOption = DEFAULT_CONFIG,
    out: Annotated[Path | None, Option(help="Default: ./flawd-support-TIME.zip.")] = None,
) -> None:
    """Write logs, diagnostics and the configuration to a zip file, with secrets redacted."""
    from edge.diagnostics.support_archive import write_support_archive

    out = out or Path(time.strftime("flawd-support-%Y%m%d-%H%M%S.zip"))
    print(f"wrote {out}, with {', '.join(write_support_archive(config, out))}")
