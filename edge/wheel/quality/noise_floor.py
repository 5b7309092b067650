"""The noise floor of a flaw-free wheel: entry echo, ringing, grass and the recipe's back wall.

The levels are measured on the wheel under test, but a flaw around its entire circumference must not
become part of them. Ringing only decays with depth, so a persistent rise is an echo, unless the
recipe or the reference wheel explains it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.image_codec import cv2
from edge.wheel.bscan.rendering import BLOCK_COLUMNS, FULL_SCALE_LEVEL, SATURATION_LEVEL
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.parameters import NoiseFloorParameters
from edge.wheel.quality.back_wall_monitor import BackWallEcho, find_back_wall_echoes
from edge.wheel.quality.signal_checks import get_grass_rows


@dataclass(frozen=True)
class NoiseFloor:
    """Levels are in screen units, as [channels, rows]."""

    median_levels: Floats  # the median over the revolution, including any echoes
    baseline_levels: Floats  # the median without unexplained echoes
    ceiling_levels: Floats  # of the noise; infinite from the back wall down
    surface_mm: float  # measured from the top of row 0
    entry_echo_length_mm: Floats  # [channels]
    back_wall_echoes: list[BackWallEcho]

    def compute_max_depth_mm(self, revolution: Revolution) -> float:
        """Return the depth that the A-scans reach on all active channels."""
        is_active = self.median_levels.any(1)
        row_counts = self.median_levels.shape[1] - (self.median_levels[:, ::-1] > 0).argmax(1)
        water_mm = np.quantile(revolution.water_path_mm[::4], 0.98, 0) + self.surface_mm
        end_mm = revolution.profile.start_mm + revolution.profile.range_mm
        path_mm = np.minimum(row_counts * revolution.row_mm - self.surface_mm, end_mm - water_mm)
        vertical_components = [
            revolution.profile.get_vertical_component(channel) for channel in range(len(row_counts))
        ]
        return float((path_mm * vertical_components)[is_active].min()) if is_active.any() else 0


def _compute_level_quantiles(revolution: Revolution, usable_mask: Flags) -> Floats:
    """Return the low, median and high quantiles of the non-zero levels: [3, channels, rows]."""
    parameters = revolution.parameters.noise_floor
    columns = np.linspace(0, len(revolution.columns) - 1, parameters.sampled_columns).astype(int)
    if (
        not usable_mask.all()
        and (usable_columns := np.flatnonzero(usable_mask.any(1).repeat(BLOCK_COLUMNS))).size
    ):
        columns = usable_columns[
            np.linspace(0, len(usable_columns) - 1, parameters.sampled_columns).astype(int)
        ]
        columns = columns.clip(max=len(revolution.columns) - 1)
    sample = revolution.columns[columns] * usable_mask[columns // BLOCK_COLUMNS][..., None]
    ranked = np.sort(cv2.transpose(sample.reshape(parameters.sampled_columns, -1)), kind="stable")
    zero_counts = parameters.sampled_columns - np.count_nonzero(ranked, axis=1)
    quantiles = parameters.low_quantile, 0.5, parameters.high_quantile
    ranks = zero_counts[:, None] + np.outer(
        parameters.sampled_columns - zero_counts, quantiles
    ).astype(int)
    values = np.take_along_axis(ranked, ranks.clip(max=parameters.sampled_columns - 1), 1)
    return np.asarray(values.T.reshape(3, *sample.shape[1:]), np.float32)


def _compute_decay_envelope(
    levels: Floats, first_row: int, parameters: NoiseFloorParameters
) -> Floats:
    """Return the running minimum of `levels` from `first_row` down, allowing for gain rise."""
    slope = parameters.max_log_rise_per_row * np.arange(levels.shape[1] - first_row)
    envelope = levels.copy()
    log_levels = np.log(np.where(levels[:, first_row:] > 0, levels[:, first_row:], np.inf))
    envelope[:, first_row:] = np.minimum(
        np.exp(np.minimum.accumulate(log_levels - slope, 1) + slope), levels[:, first_row:]
    )
    return envelope


def _apply_row_dilation(levels: Floats) -> Floats:
    return np.asarray(cv2.dilate(levels, np.ones((1, 3), np.uint8)))


def _estimate_baseline(
    revolution: Revolution,
    low_levels: Floats,
    median_levels: Floats,
    reference_levels: Floats | None,
) -> Floats:
    parameters = revolution.parameters.noise_floor
    grass = np.median(median_levels[:, get_grass_rows(revolution)], 1, keepdims=True)
    first_row = int(
        np.median(median_levels[:, : revolution.parameters.signal.entry_echo_rows].argmax(1))
    )
    is_ringing = median_levels > parameters.min_ringing_to_grass_ratio * grass
    is_patchy = is_ringing & (median_levels > parameters.max_median_to_low_ratio * low_levels)
    envelope = _compute_decay_envelope(
        np.where(is_patchy, low_levels, median_levels), first_row, parameters
    )
    is_explained = (
        median_levels
        <= parameters.max_ringing_ripple_ratio * envelope + np.minimum(grass, envelope) + 1
    )
    # A saturated rise has an unknown amplitude, so it must agree with the other channels.
    is_saturated_rise = (median_levels >= SATURATION_LEVEL) & (envelope < SATURATION_LEVEL)
    is_explained &= ~(
        is_saturated_rise
        & (median_levels > parameters.max_ringing_to_median_ratio * np.median(median_levels, 0))
    )
    if reference_levels is not None:
        # A peak of the reference wheel may be offset by one row. That tolerance does not apply to a
        # steep flank, where it would hide an echo.
        decay = _compute_decay_envelope(reference_levels, first_row, parameters)
        reference_peaks = reference_levels * (
            reference_levels > parameters.max_ringing_ripple_ratio * decay
        )
        matching_levels = np.maximum(reference_levels, _apply_row_dilation(reference_peaks))
        expected_levels = _apply_row_dilation(reference_levels)
        expected_levels *= np.maximum(
            1,
            grass / np.median(reference_levels[:, get_grass_rows(revolution)], 1)[:, None].clip(1),
        )
        exceeds_reference = (
            is_ringing
            & (expected_levels > 0)
            & (median_levels > parameters.reference_mismatch_ratio * expected_levels)
        )
        is_explained = (is_explained & ~exceeds_reference) | (
            median_levels <= parameters.reference_match_ratio * matching_levels + 1
        )
        envelope = np.minimum(envelope, np.where(exceeds_reference, expected_levels, np.inf))
    return np.where(is_explained, median_levels, envelope)


def _estimate_ceiling(
    revolution: Revolution, median_levels: Floats, high_levels: Floats, baseline: Floats
) -> Floats:
    parameters = revolution.parameters.noise_floor
    spread = np.where(
        median_levels > 0, (high_levels - median_levels + 0.25) / median_levels.clip(1), 0
    )
    mean_grass_spread = float(spread[:, get_grass_rows(revolution)].mean(1).clip(0).mean())
    grass_spread = float(
        np.median(spread[:, get_grass_rows(revolution)].clip(0, 2 * mean_grass_spread).mean(0))
    )
    min_spread = parameters.min_row_spread_ratio * grass_spread
    row_spreads = np.median(spread, 0).clip(
        min_spread, parameters.max_row_spread_ratio * grass_spread
    )
    # A saturated level is higher than its recorded value, and its flank is steeper.
    neighbour_levels = _apply_row_dilation(
        np.where(baseline >= SATURATION_LEVEL, np.float32(2 * FULL_SCALE_LEVEL), baseline)
    )
    jitter_fraction = min(
        1, (revolution.profile.sample_mm + parameters.gate_jitter_mm) / revolution.row_mm
    )
    ceiling: Floats = (
        baseline * (1 + parameters.ceiling_spreads * row_spreads)
        + jitter_fraction * (neighbour_levels - baseline)
        + 0.5
    )
    # The last rows vary with the water path, and are often only partly recorded.
    partial_row_count = min(
        int(revolution.water_path_mm.max() / revolution.row_mm) + 2, ceiling.shape[1] - 1
    )
    ceiling[:, -partial_row_count:] = np.maximum(
        ceiling[:, -partial_row_count:], ceiling[:, -partial_row_count - 1, None]
    )
    return ceiling


def _measure_entry_length_mm(revolution: Revolution, median_levels: Floats) -> Floats:
    """Return the entry echo's length on each channel.

    A row holds the maximum of its samples, which on a falling flank is the first one.
    """
    entry = median_levels[:, : revolution.parameters.signal.entry_echo_rows]
    end_levels = revolution.parameters.noise_floor.entry_end_fraction * entry.max(1)
    peak_rows = entry.argmax(1)
    is_after_end = (median_levels < end_levels[:, None]) & (
        np.arange(median_levels.shape[1]) > peak_rows[:, None]
    )
    row, channel = is_after_end.argmax(1).clip(1), np.arange(len(median_levels))
    row = row.clip(max=median_levels.shape[1] - 1)
    previous_levels, next_levels = median_levels[channel, row - 1], median_levels[channel, row]
    length_mm: Floats = (
        row - (end_levels - next_levels) / (previous_levels - next_levels).clip(1)
    ) * revolution.row_mm
    return length_mm


def _estimate_surface_mm(
    revolution: Revolution, median_levels: Floats, entry_length_mm: Floats
) -> float:
    """Return the position of the surface, which is the centre of the entry echo.

    If ringing continues the entry echo without a step, the centre is unknown. The estimate then
    errs towards greater depths.
    """
    parameters = revolution.parameters.noise_floor
    water_mm = float(np.median(revolution.water_path_mm[::8]))
    is_active = median_levels[:, : revolution.parameters.signal.entry_echo_rows].any(1)
    if water_mm <= parameters.max_triggered_water_mm or not is_active.any():
        return -water_mm * (water_mm <= parameters.max_triggered_water_mm)
    length_mm, typical_levels = (
        float(np.median(entry_length_mm[is_active])),
        np.median(median_levels[is_active], 0),
    )
    end_row = int(length_mm / revolution.row_mm)
    flank = typical_levels[end_row : end_row + 3]
    has_slow_decay = len(flank) == 3 and bool(
        (flank[1:] > parameters.slow_decay_ratio * flank[:-1]).all()
    )
    return min(
        (length_mm + parameters.entry_rise_mm) / 2,
        parameters.short_pulse_half_length_mm if has_slow_decay else np.inf,
    )


def _clip_ceiling_at_echoes(
    ceiling: Floats,
    median_levels: Floats,
    unexplained_mask: Flags,
    parameters: NoiseFloorParameters,
) -> Floats:
    """Lower the ceiling under unexplained echoes and their flanks.

    Otherwise the flanks would count as noise, and hide the echo's 6 dB drop.
    """
    on_flank = ~unexplained_mask & (
        median_levels < _apply_row_dilation(median_levels * unexplained_mask)
    )
    ceiling = np.where(
        on_flank, np.minimum(ceiling, _apply_row_dilation(ceiling * unexplained_mask)), ceiling
    )
    return np.where(
        unexplained_mask,
        np.minimum(ceiling, median_levels / parameters.min_unexplained_ratio),
        ceiling,
    )


def estimate_noise_floor(
    revolution: Revolution, usable_mask: Flags, reference_levels: Floats | None
) -> NoiseFloor:
    """Estimate the noise floor. `reference_levels` are the reference wheel's median levels."""
    low_levels, median_levels, high_levels = _compute_level_quantiles(revolution, usable_mask)
    baseline = _estimate_baseline(revolution, low_levels, median_levels, reference_levels)
    ceiling, entry_length_mm = (
        _estimate_ceiling(revolution, median_levels, high_levels, baseline),
        _measure_entry_length_mm(revolution, median_levels),
    )
    surface_mm = _estimate_surface_mm(revolution, median_levels, entry_length_mm)
    # A back wall that the reference wheel also has is part of the baseline, but is not noise, so
    # the search uses a ceiling without the reference.
    back_walls = find_back_wall_echoes(
        revolution,
        high_levels,
        _estimate_ceiling(
            revolution,
            median_levels,
            high_levels,
            _estimate_baseline(revolution, low_levels, median_levels, None),
        ),
        surface_mm,
    )
    ceiling = _clip_ceiling_at_echoes(
        ceiling, median_levels, median_levels > baseline, revolution.parameters.noise_floor
    )
    dead_zone_rows = max(
        0, round((surface_mm + revolution.recipe.dead_zone_mm) / revolution.row_mm)
    )
    ceiling[:, :dead_zone_rows] *= revolution.parameters.noise_floor.dead_zone_ceiling_ratio
    ceiling[median_levels == 0] = np.inf
    for back_wall in back_walls:
        if back_wall.rows:
            ceiling[back_wall.channel, back_wall.rows.start :] = np.inf
    return NoiseFloor(median_levels, baseline, ceiling, surface_mm, entry_length_mm, back_walls)


def find_saturated_channels(revolution: Revolution, noise_floor: NoiseFloor) -> Flags:
    """Return the [channels] whose noise below the dead zone leaves no headroom for a flaw."""
    dead_zone_mm = revolution.recipe.dead_zone_mm
    first_row = (
        round((max(noise_floor.surface_mm, dead_zone_mm) + dead_zone_mm) / revolution.row_mm) + 1
    )
    ceiling = noise_floor.ceiling_levels[:, first_row:]
    lacks_headroom = (np.isfinite(ceiling) & (ceiling > FULL_SCALE_LEVEL / 1.25)).any(1)
    is_saturated: Flags = lacks_headroom | (noise_floor.entry_echo_length_mm > 2 * dead_zone_mm)
    return is_saturated
