"""The decision stage for wheels: each candidate gets one outcome, with a reason unless it alarms.

| Outcome   | When                                                                       |
| --------- | -------------------------------------------------------------------------- |
| explained | One of the recipe's plate holes, no stronger or longer than the others     |
|           | Or a weak, short echo inside an interference burst on many channels        |
| merged    | A further segment or a repeat echo of a reported flaw, which absorbs it    |
| escalated | At a reported flaw's position, but at another depth                         |
| alarm     | Anything else                                                              |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from edge.core.events import Outcome, Severity, generate_id, get_severity_rank
from edge.wheel.detection.candidates import Candidate, compute_channel_gap, compute_gap_mm
from edge.wheel.detection.plate_holes import HolePattern
from edge.wheel.detection.sizing import Echo
from edge.wheel.parameters import DEFAULT_PARAMETERS, MergingParameters


@dataclass
class FlawGroup:
    segments: list[Candidate]  # in descending order of amplitude
    repeat_echoes: list[Candidate] = field(default_factory=list)
    event_id: str = field(default_factory=generate_id)
    escalated_event_id: str | None = None

    @property
    def amplitude_db(self) -> float:
        return self.segments[0].amplitude_db

    @property
    def severity(self) -> Severity:
        return max(
            (candidate.severity for candidate in (*self.segments, *self.repeat_echoes)),
            key=get_severity_rank,
        )

    @property
    def max_depth_mm(self) -> float:
        """The depth to cut, including repeat echoes, since each may be a separate flaw."""
        return max(
            candidate.echo.max_depth_mm for candidate in (*self.segments, *self.repeat_echoes)
        )

    def find_adjacent_segments(
        self, other: Candidate, circumference_mm: float, parameters: MergingParameters
    ) -> list[Candidate]:
        return [
            segment
            for segment in self.segments
            if compute_gap_mm(segment.echo, other.echo, circumference_mm) <= parameters.max_gap_mm
            and compute_channel_gap(segment.echo, other.echo) <= parameters.max_gap_channels
        ]


@dataclass(frozen=True)
class Decision:
    candidate: Candidate
    outcome: Outcome
    reason: str = ""
    flaw: FlawGroup | None = None


def _get_hole_explanation(
    candidate: Candidate, hole_pattern: HolePattern, circumference_mm: float
) -> str | None:
    if candidate in hole_pattern.holes:
        return "a plate hole, like the others" if hole_pattern.is_intact(candidate) else None
    if hole_pattern.is_repeat_echo(candidate, circumference_mm):
        return "a plate hole's repeat, as the recipe has it"
    return (
        "the fringe of a plate hole"
        if hole_pattern.is_fringe_echo(candidate, circumference_mm)
        else None
    )


def _is_same_flaw(segment: Candidate, other: Candidate, parameters: MergingParameters) -> bool:
    segment_echo, depth_mm = segment.echo, other.echo.depth_mm
    is_within_segment = (
        segment_echo.shallowest_mm <= depth_mm <= segment_echo.deepest_mm
        and segment.amplitude_db - other.amplitude_db >= parameters.min_repeat_drop_db
    )
    return (
        is_within_segment or abs(depth_mm - segment_echo.depth_mm) <= parameters.depth_tolerance_mm
    )


def _is_repeat_echo(segment: Candidate, other: Candidate, parameters: MergingParameters) -> bool:
    """Return whether `other` is a creeping-wave or double-bounce echo of a round flaw."""
    first_depth_mm, depth_mm = segment.echo.depth_mm, other.echo.depth_mm
    has_repeat_depth = (
        0 < depth_mm - first_depth_mm <= parameters.max_creeping_wave_delay_mm
        or abs(depth_mm - 2 * first_depth_mm) <= parameters.double_bounce_tolerance_mm
    )
    is_within_length = (
        other.echo.length_mm <= segment.echo.length_mm + parameters.max_creeping_wave_delay_mm
    )
    return (
        has_repeat_depth
        and is_within_length
        and other.amplitude_db <= segment.amplitude_db - parameters.min_repeat_drop_db
    )


def _assign_to_flaw(
    candidate: Candidate,
    flaws: list[FlawGroup],
    circumference_mm: float,
    parameters: MergingParameters,
) -> Decision:
    adjacent = [
        (flaw, segment)
        for flaw in flaws
        for segment in flaw.find_adjacent_segments(candidate, circumference_mm, parameters)
    ]
    for flaw, segment in adjacent:
        if _is_same_flaw(segment, candidate, parameters):
            flaw.segments.append(candidate)
            return Decision(candidate, "merged", f"a piece of the same {segment.class_name}", flaw)
    overlapping = [
        (flaw, segment)
        for flaw, segment in adjacent
        if compute_gap_mm(segment.echo, candidate.echo, circumference_mm)
        <= -candidate.echo.length_mm / 2
    ]
    for flaw, segment in overlapping:
        if _is_repeat_echo(segment, candidate, parameters):
            flaw.repeat_echoes.append(candidate)
            return Decision(
                candidate, "merged", f"a repeat of the {segment.class_name} above it", flaw
            )
    flaws.append(
        FlawGroup(
            [candidate], escalated_event_id=overlapping[0][0].event_id if overlapping else None
        )
    )
    if overlapping:
        return Decision(candidate, "escalated", "at another depth", flaws[-1])
    return Decision(candidate, "alarm", flaw=flaws[-1])


def decide_outcomes(
    candidates: Iterable[Candidate],
    hole_pattern: HolePattern,
    circumference_mm: float,
    is_interference: Callable[[Echo], bool] | None = None,
    parameters: MergingParameters = DEFAULT_PARAMETERS.merging,
) -> list[Decision]:
    decisions: list[Decision] = []
    flaws: list[FlawGroup] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.amplitude_db):
        if reason := _get_hole_explanation(candidate, hole_pattern, circumference_mm):
            decisions.append(Decision(candidate, "explained", reason))
        elif is_interference and is_interference(candidate.echo):
            decisions.append(Decision(candidate, "explained", "faint, short, and within a burst"))
        else:
            decisions.append(_assign_to_flaw(candidate, flaws, circumference_mm, parameters))
    return decisions
