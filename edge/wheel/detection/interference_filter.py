"""Removal of electrical interference: bursts on many channels, shorter than a beam width."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats, Pixels
from edge.core.image_codec import cv2
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.sizing import Echo
from edge.wheel.parameters import InterferenceParameters
from edge.wheel.quality.noise_floor import NoiseFloor


def _threshold_above_noise(revolution: Revolution, ceiling: Floats) -> Pixels:
    """Return [columns, sampled channels, rows], with 1 where the signal exceeds the noise."""
    parameters = revolution.parameters.interference
    sampled_channels = slice(
        None, None, max(1, revolution.profile.channels // parameters.sampled_channel_count)
    )
    limit = (parameters.min_burst_ratio * ceiling[sampled_channels]).clip(max=254).astype(np.uint8)
    above_noise: Flags = revolution.columns[:, sampled_channels] > limit
    return above_noise.view(np.uint8)


def _detect_deep_bursts(above_noise: Pixels, parameters: InterferenceParameters) -> Flags:
    """Return the [columns] where many channels exceed the noise over more rows than any echo."""
    kernel = np.ones((1, parameters.deep_burst_rows), np.uint8)
    eroded = cv2.erode(
        above_noise.reshape(-1, above_noise.shape[2]), kernel, borderValue=(0,)
    ).reshape(above_noise.shape)
    is_burst: Flags = eroded.any(2).sum(1) >= parameters.min_channel_fraction * above_noise.shape[1]
    return is_burst


def _detect_multichannel_signal(above_noise: Pixels, parameters: InterferenceParameters) -> Flags:
    """Return the [columns, rows] where many channels exceed the noise at once."""
    kernel = np.ones((1, parameters.channel_skew_rows), np.uint8)
    dilated = cv2.dilate(above_noise.reshape(-1, above_noise.shape[2]), kernel).reshape(
        above_noise.shape
    )
    multichannel_mask: Flags = (
        dilated.sum(1, dtype=np.uint8) >= parameters.min_channel_fraction * above_noise.shape[1]
    )
    return multichannel_mask


def _detect_short_bursts(multichannel_mask: Flags, parameters: InterferenceParameters) -> Flags:
    """Return the [columns, rows] of `multichannel_mask` that are shorter than a reflector."""
    min_columns = parameters.min_reflector_columns
    wrapped = np.pad(
        multichannel_mask.view(np.uint8), ((min_columns, min_columns), (0, 0)), "wrap"
    )[:, None]
    return np.asarray(
        (wrapped > _apply_opening(wrapped, min_columns, 0))[min_columns:-min_columns, 0]
    )


def _apply_opening(columns: Pixels, min_columns: int, slope_rows: int) -> Pixels:
    """Open [columns, channels, rows] morphologically, by `min_columns` along the tread.

    An echo may drift by `slope_rows` in depth.
    """
    kernel = np.ones((1, 2 * slope_rows + 1), np.uint8)
    flat = cv2.dilate(columns.reshape(-1, columns.shape[2]), kernel).reshape(len(columns), -1)
    opened = cv2.morphologyEx(flat, cv2.MORPH_OPEN, np.ones((min_columns, 1), np.uint8))
    return np.asarray(opened, np.uint8).reshape(columns.shape)


def _estimate_from_adjacent_columns(
    columns: Pixels, burst_columns: Flags, multichannel_mask: Flags
) -> Pixels:
    """Return the levels in `burst_columns` that the nearest column on either side confirms.

    A burst is narrower than the beam, so a flaw under it also appears beside it. A level within
    `multichannel_mask` may be another burst, and confirms nothing.
    """
    clean_indices = np.flatnonzero(~burst_columns)
    if not len(clean_indices):
        return np.zeros_like(columns)
    following = np.searchsorted(clean_indices, np.flatnonzero(burst_columns))
    neighbours = clean_indices[np.stack([following - 1, following % len(clean_indices)])]
    adjacent_levels = columns[neighbours] * ~multichannel_mask[neighbours][:, :, None]
    confirmed_levels: Pixels = np.minimum(columns[burst_columns], adjacent_levels.max(0))
    return confirmed_levels


def _suppress_short_signals(
    revolution: Revolution,
    ceiling: Floats,
    burst_columns: Flags,
    min_columns: int,
    rows: slice,
    slope_rows: int,
) -> None:
    """Suppress, in place, signals in `burst_columns` that are shorter than `min_columns`.

    A longer echo retains its peak.
    """
    kernel = np.ones((2 * min_columns + 1, 1), np.uint8)
    wrapped = np.pad(burst_columns, min_columns, "wrap").view(np.uint8)[:, None]
    nearby_columns = np.flatnonzero(cv2.dilate(wrapped, kernel)[min_columns:-min_columns])
    if not len(nearby_columns):
        return
    nearby_columns = np.pad(nearby_columns, min_columns, "wrap")  # wraps around the seam
    is_burst = burst_columns[nearby_columns]
    is_burst[:min_columns] = is_burst[-min_columns:] = False
    region = revolution.columns[..., rows][nearby_columns]
    opened = _apply_opening(region, min_columns, slope_rows)[is_burst]
    peak_ratio = revolution.parameters.interference.max_peak_to_body_ratio
    peak = cv2.convertScaleAbs(opened.reshape(len(opened), -1), alpha=peak_ratio)
    noise_levels = ceiling[:, rows].clip(max=254).astype(np.uint8)
    max_levels = np.where(
        opened > noise_levels,
        peak.reshape(opened.shape),
        _apply_opening(region, min_columns, 0)[is_burst],
    )
    revolution.columns[..., rows][nearby_columns[is_burst]] = np.minimum(
        region[is_burst], max_levels
    )


@dataclass(frozen=True)
class InterferenceBursts:
    column_count: int  # columns with a burst
    mask: Flags  # [columns, rows]
    max_residual_length_mm: float

    def is_residual_echo(self, echo: Echo) -> bool:
        """Return whether `echo` is the residue of a burst.

        A burst between two grain echoes is as long as a reflector, so the filter does not remove
        it.
        """
        if not echo.is_weak or echo.length_mm > self.max_residual_length_mm:
            return False
        columns = (echo.column + np.arange(-1, 2)) % len(self.mask)
        return bool(self.mask[columns, slice(*echo.rows)].any())


def remove_interference(revolution: Revolution, noise_floor: NoiseFloor) -> InterferenceBursts:
    """Remove bursts from `revolution.columns` in place, and return their positions.

    Bursts are also detected behind the back wall.
    """
    parameters = revolution.parameters.interference
    back_wall_ceiling = parameters.behind_back_wall_ceiling_ratio * noise_floor.median_levels + 1
    ceiling = np.where(
        np.isinf(noise_floor.ceiling_levels), back_wall_ceiling, noise_floor.ceiling_levels
    )
    above_noise = _threshold_above_noise(revolution, ceiling)
    deep_burst_columns, multichannel_mask = (
        _detect_deep_bursts(above_noise, parameters),
        _detect_multichannel_signal(above_noise, parameters),
    )
    columns = revolution.columns
    flaw_levels = _estimate_from_adjacent_columns(columns, deep_burst_columns, multichannel_mask)
    _suppress_short_signals(
        revolution, ceiling, deep_burst_columns, parameters.deep_burst_columns, slice(None), 0
    )
    columns[deep_burst_columns] = np.maximum(columns[deep_burst_columns], flaw_levels)
    remaining_mask = (
        _detect_multichannel_signal(_threshold_above_noise(revolution, ceiling), parameters)
        if deep_burst_columns.any()
        else multichannel_mask
    )
    short_burst_mask = _detect_short_bursts(remaining_mask, parameters)
    short_burst_columns = np.asarray(short_burst_mask.any(1))
    min_columns, entry_rows = parameters.min_reflector_columns, parameters.entry_zone_rows
    _suppress_short_signals(
        revolution, ceiling, np.ones_like(deep_burst_columns), min_columns, slice(entry_rows), 0
    )
    if revolution.columns.shape[2] > entry_rows:
        _suppress_short_signals(
            revolution, ceiling, short_burst_columns, min_columns, slice(entry_rows, None), 1
        )
    burst_mask = short_burst_mask | (multichannel_mask & deep_burst_columns[:, None])
    column_count = int(np.count_nonzero(deep_burst_columns | short_burst_columns))
    return InterferenceBursts(column_count, burst_mask, parameters.max_residual_length_mm)
