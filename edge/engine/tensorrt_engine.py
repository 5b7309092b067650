"""The TensorRT engine."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from edge.core.array_types import Floats, Pixels
from edge.core.errors import EngineError
from edge.engine import plan_cache
from edge.engine.cuda import Gpu
from edge.engine.stream_context import INPUT_NAME, StreamContext, get_input_shapes
from edge.engine.tensorrt_loader import (
    clear_logged_errors,
    create_tensorrt_error,
    is_rtx,
    load_tensorrt,
)

PIPELINE_DEPTH = 3  # upload, inference and download overlap
log = logging.getLogger(__name__)


class TensorRtEngine:
    """Uses one stream context per small batch size, and PIPELINE_DEPTH for the largest.

    `max_batch_size` applies to a graph whose batch dimension is dynamic.
    """

    def __init__(
        self,
        graph: bytes,
        cache: plan_cache.PlanCache,
        prebuilt: Mapping[str, bytes],
        allow_build: bool = True,
        max_batch_size: int = 1,
    ) -> None:
        self._gpu, self._cache, self._cleanup = Gpu(), cache, ExitStack()
        self._plan_name = plan_cache.format_plan_name(graph, self._gpu.device_key, max_batch_size)
        self._stream_contexts: list[StreamContext] = []  # in ascending order of batch size
        # The index is an image count; the value is the smallest stream context that fits it.
        self._context_by_image_count: list[StreamContext] = []
        self._tensorrt_objects: list[Any] = []  # must be destroyed in reverse order of creation
        try:
            with self._gpu:
                engine = self._load_engine(graph, prebuilt, allow_build, max_batch_size)
                self._tensorrt_objects.append(engine)
                clear_logged_errors()  # discards errors from rejected plans
                self.batch_sizes = [shape[0] for shape in get_input_shapes(engine)]
                strategy = load_tensorrt()[0].ExecutionContextAllocationStrategy.USER_MANAGED
                if is_rtx():
                    self._create_contexts_with_kernel_cache(engine, strategy)
                else:
                    self._create_stream_contexts(engine, strategy)
                self.uses_cuda_graphs = self._capture_graphs()
        except EngineError:
            with suppress(EngineError):  # a failed GPU also fails on close
                self.close()
            raise

    def _load_engine(
        self, graph: bytes, prebuilt: Mapping[str, bytes], allow_build: bool, max_batch_size: int
    ) -> Any:
        trt, logger = load_tensorrt()
        clear_logged_errors()
        try:
            runtime = trt.Runtime(logger)
        except (TypeError, RuntimeError) as error:  # without a driver, Runtime raises TypeError
            raise create_tensorrt_error(f"TensorRT does not start: {error}") from error
        self._tensorrt_objects.append(runtime)
        # A fixed-batch plan does not depend on max_batch_size, so it may be stored without it.
        for key_batch_size in dict.fromkeys((max_batch_size, 1)):
            for plan in self._read_plans(graph, prebuilt, key_batch_size):
                if plan and (engine := runtime.deserialize_cuda_engine(plan)) is not None:
                    has_fixed_batch = (
                        engine.get_tensor_shape(INPUT_NAME)[0] != plan_cache.DYNAMIC_DIMENSION
                    )
                    if has_fixed_batch or key_batch_size == max_batch_size:
                        return engine
        if not allow_build:
            raise create_tensorrt_error("no plan has been built for this GPU and TensorRT yet")
        plan = plan_cache.build_plan_for_capability(
            graph, self._gpu.compute_capability, max_batch_size, self._cache
        )
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise create_tensorrt_error(f"TensorRT {trt.__version__} does not run on this GPU")
        self._cache.put(self._plan_name, plan)
        return engine

    def _read_plans(
        self, graph: bytes, prebuilt: Mapping[str, bytes], max_batch_size: int
    ) -> Iterator[bytes | None]:
        name = plan_cache.format_plan_name(graph, self._gpu.device_key, max_batch_size)
        yield self._cache.get(name)
        yield prebuilt.get(name)
        yield prebuilt.get(
            plan_cache.format_plan_name(graph, plan_cache.PORTABLE_DEVICE_KEY, max_batch_size)
        )

    def _create_stream_contexts(self, engine: Any, context_options: Any) -> None:
        """`context_options` is an allocation strategy, or a runtime configuration that has one."""
        last_index = len(self.batch_sizes) - 1
        for profile_index in [*range(last_index), *[last_index] * PIPELINE_DEPTH]:
            context = engine.create_execution_context(context_options)
            stream_context = StreamContext(self._gpu, engine, context, profile_index, self._cleanup)
            self._stream_contexts.append(stream_context)
            while len(self._context_by_image_count) <= stream_context.batch_size:
                self._context_by_image_count.append(stream_context)

    def _create_contexts_with_kernel_cache(self, engine: Any, allocation_strategy: Any) -> None:
        """Cache the kernels that TensorRT-RTX compiles on loading, which takes seconds."""
        trt, _ = load_tensorrt()
        name = f"{self._plan_name}.kernels"
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(allocation_strategy)
        # The default compiles in the background, so a CUDA graph would keep the fallback kernels.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        kernel_cache = config.create_runtime_cache()
        self._tensorrt_objects += [kernel_cache, config]
        cached_kernels = self._cache.get(name)
        # Deserialization fails for kernels that were compiled under another driver.
        is_cache_hit = cached_kernels is not None and kernel_cache.deserialize(cached_kernels)
        clear_logged_errors()
        config.set_runtime_cache(kernel_cache)
        self._create_stream_contexts(engine, config)
        if not is_cache_hit and (compiled_kernels := kernel_cache.serialize()) is not None:
            self._cache.put(name, bytes(compiled_kernels))

    def _capture_graphs(self) -> bool:
        try:
            for stream_context in self._stream_contexts:
                stream_context.capture_graph()
        except EngineError as error:
            log.warning("CUDA graph capture failed; falling back to plain enqueue: %s", error)
            return False
        return True

    def infer_batch(self, images: Sequence[Pixels]) -> Floats:
        image_count = len(images)
        with self._gpu:
            if image_count >= len(self._context_by_image_count):
                return self._infer_pipelined(images)
            stream_context = self._context_by_image_count[image_count]
            stream_context.launch_inference(images)
            return stream_context.read_candidates(image_count).copy()

    def _infer_pipelined(self, images: Sequence[Pixels]) -> Floats:
        """Assign full batches round-robin to the largest contexts, and the rest by size."""
        largest_contexts = self._stream_contexts[-PIPELINE_DEPTH:]
        batch_size, *candidate_shape = largest_contexts[0].candidates.shape
        results = np.empty((len(images), *candidate_shape), np.float32)
        in_flight: deque[tuple[StreamContext, Floats]] = deque()

        def collect_oldest() -> None:
            stream_context, destination = in_flight.popleft()
            destination[:] = stream_context.read_candidates(len(destination))

        for batch_index, start in enumerate(range(0, len(images), batch_size)):
            batch = images[start : start + batch_size]
            stream_context = self._context_by_image_count[len(batch)]
            if stream_context.batch_size == batch_size:
                stream_context = largest_contexts[batch_index % PIPELINE_DEPTH]
                if len(in_flight) == PIPELINE_DEPTH:
                    collect_oldest()
            stream_context.launch_inference(batch)
            in_flight.append((stream_context, results[start : start + batch_size]))
        while in_flight:
            collect_oldest()
        return results

    def close(self) -> None:
        with self._gpu:
            try:
                self._cleanup.close()
            finally:
                self._stream_contexts.clear()
                self._context_by_image_count.clear()
                while self._tensorrt_objects:
                    self._tensorrt_objects.pop()
