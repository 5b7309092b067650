"""The engines and inputs that the GPU benchmarks share."""

import math
from functools import partial
from itertools import islice

import onnx

from calib.datasets.dataset import SimulatedDataset
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import BundleDetector
from edge.engine.plan_cache import PlanCache
from edge.engine.tensorrt_engine import PIPELINE_DEPTH, TensorRtEngine
from export.graphs.onnx_export import set_batch_size

WINDOW_COUNT = 40


def open_fp16_detector(task, cache_directory, fixed_batch_size=None):
    """Open a built-in bundle's FP16 graph, with a dynamic batch size unless one is specified."""
    bundle = load_built_in_bundle(task)
    graph = next(graph for graph in bundle.manifest.graphs if graph.name == "tensorrt-fp16")
    model = set_batch_size(onnx.load_from_string(bundle.read(graph.member_name)), fixed_batch_size)
    engine = TensorRtEngine(
        model.SerializeToString(), PlanCache(cache_directory), {}, max_batch_size=graph.batch
    )
    detector = BundleDetector(bundle, graph, engine)
    detector.verify_golden_frames()
    return detector


def create_bare_runner(engine, stream_contexts=None):
    """Return a runner that only launches CUDA graphs, with both transfers, and synchronises.

    It omits the host copy and postprocessing, and must be called inside `with Gpu():`.
    `stream_contexts` defaults to those with the largest batch size.
    """
    gpu, stream_contexts = engine._gpu, stream_contexts or engine._stream_contexts[-PIPELINE_DEPTH:]
    batch_size, launch_graph = stream_contexts[0].batch_size, gpu.graph_api.cuGraphLaunch
    assert engine.uses_cuda_graphs, "the bare engine needs CUDA graphs"

    def run(images):
        batch_count = math.ceil(len(images) / batch_size)
        for batch_index in range(batch_count):
            stream_context = stream_contexts[batch_index % len(stream_contexts)]
            (status,) = launch_graph(stream_context._graph, stream_context._stream_handle)
            assert status == gpu._success, status
        for stream_context in stream_contexts[:batch_count]:
            stream_context._stream.synchronize()

    return run


def create_rail_calls(detector):
    """Map row names to (function, windows). The rail pipeline detects with a lower threshold."""
    samples = list(islice(SimulatedDataset("rail").iter_split_samples("test", 8), 4 * WINDOW_COUNT))
    windows = [sample.image for sample in samples[:WINDOW_COUNT]]
    flaw_windows = [
        sample.image for sample in samples if (sample.boxes.label < len(detector.spec.flaws)).any()
    ]
    detect_in_pipeline = partial(
        detector.detect_boxes,
        min_score=detector.postprocessing.rail_min_score_fraction * detector.threshold,
    )
    return {
        "alarm threshold": (detector.detect_boxes, windows),
        "pipeline's threshold": (detect_in_pipeline, windows),
        "pipeline's threshold, with a flaw": (detect_in_pipeline, flaw_windows[:WINDOW_COUNT]),
    }
