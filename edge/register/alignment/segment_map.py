"""The register's model of a run: the landmarks, flaws and inspected rail of each stretch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from edge.core.events import (
    Event,
    Landmark,
    LocationUpdated,
    RailAlarm,
    RailFinding,
    RunStarted,
    Sighting,
)
from edge.core.intervals import Intervals
from edge.core.rail_classes import JOINT, MARK, WELD
from edge.core.rail_matching import get_match_cost_mm, is_same_flaw, is_same_kind
from edge.core.run_config import RunConfig
from edge.rail.position.chainage import Chainage
from edge.rail.quality.coverage import Coverage, CoverageAccumulator, CoverageInterval
from edge.register.observations import Observation

BUCKET_SIZE_MM = 2000.0
AlignmentFeature = Landmark | Observation


def get_feature_event(feature: AlignmentFeature) -> Landmark | RailFinding:
    return feature.primary_finding if isinstance(feature, Observation) else feature


def get_feature_position_mm(feature: AlignmentFeature) -> float:
    return feature.centre_mm if isinstance(feature, Observation) else feature.position_mm


def get_bucket_range(from_mm: float, to_mm: float) -> range:
    return range(int(from_mm // BUCKET_SIZE_MM), int(to_mm // BUCKET_SIZE_MM) + 1)


@dataclass(eq=False)
class SegmentMap:
    """One stretch of a run, within which all positions are comparable."""

    run_map: RunMap
    stretch: int
    landmarks: list[Landmark] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    # Set by `RunMap.finalize_coverage`.
    coverage_intervals: list[CoverageInterval] = field(default_factory=list)
    inspected_intervals: dict[int, Intervals] = field(default_factory=dict)  # by rail number
    min_position_mm: float = math.inf
    max_position_mm: float = -math.inf
    _observations_by_bucket: dict[tuple[int, int], list[Observation]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def list_features(self) -> list[AlignmentFeature]:
        features: list[AlignmentFeature] = [*self.landmarks, *self.observations]
        return sorted(features, key=get_feature_position_mm)

    def get_chainage_m(self, position_mm: float) -> float | None:
        return self.run_map.chainage.locate_position(self.stretch, position_mm).chainage_m

    def find_match_candidates(
        self, observation: Observation
    ) -> Iterator[tuple[float, Observation]]:
        """Yield (match cost in mm, observation) for each observation that may be the same flaw."""
        nearby = (
            other
            for bucket in get_bucket_range(observation.from_mm, observation.to_mm)
            for other in self._observations_by_bucket.get((observation.rail, bucket), ())
        )
        for other in dict.fromkeys(nearby):
            if (cost_mm := get_match_cost_mm(observation.region, other.region)) is not None:
                yield cost_mm, other

    def find_overlapping_observations(
        self, rail: int, from_mm: float, to_mm: float
    ) -> Iterator[Observation]:
        for bucket in get_bucket_range(from_mm, to_mm):
            for observation in self._observations_by_bucket.get((rail, bucket), ()):
                if observation.from_mm <= to_mm and from_mm <= observation.to_mm:
                    yield observation

    def index_observation(self, observation: Observation) -> None:
        for bucket in get_bucket_range(
            observation.from_mm - BUCKET_SIZE_MM / 10, observation.to_mm + BUCKET_SIZE_MM / 10
        ):
            if observation not in self._observations_by_bucket[observation.rail, bucket]:
                self._observations_by_bucket[observation.rail, bucket].append(observation)


class RunMap:
    """Accumulates a run's events in order, from the journal or live."""

    def __init__(self, start_event: RunStarted) -> None:
        self.start_event, self.run_config = (
            start_event,
            RunConfig.from_run_metadata(start_event.about),
        )
        self.id, self.time = start_event.reanalyses or start_event.run, start_event.time or ""
        self.chainage, self.coverage_accumulator = (
            Chainage(self.run_config),
            CoverageAccumulator(start_event),
        )
        self.segment_maps: dict[int, SegmentMap] = {}
        # Its timestamp precedes an earlier run's on the same device.
        self.has_unreliable_clock = False
        self.is_invalidated = False  # The next reference check failed.
        self._observations_by_finding: dict[str, tuple[SegmentMap, Observation]] = {}

    def get_segment_map(self, stretch: int | None) -> SegmentMap:
        if (stretch := stretch or 1) not in self.segment_maps:
            self.segment_maps[stretch] = SegmentMap(self, stretch)
        return self.segment_maps[stretch]

    def add_event(self, event: Event) -> tuple[SegmentMap, AlignmentFeature] | None:
        """Add `event`, and return the landmark or observation that it creates or updates."""
        self.chainage.add_event(event)
        self.coverage_accumulator.add_event(event)
        if isinstance(event, Landmark) and event.class_ in (JOINT, WELD, MARK):
            (segment_map := self.get_segment_map(event.stretch)).landmarks.append(event)
            return segment_map, event
        if isinstance(event, RailFinding):
            return self._add_finding(
                event, self.get_segment_map(event.stretch), is_reanalysis=False
            )
        if (
            isinstance(event, Sighting | LocationUpdated)
            and event.of in self._observations_by_finding
        ):
            return self._update_observation(event)
        return None

    def add_reanalysis_event(self, event: Event) -> None:
        """Merge a re-analysis event into this run. Call `finalize_coverage` first.

        A re-analysis uses the same echoes, so it does not count as a second run.
        """
        if isinstance(event, RailFinding):
            position_mm = event.position_mm
            containing_maps = [
                segment_map
                for segment_map in self.segment_maps.values()
                if segment_map.min_position_mm <= position_mm <= segment_map.max_position_mm
            ]
            default_map = self.get_segment_map(event.stretch)
            self._add_finding(
                event,
                default_map
                if default_map in containing_maps or not containing_maps
                else containing_maps[-1],
                is_reanalysis=True,
            )
        elif (
            isinstance(event, Sighting | LocationUpdated)
            and event.of in self._observations_by_finding
        ):
            self._update_observation(event)

    def _update_observation(
        self, event: Sighting | LocationUpdated
    ) -> tuple[SegmentMap, Observation]:
        segment_map, observation = self._observations_by_finding[event.of]
        if isinstance(event, Sighting):
            observation.extend_interval(event)
            segment_map.index_observation(observation)
        else:
            observation.replace_finding(
                next(
                    finding for finding in observation.findings if finding.id == event.of
                ).apply_location_update(event)
            )
        return segment_map, observation

    def _find_same_flaw(
        self, finding: RailFinding, segment_map: SegmentMap, is_reanalysis: bool
    ) -> Observation | None:
        """Return the existing observation to which `finding` belongs, or None.

        Two alarms of one analysis are two flaws, unless the second refers to the first.
        """
        observation = Observation.from_finding(finding)
        earlier_id = (
            (finding.raises or finding.escalates) if isinstance(finding, RailAlarm) else None
        )
        if earlier_id in self._observations_by_finding:
            _, referenced = self._observations_by_finding[earlier_id]
            if (
                is_same_kind(observation.region, referenced.region)
                or referenced.primary_finding.by == "rule"
            ):
                return referenced
        matches = [
            (cost_mm, other)
            for cost_mm, other in segment_map.find_match_candidates(observation)
            if (is_reanalysis and all(existing.run != finding.run for existing in other.findings))
            or (
                is_same_flaw(observation.region, other.region)
                and (observation.is_continuous or not other.has_alarm)
            )
        ]
        return min(matches, key=lambda match: match[0])[1] if matches else None

    def _add_finding(
        self, finding: RailFinding, segment_map: SegmentMap, is_reanalysis: bool
    ) -> tuple[SegmentMap, Observation]:
        if observation := self._find_same_flaw(finding, segment_map, is_reanalysis):
            observation.add_finding(finding)
        else:
            segment_map.observations.append(observation := Observation.from_finding(finding))
        segment_map.index_observation(observation)
        self._observations_by_finding[finding.id] = segment_map, observation
        return segment_map, observation

    def finalize_coverage(self) -> Coverage:
        """Compute the coverage of each stretch. Call this after all travel has been added."""
        coverage = self.coverage_accumulator.compute_coverage()
        for entry in coverage.entries:
            segment_map = self.get_segment_map(entry.stretch)
            segment_map.coverage_intervals.append(entry)
            segment_map.min_position_mm = min(segment_map.min_position_mm, entry.from_mm)
            segment_map.max_position_mm = max(segment_map.max_position_mm, entry.to_mm)
            inspected = segment_map.inspected_intervals.setdefault(entry.rail, [])
            if not (entry.reason or self.is_invalidated):
                inspected.append((entry.from_mm, entry.to_mm))
        return coverage
