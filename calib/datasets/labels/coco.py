"""COCO: one JSON file for many images."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, FiniteFloat

from calib.datasets.annotation_index import BOUNDS_TOLERANCE_PX, AnnotationIndex, ImageEntry
from calib.datasets.file_index import Subset, infer_subset
from calib.datasets.labels.shapes import rotate_box
from calib.datasets.labels.text import collect_errors, create_field_error
from calib.datasets.orientation import describe_ambiguity
from edge.files.images import get_natural_sort_key

_XYWH_MODE = 1  # Detectron2's BoxMode.XYWH_ABS, the layout that COCO specifies
_BBOX_LAYOUT = "[x, y, width, height] in pixels"


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(BaseModel):
    id: int | str
    name: str


class _Attributes(BaseModel):
    rotation: FiniteFloat = 0  # This is a CVAT extension.


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: list[FiniteFloat] | None = None
    bbox_mode: int = _XYWH_MODE
    area: object = None
    segmentation: object = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    attributes: _Attributes | list[object] | None = None


class _Outlines(BaseModel):
    segmentation: list[list[FiniteFloat]]


class _Coco(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]
    info: object = None


def _infer_file_subset(path: Path) -> Subset | None:
    return infer_subset(path.stem, re.split(r"[_.-]", path.stem)[-1])


def _read_outline(location: str, annotation: _Annotation) -> list[float]:
    """Return x, y pairs whose enclosing box is the annotation's."""
    if not annotation.bbox:
        if not isinstance(annotation.segmentation, list) or not annotation.segmentation:
            expected = f"{_BBOX_LAYOUT}, or a polygon in segmentation"
            raise create_field_error(location, "bbox", annotation.bbox, expected)
        polygons = _Outlines.model_validate(vars(annotation)).segmentation
        return [value for polygon in polygons for value in polygon]
    if annotation.bbox_mode != _XYWH_MODE:
        expected = f"{_XYWH_MODE}, for {_BBOX_LAYOUT}"
        raise create_field_error(location, "bbox_mode", annotation.bbox_mode, expected)
    if len(annotation.bbox) != 4:
        raise create_field_error(location, "bbox", annotation.bbox, _BBOX_LAYOUT)
    left, top, width, height = annotation.bbox
    for field, size in (("bbox[2] (width)", width), ("bbox[3] (height)", height)):
        if size <= 0:
            raise create_field_error(location, field, size, "a positive size in pixels")
    corners = [left, top, left + width, top + height]
    if isinstance(annotation.attributes, _Attributes) and annotation.attributes.rotation:
        return rotate_box(corners, annotation.attributes.rotation)
    return corners


def _has_corner_layout(annotation: _Annotation) -> bool:
    """Return whether `area` fits a bbox of [left, top, right, bottom], and not COCO's layout."""
    match annotation.bbox, annotation.area:
        case [left, top, right, bottom], int(area) | float(area) if not annotation.segmentation:
            fits_corners = math.isclose(area, (right - left) * (bottom - top), rel_tol=1e-4)
            return fits_corners and not math.isclose(area, right * bottom, rel_tol=1e-4)
    return False


def _resolve_frame(
    annotation_index: AnnotationIndex, entry: ImageEntry, outlines: list[list[float]], info: object
) -> None:
    """Set the frame of an image whose stated size is the stored size of a rotated image.

    In COCO that size does not determine the frame: Label Studio writes it with displayed boxes.
    """
    fits_displayed, fits_stored = (
        all(
            value <= size[index % 2] + BOUNDS_TOLERANCE_PX
            for points in outlines
            for index, value in enumerate(points)
        )
        for size in (entry.size, entry.size[::-1])
    )
    if _is_from_label_studio(info) or (fits_displayed and not fits_stored):
        entry.coordinate_frame = "displayed"
    elif fits_displayed and not info:  # the exporter is unknown, so it may be Label Studio
        entry.coordinate_frame = "displayed"
        ambiguity = describe_ambiguity(entry.label_files[-1], entry.path, entry.orientation)
        annotation_index.warnings.append(
            f"{ambiguity}. Read as displayed, as Label Studio exports it"
        )
    elif fits_displayed == fits_stored:
        entry.coordinate_frame = "ambiguous"


def _is_from_label_studio(info: object) -> bool:
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


def _read_image(
    annotation_index: AnnotationIndex,
    path: Path,
    image: _Image,
    annotations: dict[str, tuple[str, _Annotation]],
    info: object,
) -> None:
    """Add an image with its `annotations`: class name and annotation, by location in the file."""
    image_path = annotation_index.file_index.resolve_image(path, image.file_name)
    entry = annotation_index.register_label_file(image_path, path, (image.width, image.height))
    entry.assign_subset(_infer_file_subset(path))
    outlines = {}
    for location, (_, annotation) in annotations.items():
        with collect_errors(annotation_index, location):
            outlines[location] = _read_outline(location, annotation)
    if outlines and (entry.coordinate_frame == "stored" or _is_from_label_studio(info)):
        _resolve_frame(annotation_index, entry, list(outlines.values()), info)
    for location, points in outlines.items():
        name, annotation = annotations[location]
        with collect_errors(annotation_index, location):
            is_scored = not (annotation.iscrowd or annotation.ignore)
            annotation_index.add_polygon(location, entry, name, points, is_scored)


def _check_unique_ids(path: Path, key: str, items: Sequence[_Image | _Category]) -> None:
    indices: dict[str, int] = {}
    for index, item in enumerate(items):
        if (first_index := indices.setdefault(str(item.id), index)) != index:
            expected = f"a unique id, but {key}[{first_index}] has it too"
            raise create_field_error(str(path), f"{key}[{index}].id", item.id, expected)


def read(annotation_index: AnnotationIndex, path: Path, content: object) -> None:
    coco = _Coco.model_validate(content)
    if not coco.annotations and _infer_file_subset(path) == "test":
        annotation_index.warnings.append(
            f"{path}: the test split has no annotations, so it is skipped"
        )
        return
    categories = sorted(
        coco.categories, key=lambda category: get_natural_sort_key(str(category.id))
    )
    names = {
        str(category.id): annotation_index.register_class(category.name) for category in categories
    }
    _check_unique_ids(path, "images", coco.images)
    _check_unique_ids(path, "categories", coco.categories)
    if coco.annotations and all(map(_has_corner_layout, coco.annotations)):
        expected = f"{_BBOX_LAYOUT}, but each area in the file fits [left, top, right, bottom]"
        raise create_field_error(
            str(path), "annotations[0].bbox", coco.annotations[0].bbox, expected
        )
    annotations_by_image: dict[str, dict[str, tuple[str, _Annotation]]] = {
        str(image.id): {} for image in coco.images
    }
    for index, annotation in enumerate(coco.annotations):
        location = f"{path}: annotations[{index}]"
        image_id, category_id = annotation.image_id, annotation.category_id
        with collect_errors(annotation_index, location):
            if str(image_id) not in annotations_by_image:
                raise create_field_error(location, "image_id", image_id, "an id in images")
            if str(category_id) not in names:
                raise create_field_error(
                    location, "category_id", category_id, "an id in categories"
                )
            annotations_by_image[str(image_id)][location] = names[str(category_id)], annotation
    for image in coco.images:
        with collect_errors(annotation_index, path):
            _read_image(
                annotation_index, path, image, annotations_by_image[str(image.id)], coco.info
            )
