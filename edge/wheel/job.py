"""The wheel pipeline for one job, from A-scans to alarms and a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from edge.core.errors import EngineError
from edge.core.events import Untested, VerdictReason
from edge.core.messages import AScans, Echoes, End, InstrumentSettings, Message, Session
from edge.core.protocols import Detector
from edge.link.instrument_check import InstrumentCheck
from edge.link.profile import WheelProfile
from edge.wheel.bscan.revolution import OVERLAP_MM, InvalidScan, Revolution
from edge.wheel.detection.event_builder import WheelJob, create_alarm, create_suppression_events
from edge.wheel.detection.revolution_analyzer import analyse_revolution
from edge.wheel.detection.tiled_inference import RevolutionBoxes, TiledInference
from edge.wheel.detection.verdict import MAX_REASONS, JobResult, create_untested_reason

MAX_ALARMS = 100  # those with the highest amplitudes are reported


class WheelJobProcessor:
    def __init__(
        self, profile: WheelProfile, detector: Detector, job: WheelJob, gain_db: float | None = None
    ) -> None:
        """`gain_db` is the gain that the instrument last reported."""
        self.job, self._detector, self.bundle_id = job, detector, detector.bundle_id
        keeps_samples = detector.spec.rendering != "wheel-1"
        self.revolution = Revolution(profile, job.recipe, keeps_samples, job.parameters)
        self.revolution.datum_deg = job.datum_deg or 0
        self._inference, self._instrument_check = (
            TiledInference(self.revolution, detector),
            InstrumentCheck(profile),
        )
        self._min_gain_db = gain_db
        self.has_started = self.is_finished = False

    @property
    def image_count(self) -> int:
        return self._inference.image_count

    def process_messages(self, messages: Iterable[Message]) -> None:
        """Consume messages until the revolution is complete or invalid; then set `is_finished`."""
        revolution = self.revolution
        for message in messages:
            if self.is_finished:
                return
            match message:
                case AScans():
                    revolution.add_scans(message)
                    self.has_started = True
                    self._run_network(self._inference.analyse_ready_sectors)
                case Session() if self.has_started:
                    revolution.invalid_scan = InvalidScan(
                        "restart", "the instrument restarted during the turn"
                    )
                case InstrumentSettings():
                    self._handle_settings(message)
                case Echoes():
                    revolution.invalid_scan = InvalidScan(
                        "instrument", "it sends a rail trolley's echoes"
                    )
            has_ended = isinstance(message, End) and self.has_started
            has_overrun = (
                revolution.revolution_count > revolution.parameters.revolution.max_revolutions
            )
            self.is_finished = (
                has_ended
                or self._covers_circumference()
                or has_overrun
                or bool(revolution.invalid_scan)
            )

    def _handle_settings(self, settings: InstrumentSettings) -> None:
        self._instrument_check.handle_message(settings)
        if fault := self._instrument_check.get_fault():
            self.revolution.invalid_scan = InvalidScan("instrument", f"it {fault.detail}")
        if (gain_db := settings.gain_db) is not None:
            previous_db = self._min_gain_db if self.has_started else None
            self._min_gain_db = gain_db if previous_db is None else min(previous_db, gain_db)

    def _covers_circumference(self) -> bool:
        """Return whether the scan is known to cover the full circumference.

        Without holes to measure it by, a wheel may be larger than its recipe states. The scan then
        ends only when the wheel stops, or overlaps its first steps.
        """
        revolution = self.revolution
        return revolution.is_complete and (
            revolution.recipe.has_measurable_hole_pitch or revolution.overrun_mm >= OVERLAP_MM
        )

    def _run_network(self, analyse_sectors: Callable[[], None]) -> None:
        try:
            analyse_sectors()
        except EngineError as error:
            self.revolution.invalid_scan = InvalidScan("engine", str(error))

    def _collect_detections(self) -> RevolutionBoxes:
        self._run_network(self._inference.analyse_remaining_sectors)
        if self._detector.bundle_id != self.bundle_id:
            self.revolution.invalid_scan = InvalidScan("engine", "it was replaced during the turn")
            return RevolutionBoxes.concatenate([])
        detections, max_count = (
            self._inference.detections,
            self.job.parameters.amplitude_gate.max_box_count,
        )
        return detections[np.argsort(-detections.boxes.score, kind="stable")[:max_count]]

    def _add_angles(self, interval: Untested) -> Untested:
        from_deg = self.job.compute_angle_deg(interval.from_mm, self.revolution)
        to_deg = from_deg + 360 * (interval.to_mm - interval.from_mm) / self.revolution.length_mm
        return replace(interval, run=self.job.id, from_deg=from_deg, to_deg=round(to_deg, 1))

    def finish_job(self, abort_reason: VerdictReason | None = None) -> JobResult:
        """Analyse the revolution. `abort_reason` states why the job ended early, if it did."""
        revolution, job, origin = self.revolution, self.job, self._detector.spec.origin
        analysis = analyse_revolution(
            revolution,
            self._collect_detections(),
            self._detector,
            job.calibration,
            self._min_gain_db,
        )
        alarm_decisions = [
            decision
            for decision in analysis.decisions
            if decision.outcome in ("alarm", "escalated")
        ]
        flaws = [decision.flaw for decision in alarm_decisions if decision.flaw]
        revolution.alarms = [
            create_alarm(flaw, revolution, job, self.bundle_id, origin)
            for flaw in flaws[:MAX_ALARMS]
        ]
        other_events = create_suppression_events(analysis, revolution, job)
        reasons, intervals = [abort_reason] if abort_reason else [], analysis.untested
        if invalid_scan := revolution.invalid_scan:
            reasons.append(VerdictReason(invalid_scan.reason, invalid_scan.detail))
            untested = Untested(
                run=job.id, reason=invalid_scan.reason, from_mm=0, to_mm=revolution.length_mm
            )
            other_events.append(
                replace(untested, detail=invalid_scan.detail, from_deg=0, to_deg=360)
            )
        reasons += [
            create_untested_reason(interval, code, revolution)
            for code, interval in intervals[:MAX_REASONS]
        ]
        other_events += [self._add_angles(interval) for _, interval in intervals]
        return JobResult(
            job,
            self.bundle_id,
            revolution,
            analysis,
            flaws,
            other_events,
            reasons + analysis.inconclusive_reasons,
        )
