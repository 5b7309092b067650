"""Derive the inspected and untested rail of a run from the carriage's travel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from edge.core.events import CoverageSummary, Event, RunStarted, Travel, Untested, UntestedReason
from edge.core.intervals import Intervals, merge_intervals, subtract_intervals
from edge.core.run_config import RunConfig
from edge.core.travel_compaction import append_compacted_travels
from edge.rail.position.chainage import Chainage

MAX_UNTESTED_PER_EVENT = 200
BREAK_MM = 1.0


@dataclass(frozen=True)
class CoverageInterval:
    rail: int
    from_mm: float
    to_mm: float
    reason: UntestedReason | None  # None if inspected
    stretch: int


@dataclass(frozen=True)
class Coverage:
    entries: list[CoverageInterval]  # by rail, stretch and position
    untested: list[Untested]  # the entries that have a reason, with their track locations

    @property
    def inspected_mm(self) -> float:
        return sum(entry.to_mm - entry.from_mm for entry in self.entries if not entry.reason)

    @property
    def untested_mm(self) -> float:
        return sum(entry.to_mm - entry.from_mm for entry in self.entries if entry.reason)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return the entries as JSON objects. Untested ones include their track location."""
        untested, records = iter(self.untested), []
        for entry in self.entries:
            location = next(untested).to_dict() if entry.reason else {}
            fields = {key: value for key, value in location.items() if key not in ("event", "run")}
            records.append(fields | asdict(entry))
        return records


def _get_invalid_interval(travel: Travel) -> tuple[float, float]:
    """Return the interval of `travel`. A zero-length break is widened, as its extent is unknown."""
    if travel.from_mm == travel.to_mm:
        return travel.from_mm - BREAK_MM, travel.to_mm
    return travel.from_mm, travel.to_mm


def _classify_intervals(
    travels: Sequence[Travel], covered: Intervals, sweep_mm: tuple[float, float]
) -> Iterator[tuple[Intervals, UntestedReason | None]]:
    """Yield one rail's inspected intervals in a stretch, then the untested ones by reason.

    A position is inspected if valid passes include all the travel that takes the beams over it. A
    break therefore invalidates more rail than its own length, and the ends of a stretch, which only
    some beams crossed, are untested too.
    """
    rear_mm, front_mm = sweep_mm
    analysed: dict[int, Intervals] = defaultdict(list)  # by pass
    invalidated: dict[int, Intervals] = defaultdict(list)
    by_reason: dict[UntestedReason, Intervals] = defaultdict(list)
    for travel in travels:
        if travel.reason:
            low_mm, high_mm = _get_invalid_interval(travel)
            invalidated[travel.pass_].append((low_mm, high_mm))
            by_reason[travel.reason].append((low_mm + rear_mm, high_mm + front_mm))
        else:
            analysed[travel.pass_].append((travel.from_mm, travel.to_mm))
    valid = merge_intervals(
        span
        for pass_, spans in analysed.items()
        for span in subtract_intervals(merge_intervals(spans), merge_intervals(invalidated[pass_]))
    )
    received = merge_intervals((travel.from_mm, travel.to_mm) for travel in travels)
    # Travel that only the other rail reports means lost frames on this one.
    by_reason["lost_frames"] += subtract_intervals(covered, received)
    remaining = subtract_intervals(
        covered, merge_intervals((low + front_mm, high + rear_mm) for low, high in valid)
    )
    yield subtract_intervals(covered, remaining), None
    for reason in sorted(by_reason):
        unexplained = subtract_intervals(remaining, merge_intervals(by_reason[reason]))
        yield subtract_intervals(remaining, unexplained), reason
        remaining = unexplained
    yield remaining, "edge"


class CoverageAccumulator:
    """Accumulates a run's events, and classifies each millimetre of travel once per stretch."""

    def __init__(self, started: RunStarted) -> None:
        self._started, self._chainage = (
            started,
            Chainage(RunConfig.from_run_metadata(started.about)),
        )
        self._travels: list[Travel] = []

    def add_event(self, event: Event) -> None:
        if isinstance(event, Travel):
            append_compacted_travels(self._travels, [event])
        self._chainage.add_event(event)

    def compute_coverage(self) -> Coverage:
        chainage, entries = self._chainage, []
        by_stretch: dict[int, list[Travel]] = defaultdict(list)
        for travel in self._travels:
            by_stretch[chainage.get_stretch(travel.pass_)].append(travel)
        rails = {travel.rail for travel in self._travels}
        for stretch, travels in by_stretch.items():
            start = chainage.stretches[stretch - 1] if chainage.stretches else self._started
            covered = merge_intervals((travel.from_mm, travel.to_mm) for travel in travels)
            for rail in rails:
                rail_travels = [travel for travel in travels if travel.rail == rail]
                for spans, reason in _classify_intervals(rail_travels, covered, start.sweep_mm):
                    entries += [CoverageInterval(rail, *span, reason, stretch) for span in spans]
        entries.sort(key=lambda entry: (entry.rail, entry.stretch, entry.from_mm))
        return Coverage(
            entries,
            [self._create_untested(entry, entry.reason) for entry in entries if entry.reason],
        )

    def create_summary(self, coverage: Coverage) -> CoverageSummary:
        """Return the run's coverage as one event."""
        chainage = self._chainage
        ends_m = [
            chainage.locate_position(entry.stretch, at_mm).chainage_m
            for entry in coverage.entries
            for at_mm in (entry.from_mm, entry.to_mm)
        ]
        chainages_m = [chainage_m for chainage_m in ends_m if chainage_m is not None]
        longest = sorted(coverage.untested, key=lambda part: part.from_mm - part.to_mm)[
            :MAX_UNTESTED_PER_EVENT
        ]
        shared_keys = ("event", "run", "line", "track")
        return CoverageSummary(
            run=self._started.run,
            inspected_mm=round(coverage.inspected_mm, 1),
            untested_mm=round(coverage.untested_mm, 1),
            line=chainage.plan.line,
            track=chainage.plan.track,
            from_chainage_m=min(chainages_m, default=None),
            to_chainage_m=max(chainages_m, default=None),
            untested_parts=len(coverage.untested),
            untested=tuple(
                {key: value for key, value in part.to_dict().items() if key not in shared_keys}
                for part in longest
            ),
        )

    def _create_untested(self, entry: CoverageInterval, reason: UntestedReason) -> Untested:
        untested = Untested(
            id="",  # it is recomputed each time, and never stored
            run=self._started.run,
            rail=entry.rail,
            reason=reason,
            from_mm=round(entry.from_mm, 1),
            to_mm=round(entry.to_mm, 1),
        )
        return self._chainage.locate_span(untested, entry.stretch)
