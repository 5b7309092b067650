"""Optimization profiles: batch size selection, cache keys and the timing cache."""

from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from calib.datasets.dataset import SimulatedDataset
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import detect_with_engine
from edge.core.errors import EngineError
from edge.engine import plan_cache, tensorrt_engine
from edge.engine.onnx_engine import CpuEngine
from edge.engine.tensorrt_engine import PIPELINE_DEPTH, TensorRtEngine
from edge.engine.tensorrt_loader import load_tensorrt
from export.graphs.onnx_export import set_batch_size
from testkit.fake_cuda import ACTIVATION_BYTES_PER_IMAGE

WHEEL = load_built_in_bundle("wheel")
MODEL = onnx.load_from_string(WHEEL.read("tensorrt-fp16.onnx"))
DYNAMIC_GRAPH = set_batch_size(MODEL, None).SerializeToString()
FIXED_GRAPH = set_batch_size(MODEL, 3).SerializeToString()


@pytest.fixture(scope="module")
def images():
    return [
        sample.image
        for sample in islice(SimulatedDataset("wheel").iter_split_samples("test", 3), 52)
    ]


def open_engine(cache_directory, graph=DYNAMIC_GRAPH, max_batch_size=12, allow_build=True):
    cache = plan_cache.PlanCache(cache_directory)
    return closing(TensorRtEngine(graph, cache, {}, allow_build, max_batch_size))


def compute_log_scores(engine, images):
    return np.log(engine.infer_batch(images)[:, :32, 4].clip(1e-12))


@pytest.mark.parametrize(
    ("max_batch_size", "expected"),
    [(1, [1]), (2, [1, 2]), (4, [1, 4]), (8, [1, 4, 8]), (40, [1, 4, 8, 40])],
)
def test_batch_sizes_end_at_the_maximum(max_batch_size, expected):
    assert plan_cache.select_batch_sizes(max_batch_size) == expected


def test_results_match_images_at_all_batch_sizes(cuda_device, images, tmp_path):
    with closing(CpuEngine(WHEEL.read("cpu-fp32.onnx"))) as cpu_engine:
        expected = compute_log_scores(cpu_engine, images)
    with open_engine(tmp_path) as engine:
        assert (engine.batch_sizes, engine.uses_cuda_graphs) == ([1, 4, 8, 12], True)
        for image_count in (1, 2, 4, 5, 8, 9, 12, 13, 46, 52, 1):
            actual = compute_log_scores(engine, images[-image_count:])
            nearest = abs(actual[:, None] - expected).sum(2).argmin(1)
            assert nearest.tolist() == list(range(len(images)))[-image_count:]


@pytest.mark.parametrize(
    ("graph", "expected_by_image_count"),
    [
        (DYNAMIC_GRAPH, {1: [1], 2: [4], 8: [8], 9: [12], 13: [12, 1], 22: [12, 12]}),
        (FIXED_GRAPH, {1: [3], 3: [3], 4: [3, 3]}),
    ],
    ids=["dynamic", "fixed"],
)
def test_call_uses_the_smallest_batch_size_that_fits(
    fake_cuda_device, images, tmp_path, graph, expected_by_image_count
):
    with open_engine(tmp_path, graph) as engine:
        for image_count, expected in expected_by_image_count.items():
            fake_cuda_device.executed_batch_sizes.clear()
            assert len(engine.infer_batch(images[:image_count])) == image_count
            assert fake_cuda_device.executed_batch_sizes == expected


def test_long_call_is_pipelined_at_the_largest_batch_size(fake_cuda_device, images, tmp_path):
    with open_engine(tmp_path) as engine:
        fake_cuda_device.executed_batch_sizes.clear()
        engine.infer_batch(images)
    assert fake_cuda_device.executed_batch_sizes == [12, 12, 12, 12, 4]
    assert fake_cuda_device.max_in_flight >= PIPELINE_DEPTH


def test_result_is_not_overwritten_by_the_next_call(fake_cuda_device, images, tmp_path):
    with open_engine(tmp_path) as engine:
        result = engine.infer_batch(images[:1])
        expected = result.copy()
        engine.infer_batch(images[1:2])
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("image_count", [1, 3, 13])
def test_launch_without_output_raises_engine_error(fake_cuda_device, images, tmp_path, image_count):
    with open_engine(tmp_path) as engine:
        detect_with_engine(engine, images[:image_count], WHEEL.manifest.spec, 0.5)
        for operations in fake_cuda_device.graphs.values():
            operations.clear()
        with pytest.raises(EngineError, match="non-finite values"):
            detect_with_engine(engine, images[:image_count], WHEEL.manifest.spec, 0.5)


def test_image_of_another_shape_is_not_broadcast(fake_cuda_device, images, tmp_path):
    with open_engine(tmp_path) as engine, pytest.raises(EngineError, match="expected"):
        engine.infer_batch([images[0][:1]])


@pytest.mark.parametrize("is_rtx", [True, False])
def test_stream_context_memory_is_proportional_to_batch_size(
    fake_cuda_device, tmp_path, monkeypatch, is_rtx
):
    monkeypatch.setattr(tensorrt_engine, "is_rtx", lambda: is_rtx)
    with open_engine(tmp_path) as engine:
        image_bytes = (
            np.prod(WHEEL.manifest.spec.shape) + engine._stream_contexts[0].candidates.nbytes
        )
        bytes_per_image = ACTIVATION_BYTES_PER_IMAGE + 2 * image_bytes  # host and device
        assert sum(map(len, fake_cuda_device.memory.values())) == bytes_per_image * (
            1 + 4 + 8 + PIPELINE_DEPTH * 12
        )
    assert not fake_cuda_device.captured_fallback_kernels


def test_cache_key_includes_the_batch_sizes(fake_cuda_device, tmp_path, monkeypatch):
    def get_batch_sizes(max_batch_size):
        with open_engine(tmp_path, max_batch_size=max_batch_size) as engine:
            return engine.batch_sizes

    assert [get_batch_sizes(size) for size in (1, 5, 1, 5)] == [[1], [1, 4, 5]] * 2
    assert fake_cuda_device.build_count == 2
    monkeypatch.setattr(plan_cache, "SMALL_BATCH_SIZES", (2,))
    assert get_batch_sizes(5) == [2, 5]


def test_fixed_batch_plan_stored_without_batch_sizes_is_loaded(fake_cuda_device, tmp_path):
    trt, _ = load_tensorrt()
    name = (
        f"{plan_cache.compute_short_digest(FIXED_GRAPH)}"
        f"-{trt.__name__}-{trt.__version__}-sm87x8.plan"
    )
    plan_cache.PlanCache(tmp_path).put(name, plan_cache.build_plan(FIXED_GRAPH))
    with open_engine(tmp_path, FIXED_GRAPH, max_batch_size=3, allow_build=False) as engine:
        assert engine.batch_sizes == [3]


def test_dynamic_image_size_is_rejected(fake_cuda_device):
    model = set_batch_size(MODEL, None)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "height"
    with pytest.raises(EngineError, match="only the batch dimension"):
        plan_cache.build_plan(model.SerializeToString(), 4)


def test_timing_cache_is_reused_for_one_release_and_gpu(fake_cuda_device, tmp_path, monkeypatch):
    """TensorRT-RTX ignores timing caches, so these two calls imitate TensorRT's."""
    trt, attached = load_tensorrt()[0], []

    def create_timing_cache(_config, serialized):
        return SimpleNamespace(loaded=serialized, serialize=lambda: serialized + b"+")

    def set_timing_cache(_config, timing_cache, ignore_mismatch):
        if timing_cache.loaded == b"another device" and not ignore_mismatch:
            return False
        attached.append(timing_cache.loaded)
        return True

    def build_plan():
        plan_cache.build_plan(DYNAMIC_GRAPH, 1, cache)

    monkeypatch.setattr(trt.IBuilderConfig, "create_timing_cache", create_timing_cache)
    monkeypatch.setattr(trt.IBuilderConfig, "set_timing_cache", set_timing_cache)
    cache = plan_cache.PlanCache(tmp_path)
    build_plan()
    assert attached == []
    monkeypatch.setattr(plan_cache, "is_rtx", lambda: False)
    build_plan()
    build_plan()
    (path,) = tmp_path.iterdir()
    fake_cuda_device.sm_count = 16
    build_plan()
    fake_cuda_device.sm_count = 8
    cache.put(path.name, b"another device")
    build_plan()
    assert cache.get(path.name) == b"+"
    monkeypatch.setattr(trt, "__version__", "99")
    build_plan()
    assert attached == [b"", b"+", b"", b"", b""]
