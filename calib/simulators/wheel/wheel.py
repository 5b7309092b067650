"""A simulated wheel under a phased array."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calib.simulators.wheel.probe import SimulatedProbe, compute_gaussian
from calib.simulators.wheel.reflectors import (
    LONG_FLAW_FRACTION,
    SHORT_FLAW_HALF_LENGTH_RANGE_MM,
    Reflector,
    create_plate_holes,
    create_random_flaw,
)
from edge.core.array_types import Floats, Pixels
from edge.core.image_codec import cv2
from edge.core.messages import AScans
from edge.link.profile import WheelProfile
from edge.wheel.bscan.rendering import FULL_SCALE_LEVEL, RIM_CRACK, SURFACE
from edge.wheel.recipe import Recipe

AMPLIFIER_NOISE_LEVEL = 6.0  # The peak amplitude, in screen levels.
DRY_COUPLING_FACTOR = 0.06
HOLE_DEPTH_RANGE_MM = (84.0, 108.0)
CLUSTER_FRACTION, PERIODIC_FLAW_FRACTION, HOLE_CRACK_FRACTION = 0.12, 0.04, 0.4
REFERENCE_SNR_DB = 14.0
DRAWS_PER_RANDOM_WORD = 4


class InterferenceBurst(NamedTuple):
    """Electrical interference, on all channels at once."""

    first_step: int
    step_count: int
    first_sample: int
    sample_count: int
    amplitude: float


@cache
def _create_rayleigh_table(step_count: int, sample_count: int) -> Floats:
    """Return a lookup table from uniform 16-bit integers to Rayleigh-distributed grain noise.

    After upsampling by `step_count` and `sample_count`, the noise has a 99th percentile of 1. That
    is the peak grain noise (the top of the grass) that an inspector reads.
    """
    table = np.sqrt(-np.log((np.arange(65536) + 0.5) / 65536)).astype(np.float32)
    field = table[np.random.default_rng(0).integers(0, 65536, (256, 256))]
    table /= np.percentile(cv2.resize(field, None, fx=sample_count, fy=step_count), 99)
    return table


class SimulatedWheel:
    """Generates the A-scans of a wheel with the given flaws.

    The model includes an interface echo with a varying water path and ringing, grain noise,
    attenuation with depth, plate holes, electrical bursts, and a back wall with multiples if the
    recipe has one.
    """

    def __init__(
        self,
        profile: WheelProfile,
        recipe: Recipe,
        rng: np.random.Generator,
        flaws: Sequence[Reflector] = (),
        dry_channels: Sequence[int] = (),
        probe: SimulatedProbe | None = None,
    ) -> None:
        self.profile = profile
        self.recipe = recipe
        self.flaws = tuple(flaws)
        self._dry_channels = dry_channels
        self.probe = probe = probe or SimulatedProbe.create_default(profile)
        self.step_count, self._rng = recipe.get_step_count(profile), rng
        self.circumference_mm = self.step_count * profile.step_mm
        self._seed = int(rng.integers(1 << 62))
        self._grain_samples = max(1, round(probe.pulse_half_width_mm / profile.sample_mm))
        # The samples of the longest water path come first, followed by those in steel.
        self._water_sample_count = math.ceil(
            (probe.water_path_mm.max() + probe.water_path_variation_mm) / profile.sample_mm
        )
        samples_per_word = self._grain_samples * DRAWS_PER_RANDOM_WORD
        sample_count = (
            math.ceil((self._water_sample_count + profile.samples) / samples_per_word)
            * samples_per_word
        )
        self._depth_mm = (
            np.arange(sample_count) - self._water_sample_count + 0.5
        ) * profile.sample_mm
        self._attenuation = np.exp(-self._depth_mm.clip(0) / rng.uniform(100, 900))
        self._grass_level = probe.grass_level * 10 ** (rng.uniform(-1.5, 1.5) / 20)
        self._peak_noise = np.maximum(
            self._grass_level * self._attenuation * (self._depth_mm > 0), AMPLIFIER_NOISE_LEVEL
        )
        self._noise_level = self._peak_noise + probe.compute_interface_echo(
            self._depth_mm, include_ripple=False
        )
        self._back_wall_echo = self._compute_back_wall_echo(rng.uniform(5, 40))
        self._modulation_parameters = (
            rng.uniform(0, 2 * np.pi, (2, 2, 1)),
            rng.integers(1, (25, 25, 3, 12)),
        )
        self.max_depth_mm = (
            recipe.back_wall_mm or profile.range_mm - self._water_sample_count * profile.sample_mm
        )
        min_depth_mm, max_depth_mm = np.minimum(HOLE_DEPTH_RANGE_MM, self.max_depth_mm - 12)
        hole_depth_mm = recipe.hole_depth_mm or rng.uniform(min_depth_mm, max_depth_mm)
        self.holes = create_plate_holes(
            recipe.plate_holes, hole_depth_mm, profile.channels, self.circumference_mm, rng
        )
        self.bursts = [
            InterferenceBurst(
                first_step=int(rng.integers(self.step_count)),
                step_count=int(rng.integers(1, 3)),
                first_sample=int(rng.integers(profile.samples)),
                sample_count=int(np.exp(rng.uniform(1.5, 6.2))),
                amplitude=rng.uniform(50, 255),
            )
            for _ in range(rng.poisson(rng.choice([0.5, 6, 25])))
        ]

    def _compute_back_wall_echo(self, noise_ratio: float) -> Floats:
        """Return the back-wall echo and its multiples, at unit gain."""
        echo_level: Floats = np.zeros_like(self._depth_mm)
        if back_wall_mm := self.recipe.back_wall_mm:
            for bounce in range(1, 4):
                shape = compute_gaussian(
                    self._depth_mm - bounce * back_wall_mm, self.probe.pulse_half_width_mm
                )
                echo_level += self._peak_noise * noise_ratio * 0.4 ** (bounce - 1) * shape
        return echo_level

    def add_random_flaw(
        self, snr_db: float | None = None, long_flaw_fraction: float = LONG_FLAW_FRACTION
    ) -> None:
        """Add one flaw at a random position, with a random SNR unless `snr_db` is given."""
        rng = self._rng
        flaw = create_random_flaw(
            self.profile.channels, self.circumference_mm, self.max_depth_mm, rng, long_flaw_fraction
        )
        is_short = flaw.half_length_mm <= SHORT_FLAW_HALF_LENGTH_RANGE_MM[1]
        if (
            flaw.name == RIM_CRACK
            and is_short
            and self.holes
            and rng.random() < HOLE_CRACK_FRACTION
        ):
            # The crack grows from this hole towards the rim.
            hole = self.holes[int(rng.integers(len(self.holes)))]
            channel = round(hole.channel + hole.half_width_channels * rng.uniform(-1, 1))
            flaw = replace(
                flaw,
                position_mm=(hole.position_mm + rng.uniform(-30, 30)) % self.circumference_mm,
                depth_mm=hole.depth_mm - rng.uniform(7, 16),
                channel=int(np.clip(channel, 0, self.profile.channels - 1)),
            )
        self.flaws += (flaw if snr_db is None else replace(flaw, snr_db=snr_db),)

    def add_flaw_copies(self) -> None:
        """At random, extend the last flaw to a cluster, or repeat it once per plate hole."""
        rng, flaw, random_value = self._rng, self.flaws[-1], self._rng.random()
        if flaw.half_length_mm > SHORT_FLAW_HALF_LENGTH_RANGE_MM[1]:
            return
        if random_value < PERIODIC_FLAW_FRACTION and self.holes:
            positions_mm = flaw.position_mm + np.arange(
                1, len(self.holes)
            ) * self.circumference_mm / len(self.holes)
        elif random_value > 1 - CLUSTER_FRACTION:
            gaps_mm = 2 * flaw.half_length_mm + rng.uniform(8, 60, rng.integers(1, 5))
            positions_mm = flaw.position_mm + gaps_mm.cumsum()
        else:
            return
        self.flaws += tuple(
            replace(flaw, position_mm=position_mm % self.circumference_mm)
            for position_mm in positions_mm.tolist()
        )

    def get_noise_level(self, channel: int, depth_mm: Floats | float) -> Floats:
        """Return the peak grain noise plus the interface echo's ringing, at `depth_mm`."""
        noise: Floats = self.probe.gain[channel] * np.interp(
            depth_mm, self._depth_mm, self._noise_level
        )
        return noise

    def get_peak_level(self, reflector: Reflector, channel: int) -> float:
        """Return the reflector's peak in screen levels, which can exceed full scale."""
        noise = self.get_noise_level(channel, reflector.depth_mm)
        return float(noise * 10 ** (reflector.get_channel_snr_db(channel) / 20))

    def _generate_grain_noise(self, channel: int, first_grain: int, grain_count: int) -> Floats:
        """Return [grain_count, depth grains] of noise, which is deterministic per position."""
        grains_per_revolution = math.ceil(self.step_count / self.probe.grain_steps)
        words_per_row = len(self._depth_mm) // self._grain_samples // DRAWS_PER_RANDOM_WORD
        parts = []
        while grain_count:
            stream = np.random.PCG64([self._seed, channel]).advance(
                first_grain % grains_per_revolution * words_per_row
            )
            row_count = min(
                grain_count, grains_per_revolution - first_grain % grains_per_revolution
            )
            parts.append(stream.random_raw((row_count, words_per_row)).view(np.uint16))
            first_grain, grain_count = first_grain + row_count, grain_count - row_count
        return _create_rayleigh_table(self.probe.grain_steps, self._grain_samples).take(
            np.vstack(parts)
        )

    def _compute_modulation(self, modulation_index: int, steps: Floats) -> Floats:
        """Return values from -1 to 1, with a period of one revolution."""
        phases = self._modulation_parameters[0][modulation_index]
        harmonics = self._modulation_parameters[1].reshape(2, 2, 1)[modulation_index]
        modulation: Floats = np.sin(steps * 2 * np.pi / self.step_count * harmonics + phases).mean(
            0
        )
        return modulation

    def _generate_background(self, channel: int, first_step: int, step_count: int) -> Pixels:
        """Return [step_count, depths] of noise and static echoes, before the water path shift."""
        probe, grain_steps = self.probe, self.probe.grain_steps
        first_grain, skipped_steps = divmod(first_step % self.step_count - grain_steps, grain_steps)
        grain_count = math.ceil((step_count + skipped_steps) / grain_steps) + 2
        coupling_factor = DRY_COUPLING_FACTOR if channel in self._dry_channels else 1
        field = self._generate_grain_noise(channel, first_grain, grain_count)
        field *= (
            probe.gain[channel] * coupling_factor * self._peak_noise[:: self._grain_samples]
        ).astype(np.float32)
        field *= (
            1
            + 0.1
            * self._compute_modulation(
                0, grain_steps * (first_grain + np.arange(grain_count, dtype=float))
            )
        )[:, None]
        scan = cv2.resize(
            cv2.convertScaleAbs(field), (len(self._depth_mm), grain_count * grain_steps)
        )
        static_echoes = probe.gain[channel] * (
            probe.compute_interface_echo(self._depth_mm) + self._back_wall_echo * coupling_factor
        )
        static_a_scan = np.minimum(static_echoes, FULL_SCALE_LEVEL).astype(np.uint8)
        scan = scan[grain_steps + skipped_steps :][:step_count]
        return np.asarray(cv2.add(scan, cv2.repeat(static_a_scan[None], step_count, 1)), np.uint8)

    def generate_b_scan(self, channel: int, first_step: int, step_count: int) -> Pixels:
        """Return [step_count, samples] of one channel."""
        scan = self._generate_background(channel, first_step, step_count)
        for reflector in () if channel in self._dry_channels else (*self.flaws, *self.holes):
            if reflector.get_channel_snr_db(channel) > -12:
                self._add_reflector_echo(scan, reflector, channel, first_step)
        water_mm = self.get_water_path_mm(channel, first_step + np.arange(step_count, dtype=float))
        start = self._water_sample_count - np.round(water_mm / self.profile.sample_mm).astype(int)
        scan = np.asarray(
            sliding_window_view(scan, self.profile.samples, 1)[np.arange(step_count), start]
        )
        for step, width, sample, length, amplitude in self.bursts:
            if (burst_row := (step - first_step) % self.step_count) < step_count:
                burst_region = scan[burst_row : burst_row + width, sample : sample + length]
                levels = amplitude * self._rng.uniform(0.5, 1, burst_region.shape)
                np.maximum(burst_region, levels.astype(np.uint8), out=burst_region)
        return scan

    def get_water_path_mm(self, channel: int, steps: Floats) -> Floats:
        """Return the delay of the interface echo, as the equivalent path in steel."""
        path_mm: Floats = self.probe.water_path_mm[
            channel
        ] + self.probe.water_path_variation_mm * self._compute_modulation(1, steps)
        return path_mm

    def get_circumferential_offset_mm(self, reflector: Reflector, step: Floats | float) -> Floats:
        """Return the shortest signed distance from `reflector` to `step`."""
        half_circumference_mm = self.circumference_mm / 2
        offset_mm: Floats = np.asarray(step) * self.profile.step_mm - reflector.position_mm
        return (offset_mm + half_circumference_mm) % self.circumference_mm - half_circumference_mm

    def _add_reflector_echo(
        self, scan: Pixels, reflector: Reflector, channel: int, first_step: int
    ) -> None:
        offset_mm = self.get_circumferential_offset_mm(
            reflector, first_step + np.arange(len(scan), dtype=float)
        )
        steps = np.flatnonzero(abs(offset_mm) < reflector.echo_radius_mm)
        if not len(steps):
            return
        offset_mm = offset_mm[steps, None]
        ridge_mm = reflector.compute_ridge_depth_mm(offset_mm, self.circumference_mm)
        rows = slice(*np.searchsorted(self._depth_mm, (ridge_mm.min() - 5, ridge_mm.max() + 5)))
        if rows.start == rows.stop:
            return
        envelope = reflector.compute_envelope(offset_mm)
        peak = self.get_peak_level(reflector, channel)
        shape = envelope * compute_gaussian(
            self._depth_mm[rows] - ridge_mm, reflector.half_thickness_mm
        )
        background = scan[steps, rows].astype(float)
        # Echo and noise add in power, and `snr_db` refers to their sum.
        echo_level = math.sqrt(
            max(peak**2 - np.mean(background[shape >= 0.5 * shape.max()] ** 2), peak**2 / 4)
        )
        scan[steps, rows] = np.minimum(np.hypot(background, echo_level * shape), FULL_SCALE_LEVEL)
        if reflector.name == SURFACE:  # A surface flaw scatters the interface echo.
            interface_rows = slice(0, int(np.searchsorted(self._depth_mm, 2)))
            scan[steps, interface_rows] = scan[steps, interface_rows] * (
                1 - min(0.3, peak / 800) * envelope
            )
        if back_wall_mm := self.recipe.back_wall_mm:  # Every reflector shadows the back wall.
            back_wall_rows = slice(int(np.searchsorted(self._depth_mm, back_wall_mm - 3)), None)
            shadow_fraction = np.clip(reflector.get_channel_snr_db(channel) / 30, 0, 0.8) * envelope
            scan[steps, back_wall_rows] = scan[steps, back_wall_rows] * (1 - shadow_fraction)

    def generate_a_scans(self, revolutions: float = 1, block_size: int = 32) -> Iterator[AScans]:
        """Yield the A-scans of `revolutions`, which may be fractional, in blocks of steps."""
        total_steps = round(self.step_count * revolutions)
        for first_step in range(0, total_steps, 16 * block_size):
            step_count = min(16 * block_size, total_steps - first_step)
            scans = np.stack(
                [
                    self.generate_b_scan(channel, first_step, step_count)
                    for channel in range(self.profile.channels)
                ],
                1,
            )
            for start in range(0, step_count, block_size):
                yield AScans(first_step + start, 0, scans[start : start + block_size])


def create_random_setup(
    profile: WheelProfile, rng: np.random.Generator
) -> tuple[WheelProfile, Recipe, SimulatedProbe]:
    """Return `profile` with a range of 60 to 300 mm, a random recipe and a random probe."""
    if rng.random() < 0.5:
        profile = profile.model_copy(update={"range_mm": float(round(60 * 5 ** rng.random()))})
    probe = SimulatedProbe.create_random(profile, rng)
    bottom_mm = profile.range_mm - probe.water_path_mm.max() - probe.water_path_variation_mm
    back_wall_mm = round(rng.uniform(0.45, 0.9) * bottom_mm + 5) if rng.random() < 0.5 else None
    has_plate = (back_wall_mm or bottom_mm) > HOLE_DEPTH_RANGE_MM[0] and rng.random() < 0.8
    return profile, Recipe(back_wall_mm=back_wall_mm, plate_holes=6 * has_plate), probe


def create_random_wheel(
    profile: WheelProfile,
    recipe: Recipe,
    seed: Sequence[int],
    flaw_count: int,
    dry_channels: Sequence[int] = (),
    probe: SimulatedProbe | None = None,
) -> SimulatedWheel:
    wheel = SimulatedWheel(
        profile, recipe, np.random.default_rng(seed), dry_channels=dry_channels, probe=probe
    )
    for _ in range(flaw_count):
        wheel.add_random_flaw()
    return wheel


def create_reference_wheel(
    profile: WheelProfile, recipe: Recipe, seed: Sequence[int], probe: SimulatedProbe | None = None
) -> SimulatedWheel:
    """Return the recipe's reference wheel. `seed` sets only its start angle."""
    circumference_mm = recipe.get_step_count(profile) * profile.step_mm
    start_deg = np.random.default_rng(seed).uniform(0, 360)
    flaws = [
        Reflector(
            "internal",
            (reflector.angle_deg + start_deg) % 360 / 360 * circumference_mm,
            reflector.depth_mm,
            profile.channels // 4 if reflector.channel is None else reflector.channel,
            REFERENCE_SNR_DB,
            5,
        )
        for reflector in recipe.reflectors
    ]
    return SimulatedWheel(profile, recipe, np.random.default_rng(recipe.number), flaws, probe=probe)
