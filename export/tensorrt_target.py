"""TensorRT on the exporting machine: it builds plans and, where there is a GPU, runs them."""

from __future__ import annotations

from dataclasses import dataclass

from edge.bundle.detector import get_user_cache_directory, has_gpu
from edge.core.errors import EngineError
from edge.core.protocols import Engine
from edge.engine import plan_cache
from edge.engine.cuda import Gpu
from edge.engine.tensorrt_engine import TensorRtEngine
from edge.engine.tensorrt_loader import is_rtx, load_tensorrt

PORTABLE_GPU = "any NVIDIA RTX GPU of compute capability 8.0 or later"


@dataclass(frozen=True)
class Plan:
    """A serialized TensorRT engine."""

    content: bytes
    cache_name: str | None  # None where PyCUDA is missing to identify the GPU
    tensorrt: str  # the package and its version
    gpu: str


class TensorRtTarget:
    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size, self._cache = (
            max_batch_size,
            plan_cache.PlanCache(get_user_cache_directory()),
        )
        self._gpu: Gpu | None = None
        self.gpu_error: str | None = None  # why a GPU that is present cannot be used
        try:
            self._gpu = Gpu() if has_gpu() else None
        except EngineError as error:
            self.gpu_error = str(error)

    @property
    def gpu_name(self) -> str | None:
        return str(self._gpu.driver.Device(0).name()) if self._gpu else None

    def build_plan(self, graph: bytes) -> Plan:
        """Raises EngineError."""
        trt, _ = load_tensorrt()
        content = plan_cache.build_plan(
            graph, self._max_batch_size, self._cache if self._gpu else None
        )
        if is_rtx():
            device, gpu = plan_cache.PORTABLE_DEVICE_KEY, PORTABLE_GPU
        elif self._gpu:
            major, minor = self._gpu.compute_capability
            device, gpu = (
                self._gpu.device_key,
                f"{self.gpu_name}, compute capability {major}.{minor}",
            )
        else:
            device, gpu = None, "the GPU of the exporting machine"
        cache_name = device and plan_cache.format_plan_name(graph, device, self._max_batch_size)
        return Plan(content, cache_name, f"{trt.__name__} {trt.__version__}", gpu)

    def open_engine(self, graph: bytes, plan: Plan) -> Engine:
        """Needs a GPU. Raises EngineError."""
        prebuilt = {plan.cache_name or "": plan.content}
        return TensorRtEngine(graph, self._cache, prebuilt, max_batch_size=self._max_batch_size)
