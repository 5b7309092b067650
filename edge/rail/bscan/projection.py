"""Project echoes into rail coordinates, and render them as B-scan images.

Training, calibration and the device share this code.

An image has two strips. The head strip shows the head probes by unfolded depth: straight in red,
inner in green, outer in blue. The section below it shows the full rail height: 0° in red, the
forward web probe in green, the backward one in blue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from edge.core.array_types import Flags, Floats, Ints, Pixels
from edge.core.messages import Echoes
from edge.link.profile import HEAD_DEPTH_MM, Channel, RailProfile

HEIGHT, WIDTH = 160, 320
RED, GREEN, BLUE = range(3)
HEAD_ROWS = 48
COLUMN_MM = 3.0
HEAD_ROW_MM = 128 / HEAD_ROWS
SECTION_ROW_MM = 2.0
WINDOW_MM = WIDTH * COLUMN_MM

# Echoes of one reflector fall on one pixel, which sums their weights. Echoes at or above the
# evaluation level have similar weights, so that three outweigh any single spike. The sum of weaker
# echoes is capped below the weight of one such echo.
_WEIGHT_DB = (-12, -6, -4, -2, -0.5, 0, 2, 6, 18)
_WEIGHT = (1, 1, 2, 4, 6, 19, 25, 30, 35)
_MAX_WEAK_ECHO_WEIGHT = 10
_BRIGHTNESS = np.round(255 * np.sqrt(np.arange(241) / 240)).astype(np.uint8)
_FINEST_STEP_MM = 1.8  # finer steps give more echoes per reflector, so each weighs less
UNGRADED_DB = 4.0


@dataclass(frozen=True)
class Points:
    """Echoes in rail coordinates, as parallel arrays."""

    carriage_mm: Floats
    x_mm: Floats
    depth_mm: Floats
    amplitude_db: Floats
    channel: Ints
    row: Ints  # -1 where the echo lies outside its strip
    plane: Ints
    weight: Ints

    def __len__(self) -> int:
        return len(self.x_mm)

    def __getitem__(self, index: Flags | Ints | slice) -> Points:
        if not isinstance(index, slice) and index.dtype == bool:
            index = index.nonzero()[0]  # convert the mask once, not for each column
        return Points(*[column[index] for column in vars(self).values()])

    @staticmethod
    def concatenate(parts: Sequence[Points]) -> Points:
        return Points(
            *(np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS)
        )


_COLUMNS = [field.name for field in fields(Points)]


def _get_colour_plane(channel: Channel) -> int:
    if channel.role == "web":
        return GREEN if channel.direction > 0 else BLUE
    return {"head_inner": GREEN, "head_outer": BLUE}.get(channel.role, RED)


class Projector:
    """Maps an instrument's echoes to the positions of their reflectors."""

    def __init__(self, profile: RailProfile) -> None:
        channels = profile.channels
        self._offset_mm = np.array([channel.offset_mm for channel in channels])
        self._along_mm_us = np.array(
            [channel.path_mm_us * channel.longitudinal_component for channel in channels]
        )
        self._down_mm_us = np.array(
            [channel.path_mm_us * channel.vertical_component for channel in channels]
        )
        in_head = np.array([channel.role.startswith("head") for channel in channels])
        self._first_row = np.where(in_head, 0.0, HEAD_ROWS)
        self._end_row = np.where(in_head, HEAD_ROWS, HEIGHT)
        self._row_mm = np.where(in_head, HEAD_ROW_MM, SECTION_ROW_MM)
        self._plane = np.array([_get_colour_plane(channel) for channel in channels])
        self._weight_scale = min(1.0, profile.step_mm / _FINEST_STEP_MM)

    def __call__(self, echoes: Echoes) -> Points:
        channel = echoes.channel
        carriage_mm = echoes.position_mm[echoes.step]
        x_mm = carriage_mm + self._offset_mm[channel] + echoes.time_us * self._along_mm_us[channel]
        depth_mm = echoes.time_us * self._down_mm_us[channel]
        row = (self._first_row[channel] + depth_mm / self._row_mm[channel]).astype(np.int64)
        row[row >= self._end_row[channel]] = -1
        amplitude_db = np.where(np.isnan(echoes.amplitude_db), UNGRADED_DB, echoes.amplitude_db)
        weight = np.ceil(np.interp(amplitude_db, _WEIGHT_DB, _WEIGHT) * self._weight_scale)
        plane = self._plane[channel]
        return Points(
            carriage_mm, x_mm, depth_mm, amplitude_db, channel, row, plane, weight.astype(np.int64)
        )


def compute_columns(x_mm: Floats, left_mm: float) -> Ints:
    return np.floor((x_mm - left_mm) / COLUMN_MM).astype(np.int64)


def render_b_scan(points: Points, left_mm: float) -> Pixels:
    """Render the [HEIGHT, WIDTH, 3] image of the window that starts at `left_mm`."""
    column = compute_columns(points.x_mm, left_mm)
    visible = ((column >= 0) & (column < WIDTH) & (points.row >= 0)).nonzero()[0]
    pixel_index = ((points.row * WIDTH + column) * 3 + points.plane)[visible]
    # Grouping each pixel's echoes under the index of one of them avoids a sort.
    representative = np.empty(HEIGHT * WIDTH * 3, np.int32)
    representative[pixel_index] = np.arange(len(pixel_index))
    group = representative[pixel_index].astype(np.intp)
    weight, is_weak = points.weight[visible], points.amplitude_db[visible] < 0
    excess = np.maximum(np.bincount(group, weight * is_weak) - _MAX_WEAK_ECHO_WEIGHT, 0)
    total = (np.bincount(group, weight) - excess).astype(np.int64)
    image = np.zeros(HEIGHT * WIDTH * 3, np.uint8)
    image[pixel_index] = _BRIGHTNESS.take(total[group], mode="clip")
    return image.reshape(HEIGHT, WIDTH, 3)


def get_row_depth_mm(row: float) -> float:
    """Return the depth in mm under the running surface, with head beam bounces folded back."""
    if row >= HEAD_ROWS:
        return (row - HEAD_ROWS) * SECTION_ROW_MM
    unfolded_mm = max(row, 0) * HEAD_ROW_MM
    return HEAD_DEPTH_MM - abs(unfolded_mm % (2 * HEAD_DEPTH_MM) - HEAD_DEPTH_MM)
