"""Measure a trolley's probe offsets and the rail's height from one pass over a joint.

The 0° probe is the datum, and locates the bolt holes. Each web probe's offset is fitted so that its
echo traces match the holes, and each head probe's so that its echoes match the rail end.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edge.core.array_types import Floats
from edge.core.errors import InputError
from edge.core.messages import Echoes
from edge.link.profile import Channel, RailProfile
from edge.rail.bscan.bolt_holes import (
    BoltHoles,
    compute_match_scores,
    estimate_hole_centres,
    find_best_shift,
    find_bolt_holes,
)
from edge.rail.bscan.projection import Points, Projector
from edge.rail.calibration import wiring_check
from edge.rail.calibration.rail_end import EchoColumn, find_echo_column, locate_rail_end
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS

MIN_HOLE_COUNT = 3
MAX_HOLE_SPACING_MM = 450.0  # within one joint; a hole next to the rail end may be hidden
MAX_SHIFT_MM = 2000
MAX_PROBE_DISTANCE_MM = 1200.0  # from the 0° probe, unless the profile has a greater span
MIN_BACK_WALL_FRACTION = 0.2  # of the steps
MIN_ECHO_COUNT = 3
MIN_SCORE_MARGIN = 0.7  # in holes, over the match score at any other offset
MIN_PEAK_RATIO = 1.5  # of the rail end's echo column to any other
# A greater shift needs further evidence, such as this many probes that agree.
LARGE_SHIFT_MM, MIN_AGREEING_PROBE_COUNT = 80.0, 3
# The minimum uncertainties. The echoes of a rail end scatter.
WEB_UNCERTAINTY_MM, HEAD_UNCERTAINTY_MM = 6, 20
# A battered rail end tilts a straight probe, whose trace then appears up to this much too early.
MAX_BATTER_SHIFT_MM = 190.0

ProbeVerdict = Literal["datum", "sure", "unsure", "silent", "dead", "swapped"]


@dataclass(frozen=True)
class ProbeCalibration:
    name: str
    finding: ProbeVerdict
    why: str
    was_mm: float
    offset_mm: float
    within_mm: int | None = None


@dataclass(frozen=True)
class RailCalibration:
    profile: RailProfile
    probes: list[ProbeCalibration]
    rail_end_mm: float


@dataclass(frozen=True)
class _RailEnd:
    x_mm: float
    is_certain: bool


def _keep_offset(channel: Channel, verdict: ProbeVerdict, reason: str) -> ProbeCalibration:
    return ProbeCalibration(channel.name, verdict, reason, channel.offset_mm, channel.offset_mm)


def _shift_offset(
    channel: Channel, shift_mm: float, uncertainty_mm: float, is_certain: bool, reason: str
) -> ProbeCalibration:
    unchanged = _keep_offset(channel, "sure" if is_certain else "unsure", reason)
    return replace(
        unchanged, offset_mm=round(channel.offset_mm + shift_mm), within_mm=round(uncertainty_mm)
    )


def _apply_offsets(profile: RailProfile, probes: dict[str, ProbeCalibration]) -> RailProfile:
    channels = tuple(
        channel.model_copy(update={"offset_mm": probes[channel.name].offset_mm})
        if channel.name in probes
        else channel
        for channel in profile.channels
    )
    return profile.model_copy(update={"channels": channels})


def _find_back_wall_mm(echoes: Echoes, channel_index: int, normal: Channel) -> float | None:
    """Return the depth of the steady line on a channel, interpreted as the 0° probe's."""
    min_mm, max_mm = DEFAULT_RAIL_PARAMETERS.back_wall.height_range_mm
    line_mm = DEFAULT_RAIL_PARAMETERS.back_wall.line_tolerance_mm
    depth_mm = np.sort(echoes.time_us[echoes.channel == channel_index]) * normal.path_mm_us
    depth_mm = depth_mm[(depth_mm >= min_mm) & (depth_mm <= max_mm)]
    neighbour_counts = depth_mm.searchsorted(depth_mm + line_mm) - depth_mm.searchsorted(
        depth_mm - line_mm
    )
    line_depths_mm = depth_mm[neighbour_counts > MIN_BACK_WALL_FRACTION * len(echoes.position_mm)]
    if not len(line_depths_mm):
        return None
    return float(np.median(line_depths_mm[line_depths_mm > line_depths_mm[-1] - 4 * line_mm]))


def _measure_height_mm(echoes: Echoes, profile: RailProfile) -> int:
    normal = profile.channels[profile.normal_channel_index]
    if back_wall_mm := _find_back_wall_mm(echoes, profile.normal_channel_index, normal):
        return round(back_wall_mm)
    for index, channel in enumerate(profile.channels):
        if _find_back_wall_mm(echoes, index, normal):
            raise InputError(
                f"{normal.name} and {channel.name} are swapped: the back wall is on {channel.name}"
            )
    raise InputError(f"{normal.name} is dead or dry: it has no back wall echo")


def _select_joint_holes(holes: BoltHoles) -> BoltHoles:
    """Return the holes of the joint that has the most."""
    joints = np.split(holes.x_mm, np.flatnonzero(np.diff(holes.x_mm) > MAX_HOLE_SPACING_MM) + 1)
    x_mm = max(joints, key=len)
    if len(x_mm) < MIN_HOLE_COUNT:
        raise InputError(
            f"no joint: the 0° probe shows at most {len(x_mm)} bolt holes in a row, and "
            f"{MIN_HOLE_COUNT} are needed. Push from 2 m before a joint to 2 m past it"
        )
    return holes.select_between(x_mm[0], x_mm[-1] + 1)


def _align_with_holes(
    channel_points: Points, channel: Channel, holes: BoltHoles
) -> ProbeCalibration | None:
    """Fit a web probe's offset, or return None if its traces match under half of the holes."""
    match_scores = compute_match_scores(channel_points, channel, holes, MAX_SHIFT_MM)
    shift_mm, best_score, runner_up = find_best_shift(match_scores.sum(0))
    if best_score < max(2, len(holes) / 2):
        return None
    errors_mm = []
    for x_mm, top_mm in zip(holes.x_mm, holes.top_mm, strict=True):
        shifts_mm = x_mm - estimate_hole_centres(channel_points, channel, top_mm)[0]
        if len(
            matching_mm := shifts_mm[
                abs(shifts_mm - shift_mm)
                <= 3 * DEFAULT_RAIL_PARAMETERS.bolt_holes.match_tolerance_mm
            ]
        ):
            errors_mm.append(np.median(matching_mm))
    uncertainty_mm = WEB_UNCERTAINTY_MM + 2 * np.std(errors_mm) / np.sqrt(len(errors_mm))
    reason = (
        f"it meets {best_score:.0f} of {len(holes)} holes, and {runner_up:.0f} at any other offset"
    )
    return _shift_offset(
        channel,
        float(np.median(errors_mm)),
        uncertainty_mm,
        best_score - runner_up >= MIN_SCORE_MARGIN,
        reason,
    )


def _calibrate_web_probe(
    index: int, points: Points, profile: RailProfile, holes: BoltHoles
) -> ProbeCalibration:
    channel, channel_points = profile.channels[index], points[points.channel == index]
    if wiring_check.is_direction_reversed(channel_points, channel):
        return _keep_offset(channel, "swapped", "it looks the other way")
    if probe := _align_with_holes(channel_points, channel, holes):
        return probe
    for other_index, other_channel in enumerate(profile.channels):
        as_web = wiring_check.reproject_depths(
            points[points.channel == other_index], other_channel, channel
        )
        if other_channel.role.startswith("head") and wiring_check.has_echo_traces(as_web, channel):
            rewired = _align_with_holes(as_web, channel, holes)
            if rewired and rewired.finding == "sure":
                return _keep_offset(
                    channel, "swapped", f"the holes that it should see are on {other_channel.name}"
                )
    return _keep_offset(channel, "dead", "it does not see the holes")


def _find_rail_end_column(
    channel_points: Points, channel: Channel, end_mm: float, profile: RailProfile
) -> EchoColumn | None:
    """Find the rail end's echo column, for any position of the probe on the trolley."""
    rear_mm, front_mm = profile.offset_range_mm
    normal_mm = profile.channels[profile.normal_channel_index].offset_mm
    max_distance_mm = max(MAX_PROBE_DISTANCE_MM, front_mm - rear_mm + MAX_HOLE_SPACING_MM)
    on_trolley = (
        abs(channel.offset_mm + end_mm - channel_points.x_mm - normal_mm) <= max_distance_mm
    )
    return find_echo_column(channel_points[on_trolley], channel, end_mm)


def _calibrate_head_probe(
    channel_points: Points,
    channel: Channel,
    column: EchoColumn | None,
    rail_end: _RailEnd,
    is_trusted: bool,
) -> ProbeCalibration:
    """Fit a head probe's offset to the rail end.

    `is_trusted` means that the profile's web probe offsets were correct. An inconclusive
    measurement then leaves the offset unchanged.
    """
    if wiring_check.is_direction_reversed(channel_points, channel):
        return _keep_offset(channel, "swapped", "it looks the other way")
    if len(channel_points) < MIN_ECHO_COUNT:
        return _keep_offset(channel, "silent", "no echo: it is dead, or missed this rail end")
    if column is None:
        return _keep_offset(channel, "unsure", "it has echoes, but none like a rail end's")
    uncertainty_mm, shift_mm = HEAD_UNCERTAINTY_MM + column.spread_mm, rail_end.x_mm - column.x_mm
    if abs(shift_mm) <= uncertainty_mm / 2:
        shift_mm = 0
    if column.peak_ratio < MIN_PEAK_RATIO:
        reason = "other echoes of it look as much like the rail end"
    elif (
        channel.role == "head_straight" and 0 < channel.direction * shift_mm <= MAX_BATTER_SHIFT_MM
    ):
        reason = "a battered rail end would answer it this early too"
    elif abs(shift_mm) > LARGE_SHIFT_MM and not wiring_check.has_echo_traces(
        channel_points, channel
    ):
        reason = "too few strokes show which way it looks"
    elif abs(shift_mm) > LARGE_SHIFT_MM and not rail_end.is_certain:
        reason = "the rail end itself is not sure"
    else:
        return _shift_offset(channel, shift_mm, uncertainty_mm, True, "it meets the rail end")
    if is_trusted and shift_mm:
        return _keep_offset(
            channel, "unsure", f"{reason}; it may be {channel.offset_mm + shift_mm:.0f}"
        )
    return _shift_offset(channel, shift_mm, uncertainty_mm, False, reason)


def _calibrate_head_probes(
    points: Points, profile: RailProfile, rail_end: _RailEnd, is_trusted: bool
) -> Iterator[ProbeCalibration]:
    """Fit all head probes. In a trusted profile, those that agree with it confirm the rail end."""
    points_by_channel = {
        channel: points[points.channel == index]
        for index, channel in enumerate(profile.channels)
        if channel.role.startswith("head")
    }
    columns = {
        channel: _find_rail_end_column(points_by_channel[channel], channel, rail_end.x_mm, profile)
        for channel in points_by_channel
    }
    if is_trusted:
        agreeing_count = sum(
            abs(column.x_mm - rail_end.x_mm) <= LARGE_SHIFT_MM
            for column in columns.values()
            if column
        )
        rail_end = replace(
            rail_end,
            is_certain=agreeing_count >= min(MIN_AGREEING_PROBE_COUNT, len(points_by_channel)),
        )
    return (
        _calibrate_head_probe(
            points_by_channel[channel], channel, columns[channel], rail_end, is_trusted
        )
        for channel in points_by_channel
    )


def _select_joint_points(points: Points, holes_mm: Floats) -> Points:
    low_mm, high_mm = holes_mm[0] - MAX_SHIFT_MM, holes_mm[-1] + MAX_SHIFT_MM
    selected = points[(points.x_mm > low_mm) & (points.x_mm < high_mm)]
    return selected[np.argsort(selected.carriage_mm, kind="stable")]


def calibrate_offsets(echoes: Echoes, profile: RailProfile) -> RailCalibration:
    if len(echoes.channel) and echoes.channel.max() >= len(profile.channels):
        raise InputError(
            f"the recording has {echoes.channel.max() + 1} channels; "
            f"expected at most {len(profile.channels)} for instrument {profile.name}"
        )
    height_mm = _measure_height_mm(echoes, profile)
    profile = profile.model_copy(update={"rail_height_mm": height_mm})
    points = Projector(profile)(echoes)
    holes = _select_joint_holes(find_bolt_holes(points, profile.normal_channel_index, height_mm))
    points, probes = _select_joint_points(points, holes.x_mm), {}
    for index, channel in enumerate(profile.channels):
        if channel.role == "web":
            probes[channel.name] = _calibrate_web_probe(index, points, profile, holes)
        elif channel.role == "normal":
            probes[channel.name] = _keep_offset(channel, "datum", "the others are measured from it")

    web_profile = _apply_offsets(profile, probes)
    rail_end = _RailEnd(
        *locate_rail_end(
            _select_joint_points(Projector(web_profile)(echoes), holes.x_mm), web_profile, holes
        )
    )
    is_trusted = all(
        abs(probe.offset_mm - probe.was_mm) <= LARGE_SHIFT_MM for probe in probes.values()
    )
    probes |= {
        probe.name: probe for probe in _calibrate_head_probes(points, profile, rail_end, is_trusted)
    }
    ordered_probes = [probes[channel.name] for channel in profile.channels]
    return RailCalibration(_apply_offsets(profile, probes), ordered_probes, rail_end.x_mm)
