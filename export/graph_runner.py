"""Scoring a graph on the backend that is closest to where it will run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from calib.samples import Sample
from edge.bundle.manifest import Accuracy, Backend, MeasuringBackend
from edge.core.errors import EngineError, summarize_error
from edge.core.model_spec import ModelSpec
from edge.core.protocols import Engine
from edge.engine.onnx_engine import CpuEngine
from edge.engine.onnx_loader import load_onnx_runtime
from export.evaluation.scoring import DetectionScores, predict_flaws
from export.tensorrt_target import Plan, TensorRtTarget


@dataclass(frozen=True)
class Measurement:
    scores: DetectionScores
    backend: MeasuringBackend
    runtime: str  # the backend's version, and the device

    def get_accuracy(self, threshold: float) -> Accuracy:
        origin = {"backend": self.backend, "runtime": self.runtime}
        return self.scores.compute_accuracy(threshold).model_copy(update=origin)


class GraphRunner:
    """Runs the candidates for one graph of a bundle.

    A TensorRT graph runs as a real engine if this machine has a GPU and the engine loads. After
    one failure the remaining candidates run in ONNX Runtime, and `tensorrt_error` says why.
    """

    def __init__(
        self, backend: Backend, target: TensorRtTarget, samples: Sequence[Sample], spec: ModelSpec
    ) -> None:
        self._target, self._samples, self._spec = target, samples, spec
        self._uses_gpu = backend == "tensorrt" and target.gpu_name is not None
        self._latest_plan: tuple[bytes, Plan] | None = None
        self.tensorrt_error = target.gpu_error if backend == "tensorrt" else None

    def build_plan(self, graph: bytes) -> Plan:
        """Reuses the plan that the graph was measured with. Raises EngineError."""
        if not (self._latest_plan and self._latest_plan[0] == graph):
            self._latest_plan = graph, self._target.build_plan(graph)
        return self._latest_plan[1]

    def measure_graph(self, graph: bytes) -> Measurement:
        """Raises EngineError if an engine loads and then fails."""
        if self._uses_gpu:
            try:
                plan = self.build_plan(graph)
                engine = self._target.open_engine(graph, plan)
            except EngineError as error:
                self._uses_gpu, self.tensorrt_error = False, summarize_error(error)
            else:
                runtime = f"{plan.tensorrt} on {self._target.gpu_name}"
                return Measurement(self._score_engine(engine), "tensorrt", runtime)
        runtime = f"onnxruntime {load_onnx_runtime().__version__} on the CPU"
        return Measurement(self._score_engine(CpuEngine(graph)), "onnxruntime", runtime)

    def _score_engine(self, engine: Engine) -> DetectionScores:
        with closing(engine):
            return DetectionScores(
                self._samples, predict_flaws(engine, self._samples, self._spec), self._spec
            )
