"""The definition of when two detections on one rail are the same flaw.

Two detections are the same flaw if they agree in position, depth and kind (`is_same_flaw`).
`is_repeat_detection` adds the fragments that the windows of one run cut a flaw into, and
`get_match_cost_mm` ranks matches where a flaw's class may have changed, as between two runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edge.core.events import RailFinding
from edge.core.rail_classes import (
    BACK_WALL_LOSS,
    BROKEN_RAIL,
    LONG_CRACKS,
    UNEXPLAINED_ECHO,
    get_flaw_kind,
)

MAX_CENTRE_DISTANCE_MM = 60.0  # under half the pitch of bolt holes
MAX_DEPTH_DIFFERENCE_MM = 45.0  # the head's depth, within which a bounce makes depth ambiguous
MAX_FRAGMENT_GAP_MM = 120.0  # between two fragments of one long flaw
MAX_BACK_WALL_GAP_MM = 1000.0  # between two losses of the back wall
KIND_MISMATCH_COST_MM = 40.0


@dataclass(frozen=True)
class FlawRegion:
    """The class and location of a detection: all that matching depends on."""

    class_name: str
    from_mm: float
    to_mm: float
    depth_mm: float
    is_fragment: bool = False  # it may be one part of a longer flaw

    @staticmethod
    def from_finding(finding: RailFinding) -> FlawRegion:
        half_length_mm = (finding.extent_mm or 0) / 2
        return FlawRegion(
            finding.class_,
            finding.position_mm - half_length_mm,
            finding.position_mm + half_length_mm,
            finding.depth_mm,
            is_fragment=finding.by == "rule" or finding.class_ in LONG_CRACKS,
        )

    @property
    def centre_mm(self) -> float:
        return (self.from_mm + self.to_mm) / 2

    @property
    def length_mm(self) -> float:
        return self.to_mm - self.from_mm

    def move_to(self, centre_mm: float) -> FlawRegion:
        """Return the region with its centre at `centre_mm`, as on another run's axis."""
        half_length_mm = self.length_mm / 2
        return replace(self, from_mm=centre_mm - half_length_mm, to_mm=centre_mm + half_length_mm)


def is_same_position(first: FlawRegion, second: FlawRegion, tolerance_mm: float = 0) -> bool:
    """Return whether the centres are close, or the longer region contains the other's centre."""
    max_distance_mm = max(MAX_CENTRE_DISTANCE_MM, first.length_mm / 2, second.length_mm / 2)
    return abs(first.centre_mm - second.centre_mm) <= max_distance_mm + tolerance_mm


def is_same_depth(first_depth_mm: float, second_depth_mm: float) -> bool:
    return abs(first_depth_mm - second_depth_mm) <= MAX_DEPTH_DIFFERENCE_MM


def is_same_kind(first: FlawRegion, second: FlawRegion) -> bool:
    return get_flaw_kind(first.class_name) == get_flaw_kind(second.class_name)


def is_depth_compatible(first: FlawRegion, second: FlawRegion) -> bool:
    """Return whether the depths of two regions allow them to be one flaw.

    A broken rail spans all depths. A loss of the back wall has no depth, and only a long crack can
    cause it.
    """
    class_names = {first.class_name, second.class_name}
    if BACK_WALL_LOSS in class_names:
        return class_names <= {BACK_WALL_LOSS, *LONG_CRACKS}
    return BROKEN_RAIL in class_names or is_same_depth(first.depth_mm, second.depth_mm)


def is_same_flaw(first: FlawRegion, second: FlawRegion) -> bool:
    return (
        is_same_position(first, second)
        and is_depth_compatible(first, second)
        and is_same_kind(first, second)
    )


def get_match_cost_mm(
    first: FlawRegion, second: FlawRegion, tolerance_mm: float = 0
) -> float | None:
    """Return the cost of pairing two regions, or None if position or depth excludes a match.

    A different kind only adds to the cost: the class depends on the probe that detects a flaw.
    `tolerance_mm` is the error of the alignment that put both regions on one axis.
    """
    if not (is_same_position(first, second, tolerance_mm) and is_depth_compatible(first, second)):
        return None
    cost_mm = min(abs(first.centre_mm - second.centre_mm), MAX_CENTRE_DISTANCE_MM + tolerance_mm)
    cost_mm += abs(first.depth_mm - second.depth_mm) / 2
    return cost_mm if is_same_kind(first, second) else cost_mm + KIND_MISMATCH_COST_MM


def is_repeat_detection(
    detection: FlawRegion, observations: Sequence[FlawRegion], span_mm: tuple[float, float]
) -> bool:
    """Return whether `detection` belongs to a flaw that this run has already reported.

    `observations` are that flaw's detections, the reported one first. `span_mm` is the interval
    that all of them cover.
    """
    reported = observations[0]
    gap_mm = max(detection.from_mm - span_mm[1], span_mm[0] - detection.to_mm)
    if detection.class_name == BACK_WALL_LOSS:
        if reported.class_name == BACK_WALL_LOSS:
            return gap_mm <= MAX_BACK_WALL_GAP_MM
        return _covers_rule_hit(reported, detection, gap_mm)
    if not is_depth_compatible(detection, reported):
        return False
    if not is_same_kind(detection, reported):
        is_unclassified = detection.class_name == UNEXPLAINED_ECHO
        return is_unclassified and _covers_rule_hit(reported, detection, gap_mm)
    if detection.is_fragment:
        return gap_mm <= MAX_FRAGMENT_GAP_MM
    # Compared with every observation, so that a row of separate flaws never chains into one.
    return all(is_same_position(detection, observation) for observation in observations)


def _covers_rule_hit(flaw: FlawRegion, rule_hit: FlawRegion, gap_mm: float) -> bool:
    """A rule assigns no class, so its hit matches any flaw that contains it or that it extends."""
    if flaw.is_fragment:
        return gap_mm <= MAX_FRAGMENT_GAP_MM
    return (
        rule_hit.from_mm >= flaw.from_mm - MAX_FRAGMENT_GAP_MM
        and rule_hit.to_mm <= flaw.to_mm + MAX_FRAGMENT_GAP_MM
    )
