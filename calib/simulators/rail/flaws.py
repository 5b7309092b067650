"""Rail flaws, each modelled as the set of reflectors that its shape produces."""

import numpy as np

from calib.simulators.rail.landmarks import Hole, add_rail_end
from calib.simulators.rail.scene import RailFeature, Scene

HEAD_ROLES = {
    "head_inside": "head_inner",
    "head_middle": "head_straight",
    "head_outside": "head_outer",
}
WEAK_FLAW_AMPLITUDE_RANGE_DB = (2, 10)
SLANTED_CRACK_FRACTION = 0.45  # The fraction of web cracks that are slanted.


def add_flaw(
    scene: Scene,
    name: str,
    x_mm: float,
    max_echo_count: int | None,
    horizontal_length_mm: float | None,
) -> None:
    """Add a flaw of class `name` at `x_mm`.

    With `max_echo_count`, the flaw is a small smooth facet that returns at most that many echoes.
    With `horizontal_length_mm`, it is a horizontal crack of that length.
    """
    rng, owner_index = scene.rng, scene.add_feature(RailFeature(name, x_mm, max_echo_count))
    depth_range_mm = (12, 40) if name == "split_head" else (45, scene.height_mm - 26)
    if name in HEAD_ROLES:
        _add_head_flaw(scene, HEAD_ROLES[name], x_mm, owner_index, bool(max_echo_count))
    elif name == "base_crack":
        _add_base_crack(scene, x_mm, owner_index, bool(max_echo_count))
    elif name == "broken_rail":
        add_rail_end(scene, x_mm, owner_index, min_amplitude_db=5)
    elif max_echo_count:
        scene.add_point_reflectors(
            scene.normal_channel,
            x_mm,
            rng.uniform(*depth_range_mm),
            rng.uniform(*WEAK_FLAW_AMPLITUDE_RANGE_DB) + 2,
            owner_index,
        )
    elif horizontal_length_mm:
        _add_horizontal_crack(
            scene, x_mm, horizontal_length_mm / 2, rng.uniform(*depth_range_mm), owner_index
        )
    else:
        depth_mm = rng.uniform(38, rng.choice([58, scene.height_mm - 31]))
        _add_slanted_crack(
            scene, rng.choice(scene.find_channels("web")), x_mm, depth_mm, owner_index
        )


def add_rail_end_crack(scene: Scene, name: str, end_mm: float, length_mm: float) -> None:
    """Add a crack in or under the head, from the rail end to `end_mm` + `length_mm` (signed)."""
    rng, x_mm, half_length_mm = scene.rng, end_mm + length_mm / 2, abs(length_mm) / 2
    owner_index = scene.add_feature(RailFeature(name, x_mm))
    if name == "split_head":
        _add_horizontal_crack(scene, x_mm, half_length_mm, rng.uniform(12, 38), owner_index)
        return
    end_facing_channel = scene.find_channels("web", -1 if length_mm > 0 else 1)[0]
    depth_mm = rng.uniform(38, 54)
    if rng.random() < 0.25:
        _add_slanted_crack(scene, end_facing_channel, x_mm, depth_mm, owner_index)
        return
    # The crack has turned down into the web, or only its multiple echo is in the gate.
    if rng.random() < 0.6:
        depth_mm = max(depth_mm, scene.height_mm - rng.uniform(105, rng.choice([120, 140])))
    _add_horizontal_crack(scene, x_mm, half_length_mm, depth_mm, owner_index)
    for corner_mm in (end_mm, end_mm + length_mm):
        if rng.random() < 0.6:
            top_mm, peak_db = depth_mm - rng.uniform(-3, 10), rng.uniform(0, 15)
            scene.add_point_reflectors(
                rng.choice(scene.find_channels("web")),
                corner_mm + rng.normal(0, 5),
                top_mm,
                peak_db,
                owner_index,
            )


def _add_head_flaw(scene: Scene, role: str, x_mm: float, owner_index: int, is_weak: bool) -> None:
    """Add a transverse crack, detected directly or after reflections under the head."""
    rng = scene.rng
    facing_channels = scene.find_channels(role)
    max_depth_mm = (
        46
        if role == "head_straight"
        else min(110, 240 * scene.profile.channels[facing_channels[0]].vertical_component)
    )
    depth_mm = rng.uniform(10, max_depth_mm)
    if is_weak:
        scene.add_point_reflectors(
            rng.choice(facing_channels),
            x_mm,
            depth_mm,
            rng.uniform(*WEAK_FLAW_AMPLITUDE_RANGE_DB),
            owner_index,
        )
        return
    kind = rng.choice(["weak", "small", "grown", "shelled"], p=[0.15, 0.4, 0.27, 0.18])
    if kind == "weak":
        _add_weak_head_flaw(
            scene, rng.choice(facing_channels), x_mm, min(depth_mm, max_depth_mm - 6), owner_index
        )
        return
    peak_db = rng.uniform(2, 16) + scene.recording_threshold_db / 6 + 1
    half_length_mm = {"small": 2, "grown": rng.uniform(3, 12), "shelled": rng.uniform(12, 35)}[kind]
    for index, channel in enumerate(rng.permutation(facing_channels)):
        if index and kind == "small" and rng.random() < 0.5:
            continue
        count = int(rng.integers(1, 4) if kind == "small" else rng.integers(4, 14))
        depths_mm = np.clip(
            depth_mm + rng.normal(0, 4 if kind == "small" else 9, count), 7, max_depth_mm
        )
        if kind != "small":
            depths_mm[::2] = rng.uniform(9, 34, len(depths_mm[::2]))
        amplitudes_db = peak_db - np.r_[0, rng.uniform(0, 7, count - 1)]
        positions_mm = x_mm + rng.uniform(-half_length_mm, half_length_mm, count)
        scene.add_point_reflectors(
            channel,
            positions_mm,
            depths_mm,
            amplitudes_db,
            owner_index,
            spread=rng.uniform(0.5, 1.1, count),
        )
    # The rough crack face also scatters sound to the other head probes.
    for channel in set(scene.find_channels("head")) - set(facing_channels):
        count = rng.poisson(0.5 if kind == "small" else 2)
        positions_mm = x_mm + rng.uniform(-half_length_mm, half_length_mm, count)
        depths_mm = np.where(
            rng.random(count) < 0.7, rng.uniform(9, 38, count), rng.uniform(38, 72, count)
        )
        amplitudes_db = peak_db - rng.uniform(7, 14, count)
        scene.add_point_reflectors(
            channel, positions_mm, depths_mm, amplitudes_db, owner_index, spread=0.5
        )
    if kind == "small":
        return
    for channel in [*scene.find_channels("web"), scene.normal_channel]:
        count = rng.poisson(rng.choice([0.3, 4]))
        scatter_depth_mm = 170 if channel == scene.normal_channel and kind == "shelled" else 35
        positions_mm = x_mm + rng.uniform(-half_length_mm, half_length_mm, count)
        depths_mm = rng.uniform(8, scatter_depth_mm, count)
        amplitudes_db = rng.uniform(-6, 6, count)
        scene.add_point_reflectors(channel, positions_mm, depths_mm, amplitudes_db, spread=0.15)
    scene.add_back_wall_shadow(
        x_mm - half_length_mm,
        x_mm + half_length_mm,
        60 if kind == "shelled" else rng.uniform(0, 35),
    )


def _add_weak_head_flaw(
    scene: Scene, channel: int, x_mm: float, depth_mm: float, owner_index: int
) -> None:
    """Add a rough crack face about 10 mm high.

    It gives a long echo trace just above the evaluation level, and weak echoes on the other head
    probes with the same direction.
    """
    rng = scene.rng
    peak_db = rng.uniform(1.5, 4.5) + scene.recording_threshold_db / 6 + 1
    depths_mm = depth_mm + np.array([0, -1, 1]) * rng.uniform(2, 5, 3)
    amplitudes_db = peak_db - np.r_[0, rng.uniform(1, 4, 2)]
    scene.add_point_reflectors(
        channel, x_mm + rng.normal(0, 1, 3), depths_mm, amplitudes_db, owner_index, spread=0.9
    )
    for other_channel in set(scene.find_channels("head", scene.get_direction(channel))) - {channel}:
        count = rng.poisson(1.5)
        positions_mm, depths_mm = x_mm + rng.normal(0, 2, count), rng.uniform(10, 44, count)
        scene.add_point_reflectors(
            other_channel, positions_mm, depths_mm, peak_db - rng.uniform(4, 9, count), spread=0.7
        )


def _add_base_crack(scene: Scene, x_mm: float, owner_index: int, is_weak: bool) -> None:
    """Add a base crack. Its corner with the base reflects to both web probes."""
    rng = scene.rng
    depth_mm = scene.height_mm - rng.uniform(0, 5)
    peak_db = rng.uniform(*WEAK_FLAW_AMPLITUDE_RANGE_DB) if is_weak else rng.uniform(4, 24)
    for index, channel in enumerate(
        rng.permutation(scene.find_channels("web"))[: 1 if is_weak else None]
    ):
        level_db = peak_db - index * rng.uniform(0, 7)
        scene.add_point_reflectors(
            channel, x_mm, depth_mm, level_db, owner_index, spread=rng.uniform(0.4, 1)
        )


def _add_horizontal_crack(
    scene: Scene, x_mm: float, half_length_mm: float, depth_mm: float, owner_index: int
) -> None:
    """Add a horizontal crack: a 0° echo line, its multiples, and a back-wall shadow."""
    rng = scene.rng
    steps = scene.find_steps_between(
        scene.normal_channel, x_mm - half_length_mm, x_mm + half_length_mm
    )
    relative_position = np.linspace(-1, 1, len(steps))
    depths_mm = (
        depth_mm
        + relative_position * rng.normal(0, 2)
        + 0.5 * scene.generate_smooth_noise(len(steps), 20)
    )
    level_db = (
        rng.uniform(0.5, rng.choice([5, 22, 22, 22]))
        + scene.recording_threshold_db / 2
        + 3
        + 1.5 * scene.generate_smooth_noise(len(steps), 12)
    )
    # The amplitude falls off at both ends of the crack.
    level_db -= (
        7 * np.clip(1 - (1 - abs(relative_position)) * max(1, half_length_mm / 110), 0, 1) ** 4
    )
    scene.add_planar_reflector(scene.normal_channel, steps, depths_mm, level_db, owner_index)
    bounce_loss_db = rng.uniform(2, 9)
    for bounce in range(2, int(190 / depth_mm) + 1):
        scene.add_planar_reflector(
            scene.normal_channel,
            steps,
            depths_mm * bounce,
            level_db - bounce_loss_db * (bounce - 1),
        )
    scene.add_back_wall_shadow(x_mm - half_length_mm, x_mm + half_length_mm, rng.uniform(8, 60))


def _add_slanted_crack(
    scene: Scene, channel: int, x_mm: float, depth_mm: float, owner_index: int
) -> None:
    """Add a crack under the head or in the web that faces the web probe `channel`."""
    rng = scene.rng
    length_mm = rng.uniform(8, 45)
    along_mm = np.linspace(-length_mm / 2, length_mm / 2, int(length_mm / 5) + 1)
    tilt_rad = np.radians(rng.uniform(35, 60))
    positions_mm = x_mm + scene.get_direction(channel) * along_mm * np.cos(tilt_rad)
    peak_db = scene.recording_threshold_db + rng.uniform(6 if length_mm < 25 else 5, 20)
    scene.add_point_reflectors(
        channel,
        positions_mm,
        depth_mm - along_mm * np.sin(tilt_rad),
        peak_db,
        owner_index,
        spread=0.6,
    )


def is_hole_crack_detectable(name: str, hole: Hole) -> bool:
    """Return whether a probe can detect a crack of class `name` at `hole`."""
    if hole.radius_mm < 12:
        return False
    if name == "hole_horizontal":
        return True
    direction = 1 if name.endswith("inside") else -1
    faces_rail_end = hole.rail_end_mm is not None and (hole.rail_end_mm - hole.x_mm) * direction > 0
    if "inverted" in name:
        return faces_rail_end
    # Between a rail end and its first hole, a probe has room to detect only an upper crack.
    return hole.rail_end_mm is None or faces_rail_end or "upper" in name


def add_hole_crack(scene: Scene, name: str, hole: Hole, max_echo_count: int | None) -> None:
    """Add a crack that grows from a bolt hole. The "inside" classes face the forward probe."""
    rng = scene.rng
    length_mm = rng.uniform(3, 8) if max_echo_count else np.exp(rng.uniform(np.log(6), np.log(45)))
    peak_db = rng.uniform(*WEAK_FLAW_AMPLITUDE_RANGE_DB) if max_echo_count else rng.uniform(2, 16)
    if name == "hole_horizontal":
        side = rng.choice([-1, 1])
        root_mm = hole.x_mm + side * (hole.radius_mm + 2)
        ends_mm = sorted((root_mm, root_mm + side * (length_mm + 12)))
        owner_index = scene.add_feature(RailFeature(name, sum(ends_mm) / 2, max_echo_count))
        steps = scene.find_steps_between(scene.normal_channel, *ends_mm)
        level_db = peak_db + 2 - 4 * np.linspace(-1, 1, len(steps)) ** 2
        scene.add_planar_reflector(
            scene.normal_channel, steps, hole.depth_mm + rng.uniform(-1, 6), level_db, owner_index
        )
        if not max_echo_count:
            scene.add_back_wall_shadow(ends_mm[0], ends_mm[1], rng.uniform(15, 60))
        return
    direction = 1 if name.endswith("inside") else -1
    is_upper = "upper" in name
    if is_upper and not max_echo_count and rng.random() < 0.3:
        length_mm = rng.uniform(45, 90)  # The crack extends into the head.
    radial_distance_mm = hole.radius_mm + (
        np.array([length_mm]) if max_echo_count else np.arange(3, length_mm, 4)
    )
    if not max_echo_count and "inverted" not in name and rng.random() < 0.25:
        # Near the hole, the crack is closed or faces away from the probe.
        radial_distance_mm = radial_distance_mm + rng.uniform(10, 45)
    tilt_rad = np.radians(rng.uniform(30, 52) if is_upper else rng.uniform(35, 62))
    if "inverted" in name:  # Its root overlaps the mirrored echo trace of the hole.
        radial_distance_mm = radial_distance_mm + 8
    sign = 1 if is_upper else -1
    centre_mm, probe_range_mm = hole.x_mm, hole.probe_range_mm
    if "inverted" in name and hole.rail_end_mm is not None:
        centre_mm = 2 * hole.rail_end_mm - hole.x_mm
    positions_mm = centre_mm + sign * direction * radial_distance_mm * np.cos(tilt_rad)
    depths_mm = np.clip(
        hole.depth_mm - sign * radial_distance_mm * np.sin(tilt_rad), 10, scene.height_mm - 14
    )
    owner_index = scene.add_feature(RailFeature(name, float(positions_mm.mean()), max_echo_count))
    channel = scene.find_channels("web", direction)[0]
    scene.add_point_reflectors(
        channel,
        positions_mm,
        depths_mm,
        peak_db,
        owner_index,
        0,
        rng.uniform(0.4, 0.9),
        probe_range_mm,
    )
    if not max_echo_count and "inverted" not in name:
        scene.add_back_wall_shadow(positions_mm.min(), positions_mm.max(), rng.uniform(0, 50))
