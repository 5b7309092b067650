"""Read access to the journal, from any thread or process."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from edge.core.errors import InputError
from edge.core.events import (
    Alarm,
    DetectionImage,
    Event,
    Finding,
    Landmark,
    ReferenceCheckResult,
    RunStarted,
    Travel,
    parse_event,
)
from edge.core.image_codec import decode_image
from edge.core.run_config import normalise_name
from edge.journal.outbox_message import OutboxMessage, get_delivery_rank
from edge.journal.schema import has_extended_schema, open_for_reading

E = TypeVar("E", bound=Event)
MAX_SEQ = 2**62
RECENT_CHECK_COUNT = 200
LOCAL_RUN_CONDITION = "NOT EXISTS (SELECT 1 FROM origins WHERE origins.run = events.run)"
_LINE_EXPRESSION = "json_extract(body, '$.about.line')"


class RunOrigin(NamedTuple):
    """The journal in which a run was first recorded."""

    journal: str
    seq: int  # row number in that journal, which orders the runs of one device
    is_local: bool


class JournalReader:
    """Queries the journal. Events are ordered by row, because the clock is unreliable."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def query_events(self, where: str, *values: object) -> Iterator[Event]:
        rows = self._database.execute(f"SELECT seq, body FROM events WHERE {where}", values)
        events = (parse_event(json.loads(body) | {"seq": seq}) for seq, body in rows)
        return (event for event in events if event)

    def query_rows(self, query: str, *values: object) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    def _query_events_by_type(self, kind: type[E], where: str, *values: object) -> Iterator[E]:
        events = self.query_events(f"kind = ? AND {where}", kind.kind, *values)
        return (event for event in events if isinstance(event, kind))

    def get_events_by_type(self, kind: type[E], local_only: bool = False) -> Iterator[E]:
        """Yield the events of type `kind`. `local_only` omits runs collected from elsewhere."""
        return self._query_events_by_type(
            kind, f"{LOCAL_RUN_CONDITION if local_only else 'TRUE'} ORDER BY seq"
        )

    def get_latest_events(
        self, kind: type[E], limit: int = 50, before: int = MAX_SEQ, local_only: bool = False
    ) -> list[E]:
        """Return up to `limit` events with a `seq` below `before`, newest first."""
        where = (
            f"seq < ? AND {LOCAL_RUN_CONDITION if local_only else 'TRUE'} ORDER BY seq DESC LIMIT ?"
        )
        return list(self._query_events_by_type(kind, where, before, limit))

    def get_run_events(self, run: str, kind: type[E]) -> list[E]:
        return list(self._query_events_by_type(kind, "run = ? ORDER BY seq", run))

    def get_run_findings(self, run: str) -> list[Finding]:
        events = self.query_events("run = ? AND kind IN ('alarm', 'indication') ORDER BY seq", run)
        return [event for event in events if isinstance(event, Finding)]

    def get_km_posts(self, run: str) -> list[Landmark]:
        where = "run = ? AND instr(body, '\"post\"') ORDER BY seq"
        return [
            landmark
            for landmark in self._query_events_by_type(Landmark, where, run)
            if landmark.post
        ]

    def get_run_history(self, run: str) -> list[Event]:
        return list(self.query_events("run = ? ORDER BY seq", run))

    def get_event(self, event_id: str, kind: type[E]) -> E | None:
        event = next(self.query_events("id = ?", event_id), None)
        return event if isinstance(event, kind) else None

    def get_related_events(self, subject_id: str) -> list[Event]:
        """Return the later events whose `of` field refers to this finding or run."""
        return list(self.query_events("of = ? ORDER BY seq", subject_id))

    def iter_travel_events(self, run: str) -> Iterator[Travel]:
        query = "SELECT rail, pass, from_mm, to_mm, reason FROM travel WHERE run = ?"
        query += " ORDER BY rail, pass, reason, from_mm, to_mm"
        for rail, pass_, from_mm, to_mm, reason in self._database.execute(query, (run,)):
            yield Travel(id="", rail=rail, pass_=pass_, from_mm=from_mm, to_mm=to_mm, reason=reason)

    def get_detection_image(self, event_id: str) -> DetectionImage | None:
        query = "SELECT png, box FROM evidence WHERE id = ?"
        for png_bytes, box in self._database.execute(query, (event_id,)):
            return DetectionImage(
                decode_image(png_bytes, "the journal", None), tuple(json.loads(box))
            )
        return None

    def get_run_origin(self, start_event: RunStarted) -> RunOrigin:
        query = "SELECT journal, place FROM origins WHERE run = ?"
        for journal_id, seq in self._database.execute(query, (start_event.run,)):
            return RunOrigin(journal_id, seq, is_local=False)
        return RunOrigin(self._local_journal_id, start_event.seq or 0, is_local=True)

    @cached_property
    def _local_journal_id(self) -> str:
        """The id of this journal, which is the id of its first local run."""
        query = f"SELECT run FROM events WHERE kind = 'began' AND {LOCAL_RUN_CONDITION}"
        query += " ORDER BY seq LIMIT 1"
        return str(next(self._database.execute(query), ("",))[0])

    def _find_nearest_reference_check(
        self, start_event: RunStarted, before: bool
    ) -> ReferenceCheckResult | None:
        """Return the nearest check before or after a run, on the same device and recipe."""
        origin, recipe = self.get_run_origin(start_event), start_event.about.get("recipe")
        operator, order = ("<", "DESC") if before else (">", "ASC")
        same_recipe = "json_extract(body, '$.recipe') IS ?"
        if origin.is_local:
            where = f"seq {operator} ? AND {same_recipe} AND {LOCAL_RUN_CONDITION}"
            where += f" ORDER BY seq {order} LIMIT 1"
            return next(
                self._query_events_by_type(ReferenceCheckResult, where, origin.seq, recipe), None
            )
        where = f"""seq = (
            SELECT seq FROM events JOIN origins USING (run)
            WHERE kind = 'reference' AND journal = ? AND place {operator} ? AND {same_recipe}
            ORDER BY place {order} LIMIT 1
        )"""
        return next(
            self._query_events_by_type(
                ReferenceCheckResult, where, origin.journal, origin.seq, recipe
            ),
            None,
        )

    def get_preceding_reference_checks(self, start_event: RunStarted) -> list[ReferenceCheckResult]:
        check = self._find_nearest_reference_check(start_event, before=True)
        return [check] if check else []

    def get_invalidating_reference_check(
        self, start_event: RunStarted
    ) -> ReferenceCheckResult | None:
        """Return the first reference check after the run, if that check invalidates the run."""
        next_check = self._find_nearest_reference_check(start_event, before=False)
        return (
            next_check
            if next_check
            and start_event.run in (next_check.runs_in_doubt or next_check.in_doubt or ())
            else None
        )

    def list_lines(self) -> list[str]:
        """Return the distinct line names, as entered and not normalised."""
        query = f"SELECT DISTINCT {_LINE_EXPRESSION} FROM events"
        query += f" WHERE kind = 'began' AND {_LINE_EXPRESSION} > ''"
        return [name for (name,) in self._database.execute(query)]

    def list_line_runs(self, line: str) -> list[RunStarted]:
        """Return the runs on `line`, compared by normalised name.

        An empty `line` selects the rail runs that have no line name.
        """
        names = [name for name in self.list_lines() if normalise_name(name) == normalise_name(line)]
        where = f"{_LINE_EXPRESSION} IN ({', '.join('?' * len(names))})"
        if not normalise_name(line):
            where = (
                f"({where} OR {_LINE_EXPRESSION} IS NULL AND json_extract(body, '$.task') = 'rail')"
            )
        return self._query_start_events(where, *names)

    def list_wheel_jobs(self, name: str) -> list[RunStarted]:
        """Return the jobs whose wheel id or wheelset id is `name`, ignoring case."""
        results = (
            self._query_start_events(
                f"json_extract(body, '$.about.{key}') = ? COLLATE NOCASE", name.strip()
            )
            for key in ("wheel", "wheelset")
        )
        return list(
            {start_event.run: start_event for start_event in chain.from_iterable(results)}.values()
        )

    def list_reanalyses(self) -> list[RunStarted]:
        return self._query_start_events(
            "run IN (SELECT run FROM origins WHERE journal = run AND NOT place)"
        )

    def _query_start_events(self, where: str, *values: object) -> list[RunStarted]:
        events = self.query_events(f"kind = 'began' AND {where}", *values)
        return [event for event in events if isinstance(event, RunStarted)]

    def get_run_size(self, run: str) -> tuple[int, float]:
        """Return the run's event count, without annotations, and its travel in millimetres.

        The pair changes whenever events or travel are added, so it serves as a cache key.
        """
        count_query = (
            "SELECT count(*) FROM events WHERE run = ?1 AND kind NOT IN ('review', 'state')"
        )
        travel_query = "SELECT total(to_mm - from_mm + 1) FROM travel WHERE run = ?1"
        event_count, travel_mm = self._database.execute(
            f"SELECT ({count_query}), ({travel_query})", (run,)
        ).fetchone()
        return event_count, round(travel_mm, 1)

    def list_failed_check_ids(self) -> list[str]:
        query = (
            "SELECT id FROM events WHERE kind = 'reference' AND NOT json_extract(body, '$.passed')"
        )
        return sorted(check_id for (check_id,) in self._database.execute(query))

    def list_flawed_wheel_ids(self) -> list[str]:
        """Return the lower-case ids of the wheels that have a verdict with findings."""
        query = """SELECT DISTINCT lower(json_extract(body, '$.wheel')) AS wheel FROM events
        WHERE kind = 'verdict' AND json_extract(body, '$.findings') AND wheel > '' ORDER BY wheel"""
        return [wheel for (wheel,) in self._database.execute(query)]

    @property
    def has_views_table(self) -> bool:
        return has_extended_schema(self._database)

    def list_accepted_indication_ids(self, run: str) -> list[str]:
        """Return the ids of the run's indications that a review confirmed or set to watch."""
        query = """SELECT review.of FROM events AS review
        JOIN events AS finding ON finding.id = review.of
        WHERE review.run = ? AND review.kind = 'review' AND finding.kind = 'indication'
        AND json_extract(review.body, '$.judgement') != 'false'"""
        return [finding_id for (finding_id,) in self.query_rows(query, run)]

    def get_materialized_view(self, name: str, key: str) -> bytes | None:
        if self.has_views_table:
            query = "SELECT body FROM views WHERE name = ? AND key = ?"
            for (body,) in self._database.execute(query, (name, key)):
                return bytes(body)
        return None

    def get_reference_detection_images(self) -> list[DetectionImage]:
        """Return the images of the network's alarms in each recipe's last passed check."""
        checks: dict[str | None, ReferenceCheckResult] = {}
        for check in self.get_latest_events(
            ReferenceCheckResult, RECENT_CHECK_COUNT, local_only=True
        ):
            if check.passed:
                checks.setdefault(check.recipe, check)
        alarms = [
            self.get_event(alarm_id, Alarm) for check in checks.values() for alarm_id in check.found
        ]
        images = [
            self.get_detection_image(alarm.id)
            for alarm in alarms
            if alarm and alarm.by == "network"
        ]
        return [image for image in images if image]

    def get_pending_messages(self, outputs: Sequence[str]) -> Iterator[OutboxMessage]:
        """Yield the undelivered messages of any of `outputs`, oldest first, without bodies."""
        query = f"""SELECT seq, at, kind, json_extract(body, '$.severity')
        FROM events WHERE seq IN (
            SELECT seq FROM deliveries INDEXED BY owed JOIN events USING (id)
            WHERE output IN ({", ".join("?" * len(outputs))}) AND deliveries.at IS NULL
        ) ORDER BY seq"""
        monotonic_s, epoch_s = time.monotonic(), time.time()
        for seq, at_s, kind, severity in self._database.execute(query, outputs):
            yield OutboxMessage(
                get_delivery_rank(kind, severity), None, monotonic_s - max(0, epoch_s - at_s), seq
            )

    def get_pending_message_body(self, seq: int) -> dict[str, Any] | None:
        """Return the body of event `seq`, or None if it has no delivery (after corruption)."""
        query = "SELECT body FROM events JOIN deliveries USING (id) WHERE seq = ? LIMIT 1"
        for (text,) in self._database.execute(query, (seq,)):
            body: dict[str, Any] = json.loads(text)
            return body
        return None

    def count_orphaned_deliveries(self, former_output: str, outputs: Sequence[str]) -> int:
        """Count the events pending for `former_output` that were addressed to none of `outputs`."""
        query = f"""SELECT count(*) FROM deliveries AS pending WHERE output = ? AND at IS NULL
        AND NOT EXISTS (
            SELECT 1 FROM deliveries
            WHERE id = pending.id AND output IN ({", ".join("?" * len(outputs))})
        )"""
        return int(self._database.execute(query, (former_output, *outputs)).fetchone()[0])

    def get_output_names(self, pending_only: bool) -> set[str]:
        where = "INDEXED BY owed WHERE at IS NULL" if pending_only else ""
        rows = self._database.execute(f"SELECT DISTINCT output FROM deliveries {where}")
        return {name for (name,) in rows}

    def load_state(self) -> dict[str, str]:
        return dict(self._database.execute("SELECT name, value FROM state"))


@contextmanager
def open_journal(path: Path) -> Iterator[JournalReader]:
    try:
        with closing(open_for_reading(path)) as database:
            database.execute("BEGIN")  # Make all queries read one consistent snapshot.
            yield JournalReader(database)
    except (sqlite3.Error, json.JSONDecodeError) as error:
        raise InputError(f"{path}: the journal cannot be read: {error}") from error
