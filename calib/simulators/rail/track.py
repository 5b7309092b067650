"""Sections of simulated track, with their ground truth."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from calib.simulators.rail.layout import FeatureSpacing, SectionLayout
from calib.simulators.rail.noise import add_noise
from calib.simulators.rail.scene import Scene
from calib.simulators.rail.trolley import TrolleyErrors
from edge.core.array_types import Ints
from edge.core.messages import Echoes
from edge.core.rail_classes import FLAWS
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import Projector

SECTION_LENGTH_MM = 25_000.0
SECTIONS_PER_KM = 40
# The spacing of welds in jointed track, and of joints in welded track.
RARE_FEATURE_SPACING_MM = 400_000.0
# The back-wall amplitude is constant along a run. A weak echo is the harder case, since it is
# easily lost.
TRACK_BACK_WALL_DB = 13.0
RAIL_HEIGHT_RANGE_MM = (140.0, 195.0)
MAX_HEIGHT_STEP_MM = 10.0  # This applies between consecutive sections.
SECTION_END_MARGIN_MM = 1000.0


@dataclass(frozen=True)
class GroundTruthFeature:
    name: str
    from_mm: float
    to_mm: float
    echo_count: int
    owner_index: int
    section_index: int = 0  # With `owner_index`, this identifies the feature in every run.
    change: str | None = None


@dataclass(frozen=True)
class TrackSection:
    echoes: Echoes
    owner_index: Ints  # [echoes]
    # The flaws and landmarks that gave at least one echo.
    ground_truth: tuple[GroundTruthFeature, ...]

    @property
    def flaws(self) -> list[GroundTruthFeature]:
        return [feature for feature in self.ground_truth if feature.name in FLAWS]


@dataclass(frozen=True)
class SectionConfig:
    rng: np.random.Generator
    spacing: FeatureSpacing
    trolley_errors: TrolleyErrors
    height_mm: float
    back_wall_db: float
    step_count: int
    first_step: int = 0
    section_index: int = 0


def add_back_wall_and_noise(scene: Scene, back_wall_db: float, spacing: FeatureSpacing) -> None:
    """Set the back-wall amplitude, and add noise over the range that the probes cover."""
    scene.back_wall_db[:] = back_wall_db
    rear_mm, front_mm = scene.profile.offset_range_mm
    from_mm, to_mm = scene.position_mm[0] + rear_mm - 200, scene.position_mm[-1] + front_mm + 200
    add_noise(scene, from_mm, to_mm, scene.rng.random() < spacing.worn_fraction)


def build_scene(profile: RailProfile, config: SectionConfig) -> tuple[Scene, SectionLayout | None]:
    """Build one section. Its ends have no features, so that sections can be concatenated."""
    steps = np.arange(config.first_step, config.first_step + config.step_count)
    position_mm = np.round(steps * profile.step_mm, 3)
    scene = Scene(profile, config.rng, position_mm, config.trolley_errors, config.height_mm)
    add_back_wall_and_noise(scene, config.back_wall_db, config.spacing)
    scene.primitives.clear()  # Noise is not reproduced in a repeat run.
    rear_mm, front_mm = profile.offset_range_mm
    first_mm = position_mm[0] + front_mm + SECTION_END_MARGIN_MM
    last_mm = position_mm[-1] + rear_mm - SECTION_END_MARGIN_MM
    if last_mm <= first_mm:
        return scene, None
    layout = SectionLayout(scene, config.spacing, first_mm, last_mm)
    layout.add_features()
    return scene, layout


def scan_scene(scene: Scene, section_index: int) -> TrackSection:
    echoes, owner_index = scene.simulate_echoes()
    x_mm = Projector(scene.profile)(echoes).x_mm
    ground_truth = [
        GroundTruthFeature(
            scene_feature.name,
            float(feature_x_mm.min()),
            float(feature_x_mm.max()),
            len(feature_x_mm),
            index,
            section_index,
            scene_feature.change,
        )
        for index, scene_feature in enumerate(scene.features)
        if len(feature_x_mm := x_mm[owner_index == index])
    ]
    return TrackSection(
        echoes, owner_index, tuple(sorted(ground_truth, key=lambda feature: feature.from_mm))
    )


def simulate_section(profile: RailProfile, config: SectionConfig) -> TrackSection:
    return scan_scene(build_scene(profile, config)[0], config.section_index)


def generate_section_configs(
    profile: RailProfile, seed: int, length_mm: float, flaw_spacing_mm: float
) -> Iterator[SectionConfig]:
    """Yield section configurations that alternate between 1 km of jointed and of welded rail.

    Trolley errors are sampled per section, so that one run covers many of them.
    """
    first_step, height_mm = 0, profile.rail_height_mm
    for section_index in count():
        remaining_mm = length_mm - first_step * profile.step_mm
        if remaining_mm < profile.step_mm:
            return
        rng = np.random.default_rng([seed, section_index])
        if section_index // SECTIONS_PER_KM % 2 == 0:
            spacing = FeatureSpacing(
                joint_mm=SECTION_LENGTH_MM * 0.9,
                weld_mm=RARE_FEATURE_SPACING_MM,
                flaw_mm=flaw_spacing_mm,
            )
        else:
            spacing = FeatureSpacing(
                joint_mm=RARE_FEATURE_SPACING_MM,
                weld_mm=SECTION_LENGTH_MM / 2,
                flaw_mm=flaw_spacing_mm,
            )
        height_mm = np.clip(
            height_mm + rng.uniform(-1, 1) * MAX_HEIGHT_STEP_MM, *RAIL_HEIGHT_RANGE_MM
        )
        trolley_errors = TrolleyErrors.create_random(profile, rng)
        step_count = round(min(SECTION_LENGTH_MM, remaining_mm) / profile.step_mm)
        yield SectionConfig(
            rng,
            spacing,
            trolley_errors,
            height_mm,
            TRACK_BACK_WALL_DB,
            step_count,
            first_step,
            section_index,
        )
        first_step += step_count


def simulate_track(
    profile: RailProfile, seed: int, length_mm: float, flaw_spacing_mm: float = 25_000
) -> Iterator[TrackSection]:
    """Generate a run of `length_mm` lazily, one section at a time."""
    return (
        simulate_section(profile, config)
        for config in generate_section_configs(profile, seed, length_mm, flaw_spacing_mm)
    )
