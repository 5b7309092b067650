"""The decision stage for rail.

The network and the rules only propose candidates. This module assigns each one outcome, and
records a reason for each that it suppresses.

| Outcome    | When                                                                |
| ---------- | ------------------------------------------------------------------- |
| explained  | A landmark or noise accounts for its echoes                         |
| merged     | A reported flaw's position, depth and kind, and no higher severity  |
| indication | Under the alarm threshold, and no rule alarms at its echoes         |
| escalated  | At a reported flaw's position, but more severe or of another kind   |
| alarm      | Anything else                                                       |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from edge.core.array_types import Flags
from edge.core.events import Outcome, generate_id, get_severity_rank
from edge.core.rail_classes import UNEXPLAINED_ECHO, get_flaw_kind
from edge.core.rail_matching import is_same_depth
from edge.rail.candidates import Candidate
from edge.rail.detection.tracker import FlawTracker, TrackedFlaw
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, DecisionParameters
from edge.rail.rules.base import RuleEvidence


@dataclass(frozen=True, kw_only=True)
class Proposals:
    """The candidates and rule evidence for one image."""

    pass_: int
    threshold: float  # the minimum score for an alarm
    parameters: DecisionParameters = DEFAULT_RAIL_PARAMETERS.decision
    flaws: Sequence[Candidate] = ()
    landmarks: Sequence[Candidate] = ()
    rule_evidence: Sequence[RuleEvidence] = ()
    core_mm: tuple[float, float] = (-math.inf, math.inf)  # other images decide the rest

    def is_in_core(self, candidate: Candidate) -> bool:
        return self.core_mm[0] <= candidate.centre_mm <= self.core_mm[1]


@dataclass(frozen=True)
class ReportedFlaws:
    """The alarms and indications reported so far on one rail in one stretch."""

    alarms: FlawTracker = field(default_factory=FlawTracker)
    indications: FlawTracker = field(default_factory=FlawTracker)


@dataclass(frozen=True)
class Decision:
    candidate: Candidate
    outcome: Outcome
    reason: str = ""
    event_id: str = ""  # the id for a new alarm or indication
    earlier_alarm_id: str | None = None  # the alarm that it merges into or escalates
    has_other_cause: bool = False  # another object in the image explains its rule hits
    extends_alarm: bool = False  # it is merged, but adds a pass or length to that alarm


def decide_outcomes(proposals: Proposals, reported: ReportedFlaws) -> list[Decision]:
    """Assign each candidate an outcome, and add new alarms and indications to `reported`."""
    decisions = [
        Decision(landmark, "explained", f"it has the echoes of a {landmark.class_name}")
        for landmark in proposals.landmarks
        if landmark.source == "network" and proposals.is_in_core(landmark)
    ]
    strong = [flaw for flaw in proposals.flaws if flaw.score >= proposals.threshold]
    weak = [flaw for flaw in proposals.flaws if flaw.score < proposals.threshold]
    accepted = [flaw for flaw in strong if proposals.is_in_core(flaw)]
    for evidence in proposals.rule_evidence:
        suppressed, rule_candidates = _filter_rule_hits(evidence, strong, proposals)
        decisions += suppressed
        accepted += rule_candidates
    accepted += _find_confirmed_flaws(weak, accepted)
    # The most severe go first, so that none merges into a weaker detection of the same flaw.
    accepted.sort(
        key=lambda candidate: (
            -get_severity_rank(candidate.severity),
            candidate.source == "rule",
            -candidate.score,
        )
    )
    decisions += [
        _match_alarm(candidate, proposals.pass_, reported.alarms, proposals.parameters)
        for candidate in dict.fromkeys(accepted)
    ]
    decisions += [
        _decide_weak_candidate(candidate, proposals.pass_, reported)
        for candidate in weak
        if proposals.is_in_core(candidate)
    ]
    return decisions


def _find_confirmed_flaws(
    weak: Sequence[Candidate], accepted: Sequence[Candidate]
) -> list[Candidate]:
    """Return the weak flaws that coincide with an unexplained echo that alarms anyway.

    The alarm then has the flaw's class, and the higher of the two severities.
    """
    return [
        _inherit_severity(flaw, echo)
        for echo in accepted
        if echo.class_name == UNEXPLAINED_ECHO
        for flaw in _find_overlapping(echo, weak)
        if is_same_depth(flaw.depth_mm, echo.depth_mm)
    ]


def _filter_rule_hits(
    evidence: RuleEvidence, flaws: Sequence[Candidate], proposals: Proposals
) -> tuple[list[Decision], list[Candidate]]:
    """Return a rule's suppressed candidates as decisions, and the candidates that remain.

    Hits that a landmark or noise explains are removed. Hits that a network flaw explains pass to
    that flaw, which is then at least as severe as the hits alone would have been.
    """
    all_hits = np.ones(len(evidence.x_mm), bool)
    proposed = evidence.create_candidates(all_hits)
    if not proposed:
        return [], []
    causes = _find_benign_causes(evidence, proposals.landmarks)
    unexplained = ~_combine_masks([cause.hit_mask for cause in causes], all_hits)
    noise, unexplained_candidates = causes[-1].hit_mask, evidence.create_candidates(unexplained)
    explained = [
        Decision(
            candidate,
            "explained",
            _find_main_cause(causes, candidate, evidence).reason,
            has_other_cause=True,
        )
        for candidate in proposed
        if proposals.is_in_core(candidate)
        and not _find_overlapping(candidate, unexplained_candidates)
    ]
    merged, accepted = _attribute_to_flaws(
        unexplained_candidates, evidence, unexplained, noise, flaws, proposals
    )
    return explained + merged, accepted


@dataclass(frozen=True)
class _Cause:
    hit_mask: Flags  # the rule hits that it explains
    reason: str
    flaw: Candidate | None = None


def _find_benign_causes(evidence: RuleEvidence, landmarks: Sequence[Candidate]) -> list[_Cause]:
    """Return one cause for each landmark, followed by one for noise."""
    causes = [
        _Cause(evidence.mask_explained_by(landmark), f"a {landmark.class_name} gives it")
        for landmark in landmarks
    ]
    remaining = ~_combine_masks(
        [cause.hit_mask for cause in causes], np.ones(len(evidence.x_mm), bool)
    )
    return [*causes, _Cause(*evidence.mask_noise(remaining, landmarks))]


def _attribute_to_flaws(
    unexplained_candidates: Sequence[Candidate],
    evidence: RuleEvidence,
    unexplained: Flags,
    noise: Flags,
    flaws: Sequence[Candidate],
    proposals: Proposals,
) -> tuple[list[Decision], list[Candidate]]:
    """Return the merge decisions and accepted candidates for `unexplained_candidates`.

    Each is accepted as itself if the network's flaws leave enough of its hits unexplained, and
    otherwise as the flaw that explains most of them.
    """
    causes = [
        _Cause(
            evidence.mask_explained_by(flaw) & unexplained,
            f"the {flaw.class_name} here gives it",
            flaw,
        )
        for flaw in flaws
    ]
    remaining = unexplained & ~_combine_masks([cause.hit_mask for cause in causes], unexplained)
    # Hits that a flaw leaves unexplained may amount to noise only, and then belong to that flaw.
    remaining &= ~evidence.mask_noise(remaining | noise, proposals.landmarks)[0]
    independent = evidence.create_candidates(remaining)
    merged, accepted = [], []
    for candidate in unexplained_candidates:
        if parts := _find_overlapping(candidate, independent):
            accepted += [
                _inherit_severity(part, candidate) for part in parts if proposals.is_in_core(part)
            ]
            continue
        cause = _find_main_cause(causes, candidate, evidence)
        assert cause.flaw is not None
        if proposals.is_in_core(candidate) or proposals.is_in_core(cause.flaw):
            merged.append(Decision(candidate, "merged", cause.reason, has_other_cause=True))
            accepted.append(_inherit_severity(cause.flaw, candidate))
    return merged, accepted


def _combine_masks(masks: Sequence[Flags], template: Flags) -> Flags:
    return reduce(np.logical_or, masks, np.zeros_like(template))


def _find_main_cause(
    causes: Sequence[_Cause], candidate: Candidate, evidence: RuleEvidence
) -> _Cause:
    in_span = candidate.mask_positions(evidence.x_mm, 0)
    return max(causes, key=lambda cause: np.count_nonzero(cause.hit_mask & in_span))


def _find_overlapping(candidate: Candidate, others: Sequence[Candidate]) -> list[Candidate]:
    return [other for other in others if candidate.get_gap_mm(other.from_mm, other.to_mm) <= 0]


def _inherit_severity(candidate: Candidate, other: Candidate) -> Candidate:
    return replace(
        candidate, severity=max(candidate.severity, other.severity, key=get_severity_rank)
    )


def _select_by_severity(flaws: Sequence[TrackedFlaw]) -> TrackedFlaw | None:
    return max(flaws, key=lambda flaw: get_severity_rank(flaw.severity), default=None)


def _match_alarm(
    candidate: Candidate, pass_: int, alarms: FlawTracker, parameters: DecisionParameters
) -> Decision:
    region = candidate.region
    nearby = alarms.find_nearby(region)
    same_flaw = _select_by_severity([flaw for flaw in nearby if flaw.is_same_flaw(region)])
    if same_flaw and get_severity_rank(candidate.severity) <= get_severity_rank(same_flaw.severity):
        extension_mm = max(same_flaw.from_mm - candidate.from_mm, candidate.to_mm - same_flaw.to_mm)
        extends_alarm = same_flaw.pass_ != pass_ or extension_mm > parameters.max_adjacent_gap_mm
        alarms.merge_observation(same_flaw, region, pass_)
        reason = f"the same {same_flaw.class_name} again"
        return Decision(
            candidate,
            "merged",
            reason,
            earlier_alarm_id=same_flaw.event_id,
            extends_alarm=extends_alarm,
        )
    event_id = generate_id()
    if same_flaw:
        earlier_alarm_id = same_flaw.event_id
        same_flaw.event_id, same_flaw.severity = event_id, candidate.severity
        alarms.merge_observation(same_flaw, region, pass_)
        return Decision(
            candidate, "escalated", "graver than first reported", event_id, earlier_alarm_id
        )
    alarms.add_flaw(event_id, candidate.severity, region, pass_)
    adjacent = [
        flaw for flaw in nearby if flaw.is_adjacent_to(region, parameters.max_adjacent_gap_mm)
    ]
    other_flaw = _select_by_severity(
        [
            flaw
            for flaw in adjacent
            if get_flaw_kind(flaw.class_name) != get_flaw_kind(candidate.class_name)
        ]
    )
    if other_flaw:
        return Decision(
            candidate,
            "escalated",
            f"not just a {other_flaw.class_name}",
            event_id,
            other_flaw.event_id,
        )
    return Decision(candidate, "alarm", event_id=event_id)


def _decide_weak_candidate(candidate: Candidate, pass_: int, reported: ReportedFlaws) -> Decision:
    """Merge a weak candidate or report it as an indication. It never raises a flaw's severity."""
    region = candidate.region
    for tracker in (reported.alarms, reported.indications):
        for flaw in tracker.find_nearby(region):
            if flaw.is_same_flaw(region):
                return Decision(candidate, "merged", f"a weak sight of the same {flaw.class_name}")
    event_id = generate_id()
    reported.indications.add_flaw(event_id, candidate.severity, region, pass_)
    return Decision(candidate, "indication", "under the alarm threshold", event_id)
