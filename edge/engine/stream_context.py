"""A CUDA stream with dedicated buffers, which processes one batch at a time."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from edge.core.array_types import Floats, Pixels
from edge.core.errors import EngineError
from edge.engine.cuda import Gpu
from edge.engine.plan_cache import DYNAMIC_DIMENSION
from edge.engine.tensorrt_loader import create_tensorrt_error

INPUT_NAME, OUTPUT_NAME = "pictures", "candidates"


def get_input_shapes(engine: Any) -> list[tuple[int, ...]]:
    """Return the input shape of each optimization profile. A fixed-batch engine has one."""
    shape = tuple(engine.get_tensor_shape(INPUT_NAME))
    if shape[0] != DYNAMIC_DIMENSION:
        return [shape]
    return [
        tuple(engine.get_tensor_profile_shape(INPUT_NAME, profile_index)[-1])  # the max shape
        for profile_index in range(engine.num_optimization_profiles)
    ]


class StreamContext:
    """Runs upload, inference and download: as one CUDA graph if captured, else as three calls.

    `context` is an execution context without device memory, and is bound to `profile_index`.
    The GPU's context must be current in each method, and when `cleanup` is closed.
    """

    def __init__(
        self, gpu: Gpu, engine: Any, context: Any, profile_index: int, cleanup: ExitStack
    ) -> None:
        if context is None:
            raise create_tensorrt_error("TensorRT could not create an execution context")
        self._gpu, self._context, self._cleanup = gpu, context, cleanup
        self._stream = gpu.driver.Stream()
        self._stream_handle: int = self._stream.handle
        self._graph: Any = None
        cleanup.callback(self._release_stream_and_context)
        self._select_profile(engine, profile_index)
        self.images, self._device_images = self._allocate_buffer(INPUT_NAME, np.uint8)
        self.candidates, self._device_candidates = self._allocate_buffer(OUTPUT_NAME, np.float32)
        self.batch_size = len(self.images)
        # Views are created once: indexing an array costs as much as a small copy.
        self._image_views, self._sentinels = list(self.images), self.candidates[:, 0, 0]
        self._image_shape = self.images.shape[1:]
        cleanup.callback(self.synchronize_stream)
        # TensorRT initialises lazily on its first run, which a CUDA graph cannot capture.
        self._enqueue_inference()
        self.synchronize_stream()

    def _select_profile(self, engine: Any, profile_index: int) -> None:
        """Allocate activation memory for this profile; TensorRT's default is the largest one's."""
        context, shape = self._context, get_input_shapes(engine)[profile_index]
        if not (
            context.set_optimization_profile_async(profile_index, self._stream_handle)
            and context.set_input_shape(INPUT_NAME, shape)
        ):
            raise create_tensorrt_error(
                f"TensorRT rejects profile {profile_index} with input shape {shape}"
            )
        byte_count = max(1, engine.get_device_memory_size_for_profile_v2(profile_index))
        activations = self._gpu.driver.mem_alloc(byte_count)
        self._cleanup.callback(activations.free)
        context.set_device_memory(int(activations), byte_count)

    def _allocate_buffer(self, name: str, dtype: type) -> tuple[Any, Any]:
        """Return pinned host memory and a device buffer, which is None on an integrated GPU."""
        driver, shape = self._gpu.driver, tuple(self._context.get_tensor_shape(name))
        if min(shape) < 1:
            raise create_tensorrt_error(
                f"tensor {name} has shape {shape}; it must not depend on the data"
            )
        flags = driver.host_alloc_flags.DEVICEMAP if self._gpu.is_integrated else 0
        host_buffer = driver.pagelocked_zeros(shape, dtype, mem_flags=flags)
        self._cleanup.callback(host_buffer.base.free)
        if self._gpu.is_integrated:
            device_buffer, address = None, host_buffer.base.get_device_pointer()
        else:
            device_buffer = address = driver.mem_alloc(host_buffer.nbytes)
            self._cleanup.callback(device_buffer.free)
        if not self._context.set_tensor_address(name, int(address)):
            raise create_tensorrt_error(f"TensorRT rejects the buffer address for tensor {name}")
        return host_buffer, device_buffer

    def _enqueue_inference(self) -> None:
        driver = self._gpu.driver
        if self._device_images is not None:
            driver.memcpy_htod_async(self._device_images, self.images, self._stream)
        if not self._context.execute_async_v3(self._stream_handle):
            raise create_tensorrt_error("TensorRT could not run the engine")
        if self._device_candidates is not None:
            driver.memcpy_dtoh_async(self.candidates, self._device_candidates, self._stream)

    def capture_graph(self) -> None:
        """Capture the CUDA graph. After an EngineError, inference still works by plain enqueue."""
        gpu, stream = self._gpu, self._stream_handle
        mode = gpu.graph_api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        gpu.call_graph_api("cuStreamBeginCapture", stream, mode)
        try:
            self._enqueue_inference()
        except (EngineError, gpu.driver.Error) as error:
            # The stream accepts no work until the capture is ended, even if the capture failed.
            status, partial_graph = gpu.graph_api.cuStreamEndCapture(stream)
            if status == gpu.graph_api.CUresult.CUDA_SUCCESS:
                gpu.call_graph_api("cuGraphDestroy", partial_graph)
            raise EngineError(str(error)) from error
        captured_graph = gpu.call_graph_api("cuStreamEndCapture", stream)
        try:
            self._graph = gpu.call_graph_api("cuGraphInstantiate", captured_graph, 0)
            self._cleanup.callback(gpu.call_graph_api, "cuGraphExecDestroy", self._graph)
        finally:
            gpu.call_graph_api("cuGraphDestroy", captured_graph)

    def launch_inference(self, images: Sequence[Pixels]) -> None:
        """Start inference on at most `batch_size` images."""
        for index, image in enumerate(images):
            if image.shape != self._image_shape:
                raise EngineError(f"image has shape {image.shape}; expected {self._image_shape}")
            np.copyto(self._image_views[index], image)
        self._sentinels.fill(np.nan)  # exposes a launch that writes no output
        if self._graph is None:
            self._enqueue_inference()
        else:
            self._gpu.call_graph_api("cuGraphLaunch", self._graph, self._stream_handle)

    def read_candidates(self, image_count: int) -> Floats:
        """Wait for the launch. The result is a view, which the next launch overwrites."""
        self._stream.synchronize()
        candidates: Floats = self.candidates[:image_count]
        return candidates

    def synchronize_stream(self) -> None:
        self._stream.synchronize()

    def _release_stream_and_context(self) -> None:
        """Release both now, because their destructors need the current CUDA context."""
        del self._context, self._stream
