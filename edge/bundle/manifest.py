"""The schema of a bundle's manifest.json."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from edge.core.errors import format_rate
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import DEFAULT_POSTPROCESSING, Postprocessing
from edge.core.toml_config import StrictModel

SUPPORTED_FORMATS = (1, 2, 3)

Precision = Literal["fp32", "fp16", "int8"]
Backend = Literal["cpu", "tensorrt"]
MeasuringBackend = Literal["onnxruntime", "tensorrt"]
GroundTruth = Literal["labels", "float_model"]  # what each graph's accuracy was measured against
BundleName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class Accuracy(StrictModel):
    """A graph's metrics at the alarm threshold, against the manifest's ground truth."""

    pictures: int
    flaws: int
    recall: float | None
    precision: float | None
    map50: float | None
    map50_95: float | None
    backend: MeasuringBackend = "onnxruntime"
    runtime: str | None = None  # that backend's version, and the device

    def __str__(self) -> str:
        return (
            f"recall {format_rate(self.recall)}, precision {format_rate(self.precision)}, "
            f"mAP50 {format_rate(self.map50)}, mAP50-95 {format_rate(self.map50_95)} "
            f"on {self.flaws} flaws"
        )


class Graph(StrictModel):
    backend: Backend
    precision: Precision
    batch: int = Field(ge=1, le=256)  # the maximum, if the graph's batch dimension is dynamic
    accuracy: Accuracy
    float_layers: tuple[str, ...] = ()  # the layers that an INT8 graph keeps in float
    layer_sensitivity: dict[str, float] = Field(default_factory=dict)  # in descending order

    @property
    def name(self) -> str:
        return f"{self.backend}-{self.precision}"

    @property
    def member_name(self) -> str:
        return f"{self.name}.onnx"


class Manifest(StrictModel):
    format: Literal[1, 2, 3] = 3
    name: BundleName
    spec: ModelSpec = Field(validation_alias="subject", serialization_alias="subject")
    threshold: float = Field(gt=0, lt=1)
    postprocessing: Postprocessing = DEFAULT_POSTPROCESSING
    instruments: tuple[str, ...] = ()  # empty: any instrument of its task
    ground_truth: GroundTruth = "labels"
    calibration_images: int | None = None
    graphs: tuple[Graph, ...] = Field(min_length=1)
    left_out: dict[str, str] = Field(default_factory=dict)  # graph name to reason for omission
    # The expected boxes of each golden frame: corners, score and label.
    golden: tuple[tuple[tuple[float, float, float, float, float, int], ...], ...]
