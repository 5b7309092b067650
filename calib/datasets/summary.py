"""What export needs to know about a data set before it opens a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from calib.datasets.annotation_index import AnnotationIndex
from calib.datasets.image_dataset import estimate_background, get_modal_image_size
from edge.core.array_types import Pixels
from edge.core.errors import InputError, convert_validation_error
from edge.core.letterbox import LetterboxConfig
from edge.core.model_spec import ModelSpec, Task
from edge.files.images import read_image

EXAMPLE_COUNT = 16


@dataclass(frozen=True)
class DataSummary:
    source: str  # This identifies the data in error messages.
    task: str
    rendering: str
    origin: str
    image_size: tuple[int, int]  # the most frequent (width, height)
    background: tuple[int, int, int]  # RGB
    examples: Sequence[Pixels]  # A few images, at their original size.
    class_lists: Sequence[Sequence[str]] = ()  # the alternatives, most likely first
    landmarks: Sequence[str] = ()

    def create_spec(
        self, class_names: Sequence[str], shape: tuple[int, int, int], fitting: LetterboxConfig
    ) -> ModelSpec:
        """Describe an imported detector whose input is (height, width, channels)."""
        height, width, planes = shape
        landmarks = {name.casefold() for name in self.landmarks}
        is_native = self.rendering != "picture" and self.image_size == (width, height)
        fields: dict[str, Any] = {
            "task": self.task,
            "rendering": self.rendering,
            "origin": self.origin,
            "height": height,
            "width": width,
            "planes": planes,
            "flaws": [name for name in class_names if name.casefold() not in landmarks],
            "landmarks": [name for name in class_names if name.casefold() in landmarks],
            "fitting": None if is_native else fitting,
        }
        if not fields["flaws"]:
            raise InputError(f"{self.source}: each class is a landmark; expected a flaw class")
        try:
            return ModelSpec.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error(self.source, error) from error


def summarise_dataset(annotation_index: AnnotationIndex, task: Task) -> DataSummary:
    """Summarise a data set. Metadata that flawd wrote overrides task, rendering and origin."""
    paths = list(annotation_index.entries)[:: len(annotation_index.entries) // EXAMPLE_COUNT + 1]
    examples = [read_image(path) for path in paths]
    return DataSummary(
        source=str(annotation_index.root),
        task=str(annotation_index.metadata.get("task", task)),
        rendering=str(annotation_index.metadata.get("rendering", "picture")),
        origin=str(annotation_index.metadata.get("origin", annotation_index.root.resolve().name)),
        image_size=get_modal_image_size(annotation_index),
        background=estimate_background(examples),
        examples=examples,
        class_lists=(annotation_index.classes, annotation_index.used_classes),
        landmarks=annotation_index.landmarks,
    )
