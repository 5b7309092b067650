"""The ONNX Runtime engine."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from edge.core.array_types import Floats, Pixels
from edge.core.errors import EngineError
from edge.engine.onnx_loader import load_onnx_runtime

MAX_WORKERS = 8  # workers contend for the GIL between images
SMALL_GRAPH_BYTES = 4 << 20  # the weights fit in each core's cache
SMALL_GRAPH_THREADS = 2  # a small graph's layers are too small to use more
# Inference on a smaller image finishes before a second thread wakes up.
MIN_MULTITHREADED_IMAGE_BYTES = 1 << 17
MAX_BATCH_BYTES = 400_000  # of input images, so that activations fit in one core's cache
LOG_SEVERITY_FATAL = 4  # errors are raised as exceptions instead


def create_onnx_session(graph: bytes, thread_count: int = 1) -> Any:
    onnxruntime = load_onnx_runtime()
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = LOG_SEVERITY_FATAL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # no busy-waiting
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise EngineError(f"ONNX Runtime rejects the graph: {error}") from error


class CpuEngine:
    """Runs small images in parallel, one worker per core, which gives the highest throughput.

    A single image or a large graph uses intra-op threads instead.
    """

    def __init__(self, graph: bytes) -> None:
        core_count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
        self._worker_count = core_count if len(graph) < SMALL_GRAPH_BYTES else 1
        self._graph = graph if self._worker_count > 1 else None
        self._session = create_onnx_session(graph, 1 if self._graph else core_count)
        graph_input = self._session.get_inputs()[0]
        self._input_name, self._has_dynamic_batch = (
            graph_input.name,
            isinstance(graph_input.shape[0], str),
        )
        self._output_names = [self._session.get_outputs()[0].name]
        self._pool = ThreadPoolExecutor(max(1, self._worker_count - 1), "inference")

    @cached_property
    def _multithreaded_session(self) -> Any:
        return (
            create_onnx_session(self._graph, SMALL_GRAPH_THREADS) if self._graph else self._session
        )

    def infer_batch(self, images: Sequence[Pixels]) -> Floats:
        batch_size = min(
            self._get_max_batch_size(images[0]), math.ceil(len(images) / self._worker_count)
        )
        starts = range(0, len(images), batch_size)
        results: dict[int, Floats] = {}
        pending_starts = iter(starts)
        is_single_large_image = (
            len(images) == 1 and images[0].nbytes >= MIN_MULTITHREADED_IMAGE_BYTES
        )
        run_session = (self._multithreaded_session if is_single_large_image else self._session).run

        def run_worker() -> None:
            for start in pending_starts:
                batch = np.array(images[start : start + batch_size])
                results[start] = run_session(self._output_names, {self._input_name: batch})[0]

        try:
            futures = [
                self._pool.submit(run_worker)
                for _ in range(min(self._worker_count, len(starts)) - 1)
            ]
            run_worker()
            for future in futures:
                future.result()
        except Exception as error:
            raise EngineError(f"ONNX Runtime failed: {error}") from error
        return np.concatenate([results[start] for start in starts])

    def _get_max_batch_size(self, image: Pixels) -> int:
        return max(1, MAX_BATCH_BYTES // image.nbytes) if self._has_dynamic_batch else 1

    def close(self) -> None:
        self._pool.shutdown()
