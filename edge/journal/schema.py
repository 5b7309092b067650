"""The journal's schema and connections. SQLite's user_version holds the schema version."""

from __future__ import annotations

import fcntl
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edge.core.errors import InputError
from edge.journal.review_queue_schema import REVIEW_QUEUE_SCHEMA, upgrade_review_queue

SCHEMA_VERSION = 1
JOURNAL_FILE_NAME = "journal.sqlite"  # relative to the state directory
SIDECAR_SUFFIXES = ("-wal", "-shm")
_BASE_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE events (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, run TEXT NOT NULL,
    of TEXT, at REAL NOT NULL, body TEXT NOT NULL
);
CREATE INDEX by_kind ON events (kind);
CREATE INDEX by_run ON events (run, kind);
CREATE INDEX by_subject ON events (of) WHERE of IS NOT NULL;
CREATE TRIGGER no_change BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER no_removal BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TABLE evidence (id TEXT PRIMARY KEY, box TEXT NOT NULL, png BLOB NOT NULL);
CREATE TABLE travel (
    run TEXT NOT NULL, rail INTEGER NOT NULL, pass INTEGER NOT NULL, reason TEXT,
    from_mm REAL NOT NULL, to_mm REAL NOT NULL
);
CREATE INDEX by_pass ON travel (run, rail, pass, reason);
CREATE TABLE deliveries (
    id TEXT NOT NULL, output TEXT NOT NULL, at REAL, PRIMARY KEY (id, output)
) WITHOUT ROWID;
CREATE INDEX owed ON deliveries (output) WHERE at IS NULL;
CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
# Optional additions: a journal is complete without them, and flawd 0.1 ignores them.
_EXTENDED_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE INDEX IF NOT EXISTS by_line ON events (json_extract(body, '$.about.line'))
    WHERE kind = 'began';
CREATE INDEX IF NOT EXISTS by_wheel ON events (json_extract(body, '$.about.wheel') COLLATE NOCASE)
    WHERE kind = 'began';
CREATE INDEX IF NOT EXISTS by_wheelset
    ON events (json_extract(body, '$.about.wheelset') COLLATE NOCASE) WHERE kind = 'began';
CREATE TABLE IF NOT EXISTS views (name TEXT PRIMARY KEY, key TEXT NOT NULL, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS origins (
    run TEXT PRIMARY KEY, journal TEXT NOT NULL, place INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_origin ON origins (journal, place);
{REVIEW_QUEUE_SCHEMA}
COMMIT;
"""
_TEMPORARY_ORIGINS_SCHEMA = """
PRAGMA temp_store = MEMORY;
CREATE TEMP TABLE origins (run TEXT PRIMARY KEY, journal TEXT, place INTEGER);
"""
BUSY_TIMEOUT_MS = 30_000  # how long a command waits for another writer


def is_corruption_error(error: BaseException | None) -> bool:
    """Distinguish corruption from transient errors: a full, read-only or locked disk."""
    if isinstance(error, sqlite3.OperationalError):
        return str(error).startswith(("no such ", "malformed", "Could not decode", "unsupported"))
    return type(error) in (sqlite3.DatabaseError, json.JSONDecodeError)


def _check_files(path: Path) -> None:
    """Reject file states in which SQLite would start a new journal and delete the WAL file."""
    wal_path = Path(f"{path}-wal")
    if path.is_dir() or wal_path.is_dir():
        raise sqlite3.DatabaseError("a folder is in its place")
    if path.exists() and not path.stat().st_size:
        raise sqlite3.DatabaseError("it is empty")
    if wal_path.exists() and not path.exists():
        raise sqlite3.DatabaseError("it is gone")


def connect_database(path: Path, options: str) -> sqlite3.Connection:
    _check_files(path)
    return sqlite3.connect(f"{path.resolve().as_uri()}?{options}", timeout=1, uri=True)


def has_extended_schema(database: sqlite3.Connection) -> bool:
    return any(database.execute("SELECT 1 FROM sqlite_master WHERE name = 'by_origin'"))


def _open_database(path: Path, options: str, writable: bool = False) -> sqlite3.Connection:
    database = connect_database(path, options)
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise sqlite3.NotSupportedError(f"format {version} needs a newer flawd than this one")
        if writable:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            if not version:
                database.executescript(_BASE_SCHEMA)
        if not has_extended_schema(database):
            database.executescript(_EXTENDED_SCHEMA if writable else _TEMPORARY_ORIGINS_SCHEMA)
        if writable:
            upgrade_review_queue(database)
    except sqlite3.Error:
        database.close()
        raise
    return database


@contextmanager
def create_journal(path: Path) -> Iterator[sqlite3.Connection]:
    """Create a journal atomically, so that a full disk or a power cut leaves no partial file."""
    temporary_path = path.with_name(f".{path.name}.part")
    for stale_path in (temporary_path, Path(f"{temporary_path}-journal")):
        stale_path.unlink(missing_ok=True)
    with closing(sqlite3.connect(temporary_path)) as database:
        database.executescript(_BASE_SCHEMA + _EXTENDED_SCHEMA)
        yield database
    temporary_path.replace(path)


def open_for_writing(path: Path) -> sqlite3.Connection:
    _check_files(path)
    if not path.exists():
        with create_journal(path):
            pass
    return _open_database(path, "mode=rw", writable=True)


@contextmanager
def open_secondary_writer(
    path: Path, busy_timeout_ms: int = BUSY_TIMEOUT_MS
) -> Iterator[sqlite3.Connection]:
    """Open a journal for writing while a daemon or another command may also have it open."""
    try:
        if path.exists():  # Reject a database that is not a journal before modifying it.
            with closing(open_for_reading(path)) as database:
                database.execute("SELECT seq, body FROM events LIMIT 1")
        else:
            _create_journal_with_lock(path)
        with closing(open_for_writing(path)) as database:
            database.execute(f"PRAGMA busy_timeout = {busy_timeout_ms}")
            yield database
    except sqlite3.Error as error:
        raise InputError(f"{path}: the journal cannot be written: {error}") from error


def _create_journal_with_lock(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    with lock_path.open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        open_for_writing(path).close()
        lock_path.unlink(missing_ok=True)


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Open the journal read-only, also on a full or read-only disk.

    Even a reader writes a WAL index next to the journal. If that fails, SQLite keeps the index in
    memory, or needs none if the write-ahead log is empty.
    """
    try:
        return _open_database(path, "mode=ro")
    except sqlite3.OperationalError:
        wal_path = Path(f"{path}-wal")
        has_wal = wal_path.exists() and wal_path.stat().st_size > 0
        return _open_database(path, "mode=ro&readonly_shm=1" if has_wal else "mode=ro&immutable=1")
