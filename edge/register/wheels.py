"""The visits of a wheel, and its defects tracked across them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from edge.core.events import ReferenceCheckResult, Trend, Verdict
from edge.core.wheel_matching import (
    MAX_OFFSET_MM,
    WheelFinding,
    get_angle_difference_deg,
    is_same_angle,
    is_same_section_position,
)
from edge.journal.reader import JournalReader
from edge.journal.runs import RunRecord
from edge.register.defects import Defect, DefectVisit, apply_annotations
from edge.register.materialized_views import load_annotations
from edge.register.run_order import OrderedRun, sort_runs

GROWTH_THRESHOLD_DB = 4.0  # in amplitude or in length


@dataclass(frozen=True)
class WheelVisit:
    ordered_run: OrderedRun
    record: RunRecord
    alarms: list[WheelFinding]  # including findings that users have added
    is_reference: bool

    @property
    def wheel(self) -> str:
        return str(self.record.began.about.get("wheel") or "")

    @property
    def verdict(self) -> Verdict | None:
        return self.record.verdicts[-1] if self.record.verdicts else None

    @property
    def is_fully_inspected(self) -> bool:
        """Whether the entire wheel was inspected."""
        verdict = self.verdict
        if verdict is None or verdict.test or self.record.doubted_by:
            return False
        return verdict.verdict == "ok" or bool(verdict.cut_mm)

    @property
    def has_datum(self) -> bool:
        return "datum_deg" in self.record.began.about


def load_wheel_visits(journal: JournalReader, name: str) -> list[WheelVisit]:
    """Return the visits of the wheel or wheelset `name`, oldest first, omitting re-analyses."""
    jobs = [
        start_event for start_event in journal.list_wheel_jobs(name) if not start_event.reanalyses
    ]
    return [
        WheelVisit(
            ordered_run,
            RunRecord.from_journal(journal, ordered_run.start_event),
            [
                finding
                for finding in journal.get_run_findings(ordered_run.start_event.run)
                if isinstance(finding, WheelFinding)
            ],
            bool(journal.get_run_events(ordered_run.start_event.run, ReferenceCheckResult)),
        )
        for ordered_run in sort_runs(journal, jobs)
    ]


def _has_grown(baseline: WheelFinding, current: WheelFinding) -> bool:
    length_gain_db = 20 * math.log10(
        max(current.extent_mm or 0, MAX_OFFSET_MM) / max(baseline.extent_mm or 0, MAX_OFFSET_MM)
    )
    return (
        max(length_gain_db, (current.amplitude_db or 0) - (baseline.amplitude_db or 0))
        > GROWTH_THRESHOLD_DB
    )


@dataclass(eq=False)
class _TrackedWheelFlaw:
    observations: list[tuple[WheelVisit, WheelFinding, Trend]]
    baseline: WheelFinding
    cut_mm: float = 0  # total lathe cut requested since the last observation
    later_trend: Trend | None = None
    possible_duplicate_ids: list[str] = field(default_factory=list)


def _track_flaws(flaws: list[_TrackedWheelFlaw], visit: WheelVisit) -> None:
    """Update `flaws` with `visit`. Angles are comparable only if both visits have a datum."""
    unmatched = list(flaws)
    for alarm in visit.alarms:
        similar_flaws = [
            candidate
            for candidate in unmatched
            if is_same_section_position(alarm, candidate.observations[-1][1], candidate.cut_mm)
        ]
        ambiguous_flaws = [
            candidate
            for candidate in similar_flaws
            if not (visit.has_datum and candidate.observations[-1][0].has_datum)
        ]
        matching_flaws = [
            candidate
            for candidate in similar_flaws
            if candidate not in ambiguous_flaws
            and is_same_angle(alarm, candidate.observations[-1][1])
        ]
        if matching_flaws:
            unmatched.remove(
                flaw := min(
                    matching_flaws,
                    key=lambda candidate: get_angle_difference_deg(
                        alarm, candidate.observations[-1][1]
                    ),
                )
            )
            is_grown = _has_grown(flaw.baseline, alarm)
            flaw.observations.append((visit, alarm, "grown" if is_grown else "unchanged"))
            flaw.baseline, flaw.cut_mm, flaw.later_trend = (
                alarm if is_grown else flaw.baseline,
                0,
                None,
            )
            continue
        flaws.append(
            _TrackedWheelFlaw(
                [(visit, alarm, "new")],
                alarm,
                possible_duplicate_ids=[
                    candidate.observations[0][1].id for candidate in ambiguous_flaws
                ],
            )
        )
        for flaw in ambiguous_flaws:
            flaw.possible_duplicate_ids.append(alarm.id)
    alarm_ids = {alarm.id for alarm in visit.alarms}
    for flaw in unmatched:
        if visit.is_fully_inspected and not alarm_ids.intersection(flaw.possible_duplicate_ids):
            flaw.later_trend = "not_seen_again"
        flaw.later_trend = flaw.later_trend or "not_tested_since"
    for flaw in flaws:
        flaw.cut_mm += (visit.verdict and visit.verdict.cut_mm) or 0


def _create_defect(flaw: _TrackedWheelFlaw) -> Defect:
    visit, alarm, trend = flaw.observations[-1]
    metadata = visit.record.began.about
    return Defect(
        id=flaw.observations[0][1].id,
        class_=alarm.class_,
        severity=alarm.severity,
        trend=flaw.later_trend or trend,
        wheel=visit.wheel,
        wheelset=metadata.get("wheelset"),
        side=metadata.get("side"),
        angle_deg=alarm.angle_deg,
        depth_mm=alarm.depth_mm,
        extent_mm=alarm.extent_mm,
        amplitude_db=alarm.amplitude_db,
        unsure=True if flaw.possible_duplicate_ids else None,
        maybe=tuple(flaw.possible_duplicate_ids) or None,
        visits=tuple(
            DefectVisit(
                run=finding.run,
                time=source_visit.record.began.time or "",
                trend=visit_trend,
                alarms=(finding.id,),
                amplitude_db=finding.amplitude_db,
                extent_mm=finding.extent_mm,
                clock_in_doubt=source_visit.ordered_run.has_unreliable_clock,
            )
            for source_visit, finding, visit_trend in flaw.observations
        ),
        finding=alarm.id,
        finding_run=alarm.run,
    )


def build_wheel_defects(journal: JournalReader, visits: Sequence[WheelVisit]) -> list[Defect]:
    """Track defects across `visits`, omitting reference wheels and test jobs.

    A wheel without an id is not matched with any other visit.
    """
    flaws_by_wheel: dict[str, list[_TrackedWheelFlaw]] = defaultdict(list)
    for visit in visits:
        if not (visit.is_reference or (visit.verdict and visit.verdict.test)):
            _track_flaws(flaws_by_wheel[visit.wheel.casefold() or visit.record.began.run], visit)
    defects = [_create_defect(flaw) for flaws in flaws_by_wheel.values() for flaw in flaws]
    return apply_annotations(
        defects, load_annotations(journal, [visit.record.began for visit in visits])
    )
