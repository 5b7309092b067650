"""Labelled sectors of simulated wheels, rendered by the same code as on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from calib.samples import FlawDistribution, Sample
from calib.simulators.wheel.reflectors import (
    MIN_DETECTABLE_SNR_DB,
    SHORT_FLAW_HALF_LENGTH_RANGE_MM,
    Reflector,
)
from calib.simulators.wheel.wheel import SimulatedWheel, create_random_setup
from edge.core.boxes import Boxes
from edge.core.model_spec import ModelSpec
from edge.link.profile import load_wheel_profile
from edge.wheel.bscan import rendering
from edge.wheel.bscan.interface_gate import InterfaceGate
from edge.wheel.bscan.rendering import COLUMN_MM, FLAW_CLASSES, HEIGHT, PLATE_HOLE, WIDTH

SPEC = ModelSpec(
    task="wheel",
    rendering="wheel-1",
    height=HEIGHT,
    width=WIDTH,
    planes=1,
    flaws=FLAW_CLASSES,
    landmarks=(PLATE_HOLE,),
    origin="simulated",
)
FLAWS_PER_WHEEL = 6
LONG_FLAW_FRACTION = 0.1
# A long flaw does not fit in one image, so each of its two ends gets a box.
LONG_FLAW_HALF_LENGTH_MM, END_BOX_HALF_LENGTH_MM = 2 * SHORT_FLAW_HALF_LENGTH_RANGE_MM[1], 12.0
MIN_VISIBLE_SNR_DB = -2.0  # A weaker echo cannot be distinguished from noise.
EDGE_MARGIN_PX = 8


def _split_long_flaw(reflector: Reflector, circumference_mm: float) -> list[Reflector]:
    if reflector.half_length_mm < LONG_FLAW_HALF_LENGTH_MM:
        return [reflector]
    if 2 * reflector.half_length_mm >= circumference_mm:
        return []
    offsets_mm = np.array([-1, 1]) * (reflector.half_length_mm - END_BOX_HALF_LENGTH_MM)
    ends = zip(
        reflector.position_mm + offsets_mm,
        reflector.compute_ridge_depth_mm(offsets_mm, circumference_mm),
        strict=True,
    )
    return [
        replace(
            reflector,
            position_mm=position_mm,
            depth_mm=depth_mm,
            half_length_mm=END_BOX_HALF_LENGTH_MM,
        )
        for position_mm, depth_mm in ends
    ]


def compute_reflector_box(reflector: Reflector, centre_px: float, row: float) -> list[float]:
    half_length_mm = 1.2 * reflector.half_length_mm
    half_width_px = half_length_mm / COLUMN_MM + 3
    half_height_mm = reflector.half_thickness_mm + abs(reflector.slope) * half_length_mm + 4
    sag_mm = reflector.curvature * half_length_mm**2
    return [
        centre_px - half_width_px,
        row - half_height_mm,
        centre_px + half_width_px,
        row + half_height_mm + sag_mm,
    ]


def _create_sample(
    wheel: SimulatedWheel,
    channel: int,
    first_step: int,
    top_row: int,
    min_snr_db: float,
    source: str,
) -> Sample | None:
    """Return None if the label is ambiguous: a visible flaw is at the edge or too weak."""
    profile, probe = wheel.profile, wheel.probe
    steps_per_column = rendering.get_steps_per_column(profile.step_mm)
    row_count = rendering.get_row_count(profile)
    # This is the distance from the leading edge of the interface echo to the surface.
    entry_mm = min(probe.water_path_mm[channel], 2 * probe.pulse_half_width_mm)
    corners, labels, strengths = [], [], []
    for full_reflector in (*wheel.flaws, *wheel.holes):
        if (snr_db := full_reflector.get_channel_snr_db(channel)) < MIN_VISIBLE_SNR_DB:
            continue
        for reflector in _split_long_flaw(full_reflector, wheel.circumference_mm):
            offset_mm = float(
                wheel.get_circumferential_offset_mm(
                    reflector, first_step + steps_per_column * WIDTH / 2
                )
            )
            centre_px = WIDTH / 2 - offset_mm / COLUMN_MM
            row = (reflector.depth_mm + entry_mm) * row_count / profile.range_mm - top_row
            box = compute_reflector_box(reflector, centre_px, row)
            if box[2] < 0 or box[0] > WIDTH or box[3] < 0 or box[1] > HEIGHT:
                continue
            is_inside = EDGE_MARGIN_PX < centre_px < WIDTH - EDGE_MARGIN_PX and 3 < row < HEIGHT - 3
            if reflector.name in FLAW_CLASSES and (snr_db < min_snr_db or not is_inside):
                return None
            if 0 < centre_px < WIDTH and 0 < row < HEIGHT:
                corners.append(box)
                labels.append(SPEC.classes.index(reflector.name))
                strengths.append(snr_db)
    columns = rendering.reduce_steps_to_columns(
        wheel.generate_b_scan(channel, first_step, steps_per_column * WIDTH)[:, None],
        steps_per_column,
    )
    aligned_columns, _ = InterfaceGate(profile)(columns, slice(1))
    boxes = Boxes.from_ground_truth(
        np.clip(np.reshape(corners, (-1, 4)), 0, (WIDTH, HEIGHT) * 2), labels
    )
    image = rendering.crop_tile(rendering.resize_max_pool(aligned_columns, row_count), top_row)[0]
    return Sample(image, boxes, np.array(strengths), source)


def _sample_targets(
    wheel: SimulatedWheel, distribution: FlawDistribution, rng: np.random.Generator
) -> list[tuple[float, float, float]]:
    """Return the channel, position in mm and depth in mm that each image must contain."""
    flaws = [
        part for flaw in wheel.flaws for part in _split_long_flaw(flaw, wheel.circumference_mm)[:1]
    ]
    targets = [(flaw.channel, flaw.position_mm, flaw.depth_mm) for flaw in flaws]
    if distribution == "train":  # Include the channels at the edges of flaws and holes.
        targets += [
            (
                reflector.channel + rng.normal(0, reflector.half_width_channels),
                reflector.position_mm,
                reflector.depth_mm,
            )
            for reflector in (*flaws[:3], *wheel.holes[:2])
        ]
    upper_bounds = wheel.profile.channels, wheel.circumference_mm, wheel.max_depth_mm
    return targets + [
        tuple(rng.uniform(0, upper_bounds)) for _ in range(8 if distribution == "train" else 4)
    ]


def generate_samples(seed: Sequence[int], distribution: FlawDistribution) -> Iterator[Sample]:
    """Yield an infinite stream of labelled sectors."""
    instrument = load_wheel_profile("paut120")
    min_snr_db = {
        "train": MIN_DETECTABLE_SNR_DB - 0.5,
        "test": MIN_DETECTABLE_SNR_DB,
        "fading": MIN_VISIBLE_SNR_DB,
    }[distribution]
    for wheel_index in count():
        rng = np.random.default_rng([*seed, wheel_index])
        profile, recipe, probe = create_random_setup(instrument, rng)
        wheel = SimulatedWheel(profile, recipe, rng, probe=probe)
        for _ in range(FLAWS_PER_WHEEL):
            is_weak = distribution == "fading" or (distribution == "train" and rng.random() < 0.4)
            snr_db = (
                rng.uniform(min_snr_db, 12 if distribution == "fading" else 7) if is_weak else None
            )
            wheel.add_random_flaw(snr_db, LONG_FLAW_FRACTION)
        wheel.add_flaw_copies()
        top_rows = np.array(rendering.get_tile_top_rows(rendering.get_row_count(profile)))
        for channel, position_mm, depth_mm in _sample_targets(wheel, distribution, rng):
            first_step = int(
                (position_mm - rng.uniform(0.05, 0.95) * WIDTH * COLUMN_MM) / profile.step_mm
            )
            nearest_channel = int(np.clip(round(channel), 0, profile.channels - 1))
            top_row = int(top_rows[abs(top_rows + HEIGHT / 2 - depth_mm).argmin()])
            if sample := _create_sample(
                wheel,
                nearest_channel,
                first_step,
                top_row,
                min_snr_db,
                f"wheel-{seed[0]}-{wheel_index}",
            ):
                yield sample
