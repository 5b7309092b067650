"""Overview images of a revolution, for the console."""

from __future__ import annotations

import math

import numpy as np

from edge.core.array_types import Pixels
from edge.core.image_codec import INVERTED_GREY_LUT, MARKER_RGB, cv2
from edge.wheel.bscan.rendering import resize_max_pool
from edge.wheel.bscan.revolution import Revolution

POLAR_PX, HUB_ROWS, RIM_ROWS = 520, 110, 128
ANGLE_BIN_COUNT = 720
MARKER_RADIUS_PX = 14
HUB_RADIUS_FRACTION = HUB_ROWS / (HUB_ROWS + RIM_ROWS)
ENTRY_MM, BACK_WALL_MM = 5, 4  # masked around the entry and back-wall echoes, which dominate


def _resample_by_angle(values: Pixels, revolution: Revolution) -> Pixels:
    """Resample [columns, n] to [n, ANGLE_BIN_COUNT], starting at the wheel's datum."""
    return np.roll(
        resize_max_pool(values.T.copy(), ANGLE_BIN_COUNT),
        round(revolution.datum_deg / 360 * ANGLE_BIN_COUNT),
        1,
    )


def render_channel_map(revolution: Revolution) -> Pixels:
    """Render the peak amplitude on the unrolled tread, with angle across and channels down."""
    back_wall_mm = revolution.recipe.back_wall_mm
    stop_row = round((back_wall_mm - BACK_WALL_MM) / revolution.row_mm) if back_wall_mm else None
    interior = revolution.columns[..., round(ENTRY_MM / revolution.row_mm) : stop_row]
    image: Pixels = INVERTED_GREY_LUT[_resample_by_angle(interior.max(2, initial=0), revolution)][
        ..., None
    ]
    return image


def render_polar_map(revolution: Revolution) -> Pixels:
    """Render the side view of the wheel: tread outermost, 0° at the top, angles clockwise."""
    peak_levels = _resample_by_angle(
        resize_max_pool(revolution.columns.max(1), RIM_ROWS), revolution
    )
    rings = np.vstack([np.zeros((HUB_ROWS, ANGLE_BIN_COUNT), np.uint8), peak_levels[::-1]]).T
    centre = (POLAR_PX / 2,) * 2
    flags = cv2.WARP_INVERSE_MAP | cv2.WARP_FILL_OUTLIERS | cv2.INTER_LINEAR
    disc = cv2.warpPolar(
        np.roll(rings, -ANGLE_BIN_COUNT // 4, 0),
        (POLAR_PX, POLAR_PX),
        centre,
        POLAR_PX / 2 - 2,
        flags,
    )
    image: Pixels = INVERTED_GREY_LUT[np.asarray(disc, np.uint8)][..., None]
    return image


def draw_alarm_markers(polar_map: Pixels, revolution: Revolution) -> Pixels:
    """Return an RGB copy of the polar map with a circle around each alarm."""
    canvas, centre = polar_map.repeat(3, 2), (POLAR_PX / 2,) * 2
    for alarm in revolution.alarms:
        depth_fraction = alarm.depth_mm / revolution.depth_mm * (1 - HUB_RADIUS_FRACTION)
        radius, angle = (POLAR_PX / 2 - 2) * (1 - depth_fraction), math.radians(alarm.angle_deg)
        marker_centre = (
            round(centre[0] + radius * math.sin(angle)),
            round(centre[1] - radius * math.cos(angle)),
        )
        cv2.circle(canvas, marker_centre, MARKER_RADIUS_PX, MARKER_RGB, 3, cv2.LINE_AA)
    return canvas
