"""Guarded import of ONNX Runtime, which aborts the process on Arm when cores are offline."""

from __future__ import annotations

import importlib
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from edge.core.errors import EngineError

CPU_SYSFS = Path("/sys/devices/system/cpu")
PROBE_TIMEOUT_S = 60  # normally under 1 s, but longer with a cold disk cache under load
PROBE_GRAPH = bytes.fromhex(  # y = Relu(x), for one float
    "08093a330a0c0a0178120179220452656c751201675a0f0a0178120a0a0808011204"
    "0a020801620f0a0179120a0a08080112040a02080142040a001013"
)
# Some releases abort on import, others on the first session. Core dumps are disabled.
PROBE_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime
onnxruntime.disable_telemetry_events()
onnxruntime.InferenceSession(sys.stdin.buffer.read(), providers=["CPUExecutionProvider"])
"""


@dataclass(frozen=True)
class CoreCounts:
    online: int
    present: int

    @property
    def has_offline_cores(self) -> bool:
        return self.online < self.present


@dataclass(frozen=True)
class LoadFailure:
    reason: str
    is_caused_by_offline_cores: bool = False


def count_cores(cpu_list: str) -> int:
    """Return the number of cores in a sysfs CPU list such as "0-3,6,8-11"."""
    ranges = [bounds.split("-") for bounds in cpu_list.split(",")]
    return sum(int(bounds[-1]) - int(bounds[0]) + 1 for bounds in ranges)


def read_core_counts() -> CoreCounts | None:
    try:
        return CoreCounts(
            online=count_cores((CPU_SYSFS / "online").read_text()),
            present=count_cores((CPU_SYSFS / "present").read_text()),
        )
    except (OSError, ValueError):
        return None


def probe_onnx_runtime(cores: CoreCounts | None) -> LoadFailure | None:
    """Start ONNX Runtime in a child process, and return its failure or None."""
    command = [sys.executable, "-c", PROBE_SCRIPT]
    try:
        child = subprocess.run(
            command, input=PROBE_GRAPH, capture_output=True, timeout=PROBE_TIMEOUT_S, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(f"the ONNX Runtime probe failed: {type(error).__name__}") from error
    if child.returncode == 0:
        return None
    if child.returncode > 0:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return LoadFailure(f"ONNX Runtime does not load: {last_line}")
    reason = f"ONNX Runtime crashes as it starts ({signal.strsignal(-child.returncode)})"
    if cores is not None and cores.has_offline_cores:
        core_summary = f"{cores.online} of {cores.present} cores online"
        return LoadFailure(f"{reason}, with only {core_summary}", is_caused_by_offline_cores=True)
    return LoadFailure(reason)


# The result is cached per core count, which changes with the power mode.
_probe_once = cache(probe_onnx_runtime)


def load_onnx_runtime() -> Any:
    """Import and return onnxruntime, or raise EngineError.

    The probe takes as long as a short scan, so it runs only if cores may be offline.
    """
    cores = read_core_counts()
    may_abort = cores is None or cores.has_offline_cores
    if may_abort and (failure := _probe_once(cores)):
        raise EngineError(failure.reason)
    try:
        return importlib.import_module("onnxruntime")
    except (ImportError, OSError) as error:
        raise EngineError(f"ONNX Runtime does not load: {error}") from error
