"""Trolley motion over simulated rail: two rails, reversals and link outages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from edge.core.array_types import Floats, Ints
from edge.core.intervals import Interval
from edge.core.messages import Echoes, FrameLoss

STEPS_PER_FRAME = 256
MAX_REVERSE_DISTANCE_MM = 50_000.0


def select_steps(echoes: Echoes, steps: Ints) -> Echoes:
    """Return the echoes at `steps`, in that order. A step may occur more than once."""
    first, last = (np.searchsorted(echoes.step, steps, side) for side in ("left", "right"))
    counts = last - first
    echo_indices = np.arange(counts.sum()) + np.repeat(first - counts.cumsum() + counts, counts)
    return replace(
        echoes,
        position_mm=echoes.position_mm[steps],
        step=np.repeat(np.arange(len(steps)), counts),
        channel=echoes.channel[echo_indices],
        time_us=echoes.time_us[echo_indices],
        amplitude_db=echoes.amplitude_db[echo_indices],
    )


def _compute_step_sequence(
    position_mm: Floats, first_step: int, reversals: Sequence[Interval]
) -> Ints:
    """Return the step indices from `first_step` on, including each reversal that starts there."""
    parts, next_step = [], first_step
    for to_mm, from_mm in sorted(reversals, key=lambda interval: interval[1]):
        reversal_end, reversal_start = np.searchsorted(position_mm, (to_mm, from_mm))
        if first_step <= reversal_start < len(position_mm):
            parts += [
                np.arange(next_step, reversal_start),
                np.arange(reversal_start, reversal_end, -1),
                np.arange(reversal_end, reversal_start),
            ]
            next_step = int(reversal_start)
    return np.concatenate([*parts, np.arange(next_step, len(position_mm))])


def simulate_motion(
    sections: Iterable[Sequence[Echoes]],
    link_outages: Sequence[Interval],
    reversals: Sequence[Interval],
) -> Iterator[Echoes | FrameLoss]:
    """Yield the frames of a run with the given outages and reversals, both in mm.

    Each section has one `Echoes` per rail, with equal steps. An outage affects only the first pass.
    """
    previous_rails: list[Echoes] = []
    max_position_mm = -np.inf
    for section in sections:
        new_rails = [replace(echoes, rail=rail) for rail, echoes in enumerate(section)]
        rails = (
            [Echoes.concatenate(pair) for pair in zip(previous_rails, new_rails, strict=True)]
            if previous_rails
            else new_rails
        )
        position_mm = rails[0].position_mm
        step_sequence = _compute_step_sequence(
            position_mm, len(position_mm) - len(new_rails[0].position_mm), reversals
        )
        visited_mm = position_mm[step_sequence]
        is_first_pass = visited_mm > np.maximum.accumulate(np.r_[max_position_mm, visited_mm[:-1]])
        in_outage = is_first_pass & np.any(
            [
                np.zeros(len(step_sequence), bool),
                *(
                    (visited_mm >= from_mm) & (visited_mm < to_mm)
                    for from_mm, to_mm in link_outages
                ),
            ],
            0,
        )
        frame_boundaries = sorted(
            {
                *range(STEPS_PER_FRAME, len(step_sequence), STEPS_PER_FRAME),
                *(np.flatnonzero(np.diff(in_outage)) + 1),
            }
        )
        for steps, is_lost in zip(
            np.split(step_sequence, frame_boundaries),
            np.split(in_outage, frame_boundaries),
            strict=True,
        ):
            yield from (
                [FrameLoss("the link is cut")]
                if is_lost[0]
                else (select_steps(rail_echoes, steps) for rail_echoes in rails)
            )
        max_position_mm = position_mm[-1]
        first_retained_step = int(
            position_mm.searchsorted(position_mm[-1] - MAX_REVERSE_DISTANCE_MM)
        )
        previous_rails = (
            [
                rail_echoes.slice_steps(first_retained_step, len(position_mm))
                for rail_echoes in rails
            ]
            if reversals
            else []
        )
