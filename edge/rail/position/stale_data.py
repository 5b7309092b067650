"""Detect echo data that contradicts the encoder: repeated frames and encoder stalls."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from edge.core.array_types import Floats
from edge.core.messages import Echoes
from edge.rail.parameters import StaleDataParameters
from edge.rail.position.passes import Advance

CHECK_INTERVAL_STEPS, PRECHECK_STEPS = 1024, 128


def _compute_fingerprints(echoes: Echoes) -> Floats:
    """Return one hash for each step. Steps with identical echoes have the same hash."""
    echo_hashes = echoes.channel * math.e**7 + echoes.time_us * math.pi
    echo_hashes += np.where(np.isnan(echoes.amplitude_db), 0, echoes.amplitude_db)
    return np.asarray(np.bincount(echoes.step, echo_hashes, len(echoes.position_mm)), float)


class RepeatDetector:
    """Detects data that repeats while the encoder counts, within one pass of one rail."""

    def __init__(self, step_mm: float, parameters: StaleDataParameters) -> None:
        self._parameters = parameters
        self._min_repeat_steps = round(parameters.min_repeat_length_mm / step_mm)
        self.reset()

    def reset(self) -> None:
        self._fingerprints: Floats = np.empty(0)
        self._positions_mm: Floats = np.empty(0)
        self._pending: list[Advance] = []
        self._pending_step_count = 0
        self._reported_to_mm: float | None = None  # the end of the last repeating interval

    def add_steps(self, steps: Advance) -> list[tuple[float, float]]:
        """Add `steps`, and return the intervals in mm that are now known to be repeating."""
        self._pending.append(steps)
        self._pending_step_count += len(steps.is_advancing)
        return self.flush() if self._pending_step_count >= CHECK_INTERVAL_STEPS else []

    def flush(self) -> list[tuple[float, float]]:
        if not self._pending:
            return []
        echoes, previous_count = (
            Echoes.concatenate([advance.echoes for advance in self._pending]),
            len(self._fingerprints),
        )
        is_advancing = np.concatenate([advance.is_advancing for advance in self._pending])
        self._pending, self._pending_step_count = [], 0
        fingerprints = np.concatenate(
            [self._fingerprints, _compute_fingerprints(echoes)[is_advancing]]
        )
        positions_mm = np.concatenate([self._positions_mm, echoes.position_mm[is_advancing]])
        history_steps, spans = self._min_repeat_steps + self._parameters.max_repeat_period_steps, []
        for end in (
            *range(previous_count + CHECK_INTERVAL_STEPS, len(fingerprints), CHECK_INTERVAL_STEPS),
            len(fingerprints),
        ):
            since_mm, current_mm = self._reported_to_mm, float(positions_mm[end - 1])
            self._reported_to_mm = (
                current_mm
                if self._is_repeating(fingerprints[max(0, end - history_steps) : end])
                else None
            )
            if since_mm is None and self._reported_to_mm is not None:
                since_mm = float(positions_mm[max(0, end - history_steps - CHECK_INTERVAL_STEPS)])
            if since_mm is not None:
                spans.append((min(since_mm, current_mm), max(since_mm, current_mm)))
        self._fingerprints, self._positions_mm = (
            fingerprints[-history_steps - CHECK_INTERVAL_STEPS :],
            positions_mm[-history_steps - CHECK_INTERVAL_STEPS :],
        )
        return spans

    def _is_repeating(self, fingerprints: Floats) -> bool:
        """Return whether the latest steps are periodic. Steps without echoes are lost coupling."""
        latest = fingerprints[-self._min_repeat_steps :]
        if len(fingerprints) <= self._min_repeat_steps or not latest.any():
            return False
        # Comparing only the last steps first rejects almost all data at a lower cost.
        return all(
            fingerprints[-step_count:].tobytes()
            in fingerprints[-step_count - self._parameters.max_repeat_period_steps : -1].tobytes()
            for step_count in (PRECHECK_STEPS, self._min_repeat_steps)
        )


class StallDetector:
    """Detects new reflectors that keep appearing on one rail while the encoder is stationary."""

    def __init__(self, parameters: StaleDataParameters) -> None:
        self._parameters = parameters
        self._last_mm = self._stationary_mm = math.nan  # of the latest step and standstill
        self._pending: list[Echoes] = []
        self._known_cells: set[tuple[int, int]] = set()  # channel and range cell
        self._new_reflector_count = 0

    def split_at_stalls(self, echoes: Echoes) -> Iterator[tuple[Echoes, bool]]:
        """Yield segments of `echoes`, each with whether it ends in an encoder stall."""
        positions_mm = echoes.position_mm
        is_stationary = np.diff(positions_mm, prepend=self._last_mm) == 0
        start, self._last_mm = 0, float(positions_mm[-1])
        edges = (
            np.flatnonzero(np.diff(is_stationary, prepend=False, append=False))
            if is_stationary.any()
            else ()
        )
        for first, stop in zip(edges[::2], edges[1::2], strict=True):
            is_short = (
                first > 0
                and stop < len(positions_mm)
                and stop - first < self._parameters.stationary_group_steps
            )
            if not is_short and self._detect_movement(
                echoes.slice_steps(first, stop), is_continued=first == 0
            ):
                yield echoes.slice_steps(start, stop), True
                start = stop
        if start < len(positions_mm):
            yield echoes.slice_steps(start, len(positions_mm)) if start else echoes, False

    def _detect_movement(self, stationary: Echoes, is_continued: bool) -> bool:
        parameters = self._parameters
        if not is_continued or stationary.position_mm[0] != self._stationary_mm:
            self._stationary_mm = stationary.position_mm[0]
            self._pending, self._known_cells, self._new_reflector_count = [], set(), 0
        self._pending.append(stationary)
        groups = Echoes.concatenate(self._pending).split_into_blocks(
            parameters.stationary_group_steps
        )
        self._pending = (
            [groups.pop()]
            if len(groups[-1].position_mm) < parameters.stationary_group_steps
            else []
        )
        new_count = sum(map(self._register_reflectors, groups))
        self._new_reflector_count += new_count
        return new_count > 0 and self._new_reflector_count > parameters.max_new_reflector_count

    def _register_reflectors(self, group: Echoes) -> bool:
        parameters = self._parameters
        strong = ~(group.amplitude_db < parameters.min_amplitude_db)
        range_cells = (group.time_us // parameters.range_cell_us).astype(np.int64)
        cells = list(zip(group.channel[strong].tolist(), range_cells[strong].tolist(), strict=True))
        steady_cells = {
            key for key in set(cells) if cells.count(key) >= parameters.min_reflector_echo_count
        }
        new_cells = steady_cells - self._known_cells
        self._known_cells |= steady_cells
        return bool(new_cells)
