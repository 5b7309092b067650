"""A float model to a bundle: each precision's graph, through the accuracy gate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnx import ModelProto

from edge.bundle.archive import pack_bundle
from edge.bundle.manifest import Backend, Graph, Manifest, Precision
from edge.core.errors import EngineError, InputError, summarize_error
from edge.core.image_codec import encode_png
from export.accuracy_gate import find_regressions
from export.artifacts import BuiltBundle
from export.config import ExportConfig
from export.evaluation.scoring import DetectionScores
from export.float_model import FloatModel
from export.gate_data import GateData
from export.golden_frames import select_golden_frames
from export.graph_runner import GraphRunner
from export.graphs.calibration import Ranges, calibrate_ranges
from export.graphs.fp16 import convert_to_fp16
from export.graphs.metadata import GraphMetadata, write_metadata
from export.graphs.quantise import quantise_graph
from export.graphs.sensitivity import measure_layer_sensitivity
from export.tensorrt_target import Plan, TensorRtTarget

PRINTED_LAYER_COUNT = 20
ProgressCallback = Callable[[str], None]


@dataclass(frozen=True)
class _Candidate:
    model: ModelProto
    float_layers: Sequence[str] = ()


def format_sensitivity_table(name: str, sensitivity: dict[str, float]) -> Iterator[str]:
    yield f"{name}: mean score change with one layer in that precision:"
    for layer, change in list(sensitivity.items())[:PRINTED_LAYER_COUNT]:
        yield f"  {change:.6f}  {layer}"
    if len(sensitivity) > PRINTED_LAYER_COUNT:
        yield f"  `flawd inspect` lists all {len(sensitivity)} layers"


class _BundleBuilder:
    def __init__(
        self, model: FloatModel, data: GateData, config: ExportConfig, report: ProgressCallback
    ) -> None:
        self._model, self._data, self._config, self._report = model, data, config, report
        self._target = TensorRtTarget(model.max_batch_size)
        self._graphs: list[Graph] = []
        self._graph_scores: list[DetectionScores] = []
        self._members: dict[str, bytes] = {}
        self._left_out: dict[str, str] = {}
        self._plans: dict[Precision, Plan] = {}
        self._build_errors: dict[Precision, str] = {}

    @cached_property
    def _ranges(self) -> Ranges:
        images = [sample.image for sample in self._data.calibration_samples]
        return calibrate_ranges(self._model.graph, images)

    def _measure_sensitivity(self, backend: Backend, precision: Precision) -> dict[str, float]:
        if precision == "fp32":
            return {}
        flaw_count = len(self._model.spec.flaws)
        samples = sorted(
            self._data.calibration_samples,
            key=lambda sample: not (sample.boxes.label < flaw_count).any(),
        )
        images = [sample.image for sample in samples]
        return measure_layer_sensitivity(
            self._model.graph, self._ranges, backend, images, precision
        )

    def _iterate_candidates(
        self, backend: Backend, precision: Precision, layers: Sequence[str]
    ) -> Iterator[_Candidate]:
        """In INT8, each further candidate keeps more of the most sensitive layers in float."""
        graph = self._model.graph
        if precision != "int8":
            yield _Candidate(graph if precision == "fp32" else convert_to_fp16(graph, self._ranges))
            return
        counts = {0, min(1, len(layers) // 2), *(len(layers) // divisor for divisor in (6, 3, 2))}
        for count in sorted(counts):
            yield _Candidate(
                quantise_graph(graph, self._ranges, backend, layers[:count]), layers[:count]
            )

    def _skip_graph(self, name: str, reason: str) -> str:
        self._left_out[name] = reason
        self._report(f"{name}: left out: {reason}")
        return reason

    def add_graph(self, backend: Backend, precision: Precision) -> str | None:
        """Add the first candidate that passes the gate. Otherwise return the reason."""
        data, spec, name = self._data, self._model.spec, f"{backend}-{precision}"
        runner = GraphRunner(backend, self._target, data.reference.samples, spec)
        sensitivity = self._measure_sensitivity(backend, precision)
        if precision == "int8" and not sensitivity:
            return self._skip_graph(name, "the model has no hidden convolution to quantise")
        for line in format_sensitivity_table(name, sensitivity) if sensitivity else ():
            self._report(line)
        reason = ""
        for candidate in self._iterate_candidates(backend, precision, list(sensitivity)):
            if candidate.float_layers:
                count = len(candidate.float_layers)
                self._report(f"{name}: {reason}; keeping {count} layers in float")
            write_metadata(candidate.model, GraphMetadata(spec=spec, threshold=data.threshold))
            content = self._model.serialize(candidate.model)
            try:
                measurement = runner.measure_graph(content)
            except EngineError as error:
                reason = summarize_error(error)
                continue
            reason = "; ".join(
                find_regressions(
                    data.reference, measurement.scores, data.threshold, data.ground_truth
                )
            )
            if not reason:
                break
        else:
            return self._skip_graph(name, reason)
        graph = Graph(
            backend=backend,
            precision=precision,
            batch=self._model.max_batch_size if backend == "tensorrt" else 1,
            accuracy=measurement.get_accuracy(data.threshold),
            float_layers=tuple(candidate.float_layers),
            layer_sensitivity={layer: round(change, 7) for layer, change in sensitivity.items()},
        )
        self._graphs.append(graph)
        self._graph_scores.append(measurement.scores)
        self._members[graph.member_name] = content
        self._report(f"{name}: {graph.accuracy}, measured by {measurement.runtime}")
        if runner.tensorrt_error:
            self._report(f"{name}: not measured on this machine's GPU: {runner.tensorrt_error}")
        if backend == "tensorrt":
            self._add_plan(runner, precision, content)
        return None

    def _add_plan(self, runner: GraphRunner, precision: Precision, content: bytes) -> None:
        """The device may have another TensorRT, so a graph that fails to build here is kept."""
        try:
            plan = self._plans[precision] = runner.build_plan(content)
        except EngineError as error:
            if self._config.pack_plans:
                raise
            self._build_errors[precision] = summarize_error(error)
            return
        if self._config.pack_plans and not plan.cache_name:
            raise EngineError("packing a plan needs PyCUDA, to identify the GPU that it fits")
        if self._config.pack_plans:
            self._members[f"plans/{plan.cache_name}"] = plan.content

    def finish_bundle(self) -> BuiltBundle:
        data, config = self._data, self._config
        frames = select_golden_frames(
            self._model.reference, data.reference, self._graph_scores, data.threshold
        )
        manifest = Manifest(
            name=config.name,
            spec=self._model.spec,
            threshold=data.threshold,
            instruments=config.instruments,
            ground_truth=data.ground_truth,
            calibration_images=len(data.calibration_samples),
            graphs=tuple(self._graphs),
            left_out=self._left_out,
            golden=[frame.rows for frame in frames],  # type: ignore[arg-type]
        )
        images = {
            f"golden/{index}.png": encode_png(frame.image) for index, frame in enumerate(frames)
        }
        return BuiltBundle(
            pack_bundle(manifest, self._members | images), self._plans, self._build_errors
        )


def build_bundle(
    model: FloatModel, data: GateData, config: ExportConfig, report: ProgressCallback
) -> BuiltBundle:
    reference, threshold, spec = data.reference, data.threshold, model.spec
    layout = f", output layout {model.layout}" if model.layout else ""
    report(f"input {spec.width}x{spec.height}x{spec.planes}, rendering {spec.rendering}{layout}")
    if data.ground_truth == "labels":
        summary = str(reference.compute_accuracy(threshold))
    else:
        summary = (
            f"{len(reference.ground_truth.label)} detections in {len(reference.samples)} "
            "unlabelled images; each figure below is agreement with them"
        )
    report(f"float model, trained on {model.spec.origin} data, at threshold {threshold}: {summary}")
    for label, name in enumerate(model.spec.flaws):
        if label not in reference.ground_truth.label:
            report(f"warning: the test images hold no {name}, so that class is not checked")
    builder = _BundleBuilder(model, data, config, report)
    if reason := builder.add_graph("cpu", "fp32"):
        raise InputError(
            f"the ONNX graph does not match the model: {reason}. Tracing fixes each Python branch "
            "and each value that leaves a tensor, so these must not depend on the image"
        )
    builder.add_graph("tensorrt", "fp16")
    builder.add_graph("cpu", "int8")
    builder.add_graph("tensorrt", "int8")
    return builder.finish_bundle()
