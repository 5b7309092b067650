"""A simulated phased array: the parameters that are constant across the wheels of a cell."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edge.core.array_types import Floats
from edge.link.profile import WheelProfile

# The fraction of instruments that start each A-scan at its interface echo.
INTERFACE_TRIGGER_FRACTION = 0.15
RINGING_REFERENCE_DEPTH_MM = 5.0


def compute_gaussian(distance: Floats | float, half_width: float) -> Floats:
    """Return a Gaussian with a peak of 1, which is 0.5 at `half_width`."""
    return np.exp2(-np.square(np.divide(distance, half_width)))


@dataclass(frozen=True)
class SimulatedProbe:
    """Probe parameters. Amplitudes are in screen levels, where 255 is full scale."""

    gain: Floats  # [channels]
    grass_level: float  # The peak grain noise just below the surface of a typical wheel.
    interface_echo_level: float
    pulse_half_width_mm: float  # The half width at half maximum of an echo.
    # The fast and the slow component, at RINGING_REFERENCE_DEPTH_MM.
    ringing_levels: tuple[float, float]
    ringing_decay_mm: tuple[float, float]  # The 1/e decay length of each component.
    ripple: tuple[float, float]  # The fraction of the ringing amplitude, and the period in mm.
    water_path_mm: Floats  # [channels], as the equivalent path in steel
    water_path_variation_mm: float
    grain_steps: int

    @staticmethod
    def create_random(profile: WheelProfile, rng: np.random.Generator) -> SimulatedProbe:
        grass_level, ringing = np.exp(rng.uniform(np.log([12, 6]), np.log([40, 70])))
        water_mm = rng.uniform(0.05, 0.12) * profile.range_mm + 1
        variation_mm = rng.uniform(0.2, 1) * (water_mm - 3.5)
        slant_mm = np.linspace(0, rng.uniform(0, 3), profile.channels)
        has_water_path = rng.random() >= INTERFACE_TRIGGER_FRACTION
        return SimulatedProbe(
            gain=10 ** (rng.normal(0, rng.uniform(0.5, 2), profile.channels).clip(-4, 4) / 20),
            grass_level=grass_level,
            interface_echo_level=float(np.exp(rng.uniform(np.log(250), np.log(3000)))),
            pulse_half_width_mm=rng.uniform(0.7, 1.4),
            ringing_levels=(0.75 * ringing, rng.uniform(0, 0.3) * ringing),
            ringing_decay_mm=(rng.uniform(1.6, 3), rng.uniform(6, 14)),
            ripple=(rng.uniform(0, 0.6), rng.uniform(1, 2)),
            water_path_mm=(water_mm + slant_mm) * has_water_path,
            water_path_variation_mm=variation_mm * has_water_path,
            grain_steps=int(rng.choice([2, 2, 4])),
        )

    @staticmethod
    def create_default(profile: WheelProfile) -> SimulatedProbe:
        """Return the probe that the demo and the guides use."""
        return replace(
            SimulatedProbe.create_random(profile, np.random.default_rng(0)), grass_level=24
        )

    def apply_gain(self, gain_db: float) -> SimulatedProbe:
        return replace(self, gain=self.gain * 10 ** (gain_db / 20))

    def compute_interface_echo(self, depth_mm: Floats, include_ripple: bool = True) -> Floats:
        """Return the interface echo and its ringing at `depth_mm`, at unit gain."""
        below_mm = depth_mm.clip(0) - RINGING_REFERENCE_DEPTH_MM
        parts = zip(self.ringing_levels, self.ringing_decay_mm, strict=True)
        ringing = sum(level * np.exp(-below_mm / decay_mm) for level, decay_mm in parts)
        ripple_fraction, period_mm = self.ripple
        ringing *= 1 - include_ripple * ripple_fraction * np.sin(np.pi * depth_mm / period_mm) ** 2
        interface_echo = self.interface_echo_level * compute_gaussian(
            depth_mm, self.pulse_half_width_mm
        )
        echo_level: Floats = np.maximum(
            interface_echo, np.minimum(ringing, self.interface_echo_level / 2) * (depth_mm > 0)
        )
        return echo_level
