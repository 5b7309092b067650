"""Packs logs, diagnostics and the configuration into a zip file, with secrets redacted."""

import io
import os
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

from edge.core.errors import format_error
from edge.core.toml_config import MAX_BYTES
from edge.diagnostics.redaction import Redactor
from edge.diagnostics.sandbox import run_subprocess

LOG_LINES = 20_000
_JOURNALCTL_COMMAND = f"journalctl --no-pager --output=short-iso --lines={LOG_LINES}"
# The unit's text is omitted, because a drop-in may set secrets in the environment.
_UNIT_PROPERTIES = (
    "ActiveState,SubState,Result,NRestarts,ExecMainStatus,ActiveEnterTimestamp,MemoryCurrent,"
    "DropInPaths,User,DevicePolicy,DeviceAllow,ReadWritePaths"
)
_SYSTEM_COMMANDS = {
    "flawd.log": [f"{_JOURNALCTL_COMMAND} --unit=flawd"],
    "kernel.log": [f"{_JOURNALCTL_COMMAND} _TRANSPORT=kernel"],
    "service.txt": [f"systemctl show flawd --property={_UNIT_PROPERTIES}", "id flawd"],
    "machine.txt": [
        "uname -a",
        "cat /etc/os-release /etc/nv_tegra_release /opt/flawd/share/flawd/engine",
        "ls -l /opt/flawd /opt/flawd-previous /dev/serial/by-id /dev/dri",
        "df -h",
        "free -m",
        "nvidia-smi",
        "nvpmodel -q",
    ],
}


def _capture_output(command: list[str]) -> str:
    """Return the command line, stdout and stderr, even if `command` fails or is missing."""
    process = run_subprocess(command)
    return f"$ {' '.join(command)}\n{process.stdout}{process.stderr}\n"


def _list_packages() -> str:
    versions = sorted({f"{package.name} {package.version}\n" for package in distributions()})
    return f"Python {sys.version}\n{''.join(versions)}"


def _collect_texts(config_path: Path) -> dict[str, str]:
    """Return the redacted text of each archive member, by file name."""
    try:
        with config_path.open(encoding="utf-8-sig", errors="replace") as file:
            redactor = Redactor(file.read(MAX_BYTES))
        config_text = redactor.redacted_config
    except PermissionError:
        raise  # without sudo the archive would be almost empty
    except OSError as error:
        redactor, config_text = Redactor(""), f"{format_error(error)}\n"
    texts = {"packages.txt": _list_packages()}
    for name in ("doctor", "status"):
        command = [sys.executable, "-m", "edge", name, "--config", str(config_path.absolute())]
        texts[f"{name}.txt"] = _capture_output(command)
    for name, commands in _SYSTEM_COMMANDS.items():
        texts[name] = "".join(_capture_output(command.split()) for command in commands)
    redacted_texts = {name: redactor.redact_text(text) for name, text in texts.items()}
    return redacted_texts | {"configuration.txt": config_text}


def write_support_archive(config_path: Path, output_path: Path) -> list[str]:
    """Create `output_path`, which must not exist. Return the sorted member names."""
    texts = _collect_texts(config_path)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in texts.items():
            # A fixed date, since zip has none before 1980 and the device's clock may be wrong.
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, text.encode(errors="replace"), zipfile.ZIP_DEFLATED)
    with output_path.open("xb") as file:
        file.write(buffer.getvalue())
        file.flush()
        os.fsync(file.fileno())  # a USB drive is often removed without unmounting
    return sorted(texts)
