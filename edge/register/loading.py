"""Loads the runs of a line from the journal, in chronological order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from edge.core.events import (
    Event,
    Landmark,
    PointEvent,
    RecordingLinked,
    RunStarted,
    Stretch,
    Travel,
)
from edge.core.rail_classes import MARK
from edge.core.run_config import RunConfig
from edge.journal.reader import JournalReader
from edge.rail.position.chainage import Chainage
from edge.register.alignment.segment_map import RunMap
from edge.register.run_order import sort_runs

CHAINAGE_TOLERANCE_M = 0.05


def _group_with_reanalyses(
    journal: JournalReader, runs: Sequence[RunStarted]
) -> dict[str, list[RunStarted]]:
    """Group each run with its re-analyses, keyed by the id of the group's primary run.

    The primary run is the original if the journal has it, or else the longest re-analysis.
    """
    original_run_ids = {
        start_event.run: start_event.run for start_event in runs if not start_event.reanalyses
    }
    if len(original_run_ids) < len(runs):
        original_run_ids |= {
            link.recording: run_id
            for run_id in original_run_ids
            for link in journal.get_run_events(run_id, RecordingLinked)
        }
    groups: dict[str, list[RunStarted]] = defaultdict(list)

    def get_sort_key(start_event: RunStarted) -> tuple[bool, float, str]:
        is_reanalysis = bool(start_event.reanalyses)
        return (
            is_reanalysis,
            -journal.get_run_size(start_event.run)[1] if is_reanalysis else 0,
            start_event.run,
        )

    for start_event in sorted(runs, key=get_sort_key):
        source_id = start_event.reanalyses or start_event.run
        groups[original_run_ids.get(source_id, source_id)].append(start_event)
    return {group[0].run: group for group in groups.values()}


def _upgrade_legacy_events(
    start_event: RunStarted, events: list[Event], travels: list[Travel]
) -> Iterator[Event]:
    """Add the stretch event and the post flags that a run of flawd 0.1 lacks."""
    if not travels or any(isinstance(event, Stretch) for event in events):
        yield from events
        return
    run_config = RunConfig.from_run_metadata(start_event.about)
    chainage, start_m = (
        Chainage(run_config),
        None if run_config.start_km is None else 1000 * run_config.start_km,
    )
    start_mm = min(travel.from_mm for travel in travels)
    first_point = next((event for event in events if isinstance(event, PointEvent)), None)
    if (
        first_point
        and first_point.chainage_m is not None
        and getattr(first_point, "class_", None) != MARK
    ):
        start_m = chainage.locate_from_anchor(first_point, start_mm).chainage_m
    stretch = Stretch(
        pass_=1, position_mm=start_mm, chainage_m=start_m, sweep_mm=start_event.sweep_mm
    )
    for event in (stretch, *events):
        if isinstance(event, Landmark) and event.class_ == MARK and event.chainage_m is not None:
            odometry_m = chainage.locate_position(1, event.position_mm).chainage_m
            if odometry_m is None or abs(odometry_m - event.chainage_m) > CHAINAGE_TOLERANCE_M:
                event = replace(event, post=True)
        chainage.add_event(event)
        yield event


def load_run_map(
    journal: JournalReader, start_event: RunStarted, *reanalyses: RunStarted
) -> RunMap:
    run_map, travels = RunMap(start_event), list(journal.iter_travel_events(start_event.run))
    run_map.is_invalidated = journal.get_invalidating_reference_check(start_event) is not None
    for event in (
        *_upgrade_legacy_events(start_event, journal.get_run_history(start_event.run), travels),
        *travels,
    ):
        run_map.add_event(event)
    run_map.finalize_coverage()
    for reanalysis in reanalyses:
        for event in journal.get_run_history(reanalysis.run):
            run_map.add_reanalysis_event(event)
    return run_map


def load_run_maps(journal: JournalReader, runs: Sequence[RunStarted]) -> Iterator[RunMap]:
    """Yield the map of each run, oldest first, omitting runs on a reference rail."""
    groups = _group_with_reanalyses(
        journal, [start_event for start_event in runs if not start_event.about.get("reflectors")]
    )
    for ordered_run in sort_runs(journal, (group[0] for group in groups.values())):
        run_map = load_run_map(journal, *groups[ordered_run.start_event.run])
        run_map.has_unreliable_clock = ordered_run.has_unreliable_clock
        yield run_map
