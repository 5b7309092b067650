"""Location of the back-wall echo on each channel, and detection of its loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.wheel.bscan.rendering import BLOCK_COLUMNS, compute_block_means
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.parameters import BackWallParameters


@dataclass(frozen=True)
class BackWallEcho:
    channel: int
    rows: slice | None  # spanned by the echo over the revolution; None if it is absent


def _find_peak_row(
    high_levels: Floats, ceiling: Floats, depth_errors_mm: Floats, parameters: BackWallParameters
) -> int | None:
    """Return the row of the persistent peak nearest to the recipe's depth, or None."""
    padded = np.pad(high_levels, 1)
    is_peak = (
        (high_levels >= padded[:-2])
        & (high_levels >= padded[2:])
        & (high_levels >= parameters.min_peak_ratio * ceiling)
    )
    rows = np.flatnonzero(is_peak & (abs(depth_errors_mm) <= parameters.depth_tolerance_mm))
    return int(rows[abs(depth_errors_mm[rows]).argmin()]) if len(rows) else None


def _find_flank_start_row(
    high_levels: Floats, ceiling: Floats, peak_row: int, parameters: BackWallParameters
) -> int:
    """Return the row where the rising flank meets the noise, or the valley after another echo."""
    row = peak_row
    while row > max(0, peak_row - parameters.max_flank_rows) and high_levels[row] > ceiling[row]:
        if (
            high_levels[row - 1]
            > parameters.separate_echo_ratio * high_levels[row : peak_row + 1].min()
        ):
            break
        row -= 1
    return row


def find_back_wall_echoes(
    revolution: Revolution, high_levels: Floats, ceiling: Floats, surface_mm: float
) -> list[BackWallEcho]:
    """Return the back-wall echo of each channel that the recipe expects to receive one.

    `high_levels` is the level that a sixth of the revolution exceeds, and `ceiling` is the noise
    ceiling. Both are [channels, rows].
    """
    parameters = revolution.parameters.back_wall
    profile, recipe, back_walls = revolution.profile, revolution.recipe, []
    first_channel, last_channel = recipe.back_wall_channels or (0, profile.channels)
    path_mm = (np.arange(high_levels.shape[1]) + 0.5) * revolution.row_mm - surface_mm
    for channel in (
        range(profile.channels)[first_channel : last_channel + 1] if recipe.back_wall_mm else ()
    ):
        depth_errors_mm = path_mm - (recipe.back_wall_mm or 0) / profile.get_vertical_component(
            channel
        )
        rows = None
        if (
            peak_row := _find_peak_row(
                high_levels[channel], ceiling[channel], depth_errors_mm, parameters
            )
        ) is not None:
            first_row = _find_flank_start_row(
                high_levels[channel], ceiling[channel], peak_row, parameters
            )
            rows = slice(first_row, peak_row + 2 * parameters.tail_half_rows)
        back_walls.append(BackWallEcho(channel, rows))
    return back_walls


def detect_back_wall_loss(
    revolution: Revolution, back_walls: Sequence[BackWallEcho], shadow_mask: Flags
) -> Flags:
    """Return the [blocks, channels] with back-wall loss outside `shadow_mask`.

    `shadow_mask` [columns, channels] marks the shadows of known reflectors.
    """
    parameters = revolution.parameters.back_wall
    loss_mask = np.zeros(revolution.columns.shape[:2], bool)
    for back_wall in back_walls:
        if back_wall.rows is None:
            loss_mask[:, back_wall.channel] = True
        else:
            levels = revolution.columns[:, back_wall.channel, back_wall.rows].max(1)
            loss_mask[:, back_wall.channel] = levels < parameters.loss_fraction * np.quantile(
                levels[::4], 0.8
            )
    # A loss may span the boundary between two blocks.
    lost_mm = (
        compute_block_means((loss_mask & ~shadow_mask).view(np.uint8))
        * BLOCK_COLUMNS
        * revolution.column_mm
    )
    adjacent_lost_mm = np.maximum(np.roll(lost_mm, 1, 0), np.roll(lost_mm, -1, 0))
    exceeds_limit: Flags = (lost_mm + adjacent_lost_mm >= parameters.min_loss_length_mm) & (
        lost_mm > 0
    )
    return exceeds_limit
