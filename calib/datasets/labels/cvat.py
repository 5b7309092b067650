"""CVAT for images: one XML file for many images."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from calib.datasets.annotation_index import AnnotationIndex, ImageEntry
from calib.datasets.file_index import infer_subset
from calib.datasets.labels.shapes import get_ellipse_bounds, rotate_box
from calib.datasets.labels.text import collect_errors, locate_element, parse_number
from edge.core.errors import InputError


def _read_outline(location: str, shape: Element) -> list[float]:
    def read_numbers(*names: str) -> list[float]:
        return [parse_number(location, f"{shape.tag}/@{name}", shape.get(name)) for name in names]

    (degrees,) = read_numbers("rotation") if "rotation" in shape.attrib else (0,)
    if shape.tag == "box":
        return rotate_box(read_numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        return get_ellipse_bounds(read_numbers("cx", "cy"), read_numbers("rx", "ry"), degrees)
    if shape.tag == "mask":
        left, top, width, height = read_numbers("left", "top", "width", "height")
        return [left, top, left + width, top + height]
    if shape.tag in ("polygon", "polyline", "points"):
        return [
            parse_number(location, f"{shape.tag}/@points, {'xy'[index % 2]}{index // 2 + 1}", cell)
            for index, cell in enumerate(re.split("[,;]", shape.get("points", "")))
        ]
    raise InputError(
        f"{location}: the shape is a {shape.tag}; expected a box, ellipse, mask, polygon, polyline "
        "or points"
    )


def _read_shapes(
    annotation_index: AnnotationIndex, path: Path, image: Element, entry: ImageEntry
) -> None:
    for shape in image:
        location = locate_element(path, shape)
        if shape.tag == "tag":
            entry.tags.append(shape.get("label", ""))
            continue
        is_ignored = any(
            attribute.get("name") in ("difficult", "is_crowd") and attribute.text in ("true", "1")
            for attribute in shape.iter("attribute")
        )
        with collect_errors(annotation_index, path):
            points = _read_outline(location, shape)
            annotation_index.add_polygon(
                location, entry, shape.get("label", ""), points, not is_ignored
            )


def read(annotation_index: AnnotationIndex, path: Path, root: Element) -> None:
    if root.find("track") is not None:
        raise InputError(f'{path}: it contains video tracks; export it as "CVAT for images"')
    for name in root.iterfind("meta//labels/label/name"):
        annotation_index.register_class(name.text)
    for image in root.iterfind("image"):
        with collect_errors(annotation_index, path):
            size = [
                parse_number(locate_element(path, image), f"image/@{side}", image.get(side, 0))
                for side in ("width", "height")
            ]
            subset = image.get("subset", "")
            image_path = annotation_index.file_index.resolve_image(
                path, image.get("name", ""), subset
            )
            entry = annotation_index.register_label_file(image_path, path, size)
            entry.assign_subset(infer_subset(subset))
            _read_shapes(annotation_index, path, image, entry)
