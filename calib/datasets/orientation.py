"""EXIF orientation, and the coordinate frame that a label file uses for an oriented image.

flawd decodes an image as it is displayed. LabelMe, Ultralytics, Label Studio, LabelImg since
September 2020 and CVAT since 2022 label that frame. roLabelImg and older versions of LabelImg and
CVAT label the stored pixels.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from edge.core.image_codec import cv2

CoordinateFrame = Literal["displayed", "stored", "ambiguous"]
Corners = tuple[float, float, float, float]

_ORIENTATION_TAG = 0x0112
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_BIG_TIFF_VERSION = 43
_DESCRIPTIONS = {
    2: "mirrored horizontally",
    3: "rotated by 180 degrees",
    4: "mirrored vertically",
    5: "transposed",
    6: "rotated by 90 degrees clockwise",
    7: "transposed and rotated by 180 degrees",
    8: "rotated by 90 degrees counterclockwise",
}


def _parse_orientation(tiff: bytes) -> int:
    """Return the orientation in the first directory of a TIFF file or EXIF block, by default 1."""
    with suppress(KeyError, OverflowError, struct.error):  # Decoders also ignore a corrupt block.
        order = _BYTE_ORDERS[tiff[:2]]
        is_big_tiff = struct.unpack_from(f"{order}2xH", tiff) == (_BIG_TIFF_VERSION,)
        header, count, entry = (
            struct.Struct(order + layout)
            for layout in (("8xQ", "Q", "H10xH6x") if is_big_tiff else ("4xI", "H", "H6xH2x"))
        )
        (offset,) = header.unpack_from(tiff)
        for index in range(count.unpack_from(tiff, offset)[0]):
            tag, value = entry.unpack_from(tiff, offset + count.size + index * entry.size)
            if tag == _ORIENTATION_TAG and value in _DESCRIPTIONS:
                return int(value)
    return 1


def read_orientation(image_path: Path) -> int:
    """Return the EXIF orientation of a decodable image, from 1 (upright) to 8."""
    content = image_path.read_bytes()
    if content[:2] in _BYTE_ORDERS:
        return _parse_orientation(content)
    encoded = np.frombuffer(content, np.uint8)
    _, types, blocks = cv2.imdecodeWithMetadata(encoded, flags=cv2.IMREAD_GRAYSCALE)
    exif = dict(zip(types, blocks, strict=True)).get(cv2.IMAGE_METADATA_EXIF)
    return 1 if exif is None else _parse_orientation(np.asarray(exif).tobytes())


def get_stored_size(displayed_size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return displayed_size[::-1] if orientation >= 5 else displayed_size


def infer_frame(
    stated_size: Sequence[float | None], displayed_size: tuple[int, int], orientation: int
) -> CoordinateFrame | None:
    """Return the frame that has `stated_size` (width, height), or None if neither has it.

    A side that is None or 0 is not stated, and matches both frames.
    """
    is_displayed, is_stored = (
        all(not stated or stated == side for stated, side in zip(stated_size, size, strict=False))
        for size in (displayed_size, get_stored_size(displayed_size, orientation))
    )
    if is_displayed:
        return "ambiguous" if is_stored and orientation != 1 else "displayed"
    return "stored" if is_stored else None


def transform_box(corners: Corners, stored_size: tuple[int, int], orientation: int) -> Corners:
    """Map left, top, right and bottom from the stored frame to the displayed frame."""
    (left, top, right, bottom), (width, height) = corners, stored_size
    if orientation in (2, 3, 7, 8):
        left, right = width - right, width - left
    if orientation in (3, 4, 6, 7):
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if orientation >= 5 else (left, top, right, bottom)


def describe_ambiguity(label_path: Path, image_path: Path, orientation: int) -> str:
    return (
        f"{label_path}: {image_path} has EXIF orientation {orientation} "
        f"({_DESCRIPTIONS[orientation]}). Some tools label the displayed image and others the "
        "stored pixels, and this file does not determine which. For boxes on the displayed image, "
        "apply the orientation (`mogrify -auto-orient IMAGE`); for boxes on the stored pixels, "
        "remove it (`exiftool -Orientation= IMAGE`). Any size in this file must match the result"
    )
