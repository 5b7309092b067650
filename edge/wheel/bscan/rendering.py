"""Rendering of A-scans as one B-scan per channel, with depth down and circumference across."""

from __future__ import annotations

import math

import numpy as np

from edge.core.array_types import Floats, Ints, Pixels
from edge.core.image_codec import cv2
from edge.link.profile import WheelProfile

HEIGHT, WIDTH = 128, 256
COLUMN_MM, ROW_MM = 2.0, 1.0
OVERLAP_ROWS = 24
BLOCK_COLUMNS = 16  # columns per block, the unit of the signal checks
# An echo at or above SATURATION_LEVEL may be clipped.
FULL_SCALE_LEVEL, SATURATION_LEVEL = 255, 250
SURFACE, RIM_CRACK = "surface", "rim_crack"
FLAW_CLASSES = (SURFACE, "near_surface", "internal", RIM_CRACK)
MIN_FOLD_ASPECT_RATIO = 3  # width to height, above which a B-scan is folded
PLATE_HOLE = "plate_hole"


def resize_max_pool(samples: Pixels, count: int) -> Pixels:
    """Resize the last axis to `count` values by max pooling, which preserves peaks."""
    length = samples.shape[-1]
    flat = samples.reshape(-1, length)
    kernel_size = math.ceil(length / count)
    if length > count and length % count:  # an output bin may then overlap one more sample
        kernel_size += 1
    dilated = cv2.dilate(flat, np.ones((1, kernel_size), np.uint8), anchor=(0, 0))
    resized = cv2.resize(dilated, (count, len(flat)), interpolation=cv2.INTER_NEAREST)
    return np.asarray(resized, np.uint8).reshape(*samples.shape[:-1], count)


def get_steps_per_column(step_mm: float) -> int:
    return max(1, round(COLUMN_MM / step_mm))


def get_row_count(profile: WheelProfile) -> int:
    """Return the B-scan's row count. Rows are about 1 mm, so one network serves any range."""
    return math.ceil((profile.start_mm + profile.range_mm) / ROW_MM)


def reduce_steps_to_columns(samples: Pixels, steps_per_column: int, first_step: int = 0) -> Pixels:
    """Max-pool [steps, ...] to [columns, ...], with column boundaries counted from step 0."""
    step_offset = first_step % steps_per_column
    columns = np.zeros(
        (math.ceil((len(samples) + step_offset) / steps_per_column), *samples.shape[1:]), np.uint8
    )
    for offset in range(min(steps_per_column, len(samples))):
        steps = samples[offset::steps_per_column]
        destination = columns[(offset + step_offset) // steps_per_column :][: len(steps)]
        np.maximum(destination, steps, out=destination)
    return columns


def get_tile_top_rows(row_count: int) -> list[int]:
    """Return the first row of each overlapping tile that is needed to cover `row_count` rows."""
    tile_count = 1 + math.ceil(max(0, row_count - HEIGHT) / (HEIGHT - OVERLAP_ROWS))
    return [round(top) for top in np.linspace(0, max(0, row_count - HEIGHT), tile_count)]


def crop_tile(columns: Pixels, top: int) -> Pixels:
    """Crop [columns, channels, rows] to images of HEIGHT rows from `top`, padded with zeros."""
    tile = columns[..., top : top + HEIGHT]
    if padding_rows := HEIGHT - tile.shape[2]:
        tile = np.pad(tile, ((0, 0), (0, 0), (0, padding_rows)))
    return convert_columns_to_images(tile)


def compute_block_means(values: Floats | Pixels) -> Floats:
    """Return the mean of each block of columns. The last block may overlap its predecessor."""
    full_block_count = len(values) // BLOCK_COLUMNS
    blocks = values[: full_block_count * BLOCK_COLUMNS].reshape(
        full_block_count, BLOCK_COLUMNS, *values.shape[1:]
    )
    sum_dtype = np.uint16 if values.dtype == np.uint8 else np.float32  # integer sums are faster
    means = blocks.sum(1, dtype=sum_dtype) / np.float32(BLOCK_COLUMNS)
    if len(values) % BLOCK_COLUMNS:
        return np.concatenate([means, values[None, -BLOCK_COLUMNS:].mean(1, dtype=np.float32)])
    return np.asarray(means)


def convert_columns_to_images(columns: Pixels) -> Pixels:
    """Transpose [columns, channels, rows] to [channels, rows, columns, 1]."""
    width, channels, rows = columns.shape
    transposed = cv2.transpose(columns.reshape(width, -1))
    return np.asarray(transposed, np.uint8).reshape(channels, rows, width, 1)


def is_foldable(image: Pixels) -> bool:
    return bool(image.shape[1] > MIN_FOLD_ASPECT_RATIO * image.shape[0])


def fold_b_scan(image: Pixels, shape: tuple[int, int, int]) -> Pixels:
    """Stack a long B-scan's two halves vertically and resize, as in the paper's Algorithm 1."""
    height, width, planes = shape
    rows, columns = (height // 2, width * 2) if is_foldable(image) else (height, width)
    grey = resize_max_pool(resize_max_pool(image.max(2), columns).T.copy(), rows).T
    stacked = np.vstack(np.hsplit(grey, columns // width))
    return stacked[..., None].repeat(planes, 2)


def fold_boxes(corners: Floats, image: Pixels, shape: tuple[int, int, int]) -> tuple[Floats, Ints]:
    """Map B-scan boxes to the folded image, and return each result's source index.

    A box that crosses the fold is split in two.
    """
    height, width, _ = shape
    strip_count = 2 if is_foldable(image) else 1
    scaled = corners * np.tile(
        [width * strip_count / image.shape[1], height / strip_count / image.shape[0]], 2
    )
    folded = np.vstack(
        [
            scaled + np.tile([-width, height / 2], 2) * strip_index
            for strip_index in range(strip_count)
        ]
    )
    folded[:, ::2] = folded[:, ::2].clip(0, width)
    left, _, right, _ = folded.T
    is_visible = right - left >= 1
    return folded[is_visible], np.tile(np.arange(len(corners)), strip_count)[is_visible]


def unfold_boxes(corners: Floats, image: Pixels, shape: tuple[int, int, int]) -> Floats:
    """Map boxes on the folded image back to the B-scan."""
    height, width, _ = shape
    strip_count = 2 if is_foldable(image) else 1
    _, top, _, bottom = corners.T
    in_lower_half = (top + bottom >= height) & is_foldable(image)
    shifted = np.where(in_lower_half[:, None], corners - np.tile([-width, height / 2], 2), corners)
    unfolded: Floats = shifted * np.tile(
        [image.shape[1] / width / strip_count, image.shape[0] / height * strip_count], 2
    )
    return unfolded
