"""Evaluate a check on a reference rail, and store the result of the latest one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from pydantic import Field

from edge.core.errors import InputError
from edge.core.events import RailAlarm, ReferenceCheckResult
from edge.core.faults import Fault, FaultCode
from edge.core.gain_compensation import MAX_GAIN_COMPENSATION_DB
from edge.core.persistent_state import PersistentState
from edge.core.rail_matching import is_same_depth
from edge.core.run_config import Reflector
from edge.link.profile import RailProfile
from edge.rail.parameters import GainParameters

REFERENCE_STATE_KEY = "rail reference"
MAX_RUN_COUNT = 1000


def validate_probe_names(reflectors: Sequence[Reflector], profile: RailProfile) -> None:
    names = [channel.name for channel in profile.channels]
    for reflector in reflectors:
        for probe in reflector.probes:
            if probe.casefold() not in map(str.casefold, names):
                raise InputError(
                    f"reflector {reflector.name!r}: {probe!r} is not one of instrument "
                    f"{profile.name}'s probes ({', '.join(names)})"
                )


def _deduplicate_alarms(alarms: Sequence[RailAlarm]) -> list[RailAlarm]:
    """Drop each alarm that is escalated at the same depth, since both report one reflector."""
    depths_mm = {alarm.id: alarm.depth_mm for alarm in alarms}
    superseded_ids = {
        alarm.escalates
        for alarm in alarms
        if alarm.escalates in depths_mm
        and is_same_depth(alarm.depth_mm, depths_mm[alarm.escalates])
    }
    return [alarm for alarm in alarms if alarm.id not in superseded_ids]


def _find_matching_alarm(
    reflector: Reflector, origin_mm: float, alarms: list[RailAlarm]
) -> RailAlarm | None:
    def compute_distance_mm(alarm: RailAlarm) -> float:
        return abs(alarm.position_mm - origin_mm - reflector.position_mm)

    rail_alarms = (alarm for alarm in alarms if alarm.rail == reflector.rail)
    nearest = min(rail_alarms, key=compute_distance_mm, default=None)
    return nearest if nearest and compute_distance_mm(nearest) <= reflector.tolerance_mm else None


def evaluate_reference_check(
    reflectors: Sequence[Reflector],
    origin_mm: float,
    alarms: Sequence[RailAlarm],
    silent_probes: Collection[str],
    failures: Collection[str],
    bundle_id: str,
) -> ReferenceCheckResult:
    """Match alarms to reflectors, and return the result of the check.

    Each reflector needs a separate alarm, from the probes that it lists. If no reflector lists any
    probes, `silent_probes` must be empty. Any entry in `failures` also fails the check.
    """
    unmatched, matched_ids, missed = _deduplicate_alarms(alarms), [], []
    peaks_db: list[dict[str, float]] = [{} for _ in reflectors]
    for reflector, reflector_peaks_db in zip(reflectors, peaks_db, strict=True):
        alarm = _find_matching_alarm(reflector, origin_mm, unmatched)
        if alarm is None:
            missed.append(reflector.name)
            continue
        unmatched.remove(alarm)
        matched_ids.append(alarm.id)
        detecting_probes = {probe.casefold() for probe in alarm.probes or ()}
        if missing_probes := [
            probe for probe in reflector.probes if probe.casefold() not in detecting_probes
        ]:
            missed.append(f"{reflector.name} on {', '.join(missing_probes)}")
        for probe, peak_db in zip(alarm.probes or (), alarm.peaks_db or (), strict=False):
            if probe.casefold() in map(str.casefold, reflector.probes):
                reflector_peaks_db[probe] = peak_db
    if silent_probes and not missed and not any(reflector.probes for reflector in reflectors):
        missed.append(f"any echo on {', '.join(silent_probes)}")
    missed += failures
    return ReferenceCheckResult(
        passed=not missed,
        bundle=bundle_id,
        found=tuple(matched_ids),
        missed=tuple(missed),
        peaks_db=tuple(peaks_db),
    )


class LatestCheck(PersistentState):
    """The result of the latest reference check, which persists across runs and restarts."""

    missed: tuple[str, ...] = ()  # the failures of the latest check
    runs_since: list[str] = Field(default_factory=list)  # run ids since the last passed check
    gain_db: float | None = None  # reported by the instrument at the last passed check
    wall_db: dict[int, float] = Field(default_factory=dict)  # at that check, by rail
    # gain drops at that check, by rail and probe
    weak_db: dict[int, dict[str, float]] = Field(default_factory=dict)
    baseline_db: dict[str, float] = Field(default_factory=dict)  # peaks at their first passed check
    stated_gain_db: float | None = None  # the gain that the instrument currently reports
    # at the end of the last run, by rail and probe
    silent_joints: dict[int, dict[str, int]] = Field(default_factory=dict)

    def record_run(self, run_id: str) -> None:
        self.runs_since = [*self.runs_since, run_id][-MAX_RUN_COUNT:]

    def record_check(
        self,
        result: ReferenceCheckResult,
        reflectors: Sequence[Reflector],
        back_wall_db: dict[int, float],
        parameters: GainParameters,
    ) -> ReferenceCheckResult:
        """Store `result`, and return it with any failures for low gain.

        A drop of up to `MAX_GAIN_COMPENSATION_DB` on a probe is compensated. A larger one fails.
        """
        too_weak, levels_db = [], {}
        weak_db: dict[int, dict[str, float]] = defaultdict(dict)
        for reflector, peaks_db in zip(reflectors, result.peaks_db or (), strict=True):
            for probe, peak_db in peaks_db.items():
                key = f"{reflector.rail} {reflector.position_mm:g} {reflector.name} {probe}"
                levels_db[key], nominal_db = peak_db, reflector.height_db
                drop_db = (
                    self.baseline_db.get(key, peak_db) if nominal_db is None else nominal_db
                ) - peak_db
                if drop_db > MAX_GAIN_COMPENSATION_DB:
                    too_weak.append(f"{reflector.name} on {probe} by {drop_db:g} dB")
                elif drop_db > max(
                    parameters.reference_repeatability_db, weak_db[reflector.rail].get(probe, 0)
                ):
                    weak_db[reflector.rail][probe] = drop_db
        self.missed = (*result.missed, *too_weak)
        if self.missed:
            return replace(
                result, passed=False, missed=self.missed, in_doubt=tuple(self.runs_since)
            )
        self.runs_since, self.gain_db, self.wall_db = [], self.stated_gain_db, back_wall_db
        self.weak_db, self.baseline_db = dict(weak_db), levels_db | self.baseline_db
        return result

    def get_fault(self) -> Fault | None:
        return Fault(FaultCode.REFERENCE_FAILED, "; ".join(self.missed)) if self.missed else None
