"""Uses other runs to fill the coverage gaps of a run and to validate its chainage."""

from __future__ import annotations

import math
from collections.abc import Iterable

from edge.core.intervals import (
    Interval,
    Intervals,
    find_overlapping_intervals,
    intersect_intervals,
    merge_intervals,
)
from edge.rail.quality.coverage import CoverageInterval
from edge.register.alignment.feature_index import (
    FeatureIndex,
    SearchRange,
    compute_chainage_tolerance_mm,
)
from edge.register.alignment.position_map import PositionMap
from edge.register.alignment.segment_map import SegmentMap
from edge.register.tracking.line_history import LineHistory

SEGMENT_END_TOLERANCE_MM = 5000.0


def _map_inner_interval(position_map: PositionMap, interval: tuple[float, float]) -> Intervals:
    """Map `interval` to the other stretch, and shrink it by the tolerance at both ends."""
    if (ends := position_map.map_interval(*interval)) is None:
        return []
    first, last = sorted(ends)
    return [(first.centre_mm + first.radius_mm, last.centre_mm - last.radius_mm)]


def _get_chainage_near(segment_map: SegmentMap, search_range: SearchRange | None) -> float | None:
    """Return the chainage at the range's centre, or None if that is outside the segment."""
    if search_range is None:
        return None
    position_mm = min(
        max(search_range.centre_mm, segment_map.min_position_mm), segment_map.max_position_mm
    )
    return (
        segment_map.get_chainage_m(position_mm)
        if abs(position_mm - search_range.centre_mm) <= SEGMENT_END_TOLERANCE_MM
        else None
    )


class CoverageGapFiller:
    def __init__(self, history: LineHistory) -> None:
        # By ordered pair of stretches: the forward and inverse position maps, and the rail map.
        self._alignments: dict[
            tuple[SegmentMap, SegmentMap], tuple[PositionMap, PositionMap, dict[int, int]]
        ] = {}
        for segment_map, matcher in history.matchers.items():
            for reference_segment, aligner in matcher.iter_confirmed_aligners():
                rail_map = {
                    rail: reference_rail
                    for rail, reference_rail in aligner.reference_rails.items()
                    if reference_rail is not None
                }
                inverse_rail_map = {
                    reference_rail: rail for rail, reference_rail in rail_map.items()
                }
                self._alignments[segment_map, reference_segment.feature_index.segment_map] = (
                    aligner.current_to_reference,
                    aligner.reference_to_current,
                    rail_map,
                )
                self._alignments[reference_segment.feature_index.segment_map, segment_map] = (
                    aligner.reference_to_current,
                    aligner.current_to_reference,
                    inverse_rail_map,
                )

    def find_inspected_intervals(
        self, other_index: FeatureIndex, segment_map: SegmentMap, gap: CoverageInterval
    ) -> Intervals:
        """Return the parts of `gap` that the stretch of `other_index` has inspected."""
        gap_intervals = [(gap.from_mm, gap.to_mm)]
        find_intervals = (
            self._find_by_alignment
            if (segment_map, other_index.segment_map) in self._alignments
            else self._find_by_chainage
        )
        return intersect_intervals(
            gap_intervals, merge_intervals(find_intervals(other_index, segment_map, gap))
        )

    def get_consistent_chainage_range(
        self, segment_map: SegmentMap, rail: int, later_indexes: Iterable[FeatureIndex]
    ) -> Interval:
        """Return the segment's chainage range according to later runs, in metres.

        Coverage outside this range would count the same rail twice.
        """
        low_m, high_m = -math.inf, math.inf
        ends_mm = sorted(
            (segment_map.min_position_mm, segment_map.max_position_mm),
            key=lambda position_mm: segment_map.get_chainage_m(position_mm) or 0,
        )
        for other_map in (
            feature_index.segment_map
            for feature_index in later_indexes
            if (segment_map, feature_index.segment_map) in self._alignments
        ):
            to_other, _, rail_map = self._alignments[segment_map, other_map]
            if rail_map.get(rail) in other_map.inspected_intervals:
                first_m, last_m = (
                    _get_chainage_near(other_map, to_other(position_mm)) for position_mm in ends_mm
                )
                low_m = (
                    low_m
                    if first_m is None
                    else max(low_m, first_m - SEGMENT_END_TOLERANCE_MM / 1000)
                )
                high_m = (
                    high_m
                    if last_m is None
                    else min(high_m, last_m + SEGMENT_END_TOLERANCE_MM / 1000)
                )
        return low_m, high_m

    def _find_by_alignment(
        self, other_index: FeatureIndex, segment_map: SegmentMap, gap: CoverageInterval
    ) -> Intervals:
        to_other, from_other, rail_map = self._alignments[segment_map, other_index.segment_map]
        if gap.rail not in rail_map or not (ends := to_other.map_interval(gap.from_mm, gap.to_mm)):
            return []
        first, last = sorted(ends)
        radius_mm = 4 * max(first.radius_mm, last.radius_mm)
        low_mm, high_mm = first.centre_mm - radius_mm, last.centre_mm + radius_mm
        intervals = find_overlapping_intervals(
            other_index.segment_map.inspected_intervals.get(rail_map[gap.rail], []), low_mm, high_mm
        )
        clipped = [
            (max(interval_low_mm, low_mm), min(interval_high_mm, high_mm))
            for interval_low_mm, interval_high_mm in intervals
        ]
        return [part for interval in clipped for part in _map_inner_interval(from_other, interval)]

    @staticmethod
    def _find_by_chainage(
        other_index: FeatureIndex, segment_map: SegmentMap, gap: CoverageInterval
    ) -> Intervals:
        """Return the parts of `gap` that were inspected for every chainage error in tolerance."""
        run_config, chainage = segment_map.run_map.run_config, segment_map.run_map.chainage
        anchors = chainage.get_anchors(segment_map.stretch, gap.from_mm)
        direction_sign = 1 if run_config.direction == other_index.run_config.direction else -1
        rail = other_index.map_rail(run_config, gap.rail, direction_sign)
        if not anchors or rail is None:
            return []
        tolerance_mm = compute_chainage_tolerance_mm(
            anchors[-1].unsure, gap.to_mm - anchors[-1].position_mm
        )
        search_range = other_index.locate_chainage(
            segment_map.get_chainage_m(gap.from_mm), tolerance_mm
        )
        if search_range is None:
            return []
        start_mm, radius_mm = search_range
        low_mm, high_mm = sorted((start_mm, start_mm + direction_sign * (gap.to_mm - gap.from_mm)))
        intervals = [
            sorted(
                gap.from_mm + direction_sign * (position_mm - start_mm)
                for position_mm in (interval_low_mm + radius_mm, interval_high_mm - radius_mm)
            )
            for interval_low_mm, interval_high_mm in find_overlapping_intervals(
                other_index.segment_map.inspected_intervals.get(rail, []), low_mm, high_mm
            )
            if interval_high_mm - interval_low_mm > 2 * radius_mm
        ]
        return sorted(
            (interval_low_mm, interval_high_mm) for interval_low_mm, interval_high_mm in intervals
        )
