"""The reflectors and shadows in a section of rail, and the echoes that they produce."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from calib.simulators.rail.geometry import (
    BackWallShadow,
    PlanarReflector,
    PointReflectors,
    ScenePrimitive,
)
from calib.simulators.rail.trolley import TrolleyErrors
from edge.core.array_types import Flags, Floats, Ints
from edge.core.messages import Echoes
from edge.link.profile import RailProfile

NO_OWNER = -1
MAX_DB = 18.0
MAX_PATH_MM = 280.0
APERTURE_MM = 2.5  # The crystal has a finite width, so the beam is not a point near the probe.
MIN_PATH_MM = 4.0  # Nearer echoes are masked by the transmit pulse.
PULSE_LENGTH_US = 2.0  # Two echoes that are closer than this are not resolved.
BASE_GATE_MM = 8.0
UNBOUNDED_RANGE = (-math.inf, math.inf)


@dataclass(frozen=True)
class RailFeature:
    """A flaw or a landmark. Its echoes have its index as their `owner_index`."""

    name: str
    x_mm: float
    max_echo_count: int | None = None  # For a weak flaw, the number of echoes that are kept.
    change: str | None = None  # In aged rail, "new" or "doubled".


@dataclass(frozen=True)
class RawEchoes:
    """Parallel arrays of the echoes at the probes, before the instrument records them."""

    step: Ints
    channel: Ints
    path_mm: Floats
    amplitude_db: Floats
    owner_index: Ints

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, selection: Flags | Ints) -> RawEchoes:
        return RawEchoes(*(column[selection] for column in vars(self).values()))

    @staticmethod
    def concatenate_batches(batches: list[RawEchoes]) -> RawEchoes:
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return RawEchoes(*map(np.concatenate, columns))


class Scene:
    """Collects the reflectors of one section of rail, and simulates the instrument's echoes.

    Even a well-adjusted trolley deviates slightly from its profile in probe angle and offset.
    """

    def __init__(
        self,
        profile: RailProfile,
        rng: np.random.Generator,
        position_mm: Floats,
        trolley_errors: TrolleyErrors | None = None,
        height_mm: float | None = None,
    ) -> None:
        self.trolley_errors = trolley_errors or TrolleyErrors.create_nominal(profile)
        self.profile, self.rng, self.position_mm = profile, rng, position_mm
        self.features: list[RailFeature] = []
        self.primitives: list[ScenePrimitive] = []  # Every reflector and shadow that was added.
        self._point_reflectors: list[Floats] = []
        self._planar_echoes: list[RawEchoes] = []
        channels = profile.channels
        self.height_mm = height_mm or profile.rail_height_mm + rng.uniform(-7, 6)
        self.recording_threshold_db = -6.0 if profile.graded else 0.0
        self.normal_channel = profile.normal_channel_index
        self._direction = np.array([channel.direction or 1 for channel in channels])
        self._skew_cosine = np.cos(np.radians([channel.skew_deg for channel in channels]))
        self._path_mm_us = np.array([channel.path_mm_us for channel in channels])
        nominal_deg = np.array([channel.angle_deg for channel in channels])
        self._angle_rad = np.radians(
            nominal_deg + (nominal_deg > 0) * rng.normal(0, 1.2, len(channels))
        )
        self._beam_spread_rad = np.radians(
            rng.uniform(3.2, 6.5) * rng.uniform(0.85, 1.15, len(channels))
        )
        self._offset_mm = (
            np.array([channel.offset_mm for channel in channels]) + self._sample_offset_errors()
        )
        self.back_wall_db = np.full(len(position_mm), rng.uniform(8, 26))

    def _sample_offset_errors(self) -> Floats:
        """Sample each probe's offset error: usually millimetres, but centimetres in some runs."""
        error_mm = self.rng.normal(0, 3, len(self.profile.channels))
        if self.rng.random() < (0.12 if self.profile.graded else 0.35):
            web_channels = self.find_channels("web")
            error_mm[web_channels] += self._direction[web_channels] * self.rng.uniform(-5, 55)
            head_channels = self.find_channels("head")
            error_mm[head_channels] += self._direction[head_channels] * self.rng.uniform(
                -10, 25, len(head_channels)
            )
        error_mm[self.normal_channel] = 0
        return error_mm + self.trolley_errors.offset_error_mm

    def find_channels(self, role: str, direction: int = 0) -> list[int]:
        return [
            index
            for index, channel in enumerate(self.profile.channels)
            if channel.role.startswith(role) and direction in (0, channel.direction)
        ]

    def get_direction(self, channel: int) -> int:
        return int(self._direction[channel])

    def add_feature(self, feature: RailFeature) -> int:
        self.features.append(feature)
        return len(self.features) - 1

    def add_point_reflectors(
        self,
        channel: int,
        x_mm: ArrayLike,
        depth_mm: ArrayLike,
        peak_db: ArrayLike,
        owner_index: int = NO_OWNER,
        radius_mm: float = 0,
        spread: ArrayLike = 1,
        probe_range_mm: tuple[float, float] = UNBOUNDED_RANGE,
    ) -> None:
        """Add points or cylinders that reflect while the probe is within `probe_range_mm`.

        A reflector that is reached by a reflection is given as its mirror image. A `spread` below 1
        models a smooth face that returns only part of the beam.
        """
        fields = (channel, x_mm, depth_mm, peak_db, owner_index, radius_mm, spread, *probe_range_mm)
        rows = np.empty((len(fields), np.size(x_mm)))
        for row, value in zip(rows, fields, strict=True):
            row[:] = value
        self._point_reflectors.append(rows)
        _, x, depth, peak, _, _, spreads, _, _ = rows
        feature_index = len(self.features) - 1
        self.primitives.append(
            PointReflectors(
                feature_index,
                int(channel),
                x,
                depth,
                peak,
                owner_index,
                radius_mm,
                spreads,
                probe_range_mm,
            )
        )

    def get_probe_positions_mm(self, channel: int, steps: Ints) -> Floats:
        """Return the position of the probe of `channel` at each of `steps`."""
        x_mm: Floats = self.position_mm[steps] + self._offset_mm[channel]
        return x_mm

    def find_steps_between(self, channel: int, from_mm: float, to_mm: float) -> Ints:
        """Return the steps at which the probe of `channel` is between `from_mm` and `to_mm`."""
        ends_mm = np.array([from_mm, to_mm]) - self._offset_mm[channel]
        return np.arange(*np.searchsorted(self.position_mm, ends_mm))

    def add_planar_reflector(
        self,
        channel: int,
        steps: Ints,
        depth_mm: ArrayLike,
        amplitude_db: ArrayLike,
        owner_index: int = NO_OWNER,
    ) -> None:
        """Add echoes at a given range: a planar face under the 0° probe, or probe ringing."""
        path_mm = np.asarray(depth_mm) / self.profile.channels[channel].vertical_component
        received_db = amplitude_db + self.trolley_errors.gain_error_db[channel]
        columns = (
            np.full(len(steps), value) for value in (channel, path_mm, received_db, owner_index)
        )
        self._planar_echoes.append(RawEchoes(steps, *columns))
        x_mm, depths_mm, amplitudes_db = np.broadcast_arrays(
            self.get_probe_positions_mm(channel, steps), depth_mm, amplitude_db
        )
        self.primitives.append(
            PlanarReflector(
                len(self.features) - 1, int(channel), x_mm, depths_mm, amplitudes_db, owner_index
            )
        )

    def add_back_wall_shadow(self, from_mm: float, to_mm: float, loss_db: float = 60) -> None:
        """Attenuate the back-wall echo where an obstacle lies between the 0° probe and the base."""
        steps = self.find_steps_between(self.normal_channel, from_mm - 6, to_mm + 6)
        self.primitives.append(
            BackWallShadow(len(self.features) - 1, np.array([from_mm, to_mm]), loss_db)
        )
        x_mm = self.get_probe_positions_mm(self.normal_channel, steps)
        inside_mm = np.minimum(x_mm - from_mm, to_mm - x_mm)
        self.back_wall_db[steps] -= loss_db * np.clip((inside_mm + 6) / 12, 0, 1) ** 2

    def generate_smooth_noise(self, count: int, correlation_length_mm: float) -> Floats:
        """Return `count` values of interpolated Gaussian noise, one per step, of unit scale."""
        knots = self.rng.normal(size=int(count * self.profile.step_mm / correlation_length_mm) + 2)
        return np.interp(np.linspace(0, len(knots) - 1, count), np.arange(len(knots)), knots)

    def _simulate_point_echoes(self) -> RawEchoes:
        """Sweep each beam over its point reflectors, and return the echoes."""
        (
            channel_values,
            x_mm,
            depth_mm,
            peak_db,
            owner_index,
            radius_mm,
            spread,
            min_probe_mm,
            max_probe_mm,
        ) = np.hstack(self._point_reflectors)
        channel = channel_values.astype(int)
        peak_db = peak_db + self.trolley_errors.gain_error_db[channel]
        angle_rad, direction = self._angle_rad[channel], self._direction[channel]
        beam_width_rad = np.hypot(
            self._beam_spread_rad[channel] * spread, APERTURE_MM * np.cos(angle_rad) ** 2 / depth_mm
        )
        max_off_axis_rad = beam_width_rad * np.sqrt(
            np.maximum(peak_db + 2 - self.recording_threshold_db, 0) / 6
        )
        beam_edges_rad = np.clip(angle_rad + np.outer((-1, 1), max_off_axis_rad), -1.4, 1.4)
        probe_limits_mm = np.sort(
            x_mm - direction * depth_mm * np.tan(beam_edges_rad) * self._skew_cosine[channel],
            axis=0,
        )
        start, stop = np.searchsorted(
            self.position_mm,
            np.clip(probe_limits_mm, min_probe_mm, max_probe_mm) - self._offset_mm[channel],
        )
        step_counts = stop - start
        reflector_index = np.repeat(np.arange(len(x_mm)), step_counts)
        step = np.arange(len(reflector_index)) - np.repeat(
            step_counts.cumsum() - step_counts - start, step_counts
        )
        echo_channel = channel[reflector_index]
        forward_distance_mm = (
            x_mm[reflector_index] - self.position_mm[step] - self._offset_mm[echo_channel]
        ) * direction[reflector_index]
        forward_distance_mm /= self._skew_cosine[echo_channel]
        off_axis = (
            np.arctan2(forward_distance_mm, depth_mm[reflector_index]) - angle_rad[reflector_index]
        ) / beam_width_rad[reflector_index]
        path_mm = (
            np.hypot(forward_distance_mm, depth_mm[reflector_index]) - radius_mm[reflector_index]
        )
        return RawEchoes(
            step,
            echo_channel,
            path_mm,
            peak_db[reflector_index] - 6 * off_axis**2,
            owner_index[reflector_index].astype(int),
        )

    def simulate_echoes(self) -> tuple[Echoes, Ints]:
        """Return the recorded echoes, and the index of the feature that produced each one."""
        rng, steps = self.rng, np.arange(len(self.position_mm))
        back_wall_depth_mm = (
            self.height_mm
            + self.generate_smooth_noise(len(steps), 900)
            + 0.4 * self.generate_smooth_noise(len(steps), 40)
        )
        self.add_planar_reflector(
            self.normal_channel,
            steps,
            back_wall_depth_mm,
            self.back_wall_db - self.trolley_errors.gain_error_db[self.normal_channel],
        )
        raw_echoes = RawEchoes.concatenate_batches(
            [self._simulate_point_echoes(), *self._planar_echoes, self._generate_spikes()]
        )
        raw_echoes = raw_echoes[raw_echoes.amplitude_db > self.recording_threshold_db - 4]
        raw_echoes = replace(
            raw_echoes, amplitude_db=raw_echoes.amplitude_db + rng.normal(0, 0.8, len(raw_echoes))
        )
        raw_echoes = raw_echoes[self._compute_recorded_mask(raw_echoes)]
        time_us = self._quantise_echo_times(raw_echoes.channel, raw_echoes.path_mm)
        kept_indices = _find_resolved_indices(raw_echoes, time_us)
        if self.trolley_errors.echo_selection != "all":
            kept_indices = kept_indices[self._select_one_echo_per_pulse(raw_echoes[kept_indices])]
        kept_indices = kept_indices[self._limit_weak_flaw_echoes(raw_echoes[kept_indices])]
        raw_echoes, time_us = raw_echoes[kept_indices], time_us[kept_indices]
        quantised_db = np.clip(
            2 * np.round(raw_echoes.amplitude_db / 2), self.recording_threshold_db, MAX_DB
        )
        amplitude_db = quantised_db if self.profile.graded else np.full(len(quantised_db), np.nan)
        echoes = Echoes(
            self.position_mm, raw_echoes.step, raw_echoes.channel, time_us, amplitude_db
        )
        return echoes, raw_echoes.owner_index

    def _generate_spikes(self) -> RawEchoes:
        """Return electrical spikes with uniformly random channel, range and amplitude."""
        rng, step_count = self.rng, len(self.position_mm)
        count = round(self.trolley_errors.spikes_per_step * step_count)
        return RawEchoes(
            rng.integers(step_count, size=count),
            rng.integers(len(self.profile.channels), size=count),
            rng.uniform(MIN_PATH_MM, MAX_PATH_MM, count),
            rng.uniform(self.recording_threshold_db, MAX_DB, count),
            np.full(count, NO_OWNER),
        )

    def _select_one_echo_per_pulse(self, raw_echoes: RawEchoes) -> Ints:
        """Return the first or the strongest echo of each pulse and gate, as indices.

        The back wall has a separate gate.
        """
        in_back_wall_gate = (raw_echoes.channel == self.normal_channel) & (
            raw_echoes.path_mm > self.height_mm - BASE_GATE_MM
        )
        gate = (
            raw_echoes.step * len(self.profile.channels) + raw_echoes.channel
        ) * 2 + in_back_wall_gate
        order = np.lexsort(
            (
                raw_echoes.path_mm
                if self.trolley_errors.echo_selection == "first"
                else -raw_echoes.amplitude_db,
                gate,
            )
        )
        kept_indices: Ints = order[np.diff(gate[order], prepend=-1) > 0]
        return kept_indices

    def _list_weak_flaw_indices(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.max_echo_count]

    def _compute_recorded_mask(self, raw_echoes: RawEchoes) -> Flags:
        """Mask the echoes that are above the threshold, inside the gate and not dropped.

        The echoes of a weak flaw are never dropped, so that it keeps its echo count.
        """
        rng = self.rng
        is_weak_flaw = np.isin(raw_echoes.owner_index, self._list_weak_flaw_indices())
        in_gate = (raw_echoes.path_mm > MIN_PATH_MM) & (raw_echoes.path_mm < MAX_PATH_MM)
        dropped = rng.random(len(raw_echoes)) < rng.choice([0, 0.01, 0.06])
        if rng.random() < 0.08:  # Some instruments use every tenth pulse for another purpose.
            dropped |= (raw_echoes.step % 10 == 0) & (raw_echoes.channel == self.normal_channel)
        recorded: Flags = (
            (raw_echoes.amplitude_db >= self.recording_threshold_db - 1)
            & in_gate
            & (is_weak_flaw | ~dropped)
        )
        return recorded

    def _limit_weak_flaw_echoes(self, raw_echoes: RawEchoes) -> Flags:
        """Return a mask that keeps the `max_echo_count` strongest echoes of each weak flaw."""
        keep_mask = np.ones(len(raw_echoes), bool)
        for owner_index in self._list_weak_flaw_indices():
            echo_indices = np.flatnonzero(raw_echoes.owner_index == owner_index)
            strongest_first = echo_indices[np.argsort(-raw_echoes.amplitude_db[echo_indices])]
            keep_mask[strongest_first[self.features[owner_index].max_echo_count :]] = False
        return keep_mask

    def _quantise_echo_times(self, channel: Ints, path_mm: Floats) -> Floats:
        """Return round-trip times in instrument ticks of 1 µs, or 1/3 µs on the 0° channel."""
        tick_us = np.where(channel == self.normal_channel, 1 / 3, 1)
        time_us = (
            path_mm / self._path_mm_us[channel] + self.rng.normal(0, 0.25, len(path_mm)) * tick_us
        )
        quantised_us: Floats = np.round(np.round(time_us / tick_us) * tick_us, 2)
        return quantised_us


def _find_resolved_indices(raw_echoes: RawEchoes, time_us: Floats) -> Ints:
    """Return the index of the strongest echo in each pulse-length time slot, in step order."""
    # These upper bounds pack the fields into one sort key.
    max_channels, max_pulses, db_span = 64, 256, 256
    time_slot = (
        raw_echoes.step * max_channels + raw_echoes.channel
    ) * max_pulses + time_us // PULSE_LENGTH_US
    order = np.argsort(time_slot - raw_echoes.amplitude_db / db_span, kind="stable")
    strongest: Ints = order[np.diff(time_slot[order], prepend=-1) > 0]
    return strongest
