"""Finds the alarms that a re-analysis adds or no longer raises."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from edge.core.events import Alarm, RailAlarm, RecordingLinked, RunStarted, WheelAlarm
from edge.core.wheel_matching import is_same_flaw
from edge.journal.reader import JournalReader
from edge.register.loading import load_run_map


class AlarmChange(NamedTuple):
    kind: Literal["new", "gone"]
    alarm: Alarm
    has_indication: bool = False  # The other analysis has an indication at this position.


class BaselineLookup:
    """Finds the results to compare with: the original run, or else the previous re-analysis."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self._run_id_by_recording = {
            link.recording: link.run for link in journal.get_events_by_type(RecordingLinked)
        }
        self._reanalyses_by_source: dict[str | None, list[RunStarted]] = {}
        for start_event in journal.list_reanalyses():
            self._reanalyses_by_source.setdefault(start_event.reanalyses, []).append(start_event)

    def find_baseline(self, start_event: RunStarted) -> RunStarted | None:
        source_id = start_event.reanalyses or ""
        earlier_analyses = [
            analysis
            for analysis in self._reanalyses_by_source[source_id]
            if (analysis.seq or 0) < (start_event.seq or 0)
        ]
        candidates = (
            self._journal.get_run_events(
                self._run_id_by_recording.get(source_id, source_id), RunStarted
            )
            or earlier_analyses
        )
        return candidates[-1] if candidates else None


def _find_rail_changes(
    journal: JournalReader, baseline: RunStarted, reanalysis: RunStarted
) -> Iterator[AlarmChange]:
    run_map = load_run_map(journal, baseline, reanalysis)
    travels = list(journal.iter_travel_events(reanalysis.run))
    low_mm = min((travel.from_mm for travel in travels), default=0)
    high_mm = max((travel.to_mm for travel in travels), default=0)
    observations = (
        observation
        for segment_map in run_map.segment_maps.values()
        for observation in segment_map.observations
    )
    for observation in sorted(observations, key=lambda item: (item.centre_mm, item.rail)):
        alarms = {
            finding.run: finding
            for finding in reversed(observation.findings)
            if isinstance(finding, RailAlarm)
        }
        # The register may have promoted an indication on the device, which a re-analysis never
        # does.
        if all(
            finding.raises for finding in observation.findings if isinstance(finding, RailAlarm)
        ):
            continue
        is_in_both_runs = len({finding.run for finding in observation.findings}) > 1
        if baseline.run not in alarms:
            yield AlarmChange("new", alarms[reanalysis.run], is_in_both_runs)
        elif reanalysis.run not in alarms and low_mm <= observation.centre_mm <= high_mm:
            yield AlarmChange("gone", alarms[baseline.run], is_in_both_runs)


def _find_wheel_changes(
    journal: JournalReader, baseline: RunStarted, reanalysis: RunStarted
) -> Iterator[AlarmChange]:
    old_alarms, new_alarms = (
        journal.get_run_events(start_event.run, WheelAlarm)
        for start_event in (baseline, reanalysis)
    )
    kinds: tuple[Literal["new", "gone"], ...] = ("new", "gone")
    for kind, alarms, other_alarms in zip(
        kinds, (new_alarms, old_alarms), (old_alarms, new_alarms), strict=True
    ):
        for alarm in alarms:
            if not any(is_same_flaw(alarm, other) for other in other_alarms):
                yield AlarmChange(kind, alarm)


def find_alarm_changes(
    journal: JournalReader, baseline: RunStarted | None, reanalysis: RunStarted
) -> list[AlarmChange]:
    if baseline is None:
        return [
            AlarmChange("new", alarm) for alarm in journal.get_run_events(reanalysis.run, Alarm)
        ]
    return list(
        (_find_rail_changes if reanalysis.task == "rail" else _find_wheel_changes)(
            journal, baseline, reanalysis
        )
    )
