"""Runs a command with the installed service's user, groups, devices and sandbox."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from edge.app.config import Config, load_config
from edge.app.default_paths import DEFAULT_CONFIG
from edge.core.errors import InputError

SERVICE_PYTHON = "/opt/flawd/bin/python"
TIMEOUT_S = 120
# These settings control how the daemon is started and supervised, not its permissions.
# RuntimeDirectory is excluded because systemd would delete it when the command exits.
_NON_SANDBOX_PREFIXES = (
    "Exec", "Type", "Restart", "Watchdog", "Timeout", "Notify", "Standard", "RuntimeDirectory",
)  # fmt: skip


def is_service_config(settings: Config) -> bool:
    """Return whether `settings` belongs to the installed service, rather than a trial setup."""
    if not (Path("/run/systemd/system").is_dir() and Path(SERVICE_PYTHON).exists()):
        return False
    try:
        return load_config(DEFAULT_CONFIG).state == settings.state
    except InputError:
        return False


def can_run_as_service(settings: Config) -> bool:
    return os.geteuid() == 0 and is_service_config(settings)


def parse_sandbox_settings(unit_text: str) -> list[str]:
    """Return the sandbox settings of a unit and its drop-ins, in order: later ones override."""
    lines = (line.strip() for line in unit_text.splitlines())
    text = "\n".join(line for line in lines if not line.startswith(("#", ";")))
    section, settings = "", []
    for line in text.replace("\\\n", " ").splitlines():
        name, separator, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif section == "[Service]" and separator and not name.startswith(_NON_SANDBOX_PREFIXES):
            settings.append(f"{name.strip()}={value.strip()}")
    return settings


def run_subprocess(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Run `command` in /, so that an `edge` directory in the user's cwd is not imported."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            cwd="/",
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"timed out after {TIMEOUT_S} s")
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]}: {error.strerror}")


def run_as_service(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Run `command` in a transient unit, which neither needs nor disturbs a running daemon."""
    cat_process = run_subprocess(["systemctl", "cat", "flawd.service"])
    if cat_process.returncode:
        return cat_process
    settings = [*parse_sandbox_settings(cat_process.stdout), f"RuntimeMaxSec={TIMEOUT_S}"]
    properties = [f"--property={setting}" for setting in settings]
    return run_subprocess(
        ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", *properties, *command]
    )
