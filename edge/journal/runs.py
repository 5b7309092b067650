"""Aggregated views of the journal: a finding with its related events, and a run's record."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from edge.core.events import (
    DefectMatched,
    DefectStateChanged,
    Event,
    Finding,
    LocationUpdated,
    RailFinding,
    ReferenceCheckResult,
    Review,
    RunEnded,
    RunStarted,
    Sighting,
    Stretch,
    Untested,
    UserAnnotation,
    Verdict,
)
from edge.journal.reader import JournalReader
from edge.rail.quality.coverage import Coverage, CoverageAccumulator

E = TypeVar("E", bound=Event)


def _filter_by_type(kind: type[E], events: Iterable[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


def _serialize_events(events: Iterable[Event]) -> list[dict[str, Any]]:
    return [event.to_dict() for event in events]


@dataclass(frozen=True)
class AlarmRecord:
    """An alarm or an indication, with its reviews and sightings."""

    alarm: Finding  # with all later location updates and defect matches applied
    reviews: list[Review]
    sightings: list[Sighting]

    @staticmethod
    def from_journal(journal: JournalReader, alarm: Finding) -> AlarmRecord:
        related_events = journal.get_related_events(alarm.id)
        if isinstance(alarm, RailFinding):
            alarm = reduce(
                RailFinding.apply_location_update,
                _filter_by_type(LocationUpdated, related_events),
                alarm,
            )
        for match in _filter_by_type(DefectMatched, related_events):
            alarm = replace(alarm, defect=match.defect, trend=match.trend, state=match.state)
        return AlarmRecord(
            alarm,
            _filter_by_type(Review, related_events),
            _filter_by_type(Sighting, related_events),
        )

    def _list_detections(self) -> list[RailFinding | Sighting]:
        return [*_filter_by_type(RailFinding, [self.alarm]), *self.sightings]

    @property
    def passes(self) -> list[int]:
        return sorted({detection.pass_ for detection in self._list_detections() if detection.pass_})

    @property
    def extent_mm(self) -> float | None:
        """The total length of the finding and all sightings that were merged into it."""
        ends_mm = [
            detection.position_mm + sign * detection.extent_mm / 2
            for detection in self._list_detections()
            if detection.extent_mm
            for sign in (-1, 1)
        ]
        return round(max(ends_mm) - min(ends_mm)) if ends_mm else self.alarm.extent_mm

    def to_dict(self) -> dict[str, Any]:
        related = {
            "reviews": _serialize_events(self.reviews),
            "sightings": _serialize_events(self.sightings),
        }
        return self.alarm.to_dict() | related


@dataclass(frozen=True)
class RunRecord:
    began: RunStarted
    ended: str | None  # timestamp; None while the run is open
    verdicts: list[Verdict]
    reviews: list[Review]
    doubted_by: ReferenceCheckResult | None  # the next reference check, if it failed
    check: ReferenceCheckResult | None  # the result, if this run is a reference check
    amendments: list[UserAnnotation]  # annotations of findings after the first sign-off

    @staticmethod
    def from_journal(journal: JournalReader, start_event: RunStarted) -> RunRecord:
        run = start_event.run
        signatures = _filter_by_type(Review, journal.get_related_events(run))
        return RunRecord(
            start_event,
            next((event.time for event in journal.get_run_events(run, RunEnded)), None),
            journal.get_run_events(run, Verdict),
            signatures,
            journal.get_invalidating_reference_check(start_event),
            next(iter(journal.get_run_events(run, ReferenceCheckResult)), None),
            _find_amendments(journal, start_event, signatures[0]) if signatures else [],
        )

    @property
    def is_reference(self) -> bool:
        return bool(self.check or {"reference", "reflectors"} & self.began.about.keys())

    @property
    def name(self) -> str:
        """The display name of the run."""
        about = self.began.about
        if self.began.task == "wheel":
            return str(
                about.get("wheel") or about.get("file") or f"Job {about.get('job', '')}"
            ).strip()
        parts = [
            "Reference rail"
            if self.is_reference
            else about.get("line") or about.get("file") or "No line"
        ]
        parts += [about.get("track") and f"track {about['track']}"]
        parts += [f"from km {about['start_km']:.7g}" if "start_km" in about else None]
        return ", ".join(filter(None, parts))

    def to_dict(self) -> dict[str, Any]:
        invalidation = {"in_doubt": self.doubted_by.id} if self.doubted_by else {}
        related = {
            "verdicts": _serialize_events(self.verdicts),
            "reviews": _serialize_events(self.reviews),
        }
        summary = {
            "name": self.name,
            "ended": self.ended,
            "sightings": [],
            "is_reference": self.is_reference,
            "check": self.check and self.check.to_dict(),
            "amendments": _serialize_events(self.amendments),
        }
        return self.began.to_dict() | related | summary | invalidation


def _find_amendments(
    journal: JournalReader, start_event: RunStarted, signature: Review
) -> list[UserAnnotation]:
    """Return the annotations of the run's findings that follow `signature`.

    Local runs are ordered by row number, and collected runs by timestamp.
    """
    annotations: list[UserAnnotation] = [
        *journal.get_run_events(start_event.run, Review),
        *journal.get_run_events(start_event.run, DefectStateChanged),
    ]
    annotations = [annotation for annotation in annotations if annotation.of != start_event.run]
    if journal.get_run_origin(start_event).is_local:
        return [
            annotation for annotation in annotations if (annotation.seq or 0) > (signature.seq or 0)
        ]
    return [
        annotation for annotation in annotations if (annotation.time or "") > (signature.time or "")
    ]


def compute_run_coverage(journal: JournalReader, start_event: RunStarted) -> Coverage:
    """Compute the coverage from the run's travel, or from its warnings if it has no travel.

    Travel takes precedence, because a later pass may inspect an interval that had a warning.
    """
    travels = list(journal.iter_travel_events(start_event.run))
    if not travels:
        return Coverage([], journal.get_run_events(start_event.run, Untested))
    accumulator = CoverageAccumulator(start_event)
    for event in (
        *journal.get_run_events(start_event.run, Stretch),
        *journal.get_km_posts(start_event.run),
        *travels,
    ):
        accumulator.add_event(event)
    return accumulator.compute_coverage()
