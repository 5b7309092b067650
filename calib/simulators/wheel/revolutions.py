"""Labelled full revolutions of simulated wheels, folded as in the wheel paper."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from calib.samples import FlawDistribution, Sample
from calib.simulators.wheel import windows
from calib.simulators.wheel.wheel import SimulatedWheel, create_random_setup
from edge.core.boxes import Boxes
from edge.link.profile import load_wheel_profile
from edge.wheel.bscan.rendering import COLUMN_MM, fold_b_scan, fold_boxes

SPEC = windows.SPEC.model_copy(update={"rendering": "folded", "height": 640, "width": 640})
MAX_FLAWS_PER_CHANNEL = {"train": 24, "test": 6, "fading": 6}


def _create_sample(wheel: SimulatedWheel, channel: int, source: str) -> Sample:
    profile = wheel.profile
    visible_reflectors = [
        reflector
        for reflector in (*wheel.flaws, *wheel.holes)
        if reflector.get_channel_snr_db(channel) >= windows.MIN_VISIBLE_SNR_DB
    ]
    water_paths_mm = wheel.get_water_path_mm(
        channel,
        np.array([reflector.position_mm / profile.step_mm for reflector in visible_reflectors]),
    )
    boxes = [
        windows.compute_reflector_box(
            reflector, reflector.position_mm / COLUMN_MM, reflector.depth_mm + water_mm
        )
        for reflector, water_mm in zip(visible_reflectors, water_paths_mm, strict=True)
    ]
    scan_boxes = np.reshape(boxes, (-1, 4)) * (
        (COLUMN_MM / profile.step_mm, 1 / profile.sample_mm) * 2
    )
    scan = wheel.generate_b_scan(channel, 0, wheel.step_count).T[..., None]
    corners, source_indices = fold_boxes(
        scan_boxes.clip(0, (wheel.step_count, profile.samples) * 2), scan, SPEC.shape
    )
    labels = [SPEC.classes.index(visible_reflectors[index].name) for index in source_indices]
    strengths = np.array(
        [visible_reflectors[index].get_channel_snr_db(channel) for index in source_indices]
    )
    return Sample(
        fold_b_scan(scan, SPEC.shape), Boxes.from_ground_truth(corners, labels), strengths, source
    )


def generate_samples(seed: Sequence[int], distribution: FlawDistribution) -> Iterator[Sample]:
    """Yield an infinite stream with one channel per wheel, and short flaws on that channel."""
    instrument = load_wheel_profile("paut120")
    for index in count():
        rng = np.random.default_rng([*seed, index])
        profile, recipe, probe = create_random_setup(instrument, rng)
        wheel = SimulatedWheel(profile, recipe, rng, probe=probe)
        for _ in range(rng.integers(MAX_FLAWS_PER_CHANNEL[distribution] + 1)):
            wheel.add_random_flaw(
                rng.uniform(windows.MIN_VISIBLE_SNR_DB, 12) if distribution == "fading" else None, 0
            )
        channel = int(rng.integers(profile.channels))
        wheel.flaws = tuple(replace(flaw, channel=channel) for flaw in wheel.flaws)
        yield _create_sample(wheel, channel, f"turn-{seed[0]}-{index}")
