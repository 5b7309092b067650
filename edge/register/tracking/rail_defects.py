"""Converts the tracked flaws of a line to defects, each with its trend."""

from __future__ import annotations

from itertools import groupby, pairwise

from edge.core.events import RailAlarm, Trend, get_severity_rank
from edge.core.rail_classes import get_flaw_kind
from edge.core.run_config import normalise_name
from edge.register.alignment.feature_index import FeatureIndex, compute_chainage_tolerance_mm
from edge.register.alignment.segment_map import RunMap, SegmentMap
from edge.register.defects import Defect, DefectVisit
from edge.register.observations import Observation
from edge.register.tracking.growth import FlawSize, compute_growth_baselines
from edge.register.tracking.line_history import LineHistory
from edge.register.tracking.run_matcher import TrackedFlaw

# A later stretch is a retest if the overlap is at least this fraction of the shorter stretch.
MIN_RETEST_OVERLAP_FRACTION = 0.5


def group_observations_by_run(flaw: TrackedFlaw) -> list[tuple[RunMap, list[Observation]]]:
    runs = groupby(flaw.observations, key=lambda entry: entry.segment_map.run_map)
    return [(run_map, [entry.observation for entry in group]) for run_map, group in runs]


def _create_visit(
    run_map: RunMap, observations: list[Observation], size: FlawSize, trend: Trend
) -> DefectVisit:
    findings = [finding for observation in observations for finding in observation.findings]
    return DefectVisit(
        run=run_map.id,
        time=run_map.time,
        trend=trend,
        kind=get_flaw_kind(size.class_name),
        alarms=tuple(finding.id for finding in findings if isinstance(finding, RailAlarm)),
        indications=tuple(finding.id for finding in findings if not isinstance(finding, RailAlarm)),
        chainage_m=observations[0].primary_finding.chainage_m,
        amplitude_db=size.peak_db,
        extent_mm=round(size.extent_mm, 0),
        clock_in_doubt=run_map.has_unreliable_clock,
    )


def _create_visits(flaw: TrackedFlaw) -> tuple[DefectVisit, ...]:
    runs = group_observations_by_run(flaw)
    sizes = [FlawSize.from_observations(observations) for _, observations in runs]
    trends: list[Trend] = ["new"]
    trends += [
        "unchanged" if current is previous else "grown"
        for previous, current in pairwise(compute_growth_baselines(sizes))
    ]
    return tuple(
        _create_visit(*group, size, trend)
        for group, size, trend in zip(runs, sizes, trends, strict=True)
    )


def _get_chainage_range_m(segment_map: SegmentMap) -> tuple[float, float] | None:
    ends_m = [
        segment_map.get_chainage_m(position_mm)
        for position_mm in (segment_map.min_position_mm, segment_map.max_position_mm)
        if segment_map.coverage_intervals
    ]
    known_ends_m = [chainage_m for chainage_m in ends_m if chainage_m is not None]
    return (min(known_ends_m), max(known_ends_m)) if len(known_ends_m) == 2 else None


class _LaterRunIndex:
    """Finds the later stretches that overlap each stretch in chainage."""

    def __init__(self, history: LineHistory) -> None:
        self._history = history
        self._ranges_m = {
            segment_map: _get_chainage_range_m(segment_map) for segment_map in history.matchers
        }
        self._later_indexes: dict[SegmentMap, list[FeatureIndex]] = {}

    def list_later_indexes(self, segment_map: SegmentMap) -> list[FeatureIndex]:
        if segment_map not in self._later_indexes:
            feature_indexes = [
                reference_segment.feature_index
                for reference_segment in self._history.reference_segments[
                    normalise_name(segment_map.run_map.run_config.track)
                ]
            ]
            later_indexes = feature_indexes[
                [feature_index.segment_map for feature_index in feature_indexes].index(
                    segment_map
                ) :
            ]
            has_line_name = bool(normalise_name(segment_map.run_map.run_config.line))
            self._later_indexes[segment_map] = [
                feature_index
                for feature_index in later_indexes
                if has_line_name
                and feature_index.segment_map.run_map is not segment_map.run_map
                and self._get_overlap_m(segment_map, feature_index) > 0
            ]
        return self._later_indexes[segment_map]

    def _get_overlap_m(self, segment_map: SegmentMap, later_index: FeatureIndex) -> float:
        range_m, later_range_m = (
            self._ranges_m[segment_map],
            self._ranges_m[later_index.segment_map],
        )
        return (
            min(range_m[1], later_range_m[1]) - max(range_m[0], later_range_m[0])
            if range_m and later_range_m
            else 0
        )

    def _is_retest(self, segment_map: SegmentMap, later_index: FeatureIndex) -> bool:
        ranges_m = filter(
            None, (self._ranges_m[segment_map], self._ranges_m[later_index.segment_map])
        )
        return self._get_overlap_m(segment_map, later_index) >= MIN_RETEST_OVERLAP_FRACTION * min(
            high_m - low_m for low_m, high_m in ranges_m
        )

    def get_later_trend(self, flaw: TrackedFlaw) -> tuple[Trend | None, bool]:
        """Return the trend of a flaw that later runs did not observe, or None.

        The flag is True if a later run passed its chainage but could not be aligned.
        """
        segment_map, observation = flaw.observations[-1]
        if flaw.missed_segments:
            return "not_seen_again", False
        if flaw.has_inconclusive_pass:
            return "not_tested_since", False
        run_config, is_retested = segment_map.run_map.run_config, False
        for later_index in self.list_later_indexes(segment_map):
            if later_index.map_rail(run_config, observation.rail, 1) is None:
                continue
            search_range = later_index.locate_chainage(
                observation.primary_finding.chainage_m,
                compute_chainage_tolerance_mm(observation.primary_finding.unsure, 0),
            )
            is_inside = (
                search_range
                and later_index.segment_map.min_position_mm
                <= search_range.centre_mm
                <= later_index.segment_map.max_position_mm
            )
            if is_inside and flaw not in self._history.out_of_range_flaws[later_index.segment_map]:
                return "not_tested_since", True
            is_retested |= self._is_retest(segment_map, later_index)
        return ("not_tested_since" if is_retested else None), False


def _create_defect(flaw: TrackedFlaw, later_trend: Trend | None, is_unaligned: bool) -> Defect:
    visits, (run_map, observations) = _create_visits(flaw), group_observations_by_run(flaw)[-1]
    primary_finding = max(
        (observation.primary_finding for observation in observations),
        key=lambda finding: get_severity_rank(finding.severity),
    )
    return Defect(
        id=flaw.id,
        class_=primary_finding.class_,
        severity=primary_finding.severity,
        trend=later_trend or visits[-1].trend,
        line=run_map.run_config.line,
        track=run_map.run_config.track,
        side=run_map.run_config.get_rail_side(primary_finding.rail),
        rail=primary_finding.rail,
        chainage_m=primary_finding.chainage_m,
        place_unsure=primary_finding.unsure,
        position_mm=primary_finding.position_mm,
        landmark=primary_finding.landmark,
        from_landmark_mm=primary_finding.from_landmark_mm,
        walk=primary_finding.walk,
        latitude=primary_finding.latitude,
        longitude=primary_finding.longitude,
        depth_mm=primary_finding.depth_mm,
        extent_mm=visits[-1].extent_mm,
        amplitude_db=visits[-1].amplitude_db,
        code=primary_finding.code,
        unsure=True if is_unaligned or flaw.possible_duplicates else None,
        maybe=tuple(other.id for other in flaw.possible_duplicates) or None,
        visits=visits,
        finding=primary_finding.id,
        finding_run=primary_finding.run,
    )


def build_rail_defects(history: LineHistory) -> list[Defect]:
    """Return the line's defects, sorted by track and chainage."""
    later_runs = _LaterRunIndex(history)
    defects = [
        _create_defect(flaw, *later_runs.get_later_trend(flaw))
        for flaw in history.flaws
        if history.is_defect(flaw)
    ]
    return sorted(
        defects, key=lambda defect: (normalise_name(defect.track or ""), defect.chainage_m or 0)
    )
