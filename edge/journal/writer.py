"""Write access to the journal, for the pipeline thread only."""

from __future__ import annotations

import json
import logging
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from edge.core.atomic_files import quarantine_file
from edge.core.errors import format_error
from edge.core.events import Alarm, Event, Finding, RunStarted, Travel
from edge.core.faults import Fault, FaultCode
from edge.core.image_codec import encode_png
from edge.core.timestamps import format_timestamp
from edge.core.travel_compaction import append_compacted_travels
from edge.journal.outbox_message import OutboxMessage, get_delivery_rank
from edge.journal.recovery import recover_journal
from edge.journal.schema import (
    SIDECAR_SUFFIXES,
    connect_database,
    create_journal,
    is_corruption_error,
    open_for_writing,
)

_EXTEND_TRAVEL = """
UPDATE travel SET from_mm = min(from_mm, ?5), to_mm = max(to_mm, ?6)
WHERE from_mm <= ?6 AND to_mm >= ?5 AND rowid = (
    SELECT max(rowid) FROM travel WHERE run = ?1 AND rail = ?2 AND pass = ?3 AND reason IS ?4
)"""
_COPY_PENDING_DELIVERIES = """INSERT OR IGNORE INTO deliveries
SELECT id, ?, NULL FROM deliveries WHERE output = ? AND at IS NULL"""
_DELETE_PENDING_DELIVERIES = "DELETE FROM deliveries WHERE output = ? AND at IS NULL"
log = logging.getLogger(__name__)


class BacklogTransfer(NamedTuple):
    """The outputs that take over the undelivered events of a removed output."""

    target_outputs: list[str]
    is_rename: bool  # If False, the removed output may return and also retains its backlog.


@dataclass(frozen=True)
class _PendingRow:
    body: dict[str, Any]
    at_s: float
    evidence: tuple[str, bytes] | None
    message: OutboxMessage | None


class JournalWriter:
    """Buffers events in memory until a commit succeeds."""

    def __init__(
        self, path: Path, outputs: Sequence[str] = (), live_only_outputs: Sequence[str] = ()
    ) -> None:
        """`live_only_outputs` is the subset of `outputs` that gets no network-only events."""
        self.path, self._outputs, self._live_only_outputs = path, outputs, live_only_outputs
        self._database: sqlite3.Connection | None = None
        self._rows: list[_PendingRow] = []
        self._travels: list[Travel] = []
        self._delivered: list[tuple[float, str, str]] = []
        self._backlog_transfers: Mapping[str, BacklogTransfer] = {}
        self._state: dict[str, str] = {}
        self._start_row: _PendingRow | None = None
        self._inode = 0  # of the open database file
        self._corruption_error: BaseException | None = None  # set until the file is replaced
        self.fault: Fault | None = None  # set while writes fail
        self.corruption_fault: Fault | None = None  # set after a corrupt file is replaced
        self.commit({})

    def add_events(self, events: Iterable[Event]) -> list[OutboxMessage]:
        """Queue `events` for the next commit, and return the messages to deliver after it."""
        messages = []
        for event in events:
            if isinstance(event, Travel):
                append_compacted_travels(self._travels, [event])
            elif event.is_journalled:
                self._rows.append(row := _create_row(event))
                if row.message:
                    messages.append(row.message)
                if isinstance(event, RunStarted):
                    self._start_row = row
        return messages

    def mark_delivered(self, output: str, event_id: str) -> None:
        self._delivered.append((time.time(), event_id, output))

    def transfer_backlogs(self, transfers: Mapping[str, BacklogTransfer]) -> None:
        """Schedule `transfers`, keyed by the name of the removed output, for the next commit."""
        self._backlog_transfers = transfers

    def commit(self, state: Mapping[str, str]) -> None:
        """Durably write the buffered events and `state` in one transaction, or set `fault`."""
        if self._database and not self._is_same_file():
            self.mark_corrupted(sqlite3.DatabaseError("it is gone"))
        has_pending_writes = (
            self._rows or self._travels or self._delivered or self._backlog_transfers
        )
        is_healthy = self._database and not (self.fault or self._corruption_error)
        if is_healthy and not has_pending_writes and state.items() <= self._state.items():
            return
        try:
            if not self._corruption_error:
                self._write_or_mark_corrupted(state)
            if self._corruption_error:
                self._replace_corrupt_file(self._corruption_error)
                self._write_transaction(state)
        except (sqlite3.Error, OSError) as error:
            self.fault = Fault(FaultCode.JOURNAL, format_error(error))
            self.close()  # A connection that opened read-only would stay read-only.

    def mark_corrupted(self, error: BaseException) -> None:
        """Schedule the replacement of the file for the next commit that can write."""
        self._corruption_error = error

    def _is_same_file(self) -> bool:
        try:
            return self.path.stat().st_ino == self._inode
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def _write_or_mark_corrupted(self, state: Mapping[str, str]) -> None:
        try:
            self._write_transaction(state)
        except sqlite3.Error as error:
            if not is_corruption_error(error):
                raise
            self.mark_corrupted(error)

    def _replace_corrupt_file(self, error: BaseException) -> None:
        """Create a new journal from the recoverable data, and quarantine the old file intact."""
        with create_journal(self.path) as destination:
            lost_count = self._recover_data(destination)
            # Quarantine first, because closing the connection writes to the file.
            quarantine_path = quarantine_file(self.path, SIDECAR_SUFFIXES)
            self.close()
        detail = f"what is left of {self.path.name} is kept as {quarantine_path.name}"
        detail += f" ({format_error(error)})"
        if lost_count != 0:
            detail += f"; {lost_count or 'any'} events that were owed to outputs are lost"
        self.corruption_fault, self._corruption_error = Fault(FaultCode.DAMAGED_FILE, detail), None
        self._state = {}
        if self._start_row:
            self._rows.insert(0, self._start_row)

    def _recover_data(self, destination: sqlite3.Connection) -> int | None:
        """Return the number of undelivered events that are lost, or None if that is unknown."""
        if self._database:
            return recover_journal(self._database, destination, self._outputs)
        try:
            source = connect_database(self.path, "mode=ro")
        except sqlite3.Error:
            return None
        with closing(source):
            return recover_journal(source, destination, self._outputs)

    def _write_transaction(self, state: Mapping[str, str]) -> None:
        if self._database is None:
            self._database, self._inode = open_for_writing(self.path), self.path.stat().st_ino
        database = self._database
        changed_state = dict(state.items() - self._state.items())
        with database:
            seqs = [self._insert_row(database, row) for row in self._rows]
            for travel in self._travels:
                travel_key = travel.run, travel.rail, travel.pass_, travel.reason
                row = *travel_key, travel.from_mm, travel.to_mm
                if not database.execute(_EXTEND_TRAVEL, row).rowcount:
                    database.execute("INSERT INTO travel VALUES (?, ?, ?, ?, ?, ?)", row)
            for former_output, transfer in self._backlog_transfers.items():
                database.executemany(
                    _COPY_PENDING_DELIVERIES,
                    [(target, former_output) for target in transfer.target_outputs],
                )
                if transfer.is_rename:
                    database.execute(_DELETE_PENDING_DELIVERIES, (former_output,))
            database.executemany(
                "UPDATE deliveries SET at = ? WHERE id = ? AND output = ?", self._delivered
            )
            database.executemany("REPLACE INTO state VALUES (?, ?)", changed_state.items())
        for written_row, seq in zip(self._rows, seqs, strict=True):
            if written_row.message:
                written_row.message.seq = seq
        self._rows, self._travels, self._delivered, self._backlog_transfers = [], [], [], {}
        self._state |= changed_state
        self.fault = None

    def _insert_row(self, database: sqlite3.Connection, row: _PendingRow) -> int:
        """Insert `row` idempotently, and return its `seq`.

        A commit that reported a failure may still have reached the disk.
        """
        body = row.body
        values = body["id"], body["event"], body.get("run", ""), body.get("of"), row.at_s
        database.execute(
            "INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (*values, json.dumps(body)),
        )
        if row.evidence:
            database.execute(
                "INSERT OR IGNORE INTO evidence VALUES (?, ?, ?)", (body["id"], *row.evidence)
            )
        if row.message:
            deliveries = [
                (body["id"], output)
                for output in self._outputs
                if row.message.should_deliver(output in self._live_only_outputs)
            ]
            database.executemany("INSERT OR IGNORE INTO deliveries VALUES (?, ?, NULL)", deliveries)
        (seq,) = database.execute("SELECT seq FROM events WHERE id = ?", (body["id"],)).fetchone()
        return int(seq)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None


def encode_detection_image(event: Event) -> tuple[str, bytes] | None:
    """Return a finding's bounding box as JSON and its image as PNG, or None without an image."""
    if isinstance(event, Finding) and event.evidence:
        return json.dumps(event.evidence.box), encode_png(event.evidence.image)
    return None


def _create_row(event: Event) -> _PendingRow:
    at_s = time.time()
    body, evidence, message = event.to_dict() | {"time": format_timestamp(at_s)}, None, None
    try:
        evidence = encode_detection_image(event)
    except Exception:
        log.exception("%s %s is journalled without its image", event.kind, event.id)
    if event.is_published:
        severity = event.severity if isinstance(event, Alarm) else None
        message = OutboxMessage(get_delivery_rank(event.kind, severity), body)
    return _PendingRow(body, at_s, evidence, message)
