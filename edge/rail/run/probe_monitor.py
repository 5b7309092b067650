"""The health of the probes on all rails of a run."""

from __future__ import annotations

from collections.abc import Collection

from edge.core.faults import Fault, FaultCode
from edge.link.profile import RailProfile
from edge.rail.parameters import RailParameters
from edge.rail.quality.probe_health import ProbeHealth, ProbeState


class ProbeMonitor:
    def __init__(
        self, profile: RailProfile, states: dict[int, ProbeState], parameters: RailParameters
    ) -> None:
        """`states` is the run's stored state by rail, and is updated in place."""
        self._profile, self._states, self._parameters = profile, states, parameters
        self._health_by_rail: dict[int, ProbeHealth] = {}

    def get_health(self, rail: int) -> ProbeHealth:
        if rail not in self._health_by_rail:
            state = self._states.setdefault(rail, ProbeState())
            self._health_by_rail[rail] = ProbeHealth(self._profile, state, self._parameters)
        return self._health_by_rail[rail]

    def find_silent_probes(self, rails: Collection[int]) -> list[str]:
        """Return the names of the probes that have had no echo in this run, on any of `rails`."""
        states = [state for rail, state in self._states.items() if rail in rails]
        return [
            channel.name
            for index, channel in enumerate(self._profile.channels)
            if any(index not in state.answered for state in states)
        ]

    def get_profile_fault(self) -> Fault | None:
        """Return a fault if the last joint showed a probe away from its offset in the profile."""
        details = [
            f"{probe} on rail {rail} is {abs(offset_mm)} mm out"
            for rail, state in self._states.items()
            for probe, offset_mm in state.joints.out_by_mm.items()
        ]
        return Fault(FaultCode.PROFILE_MISFIT, "; ".join(details)) if details else None

    def get_back_wall_levels_db(self) -> dict[int, float]:
        """Return the mean back wall amplitude, by rail."""
        return {
            rail: state.wall.usual_db for rail, state in self._states.items() if state.wall.windows
        }

    def get_unverified_distances_m(self) -> dict[int, dict[str, float | None]]:
        """Return the travel since each probe responded to a joint or weld, by rail and probe."""
        return {rail: self.get_health(rail).get_unverified_distances_m() for rail in self._states}

    def get_probe_faults(self) -> dict[int, dict[str, str]]:
        return {rail: self.get_health(rail).get_faults() for rail in self._states}
