"""Divide one rail's passes into overlapping windows on a fixed grid."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from edge.core.array_types import Pixels
from edge.core.events import Travel
from edge.link.profile import RailProfile
from edge.rail.bscan.back_wall_tracker import BackWall, BackWallTracker
from edge.rail.bscan.echo_buffer import EchoBuffer
from edge.rail.bscan.projection import COLUMN_MM, WINDOW_MM, Points, render_b_scan
from edge.rail.bscan.spike_filter import remove_spikes
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, RailParameters
from edge.rail.position.passes import Advance, PassStart
from edge.rail.position.stale_data import RepeatDetector

CORE_MM = 528.0  # findings come from the centre of a window; the rest is context
MARGIN_MM = (WINDOW_MM - CORE_MM) / 2
CORE_OVERLAP_MM = 24.0  # so that a box on the border of two cores is in at least one
BEAM_RANGE_MM = 200.0  # how far a beam extends along the rail from its probe
LIVE_TRAILING_FRACTION = 0.7  # of the live image lies behind the last probe


@dataclass(frozen=True)
class Window:
    rail: int
    pass_: int
    sign: int  # the direction of the pass
    left_mm: float
    core_mm: tuple[float, float]  # a finding counts if its centre is in this range
    points: Points
    internal_points: Points  # `points` without the echoes from the base
    back_wall: BackWall
    spikes_per_step: float  # the spikes have been removed from `points`
    travel_mm: tuple[float, float]  # the carriage's range in this pass so far
    is_complete: bool  # every probe has crossed the full window
    parameters: RailParameters

    @cached_property
    def image(self) -> Pixels:
        return render_b_scan(self.points, self.left_mm)


class WindowBuilder:
    """Emits each window once the last beam has left it, followed by the travel that it covers."""

    def __init__(
        self, profile: RailProfile, parameters: RailParameters = DEFAULT_RAIL_PARAMETERS
    ) -> None:
        self._parameters = parameters
        self._buffer, self._back_wall_tracker = (
            EchoBuffer(profile),
            BackWallTracker(profile, parameters.back_wall),
        )
        self._rear_mm, self._front_mm = profile.offset_range_mm
        self._pass = PassStart(rail=0, number=1, sign=1, start_mm=0)
        self._repeat_detector = RepeatDetector(profile.step_mm, parameters.stale_data)
        self._is_open = False
        self._has_moved = False  # since the last pause
        self._head_mm = 0.0
        # Findings before this distance along the pass are rejected.
        self._start_limit_mm = -math.inf
        self._next_core = 0
        self.analysed_mm = 0.0  # travel of this pass has been emitted up to this position

    @property
    def is_pass_open(self) -> bool:
        return self._is_open

    def start_pass(self, new_pass: PassStart) -> list[Window | Travel]:
        """Begin a pass, after flushing the previous one.

        At a reversal, rail that the last probe did not cross is left to the next forward pass.
        """
        length_mm = abs(self._head_mm - self._pass.start_mm) if self._is_open else 0
        items = self.handle_pause() if length_mm else []
        self._start_limit_mm = -math.inf
        if length_mm >= self._parameters.odometry.min_reversal_mm:
            self._start_limit_mm = new_pass.sign * (self._head_mm + self._trailing_mm)
        self._repeat_detector.reset()
        self._pass, self._is_open = new_pass, True
        self._head_mm = self.analysed_mm = new_pass.start_mm
        self._next_core = _get_core_index(
            new_pass.start_mm + self._trailing_mm - new_pass.sign * BEAM_RANGE_MM
        )
        return items

    def add_steps(self, steps: Advance) -> list[Window | Travel]:
        sign = self._pass.sign
        self._head_mm, self._has_moved = self._buffer.add_steps(steps, self._head_mm, sign), True
        items: list[Window | Travel] = [
            *self._create_repeating_travel(self._repeat_detector.add_steps(steps))
        ]
        while sign * self._head_mm >= sign * self._get_completion_mm(self._next_core):
            items.append(self._build_window(self._next_core, math.inf))
            far_edge = self._next_core + 1 if sign > 0 else self._next_core
            items += self._mark_analysed(far_edge * CORE_MM - self._trailing_mm)
            self._next_core += sign
        self._buffer.trim_around(self._head_mm)
        return items

    def handle_pause(self) -> list[Window | Travel]:
        """Emit the rail that every probe has crossed, because the carriage is stationary."""
        if not (self._is_open and self._has_moved):
            return []
        self._has_moved, passed_mm = False, self._head_mm + self._trailing_mm
        return self._flush(passed_mm, self._pass.sign * passed_mm + CORE_OVERLAP_MM)

    def finish_pass(self) -> list[Window | Travel]:
        """End the pass, and emit all rail that any beam has reached."""
        if not self._is_open:
            return []
        sign = self._pass.sign
        leading_mm = self._front_mm if sign > 0 else self._rear_mm
        items = self._flush(self._head_mm + leading_mm + sign * BEAM_RANGE_MM, math.inf)
        self._buffer.clear()
        self._is_open = False
        return items

    def get_live_image(self) -> Pixels | None:
        if (points := self._buffer.points) is None:
            return None
        left_mm = self._head_mm + self._rear_mm - LIVE_TRAILING_FRACTION * WINDOW_MM
        return render_b_scan(points, left_mm // COLUMN_MM * COLUMN_MM)

    @property
    def _trailing_mm(self) -> float:
        return self._rear_mm if self._pass.sign > 0 else self._front_mm

    def _get_completion_mm(self, core_index: int) -> float:
        """Return the carriage position at which the last beam leaves a window."""
        edge_mm = (core_index + 0.5) * CORE_MM + self._pass.sign * (WINDOW_MM / 2 + BEAM_RANGE_MM)
        return edge_mm - self._trailing_mm

    def _build_window(self, core_index: int, end_limit_mm: float) -> Window:
        """Build a window whose core is clipped to `_start_limit_mm` and `end_limit_mm`.

        Both limits are measured in the direction of the pass.
        """
        sign = self._pass.sign
        left_mm = core_index * CORE_MM - MARGIN_MM
        right_mm = left_mm + WINDOW_MM
        enters_mm, leaves_mm = left_mm - self._front_mm, right_mm - self._rear_mm
        range_mm = enters_mm - BEAM_RANGE_MM, leaves_mm + BEAM_RANGE_MM
        points, steps_mm = (
            self._buffer.get_echoes_between(*range_mm),
            self._buffer.get_steps_between(*range_mm),
        )
        back_wall = self._back_wall_tracker.track_back_wall(points, steps_mm, (left_mm, right_mm))
        points, internal_points, spikes_per_step = remove_spikes(
            points, back_wall.mask_points(points), steps_mm, self._parameters.spike_filter
        )
        low_mm, high_mm = sorted((sign * self._start_limit_mm, sign * end_limit_mm))
        low_mm = max(low_mm, core_index * CORE_MM - CORE_OVERLAP_MM)
        high_mm = min(high_mm, (core_index + 1) * CORE_MM + CORE_OVERLAP_MM)
        first_mm, last_mm = sorted((self._pass.start_mm, self._head_mm))
        return Window(
            rail=self._pass.rail,
            pass_=self._pass.number,
            sign=sign,
            left_mm=left_mm,
            core_mm=(low_mm, high_mm if self._start_limit_mm < end_limit_mm else low_mm),
            points=points,
            internal_points=internal_points,
            back_wall=back_wall,
            spikes_per_step=spikes_per_step,
            travel_mm=(first_mm, last_mm),
            is_complete=first_mm <= enters_mm and last_mm >= leaves_mm,
            parameters=self._parameters,
        )

    def _mark_analysed(self, up_to_mm: float) -> list[Travel]:
        pass_ = self._pass
        if pass_.sign * up_to_mm <= pass_.sign * self.analysed_mm:
            return []
        low_mm, high_mm = sorted((self.analysed_mm, up_to_mm))
        self.analysed_mm = up_to_mm
        return [Travel(rail=pass_.rail, pass_=pass_.number, from_mm=low_mm, to_mm=high_mm)]

    def _flush(self, up_to_mm: float, end_limit_mm: float) -> list[Window | Travel]:
        sign = self._pass.sign
        core_indices = range(self._next_core, _get_core_index(up_to_mm) + sign, sign)
        windows = [self._build_window(core_index, end_limit_mm) for core_index in core_indices]
        return [
            *self._create_repeating_travel(self._repeat_detector.flush()),
            *windows,
            *self._mark_analysed(self._head_mm),
        ]

    def _create_repeating_travel(self, spans_mm: list[tuple[float, float]]) -> list[Travel]:
        rail, pass_ = self._pass.rail, self._pass.number
        return [
            Travel(rail=rail, pass_=pass_, from_mm=low_mm, to_mm=high_mm, reason="repeating")
            for low_mm, high_mm in spans_mm
        ]


def _get_core_index(x_mm: float) -> int:
    return math.floor(x_mm / CORE_MM)
