"""Noise on flaw-free plain rail: every signal except a constant back-wall echo."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calib.simulators.rail.scene import Scene
from edge.core.array_types import Floats


class NoiseLevel(NamedTuple):
    probability: float  # The probability that a channel has the band.
    max_mean_db: float
    max_peak_db: float


@dataclass(frozen=True)
class NoiseBand:
    """Echoes at a constant range, whose amplitude varies along the rail."""

    roles: tuple[str, ...]
    # True for fine surface cracks and rough corners; False for probe ringing.
    has_echo_traces: bool
    depth_range_mm: tuple[float, float]
    typical_level: NoiseLevel
    worn_level: NoiseLevel
    trace_spacings_mm: tuple[float, ...] = (3, 6)  # Worn rail also uses _WORN_TRACE_SPACINGS_MM.


_SKEWED_ROLES = ("head_inner", "head_outer")
_HEAD_ROLES = (*_SKEWED_ROLES, "head_straight")
_WORN_TRACE_SPACINGS_MM = (15, 40)
# The fraction of bands that end abruptly, as at the boundary between two rails.
TRUNCATED_BAND_FRACTION = 0.3
MAX_POINT_NOISE_DB = 0.5  # An isolated reflector with a higher received amplitude is a flaw.
_BANDS = (
    NoiseBand(_SKEWED_ROLES, True, (52, 68), NoiseLevel(0.25, -5, 3), NoiseLevel(0.4, 3, 9)),
    NoiseBand(_SKEWED_ROLES, True, (92, 105), NoiseLevel(0.04, -10, -3), NoiseLevel(0.12, -4, 2)),
    NoiseBand(_SKEWED_ROLES, True, (30, 40), NoiseLevel(0.03, -10, -3), NoiseLevel(0.08, -5, 1)),
    NoiseBand(_SKEWED_ROLES, True, (12, 20), NoiseLevel(0.02, -10, -3), NoiseLevel(0.06, -5, 1)),
    # Head checks give a dense band of weak echo traces, sometimes with a flaw below.
    NoiseBand(
        _HEAD_ROLES, True, (8, 34), NoiseLevel(0.05, -3, -1.5), NoiseLevel(0.12, -2, -0.5), (1.5, 3)
    ),
    # A rough corner of the head gives isolated echo traces.
    NoiseBand(
        _SKEWED_ROLES, True, (56, 66), NoiseLevel(0.1, -3, 0), NoiseLevel(0.1, -2, 1), (40, 150)
    ),
    NoiseBand(
        _SKEWED_ROLES,
        True,
        (94, 102),
        NoiseLevel(0.05, -4, -2),
        NoiseLevel(0.1, -3, -1),
        (150, 600),
    ),
    NoiseBand(_SKEWED_ROLES, False, (9, 20), NoiseLevel(0.02, -10, -3), NoiseLevel(0.08, -3, 1)),
    NoiseBand(("head_straight",), False, (12, 17), NoiseLevel(0.15, -6, 7), NoiseLevel(0.4, 6, 10)),
    NoiseBand(("head_straight",), False, (5, 11), NoiseLevel(0.05, -9, 0), NoiseLevel(0.2, -1, 3)),
    NoiseBand(("web",), False, (6, 14), NoiseLevel(0.02, -9, -2), NoiseLevel(0.08, -1, 3)),
    NoiseBand(("normal",), False, (60, 92), NoiseLevel(0.06, -8, -3), NoiseLevel(0.18, -3, 1)),
    NoiseBand(("normal",), False, (110, 145), NoiseLevel(0.02, -9, -3), NoiseLevel(0.04, -6, -2)),
    NoiseBand(("normal",), False, (36, 46), NoiseLevel(0.02, -9, -3), NoiseLevel(0.04, -5, -1)),
)


def add_noise(scene: Scene, from_mm: float, to_mm: float, is_worn: bool) -> None:
    """Add noise between `from_mm` and `to_mm`.

    Typical rail is about as noisy as plain rail in the real recordings. Worn rail is as noisy
    throughout as the worst half metres next to the recorded joints and squats.
    """
    rng = scene.rng
    scene.back_wall_db += 2.5 * scene.generate_smooth_noise(len(scene.position_mm), 300)
    np.maximum(scene.back_wall_db, scene.recording_threshold_db + 3, out=scene.back_wall_db)
    for start_mm in _sample_positions(scene, from_mm, to_mm, 4000):
        scene.add_back_wall_shadow(start_mm, start_mm + rng.uniform(0, 9), rng.uniform(10, 40))
    for channel, probe in enumerate(scene.profile.channels):
        for band in _BANDS:
            probability, mean_db, max_peak_db = band.worn_level if is_worn else band.typical_level
            if probe.role not in band.roles or rng.random() >= probability:
                continue
            modulation = scene.generate_smooth_noise(len(scene.position_mm), rng.uniform(300, 2500))
            level_db = rng.uniform(-12, mean_db) + 3.5 * modulation
            if rng.random() < TRUNCATED_BAND_FRACTION:
                level_db[slice(*np.sort(rng.integers(len(modulation), size=2)))] -= 20
            depth_mm = rng.uniform(*band.depth_range_mm)
            if band.has_echo_traces:
                spacing_mm = rng.choice(
                    band.trace_spacings_mm + _WORN_TRACE_SPACINGS_MM
                    if is_worn
                    else band.trace_spacings_mm
                )
                positions_mm = _sample_positions(scene, from_mm, to_mm, spacing_mm)
                _add_echo_traces(scene, channel, positions_mm, depth_mm, level_db, max_peak_db)
            else:
                _add_probe_ringing(scene, channel, depth_mm, level_db, max_peak_db)
        _add_sparse_noise(scene, channel, from_mm, to_mm, 1 if is_worn else 8)


def _sample_positions(scene: Scene, from_mm: float, to_mm: float, spacing_mm: float) -> Floats:
    return scene.rng.uniform(from_mm, to_mm, scene.rng.poisson((to_mm - from_mm) / spacing_mm))


def _add_echo_traces(
    scene: Scene,
    channel: int,
    positions_mm: Floats,
    depth_mm: float,
    level_db: Floats,
    max_peak_db: float,
) -> None:
    rng, count = scene.rng, len(positions_mm)
    peak_db = np.interp(positions_mm, scene.position_mm, level_db) + rng.normal(0, 2.2, count)
    depths_mm = depth_mm + rng.normal(0, rng.uniform(1, 3.5), count)
    spread = rng.uniform(0.3, 0.7, count)
    scene.add_point_reflectors(
        channel, positions_mm, depths_mm, np.minimum(peak_db, max_peak_db), spread=spread
    )


def _add_probe_ringing(
    scene: Scene, channel: int, depth_mm: float, level_db: Floats, max_peak_db: float
) -> None:
    """Add ringing from the wedge or the running surface, over metres or in short bursts."""
    rng, step_count = scene.rng, len(scene.position_mm)
    flicker_db = rng.uniform(2, 4) * scene.generate_smooth_noise(step_count, rng.uniform(4, 50))
    range_mm = depth_mm + 0.4 * scene.generate_smooth_noise(step_count, 200)
    scene.add_planar_reflector(
        channel, np.arange(step_count), range_mm, np.minimum(level_db + flicker_db, max_peak_db)
    )


def _add_sparse_noise(
    scene: Scene, channel: int, from_mm: float, to_mm: float, spacing_factor: int
) -> None:
    """Add weak inclusions, rust pits under the foot, probe bounce and electrical spikes."""
    rng, role = scene.rng, scene.profile.channels[channel].role
    max_depth_mm = 125 if role.startswith("head") else 200
    positions_mm = _sample_positions(
        scene, from_mm, to_mm, spacing_factor * rng.choice([600, 3000, 20000])
    )
    count = len(positions_mm)
    depths_mm = rng.uniform(6, max_depth_mm, count)
    if role == "web":
        depths_mm[::2] = scene.height_mm - rng.uniform(0, 12, len(depths_mm[::2]))
    max_peak_db = MAX_POINT_NOISE_DB - scene.trolley_errors.gain_error_db[channel]
    peak_db = np.minimum(rng.uniform(-7, -2.5, count), max_peak_db)
    scene.add_point_reflectors(
        channel, positions_mm, depths_mm, peak_db, spread=rng.uniform(0.3, 0.9, count)
    )
    for start_mm in (
        _sample_positions(scene, from_mm, to_mm, spacing_factor * 4000)
        if role == "head_straight"
        else ()
    ):
        steps = scene.find_steps_between(channel, start_mm, start_mm + rng.uniform(3, 14))
        scene.add_planar_reflector(
            channel, steps, rng.uniform(6, 17), rng.uniform(-6, 3) + rng.normal(0, 2, len(steps))
        )
    count = len(
        _sample_positions(scene, from_mm, to_mm, spacing_factor * rng.choice([2000, 30000]))
    )
    steps = rng.integers(0, len(scene.position_mm), count)
    scene.add_planar_reflector(
        channel, steps, rng.uniform(6, max_depth_mm, count), rng.exponential(5, count) - 6
    )
    # An electrical discharge gives echoes at many ranges in one pulse.
    for _ in _sample_positions(scene, from_mm, to_mm, spacing_factor * 40_000):
        steps = np.full(rng.integers(5, 25), rng.integers(len(scene.position_mm)))
        depths_mm = rng.uniform(6, rng.uniform(30, max_depth_mm), len(steps))
        scene.add_planar_reflector(channel, steps, depths_mm, rng.uniform(-6, 2, len(steps)))
