"""A subprocess that tests the GPU, and prints one JSON check per line."""

from __future__ import annotations

import grp
import json
import os
import pwd
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from edge.core.errors import EngineError, format_error
from edge.diagnostics.check import Check
from edge.engine.cuda import Gpu
from edge.engine.tensorrt_loader import load_tensorrt

DEVICES = Path("/dev")
# The device nodes that CUDA opens on an RTX machine, on a Jetson and under WSL. A Jetson also needs
# the render nodes, but those do not indicate an NVIDIA GPU.
_GPU_NODES = ("nvidia[0-9]*", "nvidiactl", "nvidia-uvm", "nvmap", "nvgpu/*/ctrl", "dxg")
_RENDER_NODES = ("dri/renderD*",)
_REINSTALL_FIX = "run the installer again, with the engine for this device: see docs/install.md"


def _find_device_nodes(patterns: tuple[str, ...]) -> list[Path]:
    return sorted(node for pattern in patterns for node in DEVICES.glob(pattern))


def describe_process_identity() -> str:
    """Describe this process's user, groups and seccomp mode, as the kernel reports them."""
    users = {user.pw_uid: user.pw_name for user in pwd.getpwall()}
    groups = sorted(group.gr_name for group in grp.getgrall() if group.gr_gid in os.getgroups())
    has_seccomp_filter = "\nSeccomp:\t2" in Path("/proc/self/status").read_text()
    return (
        f"user {users.get(os.geteuid(), os.geteuid())}, groups {' '.join(groups) or 'none'}, "
        f"system calls {'filtered' if has_seccomp_filter else 'not filtered'}"
    )


def find_cuda_failure_reason() -> Check:
    """Return the most likely reason why CUDA fails to initialise."""
    nodes = _find_device_nodes(_GPU_NODES)
    if not nodes:
        fix = 'install the driver and restart flawd, or set backend = "cpu"'
        return Check("GPU", "fault", "no NVIDIA device is in /dev", fix)
    unreadable_nodes = [
        node for node in nodes + _find_device_nodes(_RENDER_NODES) if not os.access(node, os.R_OK)
    ]
    if unreadable_nodes:
        fix = "the user needs their groups, usually video and render; see `systemctl cat flawd` too"
        return Check("GPU", "fault", f"may not open {', '.join(map(str, unreadable_nodes))}", fix)
    if DEVICES / "nvidiactl" in nodes and not _find_device_nodes(("nvidia-uvm", "nvmap")):
        fix = "`modprobe nvidia-uvm`, and restart flawd"
        return Check("GPU", "fault", "nvidia-uvm is not loaded", fix)
    return Check("GPU", "ok", "its devices may be opened")


def run_gpu_probe() -> Iterator[Check]:
    yield Check("GPU test", "ok", f"runs as {describe_process_identity()}")
    try:
        yield Check("CUDA", "ok", Gpu().device_key)
    except EngineError as error:
        yield find_cuda_failure_reason()
        yield Check("CUDA", "fault", format_error(error), _REINSTALL_FIX)
    try:
        trt, _ = load_tensorrt()
        yield Check("TensorRT", "ok", f"{trt.__name__} {trt.__version__}")
    except EngineError as error:
        yield Check("TensorRT", "fault", format_error(error), _REINSTALL_FIX)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as result_stream:
        os.dup2(2, 1)  # NVIDIA's libraries write to the standard output
        for check in run_gpu_probe():
            print(json.dumps(asdict(check)), file=result_stream, flush=True)
