"""Perturb real recordings with gain changes, noise, offset errors and probe faults."""

import csv
from dataclasses import replace
from functools import cache

import numpy as np

from calib.simulators.rail.motion import select_steps
from edge.core.messages import Echoes
from edge.files.reader import read_file
from edge.link.profile import LONGITUDINAL_MM_US, load_profile
from testkit.rail_builders import AVICON_PROFILE, drop_echoes, load_excerpt, shift_positions

RECORDING_LEVEL_DB, MAX_AMPLITUDE_DB = -6, 18  # the amplitude range of an Avicon-31
ANGLE_PROBES = range(1, len(AVICON_PROFILE.channels))
SPIKE_RANGE_US = (4, 150)


@cache
def read_excerpt_labels(shared_data):
    with (shared_data / "rail/avicon31-labels.csv").open() as file:
        return {int(row["file"].removesuffix(".csv")): row for row in csv.DictReader(file)}


def get_flaw_span_mm(shared_data, number):
    row = read_excerpt_labels(shared_data)[number]
    return float(row["flaw_from_mm"]), float(row["flaw_to_mm"])


@cache
def load_excerpts(shared_data, label):
    return {
        number: load_excerpt(shared_data, number)
        for number, row in read_excerpt_labels(shared_data).items()
        if row["label"] == label
    }


def load_trolley_recording(shared_data, name):
    """Return a recording's echoes and the instrument profile that its source specifies."""
    if name == "trolley37":
        path, profile = shared_data / "rail/trolley37/cracked-joint.csv", load_profile("egt60")
    else:
        path = shared_data / f"rail/gct8c/{name}.csv"
        profile = load_profile(path.with_suffix(".toml"))
    return Echoes.concatenate(list(read_file(path, profile)[1])), profile


def concatenate_excerpts(excerpts, length_mm=np.inf):
    shifted, at_mm = [], 0.0
    for excerpt in excerpts:
        shifted.append(shift_positions(excerpt, at_mm - excerpt.position_mm[0]))
        at_mm = shifted[-1].position_mm[-1] + AVICON_PROFILE.step_mm
        if at_mm > length_mm:
            break
    echoes = Echoes.concatenate(shifted)
    return echoes.slice_steps(0, np.searchsorted(echoes.position_mm, length_mm))


def build_real_rail(shared_data, length_mm, label="plain"):
    return concatenate_excerpts(load_excerpts(shared_data, label).values(), length_mm)


def _mask_position_range(echoes, from_mm, to_mm):
    at_mm = echoes.position_mm[echoes.step]
    return (at_mm >= from_mm) & (at_mm < to_mm)


def apply_gain(echoes, gain_db, from_mm=-np.inf, to_mm=np.inf):
    """Change the amplitudes by `gain_db`, and drop echoes that fall under the recording level."""
    amplitude_db = echoes.amplitude_db + gain_db * _mask_position_range(echoes, from_mm, to_mm)
    echoes = replace(echoes, amplitude_db=np.minimum(amplitude_db, MAX_AMPLITUDE_DB))
    return drop_echoes(echoes, (amplitude_db < RECORDING_LEVEL_DB) & (gain_db < 0))


def add_echoes(echoes, step, channel, time_us, amplitude_db):
    added = {"channel": channel, "time_us": time_us, "amplitude_db": amplitude_db}
    steps = np.r_[echoes.step, step]
    order = np.argsort(steps, kind="stable")
    columns = {
        name: np.r_[getattr(echoes, name), np.broadcast_to(values, len(step))][order]
        for name, values in added.items()
    }
    return replace(echoes, step=steps[order], **columns)


def add_spikes(echoes, spikes_per_step, seed=1, from_mm=-np.inf):
    """Add electrical spikes with uniformly random channel, range and amplitude."""
    rng, steps = np.random.default_rng(seed), np.flatnonzero(echoes.position_mm >= from_mm)
    spike_count = round(spikes_per_step * len(steps))
    return add_echoes(
        echoes,
        rng.choice(steps, spike_count),
        rng.integers(len(AVICON_PROFILE.channels), size=spike_count),
        rng.uniform(*SPIKE_RANGE_US, spike_count).round(),
        rng.choice(np.arange(RECORDING_LEVEL_DB, MAX_AMPLITUDE_DB + 1, 2.0), spike_count),
    )


def _compute_round_trip_us(depth_mm):
    return 2 * depth_mm / LONGITUDINAL_MM_US


def add_flat_echo(echoes, from_mm, to_mm, depth_mm, amplitude_db):
    steps = np.arange(*np.searchsorted(echoes.position_mm, (from_mm, to_mm)))
    return add_echoes(
        echoes,
        steps,
        AVICON_PROFILE.normal_channel_index,
        _compute_round_trip_us(depth_mm),
        float(amplitude_db),
    )


def shift_back_wall(echoes, offset_mm, from_mm=-np.inf, to_mm=np.inf):
    is_back_wall = (echoes.channel == AVICON_PROFILE.normal_channel_index) & (
        echoes.time_us > _compute_round_trip_us(160)
    )
    delay_us = _compute_round_trip_us(offset_mm) * (
        is_back_wall & _mask_position_range(echoes, from_mm, to_mm)
    )
    return replace(echoes, time_us=echoes.time_us + delay_us)


def disable_channels(echoes, channels, from_mm=-np.inf, to_mm=np.inf):
    return drop_echoes(
        echoes, np.isin(echoes.channel, channels) & _mask_position_range(echoes, from_mm, to_mm)
    )


def replay_steps(echoes, from_mm, step_count):
    """Repeat `step_count` steps cyclically from `from_mm` on, while the encoder keeps counting."""
    first = np.searchsorted(echoes.position_mm, from_mm)
    order = np.arange(len(echoes.position_mm))
    order[first:] = first + (order[first:] - first) % step_count
    return replace(select_steps(echoes, order), position_mm=echoes.position_mm)


def clear_probe_offsets(profile):
    return add_probe_offset_errors(profile, [-channel.offset_mm for channel in profile.channels])


def add_probe_offset_errors(profile, errors_mm):
    channels = tuple(
        channel.model_copy(update={"offset_mm": channel.offset_mm + float(error_mm)})
        for channel, error_mm in zip(profile.channels, errors_mm, strict=True)
    )
    return profile.model_copy(update={"channels": channels})
