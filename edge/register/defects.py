"""A defect in the register, and the state that user annotations give it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from edge.core.events import (
    DefectState,
    DefectStateChanged,
    Review,
    Severity,
    Trend,
    UserAnnotation,
)
from edge.core.run_config import Direction, Side
from edge.register.run_order import sort_annotations

CLOSED_STATES: tuple[DefectState, ...] = ("repaired", "false")


@dataclass(frozen=True, kw_only=True)
class DefectVisit:
    """One run or wheel job in which a defect was observed."""

    run: str
    time: str
    trend: Trend
    kind: str = ""  # the kind of rail flaw; empty for wheels
    alarms: tuple[str, ...]
    indications: tuple[str, ...] = ()
    chainage_m: float | None = None
    amplitude_db: float | None = None
    extent_mm: float | None = None
    clock_in_doubt: bool = False

    @property
    def finding_ids(self) -> tuple[str, ...]:
        return self.alarms + self.indications


@dataclass(frozen=True, kw_only=True)
class Defect:
    """A flaw tracked across runs. Class, size and location are from its latest observation."""

    id: str  # the id of its first finding
    class_: str
    severity: Severity
    state: DefectState = "open"
    trend: Trend
    line: str | None = None
    track: str | None = None
    side: Side | None = None
    rail: int | None = None
    chainage_m: float | None = None
    place_unsure: bool | None = None  # The chainage is an unconfirmed odometry estimate.
    position_mm: float | None = None  # in the latest run that observed it
    landmark: str | None = None
    from_landmark_mm: float | None = None
    walk: Direction | None = None
    latitude: float | None = None
    longitude: float | None = None
    wheel: str | None = None
    wheelset: str | None = None
    angle_deg: float | None = None
    depth_mm: float
    extent_mm: float | None = None
    amplitude_db: float | None = None
    code: str | None = None
    unsure: bool | None = None  # A run could not be aligned with the others at this location.
    maybe: tuple[str, ...] | None = None  # ids of possible duplicates
    visits: tuple[DefectVisit, ...]
    finding: str  # the id of its latest finding, which belongs to `finding_run`
    finding_run: str
    name: str | None = None  # the user who set the state
    note: str | None = None
    state_time: str | None = None
    reopened: DefectState | None = None  # its closed state before it was observed again
    words: tuple[UserAnnotation, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        excluded_fields = ("visits", "words", "finding_run")
        fields = {
            key.rstrip("_"): value
            for key, value in vars(self).items()
            if key not in excluded_fields
        }
        return {key: value for key, value in fields.items() if value not in (None, "")} | {
            "trend_when_seen": self.visits[-1].trend,
            "first_seen": self.visits[0].time,
            "last_seen": self.visits[-1].time,
            "runs": [visit.run for visit in self.visits],
        }

    def to_history_dict(self) -> dict[str, Any]:
        visits = [
            {key: value for key, value in vars(visit).items() if value or value == 0.0}
            for visit in self.visits
        ]
        return self.to_dict() | {
            "visits": visits,
            "words": [annotation.to_dict() for annotation in self.words],
        }

    def has_finding(self, finding_id: str) -> bool:
        """Match any finding's id, because collecting an older run later changes the defect's id."""
        return any(finding_id in visit.finding_ids for visit in self.visits)

    def format_location(self) -> str:
        if self.angle_deg is not None:
            return f"wheel {self.wheel}, {self.angle_deg}°"
        parts = [self.line or "no line", *([f"track {self.track}"] if self.track else [])]
        if self.side or self.rail:
            parts.append(f"{self.side} rail" if self.side else f"rail {self.rail}")
        if self.chainage_m is None:
            parts.append(f"{(self.position_mm or 0) / 1000:.3f} m into run {self.visits[-1].run}")
        else:
            suffix = " (place unsure)" if self.place_unsure else ""
            parts.append(f"km {self.chainage_m / 1000:.4f}{suffix}")
        if self.from_landmark_mm is not None:
            parts.append(
                f"{abs(self.from_landmark_mm) / 1000:.2f} m {self.walk} from {self.landmark}"
            )
        return ", ".join(parts)

    def format_summary(self) -> str:
        trend = self.trend.replace("_", " ")
        if self.trend != self.visits[-1].trend:
            trend += f" (then {self.visits[-1].trend})"
        parts = [
            f"{self.id}  {self.class_} ({self.severity})",
            self.format_location(),
            trend,
            self.state,
        ]
        if self.reopened:
            parts.append(f"seen again after it was closed as {self.reopened}")
        if self.unsure:
            candidates = f", so it may be {' or '.join(self.maybe)}" if self.maybe else ""
            parts.append(f"unsure: its runs could not be laid over each other{candidates}")
        return "; ".join([*parts, f"runs: {len(self.visits)}"])

    def create_state_change(self, state: DefectState, name: str, note: str) -> DefectStateChanged:
        return DefectStateChanged(
            run=self.finding_run,
            of=self.finding,
            defect=self.id,
            state=state,
            name=name,
            note=note,
            follows=self.words[-1].id if self.words else None,
        )


def _get_next_state(
    annotation: UserAnnotation,
    state: DefectState,
    visits: Sequence[DefectVisit],
    false_finding_ids: set[str],
) -> DefectState:
    """Return the state after `annotation`, which refers to the last of `visits`.

    A review states only whether a finding is real. It undoes no clamp or repair, and does not apply
    to another kind of flaw that was observed earlier at the same location.
    """
    if isinstance(annotation, DefectStateChanged):
        return annotation.state
    assert isinstance(annotation, Review)
    if state in ("clamped", "repaired"):
        return state
    if annotation.judgement == "false":
        judged_visit = visits[-1]
        other_alarm_ids = [
            alarm_id
            for visit in visits
            if visit.kind != judged_visit.kind
            for alarm_id in visit.alarms
        ]
        are_all_false = false_finding_ids.issuperset(
            [*(judged_visit.alarms or judged_visit.indications), *other_alarm_ids]
        )
        return "false" if are_all_false else state
    return "watched" if annotation.judgement == "watch" else "open"


def _should_reopen(
    visits: Sequence[DefectVisit], state: DefectState, annotation: UserAnnotation
) -> bool:
    """Return whether later visits reopen a defect that `annotation` closed at `visits[0]`."""
    closing_visit, *later_visits = visits
    if state == "false":
        return any(
            visit.trend == "grown" or (visit.alarms and visit.kind != closing_visit.kind)
            for visit in later_visits
        )
    is_after_closing = (
        visit.clock_in_doubt or visit.time > (annotation.time or "") for visit in later_visits
    )
    return state == "repaired" and any(is_after_closing)


def _replay_annotations(defect: Defect, annotations: Sequence[UserAnnotation]) -> Defect:
    state: DefectState = "open"
    false_finding_ids: set[str] = set()
    deciding_annotation, deciding_index, reopened, visits = None, 0, None, defect.visits
    for annotation in (annotations := sort_annotations(annotations)):
        visit_index = next(
            index for index, visit in enumerate(visits) if annotation.of in visit.finding_ids
        )
        if (
            deciding_annotation
            and visit_index > deciding_index
            and _should_reopen(visits[deciding_index : visit_index + 1], state, deciding_annotation)
        ):
            state = "open"
        if isinstance(annotation, Review):
            (
                false_finding_ids.add
                if annotation.judgement == "false"
                else false_finding_ids.discard
            )(annotation.of)
        next_state = _get_next_state(
            annotation, state, visits[: visit_index + 1], false_finding_ids
        )
        if (
            next_state != state
            or isinstance(annotation, DefectStateChanged)
            or next_state not in (*CLOSED_STATES, "clamped")
        ):
            state, deciding_annotation, deciding_index = next_state, annotation, visit_index
    if deciding_annotation and _should_reopen(visits[deciding_index:], state, deciding_annotation):
        state, reopened = "open", state
    annotations_without_seq = tuple(replace(annotation, seq=None) for annotation in annotations)
    state_fields: dict[str, Any] = {}
    if deciding_annotation:
        state_fields = {
            "name": deciding_annotation.name,
            "note": deciding_annotation.note,
            "state_time": deciding_annotation.time,
        }
    return replace(
        defect, state=state, reopened=reopened, words=annotations_without_seq, **state_fields
    )


def apply_annotations(
    defects: Iterable[Defect], annotations: Iterable[UserAnnotation]
) -> list[Defect]:
    """Return `defects` with the states that result from `annotations`.

    Only a user closes a defect. A repaired defect reopens if it is observed again. A defect marked
    as false reopens if it grows, or alarms as another kind of flaw.
    """
    annotations_by_finding: dict[str, list[UserAnnotation]] = defaultdict(list)
    for annotation in annotations:
        annotations_by_finding[annotation.of].append(annotation)
    annotated_defects = []
    for defect in defects:
        finding_ids = dict.fromkeys(
            finding_id for visit in defect.visits for finding_id in visit.finding_ids
        )
        defect_annotations = [
            annotation
            for finding_id in finding_ids
            if finding_id in annotations_by_finding
            for annotation in annotations_by_finding[finding_id]
        ]
        annotated_defects.append(
            _replay_annotations(defect, defect_annotations) if defect_annotations else defect
        )
    return annotated_defects
