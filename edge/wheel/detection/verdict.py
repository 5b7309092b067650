"""The verdict for a revolution, and the depth of cut for the lathe."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge.core.events import (
    Acceptance,
    Event,
    Untested,
    Verdict,
    VerdictCode,
    VerdictReason,
    WheelAlarm,
)
from edge.wheel.bscan.rendering import FULL_SCALE_LEVEL, RIM_CRACK
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.decision import FlawGroup
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.detection.revolution_analyzer import RevolutionAnalysis

MAX_REASONS = 6  # applies separately to flaws and to untested intervals


@dataclass(frozen=True)
class JobResult:
    job: WheelJob
    bundle_id: str
    revolution: Revolution
    analysis: RevolutionAnalysis
    flaws: Sequence[FlawGroup]  # in descending order of amplitude
    other_events: Sequence[Event]  # suppressed candidates and untested intervals
    inconclusive_reasons: Sequence[VerdictReason]  # why the wheel cannot be accepted

    @property
    def alarms(self) -> list[WheelAlarm]:
        return self.revolution.alarms

    def _check_uncalibrated_gain(self) -> list[VerdictReason]:
        parameters = self.job.parameters.verdict
        if self.job.calibration or not self.flaws:
            return []
        entry_rows = self.job.parameters.signal.entry_echo_rows
        entry_fraction = (
            np.median(self.analysis.noise_floor.median_levels[:, :entry_rows].max(1))
            / FULL_SCALE_LEVEL
        )
        max_amplitude_db = self.flaws[0].amplitude_db
        may_reject = self.job.recipe.should_reject(
            max_amplitude_db + parameters.uncalibrated_margin_db
        )
        if entry_fraction >= parameters.min_uncalibrated_entry_fraction and not may_reject:
            return []
        return [
            VerdictReason(
                "no_reference", f"none proves the gain, and a finding has {max_amplitude_db} dB"
            )
        ]

    def decide_verdict(self) -> Verdict:
        """Return the verdict. A flaw rejects the wheel even if the scan was incomplete."""
        flaw_reasons = [
            VerdictReason("flaw", f"{alarm.class_} at {alarm.angle_deg}°")
            for alarm in self.alarms
            if self.job.recipe.should_reject(alarm.amplitude_db or 0)
        ]
        if flaw_reasons:
            return self._add_cut(
                self.create_verdict(
                    "not_ok", [*flaw_reasons[:MAX_REASONS], *self.inconclusive_reasons]
                )
            )
        reasons = [*self.inconclusive_reasons, *self._check_uncalibrated_gain()]
        return self.create_verdict("not_decidable" if reasons else "ok", reasons)

    def _add_cut(self, verdict: Verdict) -> Verdict:
        """Add the depth of cut and the action, unless the scan was inconclusive.

        Untested steel may contain a deeper flaw, and an inconclusive scan must not scrap a wheel.
        """
        if self.inconclusive_reasons:
            return verdict
        recipe = self.job.recipe
        rejectable_flaws = [flaw for flaw in self.flaws if recipe.should_reject(flaw.amplitude_db)]
        deepest_mm = max(flaw.max_depth_mm for flaw in rejectable_flaws)
        error_mm = self.job.parameters.verdict.depth_error_mm
        cut_mm = math.ceil(10 * (deepest_mm + error_mm + recipe.allowance_mm)) / 10
        measured_diameter_mm = (
            (self.analysis.hole_pattern.circumference_mm or math.inf) + self.revolution.column_mm
        ) / math.pi
        diameter_after_mm = round(min(recipe.diameter_mm, measured_diameter_mm) - 2 * cut_mm, 1)
        has_rim_crack = any(flaw.segments[0].class_name == RIM_CRACK for flaw in rejectable_flaws)
        verdict = replace(verdict, cut_mm=cut_mm, diameter_after_mm=diameter_after_mm)
        if has_rim_crack or diameter_after_mm < (recipe.least_diameter_mm or 0):
            return replace(verdict, action="scrap")
        return replace(verdict, action="turn" if recipe.least_diameter_mm else None)

    def create_verdict(self, verdict: Acceptance, reasons: Sequence[VerdictReason]) -> Verdict:
        return Verdict(
            run=self.job.id,
            verdict=verdict,
            code=reasons[0].code if reasons else None,
            reasons=tuple(map(str, reasons)),
            findings=len(self.alarms),
            wheel=self.job.wheel,
            wheelset=self.job.wheelset,
            side=self.job.side,
            job=self.job.number,
            recipe=self.job.recipe.name,
            bundle=self.bundle_id,
            inspected_to_mm=round(self.analysis.inspected_depth_mm) or None,
        )


def create_untested_reason(
    interval: Untested, code: VerdictCode, revolution: Revolution
) -> VerdictReason:
    channels = interval.channels or ()
    channel_text = f"channel {channels[0]}" if len(channels) == 1 else f"{len(channels)} channels"
    range_text = (
        f"{interval.from_mm:g} to {interval.to_mm:g} mm of a turn of {revolution.length_mm:g} mm"
    )
    return VerdictReason(code, f"{range_text}, on {channel_text}")
