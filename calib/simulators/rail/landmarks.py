"""The landmarks of a flaw-free rail: holes, joints and welds."""

import math
from dataclasses import dataclass

import numpy as np

from calib.simulators.rail.scene import NO_OWNER, UNBOUNDED_RANGE, RailFeature, Scene


@dataclass(frozen=True)
class Hole:
    x_mm: float
    depth_mm: float
    radius_mm: float
    rail_end_mm: float | None  # The position of the adjacent rail end, or None if there is none.

    @property
    def probe_range_mm(self) -> tuple[float, float]:
        """The probe positions that can reach this hole. Sound does not cross a joint's gap."""
        if self.rail_end_mm is None:
            return UNBOUNDED_RANGE
        return (
            (self.rail_end_mm, math.inf)
            if self.x_mm > self.rail_end_mm
            else (-math.inf, self.rail_end_mm)
        )


def add_hole(
    scene: Scene, hole: Hole, peak_db_by_channel: dict[int, float], creeping_wave_offset_db: float
) -> None:
    """Add a hole: a 0° arc above a back-wall shadow, and an echo trace for each web probe."""
    rng, x_mm, depth_mm, radius_mm = scene.rng, hole.x_mm, hole.depth_mm, hole.radius_mm
    owner_index = scene.add_feature(RailFeature("hole", x_mm))
    peak_db = peak_db_by_channel[scene.normal_channel] + rng.normal(0, 2.5)
    scene.add_point_reflectors(
        scene.normal_channel, x_mm, depth_mm, peak_db, owner_index, radius_mm, rng.uniform(1, 1.7)
    )
    delay_mm = rng.uniform(8, 15)  # The delay of the creeping wave around the hole.
    scene.add_point_reflectors(
        scene.normal_channel,
        x_mm,
        depth_mm + delay_mm,
        peak_db + creeping_wave_offset_db,
        NO_OWNER,
        radius_mm,
        1.6,
    )
    scene.add_point_reflectors(
        scene.normal_channel, x_mm, 2 * (depth_mm - radius_mm), peak_db - rng.uniform(12, 26)
    )
    scene.add_back_wall_shadow(
        x_mm - radius_mm * rng.uniform(0.7, 1.5),
        x_mm + radius_mm * rng.uniform(0.7, 1.5),
        3 * radius_mm,
    )
    for channel in scene.find_channels("web"):
        peak_db = peak_db_by_channel[channel] + rng.normal(0, 2.5)
        scene.add_point_reflectors(
            channel,
            x_mm,
            depth_mm,
            peak_db,
            NO_OWNER,
            radius_mm,
            rng.uniform(0.9, 1.35),
            hole.probe_range_mm,
        )
        if hole.rail_end_mm is None or (hole.rail_end_mm - x_mm) * scene.get_direction(channel) < 0:
            continue
        # The end face mirrors the hole, but only the shallow edge of the beam reaches it before the
        # gap.
        direction, delay_mm = scene.get_direction(channel), rng.uniform(-2, 8)
        mirror_mm = 2 * hole.rail_end_mm - x_mm + rng.normal(0, 3)
        mirrored_db = peak_db - rng.uniform(0, 12)
        scene.add_point_reflectors(
            channel,
            mirror_mm,
            depth_mm,
            mirrored_db,
            NO_OWNER,
            radius_mm - delay_mm,
            1.2,
            hole.probe_range_mm,
        )
        # A probe that straddles the gap tilts, which delays the echo of the next hole.
        if rng.random() < 0.4:
            top_point_mm = (
                mirror_mm + direction * rng.uniform(-14, 6),
                depth_mm - radius_mm + rng.uniform(-3, 3),
            )
            scene.add_point_reflectors(
                channel, *top_point_mm, rng.uniform(-2, 12), spread=rng.uniform(0.2, 0.5)
            )
        if rng.random() < 0.5:
            tail_length_mm = rng.uniform(16, 36)
            tail_point_mm = (
                mirror_mm - direction * (10 + tail_length_mm * 0.8),
                depth_mm - radius_mm + delay_mm + tail_length_mm * 0.65,
            )
            scene.add_point_reflectors(
                channel, *tail_point_mm, rng.uniform(-4, 8), spread=rng.uniform(0.2, 0.45)
            )
        if rng.random() < 0.6:  # The beam reverberates in the corner as the probe reaches the gap.
            ringing_position_mm = hole.rail_end_mm - scene.get_direction(channel) * rng.uniform(
                -14, 12
            )
            steps = scene.find_steps_between(
                channel,
                ringing_position_mm - rng.uniform(4, 14),
                ringing_position_mm + rng.uniform(4, 14),
            )
            scene.add_planar_reflector(
                channel, steps, depth_mm - radius_mm + rng.uniform(2, 10), rng.uniform(-5, 7)
            )


def _add_smooth_end_face(
    scene: Scene, channel: int, x_mm: float, level_db: float, owner_index: int
) -> None:
    """Add one long echo trace, whose slope comes from the error in the beam angle."""
    rng = scene.rng
    depths_mm = np.arange(rng.uniform(6, 40), rng.uniform(45, 82), 5)
    positions_mm = x_mm + scene.get_direction(channel) * rng.normal(0, 0.5) * (depths_mm - 45)
    peak_db = level_db + rng.normal(0, 2, len(depths_mm))
    scene.add_point_reflectors(channel, positions_mm, depths_mm, peak_db, owner_index, spread=0.4)


def _add_gap_echoes(scene: Scene, x_mm: float) -> None:
    """Add probe ringing at many ranges over the gap, and chamfer echoes on the web probes."""
    rng = scene.rng
    for channel in scene.find_channels("head"):
        if rng.random() < 0.06:
            level_db, ringing_position_mm = rng.uniform(-4, 9), x_mm + rng.normal(0, 6)
            max_depth_mm = min(120, 230 * scene.profile.channels[channel].vertical_component)
            for depth_mm in rng.uniform(8, max_depth_mm, rng.integers(3, 12)):
                steps = scene.find_steps_between(
                    channel,
                    ringing_position_mm - rng.uniform(1, 6),
                    ringing_position_mm + rng.uniform(1, 6),
                )
                scene.add_planar_reflector(
                    channel, steps, depth_mm, rng.normal(level_db, 3, len(steps))
                )
    for channel in scene.find_channels("web"):
        count = rng.integers(1, 4) * (rng.random() < 0.15)
        positions_mm, depths_mm = x_mm + rng.normal(0, 6, count), rng.uniform(12, 48, count)
        scene.add_point_reflectors(
            channel, positions_mm, depths_mm, rng.uniform(-5, 7, count), spread=0.4
        )


def add_rail_end(scene: Scene, x_mm: float, owner_index: int, min_amplitude_db: float = -4) -> None:
    """Add an end face: a column of corner echoes in the head, and two echo traces at the base."""
    rng = scene.rng
    level_db, roughness = rng.uniform(min_amplitude_db + 4, 13), rng.uniform(1.5, 14)
    scatter_mm = rng.choice([4, 7, 12, 18])
    is_smooth = rng.random() < (0.1 if scene.profile.graded else 0.5)
    for channel in scene.find_channels("head") if is_smooth else ():
        _add_smooth_end_face(
            scene, channel, x_mm + rng.normal(0, scatter_mm), level_db, owner_index
        )
    for channel in (
        () if is_smooth else scene.find_channels("head_inner") + scene.find_channels("head_outer")
    ):
        count = 1 + rng.poisson(roughness)
        positions_mm = x_mm + rng.normal(0, scatter_mm, count)
        peak_db = level_db + rng.normal(-2, 4, count)
        depth_mm = rng.uniform(rng.choice([8, 28]), 120 if scene.profile.graded else 80, count)
        scene.add_point_reflectors(
            channel,
            positions_mm,
            depth_mm,
            peak_db,
            owner_index,
            spread=rng.uniform(0.3, 0.7, count),
        )
    for channel in scene.find_channels("head_straight"):
        direction, count = scene.get_direction(channel), int(rng.integers(0, 4))
        positions_mm = x_mm + rng.normal(0, 3, count)
        scene.add_point_reflectors(
            channel,
            positions_mm,
            rng.uniform(6, 48, count),
            rng.uniform(-4, 12, count),
            owner_index,
        )
        if rng.random() < 0.7:  # The lower corner of the head reflects via the end face.
            corner_image_mm = x_mm + direction * rng.uniform(42, 66)
            scene.add_point_reflectors(
                channel, corner_image_mm, rng.uniform(34, 48), rng.uniform(-4, 10), spread=0.6
            )
        if rng.random() < 0.2:  # A battered end tilts the probe, so the echo trace starts early.
            fraction = np.linspace(0, 1, 7)
            early_positions_mm = x_mm - direction * (rng.uniform(20, 90) + 40 * fraction)
            scene.add_point_reflectors(
                channel, early_positions_mm, 12 + 40 * fraction, rng.uniform(2, 9), spread=0.4
            )
    corners_db = (
        rng.uniform(min_amplitude_db, 16) if min_amplitude_db > 0 or rng.random() < 0.75 else -30
    )
    for channel in scene.find_channels("web"):
        corner_mm = scene.height_mm - rng.uniform(0, 8)
        scene.add_point_reflectors(
            channel, x_mm, corner_mm, corners_db + rng.normal(0, 4), owner_index, spread=0.6
        )
    gap_mm = rng.choice([3, 8, 14, 45], p=[0.3, 0.3, 0.25, 0.15])
    scene.add_back_wall_shadow(
        x_mm - gap_mm * rng.uniform(0.3, 1.3), x_mm + gap_mm * rng.uniform(0.3, 1.3)
    )


def _sample_hole_depth_mm(scene: Scene) -> float:
    """Sample a hole depth: the neutral axis, or 79 mm above the base of a heavy rail."""
    return scene.height_mm - min(0.45 * scene.height_mm, 80) - scene.rng.uniform(-6, 7)


def _sample_hole_amplitudes(scene: Scene) -> dict[int, float]:
    rng = scene.rng
    level_db = rng.uniform(6, 19)
    peak_db_by_channel = {
        channel: level_db + rng.normal(0, 4) for channel in scene.find_channels("web")
    }
    return peak_db_by_channel | {scene.normal_channel: rng.uniform(5, 17)}


def add_joint(scene: Scene, x_mm: float) -> list[Hole]:
    """Add a rail end with two to four bolt holes on each side, and return the holes."""
    rng = scene.rng
    add_rail_end(scene, x_mm, scene.add_feature(RailFeature("joint", x_mm)))
    if rng.random() < 0.5:
        spacing_mm = np.array([rng.uniform(90, 105), rng.uniform(200, 225), 130, 130])
    else:
        spacing_mm = np.array([rng.uniform(52, 85), *[rng.uniform(125, 165)] * 3])
    depth_mm, radius_mm = _sample_hole_depth_mm(scene), rng.uniform(13, 18.5)
    peak_db_by_channel = _sample_hole_amplitudes(scene)
    creeping_wave_offset_db = -rng.uniform(3, 25)
    count, holes = rng.choice([2, 3, 3, 4]), []
    # The first hole on this side is hidden or not drilled; 0 is neither side.
    missing_side = rng.choice([-1, 0, 1], p=[0.07, 0.86, 0.07])
    for side in (-1, 1):
        for index, distance_mm in enumerate(spacing_mm[:count].cumsum()):
            if index or side != missing_side:
                hole_position_mm = x_mm + side * distance_mm + rng.normal(0, 3)
                end_mm = None if index else x_mm
                holes.append(
                    Hole(hole_position_mm, depth_mm + rng.normal(0, 1.2), radius_mm, end_mm)
                )
        if count < 4 and rng.random() < 0.3:  # These holes hold the bond wires of a track circuit.
            holes += _create_bond_holes(
                scene, holes[-1].x_mm + side * rng.uniform(130, 220), side, depth_mm
            )
    for hole in holes:
        add_hole(scene, hole, peak_db_by_channel, creeping_wave_offset_db)
    _add_fishplate_clutter(scene, x_mm)
    _add_gap_echoes(scene, x_mm)
    return holes


def _create_bond_holes(scene: Scene, x_mm: float, side: int, depth_mm: float) -> list[Hole]:
    rng = scene.rng
    radius_mm, spacing_mm = rng.uniform(4, 11.5), side * rng.uniform(45, 90)
    depth_mm -= rng.uniform(0, 10)
    return [
        Hole(x_mm + index * spacing_mm, depth_mm, radius_mm, None)
        for index in range(rng.integers(1, 3))
    ]


def _add_fishplate_clutter(scene: Scene, x_mm: float) -> None:
    """Add many weak echoes from mode conversions and worn fishplate seats."""
    rng = scene.rng
    mean_echo_count = rng.choice([0.5, 2, 9])
    for channel in scene.find_channels("web"):
        count = rng.poisson(mean_echo_count)
        positions_mm = x_mm + rng.normal(0, 200, count)
        depth_mm = scene.height_mm + rng.uniform(-66, 29, count)
        peak_db = rng.uniform(-6, -1.5, count)
        scene.add_point_reflectors(
            channel, positions_mm, depth_mm, peak_db, spread=rng.uniform(0.3, 1, count)
        )
        for start_mm in x_mm + rng.normal(0, 250, rng.poisson(mean_echo_count / 2)):
            steps = scene.find_steps_between(channel, start_mm, start_mm + rng.uniform(6, 30))
            ringing_mm = scene.height_mm + rng.choice([rng.uniform(-46, -11), rng.uniform(7, 24)])
            scene.add_planar_reflector(channel, steps, ringing_mm, rng.uniform(-6, 1))
    for channel in scene.find_channels("head"):
        count = rng.poisson(0.5)
        positions_mm, depth_mm = x_mm + rng.normal(0, 170, count), rng.uniform(42, 62, count)
        scene.add_point_reflectors(
            channel, positions_mm, depth_mm, rng.uniform(-5, 1.5, count), spread=0.4
        )
        for start_mm in x_mm + rng.normal(0, 300, rng.poisson(0.3)):
            steps = scene.find_steps_between(channel, start_mm, start_mm + rng.uniform(3, 16))
            scene.add_planar_reflector(channel, steps, rng.uniform(48, 62), rng.uniform(-6, 2))
    if rng.random() < 0.25:  # A side lobe of a head probe reaches the first hole.
        channel = rng.choice(scene.find_channels("head") or [scene.normal_channel])
        fraction = np.linspace(0, 1, 6)
        positions_mm = x_mm - scene.get_direction(channel) * (rng.uniform(60, 100) + 45 * fraction)
        scene.add_point_reflectors(
            channel, positions_mm, 55 + 60 * fraction, rng.uniform(-5, 3, 6), spread=0.12
        )
    if rng.random() < 0.3:
        start_mm = x_mm + rng.uniform(-300, 250)
        steps = scene.find_steps_between(
            scene.normal_channel, start_mm, start_mm + rng.uniform(10, 70)
        )
        scene.add_planar_reflector(
            scene.normal_channel, steps, rng.uniform(38, 48), rng.uniform(-6, -2)
        )
    for start_mm in x_mm + rng.normal(0, 150, rng.poisson(0.7)):
        scene.add_back_wall_shadow(start_mm, start_mm + rng.uniform(3, 25), rng.uniform(10, 40))


def add_isolated_holes(scene: Scene, x_mm: float) -> list[Hole]:
    """Add bond-wire holes, or a bolt hole left from a former joint, and return the holes."""
    rng = scene.rng
    depth_mm, peak_db_by_channel = _sample_hole_depth_mm(scene), _sample_hole_amplitudes(scene)
    bolt_hole = Hole(x_mm, depth_mm, rng.uniform(13, 18), None)
    holes = [bolt_hole] if rng.random() < 0.4 else _create_bond_holes(scene, x_mm - 30, 1, depth_mm)
    for hole in holes:
        add_hole(scene, hole, peak_db_by_channel, -rng.uniform(6, 25))
    return holes


def add_weld(scene: Scene, x_mm: float) -> None:
    """Add a weld.

    A flash-butt weld gives almost no echo. The collar of a thermite weld reflects from its far
    edge.
    """
    rng = scene.rng
    is_thermite = rng.random() < 0.6
    owner_index = scene.add_feature(RailFeature("weld", x_mm)) if is_thermite else NO_OWNER
    half_length_mm = rng.uniform(14, 24)
    level_db = rng.uniform(1, 8) if is_thermite else rng.uniform(-9, -4)
    for channel in scene.find_channels("head") + scene.find_channels("web"):
        is_web_probe = scene.profile.channels[channel].role == "web"
        depth_mm = scene.height_mm + rng.uniform(8, 18) if is_web_probe else rng.uniform(42, 60)
        edge_mm = x_mm + scene.get_direction(channel) * half_length_mm
        scene.add_point_reflectors(
            channel, edge_mm, depth_mm, level_db + rng.normal(0, 2), owner_index, spread=0.5
        )
    scene.add_back_wall_shadow(
        x_mm - half_length_mm * 0.4, x_mm + half_length_mm * 0.4, rng.uniform(0, 25)
    )
