"""Motion checks based on the correlation of grain noise.

Grain noise decorrelates within one beam width, and recurs at the same position. It therefore
reveals a stalled wheel, repeated A-scans and a closed revolution. `grass` holds the rows that
contain only grain noise, as [columns, channels, rows].
"""

from __future__ import annotations

import numpy as np

from edge.core.array_types import Flags, Floats, Pixels
from edge.core.image_codec import cv2
from edge.wheel.bscan.rendering import compute_block_means
from edge.wheel.parameters import GrainParameters


def extract_grain_pattern(grass: Pixels, parameters: GrainParameters) -> Floats:
    """Return the grain of sampled channels, with reflectors masked and unit norm per column."""
    grain = grass[:, :: max(1, grass.shape[1] // parameters.sampled_channel_count)].astype(
        np.float32
    )
    reflector_mask = (
        grain > parameters.max_grain_to_mean_ratio * grain.mean(2, keepdims=True)
    ).reshape(-1, grain.shape[2])
    dilated_mask = cv2.dilate(
        reflector_mask.view(np.uint8),
        np.ones((1, 2 * parameters.reflector_flank_rows + 1), np.uint8),
    )
    if grain.shape[2] > 2:
        grain = np.gradient(grain, axis=2)  # removes the attenuation with depth
    grain *= dilated_mask.reshape(grain.shape) == 0
    normalised: Floats = grain / np.maximum(np.linalg.norm(grain, axis=2, keepdims=True), 1e-6)
    return normalised


def _match_at_lag(pattern: Floats, lag: int, parameters: GrainParameters) -> Flags:
    """Return the [blocks] whose grain recurs at `lag` on most channels, which no flaw causes."""
    correlation = compute_block_means(np.einsum("ncr,ncr->nc", pattern, np.roll(pattern, -lag, 0)))
    is_match: Flags = np.quantile(correlation, 0.2, 1) > parameters.min_match_correlation
    return is_match


def detect_stall(pattern: Floats, column_mm: float, parameters: GrainParameters) -> Flags:
    """Return the [blocks] in which the wheel stalls, including one on either side."""
    is_match = _match_at_lag(
        pattern, max(1, round(parameters.decorrelation_distance_mm / column_mm)), parameters
    )
    return is_match | np.roll(is_match, 1) | np.roll(is_match, -1)


def detect_repeated_data(pattern: Floats, column_mm: float, parameters: GrainParameters) -> Flags:
    """Return the [blocks] that recur at one lag, found by autocorrelation, even with noise."""
    flat = pattern[:, :: max(1, pattern.shape[1] // 4)]
    spectrum = np.fft.rfft(flat.reshape(len(flat), -1), axis=0)
    correlation = np.fft.irfft((abs(spectrum) ** 2).sum(1), len(flat)) / len(flat) / flat.shape[1]
    min_lag = round(parameters.decorrelation_distance_mm / column_mm)
    correlation = correlation[min_lag : len(flat) // 2 + 1]
    lag = min_lag + int(correlation.argmax())
    is_match = _match_at_lag(pattern, lag, parameters) | _match_at_lag(pattern, -lag, parameters)
    return is_match & bool(
        correlation.max() - np.median(correlation) > parameters.min_loop_fraction
    )


def detect_duplicate_columns(grass: Pixels) -> Flags:
    """Return the [blocks, channels] in which most columns duplicate another, on any channel."""
    weights = np.random.default_rng(0).integers(1 << 62, size=grass.shape[2], dtype=np.uint64)
    digest = np.einsum("ncr,r->nc", grass, weights, dtype=np.uint64).ravel()
    _, unique_indices, counts = np.unique(digest, return_inverse=True, return_counts=True)
    return (
        compute_block_means((counts[unique_indices] > 1).reshape(grass.shape[:2]).view(np.uint8))
        > 0.5
    )


def detect_frozen_channels(grass: Pixels, parameters: GrainParameters) -> Flags:
    """Return the [channels] whose signal varies much less than that of the others."""
    sample = grass[:: max(1, len(grass) // parameters.spread_sample_columns)].astype(np.float32)
    spread = np.median(sample.std(0) / sample.mean(0).clip(1), 1)
    is_frozen: Flags = spread < parameters.min_spread_fraction * np.median(spread)
    return is_frozen


def matches_grain_pattern(
    first_lap: Pixels, second_lap: Pixels, column_mm: float, parameters: GrainParameters
) -> bool:
    """Return whether two laps start with the same grain, within max_closure_lag_mm."""
    patterns = (
        extract_grain_pattern(first_lap, parameters),
        extract_grain_pattern(second_lap, parameters),
    )
    correlation = np.einsum("acr,bcr->ab", *patterns) / patterns[0].shape[1]
    max_lag = round(parameters.max_closure_lag_mm / column_mm)
    return any(
        correlation.diagonal(lag).mean() > parameters.min_match_correlation
        for lag in range(-max_lag, max_lag + 1)
    )
