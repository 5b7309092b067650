"""Letterboxing of an image of any size to a network's input, as the model's manifest specifies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from edge.core.array_types import Floats, Pixels
from edge.core.image_codec import cv2
from edge.core.toml_config import StrictModel

PixelValue = Annotated[int, Field(ge=0, le=255)]
SideLength = Annotated[int, Field(ge=32, le=2048)]


class LetterboxConfig(StrictModel):
    place: Literal["corner", "centre"] = "corner"  # "corner" is the top left
    ground: tuple[PixelValue, PixelValue, PixelValue] = (0, 0, 0)  # the RGB padding colour
    # Linear downscaling can skip a one-pixel mark. "marks" keeps the value that differs most from
    # the padding colour, both in downscaling and in the conversion to grey.
    shrinking: Literal["marks", "linear"] = "marks"
    sides: tuple[SideLength, SideLength] | None = None  # maximum (short side, long side)


@dataclass(frozen=True)
class LetterboxTransform:
    """The scale and offset that map image coordinates to network input coordinates."""

    scale: Floats  # [4], in the order of a box's corners
    offset: Floats

    def map_to_input(self, corners: Floats) -> Floats:
        return corners * self.scale + self.offset

    def map_to_image(self, corners: Floats) -> Floats:
        return (corners - self.offset) / self.scale


def compute_resized_shape(rows: int, columns: int, sides: tuple[int, int]) -> tuple[int, int]:
    """Return (rows, columns) after resizing to `sides`, as torchvision's detectors do."""
    scale = min(sides[0] / min(rows, columns), sides[1] / max(rows, columns))
    return max(1, math.floor(rows * scale)), max(1, math.floor(columns * scale))


def _select_max_contrast(high: Pixels, low: Pixels, background: NDArray[Any]) -> Pixels:
    """Select, per pixel, whichever of `high` and `low` differs more from `background`."""
    return np.where(high - background >= background - low, high, low) if background.any() else high


def _convert_planes(pixels: Pixels, planes: int, config: LetterboxConfig) -> Pixels:
    if pixels.shape[2] == 1:
        return pixels.repeat(planes, 2)
    if config.shrinking == "linear":
        return np.atleast_3d(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    high, low = pixels.max(2, keepdims=True), pixels.min(2, keepdims=True)
    return _select_max_contrast(high, low, np.mean([config.ground], 1))


def _dilate_marks(pixels: Pixels, side: int, background: NDArray[Any]) -> Pixels:
    """Dilate bright and dark marks by `side` pixels, so that they survive downscaling."""
    kernel = np.ones((side, side), np.uint8)
    high, low = np.array([cv2.dilate(pixels, kernel), cv2.erode(pixels, kernel)], np.uint8)
    return _select_max_contrast(np.atleast_3d(high), np.atleast_3d(low), background)


def letterbox_image(
    pixels: Pixels, shape: tuple[int, int, int], config: LetterboxConfig
) -> tuple[Pixels, LetterboxTransform]:
    height, width, planes = shape
    if pixels.shape == shape:
        return pixels, LetterboxTransform(np.ones(4), np.zeros(4))
    if pixels.shape[2] != planes:
        pixels = _convert_planes(pixels, planes, config)
    rows, columns = source_size = pixels.shape[:2]
    if config.sides:
        rows, columns = compute_resized_shape(rows, columns, config.sides)
    scale = min(height / rows, width / columns, 1 if config.sides else math.inf)
    rows, columns = max(1, round(rows * scale)), max(1, round(columns * scale))
    background = np.array(
        config.ground if planes == 3 else [round(np.mean(config.ground))], np.int16
    )
    if (
        config.shrinking == "marks"
        and (downscale_factor := max(source_size) / max(rows, columns)) > 2
    ):
        pixels = _dilate_marks(pixels, math.ceil(downscale_factor), background)
    is_centred = config.place == "centre"
    top, left = ((height - rows) // 2, (width - columns) // 2) if is_centred else (0, 0)
    letterboxed = np.full(shape, background, np.uint8)
    image_region = letterboxed[top : top + rows, left : left + columns]
    image_region[:] = np.atleast_3d(cv2.resize(pixels, (columns, rows)))
    scales = np.array([columns / source_size[1], rows / source_size[0]] * 2)
    return letterboxed, LetterboxTransform(scales, np.array([left, top] * 2, float))
