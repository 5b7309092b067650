"""Convert decisions to events, and restore the reported flaws from a run's events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from edge.core.array_types import Pixels
from edge.core.events import (
    DetectionImage,
    Event,
    Explained,
    Indication,
    Landmark,
    Merged,
    RailAlarm,
    RailFinding,
    Sighting,
)
from edge.core.protocols import Detector
from edge.core.rail_classes import HOLE
from edge.core.rail_matching import FlawRegion
from edge.rail.detection.decision import Decision, ReportedFlaws
from edge.rail.detection.tracker import TrackedFlaw


@dataclass(frozen=True, kw_only=True)
class ImageContext:
    """The image in which candidates were detected, and its position on the rail."""

    rail: int
    pass_: int
    pixels: Pixels
    left_mm: float
    column_mm: float
    graded: bool = False  # the instrument measures echo amplitudes
    image_name: str | None = None


def build_events(decision: Decision, context: ImageContext, detector: Detector) -> list[Event]:
    candidate = decision.candidate
    position_mm, score = round(candidate.centre_mm, 1), round(candidate.score, 3)
    fields: dict[str, Any] = {
        "class_": candidate.class_name,
        "rail": context.rail,
        "position_mm": position_mm,
    }
    depth_mm, extent_mm = round(candidate.depth_mm, 1), round(candidate.length_mm)
    if decision.outcome in ("merged", "explained"):
        event_type = Merged if decision.outcome == "merged" else Explained
        events: list[Event] = [
            event_type(**fields, score=score, depth_mm=depth_mm, reason=decision.reason)
        ]
        if decision.extends_alarm and decision.earlier_alarm_id:
            alarm_id = decision.earlier_alarm_id
            events.append(
                Sighting(
                    **fields, of=alarm_id, pass_=context.pass_, score=score, extent_mm=extent_mm
                )
            )
        if candidate.class_name in detector.spec.landmarks and candidate.class_name != HOLE:
            events.append(Landmark(**fields, pass_=context.pass_))
        return events
    left, right = (
        (edge_mm - context.left_mm) / context.column_mm
        for edge_mm in (candidate.from_mm, candidate.to_mm)
    )
    fields |= {
        "id": decision.event_id,
        "score": score,
        "severity": candidate.severity,
        "depth_mm": depth_mm,
        "by": candidate.source,
        "bundle": detector.bundle_id,
        "trained_on": detector.spec.origin,
        "amplitude_db": candidate.amplitude_db if context.graded else None,
        "extent_mm": extent_mm,
        "pass_": context.pass_,
        "image": context.image_name,
        "evidence": DetectionImage(
            context.pixels, (left, candidate.top_row, right, candidate.bottom_row)
        ),
    }
    if decision.outcome == "indication":
        return [Indication(**fields)]
    return [RailAlarm(**fields, escalates=decision.earlier_alarm_id)]


def restore_reported_flaws(history: Iterable[Event]) -> dict[tuple[int, int], ReportedFlaws]:
    """Return the flaws that `history` reports, by stretch and rail."""
    reported: dict[tuple[int, int], ReportedFlaws] = defaultdict(ReportedFlaws)
    flaws_by_id: dict[str, TrackedFlaw] = {}
    for event in history:
        if not isinstance(event, RailFinding | Sighting):
            continue
        rail_flaws, pass_ = reported[event.stretch or 1, event.rail or 0], event.pass_ or 1
        if isinstance(event, Sighting):
            if (flaw := flaws_by_id.get(event.of)) and event.extent_mm:
                region = replace(
                    flaw.observations[0],
                    class_name=event.class_,
                    from_mm=event.position_mm - event.extent_mm / 2,
                    to_mm=event.position_mm + event.extent_mm / 2,
                )
                rail_flaws.alarms.merge_observation(flaw, region, pass_)
            continue
        tracker = rail_flaws.indications if isinstance(event, Indication) else rail_flaws.alarms
        region = FlawRegion.from_finding(event)
        flaws_by_id[event.id] = tracker.add_flaw(event.id, event.severity, region, pass_)
    return reported
