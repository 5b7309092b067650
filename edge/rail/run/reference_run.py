"""Collect the evidence for a reference check during a run over a reference rail."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from edge.core.events import Event, RailAlarm, ReferenceCheckResult, Untested, UntestedReason
from edge.core.run_config import Reflector
from edge.link.profile import RailProfile
from edge.rail.quality import reference_check
from edge.rail.run.probe_monitor import ProbeMonitor

FAILING_REASONS = frozenset({"noise", "repeating", "engine", "instrument"})


class ReferenceRun:
    """Depends only on journalled events and stored probe state, so a restart loses nothing.

    The first invalid travel of each reason is journalled at once, as an Untested event.
    """

    def __init__(
        self, reflectors: Sequence[Reflector], profile: RailProfile, probes: ProbeMonitor
    ) -> None:
        self._reflectors, self._profile, self._probes = reflectors, profile, probes
        self._alarms: list[RailAlarm] = []
        self._untested_reasons: set[UntestedReason] = set()

    def record_events(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, RailAlarm):
                self._alarms.append(event)
            elif isinstance(event, Untested):
                self._untested_reasons.add(event.reason)

    def evaluate_check(self, origin_mm: float, bundle_id: str) -> ReferenceCheckResult:
        """Evaluate the check. Reflectors are measured from `origin_mm`, the first position."""
        rails = {reflector.rail for reflector in self._reflectors}
        silent_probes = self._probes.find_silent_probes(rails)
        reasons = sorted(self._untested_reasons & FAILING_REASONS)
        failures = [f"a run without {reason}" for reason in reasons]
        if (
            normal_probe := self._profile.channels[self._profile.normal_channel_index].name
        ) in silent_probes:
            failures.append(f"the back wall on {normal_probe}")
        return reference_check.evaluate_reference_check(
            self._reflectors, origin_mm, self._alarms, silent_probes, failures, bundle_id
        )
