"""Evaluates the wheel pipeline on simulated wheels against their ground truth."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from calib.baseline_gate import is_rejected_by_gate
from calib.rail_evaluation import MATCH_TOLERANCE_MM, compute_ratio, compute_wilson_interval
from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import SimulatedWheel, create_random_setup
from edge.core.protocols import Detector
from edge.link.profile import WheelProfile
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.job import WheelJobProcessor

DEPTH_TOLERANCE_MM = 5.0
MAX_EXCESS_CUT_MM = 2.0  # This is in addition to the recipe's allowance.


def matches_flaw_position(
    angle_deg: float, depth_mm: float, flaw: Reflector, wheel: SimulatedWheel
) -> bool:
    distance_mm = abs(
        float(wheel.get_circumferential_offset_mm(flaw, angle_deg / 360 * wheel.step_count))
    )
    matches_depth = abs(depth_mm - flaw.depth_mm) <= DEPTH_TOLERANCE_MM + flaw.undulation_mm
    return matches_depth and distance_mm <= max(MATCH_TOLERANCE_MM, flaw.half_length_mm)


def create_evaluation_wheel(
    instrument: WheelProfile, seed: int, wheel_index: int
) -> SimulatedWheel:
    """Return a wheel with a random setup.

    An odd `wheel_index` gives one flaw, a cluster, or one flaw per plate hole.
    """
    rng = np.random.default_rng([seed, wheel_index, 7])
    profile, recipe, probe = create_random_setup(instrument, rng)
    wheel = SimulatedWheel(profile, recipe, rng, probe=probe)
    if wheel_index % 2:
        wheel.add_random_flaw()
        wheel.add_flaw_copies()
    return wheel


def evaluate_wheels(
    profile: WheelProfile, detector: Detector, wheel_count: int, seed: int
) -> dict[str, Any]:
    """Score `wheel_count` flawed and as many flaw-free wheels, without a reference wheel.

    A `not_decidable` verdict counts as a miss or as a false alarm.
    """
    flaw_free_counts, flawed_counts, excess_cuts_mm = Counter[str](), Counter[str](), []
    for wheel_index in range(2 * wheel_count):
        wheel = create_evaluation_wheel(profile, seed, wheel_index)
        processor = WheelJobProcessor(wheel.profile, detector, WheelJob(wheel.recipe))
        processor.process_messages(wheel.generate_a_scans())
        counts = flawed_counts if wheel.flaws else flaw_free_counts
        counts["gate"] += is_rejected_by_gate(processor.revolution, wheel)
        conclusion = processor.finish_job()
        verdict, alarms = conclusion.decide_verdict(), conclusion.alarms
        match_counts = [
            sum(
                matches_flaw_position(alarm.angle_deg, alarm.depth_mm, flaw, wheel)
                for alarm in alarms
            )
            for flaw in wheel.flaws
        ]
        counts[verdict.verdict] += 1
        counts["placed"] += verdict.verdict == "not_ok" and any(match_counts)
        counts["twice"] += len(alarms) > len(wheel.flaws)
        if wheel.flaws and verdict.cut_mm:
            max_depth_mm = max(
                flaw.compute_max_depth_mm(wheel.circumference_mm) for flaw in wheel.flaws
            )
            excess_cuts_mm.append(verdict.cut_mm - wheel.recipe.allowance_mm - max_depth_mm)
    return {
        "wheels": {"flawed": wheel_count, "sound": wheel_count},
        "true_alarm_rate": compute_ratio(flawed_counts["not_ok"], wheel_count),
        "true_alarm_rate_95": compute_wilson_interval(flawed_counts["not_ok"], wheel_count),
        "false_alarm_rate": compute_ratio(wheel_count - flaw_free_counts["ok"], wheel_count),
        "false_alarm_rate_95": compute_wilson_interval(
            wheel_count - flaw_free_counts["ok"], wheel_count
        ),
        "not_decidable": flaw_free_counts["not_decidable"] + flawed_counts["not_decidable"],
        "flawed_called_ok": flawed_counts["ok"],
        "found_at_its_place": compute_ratio(flawed_counts["placed"], wheel_count),
        "flaws_found_twice": flawed_counts["twice"],
        "cuts": {
            "given": len(excess_cuts_mm),
            "too_shallow": sum(excess_mm < 0 for excess_mm in excess_cuts_mm),
            "too_deep": sum(excess_mm > MAX_EXCESS_CUT_MM for excess_mm in excess_cuts_mm),
            "past_the_flaw_mm": np.quantile(excess_cuts_mm, (0, 0.5, 1)).round(2).tolist()
            if excess_cuts_mm
            else None,
        },
        "plain_gate": {
            "true_alarm_rate": compute_ratio(flawed_counts["gate"], wheel_count),
            "false_alarm_rate": compute_ratio(flaw_free_counts["gate"], wheel_count),
        },
    }
