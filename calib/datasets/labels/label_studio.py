"""Label Studio JSON: tasks whose shapes are in percent of the displayed image."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pydantic import BaseModel, FiniteFloat, TypeAdapter

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.labels.shapes import get_ellipse_bounds, rotate_box
from calib.datasets.labels.text import collect_errors, create_field_error, parse_number
from edge.core.errors import InputError
from edge.files.images import is_image_name

_NAME_LISTS = TypeAdapter(dict[str, list[str]])
_GEOMETRY_KEYS = {"x", "y", "width", "height", "points", "vertices", "rle", "sequence"}


class _Polygon(BaseModel):
    points: list[tuple[FiniteFloat, FiniteFloat]]


class _Result(BaseModel):
    id: str | None = None  # A shape and its label may be two results with the same id.
    to_name: str = ""
    original_width: float | None = None
    original_height: float | None = None
    value: dict[str, object] = {}


class _Annotation(BaseModel):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(BaseModel):
    data: dict[str, object]
    annotations: list[_Annotation] = []


def _resolve_task_image(
    annotation_index: AnnotationIndex, path: Path, task: _Task, annotation: _Annotation
) -> Path:
    """Return the task's image. If it has several, the `to_name` of its shapes selects one."""
    for key in (*(result.to_name for result in annotation.result), "image", *task.data):
        url = unquote(str(task.data.get(key))).rpartition("?d=")[2].partition("?")[0]
        if is_image_name(PurePosixPath(url).name):
            return annotation_index.file_index.resolve_image(path, url)
    raise InputError(f"{path}: a task has no image file name in its data")


def _read_outline(location: str, value: dict[str, object], entry: ImageEntry) -> list[float]:
    def scale_to_pixels(percentages: list[float]) -> list[float]:
        return [item * entry.size[index % 2] / 100 for index, item in enumerate(percentages)]

    def read_pixels(*keys: str) -> list[float]:
        return scale_to_pixels([parse_number(location, key, value.get(key)) for key in keys])

    rotation_deg = parse_number(location, "rotation", value.get("rotation", 0))
    if "points" in value:
        points = _Polygon.model_validate(value).points
        return scale_to_pixels([coordinate for point in points for coordinate in point])
    if "radiusX" in value:
        return get_ellipse_bounds(
            read_pixels("x", "y"), read_pixels("radiusX", "radiusY"), rotation_deg
        )
    if "height" in value:
        left, top, width, height = read_pixels("x", "y", "width", "height")
        return rotate_box((left, top, left + width, top + height), rotation_deg, (left, top))
    raise InputError(
        f"{location}: value has {', '.join(value)}; only rectangles, polygons and ellipses are read"
    )


def _check_result(location: str, result: _Result, first_result: _Result, entry: ImageEntry) -> None:
    """Require a shape to be on the task's first image, in the orientation that flawd decodes."""
    if result.to_name != first_result.to_name:
        expected = f"{first_result.to_name!r}: only one image per task is read"
        raise create_field_error(location, "to_name", result.to_name, expected)
    size = result.original_width, result.original_height
    if size != entry.size and size == entry.size[::-1]:
        expected = f"{entry.size}, the displayed size: the shape was drawn in another orientation"
        raise create_field_error(location, "(original_width, original_height)", size, expected)


def _read_shapes(
    annotation_index: AnnotationIndex, location: str, annotation: _Annotation, entry: ImageEntry
) -> None:
    shapes: dict[object, dict[str, object]] = {}
    indices: dict[object, int] = {}
    shape_results = [result for result in annotation.result if _GEOMETRY_KEYS & result.value.keys()]
    for index, result in enumerate(annotation.result):
        shapes.setdefault(result.id or index, {}).update(result.value)
        indices.setdefault(result.id or index, index)
        if _GEOMETRY_KEYS & result.value.keys():
            _check_result(f"{location}: result[{index}]", result, shape_results[0], entry)
    for shape_id, value in shapes.items():
        shape_location = f"{location}: result[{indices[shape_id]}]"
        with collect_errors(annotation_index, shape_location):
            name_lists = _NAME_LISTS.validate_python(
                {key: item for key, item in value.items() if key.endswith(("labels", "choices"))}
            )
            entry.tags += name_lists.pop("choices", [])
            # Otherwise the result is a note or a choice.
            if name_lists or _GEOMETRY_KEYS & value.keys():
                points = _read_outline(shape_location, value, entry)
                for name in next(filter(None, name_lists.values()), [""]):
                    annotation_index.add_polygon(shape_location, entry, name, points)


def read(annotation_index: AnnotationIndex, path: Path, content: object) -> None:
    """Read each task's ground truth annotation, or else its last annotation."""
    for task in TypeAdapter(list[_Task]).validate_python(content):
        annotations = [item for item in task.annotations if not item.was_cancelled]
        if not annotations:
            continue
        with collect_errors(annotation_index, path):
            selected = max(reversed(annotations), key=lambda item: item.ground_truth)
            entry = annotation_index.register_label_file(
                _resolve_task_image(annotation_index, path, task, selected), path
            )
            entry.coordinate_frame = "displayed"  # the browser applies the EXIF orientation
            location = f"{path}: {entry.path.name}"
            _read_shapes(annotation_index, location, selected, entry)
            if len(annotations) > 1 and not selected.ground_truth:
                annotation_index.warnings.append(
                    f"{location}: none of its {len(annotations)} annotations has ground_truth set, "
                    "so only the last is read"
                )
