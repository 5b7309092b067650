"""Locate bolt holes with the 0° probe, and match each web probe's echo traces to them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Floats
from edge.link.profile import Channel
from edge.rail.bscan.projection import Points
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, BoltHoleParameters


@dataclass(frozen=True)
class BoltHoles:
    x_mm: Floats
    top_mm: Floats

    def __len__(self) -> int:
        return len(self.x_mm)

    def select_between(self, low_mm: float, high_mm: float) -> BoltHoles:
        inside = (self.x_mm >= low_mm) & (self.x_mm < high_mm)
        return BoltHoles(self.x_mm[inside], self.top_mm[inside])


NO_HOLES = BoltHoles(np.empty(0), np.empty(0))


def find_bolt_holes(
    points: Points,
    normal_channel: int,
    height_mm: float,
    parameters: BoltHoleParameters = DEFAULT_RAIL_PARAMETERS.bolt_holes,
) -> BoltHoles:
    """Return the bolt holes whose arcs appear on the 0° channel."""
    if len(points) < parameters.min_arc_echo_count:
        return NO_HOLES
    is_normal, depth_mm = points.channel == normal_channel, points.depth_mm
    min_fraction, max_fraction = parameters.top_depth_fraction_range
    at_top = (
        is_normal & (depth_mm > min_fraction * height_mm) & (depth_mm < max_fraction * height_mm)
    )
    if np.count_nonzero(at_top) < parameters.min_arc_echo_count:
        return NO_HOLES
    arc = points[at_top]
    arc = arc[np.argsort(arc.x_mm, kind="stable")]
    min_length_mm, max_length_mm = parameters.arc_length_range_mm
    holes = []
    for group in np.split(
        np.arange(len(arc)), np.flatnonzero(np.diff(arc.x_mm) > parameters.min_arc_gap_mm) + 1
    ):
        first_mm, last_mm = arc.x_mm[group[[0, -1]]]
        is_arc = (
            len(group) >= parameters.min_arc_echo_count
            and min_length_mm <= last_mm - first_mm <= max_length_mm
        )
        if is_arc and arc.amplitude_db[group].max() >= 0:
            holes.append(((first_mm + last_mm) / 2, arc.depth_mm[group].min()))
    return BoltHoles(*np.reshape(holes, (-1, 2)).T)


def estimate_hole_centres(
    channel_points: Points,
    channel: Channel,
    top_mm: float,
    parameters: BoltHoleParameters = DEFAULT_RAIL_PARAMETERS.bolt_holes,
) -> tuple[Floats, Floats]:
    """Return the hole centre and amplitude for each echo that fits a hole at depth `top_mm`.

    The centre is a position along the rail. It depends only on the sound path, so it stays correct
    if the beam deviates from its nominal angle.
    """
    from_mm, to_mm = parameters.trace_depth_range_mm
    in_trace = (channel_points.depth_mm > top_mm + from_mm) & (
        channel_points.depth_mm < top_mm + to_mm
    )
    to_centre_mm = (
        channel_points.depth_mm[in_trace] / channel.vertical_component
        + parameters.leading_edge_offset_mm
        + parameters.radius_mm
    )
    ahead_mm = np.sqrt(np.maximum(to_centre_mm**2 - (top_mm + parameters.radius_mm) ** 2, 0))
    probe_mm = channel_points.carriage_mm[in_trace] + channel.offset_mm
    return probe_mm + channel.direction * ahead_mm, channel_points.amplitude_db[in_trace]


def compute_match_scores(
    channel_points: Points,
    channel: Channel,
    holes: BoltHoles,
    max_shift_mm: int,
    parameters: BoltHoleParameters = DEFAULT_RAIL_PARAMETERS.bolt_holes,
) -> Floats:
    """Score, from 0 to 1, how well a web probe's echoes match each hole at each offset shift.

    The result has shape [holes, shifts], for shifts from `-max_shift_mm` to `max_shift_mm` in
    increments of 1 mm.
    """
    shifts_mm, rows = np.arange(-max_shift_mm, max_shift_mm + 1), []
    for x_mm, top_mm in zip(holes.x_mm, holes.top_mm, strict=True):
        errors_mm = np.sort(
            x_mm - estimate_hole_centres(channel_points, channel, top_mm, parameters)[0]
        )
        match_counts = errors_mm.searchsorted(
            shifts_mm + parameters.match_tolerance_mm
        ) - errors_mm.searchsorted(shifts_mm - parameters.match_tolerance_mm)
        rows.append(np.minimum(match_counts / parameters.full_match_echo_count, 1))
    return np.reshape(rows, (len(holes), len(shifts_mm)))


def find_best_shift(
    match_scores: Floats, parameters: BoltHoleParameters = DEFAULT_RAIL_PARAMETERS.bolt_holes
) -> tuple[int, float, float]:
    """Return the best shift in mm, its score, and the score of the second-best peak.

    `match_scores` has shape [shifts], and is summed over the holes.
    """
    smoothed = np.convolve(match_scores, np.ones(4 * parameters.match_tolerance_mm + 1), "same")
    best_index = int((match_scores + smoothed / smoothed.size).argmax())  # the centre of a plateau
    runner_up = match_scores[
        abs(np.arange(len(match_scores)) - best_index) > parameters.min_peak_separation_mm
    ].max(initial=0)
    return best_index - len(match_scores) // 2, float(match_scores[best_index]), float(runner_up)
