"""Warn the operator of untested rail during the run."""

from __future__ import annotations

import math
from dataclasses import replace

from edge.core.events import Travel, Untested, UntestedReason

WARNING_INTERVAL_MM = 10_000.0
RECOVERY_DISTANCE_MM = 2000.0  # valid travel this far from untested rail shows that it has ended


class UntestedWarnings:
    """Warns at the start of untested rail, and again after each `WARNING_INTERVAL_MM` of it."""

    def __init__(self, sweep_mm: tuple[float, float]) -> None:
        self._sweep_mm = sweep_mm
        # Both are keyed by stretch, rail and reason.
        self._latest_mm: dict[tuple[int, int, UntestedReason], tuple[float, float]] = {}
        self._deferred: dict[tuple[int, int, UntestedReason], Untested] = {}
        self._silent_mm: dict[int, tuple[float, float]] = {}  # by rail

    def add_travel(self, travel: Travel, stretch: int) -> list[Untested]:
        if travel.reason is None:
            return self._release_deferred(travel)
        key = stretch, travel.rail, travel.reason
        low_mm, high_mm = travel.from_mm + self._sweep_mm[0], travel.to_mm + self._sweep_mm[1]
        warning = Untested(
            reason=travel.reason,
            rail=travel.rail,
            stretch=stretch,
            from_mm=round(low_mm, 1),
            to_mm=round(high_mm, 1),
        )
        latest, deferred = self._latest_mm.get(key), self._deferred.pop(key, None)
        self._latest_mm[key] = low_mm, high_mm
        if latest is None or low_mm > latest[1] or high_mm < latest[0]:
            return [deferred, warning] if deferred else [warning]
        if deferred:
            bounds_mm = min(deferred.from_mm, warning.from_mm), max(deferred.to_mm, warning.to_mm)
            warning = replace(warning, from_mm=bounds_mm[0], to_mm=bounds_mm[1])
        if warning.to_mm - warning.from_mm >= WARNING_INTERVAL_MM:
            return [warning]
        self._deferred[key] = warning
        return []

    def create_silence_warning(self, travel: Travel, stretch: int) -> Untested | None:
        """Return a warning each time that `travel` has grown by `WARNING_INTERVAL_MM`.

        `travel` is the full distance since the rail's last step.
        """
        from_mm, to_mm = round(travel.from_mm, 1), round(travel.to_mm, 1)
        warned_from_mm, warned_to_mm = self._silent_mm.get(travel.rail, (math.inf, math.inf))
        if abs(from_mm - warned_from_mm) + abs(to_mm - warned_to_mm) < WARNING_INTERVAL_MM:
            return None
        self._silent_mm[travel.rail] = from_mm, to_mm
        return Untested(
            reason="lost_frames", rail=travel.rail, stretch=stretch, from_mm=from_mm, to_mm=to_mm
        )

    def _release_deferred(self, travel: Travel) -> list[Untested]:
        at_mm = (travel.from_mm + travel.to_mm) / 2
        finished_keys = [
            key
            for key, deferred in self._deferred.items()
            if deferred.rail == travel.rail
            and not deferred.from_mm - RECOVERY_DISTANCE_MM
            < at_mm
            < deferred.to_mm + RECOVERY_DISTANCE_MM
        ]
        return [self._deferred.pop(key) for key in finished_keys]

    def flush(self) -> list[Untested]:
        deferred, self._deferred = self._deferred, {}
        return list(deferred.values())
