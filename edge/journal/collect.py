"""Merge the runs of one journal into another.

Events are immutable and have unique ids, so the merge is a set union.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from edge.core.errors import InputError, format_error
from edge.core.events import ReferenceCheckResult, RunStarted, parse_event
from edge.core.timestamps import to_epoch_seconds
from edge.journal.reader import JournalReader
from edge.journal.run_import import EventRow, RunBatch, read_travel_rows, store_run_batches
from edge.journal.schema import open_for_reading

# Bounds each transaction, so that a daemon that shares the journal is blocked only briefly.
EVENTS_PER_COMMIT = 2000


@dataclass
class CollectStats:
    event_count: int = 0  # events that were new to the destination
    run_count: int = 0  # runs with at least one new event
    # one message per skipped journal, line or run
    errors: list[str] = field(default_factory=list)


def _select_run_ids(
    source: sqlite3.Connection, runs_by_line: dict[str, list[RunStarted]]
) -> list[str]:
    """Return the ids of the runs to collect: all of them if `runs_by_line` is empty.

    Rail reference checks are always included, because a failed check can invalidate a run.
    """
    if not runs_by_line:
        query = "SELECT run FROM events GROUP BY run ORDER BY min(seq)"
        return [run for (run,) in source.execute(query)]
    start_events = [start_event for runs in runs_by_line.values() for start_event in runs]
    checks = [
        check
        for check in JournalReader(source).get_events_by_type(ReferenceCheckResult)
        if check.recipe is None
    ]
    return [
        event.run for event in sorted((*start_events, *checks), key=lambda event: event.seq or 0)
    ]


def _validate_event_row(row: EventRow) -> EventRow:
    """Return `row`, or raise if its body is corrupt.

    The journal is append-only, so a corrupt event could never be removed.
    """
    body = json.loads(row.body)
    if (body["id"], body["event"], body.get("run", "")) != (row.id, row.kind, row.run):
        raise ValueError(f"event {row.id}: the id, kind or run in its body differs from its row")
    to_epoch_seconds(body["time"])
    parse_event(body)
    return row


def _read_run_batch(
    source: sqlite3.Connection, journal: JournalReader, run: str, destination: sqlite3.Connection
) -> RunBatch:
    """Read the travel of `run`, and those of its events and images that `destination` lacks."""
    id_query = "SELECT id FROM events WHERE run = ?"
    existing_ids = {event_id for (event_id,) in destination.execute(id_query, (run,))}
    origin = next(
        (
            journal.get_run_origin(start_event)[:2]
            for start_event in journal.get_run_events(run, RunStarted)
        ),
        None,
    )
    batch = RunBatch(run, origin, travel=read_travel_rows(source, run))
    query = "SELECT id, kind, run, of, at, body FROM events WHERE run = ? ORDER BY seq"
    rows = map(EventRow._make, source.execute(query, (run,)))
    batch.events = [_validate_event_row(row) for row in rows if row.id not in existing_ids]
    for row in batch.events:
        if row.kind in ("alarm", "indication"):
            batch.evidence += source.execute("SELECT * FROM evidence WHERE id = ?", (row.id,))
    return batch


def _iter_run_batches(
    path: Path, destination: sqlite3.Connection, lines: Sequence[str], stats: CollectStats
) -> Iterator[RunBatch]:
    try:
        with closing(open_for_reading(path)) as source:
            source.execute("BEGIN")  # Read a consistent snapshot of runs that are still open.
            journal = JournalReader(source)
            runs_by_line = {line: journal.list_line_runs(line) for line in lines}
            stats.errors += [
                f"{path}: it has no run on the line {line!r}"
                for line, runs in runs_by_line.items()
                if not runs
            ]
            for run in _select_run_ids(source, runs_by_line):
                try:
                    yield _read_run_batch(source, journal, run, destination)
                except (sqlite3.Error, ValueError, LookupError, TypeError) as error:
                    stats.errors.append(f"{path}: run {run} is damaged: {format_error(error)}")
    except sqlite3.Error as error:
        stats.errors.append(f"{path}: the journal cannot be read: {error}")
    except InputError as error:
        stats.errors.append(f"{path}: {error}")


def collect_runs(
    path: Path, destination: sqlite3.Connection, lines: Sequence[str] = ()
) -> CollectStats:
    """Copy the runs of the journal at `path` to `destination`, each run atomically."""
    stats, pending_batches, pending_row_count = CollectStats(), list[RunBatch](), 0
    for batch in _iter_run_batches(path, destination, lines, stats):
        pending_batches.append(batch)
        pending_row_count += 1 + len(batch.events)
        if batch.run and batch.events:
            stats.run_count += 1
        if pending_row_count >= EVENTS_PER_COMMIT:
            stats.event_count += store_run_batches(destination, pending_batches)
            pending_batches, pending_row_count = [], 0
    stats.event_count += store_run_batches(destination, pending_batches)
    return stats
