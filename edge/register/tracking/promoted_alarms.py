"""Keeps a flaw at one alarm after the register has promoted its indication.

The pipeline's tracker does not know of a promotion, so it reports a later, stronger detection as
a new alarm. After a restart it reads promoted alarms from the journal, so nothing here is stored.
"""

from __future__ import annotations

from dataclasses import replace

from edge.core.events import Event, LocationUpdated, RailAlarm, Sighting, get_severity_rank
from edge.core.rail_matching import FlawRegion, is_repeat_detection


def _is_repeat(alarm: RailAlarm, published: RailAlarm) -> bool:
    if (alarm.stretch, alarm.rail) != (published.stretch, published.rail):
        return False
    region = FlawRegion.from_finding(published)
    span_mm = region.from_mm, region.to_mm
    return is_repeat_detection(FlawRegion.from_finding(alarm), [region], span_mm)


def _create_sighting(alarm: RailAlarm, published_id: str) -> Sighting:
    shared_fields = vars(alarm).keys() & Sighting.__dataclass_fields__.keys()
    return Sighting(of=published_id, **{name: getattr(alarm, name) for name in shared_fields})


class PromotedAlarms:
    """The promoted alarms of one run."""

    def __init__(self) -> None:
        self._unmatched: dict[str, RailAlarm] = {}  # by id: the tracker has not reported these
        self._merged: dict[str, RailAlarm] = {}  # the published alarm for each withheld alarm id

    def add_alarm(self, alarm: RailAlarm) -> None:
        self._unmatched[alarm.id] = replace(alarm, evidence=None)

    def merge_event(self, event: Event) -> Event:
        """Return the event to publish in place of the pipeline's `event`.

        An alarm that repeats a promoted one becomes its sighting or, with a higher severity, its
        escalation. References to a withheld alarm are redirected to the promoted one.
        """
        if isinstance(event, Sighting | LocationUpdated) and event.of in self._merged:
            return replace(event, of=self._merged[event.of].id)
        if not isinstance(event, RailAlarm) or (promoted := self._match_alarm(event)) is None:
            return event
        if _is_repeat(event, promoted) and get_severity_rank(event.severity) <= get_severity_rank(
            promoted.severity
        ):
            self._merged[event.id] = promoted
            return _create_sighting(event, promoted.id)
        return replace(event, escalates=promoted.id)

    def _match_alarm(self, alarm: RailAlarm) -> RailAlarm | None:
        """One to one: the tracker has already decided that two of its alarms are two flaws."""
        if alarm.escalates:
            return self._merged.get(alarm.escalates)
        for promoted in self._unmatched.values():
            if _is_repeat(alarm, promoted):
                return self._unmatched.pop(promoted.id)
        return None
