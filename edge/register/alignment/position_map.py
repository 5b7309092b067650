"""Map positions between two runs by linear interpolation between matched features."""

from __future__ import annotations

from bisect import bisect, insort
from typing import NamedTuple

from edge.rail.position.km_posts import ENCODER_DRIFT
from edge.register.alignment.feature_index import SearchRange

# The tolerance at a knot, and its increase per millimetre of distance from the knot.
BASE_TOLERANCE_MM, TOLERANCE_PER_MM = 15.0, 0.004
MAX_TOLERANCE_MM, MAX_ENCODER_SLIP_MM = 5000.0, 50_000.0
# With more unmatched landmarks after the last knot, the encoder may have slipped.
MAX_UNMATCHED_LANDMARKS = 2


class _Knot(NamedTuple):
    from_mm: float
    to_mm: float
    scale: float
    hypothesis_id: int


class PositionMap:
    """A piecewise linear map from the positions of one stretch to those of another."""

    def __init__(self) -> None:
        self._knots: list[_Knot] = []
        self.landmark_positions_mm: list[float] = []  # of the source stretch, sorted

    def __len__(self) -> int:
        return len(self._knots)

    def add_correspondence(
        self, from_mm: float, to_mm: float, scale: float, hypothesis_id: int
    ) -> None:
        insort(self._knots, _Knot(from_mm, to_mm, scale, hypothesis_id))

    def remove_correspondence(self, from_mm: float, to_mm: float) -> None:
        del self._knots[bisect(self._knots, (from_mm, to_mm))]

    def __call__(self, position_mm: float) -> SearchRange | None:
        """Return the mapped position and its tolerance, or None if the mapping is unreliable."""
        index = bisect(self._knots, (position_mm,))
        neighbours = self._knots[max(0, index - 1) : index + 1]
        if not neighbours:
            return None
        first, last = neighbours[0], neighbours[-1]
        nearest = first if position_mm - first.from_mm < last.from_mm - position_mm else last
        scale, distance_mm = nearest.scale, position_mm - nearest.from_mm
        if first.hypothesis_id == last.hypothesis_id and first.from_mm < last.from_mm:
            scale = (last.to_mm - first.to_mm) / (last.from_mm - first.from_mm)
        elif self._count_landmarks_between(position_mm, nearest.from_mm) > MAX_UNMATCHED_LANDMARKS:
            return None
        tolerance_mm = BASE_TOLERANCE_MM + TOLERANCE_PER_MM * abs(distance_mm)
        if tolerance_mm > MAX_TOLERANCE_MM:
            return None
        return SearchRange(nearest.to_mm + scale * distance_mm, tolerance_mm)

    def estimate_position(self, position_mm: float) -> SearchRange:
        """Extrapolate from the nearest knot at any distance, with a tolerance for encoder slip."""
        index = bisect(self._knots, (position_mm,))
        nearest = min(
            self._knots[max(0, index - 1) : index + 1],
            key=lambda knot: abs(knot.from_mm - position_mm),
        )
        distance_mm = position_mm - nearest.from_mm
        return SearchRange(
            nearest.to_mm + nearest.scale * distance_mm,
            MAX_ENCODER_SLIP_MM + ENCODER_DRIFT * abs(distance_mm),
        )

    def map_interval(self, low_mm: float, high_mm: float) -> tuple[SearchRange, SearchRange] | None:
        """Map both ends of an interval. An unreliable end moves inwards to the nearest knot."""
        start_index, stop_index = (
            bisect(self._knots, (position_mm,)) for position_mm in (low_mm, high_mm)
        )
        inner_knots = self._knots[start_index:stop_index]
        low = self(low_mm) or (self(inner_knots[0].from_mm) if inner_knots else None)
        high = self(high_mm) or (self(inner_knots[-1].from_mm) if inner_knots else None)
        return (low, high) if low and high else None

    def _count_landmarks_between(self, start_mm: float, end_mm: float) -> int:
        return abs(
            bisect(self.landmark_positions_mm, start_mm)
            - bisect(self.landmark_positions_mm, end_mm)
        )
