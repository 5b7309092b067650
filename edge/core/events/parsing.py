"""Reconstruction of events from journal rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from edge.core.events.base import Event, get_json_field_names
from edge.core.events.coverage import CoverageSummary, Untested
from edge.core.events.findings import (
    Alarm,
    DefectMatched,
    Indication,
    LocationUpdated,
    RailAlarm,
    Sighting,
    WheelAlarm,
    WheelIndication,
)
from edge.core.events.lifecycle import (
    FileProcessed,
    RecordingLinked,
    RunEnded,
    RunStarted,
    SystemChanged,
)
from edge.core.events.position import Landmark, Stretch
from edge.core.events.reviews import DefectStateChanged, Review
from edge.core.events.verdicts import ReferenceCheckResult, Verdict

_EVENT_TYPES_BY_KIND: dict[str, type[Event]] = {
    event_type.kind: event_type
    for event_type in (
        Alarm, Indication, Sighting, LocationUpdated, Untested, Stretch, Landmark,
        Verdict, ReferenceCheckResult, RunStarted, RunEnded, FileProcessed, Review, SystemChanged,
        DefectMatched, CoverageSummary, RecordingLinked, DefectStateChanged,
    )
}  # fmt: skip
NETWORK_ONLY_KINDS = frozenset(
    kind for kind, event_type in _EVENT_TYPES_BY_KIND.items() if event_type.is_network_only
)


def parse_event(body: Mapping[str, Any]) -> Event | None:
    """Return the event in a journal row, or None if its kind is from a later release."""
    event_type: Any = _EVENT_TYPES_BY_KIND.get(body["event"])
    if event_type is None:
        return None
    if event_type is Alarm and "position_mm" in body:
        event_type = RailAlarm
    elif event_type is Alarm and "angle_deg" in body:
        event_type = WheelAlarm
    elif event_type is Indication and "angle_deg" in body:
        event_type = WheelIndication
    values: dict[str, Any] = {
        name: tuple(body[key]) if isinstance(body[key], list) else body[key]
        for key, name in get_json_field_names(event_type).items()
        if key in body
    }
    event: Event = event_type(**values)
    return event
