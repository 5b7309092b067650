"""The index of a directory of labelled images, which each format's reader populates."""

from __future__ import annotations

import math
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from calib.datasets.file_index import SUBSETS, FileIndex, Subset
from calib.datasets.orientation import (
    CoordinateFrame,
    describe_ambiguity,
    get_stored_size,
    infer_frame,
    read_orientation,
    transform_box,
)
from edge.core.boxes import compute_iou
from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.files.images import read_image

BOUNDS_TOLERANCE_PX = 1.5  # tools round, and VOC counts from 1
DUPLICATE_BOX_IOU = 0.85
_EDGE_NAMES = ("left", "top", "right", "bottom")


def normalise_class_name(name: object) -> str:
    """Return `name` in Unicode NFC, with whitespace collapsed to single spaces."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("\0", " ").split())


def compute_image_fingerprint(image_path: Path) -> str:
    """Hash the file name and content, so that a copy in another directory has the same value."""
    return compute_short_digest(os.fsencode(image_path.name) + image_path.read_bytes())


def _describe_invalid_box(
    corners: Sequence[float], size: tuple[int, int], image_name: str, field_names: Sequence[str]
) -> str | None:
    """Return why `corners` are no box on an image of `size` (width, height), or None."""
    for axis, limit in enumerate(size):
        (low, high), (low_name, high_name) = corners[axis::2], field_names[axis::2]
        outside = f"is outside {image_name}, which is {size[0]} x {size[1]}"
        if not -math.inf < low < high < math.inf:
            return f"has no area: {high_name} is {high:g}; expected more than {low_name}={low:g}"
        if low >= limit:
            return f"{outside}: {low_name} is {low:g}; expected less than {limit}"
        if high <= 0:
            return f"{outside}: {high_name} is {high:g}; expected more than 0"
    if max(corners) <= 1 and any(value % 1 for value in corners):
        return "is within the first pixel; expected pixels, not fractions of the image size"
    return None


@dataclass(frozen=True)
class BoxLabel:
    name: str
    corners: tuple[float, float, float, float]
    file: Path
    is_scored: bool = True  # False for a difficult or crowd box, which evaluation ignores.


@dataclass
class ImageEntry:
    path: Path
    size: tuple[int, int]  # width, height
    is_blank: bool
    labels: list[BoxLabel] = field(default_factory=list)
    # The label files that refer to this image.
    label_files: list[Path] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # Image-level labels.
    subset: Subset | None = None  # The subset in the predefined split, if any.
    # The frame of the coordinates in `label_files[-1]`. `labels` are always as displayed.
    coordinate_frame: CoordinateFrame = "displayed"

    @cached_property
    def orientation(self) -> int:
        return read_orientation(self.path)

    @cached_property
    def fingerprint(self) -> str:
        return compute_image_fingerprint(self.path)

    @property
    def class_names(self) -> list[str]:
        return [label.name for label in self.labels if label.is_scored]

    def assign_subset(self, subset: Subset | None) -> None:
        """Assign `subset`. An image that is listed in two subsets is held out of training."""
        self.subset = max(filter(None, (self.subset, subset)), key=SUBSETS.index, default=None)


class AnnotationIndex:
    def __init__(self, root: Path) -> None:
        self.root, self.file_index = root, FileIndex(root)
        self.formats: list[str] = []
        self.entries: dict[Path, ImageEntry] = {}
        self.classes: list[str] = []  # In the data set's order, including classes without boxes.
        self.landmarks: list[str] = []
        self.metadata: dict[str, object] = {}  # The `flawd` table of a data.yaml that flawd wrote.
        self.warnings: list[str] = []
        self.errors: list[str] = []
        self._class_names_by_key: dict[str, str] = {}

    @property
    def used_classes(self) -> list[str]:
        used = {label.name for entry in self.entries.values() for label in entry.labels}
        return [name for name in self.classes if name in used]

    def ensure_entry(self, path: Path) -> ImageEntry:
        if path not in self.entries:
            grey = read_image(path, 1)
            self.entries[path] = ImageEntry(path, (grey.shape[1], grey.shape[0]), not np.ptp(grey))
        return self.entries[path]

    def register_label_file(
        self, image_path: Path, file: Path, size: Sequence[float | None] = ()
    ) -> ImageEntry:
        """Record that `file` labels the image, check its stated `size`, and return the entry."""
        entry = self.ensure_entry(image_path)
        if file in entry.label_files:
            raise InputError(f"{file}: two of its entries resolve to the same image, {image_path}")
        entry.label_files.append(file)
        frame = infer_frame(size, entry.size, entry.orientation)
        if not frame:
            raise InputError(
                f"{file}: it states the image size {size[0] or 0:g} x {size[1] or 0:g}; "
                f"expected {entry.size[0]} x {entry.size[1]}, the size of {image_path.name}"
            )
        entry.coordinate_frame = frame
        return entry

    def register_class(self, name: object) -> str:
        """Return the canonical class name. Names that differ only in case or spacing are equal."""
        text = normalise_class_name(name)
        if text.casefold() not in self._class_names_by_key:
            self._class_names_by_key[text.casefold()] = text
            self.classes.append(text)
        return self._class_names_by_key[text.casefold()]

    def add_box(
        self,
        location: str,
        entry: ImageEntry,
        name: object,
        corners: Sequence[float],
        is_scored: bool = True,
        field_names: Sequence[str] = _EDGE_NAMES,
    ) -> None:
        """Add a box in pixels of `entry.coordinate_frame`. Errors name its edges `field_names`."""
        if entry.coordinate_frame == "ambiguous":
            raise InputError(
                describe_ambiguity(entry.label_files[-1], entry.path, entry.orientation)
            )
        orientation = entry.orientation if entry.coordinate_frame == "stored" else 1
        size = get_stored_size(entry.size, orientation)
        left, top, right, bottom = corners
        description = f"{location}: the box ({left:g}, {top:g}, {right:g}, {bottom:g})"
        if not normalise_class_name(name):
            raise InputError(f"{description} has an empty label; expected a class name")
        if cause := _describe_invalid_box(corners, size, entry.path.name, field_names):
            raise InputError(f"{description} {cause}")
        clipped = max(left, 0), max(top, 0), min(right, size[0]), min(bottom, size[1])
        if max(abs(a - b) for a, b in zip(clipped, corners, strict=True)) > BOUNDS_TOLERANCE_PX:
            self.warnings.append(
                f"{description} is partly outside {entry.path.name}, and is clipped"
            )
        displayed = transform_box(clipped, size, orientation)
        self._add_label(
            description,
            entry,
            BoxLabel(self.register_class(name), displayed, entry.label_files[-1], is_scored),
        )

    def add_polygon(
        self,
        location: str,
        entry: ImageEntry,
        name: object,
        points: Sequence[float],
        is_scored: bool = True,
    ) -> None:
        """Add the bounding box of `points` (x, y, x, y, ...). A line gets a width of one pixel."""
        if len(points) < 4 or len(points) % 2:
            raise InputError(
                f"{location}: the shape has {len(points)} coordinates; "
                "expected at least 2 x, y pairs"
            )
        low, high = (reduce(np.reshape(points, (-1, 2)), 0) for reduce in (np.min, np.max))
        is_zero_extent = (high == low) & (high != low)[::-1]
        self.add_box(
            location,
            entry,
            name,
            np.r_[low - is_zero_extent / 2, high + is_zero_extent / 2].tolist(),
            is_scored,
        )

    def _add_label(self, description: str, entry: ImageEntry, label: BoxLabel) -> None:
        existing_corners = np.reshape([existing.corners for existing in entry.labels], (-1, 4))
        (overlaps,) = compute_iou(np.array([label.corners]), existing_corners)
        duplicates = list(compress(entry.labels, overlaps >= DUPLICATE_BOX_IOU))
        if same_class := [existing for existing in duplicates if existing.name == label.name]:
            if same_class[0].file == label.file:
                self.warnings.append(f"{description} is listed twice, and counts once")
        elif conflicts := [existing for existing in duplicates if existing.file != label.file]:
            self.errors.append(
                f"{description} is {label.name}, but {conflicts[0].name} in {conflicts[0].file}"
            )
        else:
            if entry.label_files[0] != label.file:
                self.warnings.append(
                    f"{description} is not in {entry.label_files[0]}, and is added to its boxes"
                )
            entry.labels.append(label)
