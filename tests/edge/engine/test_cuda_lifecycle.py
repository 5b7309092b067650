"""The TensorRT engine's lifecycle under driver, GPU and library failures."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from edge.bundle import detector as detector_module
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.errors import EngineError
from edge.engine import plan_cache
from edge.engine.cuda import Gpu
from edge.engine.stream_context import StreamContext
from edge.engine.tensorrt_engine import TensorRtEngine
from edge.engine.tensorrt_loader import create_tensorrt_error, is_rtx, load_tensorrt
from testkit.fake_cuda import create_fake_cuda_site

ROOT = Path(__file__).parents[3]
WHEEL = load_built_in_bundle("wheel")
GRAPH = WHEEL.read("tensorrt-fp16.onnx")
MAX_BATCH_SIZE = next(graph.batch for graph in WHEEL.manifest.graphs if graph.precision == "fp16")
OPEN_AND_CLOSE_SCRIPT = """
import pathlib, sys
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
bundle = load_built_in_bundle("wheel")
open_detector(bundle, "tensorrt", pathlib.Path(sys.argv[1]), "tensorrt-fp16").close()
"""


def open_fp16_detector(cache_directory, **options):
    return closing(open_detector(WHEEL, "tensorrt", cache_directory, "tensorrt-fp16", **options))


def run_python(code, *arguments, path=()):
    directories = [*path, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, directories))}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_engine_from_another_thread_survives_closing_its_predecessor(cuda_device, tmp_path):
    def open_gpu_detector():
        return open_detector(WHEEL, "tensorrt", tmp_path, "tensorrt-fp16")

    old_detector = open_gpu_detector()
    with ThreadPoolExecutor(1) as executor:
        new_detector = executor.submit(open_gpu_detector).result()
    old_detector.close()
    del old_detector
    Gpu()  # `flawd doctor` creates and discards one
    gc.collect()
    with closing(new_detector):
        assert any(len(boxes) for boxes in new_detector.detect_boxes(WHEEL.read_golden_frames()))
    assert cuda_device is True or (cuda_device.context_count, cuda_device.detach_count) == (1, 0)


def test_context_is_not_detached_at_process_exit(fake_cuda_device, tmp_path):
    report_detach = (
        "device.record_detach = lambda write=__import__('os').write: write(2, b'cuCtxDetach')"
    )
    site = create_fake_cuda_site(tmp_path / "site", report_detach)
    process = run_python(OPEN_AND_CLOSE_SCRIPT, tmp_path, path=[site])
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.gpu
@pytest.mark.slow
def test_process_exits_cleanly_after_using_real_gpu(tmp_path):
    if not detector_module.has_gpu():
        pytest.skip("no NVIDIA GPU")
    process = run_python(OPEN_AND_CLOSE_SCRIPT, tmp_path)
    assert (process.returncode, "PyCUDA" in process.stderr) == (0, False), process.stderr


@pytest.mark.parametrize("stage", ["begin", "enqueue", "end", "instantiate"])
def test_capture_failure_falls_back_to_plain_enqueue(fake_cuda_device, tmp_path, caplog, stage):
    fake_cuda_device.capture_failure_stage = stage
    with open_fp16_detector(tmp_path) as detector:
        assert (detector.name, detector.engine.uses_cuda_graphs) == ("tensorrt-fp16", False)
    assert caplog.text.count("plain enqueue") == 1
    assert (
        fake_cuda_device.graph_launch_count,
        fake_cuda_device.memory,
        fake_cuda_device.graphs,
    ) == (
        0,
        {},
        {},
    )


def test_plain_enqueue_after_failed_capture_matches_cuda_graph(cuda_device, tmp_path, monkeypatch):
    images = WHEEL.read_golden_frames() * 9
    with open_fp16_detector(tmp_path) as detector:
        assert detector.engine.uses_cuda_graphs
        expected = detector.engine.infer_batch(images)
    enqueue = StreamContext._enqueue_inference

    def enqueue_and_wait(stream_context):
        enqueue(stream_context)
        stream_context.synchronize_stream()  # which CUDA forbids during a capture

    with monkeypatch.context() as patch:
        patch.setattr(StreamContext, "_enqueue_inference", enqueue_and_wait)
        detector = open_detector(WHEEL, "tensorrt", tmp_path, "tensorrt-fp16")
    with closing(detector):
        assert not detector.engine.uses_cuda_graphs
        scores = detector.engine.infer_batch(images)[..., 4]
    np.testing.assert_allclose(scores, expected[..., 4], atol=1e-3)


def test_builder_config_limits_workspace_and_requires_user_allocation(fake_cuda_device):
    trt, logger = load_tensorrt()
    config = plan_cache._create_builder_config(trt.Builder(logger), for_turing=False)
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 1 << 30
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)


def test_build_error_includes_tensorrt_log_once(fake_cuda_device, monkeypatch):
    monkeypatch.setattr(plan_cache, "WORKSPACE_BYTES", 1)
    with pytest.raises(EngineError, match=r"could not build the graph: .*within workspace limit"):
        plan_cache.build_plan(GRAPH)
    assert str(create_tensorrt_error("something else")) == "something else"


@pytest.mark.slow
def test_rejected_plan_error_includes_tensorrt_log(request, monkeypatch, tmp_path):
    runtime = load_tensorrt()[0].Runtime
    request.getfixturevalue("fake_cuda_device")
    monkeypatch.setattr(load_tensorrt()[0], "Runtime", runtime)
    prebuilt = {plan_cache.format_plan_name(GRAPH, plan_cache.PORTABLE_DEVICE_KEY): b"junk" * 100}
    with pytest.raises(EngineError, match=r"no plan has been built .*magicTag"):
        TensorRtEngine(GRAPH, plan_cache.PlanCache(tmp_path), prebuilt, allow_build=False)


def test_enqueue_error_includes_tensorrt_log(fake_cuda_device, tmp_path):
    fake_cuda_device.enqueue_error = "Cuda Runtime (out of memory)"
    with pytest.raises(EngineError, match=r"could not run the engine: Cuda Runtime \(out of mem"):
        open_fp16_detector(tmp_path)
    assert not fake_cuda_device.memory


def test_gpu_failure_during_close_still_falls_back_to_cpu(
    fake_cuda_device, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(detector_module, "has_gpu", lambda: True)
    fake_cuda_device.is_broken = True
    with closing(open_detector(WHEEL, "auto", tmp_path)) as detector:
        assert detector.name == "cpu-int8"
    assert "cuGraphLaunch failed" in caplog.text
    assert not fake_cuda_device.memory


def test_turing_gpu_skips_portable_plan_and_builds_a_new_one(fake_cuda_device, tmp_path):
    name = plan_cache.format_plan_name(GRAPH, plan_cache.PORTABLE_DEVICE_KEY, MAX_BATCH_SIZE)
    prebuilt, cache = (
        {name: plan_cache.build_plan(GRAPH, MAX_BATCH_SIZE)},
        plan_cache.PlanCache(tmp_path),
    )
    open_engine = partial(TensorRtEngine, GRAPH, cache, prebuilt, max_batch_size=MAX_BATCH_SIZE)
    open_engine(allow_build=False).close()
    fake_cuda_device.capability = plan_cache.TURING_COMPUTE_CAPABILITY
    with pytest.raises(EngineError, match=r"compute capability 7\.5"):
        open_engine(allow_build=False)
    assert fake_cuda_device.build_count == 1
    open_engine().close()
    with open_fp16_detector(tmp_path, allow_build=False) as detector:
        assert (detector.name, fake_cuda_device.build_count) == ("tensorrt-fp16", 2)


def test_driver_change_recompiles_kernels_once(fake_cuda_device, tmp_path):
    def count_compilations():
        initial_count = fake_cuda_device.compilation_count
        with open_fp16_detector(tmp_path):
            return fake_cuda_device.compilation_count - initial_count

    assert [count_compilations(), count_compilations()] == [1, 0]
    fake_cuda_device.driver_version = b"590"
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_rejected_kernel_cache_is_replaced(cuda_device, tmp_path):
    if not is_rtx():
        pytest.skip("only TensorRT-RTX has a kernel cache")
    cache, name = (
        plan_cache.PlanCache(tmp_path),
        f"{plan_cache.format_plan_name(GRAPH, Gpu().device_key)}.kernels",
    )
    stale_kernels = b"stale" * 100
    cache.put(name, stale_kernels)
    TensorRtEngine(GRAPH, cache, {}).close()
    assert cache.get(name) not in (None, stale_kernels)
