"""Locates a position of one run in the previous run on the same track."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from edge.core.events import Landmark, RunStarted
from edge.core.run_config import RunConfig, normalise_name
from edge.journal.reader import JournalReader
from edge.register.alignment.feature_index import FeatureIndex
from edge.register.alignment.segment_map import SegmentMap
from edge.register.loading import load_run_map
from edge.register.run_order import sort_runs
from edge.register.tracking.run_matcher import ReferenceSegment, RunMatcher

MAX_CANDIDATE_RUNS = 6  # maximum number of nearby earlier runs to align
CHAINAGE_MARGIN_M = 1000.0


@dataclass(frozen=True)
class PreviousRunPosition:
    run: str
    stretch: int
    rail: int
    position_mm: float
    way: int  # -1 if that run went in the opposite direction, otherwise 1
    sure: bool  # False if located by chainage alone


def _can_cover_chainage(
    journal: JournalReader, start_event: RunStarted, chainage_m: float | None
) -> bool:
    run_config = RunConfig.from_run_metadata(start_event.about)
    if run_config.start_km is None or chainage_m is None:
        return True
    ((length_mm,),) = journal.query_rows(
        "SELECT max(to_mm) - min(from_mm) FROM travel WHERE run = ?", start_event.run
    )
    offset_m = (chainage_m - 1000 * run_config.start_km) * (
        1 if run_config.direction == "up" else -1
    )
    return bool(
        length_mm and -CHAINAGE_MARGIN_M <= offset_m <= length_mm / 1000 + CHAINAGE_MARGIN_M
    )


class PreviousRunLocator:
    """Locates the positions of one run in earlier runs, which it aligns lazily."""

    def __init__(self, journal: JournalReader, start_event: RunStarted) -> None:
        self._run_map = load_run_map(journal, start_event)
        run_config = self._run_map.run_config
        runs = (
            [run.start_event for run in sort_runs(journal, journal.list_line_runs(run_config.line))]
            if run_config.line
            else []
        )
        self._earlier_runs = [
            run
            for run in reversed(
                runs[
                    : next(
                        (index for index, other in enumerate(runs) if other.run == start_event.run),
                        0,
                    )
                ]
            )
            if normalise_name(run.about.get("track", "")) == normalise_name(run_config.track)
            and not (run.reanalyses or "reflectors" in run.about)
        ]
        self._alignments: dict[tuple[int, str], list[tuple[ReferenceSegment, RunMatcher]]] = {}

    def _align_to_run(
        self, journal: JournalReader, segment_map: SegmentMap, start_event: RunStarted
    ) -> list[tuple[ReferenceSegment, RunMatcher]]:
        if (key := (segment_map.stretch, start_event.run)) not in self._alignments:
            reference_segments = [
                ReferenceSegment(FeatureIndex(earlier_map), ())
                for earlier_map in load_run_map(journal, start_event).segment_maps.values()
            ]
            self._alignments[key] = [
                (reference_segment, RunMatcher(segment_map, [reference_segment]))
                for reference_segment in reference_segments
            ]
            for _, matcher in self._alignments[key]:
                for feature in segment_map.list_features():
                    matcher.process_feature(feature)
        return self._alignments[key]

    def _iter_positions(
        self, journal: JournalReader, segment_map: SegmentMap, rail: int, position_mm: float
    ) -> Iterator[PreviousRunPosition]:
        chainage_m, run_config = segment_map.get_chainage_m(position_mm), self._run_map.run_config
        candidate_runs = (
            start_event
            for start_event in self._earlier_runs
            if _can_cover_chainage(journal, start_event, chainage_m)
        )
        for start_event, _ in zip(candidate_runs, range(MAX_CANDIDATE_RUNS), strict=False):
            for reference_segment, matcher in self._align_to_run(journal, segment_map, start_event):
                feature_index, direction_sign = (
                    reference_segment.feature_index,
                    1
                    if reference_segment.feature_index.run_config.direction == run_config.direction
                    else -1,
                )
                query_landmark = Landmark(class_="", position_mm=position_mm, chainage_m=chainage_m)
                search_range, is_aligned = (
                    matcher.locate_by_chainage(reference_segment, query_landmark),
                    False,
                )
                for _, aligner in matcher.iter_confirmed_aligners():
                    if reference_range := aligner.current_to_reference(position_mm):
                        search_range, is_aligned, direction_sign = (
                            reference_range,
                            True,
                            aligner.direction_sign,
                        )
                reference_rail = feature_index.map_rail(run_config, rail, direction_sign)
                if (
                    search_range
                    and reference_rail is not None
                    and feature_index.segment_map.min_position_mm
                    <= search_range[0]
                    <= feature_index.segment_map.max_position_mm
                ):
                    yield PreviousRunPosition(
                        start_event.run,
                        feature_index.segment_map.stretch,
                        reference_rail,
                        search_range[0],
                        direction_sign,
                        is_aligned,
                    )

    def locate_position(
        self, journal: JournalReader, stretch: int, rail: int, position_mm: float
    ) -> PreviousRunPosition | None:
        return next(
            self._iter_positions(
                journal, self._run_map.get_segment_map(stretch), rail, position_mm
            ),
            None,
        )
