"""Checks the GPU and its libraries in the service's sandbox. The installer also runs this."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from subprocess import CompletedProcess

from edge.app.config import Config
from edge.bundle.detector import has_gpu
from edge.diagnostics import sandbox
from edge.diagnostics.check import Check
from edge.engine.device import is_installed_for_gpu

_PROBE_ARGUMENTS = ("-m", "edge.diagnostics.gpu_probe")


def _parse_probe_output(probe: CompletedProcess[str]) -> Iterator[Check]:
    for line in probe.stdout.splitlines():
        if line.startswith('{"part"'):
            yield Check(**json.loads(line))
    if probe.returncode:
        last_error_line = probe.stderr.strip().rpartition("\n")[2]
        message = f"the GPU test exited with status {probe.returncode}: {last_error_line}"
        yield Check("GPU", "fault", message, "see `journalctl -e`, and run the installer again")


def _run_probe_as_service() -> Iterator[Check]:
    return _parse_probe_output(sandbox.run_as_service([sandbox.SERVICE_PYTHON, *_PROBE_ARGUMENTS]))


def check_gpu(settings: Config) -> Iterator[Check]:
    if settings.backend == "cpu" and is_installed_for_gpu():
        message = 'this device was installed for a GPU, but backend = "cpu"'
        yield Check("GPU", "note", message, "remove that line to use the GPU")
        return
    is_gpu_expected = settings.backend == "tensorrt" or is_installed_for_gpu() or has_gpu()
    if settings.backend == "cpu" or not is_gpu_expected:
        yield Check("GPU", "ok", "none is used: the engine runs on the CPU")
    elif sandbox.can_run_as_service(settings):
        yield from _run_probe_as_service()
    else:
        if sandbox.is_service_config(settings):
            yield Check("GPU test", "note", "it is not run as the service", "use sudo")
        yield from _parse_probe_output(sandbox.run_subprocess([sys.executable, *_PROBE_ARGUMENTS]))


if __name__ == "__main__":
    checks = list(_run_probe_as_service())
    for check in checks:
        check.print_result()
    sys.exit(any(check.level == "fault" for check in checks))
