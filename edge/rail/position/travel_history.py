"""Record the carriage's travel on one rail, so that a fault can invalidate earlier travel."""

from __future__ import annotations

from typing import NamedTuple

from pydantic import Field

from edge.core.events import Travel
from edge.core.persistent_state import PersistentState


class PassPosition(NamedTuple):
    pass_: int
    position_mm: float


class PassExtent(NamedTuple):
    """The analysed range of one pass."""

    low_mm: float
    high_mm: float
    end_mm: float


START_POSITION = PassPosition(0, 0)  # before any pass


class TravelHistory(PersistentState):
    legs: dict[int, PassExtent] = Field(default_factory=dict)  # by pass, in order
    here: PassPosition = START_POSITION  # the current position

    def add_travel(self, travel: Travel, sign: int) -> None:
        end_mm = travel.to_mm if sign > 0 else travel.from_mm
        extent = self.legs.get(travel.pass_, PassExtent(travel.from_mm, travel.to_mm, end_mm))
        low_mm, high_mm = min(extent.low_mm, travel.from_mm), max(extent.high_mm, travel.to_mm)
        self.legs[travel.pass_] = PassExtent(low_mm, high_mm, end_mm)
        self.here = PassPosition(travel.pass_, end_mm)

    def get_intervals_since(self, position: PassPosition) -> list[tuple[int, float, float]]:
        """Return (pass, low_mm, high_mm) for each pass from `position` to the current one."""
        intervals = []
        for pass_, extent in reversed(self.legs.items()):
            if pass_ < position.pass_:
                break
            low_mm, high_mm = extent.low_mm, extent.high_mm
            if pass_ == position.pass_:
                low_mm, high_mm = sorted((position.position_mm, extent.end_mm))
            if low_mm < high_mm:
                intervals.append((pass_, low_mm, high_mm))
        return intervals[::-1]

    def get_distance_since_mm(self, position: PassPosition) -> float:
        return sum(high_mm - low_mm for _, low_mm, high_mm in self.get_intervals_since(position))

    def discard_before(self, position: PassPosition) -> None:
        self.legs = {
            pass_: extent for pass_, extent in self.legs.items() if pass_ >= position.pass_
        }
