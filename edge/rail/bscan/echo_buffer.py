"""Buffer the latest echoes at each position near the carriage."""

from __future__ import annotations

from typing import Literal

import numpy as np

from edge.core.array_types import Floats
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import Points, Projector
from edge.rail.position.passes import Advance

BUFFER_RADIUS_MM = 8000.0  # on each side of the carriage


def _find_slice(sorted_mm: Floats, low_mm: float, high_mm: float) -> slice:
    return slice(*sorted_mm.searchsorted((low_mm, high_mm)).tolist())


class EchoBuffer:
    """One rail's echoes, indexed by carriage position.

    A short reverse pass overwrites only its part of the previous pass, so a joint is never shown in
    part. The arrays are replaced, never mutated, so any thread may read them.
    """

    def __init__(self, profile: RailProfile) -> None:
        self._project = Projector(profile)
        self.points: Points | None = None  # sorted by carriage position
        self._steps_mm: Floats = np.empty(0)

    def add_steps(self, advance: Advance, from_mm: float, sign: int) -> float:
        """Overwrite the range that the new steps cover, and return the last step's position."""
        echoes, is_advancing = advance.echoes, advance.is_advancing
        points = self._project(echoes)
        steps_mm = echoes.position_mm[is_advancing]
        if not is_advancing.all():
            points = points[is_advancing[echoes.step]]
        to_mm = float(steps_mm[-1])
        bounds_mm = sorted((from_mm, to_mm))
        side: Literal["left", "right"] = "right" if sign > 0 else "left"
        previous = points[:0] if self.points is None else self.points
        first, last = np.searchsorted(previous.carriage_mm, bounds_mm, side)
        self.points = Points.concatenate([previous[:first], points[::sign], previous[last:]])
        first, last = np.searchsorted(self._steps_mm, bounds_mm, side)
        self._steps_mm = np.concatenate(
            [self._steps_mm[:first], steps_mm[::sign], self._steps_mm[last:]]
        )
        return to_mm

    def get_echoes_between(self, low_mm: float, high_mm: float) -> Points:
        """Return the echoes received at carriage positions from `low_mm` to `high_mm`."""
        assert self.points is not None
        return self.points[_find_slice(self.points.carriage_mm, low_mm, high_mm)]

    def get_steps_between(self, low_mm: float, high_mm: float) -> Floats:
        """Return the carriage positions from `low_mm` to `high_mm`."""
        return self._steps_mm[_find_slice(self._steps_mm, low_mm, high_mm)]

    def trim_around(self, at_mm: float) -> None:
        bounds_mm = at_mm - BUFFER_RADIUS_MM, at_mm + BUFFER_RADIUS_MM
        self.points = self.get_echoes_between(*bounds_mm)
        self._steps_mm = self.get_steps_between(*bounds_mm)

    def clear(self) -> None:
        self.trim_around(np.inf)
