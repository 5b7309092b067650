"""LabelMe: one JSON file per image."""

from __future__ import annotations

import math
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.labels.shapes import get_ellipse_bounds
from calib.datasets.labels.text import collect_errors, create_field_error

IGNORE_LABEL = "__ignore__"


class _Shape(BaseModel):
    label: str
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None
    difficult: bool = False
    flags: dict[str, bool] | None = None


class _LabelMe(BaseModel):
    shapes: list[_Shape]
    flags: dict[str, bool] | None = None
    image_path: str = Field("", alias="imagePath")
    width: float | None = Field(None, alias="imageWidth")
    height: float | None = Field(None, alias="imageHeight")


def _add_shape(
    annotation_index: AnnotationIndex, location: str, entry: ImageEntry, shape: _Shape
) -> None:
    points = [value for point in shape.points for value in point]
    if shape.shape_type == "circle":
        if len(shape.points) != 2:
            expected = "the center of the circle and one point on it"
            raise create_field_error(location, "points", shape.points, expected)
        points = get_ellipse_bounds(shape.points[0], [math.dist(*shape.points)] * 2)
    is_difficult = shape.difficult or (shape.flags or {}).get("difficult")
    annotation_index.add_polygon(
        location, entry, shape.label, points, not is_difficult and shape.label != IGNORE_LABEL
    )


def read(annotation_index: AnnotationIndex, path: Path, content: object) -> None:
    document = _LabelMe.model_validate(content)
    image_path = annotation_index.file_index.resolve_paired_image(path, document.image_path)
    entry = annotation_index.register_label_file(
        image_path, path, (document.width, document.height)
    )
    entry.tags += [name for name, is_set in (document.flags or {}).items() if is_set]
    for index, shape in enumerate(document.shapes):
        with collect_errors(annotation_index, path):
            _add_shape(annotation_index, f"{path}: shapes[{index}]", entry, shape)
