"""Evaluation of a reference wheel, and the calibration derived from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge.core.events import VerdictReason, WheelAlarm
from edge.wheel.bscan.rendering import FULL_SCALE_LEVEL
from edge.wheel.detection.verdict import JobResult
from edge.wheel.parameters import ReferenceCheckParameters
from edge.wheel.quality.gain_calibration import Calibration, convert_to_db, estimate_channel_gain_db
from edge.wheel.recipe import KnownReflector


def _matches_reflector(
    alarm: WheelAlarm,
    reflector: KnownReflector,
    start_deg: float,
    parameters: ReferenceCheckParameters,
) -> bool:
    angle_error_deg = abs((alarm.angle_deg - start_deg - reflector.angle_deg + 180) % 360 - 180)
    if (
        angle_error_deg > parameters.angle_tolerance_deg
        or abs(alarm.depth_mm - reflector.depth_mm) > parameters.depth_tolerance_mm
    ):
        return False
    if reflector.channel is None:
        return True
    return any(
        abs(channel - reflector.channel) <= parameters.channel_tolerance
        for channel in alarm.channels
    )


def match_reflectors(
    reflectors: Sequence[KnownReflector],
    alarms: Sequence[WheelAlarm],
    parameters: ReferenceCheckParameters,
) -> list[WheelAlarm | None]:
    """Assign a distinct alarm to each reflector, at the rotation with the most matches."""

    def match_at_rotation(start_deg: float) -> list[WheelAlarm | None]:
        matches: list[WheelAlarm | None] = []
        for reflector in reflectors:
            matching_alarms = (
                alarm
                for alarm in alarms
                if alarm not in matches
                and _matches_reflector(alarm, reflector, start_deg, parameters)
            )
            matches.append(next(matching_alarms, None))
        return matches

    starts_deg = [
        alarm.angle_deg - reflector.angle_deg for alarm in alarms for reflector in reflectors
    ]
    return min(map(match_at_rotation, starts_deg or [0]), key=lambda matches: matches.count(None))


@dataclass(frozen=True)
class ReferenceEvaluation:
    matched_alarms: list[WheelAlarm]
    failures: list[str]
    peak_levels: list[float]  # in screen levels, one per matched reflector
    calibration: Calibration | None  # None if the check failed


def get_inconclusive_reasons(job_result: JobResult) -> list[VerdictReason]:
    """Return the inconclusive reasons except "holes": a reference wheel needs no plate holes."""
    return [reason for reason in job_result.inconclusive_reasons if reason.code != "holes"]


def evaluate_reference_wheel(
    job_result: JobResult, baseline_levels: Sequence[float], stated_gain_db: float | None
) -> ReferenceEvaluation:
    """Check each reflector's position and amplitude, and calibrate if all pass.

    The expected amplitude is the reflector's `percent`, or else its entry in `baseline_levels`,
    which come from the first passed check.
    """
    reflectors, noise_floor = job_result.job.recipe.reflectors, job_result.analysis.noise_floor
    echoes = {flaw.event_id: flaw.segments[0].echo for flaw in job_result.flaws}
    parameters = job_result.job.parameters.reference_check
    alarms, failures = match_reflectors(reflectors, job_result.alarms, parameters), []
    for index, (reflector, alarm) in enumerate(zip(reflectors, alarms, strict=True)):
        name = f"{reflector.angle_deg:g}° at {reflector.depth_mm:g} mm"
        if alarm is None:
            failures.append(name)
        elif reflector.percent or baseline_levels:
            expected_level = (
                reflector.percent * FULL_SCALE_LEVEL / 100
                if reflector.percent
                else baseline_levels[index]
            )
            drift_db = convert_to_db(echoes[alarm.id].peak_level / expected_level)
            if abs(drift_db) > parameters.max_drift_db:
                failures.append(f"the height of {name}, by {drift_db:+.1f} dB")
    matched_alarms = [alarm for alarm in alarms if alarm]
    matched_echoes = [echoes[alarm.id] for alarm in matched_alarms]
    peak_levels = [echo.peak_level for echo in matched_echoes]
    if failures:
        return ReferenceEvaluation(matched_alarms, failures, peak_levels, None)
    gains_db, echoes_by_depth = (
        estimate_channel_gain_db(job_result.revolution, noise_floor),
        sorted(matched_echoes, key=lambda echo: echo.depth_mm),
    )
    calibration = Calibration(
        depths_mm=[echo.depth_mm for echo in echoes_by_depth],
        heights=[echo.peak_level / 10 ** (gains_db[echo.channel] / 20) for echo in echoes_by_depth],
        channel_db=gains_db.round(1).tolist(),
        steady_hex=noise_floor.median_levels.astype(np.uint8).tobytes().hex(),
        stated_gain_db=stated_gain_db,
    )
    return ReferenceEvaluation(matched_alarms, failures, peak_levels, calibration)
