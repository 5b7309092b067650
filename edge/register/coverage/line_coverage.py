"""Computes the tested and untested chainage intervals of a line.

Chainage differs between runs, so a gap in one run is filled only by a run that is known to have
inspected the same physical rail. An overlap in chainage alone does not fill it.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from edge.core.intervals import Interval, Intervals, subtract_intervals
from edge.core.run_config import Side, normalise_name
from edge.rail.position.chainage import POST_MARGIN_MM
from edge.rail.quality.coverage import CoverageInterval
from edge.register.alignment.feature_index import FeatureIndex, compute_chainage_tolerance_mm
from edge.register.alignment.segment_map import SegmentMap
from edge.register.coverage.gap_fill import CoverageGapFiller
from edge.register.tracking.line_history import LineHistory

NOT_VISITED, CHAINAGE_DIFFERS = "not_visited", "chainage_differs"
MIN_INTERVAL_LENGTH_M = 0.005  # Shorter intervals are rounding errors.


@dataclass(frozen=True, kw_only=True)
class Piece:
    track: str
    side: Side | None
    rail: int | None  # set only if no side was entered
    from_m: float
    to_m: float
    reason: str | None = None  # None if the interval was inspected
    unsure: bool | None = None  # The chainage is an unconfirmed odometry estimate.
    run: str | None = None
    time: str | None = None
    mended: str | None = None  # timestamp of the latest run that filled this gap
    mended_by: str | None = None

    def format_summary(self) -> str:
        rail = f"{self.side} rail" if self.side else f"rail {self.rail}"
        location = f"km {self.from_m / 1000:.4f} to {self.to_m / 1000:.4f}"
        state = f"NOT TESTED: {self.reason}" if self.reason else "tested"
        state += ", place unsure" if self.unsure else ""
        run_map = f" ({self.time[:10]}, run {self.run})" if self.time else ""
        return (
            f"{f'track {self.track}, ' if self.track else ''}{rail}, {location}: {state}{run_map}"
        )

    def to_dict(self) -> dict[str, Any]:
        fields = {
            "track": self.track,
            "side": self.side,
            "rail": self.rail,
            "from_chainage_m": round(self.from_m, 3),
            "to_chainage_m": round(self.to_m, 3),
            "tested": self.reason is None,
            "reason": self.reason,
            "unsure": self.unsure,
            "run": self.run,
            "time": self.time,
        }
        return {key: value for key, value in fields.items() if value not in (None, "")}


def _mark_inconsistent_chainage(interval: Piece, consistent_range: Interval) -> Iterator[Piece]:
    full_range = [(interval.from_m, interval.to_m)]
    is_covered = not interval.reason or interval.mended
    outside = (
        subtract_intervals(
            full_range, [consistent_range] if consistent_range[0] < consistent_range[1] else []
        )
        if is_covered
        else []
    )
    if not outside:
        yield interval
        return
    inconsistent = replace(interval, reason=CHAINAGE_DIFFERS, mended=None, mended_by=None)
    for spans, part in (
        (outside, inconsistent),
        (subtract_intervals(full_range, outside), interval),
    ):
        yield from (replace(part, from_m=low_m, to_m=high_m) for low_m, high_m in spans)


def _split_at_posts(segment_map: SegmentMap) -> Iterator[CoverageInterval]:
    """Split coverage at posts, where the chainage jumps and an estimate becomes confirmed."""
    posts_mm = sorted(landmark.position_mm for landmark in segment_map.landmarks if landmark.post)
    split_positions_mm = [
        position_mm + sign * POST_MARGIN_MM for position_mm in posts_mm for sign in (-1, 1)
    ]
    for entry in segment_map.coverage_intervals:
        inside_mm = sorted(
            position_mm
            for position_mm in split_positions_mm
            if entry.from_mm < position_mm < entry.to_mm
        )
        for from_mm, to_mm in pairwise([entry.from_mm, *inside_mm, entry.to_mm]):
            yield replace(entry, from_mm=from_mm, to_mm=to_mm)


def _iter_segment_intervals(
    feature_index: FeatureIndex,
    other_indexes: Sequence[FeatureIndex],
    gap_filler: CoverageGapFiller,
) -> Iterator[Piece]:
    segment_map, run_map, ends_m = (
        feature_index.segment_map,
        feature_index.segment_map.run_map,
        dict[int, float](),
    )
    for entry in _split_at_posts(segment_map):
        anchors = run_map.chainage.get_anchors(
            segment_map.stretch, (entry.from_mm + entry.to_mm) / 2
        )
        if not anchors or (anchor := anchors[-1]).chainage_m is None:
            continue
        reason = "reference" if run_map.is_invalidated else entry.reason
        side = run_map.run_config.get_rail_side(entry.rail)
        interval = Piece(
            track=run_map.run_config.track,
            side=side,
            rail=None if side else entry.rail,
            from_m=0,
            to_m=0,
            reason=reason,
            unsure=anchor.unsure,
            run=run_map.id,
            time=run_map.time,
        )
        uncovered, parts = [(entry.from_mm, entry.to_mm)], list[tuple[Intervals, Piece]]()
        for other_index in other_indexes if interval.reason else ():
            remaining = subtract_intervals(
                uncovered, gap_filler.find_inspected_intervals(other_index, segment_map, entry)
            )
            filling_run = other_index.segment_map.run_map
            parts.append(
                (
                    subtract_intervals(uncovered, remaining),
                    replace(interval, mended=filling_run.time, mended_by=filling_run.id),
                )
            )
            if not (uncovered := remaining):
                break
        start_m, end_m = (
            run_map.chainage.locate_from_anchor(anchor, position_mm).chainage_m or 0
            for position_mm in (entry.from_mm, entry.to_mm)
        )
        # Chainage that is skipped at a post takes the status of the adjacent rail, if encoder drift
        # can explain the jump.
        previous_end_m, ends_m[entry.rail] = ends_m.get(entry.rail), end_m
        if previous_end_m is not None and (start_m - previous_end_m) * (end_m - start_m) > 0:
            low_m, high_m = sorted((previous_end_m, start_m))
            travelled_mm = entry.from_mm - anchors[max(0, len(anchors) - 2)].position_mm
            if 1000 * (high_m - low_m) <= compute_chainage_tolerance_mm(False, travelled_mm):
                yield replace(interval, from_m=low_m, to_m=high_m)
        for spans, part in (*parts, (uncovered, interval)):
            for span in spans:
                low_m, high_m = sorted(
                    run_map.chainage.locate_from_anchor(anchor, position_mm).chainage_m or 0
                    for position_mm in span
                )
                yield replace(part, from_m=low_m, to_m=high_m)


def compute_coverage_intervals(history: LineHistory) -> list[Piece]:
    """Return the coverage intervals of every run, oldest first."""
    gap_filler, intervals = CoverageGapFiller(history), list[Piece]()
    for reference_segments in history.reference_segments.values():
        feature_indexes = [
            reference_segment.feature_index
            for reference_segment in reference_segments
            if reference_segment.feature_index.segment_map.coverage_intervals
        ]
        for index, feature_index in enumerate(feature_indexes):
            other_indexes = [
                other_index
                for other_index in reversed(feature_indexes)
                if other_index.segment_map.run_map is not feature_index.segment_map.run_map
                and _can_overlap(feature_index, other_index)
            ]
            consistent_ranges = {
                feature_index.run_config.get_rail_side(rail)
                or rail: gap_filler.get_consistent_chainage_range(
                    feature_index.segment_map, rail, feature_indexes[index + 1 :]
                )
                for rail in feature_index.segment_map.inspected_intervals
            }
            for interval in _iter_segment_intervals(feature_index, other_indexes, gap_filler):
                intervals += _mark_inconsistent_chainage(
                    interval, consistent_ranges[interval.side or interval.rail or 0]
                )
    return intervals


def _can_overlap(feature_index: FeatureIndex, other_index: FeatureIndex) -> bool:
    segment_map = feature_index.segment_map
    half_length_mm = (segment_map.max_position_mm - segment_map.min_position_mm) / 2
    search_range = other_index.locate_chainage(
        segment_map.get_chainage_m(segment_map.min_position_mm + half_length_mm),
        1.1 * half_length_mm + 100_000,
    )
    return search_range is None or other_index.overlaps_range(search_range)


def _flatten_intervals(intervals: Sequence[Piece]) -> Iterator[Piece]:
    """Flatten overlapping intervals with a sweep line; the last in `intervals` has priority.

    Gaps between the intervals are yielded as not visited.
    """
    pending_indexes = sorted(range(len(intervals)), key=lambda index: -intervals[index].from_m)
    active_heap: list[int] = []  # max-heap of indexes, stored negated
    for from_m, to_m in pairwise(
        sorted(
            {
                boundary_m
                for interval in intervals
                for boundary_m in (interval.from_m, interval.to_m)
            }
        )
    ):
        while pending_indexes and intervals[pending_indexes[-1]].from_m <= from_m:
            heapq.heappush(active_heap, -pending_indexes.pop())
        while active_heap and intervals[-active_heap[0]].to_m <= from_m:
            heapq.heappop(active_heap)
        gap = _mark_not_visited(intervals[0]) if not active_heap else None
        if to_m - from_m >= MIN_INTERVAL_LENGTH_M or (
            active_heap and intervals[-active_heap[0]].reason
        ):
            yield replace(gap or intervals[-active_heap[0]], from_m=from_m, to_m=to_m)


def _get_merge_key(interval: Piece) -> tuple[object, ...]:
    return interval.reason, interval.run, interval.unsure


def _mark_not_visited(interval: Piece) -> Piece:
    return replace(interval, reason=NOT_VISITED, run=None, time=None, unsure=None)


def _merge_adjacent(intervals: Iterable[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for interval in intervals:
        if merged and _get_merge_key(merged[-1]) == _get_merge_key(interval):
            merged[-1] = replace(merged[-1], to_m=interval.to_m)
        else:
            merged.append(interval)
    return merged


def _rank_interval(interval: Piece, since: str) -> tuple[int, Piece]:
    """Return the priority and the interval as of `since`; older coverage becomes not visited."""
    if (interval.time or "") < since:
        return 0, _mark_not_visited(interval)
    if interval.reason == CHAINAGE_DIFFERS:
        return 1, interval
    if interval.reason is None:
        return (3 if interval.unsure else 4), interval
    if interval.mended is not None and interval.mended >= since:
        return 2, replace(interval, reason=None, run=interval.mended_by, time=interval.mended)
    return 5, interval


def merge_coverage_since(intervals: Iterable[Piece], since: str = "") -> list[Piece]:
    """Merge `intervals` per track and rail, over the full chainage range of all runs."""
    ranked_by_rail: dict[tuple[str, str], list[tuple[int, Piece]]] = defaultdict(list)
    for interval in intervals:
        ranked_by_rail[normalise_name(interval.track), interval.side or str(interval.rail)].append(
            _rank_interval(interval, since)
        )
    return [
        interval
        for _, ranked in sorted(ranked_by_rail.items())
        for interval in _merge_adjacent(
            _flatten_intervals(
                [interval for _, interval in sorted(ranked, key=lambda pair: pair[0])]
            )
        )
    ]
