"""Aligns each run on a line to the earlier runs, and tracks each flaw across them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from edge.core.events import RunStarted
from edge.core.intervals import contains_interval
from edge.core.rail_matching import is_same_flaw
from edge.core.run_config import normalise_name
from edge.journal.reader import JournalReader
from edge.register.alignment.feature_index import FeatureIndex, SearchRange
from edge.register.alignment.position_map import MAX_TOLERANCE_MM
from edge.register.alignment.segment_map import SegmentMap
from edge.register.loading import load_run_maps
from edge.register.observations import Observation, is_back_wall_loss
from edge.register.tracking.run_matcher import (
    MAX_MATCH_TOLERANCE_MM,
    FlawPosition,
    ReferenceSegment,
    RunMatcher,
    SegmentObservation,
    TrackedFlaw,
)

# An unrepeated indication is dropped after this many runs inspect it and find nothing.
MAX_MISSED_RUNS = 3


def get_accepted_finding_ids(journal: JournalReader, runs: Sequence[RunStarted]) -> set[str]:
    """Return the ids of accepted indications, which are defects without an alarm or a repeat."""
    return {
        finding_id
        for start_event in runs
        for finding_id in journal.list_accepted_indication_ids(start_event.run)
    }


def _assign_observations(matcher: RunMatcher) -> list[tuple[Observation, TrackedFlaw]]:
    """Assign observations to flaws greedily by cost.

    The first pass is one to one. The second adds fragments, because a run may observe one flaw as
    two.
    """
    candidates = sorted(
        (
            (cost_mm, observation, flaw)
            for observation in matcher.segment_map.observations
            for flaw, cost_mm in matcher.find_matching_flaws(observation).items()
        ),
        key=lambda candidate: candidate[0],
    )
    pairs, assigned = [], set[Observation | TrackedFlaw]()
    for allow_fragments in (False, True):
        for _, observation, flaw in candidates:
            are_both_unassigned = observation not in assigned and flaw not in assigned
            is_fragment = observation not in assigned and (
                observation.is_continuous or flaw.latest_observation.is_continuous
            )
            if are_both_unassigned or (allow_fragments and (is_fragment or flaw not in assigned)):
                pairs.append((observation, flaw))
                assigned |= {observation, flaw}
    return pairs


class LineHistory:
    def __init__(self, journal: JournalReader, runs: Sequence[RunStarted]) -> None:
        self.flaws: list[TrackedFlaw] = []
        # By track, oldest first.
        self.reference_segments: dict[str, list[ReferenceSegment]] = defaultdict(list)
        self.matchers: dict[SegmentMap, RunMatcher] = {}
        # The flaws that are known to lie beyond the ends of each segment.
        self.out_of_range_flaws: dict[SegmentMap, set[TrackedFlaw]] = defaultdict(set)
        self._accepted_finding_ids = get_accepted_finding_ids(journal, runs)
        for run_map in load_run_maps(journal, runs):
            reference_segments = self.reference_segments[normalise_name(run_map.run_config.track)]
            for _, segment_map in sorted(run_map.segment_maps.items()):
                # Runs without a line name may be anywhere, so they are not aligned.
                reference_segments.append(
                    self._track_segment(
                        segment_map,
                        reference_segments if normalise_name(run_map.run_config.line) else (),
                    )
                )

    def is_defect(self, flaw: TrackedFlaw) -> bool:
        return (
            flaw.observations[0].segment_map.run_map
            is not flaw.observations[-1].segment_map.run_map
            or flaw.latest_observation.has_alarm
            or any(
                finding.id in self._accepted_finding_ids
                for finding in flaw.latest_observation.findings
            )
        )

    def _track_segment(
        self, segment_map: SegmentMap, reference_segments: Sequence[ReferenceSegment]
    ) -> ReferenceSegment:
        matcher = self.matchers[segment_map] = RunMatcher(segment_map, reference_segments)
        for feature in segment_map.list_features():
            matcher.process_feature(feature)
        pairs, predicted_positions = _assign_observations(matcher), matcher.locate_known_flaws()
        matched_flaws, matched_observations = (
            {flaw for _, flaw in pairs},
            {observation for observation, _ in pairs},
        )
        for observation, flaw in pairs:
            flaw.observations.append(SegmentObservation(segment_map, observation))
            flaw.missed_segments, flaw.has_inconclusive_pass = [], False
        for observation in segment_map.observations:
            if observation not in matched_observations:
                self.flaws.append(
                    new_flaw := TrackedFlaw([SegmentObservation(segment_map, observation)])
                )
                pairs.append((observation, new_flaw))
                if observation.has_alarm:
                    nearby_flaws = (
                        candidate
                        for candidate in matcher.find_flaws_by_chainage(observation)
                        if candidate not in matched_flaws
                    )
                    self._link_possible_duplicates(
                        new_flaw, dict.fromkeys(nearby_flaws), predicted_positions
                    )
        flaw_positions = {
            flaw: FlawPosition(flaw, observation.rail, observation.centre_mm)
            for observation, flaw in pairs
        }
        for flaw, (rail, search_range) in predicted_positions.items():
            if (
                not segment_map.min_position_mm
                <= search_range.centre_mm
                <= segment_map.max_position_mm
            ):
                self.out_of_range_flaws[segment_map].add(flaw)
            elif flaw not in flaw_positions and search_range.radius_mm <= MAX_TOLERANCE_MM:
                self._record_miss(flaw, segment_map, rail, search_range)
                should_retain = self.is_defect(flaw) or len(flaw.missed_segments) < MAX_MISSED_RUNS
                if should_retain and search_range.radius_mm <= MAX_MATCH_TOLERANCE_MM:
                    flaw_positions[flaw] = FlawPosition(flaw, rail, search_range.centre_mm)
        return ReferenceSegment(FeatureIndex(segment_map), list(flaw_positions.values()))

    def _link_possible_duplicates(
        self,
        new_flaw: TrackedFlaw,
        nearby_flaws: dict[TrackedFlaw, None],
        predicted_positions: dict[TrackedFlaw, tuple[int, SearchRange]],
    ) -> None:
        """Link `new_flaw` to each similar known defect that cannot be located precisely enough."""
        observation = new_flaw.latest_observation
        for flaw in nearby_flaws:
            if not is_same_flaw(
                observation.region, flaw.latest_observation.region.move_to(observation.centre_mm)
            ):
                continue
            if flaw in predicted_positions:
                _, (centre_mm, radius_mm) = predicted_positions[flaw]
                if (
                    radius_mm <= MAX_MATCH_TOLERANCE_MM
                    or abs(centre_mm - observation.centre_mm) > radius_mm
                ):
                    continue
            if self.is_defect(flaw):
                new_flaw.possible_duplicates.append(flaw)
                flaw.possible_duplicates.append(new_flaw)

    @staticmethod
    def _record_miss(
        flaw: TrackedFlaw, segment_map: SegmentMap, rail: int, search_range: SearchRange
    ) -> None:
        radius_mm = search_range.radius_mm + flaw.latest_observation.extent_mm / 2
        interval_mm = search_range.centre_mm - radius_mm, search_range.centre_mm + radius_mm
        is_inconclusive = any(
            other.observations[0].segment_map is segment_map for other in flaw.possible_duplicates
        )
        is_inconclusive |= any(
            is_back_wall_loss(candidate) or is_back_wall_loss(flaw.latest_observation)
            for candidate in segment_map.find_overlapping_observations(rail, *interval_mm)
        )
        if (
            contains_interval(segment_map.inspected_intervals.get(rail, []), *interval_mm)
            and not is_inconclusive
        ):
            flaw.missed_segments.append(segment_map)
        else:
            flaw.has_inconclusive_pass = True
