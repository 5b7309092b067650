"""One line of YOLO text: a class index, then a box or a polygon in fractions of the image size."""

from __future__ import annotations

import re
from dataclasses import dataclass

from calib.datasets.labels.text import create_field_error, parse_float
from edge.core.errors import InputError

# A shape may cross the image border. A value beyond this margin is in another unit.
MAX_OVERHANG = 0.5
_SEPARATOR = re.compile(r"\s*;\s*|,?\s+")
_BOX_FIELDS = ("class", "x_center", "y_center", "width", "height")
_LAYOUT = "`class x_center y_center width height`, or a class and at least 3 `x y` pairs"


@dataclass(frozen=True)
class YoloLabel:
    location: str  # file and line
    class_index: int
    points: tuple[float, ...]  # x, y pairs: a polygon, or a box's top left and bottom right


def parse_line(location: str, line: str, keypoint_column_count: int = 0) -> YoloLabel:
    """Parse a non-blank line, or raise an InputError that names the first invalid column.

    `keypoint_column_count` columns may follow a box in a pose dataset, and are discarded.
    """
    cells = _SEPARATOR.split(line.strip().rstrip(";, \t"))
    box_length = len(_BOX_FIELDS)
    if len(cells) == box_length + keypoint_column_count:
        cells = cells[:box_length]
    is_box = bool(keypoint_column_count) or len(cells) <= box_length + 1

    def create_error(index: int, expected: str) -> InputError:
        names = _BOX_FIELDS if is_box else ("class", *"xy" * len(cells))
        field = f"column {index + 1}" + (f" ({names[index]})" if index < len(names) else "")
        value = cells[index] if index < len(cells) else None
        return create_field_error(location, field, value, expected)

    class_index, *values = map(parse_float, cells)
    if not class_index.is_integer() or class_index < 0:
        raise create_error(0, f"an integer from 0, in a space-separated line of {_LAYOUT}")
    for index, value in enumerate(values[:4] if is_box else values, 1):
        fraction = f"fraction of the image {'width' if index % 2 else 'height'}"
        if is_box and index > 2 and not 0 < value <= 1 + MAX_OVERHANG:
            raise create_error(index, f"a positive {fraction}, at most 1")
        if not -MAX_OVERHANG <= value <= 1 + MAX_OVERHANG:
            raise create_error(index, f"a {fraction}, from 0 to 1")
    if is_box and len(cells) > box_length:
        keypoints = f"the {keypoint_column_count} keypoint columns of kpt_shape"
        alternative = keypoints if keypoint_column_count else "more `x y` pairs, but no confidence"
        raise create_error(box_length, f"the end of the line, or {alternative}")
    if len(cells) < box_length or len(values) % 2:
        raise create_error(len(cells), _LAYOUT)
    if not is_box:
        return YoloLabel(location, int(class_index), tuple(values))
    x, y, width, height = values
    for index, center, size in ((1, x, width), (2, y, height)):
        if not -size / 2 < center < 1 + size / 2:
            raise create_error(index, "a fraction from 0 to 1: the box is outside the image")
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return YoloLabel(location, int(class_index), corners)
