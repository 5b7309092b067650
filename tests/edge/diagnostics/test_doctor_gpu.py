import os
import re
import sys

import pytest

from edge.app.config import load_config
from edge.diagnostics import gpu, gpu_probe, sandbox
from edge.engine.device import is_installed_for_gpu


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An isolated installation prefix, so that this machine's packages are ignored."""
    (tmp_path / "share/flawd").mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path


def run_gpu_checks(directory, backend):
    (directory / "flawd.toml").write_text(
        f'instrument = "egt60"\nstate = "."\nbackend = "{backend}"\n'
        'link.address = "tcp-listen://127.0.0.1:7600"\n'
    )
    return {check.part: check for check in gpu.check_gpu(load_config(directory / "flawd.toml"))}


@pytest.mark.parametrize(
    ("engine", "packages", "expected"),
    [
        (None, ["tensorrt_rtx", "cuda_bindings"], False),
        ("cpu", [], False),
        ("jetpack-cu12", [], True),
        (None, ["pycuda"], True),
        ("cpu", ["pycuda"], True),
    ],
)
def test_gpu_installation_is_detected_from_engine_file_or_packages(
    environment, monkeypatch, engine, packages, expected
):
    if engine:
        (environment / "share/flawd/engine").write_text(f"{engine}\n")
    for name in packages:
        (environment / f"{name}-1.dist-info").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(environment)])
        assert is_installed_for_gpu() == expected


def test_missing_gpu_is_fault_on_gpu_installation(environment):
    (environment / "share/flawd/engine").write_text("rtx-cu13\n")
    checks = run_gpu_checks(environment, "auto")
    assert checks["CUDA"].level == "fault"
    assert gpu_probe.describe_process_identity() in checks["GPU test"].found
    assert [check.level for check in run_gpu_checks(environment, "cpu").values()] == ["note"]


def test_driver_crash_is_reported_as_fault(environment, monkeypatch):
    (environment / "pycuda").mkdir()
    (environment / "pycuda/__init__.py").write_text("import os; print('noise'); os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(environment))
    gpu_check = run_gpu_checks(environment, "tensorrt")["GPU"]
    assert (gpu_check.level, "status -6" in gpu_check.found) == ("fault", True)


@pytest.mark.parametrize(
    ("nodes", "unreadable_nodes", "expected_pattern"),
    [
        (["dri/renderD128"], [], "no NVIDIA device"),
        (["nvidia0", "nvidiactl"], [], "nvidia-uvm is not loaded"),
        (["nvmap", "nvgpu/igpu0/ctrl"], ["dri/renderD128"], "may not open .*renderD128$"),
        (["nvidia0", "nvidiactl", "nvidia-uvm"], [], "may be opened"),
    ],
)
def test_cuda_failure_reason_matches_device_nodes(
    tmp_path, monkeypatch, nodes, unreadable_nodes, expected_pattern
):
    for name in nodes + unreadable_nodes:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        # A dangling symlink is unreadable even for root.
        os.symlink(os.devnull if name in nodes else "nowhere", tmp_path / name)
    monkeypatch.setattr(gpu_probe, "DEVICES", tmp_path)
    assert re.search(expected_pattern, gpu_probe.find_cuda_failure_reason().found)


def test_sandbox_settings_are_parsed_from_unit_and_drop_ins():
    unit = """
        # /etc/systemd/system/flawd.service
        [Unit]
        After=local-fs.target
        [Service]
        Type=notify
        ExecStart=/opt/flawd/bin/flawd run
        RuntimeDirectory=flawd
        WatchdogSec=10
        User = flawd
        DeviceAllow=char-* rwm
        [Install]
        WantedBy=multi-user.target
        [Service]
        ; DeviceAllow=char-drm
        DeviceAllow=
        ReadWritePaths=/a\\
            /b
    """
    expected = ["User=flawd", "DeviceAllow=char-* rwm", "DeviceAllow=", "ReadWritePaths=/a /b"]
    assert sandbox.parse_sandbox_settings(unit) == expected
