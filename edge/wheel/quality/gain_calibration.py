"""Gain calibration from a reference wheel: by depth, by channel, and the drop since the check."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.persistent_state import PersistentState
from edge.wheel.bscan.rendering import FULL_SCALE_LEVEL, SATURATION_LEVEL, compute_block_means
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.quality.noise_floor import NoiseFloor
from edge.wheel.quality.signal_checks import get_grass_rows


def convert_to_db(ratio: Floats | float) -> Floats:
    return np.asarray(20 * np.log10(np.maximum(ratio, 1e-3)))


class Calibration(PersistentState):
    """A distance-amplitude curve and channel gains. Amplitudes are in screen levels."""

    depths_mm: list[float]  # of the reflectors, ascending
    heights: list[float]  # their peak levels, normalised to the median channel's gain
    channel_db: list[float]  # gain relative to the median channel
    steady_hex: str  # the reference wheel's median levels [channels, rows], as hexadecimal
    stated_gain_db: float | None = None

    @cached_property
    def median_levels(self) -> Floats:
        levels = np.frombuffer(bytes.fromhex(self.steady_hex), np.uint8)
        return levels.reshape(len(self.channel_db), -1).astype(np.float32)

    def compute_amplitude_db(self, level: float, depth_mm: float, channel: int) -> float:
        """Return `level` in dB relative to a reference reflector at that depth and channel."""
        reference_db = np.interp(depth_mm, self.depths_mm, convert_to_db(np.array(self.heights)))
        return float(convert_to_db(level) - reference_db - self.channel_db[channel])

    def find_noisy_channels(self, revolution: Revolution, noise_floor: NoiseFloor) -> Flags:
        """Return the [channels] whose noise could hide a flaw of 0 dB."""
        rows = get_grass_rows(revolution)
        ceilings, depth_mm = (
            np.median(noise_floor.ceiling_levels[:, rows], 1),
            (rows.start + rows.stop) / 2 * revolution.row_mm,
        )
        ratio = revolution.parameters.gain.min_reference_to_noise_ratio
        return np.array(
            [
                self.compute_amplitude_db(ratio * ceiling, depth_mm, channel) > 0
                for channel, ceiling in enumerate(ceilings)
            ]
        )

    def estimate_gain_drop_db(self, revolution: Revolution, stated_gain_db: float | None) -> Floats:
        """Return the gain drop since the reference check, as [blocks, channels].

        The entry echo and its ringing measure it, because they depend only on the probe. Grass
        depends on the wheel, but reveals sound that fails to enter the steel.
        """
        parameters = revolution.parameters.gain
        reference_levels, rows = (
            self.median_levels[:, : parameters.ringing_rows],
            get_grass_rows(revolution),
        )
        current_levels = compute_block_means(revolution.columns[..., : parameters.ringing_rows])
        grass = np.median(self.median_levels[:, rows], 1, keepdims=True)
        # A saturated reference level gives only a lower bound on the drop.
        is_measurable = (
            (reference_levels >= parameters.min_ringing_to_grass_ratio * grass)
            & (reference_levels < SATURATION_LEVEL)
            & (reference_levels > 0)
        )
        on_flank = np.pad(reference_levels, ((0, 0), (1, 0)), "edge")[:, :-1] > 3 * reference_levels
        is_measurable &= ~on_flank | ~(is_measurable & ~on_flank).any(1, keepdims=True)
        drop_db = convert_to_db(
            (reference_levels * is_measurable).sum(1).clip(1)
            / (current_levels * is_measurable).sum(2).clip(1)
        )
        peak_db = convert_to_db(reference_levels.max(1).clip(1) / current_levels.max(2).clip(1))
        grass_db = convert_to_db(
            grass[:, 0].clip(1)
            / compute_block_means(revolution.columns[..., rows]).mean(2).clip(0.1)
        )
        drop_db = np.maximum(np.where(is_measurable.any(1), drop_db, grass_db), peak_db)
        drop_db = np.maximum(drop_db, grass_db - parameters.grass_variation_db)
        if self.stated_gain_db is not None and stated_gain_db is not None:
            drop_db = np.maximum(drop_db, self.stated_gain_db - stated_gain_db)
        return np.asarray(drop_db)


def estimate_channel_gain_db(revolution: Revolution, noise_floor: NoiseFloor) -> Floats:
    """Return each channel's gain relative to the median, from its grass, which is uniform."""
    grass = noise_floor.baseline_levels[:, get_grass_rows(revolution)].mean(1)
    limit_db = revolution.parameters.gain.max_channel_correction_db
    return convert_to_db(grass / max(float(np.median(grass)), 1)).clip(-limit_db, limit_db)


def convert_fsh_to_db(level: float, percent: float) -> float:
    return 20 * math.log10(max(level, 1) / FULL_SCALE_LEVEL * 100 / percent)
