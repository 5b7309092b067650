"""Checks that ONNX Runtime loads, and reports Jetson power modes that prevent it."""

from __future__ import annotations

import re
from pathlib import Path

from edge.app.config import Config
from edge.bundle.detector import has_gpu
from edge.core.errors import EngineError, format_error
from edge.diagnostics.check import Check
from edge.engine.onnx_loader import LoadFailure, probe_onnx_runtime, read_core_counts

# `nvpmodel -q` reads these files. The command itself may require root.
POWER_STATUS = Path("/var/lib/nvpmodel/status")
POWER_MODES = Path("/etc/nvpmodel.conf")
COMPONENT_NAME = "CPU engine"


def _read_optional_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_power_mode() -> str | None:
    """Return a Jetson's power mode, such as "2 (MODE_30W)", or None on other machines."""
    status = re.search(r"pmode:(\d{1,9})", _read_optional_text(POWER_STATUS))
    if status is None:
        return None
    mode_id = int(status[1])
    pattern = rf"(?m)^\s*<\s*POWER_MODEL\s+ID={mode_id}\s+NAME=([^\s>]+)"
    name_match = re.search(pattern, _read_optional_text(POWER_MODES))
    return f"{mode_id} ({name_match[1]})" if name_match else str(mode_id)


def check_cpu_engine(settings: Config) -> Check:
    try:
        failure = probe_onnx_runtime(read_core_counts())
    except EngineError as error:
        failure = LoadFailure(format_error(error))
    if failure is None:
        return Check(COMPONENT_NAME, "ok", "ONNX Runtime starts")
    reason = failure.reason
    fix = "reinstall flawd with an ONNX Runtime build for this machine"
    if failure.is_caused_by_offline_cores:
        fix = (
            "switch all cores on; on a Jetson, choose a power mode that has them all, "
            "such as `sudo nvpmodel -m 0`, and reboot"
        )
        if mode := read_power_mode():
            reason = f"{reason}, in power mode {mode}"
    if settings.backend != "cpu" and has_gpu():
        return Check(
            COMPONENT_NAME, "note", f"{reason}; there is no fallback if the GPU fails", fix
        )
    return Check(COMPONENT_NAME, "fault", reason, fix)
