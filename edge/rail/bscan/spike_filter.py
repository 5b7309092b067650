"""Remove electrical spikes: strong echoes that adjacent steps do not repeat."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edge.core.array_types import Flags, Floats, Ints
from edge.rail.bscan.projection import Points
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, SpikeFilterParameters

KERNEL_RADIUS_STEPS = 2  # an echo trace moves by at most one row per step
_SILENT_DB = -100
_STEP, _ROW = np.array(
    [(step, row) for step in (-2, -1, 1, 2) for row in np.arange(-2, 3).clip(-abs(step), abs(step))]
).T


def _count_repeats(
    internal_points: Points, is_strong: Flags, steps_mm: Floats, parameters: SpikeFilterParameters
) -> Ints:
    """For each strong echo, count the adjacent steps at which its channel repeats it."""
    is_visible, row = internal_points.row >= 0, internal_points.row + KERNEL_RADIUS_STEPS + 1
    step_count, row_count = (
        len(steps_mm) + 2 * KERNEL_RADIUS_STEPS + 1,
        int(row.max()) + KERNEL_RADIUS_STEPS + 1,
    )
    step = steps_mm.searchsorted(internal_points.carriage_mm) + KERNEL_RADIUS_STEPS
    cell = (internal_points.channel * step_count + step) * row_count + row
    level_db = internal_points.amplitude_db.clip(_SILENT_DB, -_SILENT_DB)
    grid_db = np.full(
        (int(internal_points.channel.max()) + 1) * step_count * row_count, _SILENT_DB, np.int8
    )
    np.maximum.at(grid_db, cell[is_visible], level_db[is_visible].astype(np.int8))
    neighbours = (_STEP * row_count + _ROW)[:, None] + cell[is_strong]
    peak_db = grid_db[neighbours].reshape(2 * KERNEL_RADIUS_STEPS, -1, neighbours.shape[1]).max(1)
    counts: Ints = (peak_db >= level_db[is_strong] - parameters.max_amplitude_drop_db).sum(0)
    return counts


def _find_spikes(
    internal_points: Points, steps_mm: Floats, parameters: SpikeFilterParameters
) -> tuple[Flags | None, float]:
    """Return the mask of spikes to remove, or None if they are few, and the spikes per step.

    A reflector gives echoes at several consecutive steps, so a flaw's trace is preserved.
    """
    max_unfiltered_count = parameters.max_unfiltered_spikes_per_step * len(steps_mm)
    if len(internal_points) <= max_unfiltered_count:
        return None, 0
    is_strong = (internal_points.row >= 0) & (internal_points.amplitude_db >= 0)
    if np.count_nonzero(is_strong) <= max_unfiltered_count:
        return None, 0
    repeat_counts = _count_repeats(internal_points, is_strong, steps_mm, parameters)
    spike_count = np.count_nonzero(repeat_counts == 0)
    spike_mask = is_strong.copy()
    spike_mask[is_strong] = repeat_counts < parameters.min_repeat_count
    return spike_mask if spike_count > max_unfiltered_count else None, spike_count / len(steps_mm)


class SpikeFilterResult(NamedTuple):
    points: Points
    internal_points: Points  # `points` without the echoes from the base
    spikes_per_step: float


def remove_spikes(
    points: Points,
    back_wall_mask: Flags,
    steps_mm: Floats,
    parameters: SpikeFilterParameters = DEFAULT_RAIL_PARAMETERS.spike_filter,
) -> SpikeFilterResult:
    internal_indices = (~back_wall_mask).nonzero()[0]
    internal_points = points[internal_indices]
    spike_mask, spikes_per_step = _find_spikes(internal_points, steps_mm, parameters)
    if spike_mask is None:
        return SpikeFilterResult(points, internal_points, spikes_per_step)
    keep_mask = np.ones(len(points), bool)
    keep_mask[internal_indices[spike_mask]] = False
    return SpikeFilterResult(points[keep_mask], internal_points[~spike_mask], spikes_per_step)
