"""Imports complete runs into a journal. Imported events are not delivered to outputs."""

from __future__ import annotations

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from edge.core.events import Event, Travel
from edge.core.timestamps import format_timestamp, to_epoch_seconds
from edge.core.travel_compaction import append_compacted_travels
from edge.journal.repeated_findings import remove_repeated_findings
from edge.journal.schema import open_secondary_writer
from edge.journal.writer import encode_detection_image


class EventRow(NamedTuple):
    id: str
    kind: str
    run: str
    of: str | None
    at_s: float
    body: str


class TravelRow(NamedTuple):
    rail: int
    pass_: int
    reason: str | None
    from_mm: float
    to_mm: float


@dataclass
class RunBatch:
    run: str
    # The id of the journal that first recorded the run, and the run's row number in it.
    origin: tuple[str, int] | None
    events: list[EventRow] = field(default_factory=list)
    evidence: list[tuple[str, str, bytes]] = field(default_factory=list)
    travel: list[TravelRow] = field(default_factory=list)

    @staticmethod
    def from_events(run: str, origin: tuple[str, int] | None, events: Iterable[Event]) -> RunBatch:
        """Build a batch from `events`, whose `time` must already be set."""
        batch, travels = RunBatch(run, origin), list[Travel]()
        for event in events:
            if isinstance(event, Travel):
                append_compacted_travels(travels, [event])
                continue
            body = event.to_dict()
            values = event.id, event.kind, run, body.get("of"), to_epoch_seconds(event.time)
            batch.events.append(EventRow(*values, json.dumps(body)))
            if evidence := encode_detection_image(event):
                batch.evidence.append((event.id, *evidence))
        batch.travel = [
            TravelRow(travel.rail, travel.pass_, travel.reason, travel.from_mm, travel.to_mm)
            for travel in travels
        ]
        return batch


def _drop_contained_rows(rows: Iterable[TravelRow]) -> set[TravelRow]:
    """Remove the rows whose interval lies within another of the same rail, pass and reason.

    A row of an open run grows, so a later copy of the row contains the earlier one.
    """
    rows_by_key: dict[object, list[TravelRow]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.from_mm, -row.to_mm)):
        retained = rows_by_key[row.rail, row.pass_, row.reason]
        if not retained or row.to_mm > retained[-1].to_mm:
            retained.append(row)
    return {row for retained in rows_by_key.values() for row in retained}


def read_travel_rows(database: sqlite3.Connection, run: str) -> list[TravelRow]:
    query = "SELECT rail, pass, reason, from_mm, to_mm FROM travel WHERE run = ?"
    return [TravelRow(*row) for row in database.execute(query, (run,))]


def _merge_travel(database: sqlite3.Connection, batch: RunBatch) -> None:
    existing_rows = read_travel_rows(database, batch.run)
    if (
        merged_rows := _drop_contained_rows([*existing_rows, *batch.travel])
    ) != _drop_contained_rows(existing_rows):
        database.execute("DELETE FROM travel WHERE run = ?", (batch.run,))
        rows = [(batch.run, *row) for row in sorted(merged_rows, key=lambda row: row.from_mm)]
        database.executemany("INSERT INTO travel VALUES (?, ?, ?, ?, ?, ?)", rows)


def _record_origin(database: sqlite3.Connection, run: str, origin: tuple[str, int]) -> None:
    """Record the origin of `run`, unless the run is local to this journal.

    A run that was recovered from a corrupt journal has two origins. The lower journal id is used,
    so the result does not depend on the order of imports.
    """
    start_event_query = "SELECT 1 FROM events WHERE run = ?1 AND kind = 'began'"
    database.execute(
        f"INSERT OR IGNORE INTO origins SELECT ?1, ?2, ?3 WHERE NOT EXISTS ({start_event_query})",
        (run, *origin),
    )
    database.execute(
        "UPDATE origins SET journal = ?2, place = ?3 WHERE run = ?1 AND journal > ?2",
        (run, *origin),
    )


def append_annotations(journal_path: Path, events: Sequence[Event]) -> list[Event]:
    """Store annotations directly, without a daemon, and return them with their timestamps."""
    timestamped_events = [replace(event, time=format_timestamp(time.time())) for event in events]
    with open_secondary_writer(journal_path) as database:
        store_run_batches(
            database,
            [RunBatch.from_events(event.run, None, [event]) for event in timestamped_events],
        )
    return timestamped_events


def store_run_batches(database: sqlite3.Connection, batches: Sequence[RunBatch]) -> int:
    """Store `batches` in one transaction, and return the number of new events."""
    added_count = 0
    with database:
        database.execute("BEGIN IMMEDIATE")
        (last_seq,) = database.execute("SELECT coalesce(max(seq), 0) FROM events").fetchone()
        for batch in batches:
            if batch.origin:
                _record_origin(database, batch.run, batch.origin)
            insert_statement = "INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)"
            added_count += max(0, database.executemany(insert_statement, batch.events).rowcount)
            database.executemany("INSERT OR IGNORE INTO evidence VALUES (?, ?, ?)", batch.evidence)
            if batch.travel:
                _merge_travel(database, batch)
        reanalysed_rows = database.execute(
            "SELECT seq FROM findings WHERE seq > ? AND again", (last_seq,)
        )
        remove_repeated_findings(database, [seq for (seq,) in reanalysed_rows])
    return added_count
