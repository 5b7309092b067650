import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from calib.harness import DaemonProcess
from edge.app.config import load_config
from edge.bundle import self_test
from edge.bundle.archive import BUILT_IN, load_built_in_bundle
from edge.bundle.self_test import SelfTest, read_failures, run_self_test
from edge.bundle.slots import Slot
from edge.core.errors import EngineError
from edge.daemon.engine_loader import EngineLoader
from testkit.fake_cuda import create_fake_cuda_site
from tests.edge.engine.conftest import fake_cuda_device

__all__ = ["fake_cuda_device"]

ROOT = Path(__file__).parents[3]
WHEEL = load_built_in_bundle("wheel")
# Runs `statement` in place of the INT8 build. No core file is written.
FAULT_IN_INT8_BUILD = """
import ctypes, os, resource, signal, time
from edge.engine import plan_cache as plans
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
build_plan = plans.build_plan
def build_or_crash(graph, *arguments):
    if b"QuantizeLinear" in graph:
        {statement}
    return build_plan(graph, *arguments)
plans.build_plan = build_or_crash
"""
# The plan has been cached by the time the engine runs.
ABORT_IN_INT8_INFERENCE = """
import os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
verify = detector.BundleDetector.verify_golden_frames
def verify_or_abort(self, *arguments):
    if self.graph.precision == "int8":
        os.abort()
    verify(self, *arguments)
detector.BundleDetector.verify_golden_frames = verify_or_abort
"""
# This imitates the OOM killer, which kills the process with the highest score.
OUT_OF_MEMORY = """
import os, pathlib, signal
from edge.bundle import detector
def kill_on_max_oom_score(*_):
    if pathlib.Path("/proc/self/oom_score_adj").read_text() == "1000\\n":
        os.kill(os.getpid(), signal.SIGKILL)
detector.BundleDetector.verify_golden_frames = kill_on_max_oom_score
"""


def test_built_in_bundle_needs_no_trust_store(tmp_path):
    result = run_self_test(SelfTest(BUILT_IN / "wheel.bundle", None, "cpu", tmp_path, ()))
    assert set(result.ms_per_image) == {"cpu-int8", "cpu-fp32"}


def test_other_bundle_requires_trust_store(tmp_path):
    copy_path = tmp_path / "wheel.bundle"
    shutil.copy(BUILT_IN / "wheel.bundle", copy_path)
    with pytest.raises(EngineError, match="only a built-in bundle"):
        run_self_test(SelfTest(copy_path, None, "cpu", tmp_path, ()))


def test_child_has_max_oom_score_and_kill_is_reported(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OUT_OF_MEMORY)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    with pytest.raises(EngineError, match=r"was killed, .* out of memory"):
        run_self_test(SelfTest(BUILT_IN / "wheel.bundle", None, "cpu", tmp_path, ()))
    assert read_failures(WHEEL, tmp_path) == {}, "the daemon must still find a graph to start on"


@pytest.fixture
def patch_children(fake_cuda_device, tmp_path, monkeypatch):
    """Return a function that gives child processes the fake device, its plans and `code`."""

    def install_site(code=""):
        site = create_fake_cuda_site(fake_cuda_device._source_directory, code)
        monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{ROOT}")
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    return install_site


@pytest.fixture
def loader(tmp_path):
    return EngineLoader(
        load_config(DaemonProcess(tmp_path, instrument="avicon31", backend="tensorrt").config_path)
    )


@pytest.mark.parametrize(
    ("statement", "backend", "reason", "expected"),
    [
        ("ctypes.string_at(0)", "auto", "signal 11", {"tensorrt-fp16", "cpu-int8", "cpu-fp32"}),
        ("os.kill(os.getpid(), signal.SIGKILL)", "tensorrt", "killed", {"tensorrt-fp16"}),
        ("os._exit(0)", "tensorrt", "status 0", {"tensorrt-fp16"}),
    ],
)
def test_crash_in_the_int8_build_leaves_the_other_graphs(
    patch_children, tmp_path, monkeypatch, statement, backend, reason, expected
):
    monkeypatch.setattr("edge.bundle.detector.has_gpu", lambda: True)
    patch_children(FAULT_IN_INT8_BUILD.format(statement=statement))
    result = run_self_test(SelfTest(BUILT_IN / "wheel.bundle", None, backend, tmp_path, ()))
    assert (set(result.ms_per_image), result.fastest_graph) == (expected, "tensorrt-fp16")
    assert list(result.skipped_graphs) == ["tensorrt-int8"]
    assert reason in result.skipped_graphs["tensorrt-int8"]


def test_timeout_in_the_int8_build_leaves_fp16(patch_children, tmp_path, monkeypatch):
    run_child, timeout_s = self_test._run_child, self_test.TIMEOUT_S

    def run_with_short_int8_timeout(request, graph):
        monkeypatch.setattr(self_test, "TIMEOUT_S", 2 if graph.precision == "int8" else timeout_s)
        return run_child(request, graph)

    monkeypatch.setattr(self_test, "_run_child", run_with_short_int8_timeout)
    patch_children(FAULT_IN_INT8_BUILD.format(statement="time.sleep(600)"))
    result = run_self_test(SelfTest(BUILT_IN / "wheel.bundle", None, "tensorrt", tmp_path, ()))
    assert list(result.ms_per_image) == ["tensorrt-fp16"]
    assert "timed out after 2 s" in read_failures(WHEEL, tmp_path)["tensorrt-int8"]


def test_daemon_never_builds_the_graph_that_crashed_a_child(
    fake_cuda_device, patch_children, loader
):
    patch_children(FAULT_IN_INT8_BUILD.format(statement="os.abort()"))
    fake_cuda_device.enqueue_error = (
        # FP16 passes in the child process, and then fails in this one.
        "out of memory"
    )
    with pytest.raises(EngineError, match="tensorrt-int8: self-test crashed with signal 6"):
        loader.prepare_gpu_engine(Slot())
    assert fake_cuda_device.build_count == 0


def test_graph_that_crashed_is_not_loaded_until_it_passes_a_self_test(patch_children, loader):
    def get_loaded_graph():
        with closing(loader.load_slot(Slot(), "tensorrt")) as detector:
            return detector.name

    patch_children(ABORT_IN_INT8_INFERENCE)
    loader.prepare_gpu_engine(Slot()).detector.close()
    assert len(list(loader.slots.plan_directory.glob("*.plan"))) == 2
    assert get_loaded_graph() == "tensorrt-fp16"
    patch_children()
    loader.prepare_gpu_engine(Slot()).detector.close()
    assert get_loaded_graph() == "tensorrt-int8"


def test_graph_whose_self_test_was_interrupted_is_not_loaded(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(self_test, "_run_child", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_self_test(SelfTest(BUILT_IN / "wheel.bundle", None, "tensorrt", tmp_path, ()))
    assert list(read_failures(WHEEL, tmp_path)) == ["tensorrt-int8"]
