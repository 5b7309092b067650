"""Check from a channel's echoes which probe is connected to it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edge.link.profile import Channel
from edge.rail.bscan.projection import Points

MAX_ECHO_LAG = 6  # this many later echoes are searched for one of the same trace
PAIR_TRAVEL_RANGE_MM = (3.0, 12.0)  # between two echoes that give a trace's slope
SLOPE_TOLERANCE = 0.45  # as a fraction of the slope that the probe's angle gives
MIN_PAIR_COUNT, MIN_PAIR_RATIO = 12, 2.5


def _count_trace_pairs(channel_points: Points, channel: Channel) -> tuple[int, int]:
    """Count the echo pairs on a trace with this probe's slope, and with the opposite slope.

    `channel_points` is in order of travel. A forward probe approaches its reflector, so its sound
    path shortens.
    """
    path_mm, counts = channel_points.depth_mm / channel.vertical_component, np.zeros(2, int)
    for lag in range(1, MAX_ECHO_LAG + 1):
        moved_mm = channel_points.carriage_mm[lag:] - channel_points.carriage_mm[:-lag]
        in_range = (moved_mm >= PAIR_TRAVEL_RANGE_MM[0]) & (moved_mm <= PAIR_TRAVEL_RANGE_MM[1])
        slope = (
            (path_mm[:-lag] - path_mm[lag:])[in_range]
            / moved_mm[in_range]
            / channel.longitudinal_component
        )
        counts += [np.count_nonzero(abs(slope - sign) <= SLOPE_TOLERANCE) for sign in (1, -1)]
    return int(counts[0]), int(counts[1])


def has_echo_traces(channel_points: Points, channel: Channel) -> bool:
    matching_count, reversed_count = _count_trace_pairs(channel_points, channel)
    return matching_count >= max(MIN_PAIR_COUNT, MIN_PAIR_RATIO * reversed_count)


def is_direction_reversed(channel_points: Points, channel: Channel) -> bool:
    return has_echo_traces(
        channel_points, channel.model_copy(update={"direction": -channel.direction})
    )


def reproject_depths(channel_points: Points, channel: Channel, target_channel: Channel) -> Points:
    """Return the echoes of `channel` at the depths that `target_channel` would give them."""
    scale = (
        target_channel.path_mm_us
        * target_channel.vertical_component
        / (channel.path_mm_us * channel.vertical_component)
    )
    return replace(channel_points, depth_mm=channel_points.depth_mm * scale)
