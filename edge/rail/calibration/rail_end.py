"""Locate a joint's rail end, and its echoes on a head probe, while the offsets are unknown."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Floats
from edge.link.profile import Channel, RailProfile
from edge.rail.bscan.bolt_holes import BoltHoles
from edge.rail.bscan.projection import Points
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS

MIN_HOLE_DISTANCE_MM = 40.0  # from a rail end to a hole's centre
# The maximum distance of each feature from the rail end.
SYMMETRY_TOLERANCE_MM, CORNER_RADIUS_MM, GAP_RADIUS_MM = 15.0, 20.0, 12.0
CORNER_ECHO_COUNT = 6
# The weight of each feature, relative to one hole that has a symmetric partner.
CORNER_WEIGHT, GAP_WEIGHT = 2.5, 3.0
MIN_SCORE_MARGIN = 1.5  # over the score at any other position

COLUMN_RADIUS_MM, LAYER_MM, LAYER_ECHO_COUNT, LAYER_COUNT = 25.0, 8.0, 3, 16
BAND_CELL_MM, MAX_OCCUPIED_CELL_COUNT = 50.0, 8  # a layer in more cells is a noise band
PEAK_SEPARATION_MM = 150.0
PRIOR_RADIUS_MM, PRIOR_WEIGHT = 80.0, 1.5  # favours the profile's offset in a near tie
# A straight probe's beam reaches the head's lower corner via the end face, so that echo is
# projected beyond the rail end.
MAX_DIRECT_DEPTH_MM, INDIRECT_OFFSET_MM = 30.0, 54.0


def _count_neighbours(x_mm: Floats, positions_mm: Floats, radius_mm: float) -> Floats:
    x_mm = np.sort(x_mm)
    count = x_mm.searchsorted(positions_mm + radius_mm) - x_mm.searchsorted(
        positions_mm - radius_mm
    )
    return count.astype(float)


def locate_rail_end(points: Points, profile: RailProfile, holes: BoltHoles) -> tuple[float, bool]:
    """Return the rail end's position in mm, and whether it clearly outscores all others.

    The score has three features: the holes are symmetric about the rail end, the web probes receive
    its corner echo at the base, and the back wall has a gap there.
    """
    positions_mm = np.arange(holes.x_mm[0] - 200, holes.x_mm[-1] + 200)
    hole_distance_mm = abs(positions_mm[:, None] - holes.x_mm).min(1)
    positions_mm = positions_mm[hole_distance_mm >= MIN_HOLE_DISTANCE_MM]
    mirrored_mm = 2 * positions_mm[:, None, None] - holes.x_mm[:, None]
    symmetry = (0.5 ** ((abs(mirrored_mm - holes.x_mm).min(2) / SYMMETRY_TOLERANCE_MM) ** 2)).sum(1)

    tolerance_mm = DEFAULT_RAIL_PARAMETERS.back_wall.height_tolerance_mm
    at_base = points[abs(points.depth_mm - profile.rail_height_mm) <= tolerance_mm]
    in_web = np.array([channel.role == "web" for channel in profile.channels])[at_base.channel]
    corner = (
        _count_neighbours(at_base.x_mm[in_web], positions_mm, CORNER_RADIUS_MM) / CORNER_ECHO_COUNT
    )
    back_wall = at_base[
        (at_base.channel == profile.normal_channel_index) & (at_base.amplitude_db >= 0)
    ]
    back_wall_counts = _count_neighbours(back_wall.x_mm, positions_mm, GAP_RADIUS_MM)
    gap = 1 - back_wall_counts / max(float(np.median(back_wall_counts)), 1)
    score = symmetry + CORNER_WEIGHT * corner.clip(0, 1) + GAP_WEIGHT * gap.clip(0, 1)
    best_mm = float(positions_mm[score.argmax()])
    runner_up = score[abs(positions_mm - best_mm) > PEAK_SEPARATION_MM / 2].max(initial=0)
    return best_mm, bool(score.max() - runner_up >= MIN_SCORE_MARGIN)


@dataclass(frozen=True)
class EchoColumn:
    x_mm: float
    spread_mm: float
    peak_ratio: float  # its height divided by that of the second-highest column


def find_echo_column(
    channel_points: Points, channel: Channel, expected_mm: float
) -> EchoColumn | None:
    """Return the position that has echoes at the most depths, or None if echoes are too few.

    A rail end gives echoes at many depths at one position. Noise gives them at one depth at many
    positions.
    """
    layer = (channel_points.depth_mm // LAYER_MM).astype(int)
    layers = [channel_points.x_mm[layer == index] for index in range(LAYER_COUNT)]
    quiet_flags = [
        len(np.unique(x_mm // BAND_CELL_MM)) <= MAX_OCCUPIED_CELL_COUNT for x_mm in layers
    ]
    channel_points = channel_points[np.isin(layer, np.flatnonzero(quiet_flags))]
    if len(channel_points) < LAYER_ECHO_COUNT:
        return None
    height = np.zeros(len(channel_points))
    for x_mm in (
        layer_x_mm for layer_x_mm, is_quiet in zip(layers, quiet_flags, strict=True) if is_quiet
    ):
        height += (
            _count_neighbours(x_mm, channel_points.x_mm, COLUMN_RADIUS_MM) / LAYER_ECHO_COUNT
        ).clip(0, 1)
    best_index = (
        height
        * np.where(abs(channel_points.x_mm - expected_mm) <= PRIOR_RADIUS_MM, PRIOR_WEIGHT, 1)
    ).argmax()
    distance_mm = abs(channel_points.x_mm - channel_points.x_mm[best_index])
    peak_ratio = float(height[best_index] / height[distance_mm > PEAK_SEPARATION_MM].max(initial=1))
    column = channel_points[distance_mm <= COLUMN_RADIUS_MM]
    x_mm, spread_mm = float(np.median(column.x_mm)), float(column.x_mm.std())
    if channel.role == "head_straight":
        x_mm -= (
            channel.direction
            * INDIRECT_OFFSET_MM
            * (float(np.median(column.depth_mm)) > MAX_DIRECT_DEPTH_MM)
        )
        spread_mm += INDIRECT_OFFSET_MM / 2
    return EchoColumn(x_mm, spread_mm, peak_ratio)
