"""Evaluates the rail pipeline on simulated runs against their ground truth."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib.baseline_gate import ALARM_MERGE_DISTANCE_MM, find_gate_alarm_positions
from calib.simulators.rail.layout import MIN_DETECTABLE_ECHOES
from calib.simulators.rail.track import GroundTruthFeature, simulate_track
from edge.core.array_types import Floats
from edge.core.events import Indication, RailAlarm, Untested
from edge.core.messages import Echoes
from edge.core.protocols import Detector
from edge.link.profile import RailProfile
from edge.rail.scan import scan_rail

MATCH_TOLERANCE_MM = 50.0


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return the ratio to 4 decimals, or None if `denominator` is 0."""
    return round(float(numerator / denominator), 4) if denominator else None


def compute_wilson_interval(success_count: int, trial_count: int) -> list[float]:
    """Return the 95% Wilson score interval of a proportion."""
    z_squared, proportion = 1.96**2, success_count / max(trial_count, 1)
    half_width = math.sqrt(
        z_squared * (proportion * (1 - proportion) * trial_count + z_squared / 4)
    )
    return [
        round(
            float(success_count + z_squared / 2 + sign * half_width) / (trial_count + z_squared), 4
        )
        for sign in (-1, 1)
    ]


@dataclass(frozen=True)
class AlarmMatching:
    """A greedy assignment of alarms to flaws, in which an alarm matches at most one flaw."""

    alarm_indices_by_flaw: list[list[int]]  # Each flaw's alarms, within 50 mm of its echoes.
    false_alarm_indices: list[int]

    @staticmethod
    def from_positions(
        flaws: Sequence[GroundTruthFeature], positions_mm: Sequence[float] | Floats
    ) -> AlarmMatching:
        order = np.argsort(positions_mm)
        intervals_mm = np.reshape(
            [
                (flaw.from_mm - MATCH_TOLERANCE_MM, flaw.to_mm + MATCH_TOLERANCE_MM)
                for flaw in flaws
            ],
            (-1, 2),
        )
        candidates_by_flaw = [
            order[slice(*ends)].tolist()
            for ends in np.take(positions_mm, order).searchsorted(intervals_mm)
        ]
        alarm_indices_by_flaw: list[list[int]] = [[] for _ in flaws]
        unmatched = set(range(len(positions_mm)))
        for match_limit in (1, None):  # Every flaw gets one alarm before any flaw gets a second.
            for index in intervals_mm[:, 1].argsort():
                matched = [alarm for alarm in candidates_by_flaw[index] if alarm in unmatched][
                    :match_limit
                ]
                alarm_indices_by_flaw[index] += matched
                unmatched.difference_update(matched)
        return AlarmMatching(alarm_indices_by_flaw, sorted(unmatched))


class SimulatedRun:
    """The pipeline's results on one simulated run, matched to the ground truth."""

    def __init__(
        self, profile: RailProfile, detector: Detector, length_km: float, seed: int
    ) -> None:
        self.ground_truth: list[GroundTruthFeature] = []
        self.gate_positions_mm: list[Floats] = []
        self.alarms: list[RailAlarm] = []
        self.indications: list[Indication] = []
        self.untested_mm = 0.0
        for event in scan_rail(self._generate_blocks(profile, length_km, seed), profile, detector):
            if isinstance(event, RailAlarm):
                self.alarms.append(replace(event, evidence=None))
            elif isinstance(event, Indication):
                self.indications.append(replace(event, evidence=None))
            elif isinstance(event, Untested):
                self.untested_mm += event.to_mm - event.from_mm
        self.matching = AlarmMatching.from_positions(
            self.ground_truth, [alarm.position_mm for alarm in self.alarms]
        )
        self.false_alarms = [self.alarms[index] for index in self.matching.false_alarm_indices]

    def _generate_blocks(
        self, profile: RailProfile, length_km: float, seed: int
    ) -> Iterator[Echoes]:
        for section in simulate_track(profile, seed, length_km * 1e6):
            self.ground_truth += section.flaws
            self.gate_positions_mm.append(find_gate_alarm_positions(section.echoes, profile))
            yield from section.echoes.split_into_blocks(2048)


def evaluate_rail_runs(
    profile: RailProfile, detector: Detector, length_km: float, seed: int
) -> dict[str, Any]:
    run = SimulatedRun(profile, detector, length_km, seed)
    flaws = run.ground_truth
    matching = run.matching
    gate_positions_mm = np.concatenate(run.gate_positions_mm)
    gate_matching = AlarmMatching.from_positions(flaws, gate_positions_mm)
    scored_indices = [
        index for index, flaw in enumerate(flaws) if flaw.echo_count >= MIN_DETECTABLE_ECHOES
    ]
    floor_indices = [
        index for index in scored_indices if flaws[index].echo_count == MIN_DETECTABLE_ECHOES
    ]
    detected_count = sum(bool(matching.alarm_indices_by_flaw[index]) for index in scored_indices)
    floor_detected_count = sum(
        bool(matching.alarm_indices_by_flaw[index]) for index in floor_indices
    )
    combined_matching = AlarmMatching.from_positions(
        flaws, [finding.position_mm for finding in (*run.alarms, *run.indications)]
    )
    gate_false_alarm_count = (
        np.diff(np.sort(gate_positions_mm[gate_matching.false_alarm_indices]), prepend=-np.inf)
        > ALARM_MERGE_DISTANCE_MM
    ).sum()
    return {
        "km": length_km,
        "instrument": profile.name,
        "flaws": len(scored_indices),
        "true_alarm_rate": compute_ratio(detected_count, len(scored_indices)),
        "true_alarm_rate_95": compute_wilson_interval(detected_count, len(scored_indices)),
        "flaws_at_floor": len(floor_indices),
        "true_alarm_rate_at_floor": compute_ratio(floor_detected_count, len(floor_indices)),
        "true_alarm_rate_above_floor": compute_ratio(
            detected_count - floor_detected_count, len(scored_indices) - len(floor_indices)
        ),
        "alarm_or_indication_rate": compute_ratio(
            sum(bool(combined_matching.alarm_indices_by_flaw[index]) for index in scored_indices),
            len(scored_indices),
        ),
        "flaws_alarmed_twice": sum(
            len(matching.alarm_indices_by_flaw[index]) > 1 for index in scored_indices
        ),
        "false_alarms": len(matching.false_alarm_indices),
        "false_alarms_per_km": compute_ratio(len(matching.false_alarm_indices), length_km),
        "indications_per_km": compute_ratio(len(run.indications), length_km),
        "untested_m": round(run.untested_mm / 1000, 1),
        "missed": dict(
            Counter(
                flaws[index].name
                for index in scored_indices
                if not matching.alarm_indices_by_flaw[index]
            )
        ),
        "false": dict(Counter(alarm.class_ for alarm in run.false_alarms)),
        "plain_gate": {
            "true_alarm_rate": compute_ratio(
                sum(bool(gate_matching.alarm_indices_by_flaw[index]) for index in scored_indices),
                len(scored_indices),
            ),
            "false_alarms_per_km": compute_ratio(gate_false_alarm_count, length_km),
        },
    }
