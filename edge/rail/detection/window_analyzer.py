"""Pass one window and its boxes through the rules and the decision stage, to give events."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from edge.core.boxes import Boxes
from edge.core.errors import EngineError
from edge.core.events import Event, Landmark, RailAlarm, RailFinding, Travel, UntestedReason
from edge.core.protocols import Detector
from edge.core.rail_classes import BACK_WALL_LOSS, JOINT, WELD
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import COLUMN_MM
from edge.rail.bscan.windows import CORE_MM, MARGIN_MM, Window
from edge.rail.candidates import Candidate, create_candidates
from edge.rail.detection.decision import Decision, Proposals, ReportedFlaws, decide_outcomes
from edge.rail.detection.event_builder import ImageContext, build_events
from edge.rail.detection.reclassification import reclassify_flaw
from edge.rail.detection.rescoring import (
    detect_per_strip,
    filter_by_score,
    find_joints_ahead,
    rescore_with_shifts,
)
from edge.rail.detection.score_adjustment import adjust_score
from edge.rail.detection.sizing import measure_size
from edge.rail.quality.probe_health import ProbeHealth, find_verified_probes, is_too_noisy
from edge.rail.rules import base


@dataclass
class WindowAnalysis:
    events: list[Event] = field(default_factory=list)
    # The joints and welds near this window's alarms, including those that another window reports.
    joints_mm: Sequence[float] = ()
    welds_mm: Sequence[float] = ()
    engine_failed: bool = False  # in any inference for this window


class WindowAnalyser:
    """Analyses the windows of one rail."""

    def __init__(self, profile: RailProfile, detector: Detector, health: ProbeHealth) -> None:
        self._profile, self._detector, self.health = profile, detector, health
        self._normal_offset_mm = profile.channels[profile.normal_channel_index].offset_mm

    def __call__(
        self, window: Window, boxes: Boxes | None, reported: ReportedFlaws
    ) -> WindowAnalysis:
        """Analyse `window`. `boxes` is None if the first inference failed; the rules still run.

        After any engine error, the window's core is untested with reason `engine`.
        """
        evidence = base.collect_evidence(window, self._profile)
        analysis, network_landmarks = WindowAnalysis(), list[Candidate]()
        engine_failed = boxes is None
        if boxes or evidence:
            candidates = create_candidates(boxes, self._detector.spec, window) if boxes else []
            try:
                candidates = rescore_with_shifts(window, candidates, self._detector)
                candidates += detect_per_strip(window, candidates, self._detector)
            except EngineError:
                candidates, engine_failed = filter_by_score(candidates, self._detector), True
            proposals = self._create_proposals(window, candidates, evidence)
            network_landmarks = [
                landmark for landmark in proposals.landmarks if landmark.source == "network"
            ]
            analysis = self._decide_events(window, proposals, reported)
        core_mm = window.left_mm + MARGIN_MM, window.left_mm + MARGIN_MM + CORE_MM
        analysis.engine_failed |= engine_failed
        if analysis.engine_failed:
            analysis.events += self._invalidate_travel(window, "engine", *core_mm)
        if is_too_noisy(window):
            analysis.events += self._invalidate_travel(window, "noise", *core_mm)
        self.health.process_window(window, network_landmarks)
        return analysis

    def _decide_events(
        self, window: Window, proposals: Proposals, reported: ReportedFlaws
    ) -> WindowAnalysis:
        decisions = decide_outcomes(proposals, reported)
        context = ImageContext(
            rail=window.rail,
            pass_=window.pass_,
            pixels=window.image,
            left_mm=window.left_mm,
            column_mm=COLUMN_MM,
            graded=self._profile.graded,
        )
        events = [
            self._add_measurements(event, decision.candidate, window)
            for decision in decisions
            for event in build_events(decision, context, self._detector)
        ]
        joints_mm = [
            candidate.centre_mm
            for candidate in proposals.landmarks
            if candidate.class_name == JOINT
        ]
        alarms_mm = [event.position_mm for event in events if isinstance(event, RailAlarm)]
        engine_failed = False
        if alarms_mm:
            last_mm = max(alarms_mm, key=lambda alarm_mm: window.sign * alarm_mm)
            try:
                joints_mm += find_joints_ahead(window, last_mm, self._detector)
            except EngineError:
                engine_failed = True

        for decision in filter(_is_uncoupled, decisions):
            gap = decision.candidate
            events += self._invalidate_travel(window, "coupling", gap.from_mm, gap.to_mm)
        welds_mm = [
            candidate.centre_mm for candidate in proposals.landmarks if candidate.class_name == WELD
        ]
        return WindowAnalysis(events, joints_mm, welds_mm, engine_failed)

    def _add_measurements(self, event: Event, candidate: Candidate, window: Window) -> Event:
        if isinstance(event, Landmark):
            return replace(
                event, proved=find_verified_probes(event.position_mm, window, self._profile)
            )
        if isinstance(event, RailFinding) and (
            sizing := measure_size(candidate, window, self._profile)
        ):
            return replace(event, **vars(sizing))
        return event

    def _create_proposals(
        self, window: Window, candidates: Sequence[Candidate], evidence: list[base.RuleEvidence]
    ) -> Proposals:
        spec = self._detector.spec
        reclassified = [reclassify_flaw(candidate, window) for candidate in candidates]
        landmarks = [
            candidate for candidate in reclassified if candidate.class_name in spec.landmarks
        ]
        if evidence:
            landmarks += base.find_hole_candidates(window)
        return Proposals(
            pass_=window.pass_,
            threshold=self._detector.threshold,
            parameters=window.parameters.decision,
            flaws=[
                adjust_score(candidate, window, self._detector.postprocessing)
                for candidate in reclassified
                if candidate.class_name not in spec.landmarks
            ],
            landmarks=landmarks,
            rule_evidence=evidence,
            core_mm=window.core_mm,
        )

    def _invalidate_travel(
        self, window: Window, reason: UntestedReason, from_mm: float, to_mm: float
    ) -> list[Travel]:
        """Mark as untested the travel that took the 0° probe from `from_mm` to `to_mm`."""
        low_mm = max(from_mm - self._normal_offset_mm, window.travel_mm[0])
        high_mm = min(to_mm - self._normal_offset_mm, window.travel_mm[1])
        if low_mm > high_mm:
            return []
        rail, pass_ = window.rail, window.pass_
        return [Travel(rail=rail, pass_=pass_, from_mm=low_mm, to_mm=high_mm, reason=reason)]


def _is_uncoupled(decision: Decision) -> bool:
    """Return whether it is an unexplained back wall loss, which may be a flaw or lost coupling."""
    return decision.candidate.class_name == BACK_WALL_LOSS and not decision.has_other_cause
