"""Decoding, validation and encoding of images as NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.core.array_types import Pixels
from edge.core.errors import InputError

# OpenCV reads its limits once, on import. A small file can declare huge image dimensions.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(1 << 26))
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
import cv2 as cv2

# For display: amplitude is dark on white, and the marker colour is neither red nor green.
INVERTED_GREY_LUT = (255 - 255 * (np.arange(256) / 255) ** 0.7).astype(np.uint8)
MARKER_RGB = (200, 0, 160)
MIN_16_BIT_PEAK = 1 << 14  # an image with a lower maximum may have 10, 12 or 14 bits


def _swap_red_blue(pixels: Pixels) -> Pixels:
    """Convert RGB to OpenCV's BGR, or the reverse."""
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)) if pixels.shape[2] == 3 else pixels


def _convert_to_uint8(pixels: NDArray[Any], source: object) -> Pixels:
    """Convert `pixels` to uint8, or raise InputError if their full scale is ambiguous.

    A file does not state how many of its 16 bits it uses, and amplitudes must not be guessed.
    """
    if pixels.dtype == np.uint8:
        return pixels
    # Multiples of 257 are 8-bit values that were scaled to the full range.
    if pixels.dtype == np.uint16 and (pixels.max() >= MIN_16_BIT_PEAK or not (pixels % 257).any()):
        return np.asarray(pixels >> 8, np.uint8)
    raise InputError(
        f"{source}: its bit depth is {pixels.dtype.itemsize * 8} ({pixels.dtype}), with values up "
        f"to {pixels.max():g}, so its full scale is unknown: save it with 8 bits"
    )


def decode_image(content: bytes, source: object, planes: int | None = 3) -> Pixels:
    """Decode `content` to RGB or grey [height, width, planes]; `planes=None` keeps the file's."""
    flag = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR, None: cv2.IMREAD_ANYCOLOR}[planes]
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flag | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError(f"{source}: cannot decode; expected an image of at most 64 megapixels")
    return _swap_red_blue(np.atleast_3d(_convert_to_uint8(pixels, source)))


def check_image_sequence(images: object, name: str) -> None:
    """Raise InputError for a single image, whose rows would otherwise be iterated as images."""
    if not isinstance(images, Iterable):
        raise InputError(f"{name}: a {type(images).__name__}; expected a list of images")
    if isinstance(images, np.ndarray) and images.shape[2:] < (5,) and images.ndim < 4:
        raise InputError(f"{name}: one image of shape {images.shape}; expected a list of images")


def validate_image(image: object, name: str) -> Pixels:
    """Return a caller's RGB or grey array as [height, width, channels]."""
    if not isinstance(image, np.ndarray):
        raise InputError(f"{name}: a {type(image).__name__}; expected a NumPy array of uint8")
    is_image = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3))
    if image.dtype != np.uint8 or not is_image or not image.size:
        raise InputError(
            f"{name}: {image.dtype} of shape {image.shape}; expected uint8 from 0 to 255, of shape "
            "(height, width, 3) in RGB order or (height, width)"
        )
    return np.ascontiguousarray(np.atleast_3d(image))


def encode_png(pixels: Pixels) -> bytes:
    return cv2.imencode(".png", _swap_red_blue(pixels))[1].tobytes()
