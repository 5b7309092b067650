"""Handling of an ONNX Runtime that aborts. bench.aarch64 tests the real library."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.harness import DaemonProcess
from edge.app.config import load_config
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.errors import EngineError
from edge.diagnostics import cpu
from edge.engine import onnx_loader
from testkit.cli_runner import run_cli_process

ABORTS_ON_IMPORT = "import os; os.abort()"
ABORTS_IN_A_SESSION = """
import os
disable_telemetry_events = lambda: None
InferenceSession = lambda *_, **__: os.abort()
"""
POWER_MODES = """
# < POWER_MODEL ID=2 NAME=an_example >
< POWER_MODEL ID=0 NAME=MAXN >
< POWER_MODEL ID=2 NAME=MODE_30W >
"""


@pytest.fixture
def configure_machine(tmp_path, monkeypatch):
    """Return a function that sets the online cores, of 12, and child processes' onnxruntime."""

    def configure_cores(online, library=None):
        (tmp_path / "present").write_text("0-11\n")
        (tmp_path / "online").write_text(f"{online}\n")
        monkeypatch.setattr(onnx_loader, "CPU_SYSFS", tmp_path)
        if library:
            (tmp_path / "onnxruntime.py").write_text(library)
            monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    onnx_loader._probe_once.cache_clear()
    yield configure_cores
    onnx_loader._probe_once.cache_clear()


def get_cpu_engine_name():
    with closing(open_detector(load_built_in_bundle("wheel"), "cpu")) as detector:
        return detector.name


@given(st.sets(st.integers(0, 40), min_size=1))
def test_count_cores_parses_cpu_list(cores):
    range_starts = sorted(core for core in cores if core - 1 not in cores)
    range_ends = sorted(core for core in cores if core + 1 not in cores)
    ranges = [
        f"{start}-{end}" if start < end else f"{start}"
        for start, end in zip(range_starts, range_ends, strict=True)
    ]
    assert onnx_loader.count_cores(",".join(ranges) + "\n") == len(cores)


@pytest.mark.parametrize("library", [ABORTS_ON_IMPORT, ABORTS_IN_A_SESSION], ids=["import", "use"])
def test_abort_with_offline_cores_raises_engine_error(configure_machine, library):
    configure_machine("0-7", library)
    with pytest.raises(EngineError, match=r"crashes as it starts \(Aborted\), with only 8 of 12"):
        get_cpu_engine_name()
    assert onnx_loader._probe_once.cache_info().misses == 1


def test_unreadable_cpu_list_triggers_probe(configure_machine):
    configure_machine("", ABORTS_ON_IMPORT)
    with pytest.raises(EngineError, match="crashes as it starts"):
        get_cpu_engine_name()


@pytest.mark.parametrize(("online", "probe_count"), [("0-11", 0), ("0-3,8-11", 1)])
def test_probe_runs_only_with_offline_cores(configure_machine, online, probe_count):
    configure_machine(online)
    assert (get_cpu_engine_name(), onnx_loader._probe_once.cache_info().misses) == (
        "cpu-int8",
        probe_count,
    )


def test_missing_library_raises_engine_error(configure_machine, monkeypatch):
    configure_machine("0-11")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(EngineError, match="ONNX Runtime does not load"):
        get_cpu_engine_name()


def test_gpu_backend_does_not_open_cpu_engine(fake_cuda_device, tmp_path, monkeypatch):
    def fail_on_open(graph):
        raise AssertionError("the GPU path must not open the CPU engine")

    monkeypatch.setattr("edge.bundle.detector.has_gpu", lambda: True)
    monkeypatch.setattr("edge.bundle.detector.CpuEngine", fail_on_open)
    with closing(open_detector(load_built_in_bundle("wheel"), "auto", tmp_path)) as detector:
        assert detector.name == "tensorrt-int8"


@pytest.mark.slow
def test_commands_without_inference_do_not_import_onnx_runtime(configure_machine, tmp_path):
    configure_machine("0-11", ABORTS_ON_IMPORT)
    config = DaemonProcess(tmp_path, instrument="avicon31", backend="cpu").config_path
    assert "doctor" in run_cli_process("--help").stdout
    assert run_cli_process("status", "--config", config, check=False).returncode == 2
    process = run_cli_process("doctor", "--json", "--config", config, check=False)
    (check,) = [
        entry
        for entry in json.loads(process.stdout)["checks"]
        if entry["part"] == cpu.COMPONENT_NAME
    ]
    assert (process.returncode, check["level"], "Aborted" in check["found"]) == (1, "fault", True)


@pytest.mark.parametrize(
    ("backend", "has_gpu", "level"),
    [("auto", True, "note"), ("auto", False, "fault"), ("cpu", True, "fault")],
)
def test_doctor_reports_offline_cores_and_power_mode(
    configure_machine, tmp_path, monkeypatch, backend, has_gpu, level
):
    configure_machine("0-7", ABORTS_ON_IMPORT)
    monkeypatch.setattr(cpu, "has_gpu", lambda: has_gpu)
    for name, text in {"POWER_STATUS": "pmode:0002 fmode:cool", "POWER_MODES": POWER_MODES}.items():
        Path(tmp_path, name).write_text(text)
        monkeypatch.setattr(cpu, name, tmp_path / name)
    check = cpu.check_cpu_engine(
        load_config(DaemonProcess(tmp_path, instrument="avicon31", backend=backend).config_path)
    )
    assert "8 of 12 cores online, in power mode 2 (MODE_30W)" in check.found
    assert (check.level, "nvpmodel" in check.fix) == (level, True)


def test_doctor_reports_import_error_as_install_fault(configure_machine, tmp_path):
    configure_machine("0-7", "raise ImportError('no libstdc++')")
    check = cpu.check_cpu_engine(
        load_config(DaemonProcess(tmp_path, instrument="avicon31").config_path)
    )
    assert ("no libstdc++" in check.found, check.fix.startswith("reinstall")) == (True, True)


def test_doctor_accepts_offline_cores_if_library_loads(configure_machine, tmp_path):
    configure_machine("0-7")
    assert (
        cpu.check_cpu_engine(
            load_config(DaemonProcess(tmp_path, instrument="avicon31").config_path)
        ).level
        == "ok"
    )


@pytest.mark.parametrize(
    "program",
    [
        "import export.graphs.calibration",
        "import edge.engine.onnx_loader as o; o.load_onnx_runtime()",
    ],
)
@pytest.mark.slow
def test_onnx_runtime_writes_no_telemetry_files(tmp_path, program):
    subprocess.run([sys.executable, "-c", program], env={"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.rglob("*"))
