"""Repeat runs over one track, with different noise, instrument or direction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from calib.simulators.rail.geometry import PlanarReflector, PointReflectors, ScenePrimitive
from calib.simulators.rail.layout import SectionLayout
from calib.simulators.rail.scene import Scene
from calib.simulators.rail.track import (
    SectionConfig,
    TrackSection,
    add_back_wall_and_noise,
    build_scene,
    generate_section_configs,
    scan_scene,
)
from calib.simulators.rail.trolley import TrolleyErrors
from edge.core.rail_classes import BROKEN_RAIL, FLAWS, HOLE_CRACKS
from edge.link.profile import RailProfile

DOUBLED_FLAW_FRACTION, NEW_FLAW_FRACTION = 0.25, 0.15  # Both are fractions of the original flaws.
REPLACEMENT_PERIOD_SECTIONS = 12
MAX_DOUBLED_FLAW_LENGTH_MM = 500.0  # A longer crack could outgrow its section.
AGEING_SEED, REPLACEMENT_SEED = 1 << 20, 1 << 21  # These are distinct from the seeds of the days.


@dataclass(frozen=True)
class RepeatRunConfig:
    day: int = 1  # This seeds the noise and the trolley errors.
    backwards: bool = False
    encoder_error: float = 0  # The relative overcount of the encoder.
    # If set, some flaws have doubled, some are new, and some rails are replaced.
    aged: bool = False


def _find_equivalent_channel(
    channel: int, first_profile: RailProfile, profile: RailProfile, is_backwards: bool
) -> int | None:
    """Return the channel of `profile` with the role and direction of `channel`, or None."""
    probe = first_profile.channels[channel]
    expected = probe.role, -probe.direction if is_backwards else probe.direction
    probe_keys = [(candidate.role, candidate.direction) for candidate in profile.channels]
    return probe_keys.index(expected) if expected in probe_keys else None


def _add_primitive(
    scene: Scene, primitive: ScenePrimitive, first_profile: RailProfile, is_backwards: bool
) -> None:
    if not isinstance(primitive, PointReflectors | PlanarReflector):
        scene.add_back_wall_shadow(primitive.x_mm[0], primitive.x_mm[1], primitive.loss_db)
        return
    channel = _find_equivalent_channel(
        primitive.channel, first_profile, scene.profile, is_backwards
    )
    if channel is None or not len(primitive.x_mm):
        return
    if isinstance(primitive, PointReflectors):
        shape = primitive.radius_mm, primitive.spread, primitive.probe_range_mm
        scene.add_point_reflectors(
            channel,
            primitive.x_mm,
            primitive.depth_mm,
            primitive.peak_db,
            primitive.owner_index,
            *shape,
        )
        return
    half_step_mm = first_profile.step_mm / 2
    steps = scene.find_steps_between(
        channel, primitive.x_mm[0] - half_step_mm, primitive.x_mm[-1] + half_step_mm
    )
    x_mm = scene.get_probe_positions_mm(channel, steps)
    depth_mm, amplitude_db = (
        np.interp(x_mm, primitive.x_mm, values)
        for values in (primitive.depth_mm, primitive.amplitude_db)
    )
    scene.add_planar_reflector(channel, steps, depth_mm, amplitude_db, primitive.owner_index)


def _double_flaw_size(reference_scene: Scene, feature_index: int) -> None:
    """Double a flaw. A hole crack grows away from its hole, and any other from its centre."""
    flaw = reference_scene.features[feature_index]
    flaw_primitives = [
        primitive
        for primitive in reference_scene.primitives
        if primitive.feature_index == feature_index
    ]
    x_mm = np.concatenate([primitive.x_mm for primitive in flaw_primitives])
    if flaw.name == BROKEN_RAIL or np.ptp(x_mm) > MAX_DOUBLED_FLAW_LENGTH_MM:
        return
    root_mm = x_mm[0] if flaw.name in HOLE_CRACKS else flaw.x_mm
    reference_scene.primitives = [
        primitive.create_doubled(root_mm, reference_scene.height_mm)
        if primitive.feature_index == feature_index
        else primitive
        for primitive in reference_scene.primitives
    ]
    max_echo_count = flaw.max_echo_count and 2 * flaw.max_echo_count
    reference_scene.features[feature_index] = replace(
        flaw, max_echo_count=max_echo_count, change="doubled"
    )


def _apply_ageing(
    reference_scene: Scene, layout: SectionLayout, config: SectionConfig, seed: int
) -> None:
    rng = reference_scene.rng = np.random.default_rng([seed, config.section_index, AGEING_SEED])
    original_count = len(reference_scene.features)
    for feature_index, feature in enumerate(reference_scene.features):
        if feature.name in FLAWS and rng.random() < DOUBLED_FLAW_FRACTION:
            _double_flaw_size(reference_scene, feature_index)
    layout.add_flaws(config.spacing.flaw_mm / NEW_FLAW_FRACTION)
    reference_scene.features[original_count:] = [
        replace(feature, change="new") for feature in reference_scene.features[original_count:]
    ]


def _build_reference_scene(
    first_profile: RailProfile, config: SectionConfig, seed: int, is_aged: bool
) -> Scene:
    """Rebuild the scene of the first run, with some months of ageing if `is_aged`."""
    is_replaced = (
        is_aged
        and config.section_index % REPLACEMENT_PERIOD_SECTIONS == REPLACEMENT_PERIOD_SECTIONS // 4
    )
    if is_replaced:
        spacing = replace(config.spacing, flaw_mm=np.inf)
        config = replace(
            config,
            rng=np.random.default_rng([seed, config.section_index, REPLACEMENT_SEED]),
            spacing=spacing,
        )
    reference_scene, layout = build_scene(first_profile, config)
    if is_aged and layout and not is_replaced:
        _apply_ageing(reference_scene, layout, config, seed)
    return reference_scene


def _scale_positions(section: TrackSection, scale: float) -> TrackSection:
    echoes = replace(section.echoes, position_mm=np.round(section.echoes.position_mm * scale, 3))
    ground_truth = tuple(
        replace(feature, from_mm=feature.from_mm * scale, to_mm=feature.to_mm * scale)
        for feature in section.ground_truth
    )
    return replace(section, echoes=echoes, ground_truth=ground_truth)


def simulate_repeat_run(
    first_profile: RailProfile,
    profile: RailProfile,
    seed: int,
    length_mm: float,
    flaw_spacing_mm: float,
    repeat_config: RepeatRunConfig,
) -> Iterator[TrackSection]:
    """Scan with `profile` the track that `simulate_track` generates for `first_profile`.

    Positions start at zero in either direction.
    """
    section_configs = list(
        generate_section_configs(first_profile, seed, length_mm, flaw_spacing_mm)
    )
    track_length_mm = (
        section_configs[-1].first_step + section_configs[-1].step_count - 1
    ) * first_profile.step_mm
    first_step = 0
    for config in reversed(section_configs) if repeat_config.backwards else section_configs:
        reference_scene = _build_reference_scene(first_profile, config, seed, repeat_config.aged)
        end_mm = (
            track_length_mm - reference_scene.position_mm[0]
            if repeat_config.backwards
            else reference_scene.position_mm[-1]
        )
        steps = np.arange(first_step, round(end_mm / profile.step_mm) + 1)
        if not len(steps):
            continue
        rng = np.random.default_rng([seed, config.section_index, repeat_config.day])
        first_step = int(steps[-1]) + 1
        scene = Scene(
            profile,
            rng,
            steps * profile.step_mm,
            TrolleyErrors.create_random(profile, rng),
            reference_scene.height_mm,
        )
        add_back_wall_and_noise(scene, config.back_wall_db, config.spacing)
        scene.features = reference_scene.features
        for primitive in reference_scene.primitives:
            _add_primitive(
                scene,
                primitive.create_mirrored(track_length_mm)
                if repeat_config.backwards
                else primitive,
                first_profile,
                repeat_config.backwards,
            )
        yield _scale_positions(
            scan_scene(scene, config.section_index), 1 + repeat_config.encoder_error
        )
