"""Matches the flaws of one stretch against the earlier stretches on its track."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edge.core.events import Landmark
from edge.core.rail_matching import get_match_cost_mm
from edge.register.alignment.feature_index import (
    FeatureIndex,
    SearchRange,
    compute_chainage_tolerance_mm,
)
from edge.register.alignment.run_aligner import MultiHypothesisKalmanAligner
from edge.register.alignment.segment_map import (
    AlignmentFeature,
    SegmentMap,
    get_bucket_range,
    get_feature_event,
    get_feature_position_mm,
)
from edge.register.observations import Observation, is_back_wall_loss

# Only the latest stretches at a location are aligned; each includes the flaws of earlier ones.
MAX_REFERENCE_SEGMENTS = 4
REFERENCE_SELECTION_INTERVAL_MM = 100_000.0
GNSS_SEARCH_RADIUS_M = 200.0
# With a larger alignment tolerance, a different flaw could match.
MAX_MATCH_TOLERANCE_MM = 500.0


class SegmentObservation(NamedTuple):
    segment_map: SegmentMap
    observation: Observation


@dataclass(eq=False)
class TrackedFlaw:
    """One flaw across all runs. It becomes a defect once it has alarmed or recurred."""

    observations: list[SegmentObservation]
    # Later segments that inspected its location and did not detect it.
    missed_segments: list[SegmentMap] = field(default_factory=list)
    has_inconclusive_pass: bool = False  # A later run passed it with no conclusive result.
    # Flaws that may be the same one, where the alignment is too uncertain to decide.
    possible_duplicates: list[TrackedFlaw] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.observations[0].observation.findings[0].id

    @property
    def latest_observation(self) -> Observation:
        return self.observations[-1].observation


class FlawPosition(NamedTuple):
    flaw: TrackedFlaw
    rail: int
    centre_mm: float


class ReferenceSegment:
    """A completed stretch with the positions of all known flaws, including unobserved ones."""

    def __init__(self, feature_index: FeatureIndex, flaw_positions: Sequence[FlawPosition]) -> None:
        self.feature_index, self.flaw_positions = feature_index, flaw_positions
        self._positions_by_bucket: dict[tuple[int, int], list[FlawPosition]] = defaultdict(list)
        for position in flaw_positions:
            half_length_mm = position.flaw.latest_observation.extent_mm / 2
            for bucket in get_bucket_range(
                position.centre_mm - half_length_mm, position.centre_mm + half_length_mm
            ):
                self._positions_by_bucket[position.rail, bucket].append(position)

    def find_flaws_in_range(self, rail: int, search_range: SearchRange) -> list[FlawPosition]:
        buckets = get_bucket_range(
            search_range.centre_mm - search_range.radius_mm,
            search_range.centre_mm + search_range.radius_mm,
        )
        return list(
            dict.fromkeys(
                position
                for bucket in buckets
                for position in self._positions_by_bucket.get((rail, bucket), ())
            )
        )


class RunMatcher:
    def __init__(
        self, segment_map: SegmentMap, reference_segments: Sequence[ReferenceSegment]
    ) -> None:
        """`reference_segments` are those of the same line and track, oldest first."""
        self.segment_map, self._run_config = segment_map, segment_map.run_map.run_config
        self._reference_segments = [
            reference_segment
            for reference_segment in reversed(reference_segments)
            if reference_segment.feature_index.segment_map.run_map is not segment_map.run_map
        ]
        self._aligners: dict[ReferenceSegment, list[MultiHypothesisKalmanAligner]] = {}
        self._active_segments: list[ReferenceSegment] = []
        self._last_selection_mm: dict[int, float] = {}  # by rail
        starts = segment_map.run_map.chainage.stretches[
            segment_map.stretch - 1 : segment_map.stretch
        ]
        self._anchor_mm = starts[0].position_mm if starts else None

    def locate_by_chainage(
        self, reference_segment: ReferenceSegment, feature: AlignmentFeature
    ) -> SearchRange | None:
        """Return the range of `feature` in `reference_segment` from its chainage alone."""
        event = get_feature_event(feature)
        travelled_mm = event.position_mm - (self._anchor_mm or 0)
        return reference_segment.feature_index.locate_chainage(
            event.chainage_m, compute_chainage_tolerance_mm(event.unsure, travelled_mm)
        )

    def _can_contain(self, reference_segment: ReferenceSegment, feature: AlignmentFeature) -> bool:
        search_range = self.locate_by_chainage(reference_segment, feature)
        if search_range is None or reference_segment.feature_index.overlaps_range(
            SearchRange(search_range[0], search_range[1] + REFERENCE_SELECTION_INTERVAL_MM)
        ):
            return True
        return (
            reference_segment.feature_index.locate_gnss_fix(
                get_feature_event(feature), GNSS_SEARCH_RADIUS_M
            )
            is not None
        )

    def _create_aligners(
        self, reference_segment: ReferenceSegment, feature: AlignmentFeature
    ) -> list[MultiHypothesisKalmanAligner]:
        """Create the aligners: for both directions if there is no chainage.

        Without chainage, the run's direction may be an unchanged default and is unreliable.
        """
        direction_signs = [
            1
            if self._run_config.direction == reference_segment.feature_index.run_config.direction
            else -1
        ]
        if self.locate_by_chainage(reference_segment, feature) is None:
            direction_signs = [1, -1]
        return [
            MultiHypothesisKalmanAligner(
                self._run_config, reference_segment.feature_index, direction_sign
            )
            for direction_sign in direction_signs
        ]

    def _select_reference_segments(self, feature: AlignmentFeature, rail: int) -> None:
        selected_count = 0
        self._active_segments = [
            reference_segment
            for reference_segment in self._active_segments
            if self._can_contain(reference_segment, feature)
        ]
        for reference_segment in self._reference_segments:
            has_same_rail = (
                reference_segment.feature_index.map_rail(self._run_config, rail, 1) is not None
            )
            if (
                selected_count < MAX_REFERENCE_SEGMENTS
                and has_same_rail
                and self._can_contain(reference_segment, feature)
            ):
                selected_count += 1
                if reference_segment not in self._aligners:
                    self._aligners[reference_segment] = self._create_aligners(
                        reference_segment, feature
                    )
                if reference_segment not in self._active_segments:
                    self._active_segments.append(reference_segment)

    def process_feature(self, feature: AlignmentFeature) -> None:
        position_mm, rail = get_feature_position_mm(feature), get_feature_event(feature).rail or 0
        if self._anchor_mm is None or (isinstance(feature, Landmark) and feature.post):
            self._anchor_mm = position_mm
        if (
            rail not in self._last_selection_mm
            or abs(position_mm - self._last_selection_mm[rail]) > REFERENCE_SELECTION_INTERVAL_MM
        ):
            self._last_selection_mm[rail] = position_mm
            self._select_reference_segments(feature, rail)
        for reference_segment in self._active_segments:
            search_range = self.locate_by_chainage(reference_segment, feature)
            for aligner in self._aligners[reference_segment]:
                aligner.process_feature(feature, search_range)

    def iter_confirmed_aligners(
        self,
    ) -> Iterator[tuple[ReferenceSegment, MultiHypothesisKalmanAligner]]:
        """Yield the reference segments that have confirmed matches in exactly one direction."""
        for reference_segment, aligners in self._aligners.items():
            if (
                len(
                    confirmed := [
                        aligner for aligner in aligners if len(aligner.current_to_reference)
                    ]
                )
                == 1
            ):
                yield reference_segment, confirmed[0]

    def count_correspondences(self) -> int:
        return sum(
            len(aligner.current_to_reference) for _, aligner in self.iter_confirmed_aligners()
        )

    def count_retractions(self) -> int:
        return sum(
            aligner.retraction_count for aligners in self._aligners.values() for aligner in aligners
        )

    def find_matching_flaws(self, observation: Observation) -> dict[TrackedFlaw, float]:
        """Return the known flaws that `observation` may match, with their match costs in mm."""
        costs_mm: dict[TrackedFlaw, float] = {}
        for reference_segment, aligner in self.iter_confirmed_aligners():
            rail, reference_range = (
                aligner.reference_rails[observation.rail],
                aligner.current_to_reference(observation.centre_mm),
            )
            if (
                rail is None
                or reference_range is None
                or reference_range.radius_mm > MAX_MATCH_TOLERANCE_MM
            ):
                continue
            radius_mm = 2 * MAX_MATCH_TOLERANCE_MM + observation.extent_mm / 2
            region = observation.region.move_to(reference_range.centre_mm)
            for flaw, _, position_mm in reference_segment.find_flaws_in_range(
                rail, SearchRange(reference_range.centre_mm, radius_mm)
            ):
                cost_mm = get_match_cost_mm(
                    region,
                    flaw.latest_observation.region.move_to(position_mm),
                    reference_range.radius_mm,
                )
                if cost_mm is not None and is_back_wall_loss(observation) == is_back_wall_loss(
                    flaw.latest_observation
                ):
                    costs_mm[flaw] = min(cost_mm, costs_mm.get(flaw, cost_mm))
        return costs_mm

    def locate_known_flaws(self) -> dict[TrackedFlaw, tuple[int, SearchRange]]:
        """Return the rail and the estimated position in this stretch of each known flaw."""
        locations: dict[TrackedFlaw, tuple[int, SearchRange]] = {}
        for reference_segment, aligner in self.iter_confirmed_aligners():
            current_rails = {
                reference_rail: rail for rail, reference_rail in aligner.reference_rails.items()
            }
            for flaw, rail, position_mm in reference_segment.flaw_positions:
                current_range = (
                    (
                        aligner.reference_to_current(position_mm)
                        or aligner.reference_to_current.estimate_position(position_mm)
                    )
                    if rail in current_rails
                    else None
                )
                if current_range and (
                    flaw not in locations or current_range.radius_mm < locations[flaw][1].radius_mm
                ):
                    locations[flaw] = current_rails[rail], current_range
        return locations

    def find_flaws_by_chainage(self, observation: Observation) -> Iterator[TrackedFlaw]:
        """Yield the known flaws within the chainage tolerance of `observation`."""
        for reference_segment, aligners in self._aligners.items():
            segment_map = reference_segment.feature_index.segment_map
            half_length_mm = (segment_map.max_position_mm - segment_map.min_position_mm) / 2
            search_range = self.locate_by_chainage(reference_segment, observation) or SearchRange(
                segment_map.min_position_mm + half_length_mm, half_length_mm
            )
            for rail in {aligner.reference_rails[observation.rail] for aligner in aligners}:
                for flaw, _, position_mm in (
                    reference_segment.find_flaws_in_range(rail, search_range)
                    if rail is not None
                    else ()
                ):
                    if abs(position_mm - search_range.centre_mm) <= search_range.radius_mm:
                        yield flaw
