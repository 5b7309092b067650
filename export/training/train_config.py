"""The options of `flawd train`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from edge.core.model_spec import Task
from export.models.network import Architecture, Backbone


@dataclass(frozen=True)
class TrainConfig:
    source: str  # rail, wheel or a labelled directory
    output_path: Path
    architecture: Architecture
    steps: int | None
    batch_size: int | None
    seed: int
    learning_rate_scale: float | None
    init: str | None
    resume: bool
    patience: int | None
    task: Task
    size: tuple[int, int] | None
    folded: bool
    backbone: Backbone
    pretrained: str | None
    kmeans: bool
    adamw: bool
