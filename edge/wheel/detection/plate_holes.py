"""Recognition of the recipe's plate holes: a single ring of similar echoes at an even pitch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from edge.core.array_types import Floats
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.candidates import Candidate, compute_channel_gap, compute_gap_mm
from edge.wheel.detection.sizing import Echo
from edge.wheel.parameters import DEFAULT_PARAMETERS, PlateHoleParameters
from edge.wheel.recipe import MIN_HOLES_FOR_PITCH, Recipe


@dataclass(frozen=True)
class HolePattern:
    holes: tuple[Candidate, ...] = ()
    circumference_mm: float | None = None  # derived from the pitch
    max_levels: tuple[float, ...] = ()  # the limit for an intact hole, per channel
    oversized_holes: tuple[Candidate, ...] = ()  # exceed max_levels on some channel
    repeats_mm: tuple[float, ...] = ()
    parameters: PlateHoleParameters = DEFAULT_PARAMETERS.plate_holes

    def is_intact(self, hole: Candidate) -> bool:
        parameters = self.parameters
        median_length_mm = median(other.echo.length_mm for other in self.holes)
        excess_mm = max(
            parameters.max_excess_length_mm,
            parameters.max_excess_length_fraction * median_length_mm,
        )
        max_length_mm = median_length_mm + excess_mm * (1 + hole.echo.is_weak)
        return hole not in self.oversized_holes and hole.echo.length_mm <= max_length_mm

    def is_repeat_echo(self, other: Candidate, circumference_mm: float) -> bool:
        parameters = self.parameters
        echo = other.echo
        return any(
            other.amplitude_db <= hole.amplitude_db - parameters.min_fringe_drop_db
            and compute_gap_mm(hole.echo, echo, circumference_mm) <= -echo.length_mm / 2
            and echo.length_mm <= hole.echo.length_mm + parameters.max_excess_length_mm
            and compute_channel_gap(hole.echo, echo) < 0
            and any(
                abs(echo.depth_mm - hole.echo.depth_mm - offset_mm)
                <= parameters.repeat_tolerance_mm
                for offset_mm in self.repeats_mm
            )
            for hole in self.holes
        )

    def is_fringe_echo(self, other: Candidate, circumference_mm: float) -> bool:
        """Return whether `other` is a hole's weaker tail, or its echo on adjacent channels."""
        parameters = self.parameters
        echo = other.echo
        if not self.max_levels or echo.peak_level > self.max_levels[echo.channel]:
            return False
        for hole in self.holes:
            hole_echo, drop_db = hole.echo, hole.amplitude_db - other.amplitude_db
            gap_mm, below_mm = (
                compute_gap_mm(hole_echo, echo, circumference_mm),
                echo.depth_mm - hole_echo.deepest_mm,
            )
            if compute_channel_gap(hole_echo, echo) > len(hole_echo.channels) / 2:
                continue
            is_side_echo = drop_db >= parameters.min_fringe_drop_db
            is_side_echo &= gap_mm <= -echo.length_mm / 2 and below_mm <= 1
            is_tail = (
                drop_db >= parameters.min_tail_drop_db and echo.length_mm <= parameters.max_tail_mm
            )
            is_tail &= echo.is_weak or (below_mm >= 0 and gap_mm >= -echo.length_mm / 2)
            is_tail &= gap_mm <= hole_echo.length_mm / 2 and below_mm <= parameters.max_tail_mm
            if (is_side_echo or is_tail) and echo.depth_mm >= hole_echo.shallowest_mm - 1:
                return True
        return False


def _is_hole_candidate(
    candidate: Candidate, recipe: Recipe, parameters: PlateHoleParameters
) -> bool:
    echo = candidate.echo
    if recipe.hole_depth_mm:
        is_at_hole_depth = (
            abs(echo.depth_mm - recipe.hole_depth_mm) <= parameters.depth_tolerance_mm
        )
    else:
        is_at_hole_depth = recipe.get_zone(echo.depth_mm) == "plate"
    return is_at_hole_depth and echo.length_mm <= recipe.hole_mm


def _match_holes_at_pitch(
    first: Candidate,
    pitch_mm: float,
    similar: Sequence[Candidate],
    circumference_mm: float,
    parameters: PlateHoleParameters,
) -> dict[int, Candidate]:
    """Return the holes at multiples of `pitch_mm` from `first`, by hole index.

    An index may be missing, because a gap in the scan can hide a hole.
    """

    def get_position_mm(candidate: Candidate) -> float:
        return candidate.echo.centre_mm % circumference_mm

    holes_by_index, last_index, tolerance_mm = {0: first}, 0, parameters.pitch_tolerance_mm
    for index in range(
        1, int((circumference_mm + tolerance_mm - get_position_mm(first)) / pitch_mm) + 1
    ):
        expected_mm = get_position_mm(holes_by_index[last_index]) + (index - last_index) * pitch_mm
        matches = [
            candidate
            for candidate in similar
            if abs(get_position_mm(candidate) - expected_mm) <= tolerance_mm
        ]
        if matches:
            holes_by_index[last_index := index] = max(
                matches, key=lambda candidate: candidate.amplitude_db
            )
            pitch_mm = (
                get_position_mm(holes_by_index[last_index]) - get_position_mm(first)
            ) / last_index
    return holes_by_index


def _select_best_pattern(
    candidates: Sequence[Candidate],
    recipe: Recipe,
    circumference_mm: float,
    is_fully_scanned: bool,
    parameters: PlateHoleParameters,
) -> HolePattern:
    """Return the best ring: by hole count, then holes that the network detected, then width."""
    hole_count = recipe.plate_holes
    hole_candidates = [
        candidate
        for candidate in candidates
        if recipe.expects_holes and _is_hole_candidate(candidate, recipe, parameters)
    ]
    best_pattern, best_rank = HolePattern(), (0, 0, 0)
    for first in hole_candidates:
        similar = [
            candidate
            for candidate in hole_candidates
            if abs(candidate.echo.depth_mm - first.echo.depth_mm) <= parameters.depth_spread_mm
            and compute_channel_gap(candidate.echo, first.echo) <= 0
        ]
        min_pitch_mm, max_pitch_mm = (
            ratio * circumference_mm / hole_count for ratio in parameters.pitch_ratio_range
        )
        offsets_mm = [
            candidate.echo.centre_mm % circumference_mm - first.echo.centre_mm % circumference_mm
            for candidate in similar
        ]
        for pitch_mm in (
            circumference_mm / hole_count,
            *(offset_mm for offset_mm in offsets_mm if min_pitch_mm <= offset_mm <= max_pitch_mm),
        ):
            holes_by_index = _match_holes_at_pitch(
                first, pitch_mm, similar, circumference_mm, parameters
            )
            holes, last_index = tuple(holes_by_index.values()), max(holes_by_index)
            rank = (
                min(len(holes), hole_count),
                sum(hole.is_detected_as_hole for hole in holes),
                sum(len(hole.echo.channels) for hole in holes),
            )
            if rank > best_rank and len(holes) >= min(
                hole_count, MIN_HOLES_FOR_PITCH if is_fully_scanned else 2
            ):
                span_mm = (
                    holes[-1].echo.centre_mm % circumference_mm
                    - first.echo.centre_mm % circumference_mm
                )
                best_pattern, best_rank = (
                    HolePattern(holes, span_mm / last_index * hole_count if last_index else None),
                    rank,
                )
    if not (best_pattern.holes or is_fully_scanned):
        return HolePattern(
            tuple(candidate for candidate in hole_candidates if candidate.is_detected_as_hole)
        )
    return best_pattern


def _measure_channel_levels(echo: Echo, revolution: Revolution) -> Floats:
    """Return the level on each channel at the position and depth of `echo`."""
    columns = revolution.get_wrapped_columns(
        round(echo.from_mm / revolution.column_mm), round(echo.length_mm / revolution.column_mm) + 1
    )
    levels = np.sort(revolution.columns[..., slice(*echo.rows)][columns].max(2), 0)
    return np.asarray(
        levels[-min(revolution.parameters.plate_holes.min_amplitude_columns, len(levels))], float
    )


def find_hole_pattern(
    candidates: Sequence[Candidate], revolution: Revolution, ceiling: Floats, is_fully_scanned: bool
) -> HolePattern:
    """Find the ring of plate holes, and the holes whose echo is too strong.

    Levels are compared per channel, because a crack may widen a hole's echo whose peak is
    saturated.
    """
    parameters = revolution.parameters.plate_holes
    pattern = _select_best_pattern(
        candidates, revolution.recipe, revolution.length_mm, is_fully_scanned, parameters
    )
    if not pattern.holes:
        return pattern
    hole_levels = np.array(
        [_measure_channel_levels(hole.echo, revolution) for hole in pattern.holes]
    )
    median_levels = np.pad(np.median(hole_levels, 0), 1, "edge")
    noise_levels = ceiling[:, slice(*pattern.holes[0].echo.rows)].min(1)
    max_levels = np.maximum(
        parameters.max_amplitude_ratio
        * np.maximum(median_levels[1:-1], (median_levels[:-2] + median_levels[2:]) / 2),
        revolution.parameters.amplitude_gate.strong_echo_ratio * noise_levels,
    )
    oversized_holes = [
        hole
        for hole, levels in zip(pattern.holes, hole_levels, strict=True)
        if (levels > max_levels).any()
    ]
    repeats_mm = revolution.recipe.hole_repeats_mm
    return replace(
        pattern,
        max_levels=tuple(max_levels.tolist()),
        oversized_holes=tuple(oversized_holes),
        repeats_mm=repeats_mm,
        parameters=parameters,
    )
