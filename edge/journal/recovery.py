"""Recovers from a corrupt journal the data that the daemon needs to continue."""

from __future__ import annotations

import json
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from edge.core.events import Event, parse_event

MAX_CONSECUTIVE_UNREADABLE_ROWS = 20_000  # exceeds the number of rows under any one B-tree page
MAX_REDELIVERED_EVENTS = 1000


def _iter_readable_rows(
    source: sqlite3.Connection, table: str, columns: str = "*"
) -> Iterator[Sequence[Any]]:
    """Yield the readable rows of `table` by rowid, using no index and skipping corrupt pages."""
    query = f"SELECT rowid, {columns} FROM {table} NOT INDEXED WHERE rowid >= ? LIMIT 1"
    last_rowid = unreadable_count = 0
    while unreadable_count < MAX_CONSECUTIVE_UNREADABLE_ROWS:
        try:
            row = source.execute(query, (last_rowid + 1,)).fetchone()
        except sqlite3.Error:
            last_rowid, unreadable_count = last_rowid + 1, unreadable_count + 1
            continue
        if row is None:
            return
        last_rowid, unreadable_count = max(last_rowid + 1, row[0]), 0
        yield row[1:]


def _try_parse_event(body: str) -> Event | None:
    with suppress(ValueError, KeyError, TypeError):
        return parse_event(json.loads(body))
    return None


def _find_pending_deliveries(
    source: sqlite3.Connection, outputs: Sequence[str]
) -> set[tuple[str, str]]:
    """Return the (event id, output) pairs that are not yet delivered.

    If the deliveries table is unreadable, the latest events are redelivered to all `outputs`.
    """
    pending: set[tuple[str, str]] = set()
    for clause in ("INDEXED BY owed WHERE at IS NULL", "WHERE +at IS NULL"):
        with suppress(sqlite3.Error):
            pending.update(source.execute(f"SELECT id, output FROM deliveries {clause}"))
            return pending
    collected_run_ids = _read_collected_run_ids(source)
    events = (
        _try_parse_event(body)
        for run, body in _iter_readable_rows(source, "events", "run, body")
        if run not in collected_run_ids
    )
    latest_ids = deque(
        (
            event.id
            for event in events
            if event and event.is_published and not event.is_network_only
        ),
        MAX_REDELIVERED_EVENTS,
    )
    return pending | set(product(latest_ids, outputs))


def _read_collected_run_ids(source: sqlite3.Connection) -> set[str]:
    with suppress(sqlite3.Error):
        return {run for (run,) in source.execute("SELECT run FROM origins")}
    return set()


def recover_journal(
    source: sqlite3.Connection, destination: sqlite3.Connection, outputs: Sequence[str]
) -> int | None:
    """Copy the state, the undelivered events and the latest run to `destination`.

    Return the number of undelivered events that are lost, or None if no event is readable.
    """

    def insert_row(table: str, row: Sequence[Any]) -> None:
        destination.execute(
            f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row
        )

    # Otherwise SQLite rejects a truncated file entirely.
    source.execute("PRAGMA writable_schema = ON")
    pending, recovered_ids, latest_run, has_readable_events = (
        _find_pending_deliveries(source, outputs),
        set(),
        None,
        False,
    )
    pending_ids = {event_id for event_id, _ in pending}
    collected_run_ids = _read_collected_run_ids(source)
    for kind, run in _iter_readable_rows(source, "events", "kind, run"):
        has_readable_events = True
        if kind == "began" and run not in collected_run_ids:
            latest_run = run
    with destination:
        for row in _iter_readable_rows(source, "state"):
            insert_row("state", row)
        for row in _iter_readable_rows(source, "events"):
            _, event_id, _, run, _, _, body = row
            if (event_id in pending_ids or run == latest_run) and _try_parse_event(body):
                insert_row("events", row)
                recovered_ids.add(event_id)
        for event_id, output in pending:
            if event_id in recovered_ids:
                insert_row("deliveries", (event_id, output, None))
        for run, *columns in _iter_readable_rows(source, "travel"):
            if run == latest_run:
                insert_row("travel", (run, *columns))
        for event_id in recovered_ids:
            with suppress(sqlite3.DatabaseError):
                for row in source.execute("SELECT * FROM evidence WHERE id = ?", (event_id,)):
                    insert_row("evidence", row)
    return len(pending_ids - recovered_ids) if has_readable_events or pending else None
