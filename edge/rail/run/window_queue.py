"""Divide each rail's steps into windows, and queue them in order with the run's other events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from edge.core.array_types import Pixels
from edge.core.events import Event
from edge.link.profile import RailProfile
from edge.rail.bscan.windows import Window, WindowBuilder
from edge.rail.parameters import RailParameters
from edge.rail.position.passes import Advance, Move, PassBreak, PassStart


class WindowQueue:
    def __init__(self, profile: RailProfile, parameters: RailParameters) -> None:
        self._builders: dict[int, WindowBuilder] = defaultdict(
            lambda: WindowBuilder(profile, parameters)
        )
        self._pending: list[Window | Event] = []

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def add_items(self, items: Iterable[Move | Event]) -> None:
        """Queue each event, and the windows that each move completes."""
        for item in items:
            match item:
                case Advance():
                    self._pending += self._builders[item.echoes.rail].add_steps(item)
                case PassStart():
                    self._pending += self._builders[item.rail].start_pass(item)
                case PassBreak():
                    self._pending += self._builders[item.rail].finish_pass()
                case _:
                    self._pending.append(item)

    def add_partial_windows(self) -> None:
        """Queue the steps that do not yet fill a window."""
        for builder in self._builders.values():
            self._pending += builder.handle_pause()

    def take_pending(self) -> list[Window | Event]:
        pending, self._pending = self._pending, []
        return pending

    def has_steps(self, rail: int) -> bool:
        return rail in self._builders

    def get_analysed_position_mm(self, rail: int, last_step_mm: float) -> float:
        """Return the end of the last window during a pass, and otherwise `last_step_mm`."""
        builder = self._builders.get(rail)
        return builder.analysed_mm if builder and builder.is_pass_open else last_step_mm

    def get_live_image(self, rail: int) -> Pixels | None:
        builder = self._builders.get(rail)
        return builder.get_live_image() if builder else None
