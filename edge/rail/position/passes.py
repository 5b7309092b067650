"""Divide one rail's steps into forward and reverse passes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.events import Travel, UntestedReason
from edge.core.messages import Echoes
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, OdometryParameters


@dataclass(frozen=True)
class PassStart:
    rail: int
    number: int
    sign: int  # 1 towards greater positions, -1 towards smaller ones
    start_mm: float


@dataclass(frozen=True)
class Advance:
    echoes: Echoes
    is_advancing: Flags  # [steps]: True where a step extends the pass


@dataclass(frozen=True)
class PassBreak:
    """Marks that the next steps on this rail are not contiguous with the previous ones."""

    rail: int


Move = PassStart | Advance | PassBreak | Travel


class PassTracker:
    def __init__(
        self,
        rail: int,
        step_mm: float,
        number: int,
        parameters: OdometryParameters = DEFAULT_RAIL_PARAMETERS.odometry,
    ) -> None:
        self._parameters = parameters
        self.rail, self._step_mm, self.number = rail, step_mm, number
        self.position_mm: float | None = None  # of the latest step
        # Why steps may be missing before the next one.
        self.loss_reason: UntestedReason | None = None
        # The first pass of a stretch that this rail has not entered yet.
        self.next_stretch_pass: int | None = None
        self._sign, self._start_mm, self._head_mm = 1, 0.0, 0.0
        self._is_continuous = False

    def track_steps(self, echoes: Echoes) -> list[Move]:
        """Return the moves for `echoes`, which must contain no encoder jump."""
        moves: list[Move] = []
        while len(position_mm := echoes.position_mm):
            is_resuming = not self._is_continuous
            if is_resuming:
                moves += self._resume_at(float(position_mm[0]))
            along_mm = self._sign * position_mm
            furthest_mm = np.maximum.accumulate(np.r_[self._sign * self._head_mm, along_mm])[:-1]
            is_reversed = along_mm < np.maximum(
                furthest_mm - self._parameters.min_reversal_mm, self._sign * self._start_mm
            )
            stop = int(is_reversed.argmax()) if is_reversed.any() else len(position_mm)
            if stop:
                is_advancing = along_mm[:stop] > furthest_mm[:stop]
                is_advancing[0] |= is_resuming
                moves += self._advance_pass(echoes.slice_steps(0, stop), is_advancing, furthest_mm)
            if stop < len(position_mm):
                moves.append(self._reverse_direction())
            echoes = echoes.slice_steps(stop, len(position_mm))
        return moves

    def skip_steps(self, echoes: Echoes, reason: UntestedReason) -> list[Move]:
        """Advance over steps whose echoes are unusable, and mark their travel as untested."""
        moves, positions_mm = self.interrupt_pass(reason), echoes.position_mm
        if self.position_mm is not None:
            positions_mm = np.r_[self.position_mm, positions_mm]
        self.position_mm, self.loss_reason = float(positions_mm[-1]), reason
        return [*moves, self.create_travel(positions_mm.min(), positions_mm.max(), reason)]

    def record_frame_loss(self, reason: UntestedReason) -> None:
        """Record why steps are missing. A restart also loses frames, and takes precedence."""
        if self.loss_reason != "restart":
            self.loss_reason = reason

    def interrupt_pass(self, reason: UntestedReason) -> list[Move]:
        self.record_frame_loss(reason)
        self._is_continuous = False
        return [PassBreak(self.rail)]

    def create_travel(
        self, start_mm: float, end_mm: float, reason: UntestedReason | None
    ) -> Travel:
        low_mm, high_mm = sorted((float(start_mm), float(end_mm)))
        return Travel(
            rail=self.rail, pass_=self.number, from_mm=low_mm, to_mm=high_mm, reason=reason
        )

    def _increment_pass(self) -> None:
        if self.number + 1 != self.next_stretch_pass:
            self.number += 1

    def _resume_at(self, at_mm: float) -> list[Move]:
        """Start a pass at `at_mm`, and mark the travel from the last step as untested."""
        moves: list[Move] = []
        if self.position_mm is not None:
            # A backward gap gets a pass of its own, so that it invalidates neither adjacent pass.
            is_backward = self._sign * (self.position_mm - at_mm) > self._parameters.min_reversal_mm
            if is_backward:
                self._increment_pass()
            moves.append(self.create_travel(self.position_mm, at_mm, self.loss_reason or "encoder"))
            if is_backward:
                self._increment_pass()
        self.position_mm, self.loss_reason, self._is_continuous = at_mm, None, True
        return [*moves, self._start_pass(at_mm)]

    def _reverse_direction(self) -> PassStart:
        assert self.position_mm is not None
        if abs(self._head_mm - self._start_mm) >= self._parameters.min_reversal_mm:
            self._increment_pass()
        self._sign = -self._sign
        return self._start_pass(self.position_mm)

    def _start_pass(self, at_mm: float) -> PassStart:
        self._start_mm = self._head_mm = at_mm
        return PassStart(self.rail, self.number, self._sign, at_mm)

    def _advance_pass(self, echoes: Echoes, is_advancing: Flags, furthest_mm: Floats) -> list[Move]:
        assert self.position_mm is not None
        position_mm = echoes.position_mm
        stride_mm = abs(np.diff(position_mm, prepend=self.position_mm))
        has_gap = stride_mm > self._parameters.max_stride_steps * self._step_mm
        if self.loss_reason:
            has_gap[0] = stride_mm[0] > self._parameters.max_stride_after_loss_steps * self._step_mm
        moves: list[Move] = []
        for step in np.flatnonzero(has_gap & is_advancing):
            reason = self.loss_reason if step == 0 and self.loss_reason else "overspeed"
            moves.append(
                self.create_travel(self._sign * furthest_mm[step], position_mm[step], reason)
            )
        self.position_mm, self.loss_reason = float(position_mm[-1]), None
        if not is_advancing.any():
            if echoes.quality_flag == "encoder":
                moves.append(self.create_travel(self._head_mm, self._head_mm, "encoder"))
            return moves
        previous_mm, self._head_mm = self._head_mm, float(position_mm[is_advancing][-1])
        if echoes.quality_flag:
            moves.append(self.create_travel(previous_mm, self._head_mm, echoes.quality_flag))
        return [*moves, Advance(echoes, is_advancing)]
