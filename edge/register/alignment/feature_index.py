"""A spatial index of the features of an earlier stretch, for aligning a later stretch to it."""

from __future__ import annotations

import math
from bisect import bisect, bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edge.core.events import Landmark, PointEvent, RailFinding
from edge.core.messages import METRES_PER_DEGREE
from edge.core.rail_classes import JOINT, MARK
from edge.core.rail_matching import MAX_DEPTH_DIFFERENCE_MM, is_same_kind
from edge.core.run_config import RunConfig, normalise_name
from edge.rail.detection.defect_codes import RAIL_END_MM
from edge.rail.position.km_posts import ENCODER_DRIFT, POST_TOLERANCE_M, UNSURE_POST_TOLERANCE_M
from edge.register.alignment.segment_map import (
    AlignmentFeature,
    SegmentMap,
    get_feature_event,
    get_feature_position_mm,
)
from edge.register.observations import Observation

FLAW_FEATURE_KIND = "flaw"
MAX_FEATURE_LENGTH_MM = 200.0  # A longer flaw has no reliable centre.
DENSITY_RADIUS_MM = 150_000.0  # half-width of the window for estimating feature density
NEIGHBOUR_GAP_COUNT = 4  # gaps on each side that are searched for a repeated rail length
RAIL_LENGTH_TOLERANCE_MM, RAIL_LENGTH_TOLERANCE_FRACTION, MAX_MISSED_JOINTS = 60.0, 0.003, 2
GNSS_MATCH_RADIUS_M = 10.0


class IndexedFeature(NamedTuple):
    position_mm: float
    feature: AlignmentFeature
    # A periodic feature is weak evidence: rails of equal length put joints at regular intervals,
    # and cracks are common at joints.
    is_periodic: tuple[bool, bool]  # when approached from (lower, higher) positions


class SearchRange(NamedTuple):
    """An estimated position and its tolerance."""

    centre_mm: float
    radius_mm: float  # half-width of the range


def get_feature_kind(feature: AlignmentFeature) -> str | None:
    if isinstance(feature, Observation):
        return FLAW_FEATURE_KIND if feature.extent_mm <= MAX_FEATURE_LENGTH_MM else None
    return None if feature.class_ == MARK else feature.class_


def get_mark_key(mark: Landmark) -> str:
    """Return a key that identifies the same post or named mark in every run."""
    return f"{mark.chainage_m:.0f} m" if mark.post else normalise_name(mark.text or "")


def _is_repeated_gap(gaps_mm: Sequence[float], index: int) -> bool:
    """Return whether a neighbouring gap implies the same rail length as `gaps_mm[index]`.

    An undetected joint gives a gap of two or three rail lengths.
    """
    for other_index in range(
        max(0, index - NEIGHBOUR_GAP_COUNT), min(len(gaps_mm), index + NEIGHBOUR_GAP_COUNT + 1)
    ):
        short_mm, long_mm = sorted((gaps_mm[index], gaps_mm[other_index]))
        rail_count = min(round(long_mm / max(short_mm, 1)), MAX_MISSED_JOINTS + 1)
        is_multiple = (
            abs(long_mm - rail_count * short_mm)
            <= RAIL_LENGTH_TOLERANCE_MM + RAIL_LENGTH_TOLERANCE_FRACTION * long_mm
        )
        if is_multiple and other_index != index:
            return True
    return False


def _index_features(kind: str, features: Sequence[AlignmentFeature]) -> list[IndexedFeature]:
    positions_mm = [get_feature_position_mm(feature) for feature in features]
    if kind == FLAW_FEATURE_KIND:
        is_at_joint = [_is_at_joint(get_feature_event(feature)) for feature in features]
        periodic_flags = list(zip(is_at_joint, is_at_joint, strict=True))
    else:
        gaps_mm = np.diff(positions_mm).tolist()
        # A single gap may be the standard rail length, so it counts as periodic.
        is_regular = [
            len(gaps_mm) == 1 or _is_repeated_gap(gaps_mm, index) for index in range(len(gaps_mm))
        ]
        periodic_flags = list(pairwise([any(is_regular[:1]), *is_regular, any(is_regular[-1:])]))
    return list(map(IndexedFeature, positions_mm, features, periodic_flags))


def _is_at_joint(event: Landmark | RailFinding) -> bool:
    return (
        isinstance(event, RailFinding)
        and event.landmark == JOINT
        and abs(event.from_landmark_mm or 0) <= RAIL_END_MM
    )


def compute_chainage_tolerance_mm(unsure: bool | None, travelled_mm: float) -> float:
    """Return one run's half of the chainage tolerance, `travelled_mm` after the last post."""
    tolerance_m = UNSURE_POST_TOLERANCE_M if unsure else POST_TOLERANCE_M / 2
    return 1000 * tolerance_m + ENCODER_DRIFT * abs(travelled_mm)


class FeatureIndex:
    def __init__(self, segment_map: SegmentMap) -> None:
        self.segment_map, self.run_config = segment_map, segment_map.run_map.run_config
        self.rails = sorted(segment_map.inspected_intervals)
        features = segment_map.list_features()
        features_by_kind: dict[tuple[int, str], list[AlignmentFeature]] = defaultdict(list)
        for feature in features:
            if kind := get_feature_kind(feature):
                features_by_kind[get_feature_event(feature).rail or 0, kind].append(feature)
        self._indexed_features = {
            key: _index_features(key[1], group) for key, group in features_by_kind.items()
        }
        self._positions_mm = {
            key: [indexed.position_mm for indexed in group]
            for key, group in self._indexed_features.items()
        }
        marks = [landmark for landmark in segment_map.landmarks if landmark.class_ == MARK]
        mark_counts = Counter(map(get_mark_key, marks))
        self.mark_positions_mm = {
            get_mark_key(mark): mark.position_mm
            for mark in marks
            if mark_counts[get_mark_key(mark)] == 1
        }
        events_with_fix = [
            event for event in map(get_feature_event, features) if event.latitude is not None
        ]
        self._fixes = np.reshape(
            [(event.position_mm, event.latitude, event.longitude) for event in events_with_fix],
            (-1, 3),
        )
        self._latitude_range = (
            min(self._fixes[:, 1], default=90),
            max(self._fixes[:, 1], default=-90),
        )
        starts = segment_map.run_map.chainage.stretches[
            segment_map.stretch - 1 : segment_map.stretch
        ]
        anchors: list[PointEvent] = [*starts, *(mark for mark in marks if mark.post)]
        self._anchors = sorted(
            (
                feature
                for feature in anchors or map(get_feature_event, features[:1])
                if feature.chainage_m is not None
            ),
            key=lambda anchor: anchor.chainage_m or 0,
        )

    def map_rail(self, run_config: RunConfig, rail: int, direction_sign: int) -> int | None:
        """Map another run's rail number to this run's. A reversed trolley swaps its two rails."""
        if run_config.side and self.run_config.side:
            rail = 0 if run_config.get_rail_side(rail) == self.run_config.side else 1
        elif direction_sign < 0 and len(self.rails) == 2:
            rail = 1 - rail
        return rail if rail in self.rails else None

    def find_candidates(
        self, rail: int, feature: AlignmentFeature, low_mm: float, high_mm: float
    ) -> list[IndexedFeature]:
        """Return the indexed features between `low_mm` and `high_mm` that may match `feature`."""
        key = rail, get_feature_kind(feature) or ""
        positions_mm = self._positions_mm.get(key)
        if not positions_mm:
            return []
        candidates = self._indexed_features[key][
            bisect_left(positions_mm, low_mm) : bisect(positions_mm, high_mm)
        ]
        if isinstance(feature, Landmark):
            return candidates
        return [
            candidate for candidate in candidates if _is_compatible_flaw(feature, candidate.feature)
        ]

    def get_mean_spacing_mm(
        self, rail: int, feature: AlignmentFeature, position_mm: float
    ) -> float:
        """Return the mean spacing of the candidates for `feature` around `position_mm`."""
        low_mm, high_mm = position_mm - DENSITY_RADIUS_MM, position_mm + DENSITY_RADIUS_MM
        candidate_count = len(self.find_candidates(rail, feature, low_mm, high_mm))
        if isinstance(feature, Landmark):
            low_mm, high_mm = (
                max(low_mm, self.segment_map.min_position_mm),
                min(high_mm, self.segment_map.max_position_mm),
            )
        return max(high_mm - low_mm, 1000) / max(candidate_count, 1)

    def locate_chainage(self, chainage_m: float | None, tolerance_mm: float) -> SearchRange | None:
        """Convert another run's chainage, with that run's `tolerance_mm`, to a position range."""
        if chainage_m is None or not self._anchors:
            return None
        index = bisect(self._anchors, chainage_m, key=lambda anchor: anchor.chainage_m or 0)
        anchor = min(
            self._anchors[max(0, index - 1) : index + 1],
            key=lambda candidate: abs((candidate.chainage_m or 0) - chainage_m),
        )
        travelled_mm = 1000 * (chainage_m - (anchor.chainage_m or 0))
        if self.run_config.direction == "down":
            travelled_mm = -travelled_mm
        bounded_distance_mm = min(
            abs(travelled_mm), self.segment_map.max_position_mm - self.segment_map.min_position_mm
        )
        tolerance_mm += compute_chainage_tolerance_mm(anchor.unsure, bounded_distance_mm)
        return SearchRange(anchor.position_mm + travelled_mm, tolerance_mm)

    def overlaps_range(self, search_range: SearchRange) -> bool:
        centre_mm, radius_mm = search_range
        return (
            self.segment_map.min_position_mm - radius_mm
            <= centre_mm
            <= self.segment_map.max_position_mm + radius_mm
        )

    def locate_gnss_fix(
        self, event: Landmark | RailFinding, radius_m: float = GNSS_MATCH_RADIUS_M
    ) -> float | None:
        """Return the position of the nearest GNSS fix within `radius_m` of `event`, or None."""
        if event.latitude is None or event.longitude is None:
            return None
        (south, north), margin_deg = self._latitude_range, radius_m / METRES_PER_DEGREE
        if not south - margin_deg <= event.latitude <= north + margin_deg:
            return None
        positions_mm, latitude, longitude = self._fixes.T
        east_deg = (longitude - event.longitude) * math.cos(math.radians(event.latitude))
        distances_m = METRES_PER_DEGREE * np.hypot(east_deg, latitude - event.latitude)
        return float(positions_mm[distances_m.argmin()]) if distances_m.min() <= radius_m else None


def _is_compatible_flaw(observation: Observation, other: AlignmentFeature) -> bool:
    assert isinstance(other, Observation)
    is_similar_depth = (
        abs(observation.primary_finding.depth_mm - other.primary_finding.depth_mm)
        <= MAX_DEPTH_DIFFERENCE_MM / 2
    )
    return is_similar_depth and is_same_kind(observation.region, other.region)
