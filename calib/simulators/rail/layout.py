"""Random placement of joints, welds and flaws in a section of rail."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calib.simulators.rail import flaws, landmarks
from calib.simulators.rail.scene import Scene
from edge.core.rail_classes import (
    BROKEN_RAIL,
    FLAWS,
    HEAD_FLAWS,
    HOLE_CRACKS,
    SPLIT_HEAD,
    WEB_CRACK,
)

MIN_DETECTABLE_ECHOES = 3
MAX_PLACEMENT_ATTEMPTS = 30
JOINT_HALF_LENGTH_MM = 700.0
ISOLATED_HOLES_HALF_LENGTH_MM = 150.0
WELD_HALF_LENGTH_MM = 100.0
FLAW_HALF_LENGTH_MM = 165.0
# Fractions of the eligible flaws that lie at a weld, at a joint or next to another flaw, if the
# section has one.
WELD_FLAW_FRACTION, JOINT_FLAW_FRACTION, ADJACENT_FLAW_FRACTION = 0.2, 0.3, 0.15
# The fraction of head and web cracks at a joint that start at the rail end.
RAIL_END_CRACK_FRACTION = 0.7
MIN_RAIL_END_DISTANCE_MM, SHORT_RAIL_END_DISTANCE_MM, MAX_RAIL_END_DISTANCE_MM = 60.0, 160.0, 600.0
# The minimum gap between two flaws, unless one is in the head and the other below it.
MIN_FLAW_CLEARANCE_MM = 100.0
MAX_ADJACENT_FLAW_GAP_MM = 330.0
HOLE_HALF_LENGTH_MM = 40.0  # This includes a crack at the hole.
# The fraction applies to horizontal cracks.
SHORT_CRACK_LENGTH_RANGE_MM, LONG_CRACK_FRACTION = (16.0, 220.0), 0.2


@dataclass(frozen=True)
class FeatureSpacing:
    """Mean distances between features, and the distribution of flaw sizes."""

    joint_mm: float
    weld_mm: float
    flaw_mm: float
    worn_fraction: float = 0.05
    # The fraction of joints with a rail-end crack, in addition to the flaws from `flaw_mm`.
    cracked_end_fraction: float = 0
    # The length range of long horizontal cracks.
    long_crack_length_range_mm: tuple[float, float] = (SHORT_CRACK_LENGTH_RANGE_MM[1], 10_000)
    # The echo counts and the fraction of weak flaws. A broken rail is never weak, so the fraction
    # is raised for the other classes, which puts 20% of all flaws at the detection floor.
    weak_flaw_echo_counts: tuple[int, ...] = (MIN_DETECTABLE_ECHOES,)
    weak_flaw_fraction: float = 0.2 * len(FLAWS) / (len(FLAWS) - 1)


@dataclass(frozen=True)
class _Extent:
    x_mm: float
    half_length_mm: float
    name: str = ""

    def compute_gap_mm(self, other: _Extent) -> float:
        return abs(self.x_mm - other.x_mm) - self.half_length_mm - other.half_length_mm

    def can_overlap(self, other: _Extent) -> bool:
        names = {self.name, other.name}
        head_flaw_names = names & set(HEAD_FLAWS)
        return len(head_flaw_names) == 1 and bool(
            names - head_flaw_names - {SPLIT_HEAD, BROKEN_RAIL}
        )


def _list_detectable_classes(scene: Scene) -> list[str]:
    """Return the flaw classes that the probes of the scene's instrument can detect."""
    required_roles = flaws.HEAD_ROLES
    has_both_web_probes = bool(scene.find_channels("web", 1) and scene.find_channels("web", -1))
    return [
        name
        for name in FLAWS
        if (
            scene.find_channels(required_roles[name])
            if name in required_roles
            else has_both_web_probes or name == SPLIT_HEAD
        )
    ]


class SectionLayout:
    def __init__(self, scene: Scene, spacing: FeatureSpacing, from_mm: float, to_mm: float) -> None:
        self._scene, self._spacing = scene, spacing
        self._from_mm, self._to_mm = from_mm, to_mm
        self._reserved_extents: list[_Extent] = []
        self._flaw_extents: list[_Extent] = []
        self._holes: list[landmarks.Hole] = []
        self._joints_mm: list[float] = []
        self._welds_mm: list[float] = []

    @property
    def _rng(self) -> np.random.Generator:
        return self._scene.rng

    def add_features(self) -> None:
        scene, spacing = self._scene, self._spacing
        self._joints_mm = self._reserve_positions(spacing.joint_mm, JOINT_HALF_LENGTH_MM)
        for x_mm in self._joints_mm:
            self._holes += landmarks.add_joint(scene, x_mm)
        for x_mm in self._reserve_positions(spacing.joint_mm * 3, ISOLATED_HOLES_HALF_LENGTH_MM):
            self._holes += landmarks.add_isolated_holes(scene, x_mm)
        self._welds_mm = self._reserve_positions(spacing.weld_mm, WELD_HALF_LENGTH_MM)
        for x_mm in self._welds_mm:
            landmarks.add_weld(scene, x_mm)
        for x_mm in self._joints_mm:
            if self._rng.random() < spacing.cracked_end_fraction:
                self._add_rail_end_crack(WEB_CRACK, x_mm, int(self._rng.choice([-1, 1])))
        self.add_flaws(spacing.flaw_mm)

    def add_flaws(self, spacing_mm: float) -> None:
        scene, spacing = self._scene, self._spacing
        class_names = [
            name
            for name in _list_detectable_classes(scene)
            if self._joints_mm or name not in HOLE_CRACKS
        ]
        for name in self._rng.choice(class_names, self._sample_count(spacing_mm)).tolist():
            is_weak = name != BROKEN_RAIL and self._rng.random() < spacing.weak_flaw_fraction
            max_echo_count = (
                int(self._rng.choice(spacing.weak_flaw_echo_counts)) if is_weak else None
            )
            (self._add_hole_crack if name in HOLE_CRACKS else self._add_flaw)(name, max_echo_count)

    def _sample_count(self, spacing_mm: float) -> int:
        return int((self._to_mm - self._from_mm) / spacing_mm + self._rng.random())

    def _reserve_positions(self, spacing_mm: float, half_length_mm: float) -> list[float]:
        positions_mm = (
            self._reserve_position(half_length_mm) for _ in range(self._sample_count(spacing_mm))
        )
        return [x_mm for x_mm in positions_mm if x_mm is not None]

    def _reserve_position(self, half_length_mm: float, margin_mm: float = 0) -> float | None:
        """Reserve a free position at least `margin_mm` inside the section, or return None."""
        low_mm, high_mm = self._from_mm + margin_mm, self._to_mm - margin_mm
        for x_mm in (
            self._rng.uniform(low_mm, high_mm, MAX_PLACEMENT_ATTEMPTS).tolist()
            if low_mm < high_mm
            else ()
        ):
            extent = _Extent(x_mm, half_length_mm)
            if all(extent.compute_gap_mm(other) > 0 for other in self._reserved_extents):
                self._reserved_extents.append(extent)
                return extent.x_mm
        return None

    def _has_flaw_clearance(self, extent: _Extent) -> bool:
        return all(
            extent.compute_gap_mm(other) > MIN_FLAW_CLEARANCE_MM or extent.can_overlap(other)
            for other in self._flaw_extents
        )

    def _add_hole_crack(self, name: str, max_echo_count: int | None) -> None:
        candidate_holes = [
            hole
            for hole in self._holes
            if flaws.is_hole_crack_detectable(name, hole)
            and self._has_flaw_clearance(_Extent(hole.x_mm, HOLE_HALF_LENGTH_MM, name))
        ]
        # The hole next to a rail end takes the impact of every wheel, so it cracks more often.
        if candidate_holes:
            weights = np.array([1 if hole.rail_end_mm is None else 3 for hole in candidate_holes])
            hole = candidate_holes[
                self._rng.choice(len(candidate_holes), p=weights / weights.sum())
            ]
            flaws.add_hole_crack(self._scene, name, hole, max_echo_count)
            self._flaw_extents.append(_Extent(hole.x_mm, HOLE_HALF_LENGTH_MM, name))

    def _sample_horizontal_length_mm(self, name: str) -> float | None:
        """Sample the length of a horizontal crack, or return None for any other flaw."""
        rng = self._rng
        if name != SPLIT_HEAD and (
            name != WEB_CRACK or rng.random() < flaws.SLANTED_CRACK_FRACTION
        ):
            return None
        lengths_mm = (
            self._spacing.long_crack_length_range_mm
            if rng.random() < LONG_CRACK_FRACTION
            else SHORT_CRACK_LENGTH_RANGE_MM
        )
        return float(np.exp(rng.uniform(*np.log(lengths_mm))))

    def _add_flaw(self, name: str, max_echo_count: int | None) -> None:
        rng = self._rng
        horizontal_length_mm = None if max_echo_count else self._sample_horizontal_length_mm(name)
        half_length_mm, x_mm = (horizontal_length_mm or 0) / 2, None
        random_value, side = rng.random(), int(rng.choice([-1, 1]))
        if horizontal_length_mm and horizontal_length_mm > SHORT_CRACK_LENGTH_RANGE_MM[1]:
            x_mm = self._reserve_position(half_length_mm + FLAW_HALF_LENGTH_MM, half_length_mm)
        elif random_value < WELD_FLAW_FRACTION and self._welds_mm:
            x_mm = rng.choice(self._welds_mm) + rng.uniform(-30, 30)
        elif random_value > 1 - JOINT_FLAW_FRACTION and self._joints_mm and name != BROKEN_RAIL:
            end_mm = rng.choice(self._joints_mm)
            if (
                name in (SPLIT_HEAD, WEB_CRACK)
                and not max_echo_count
                and rng.random() < RAIL_END_CRACK_FRACTION
            ):
                return self._add_rail_end_crack(name, end_mm, side)
            max_distance_mm = rng.choice([SHORT_RAIL_END_DISTANCE_MM, MAX_RAIL_END_DISTANCE_MM])
            x_mm = end_mm + side * (
                half_length_mm + rng.uniform(MIN_RAIL_END_DISTANCE_MM, max_distance_mm)
            )
        elif self._flaw_extents and name != BROKEN_RAIL and rng.random() < ADJACENT_FLAW_FRACTION:
            other = self._flaw_extents[rng.integers(len(self._flaw_extents))]
            x_mm = other.x_mm + side * (
                other.half_length_mm + half_length_mm + rng.uniform(0, MAX_ADJACENT_FLAW_GAP_MM)
            )
        if x_mm is None or not self._is_valid_extent(_Extent(x_mm, half_length_mm, name)):
            x_mm = self._reserve_position(half_length_mm + FLAW_HALF_LENGTH_MM, half_length_mm)
        if x_mm is not None and self._is_valid_extent(
            extent := _Extent(x_mm, half_length_mm, name)
        ):
            flaws.add_flaw(self._scene, name, x_mm, max_echo_count, horizontal_length_mm)
            self._flaw_extents.append(extent)
        return None

    def _is_valid_extent(self, extent: _Extent) -> bool:
        """Check the clearances. A web crack at a hole is invalid, since it is a hole crack."""
        is_at_hole = any(
            extent.compute_gap_mm(_Extent(hole.x_mm, HOLE_HALF_LENGTH_MM)) < 35
            for hole in self._holes
        )
        is_at_rail_end = any(
            extent.compute_gap_mm(_Extent(x_mm, MIN_RAIL_END_DISTANCE_MM)) < 0
            for x_mm in self._joints_mm
        )
        return (
            self._has_flaw_clearance(extent)
            and not is_at_rail_end
            and not (is_at_hole and extent.name == WEB_CRACK)
        )

    def _add_rail_end_crack(self, name: str, end_mm: float, side: int) -> None:
        length_mm = self._rng.uniform(20, 110)
        extent = _Extent(end_mm + side * length_mm / 2, length_mm / 2, name)
        if self._has_flaw_clearance(extent):
            flaws.add_rail_end_crack(self._scene, name, end_mm, side * length_mm)
            self._flaw_extents.append(extent)
