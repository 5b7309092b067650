"""Detection of a GPU installation, independent of the device nodes currently in /dev."""

import sys
from importlib.metadata import distributions
from pathlib import Path


def _read_installed_engine() -> str:
    """Return the engine name that systemd/install recorded in this environment."""
    try:
        return Path(sys.prefix, "share/flawd/engine").read_text(errors="replace").strip() or "cpu"
    except OSError:
        return "cpu"


def is_installed_for_gpu() -> bool:
    """Return whether the installer selected a GPU engine, or PyCUDA is installed.

    Each GPU extra installs PyCUDA. TensorRT alone does not count, because a build machine uses it
    to create plans.
    """
    return _read_installed_engine() != "cpu" or any(True for _ in distributions(name="pycuda"))
