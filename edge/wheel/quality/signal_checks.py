"""Signal checks that find where a revolution's A-scans could not have shown a flaw."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats, Pixels
from edge.core.events import Untested
from edge.core.image_codec import cv2
from edge.wheel.bscan.rendering import BLOCK_COLUMNS, FULL_SCALE_LEVEL, compute_block_means
from edge.wheel.bscan.revolution import Revolution, RevolutionFaultReason
from edge.wheel.quality import grain_correlation

MAX_UNTESTED_INTERVALS = 20  # more intervals are merged into one


def get_grass_rows(revolution: Revolution) -> slice:
    """Return the rows that contain only grain noise on a flaw-free wheel."""
    parameters = revolution.parameters.signal
    profile, back_wall_mm = revolution.profile, revolution.recipe.back_wall_mm
    end_mm = (
        profile.start_mm
        + profile.range_mm
        - float(np.quantile(revolution.water_path_mm[::4], 0.98))
    )
    if back_wall_mm:
        end_mm = min(end_mm, back_wall_mm - parameters.back_wall_clearance_mm)
    top_mm, bottom_mm = parameters.grass_depth_range_mm
    start_mm = max(profile.start_mm, min(top_mm, end_mm / 2))
    end_mm = min(end_mm, start_mm + bottom_mm - top_mm)
    first_row = min(int(start_mm / revolution.row_mm), revolution.columns.shape[2] - 1)
    return slice(first_row, max(first_row + 1, int(end_mm / revolution.row_mm)))


def is_revolution_closed(revolution: Revolution) -> bool:
    """Return whether the second lap repeats the grain of the first steps.

    If the overrun is too short to correlate, no unscanned steel has been seen, and the result is
    True.
    """
    column_count = min(
        revolution.lap_overlaps.shape[1], int(revolution.overrun_mm / revolution.column_mm)
    )
    first_lap, second_lap = revolution.lap_overlaps[:, :column_count, :, get_grass_rows(revolution)]
    is_overlap_too_short = (
        column_count * revolution.column_mm < revolution.parameters.signal.min_overlap_mm
    )
    return is_overlap_too_short or grain_correlation.matches_grain_pattern(
        first_lap, second_lap, revolution.column_mm, revolution.parameters.grain
    )


def _detect_coupling_loss(revolution: Revolution, grass: Pixels, grass_means: Floats) -> Flags:
    """Return the dry [blocks, channels]. A patch shorter than a block can also hide a flaw."""
    parameters = revolution.parameters.signal
    min_level = revolution.recipe.grass_percent[0] * FULL_SCALE_LEVEL / 100
    dry_mask: Flags = (grass_means < min_level) | (
        grass_means
        < parameters.min_channel_grass_fraction * np.median(grass_means, 1, keepdims=True)
    )
    low_mask = grass.sum(2, dtype=np.uint32) < parameters.min_patch_grass_fraction * grass.shape[
        2
    ] * np.median(grass_means, 0)
    patch_mask = cv2.erode(
        low_mask.view(np.uint8), np.ones((parameters.dry_patch_columns, 1), np.uint8)
    )
    return dry_mask | (
        compute_block_means(np.asarray(patch_mask, np.uint8).reshape(low_mask.shape)) > 0
    )


@dataclass(frozen=True)
class SignalQuality:
    missing_mask: Flags  # [steps, channels]
    faults: dict[RevolutionFaultReason, Flags]  # [blocks, channels]; complete blocks only
    complete_mask: Flags  # [blocks, channels]

    @property
    def usable_mask(self) -> Flags:
        """The [blocks, channels] whose grass is a valid measurement of the wheel."""
        fault_mask = self.faults["coupling"] | self.faults["repeating"] | self.faults["encoder"]
        return self.complete_mask & ~fault_mask


def check_signal_quality(revolution: Revolution) -> SignalQuality:
    parameters = revolution.parameters.signal
    missing_mask, rows = ~revolution.received_mask, get_grass_rows(revolution)
    missing_by_column = np.logical_or.reduceat(
        missing_mask, np.arange(0, revolution.step_count, revolution.steps_per_column)
    )
    complete_mask, grass = (
        compute_block_means(missing_by_column.view(np.uint8)) == 0,
        revolution.columns[:, :, rows],
    )
    grass_means = compute_block_means(grass).mean(2)
    dry_mask, noisy_mask = (
        _detect_coupling_loss(revolution, grass, grass_means),
        grass_means > revolution.recipe.grass_percent[1] * FULL_SCALE_LEVEL / 100,
    )
    no_entry_mask, pattern = (
        np.zeros_like(dry_mask),
        grain_correlation.extract_grain_pattern(grass, revolution.parameters.grain),
    )
    if not revolution.profile.start_mm:
        entry_levels = compute_block_means(
            revolution.columns[..., : parameters.entry_echo_rows]
        ).max(2)
        no_entry_mask = entry_levels < parameters.min_entry_to_grass_ratio * grass_means
    stall_mask = grain_correlation.detect_stall(
        pattern, revolution.column_mm, revolution.parameters.grain
    )[:, None]
    loop_mask = (
        grain_correlation.detect_repeated_data(
            pattern, revolution.column_mm, revolution.parameters.grain
        )[:, None]
        & ~stall_mask
    )
    frozen_mask = grain_correlation.detect_frozen_channels(grass, revolution.parameters.grain)
    repeat_mask = (
        (grain_correlation.detect_duplicate_columns(grass) | loop_mask | frozen_mask)
        & ~dry_mask
        & ~noisy_mask
    )
    faults: dict[RevolutionFaultReason, Flags] = {
        "coupling": dry_mask | (no_entry_mask & ~noisy_mask),
        "noise": noisy_mask,
        "repeating": repeat_mask,
        "encoder": stall_mask & ~repeat_mask & ~dry_mask,
    }
    return SignalQuality(
        missing_mask,
        {reason: blocks & complete_mask for reason, blocks in faults.items()},
        complete_mask,
    )


def find_untested_intervals(
    revolution: Revolution,
    signal_quality: SignalQuality,
    extra_faults: dict[RevolutionFaultReason, Flags],
) -> list[tuple[RevolutionFaultReason, Untested]]:
    """Return the untested intervals, including those of `extra_faults` [blocks, channels]."""
    not_reached_mask = np.arange(revolution.step_count)[:, None] >= revolution.reached_steps.max()
    step_masks: dict[RevolutionFaultReason, Flags] = {
        "short_turn": signal_quality.missing_mask & not_reached_mask,
        "lost_frames": signal_quality.missing_mask & ~not_reached_mask,
        "coupling": revolution.uncoupled_mask,
    }
    for reason, blocks in (*signal_quality.faults.items(), *extra_faults.items()):
        if blocks.any():
            step_mask = blocks.repeat(BLOCK_COLUMNS * revolution.steps_per_column, 0)[
                : revolution.step_count
            ]
            step_masks[reason] = step_masks.get(reason, False) | step_mask
    return [
        (reason, interval)
        for reason, mask in step_masks.items()
        for interval in _create_untested_intervals(revolution, reason, mask)
    ]


def _create_untested_intervals(
    revolution: Revolution, reason: RevolutionFaultReason, fault_mask: Flags
) -> Iterator[Untested]:
    edges = np.flatnonzero(np.diff(fault_mask.any(1), prepend=False, append=False)).reshape(-1, 2)
    for start, stop in (
        edges if len(edges) <= MAX_UNTESTED_INTERVALS else [(edges[0, 0], edges[-1, 1])]
    ):
        yield Untested(
            reason=reason,
            from_mm=round(float(start * revolution.profile.step_mm), 1),
            to_mm=round(float(stop * revolution.profile.step_mm), 1),
            channels=tuple(np.flatnonzero(fault_mask[start:stop].any(0)).tolist()),
        )
