"""Labelled windows of simulated rail, rendered by the same code as on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from calib.samples import FlawDistribution, Sample
from calib.simulators.rail.layout import MIN_DETECTABLE_ECHOES, FeatureSpacing
from calib.simulators.rail.track import (
    RAIL_HEIGHT_RANGE_MM,
    GroundTruthFeature,
    SectionConfig,
    simulate_section,
)
from calib.simulators.rail.trolley import TrolleyErrors
from edge.core.boxes import Boxes
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import DEFAULT_POSTPROCESSING
from edge.core.rail_classes import FLAWS, LANDMARKS
from edge.link.profile import RailProfile, load_rail_profile
from edge.rail.bscan import projection
from edge.rail.bscan.back_wall_tracker import mask_base_echoes
from edge.rail.bscan.projection import Points
from edge.rail.bscan.spike_filter import remove_spikes

SPEC = ModelSpec(
    task="rail",
    rendering="rail-1",
    height=projection.HEIGHT,
    width=projection.WIDTH,
    planes=3,
    flaws=FLAWS,
    landmarks=LANDMARKS,
    origin="simulated",
)
# A long crack does not fit in one window, so each of its two ends gets a box.
LONG_FLAW_LENGTH_MM, END_BOX_LENGTH_MM = 280.0, 90.0
DENSE_SPACING = FeatureSpacing(
    joint_mm=3000,
    weld_mm=4000,
    flaw_mm=850,
    long_crack_length_range_mm=(LONG_FLAW_LENGTH_MM + 40, 1500),
)
SPARSE_SPACING = replace(DENSE_SPACING, joint_mm=4000, flaw_mm=9000, worn_fraction=0.25)
SPACINGS: dict[FlawDistribution, FeatureSpacing] = {
    "test": DENSE_SPACING,
    "train": replace(
        DENSE_SPACING,
        weak_flaw_echo_counts=(3, 3, 3, 4),
        weak_flaw_fraction=0.35,
        worn_fraction=0.25,
        cracked_end_fraction=0.1,
    ),
    "fading": replace(
        DENSE_SPACING, weak_flaw_echo_counts=(1, 2, 3, 4, 5, 6, 8), weak_flaw_fraction=0.8
    ),
}
SPARSE_SECTION_FRACTION = {"test": 0.15, "train": 0.3, "fading": 0.15}
HIGH_GAIN_FRACTION, HIGH_GAIN_OFFSET_DB = 0.1, 4.0  # The fraction applies to training sections.
# Simulating a section costs more than rendering its windows, so training windows overlap by half.
WINDOW_STRIDE_MM = {"test": 800, "train": 400, "fading": 800}
QUIET_DB = DEFAULT_POSTPROCESSING.prefilter_amplitude_limit_db
# The fraction of windows without an echo of QUIET_DB that is kept. They add little to training.
LOW_AMPLITUDE_WINDOW_FRACTION = 0.15
BACK_WALL_RANGE_DB = (3.0, 26.0)
SAMPLE_SECTION_LENGTH_MM = 15_000
BOX_PADDING_PX = 6
EDGE_MARGIN_MM = 90.0


def _sample_profile(base_profiles: Sequence[RailProfile], rng: np.random.Generator) -> RailProfile:
    """Return a built-in profile, unchanged or with another step and amplitude mode."""
    base_profile = base_profiles[int(rng.integers(len(base_profiles)))]
    if rng.random() < 0.6:
        return base_profile
    overrides = {"step_mm": rng.uniform(1.8, 3.6), "graded": rng.random() < 0.7}
    return base_profile.model_copy(update=overrides)


def _compute_box(
    feature: GroundTruthFeature, feature_points: Points, left_mm: float
) -> list[float]:
    above_evaluation_level = feature_points.amplitude_db >= 0
    if above_evaluation_level.sum() >= MIN_DETECTABLE_ECHOES:
        # The weak echoes around a feature have no clear outline.
        feature_points = feature_points[above_evaluation_level]
    column = projection.compute_columns(feature_points.x_mm, left_mm)
    left = column.min()
    right = column.max() + 1
    top = feature_points.row.min()
    bottom = feature_points.row.max() + 1
    if feature.name in ("joint", "weld", "broken_rail"):  # These span the full rail height.
        centre_px = float(np.median(column)) + 0.5
        return [centre_px - 14, 4, centre_px + 14, projection.HEIGHT - 12]
    return [
        left - BOX_PADDING_PX,
        top - BOX_PADDING_PX,
        right + BOX_PADDING_PX,
        bottom + BOX_PADDING_PX,
    ]


def _split_long_flaw(
    feature: GroundTruthFeature, feature_points: Points
) -> list[tuple[GroundTruthFeature, Points]]:
    """Return the feature with its points, or one such pair for each end of a long flaw."""
    if feature.name not in FLAWS or feature.to_mm - feature.from_mm < LONG_FLAW_LENGTH_MM:
        return [(feature, feature_points)]
    ends = (
        feature_points[feature_points.x_mm < feature.from_mm + END_BOX_LENGTH_MM],
        feature_points[feature_points.x_mm > feature.to_mm - END_BOX_LENGTH_MM],
    )
    return [
        (replace(feature, from_mm=end.x_mm.min(), to_mm=end.x_mm.max(), echo_count=len(end)), end)
        for end in ends
        if len(end)
    ]


def _create_sample(
    points: Points,
    feature_point_pairs: list[tuple[GroundTruthFeature, Points]],
    left_mm: float,
    min_echo_count: int,
    source: str,
) -> Sample | None:
    """Return None if the label is ambiguous: a flaw is at the edge or has too few echoes."""
    corners, labels, strengths = [], [], []
    right_mm = left_mm + projection.WINDOW_MM
    for feature, feature_points in feature_point_pairs:
        if feature.to_mm < left_mm or feature.from_mm >= right_mm:
            continue
        if feature.name in FLAWS:
            at_edge = (
                feature.from_mm < left_mm + EDGE_MARGIN_MM
                or feature.to_mm > right_mm - EDGE_MARGIN_MM
            )
            is_weak_fragment = (
                len(feature_points) < feature.echo_count
                and (feature_points.amplitude_db >= 0).sum() < min_echo_count
            )
            if at_edge or is_weak_fragment or len(feature_points) < min_echo_count:
                return None
        elif (
            len(feature_points) < MIN_DETECTABLE_ECHOES
            or not left_mm <= np.median(feature_points.x_mm) < right_mm
        ):
            continue
        corners.append(_compute_box(feature, feature_points, left_mm))
        labels.append(SPEC.classes.index(feature.name))
        strengths.append(len(feature_points))
    image_bounds = (projection.WIDTH, projection.HEIGHT) * 2
    boxes = Boxes.from_ground_truth(np.clip(np.reshape(corners, (-1, 4)), 0, image_bounds), labels)
    return Sample(
        projection.render_b_scan(points, left_mm), boxes, np.array(strengths, float), source
    )


def generate_samples(seed: Sequence[int], distribution: FlawDistribution) -> Iterator[Sample]:
    """Yield an infinite stream of labelled windows."""
    base_profiles = [load_rail_profile("avicon31"), load_rail_profile("egt60")]
    for section_index in count():
        rng = np.random.default_rng([*seed, section_index])
        profile = _sample_profile(base_profiles, rng)
        spacing = (
            SPARSE_SPACING
            if rng.random() < SPARSE_SECTION_FRACTION[distribution]
            else SPACINGS[distribution]
        )
        has_high_gain = distribution == "train" and rng.random() < HIGH_GAIN_FRACTION
        trolley_errors = TrolleyErrors.create_random(
            profile, rng, HIGH_GAIN_OFFSET_DB if has_high_gain else 0
        )
        height_mm = (
            rng.uniform(*RAIL_HEIGHT_RANGE_MM) if rng.random() < 0.6 else rng.uniform(168, 184)
        )
        back_wall_db = rng.uniform(*BACK_WALL_RANGE_DB)
        step_count = round(SAMPLE_SECTION_LENGTH_MM / profile.step_mm)
        section = simulate_section(
            profile,
            SectionConfig(rng, spacing, trolley_errors, height_mm, back_wall_db, step_count),
        )
        points = projection.Projector(profile)(section.echoes)
        is_rendered = points.row >= 0
        feature_point_pairs = [
            (feature, points[is_rendered & (section.owner_index == feature.owner_index)])
            for feature in section.ground_truth
        ]
        feature_point_pairs = [
            pair
            for feature, feature_points in feature_point_pairs
            if len(feature_points)
            for pair in _split_long_flaw(feature, feature_points)
        ]
        (rear_mm, front_mm), steps_mm = profile.offset_range_mm, section.echoes.position_mm
        for start_mm in np.arange(
            -300, SAMPLE_SECTION_LENGTH_MM - 900, WINDOW_STRIDE_MM[distribution]
        ):
            for left_mm in start_mm + rng.uniform(0, 400, 3):
                # This is the carriage travel that contributes to the window. A run can start or
                # stop anywhere in it.
                first_mm, last_mm = left_mm - front_mm - 270, left_mm - rear_mm + 1230
                visible_pairs = feature_point_pairs
                if rng.random() < 0.15:
                    truncation_mm = rng.uniform(first_mm + 400, last_mm - 400)
                    truncated_ranges = (
                        (truncation_mm, last_mm),
                        (first_mm, truncation_mm),
                        (truncation_mm - 250, truncation_mm + 250),
                    )
                    first_mm, last_mm = truncated_ranges[rng.integers(3)]
                    visible_pairs = [
                        (feature, _slice_by_carriage_position(feature_points, first_mm, last_mm))
                        for feature, feature_points in feature_point_pairs
                    ]
                    visible_pairs = [
                        (feature, feature_points)
                        for feature, feature_points in visible_pairs
                        if len(feature_points)
                    ]
                window_points = _slice_by_carriage_position(points, first_mm, last_mm)
                is_back_wall = mask_base_echoes(
                    window_points, profile.normal_channel_index, height_mm
                )
                steps = slice(*steps_mm.searchsorted((first_mm, last_mm)))
                has_signal = (window_points.amplitude_db[~is_back_wall] >= QUIET_DB).any()
                if (
                    distribution == "train"
                    and not has_signal
                    and rng.random() > LOW_AMPLITUDE_WINDOW_FRACTION
                ):
                    break
                window_points = remove_spikes(window_points, is_back_wall, steps_mm[steps]).points
                min_echo_count = 1 if distribution == "fading" else MIN_DETECTABLE_ECHOES
                if sample := _create_sample(
                    window_points,
                    visible_pairs,
                    left_mm,
                    min_echo_count,
                    f"rail-{seed[0]}-{section_index}",
                ):
                    yield sample
                    break


def _slice_by_carriage_position(points: Points, first_mm: float, last_mm: float) -> Points:
    return points[slice(*np.searchsorted(points.carriage_mm, (first_mm, last_mm)))]
