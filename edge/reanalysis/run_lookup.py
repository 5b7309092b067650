"""Matches recordings to the journal runs from which they were made."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge.core.events import Landmark, RecordingLinked, RunStarted
from edge.core.messages import Echoes, Mark, Message, Start
from edge.core.rail_classes import MARK
from edge.core.run_config import RunConfig
from edge.files.reader import is_recording, read_recording
from edge.journal.reader import JournalReader
from edge.reanalysis.archive import OriginalRun, Recording

# Maximum difference between the ends of a recording and the ends of a run's travel.
POSITION_TOLERANCE_MM = 100.0


def match_runs_by_id(journal: JournalReader, recordings: Sequence[Recording]) -> list[Recording]:
    run_ids = {link.recording: link.run for link in journal.get_events_by_type(RecordingLinked)}
    return [
        replace(
            recording,
            original_runs=tuple(
                map(OriginalRun, journal.get_run_events(run_ids[recording.id], RunStarted))
            ),
        )
        if recording.id in run_ids
        else recording
        for recording in recordings
    ]


class _RunExtent(NamedTuple):
    start_event: RunStarted
    low_mm: float
    high_mm: float


def _list_unlinked_runs(journal: JournalReader) -> list[list[_RunExtent]]:
    """Return each device's rail runs that have no linked recording, in journal order."""
    linked_run_ids = {link.run for link in journal.get_events_by_type(RecordingLinked)}
    runs_by_journal: dict[str, list[tuple[int, _RunExtent]]] = defaultdict(list)
    for line in (*journal.list_lines(), ""):
        for start_event in journal.list_line_runs(line):
            travels = (
                []
                if start_event.run in linked_run_ids or start_event.reanalyses
                else list(journal.iter_travel_events(start_event.run))
            )
            if travels:
                ends_mm = (
                    min(travel.from_mm for travel in travels),
                    max(travel.to_mm for travel in travels),
                )
                origin = journal.get_run_origin(start_event)
                runs_by_journal[origin.journal].append(
                    (origin.seq, _RunExtent(start_event, *ends_mm))
                )
    return [[run for _, run in sorted(dict(runs).items())] for runs in runs_by_journal.values()]


def _read_position_range_mm(recording: Recording) -> tuple[float, float] | None:
    ends_mm = [
        extremum(message.position_mm)
        for message in read_recording(recording.files[0])
        if isinstance(message, Echoes)
        for extremum in (np.min, np.max)
    ]
    return (float(min(ends_mm)), float(max(ends_mm))) if ends_mm else None


def _find_run_sequences(
    runs: Sequence[_RunExtent], range_mm: tuple[float, float]
) -> Iterator[list[_RunExtent]]:
    """Yield the sequences of consecutive runs that together span `range_mm`."""
    for first_index, first_run in enumerate(runs):
        sequence: list[_RunExtent] = []
        is_at_start = abs(first_run.low_mm - range_mm[0]) <= POSITION_TOLERANCE_MM
        for run in runs[first_index:] if is_at_start else ():
            if sequence and run.high_mm <= sequence[-1].high_mm:
                break
            sequence.append(run)
            if abs(run.high_mm - range_mm[1]) <= POSITION_TOLERANCE_MM:
                yield sequence
                break


def match_runs_by_travel(
    journal: JournalReader, recordings: Sequence[Recording]
) -> list[Recording]:
    """Match recordings to runs by their range of encoder positions.

    A recording of flawd 0.1 has no id, run configuration or marks, and may contain several runs.
    Recordings with equal ranges are matched in order.
    """
    recordings_by_range: dict[tuple[float, float] | None, list[Recording]] = defaultdict(list)
    runs_per_device = _list_unlinked_runs(journal)
    for recording in recordings if runs_per_device else ():
        if not (recording.original_runs or recording.has_run_config) and is_recording(
            recording.files[0]
        ):
            recordings_by_range[_read_position_range_mm(recording)].append(recording)
    matched_recordings = {}
    for range_mm, group in recordings_by_range.items():
        sequences = (
            [
                sequence
                for runs in runs_per_device
                for sequence in _find_run_sequences(runs, range_mm)
            ]
            if range_mm
            else []
        )
        for recording, sequence in (
            zip(group, sequences, strict=True) if len(sequences) == len(group) else ()
        ):
            originals = tuple(_create_original_run(journal, run) for run in sequence)
            matched_recordings[recording.files] = replace(recording, original_runs=originals)
    return [matched_recordings.get(recording.files, recording) for recording in recordings]


def _create_original_run(journal: JournalReader, run: _RunExtent) -> OriginalRun:
    marks = (
        landmark
        for landmark in journal.get_run_events(run.start_event.run, Landmark)
        if landmark.class_ == MARK
    )
    return OriginalRun(run.start_event, run.low_mm, tuple(marks))


def insert_commands(
    messages: Iterable[Message], originals: Sequence[OriginalRun]
) -> Iterator[Message]:
    """Insert the operator's start and mark commands where their positions are first reached."""
    pending_commands: deque[tuple[float, Start | Mark]] = deque()
    for original in originals:
        if original.from_mm is not None:
            position_mm = original.from_mm - 0.01 if pending_commands else -np.inf
            pending_commands.append(
                (position_mm, Start(RunConfig.from_run_metadata(original.began.about)))
            )
            for mark in original.marks:
                # flawd 0.1 did not flag posts, but stored the correct chainage of every mark.
                pending_commands.append(
                    (mark.position_mm, Mark(mark.text or "", mark.chainage_m, force=True))
                )
    for message in messages:
        while (
            pending_commands
            and isinstance(message, Echoes)
            and message.position_mm.max() > pending_commands[0][0]
        ):
            position_mm, command = pending_commands.popleft()
            if split_index := int(np.argmax(message.position_mm > position_mm)):
                yield message.slice_steps(0, split_index)
            yield command
            message = message.slice_steps(split_index, len(message.position_mm))
        yield message
