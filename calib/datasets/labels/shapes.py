"""Converts rotated boxes and ellipses to points."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence


def rotate_box(
    corners: Sequence[float], degrees: float, pivot: Sequence[float] = ()
) -> list[float]:
    """Return the corner points of a box rotated clockwise about `pivot`, by default its centre."""
    left, top, right, bottom = corners
    pivot = pivot or ((left + right) / 2, (top + bottom) / 2)
    centre, rotation = complex(*pivot), cmath.exp(1j * math.radians(degrees))
    points = [
        centre + (complex(x, y) - centre) * rotation for x in (left, right) for y in (top, bottom)
    ]
    return [value for point in points for value in (point.real, point.imag)]


def get_ellipse_bounds(
    centre: Sequence[float], radii: Sequence[float], degrees: float = 0
) -> list[float]:
    """Return the left, top, right and bottom of a rotated ellipse."""
    (x, y), (radius_x, radius_y), angle_rad = centre, radii, math.radians(degrees)
    half_width = math.hypot(radius_x * math.cos(angle_rad), radius_y * math.sin(angle_rad))
    half_height = math.hypot(radius_x * math.sin(angle_rad), radius_y * math.cos(angle_rad))
    return [x - half_width, y - half_height, x + half_width, y + half_height]
