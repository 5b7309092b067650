"""PASCAL VOC: an XML file for each image."""

from __future__ import annotations

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.labels.shapes import rotate_box
from calib.datasets.labels.text import (
    collect_errors,
    create_field_error,
    locate_element,
    parse_number,
)
from edge.core.errors import InputError

_SHAPE_TAGS = ("robndbox", "bndbox")
_BOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")
_MAX_ANGLE_RAD = 2 * math.pi + 0.01


def _read_number(path: Path, parent: Element, tag: str, default: float | None = None) -> float:
    """Return the value of a child element, or `default`, if given, for a missing or empty one."""
    text = parent.findtext(tag)
    if default is not None and not (text or "").strip():
        return default
    location = locate_element(path, next(parent.iterfind(tag), parent))
    return parse_number(location, f"{parent.tag}/{tag}", text)


def _read_rotated_box(path: Path, shape: Element) -> list[float]:
    """Return the corner points of roLabelImg's `robndbox`, whose angle is in radians."""
    values = {tag: _read_number(path, shape, tag) for tag in ("cx", "cy", "w", "h", "angle")}
    x, y, width, height, angle_rad = values.values()
    for tag, is_valid, expected in (
        ("w", width > 0, "a positive width"),
        ("h", height > 0, "a positive height"),
        ("angle", abs(angle_rad) <= _MAX_ANGLE_RAD, "radians, from -6.28 to 6.28"),
    ):
        if not is_valid:
            location = locate_element(path, next(shape.iterfind(tag)))
            raise create_field_error(location, f"robndbox/{tag}", values[tag], expected)
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return rotate_box(corners, math.degrees(angle_rad))


def _reject_unspecified_rotation(path: Path, parent: Element) -> None:
    """Variants of VOC add an angle to a `bndbox`, with no agreed unit or pivot."""
    for tag in ("angle", "rotation"):
        if angle := _read_number(path, parent, tag, 0):
            expected = "0, or a robndbox: tools disagree on the unit and pivot of this angle"
            location = locate_element(path, next(parent.iterfind(tag)))
            raise create_field_error(location, f"{parent.tag}/{tag}", angle, expected)


def _read_object(
    annotation_index: AnnotationIndex, path: Path, entry: ImageEntry, element: Element
) -> None:
    location, name = locate_element(path, element), element.findtext("name")
    if not (name or "").strip():
        raise create_field_error(location, "object/name", name, "a class name")
    shapes = element.findall("robndbox") or element.findall("bndbox")
    if not shapes:
        raise InputError(
            f"{location}: object {name!r} has only {', '.join(child.tag for child in element)}; "
            "expected a bndbox or a robndbox"
        )
    is_scored = element.findtext("difficult", "").strip().lower() not in ("1", "true")
    cvat_rotation = element.find("attributes/attribute[name='rotation']")
    rotation_deg = 0 if cvat_rotation is None else _read_number(path, cvat_rotation, "value", 0)
    for shape in shapes:
        location = locate_element(path, shape)
        if shape.tag == "robndbox":
            annotation_index.add_polygon(
                location, entry, name, _read_rotated_box(path, shape), is_scored
            )
            continue
        _reject_unspecified_rotation(path, element)
        _reject_unspecified_rotation(path, shape)
        corners = [_read_number(path, shape, tag) for tag in _BOX_FIELDS]
        if rotation_deg:
            annotation_index.add_polygon(
                location, entry, name, rotate_box(corners, rotation_deg), is_scored
            )
        else:
            annotation_index.add_box(location, entry, name, corners, is_scored, _BOX_FIELDS)


def read(annotation_index: AnnotationIndex, path: Path, root: Element) -> None:
    image_path = annotation_index.file_index.resolve_paired_image(
        path, root.findtext("filename", "")
    )
    size = [_read_number(path, root, f"size/{side}", 0) for side in ("width", "height")]
    entry = annotation_index.register_label_file(image_path, path, size)
    objects = list(root.iter("object"))
    for element in objects:
        with collect_errors(annotation_index, path):
            _read_object(annotation_index, path, entry, element)
    inside_objects = {child for element in objects for child in element.iter()}
    for element in root.iter():
        if element.tag in (*_SHAPE_TAGS, "polygon", "xmin") and element not in inside_objects:
            location = locate_element(path, element)
            raise InputError(f"{location}: {element.tag} has no enclosing object element")
