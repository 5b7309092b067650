"""Matches the findings of a run in progress against the known defects of its line."""

from __future__ import annotations

import logging
import math
import threading
from bisect import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from edge.core.errors import InputError
from edge.core.events import (
    DefectMatched,
    DefectState,
    DetectionImage,
    Event,
    RailAlarm,
    RailFinding,
    RunEnded,
    RunStarted,
    Trend,
)
from edge.core.run_config import normalise_name
from edge.journal.reader import open_journal
from edge.register.alignment.feature_index import SearchRange
from edge.register.alignment.segment_map import (
    AlignmentFeature,
    RunMap,
    SegmentMap,
    get_feature_position_mm,
)
from edge.register.defects import Defect, apply_annotations
from edge.register.materialized_views import load_annotations
from edge.register.observations import Observation
from edge.register.tracking.growth import FlawSize, compute_growth_baselines, has_grown
from edge.register.tracking.line_history import LineHistory
from edge.register.tracking.promoted_alarms import PromotedAlarms
from edge.register.tracking.rail_defects import build_rail_defects, group_observations_by_run
from edge.register.tracking.run_matcher import (
    MAX_REFERENCE_SEGMENTS,
    ReferenceSegment,
    RunMatcher,
    TrackedFlaw,
)

FindingT = TypeVar("FindingT", bound=RailFinding)
# How long the pipeline waits for the history. A slower load is applied when it completes.
HISTORY_LOAD_TIMEOUT_S = 0.5
# Unmatched observations within this distance are retried when the alignment improves.
REMATCH_DISTANCE_MM = 1_000_000.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KnownDefects:
    reference_segments: Sequence[ReferenceSegment] = ()
    defects: Sequence[Defect] = ()  # sorted by chainage

    def find_nearby_defects(self, chainage_m: float, radius_m: float) -> list[Defect]:
        start_index, stop_index = (
            bisect(self.defects, chainage_m + offset_m, key=lambda defect: defect.chainage_m or 0)
            for offset_m in (-radius_m, radius_m)
        )
        return [
            defect
            for defect in self.defects[start_index:stop_index]
            if defect.chainage_m is not None
        ]


class AlignmentAnchor(NamedTuple):
    """The latest position that is aligned between the current run and an earlier run."""

    stretch: int
    current_mm: float
    reference_mm: float
    direction_sign: int
    reference_segment: ReferenceSegment

    def find_nearby_flaws(self, reference_mm: float, radius_mm: float) -> list[tuple[str, float]]:
        """Return the id and the position in the earlier run of each flaw near `reference_mm`."""
        window = SearchRange(reference_mm, radius_mm)
        return [
            (position.flaw.id, position.centre_mm)
            for rail in (0, 1)
            for position in self.reference_segment.find_flaws_in_range(rail, window)
        ]


def _load_known_defects(journal_path: Path, run_map: RunMap, future: Future[KnownDefects]) -> None:
    """Load the line's history into `future`. An error gives no defects, so the run continues."""
    known_defects = KnownDefects()
    try:
        with open_journal(journal_path) as journal:
            runs = [
                start_event
                for start_event in journal.list_line_runs(run_map.run_config.line)
                if start_event.run != run_map.id
            ]
            history = LineHistory(journal, runs)
            defects = apply_annotations(
                build_rail_defects(history), load_annotations(journal, runs)
            )
        track = normalise_name(run_map.run_config.track)
        known_defects = KnownDefects(
            history.reference_segments[track],
            [defect for defect in defects if normalise_name(defect.track or "") == track],
        )
    except Exception:
        log.exception("loading the line's history failed; alarms are not matched to known defects")
    future.set_result(known_defects)


class LiveRun:
    def __init__(self, start_event: RunStarted, journal_path: Path) -> None:
        self.run_map, self._journal_path = RunMap(start_event), journal_path
        self.known_defects: Future[KnownDefects] = Future()
        self.has_ended = False
        self.promoted_alarms = PromotedAlarms()
        self._pending_features: list[tuple[SegmentMap, AlignmentFeature]] = []
        self.matchers: dict[SegmentMap, RunMatcher] = {}
        self._unmatched_observations: dict[SegmentMap, dict[Observation, None]] = {}
        self._matched_flaws: dict[Observation, TrackedFlaw] = {}
        self._reported_trends: dict[str, Trend | None] = {}  # by finding id
        self._defect_states: dict[str, DefectState] = {}
        self.alignment_anchor: AlignmentAnchor | None = None  # may be read from any thread
        if normalise_name(self.run_map.run_config.line) and not self.run_map.run_config.reflectors:
            arguments = journal_path, self.run_map, self.known_defects
            threading.Thread(
                target=_load_known_defects, args=arguments, name="history", daemon=True
            ).start()
            wait([self.known_defects], HISTORY_LOAD_TIMEOUT_S)
        else:
            self.known_defects.set_result(KnownDefects())

    def record_event(self, event: Event) -> Observation | None:
        if isinstance(event, RailFinding):
            self._reported_trends[event.id], event = event.trend, replace(event, evidence=None)
        elif isinstance(event, DefectMatched):
            self._reported_trends[event.of] = event.trend
        if (added := self.run_map.add_event(event)) is None:
            return None
        self._pending_features.append(added)
        return added[1] if isinstance(added[1], Observation) else None

    def match_pending_features(self) -> list[Observation]:
        """Process the pending features, and return the newly matched or extended observations."""
        if not self.known_defects.done():
            return []
        known_defects = self.known_defects.result()
        pending_features, self._pending_features = self._pending_features, []
        updated_observations = []
        self._defect_states = self._defect_states or {
            defect.id: defect.state for defect in known_defects.defects
        }
        for segment_map, feature in pending_features if known_defects.reference_segments else ():
            if segment_map not in self.matchers:
                self.matchers[segment_map] = RunMatcher(
                    segment_map, known_defects.reference_segments
                )
                self._unmatched_observations[segment_map] = {}
            matcher = self.matchers[segment_map]
            unmatched = self._unmatched_observations[segment_map]
            previous_count = matcher.count_correspondences()
            previous_retraction_count = matcher.count_retractions()
            if isinstance(feature, Observation) and feature in self._matched_flaws:
                updated_observations.append(feature)
            elif not (isinstance(feature, Observation) and feature in unmatched):
                matcher.process_feature(feature)
                if isinstance(feature, Observation):
                    unmatched[feature] = None
            candidates = (
                [feature] if isinstance(feature, Observation) and feature in unmatched else []
            )
            if matcher.count_retractions() > previous_retraction_count:
                self._discard_retracted_matches(matcher)
                candidates, self.alignment_anchor = list(unmatched), None
                self._update_alignment_anchor(matcher, get_feature_position_mm(feature))
            elif added_count := matcher.count_correspondences() - previous_count:
                # A newly confirmed hypothesis adds many correspondences, back to its first one.
                radius_mm = (
                    REMATCH_DISTANCE_MM
                    if added_count <= len(known_defects.reference_segments[:MAX_REFERENCE_SEGMENTS])
                    else math.inf
                )
                position_mm = get_feature_position_mm(feature)
                candidates = [
                    candidate
                    for candidate in unmatched
                    if abs(candidate.centre_mm - position_mm) <= radius_mm
                ]
                self._update_alignment_anchor(matcher, position_mm)
            updated_observations += [
                candidate for candidate in candidates if self._try_match(candidate, matcher)
            ]
        return [
            observation
            for observation in updated_observations
            if observation in self._matched_flaws  # A later feature may have retracted the match.
        ]

    def _discard_retracted_matches(self, matcher: RunMatcher) -> None:
        """Mark as unmatched each observation whose flaw the alignment no longer supports."""
        for observation in matcher.segment_map.observations:
            flaw = self._matched_flaws.get(observation)
            if flaw and flaw not in matcher.find_matching_flaws(observation):
                del self._matched_flaws[observation]
                self._unmatched_observations[matcher.segment_map][observation] = None
                # Its next match must be published even if the trend is the same.
                self._reported_trends.update((finding.id, None) for finding in observation.findings)

    def _update_alignment_anchor(self, matcher: RunMatcher, position_mm: float) -> None:
        for reference_segment, aligner in matcher.iter_confirmed_aligners():
            if reference_range := aligner.current_to_reference(position_mm):
                stretch = matcher.segment_map.stretch
                self.alignment_anchor = AlignmentAnchor(
                    stretch,
                    position_mm,
                    reference_range.centre_mm,
                    aligner.direction_sign,
                    reference_segment,
                )
                return

    def _try_match(self, observation: Observation, matcher: RunMatcher) -> bool:
        if not (costs_mm := matcher.find_matching_flaws(observation)):
            return False
        matched_flaws = set(self._matched_flaws.values())
        costs_mm = {
            flaw: cost_mm
            for flaw, cost_mm in costs_mm.items()
            if flaw not in matched_flaws or observation.is_continuous
        }
        if costs_mm:
            self._matched_flaws[observation] = min(costs_mm, key=costs_mm.__getitem__)
            del self._unmatched_observations[matcher.segment_map][observation]
        return bool(costs_mm)

    def get_defect_match(self, observation: Observation) -> tuple[str, Trend, DefectState] | None:
        if (flaw := self._matched_flaws.get(observation)) is None:
            return None
        baseline = compute_growth_baselines(
            [
                FlawSize.from_observations(observations)
                for _, observations in group_observations_by_run(flaw)
            ]
        )[-1]
        trend: Trend = (
            "grown"
            if has_grown(baseline, FlawSize.from_observations([observation]))
            else "unchanged"
        )
        return flaw.id, trend, self._defect_states.get(flaw.id, "open")

    def annotate_finding(self, finding: FindingT, observation: Observation) -> FindingT:
        if (match := self.get_defect_match(observation)) is None:
            return finding
        defect_id, trend, state = match
        self._reported_trends[finding.id] = trend
        return replace(finding, defect=defect_id, trend=trend, state=state)

    def create_match_events(
        self, observation: Observation, images: dict[str, DetectionImage | None]
    ) -> Iterator[Event]:
        """Yield a match or a promoted alarm for a matched observation.

        A recurring indication is promoted, unless a user has marked it as false and it has not
        grown.
        """
        match = self.get_defect_match(observation)
        assert match
        (defect_id, trend, state), primary_finding = match, observation.primary_finding
        if observation.has_alarm and self._reported_trends[primary_finding.id] not in (
            trend,
            "grown",
        ):
            self._reported_trends[primary_finding.id] = trend
            yield DefectMatched(
                run=primary_finding.run,
                of=primary_finding.id,
                defect=defect_id,
                trend=trend,
                state=state,
            )
        elif not observation.has_alarm and (state != "false" or trend == "grown"):
            fields = {
                key: value
                for key, value in vars(primary_finding).items()
                if key not in ("id", "time", "seq", "evidence")
            }
            image = images.get(primary_finding.id) or self._load_detection_image(primary_finding.id)
            alarm = self.annotate_finding(
                RailAlarm(**fields, raises=primary_finding.id, evidence=image), observation
            )
            self.record_event(alarm)
            self.promoted_alarms.add_alarm(alarm)
            yield alarm

    def _load_detection_image(self, finding_id: str) -> DetectionImage | None:
        with suppress(InputError), open_journal(self._journal_path) as journal:
            return journal.get_detection_image(finding_id)
        return None


class LiveDefectMatcher:
    """Matches alarms to known defects, promotes recurring indications and summarises coverage.

    Only the pipeline thread calls it.
    """

    def __init__(self, journal_path: Path) -> None:
        self._journal_path = journal_path
        self._runs: dict[str, LiveRun] = {}
        self.latest_run: LiveRun | None = None

    @contextmanager
    def _discard_runs_on_error(self) -> Iterator[None]:
        """Discard all runs if the block raises, because their state is then partial.

        It may hold a promoted alarm that was never published, which would suppress the tracker's
        alarm for that flaw.
        """
        try:
            yield
        except Exception:
            self._runs, self.latest_run = {}, None
            raise

    def __call__(self, events: Sequence[Event]) -> list[Event]:
        """After an exception, events pass through unchanged until the next run begins."""
        with self._discard_runs_on_error():
            return self._enrich_events(events)

    def _enrich_events(self, events: Sequence[Event]) -> list[Event]:
        enriched_events: list[Event] = []
        for event in events:
            run = self._get_or_start_run(event)
            enriched_events += self._process_event(run, event) if run else [event]
        for run in list(self._runs.values()):
            enriched_events += [
                match_event
                for observation in run.match_pending_features()
                for match_event in run.create_match_events(observation, {})
            ]
            if run.has_ended and run.known_defects.done():
                del self._runs[run.run_map.id]
        return enriched_events

    def _get_or_start_run(self, event: Event) -> LiveRun | None:
        if isinstance(event, RunStarted):
            self.latest_run = self._runs[event.run] = LiveRun(event, self._journal_path)
        return self._runs.get(event.run)

    def resume_run(self, run_id: str) -> None:
        """Rebuild the state of the open run from the journal after a restart."""
        with (
            suppress(InputError),
            self._discard_runs_on_error(),
            open_journal(self._journal_path) as journal,
        ):
            for event in (*journal.get_run_history(run_id), *journal.iter_travel_events(run_id)):
                if live_run := self._get_or_start_run(event):
                    live_run.record_event(event)

    @staticmethod
    def _process_event(run: LiveRun, event: Event) -> list[Event]:
        if isinstance(event, RunEnded):
            run.has_ended = True
            return [
                run.run_map.coverage_accumulator.create_summary(
                    run.run_map.coverage_accumulator.compute_coverage()
                ),
                event,
            ]
        event = run.promoted_alarms.merge_event(event)
        observation, updated_observations = run.record_event(event), run.match_pending_features()
        images = {}
        if observation and isinstance(event, RailFinding):
            event, images = run.annotate_finding(event, observation), {event.id: event.evidence}
        return [
            event,
            *(
                match_event
                for updated in updated_observations
                for match_event in run.create_match_events(updated, images)
            ),
        ]
