"""Journal queries for the review queue and the run search."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from edge.core.events import SEVERITIES, Finding, RunStarted
from edge.core.run_config import normalise_name
from edge.journal.reader import JournalReader

UNREVIEWED = ""
LAST_ALARM_RANK = len(SEVERITIES) - 1
MIN_ID_SEARCH_LENGTH = 6  # shorter search terms match many run ids by chance
_RUN_NAME_STOP_WORDS = (
    "track",
    "from",
    "km",
)  # part of a run's display name, but not of its metadata
_SEARCHED_METADATA_KEYS = (
    "start_km",
    "line",
    "track",
    "operator",
    "wheel",
    "wheelset",
    "recipe",
    "file",
)


@dataclass(frozen=True)
class ReviewFilter:
    run: str | None = None
    line: str | None = None
    from_s: float | None = None
    until_s: float | None = None
    judgement: str | None = None  # None matches any judgement


class UnreviewedCounts(NamedTuple):
    alarms: int
    indications: int


def _build_where_clause(
    journal: JournalReader, review_filter: ReviewFilter
) -> tuple[str, list[object]]:
    condition_values = {
        "run = ?": review_filter.run,
        "at >= ?": review_filter.from_s,
        "at < ?": review_filter.until_s,
        # The unary plus makes SQLite use the index on run, which is more selective.
        "+judgement = ?" if review_filter.run else "judgement = ?": review_filter.judgement,
    }
    conditions = [condition for condition, value in condition_values.items() if value is not None]
    values: list[object] = [value for value in condition_values.values() if value is not None]
    if review_filter.line is not None:
        names = [
            name
            for name in journal.list_lines()
            if normalise_name(name) == normalise_name(review_filter.line)
        ]
        conditions.append(f"line IN ({', '.join('?' * len(names))})")
        values += names
    return " AND ".join(conditions) or "TRUE", values


def count_findings(journal: JournalReader, review_filter: ReviewFilter) -> int:
    where, values = _build_where_clause(journal, review_filter)
    return int(journal.query_rows(f"SELECT count(*) FROM findings WHERE {where}", *values)[0][0])


def count_unreviewed(journal: JournalReader, run: str | None = None) -> UnreviewedCounts:
    where, values = _build_where_clause(journal, ReviewFilter(run=run, judgement=UNREVIEWED))
    query = f"SELECT count(*) FROM findings WHERE {where} AND rank"
    return UnreviewedCounts(
        *(
            journal.query_rows(f"{query} {operator} {LAST_ALARM_RANK}", *values)[0][0]
            for operator in ("<=", ">")
        )
    )


def list_findings(
    journal: JournalReader, review_filter: ReviewFilter, limit: int, offset: int
) -> list[tuple[Finding, str]]:
    """Return one page of (finding, latest judgement), most severe first and then newest first."""
    where, values = _build_where_clause(journal, review_filter)
    query = (
        f"SELECT id, judgement FROM findings WHERE {where} ORDER BY rank, at DESC LIMIT ? OFFSET ?"
    )
    rows = journal.query_rows(query, *values, limit, offset)
    return [
        (finding, judgement)
        for finding_id, judgement in rows
        if (finding := journal.get_event(finding_id, Finding))
    ]


def list_latest_findings(journal: JournalReader, run: str, limit: int) -> list[Finding]:
    rows = journal.query_rows(
        "SELECT id FROM findings WHERE run = ? ORDER BY +seq DESC LIMIT ?", run, limit
    )
    return [
        finding for (finding_id,) in rows if (finding := journal.get_event(finding_id, Finding))
    ]


def search_runs(
    journal: JournalReader, text: str, review_filter: ReviewFilter, limit: int, offset: int
) -> tuple[int, list[RunStarted]]:
    """Return the number of matching runs and one page of them, newest first.

    A run matches if every term of `text` occurs in its id or in its metadata.
    """
    metadata_expression = " || ' ' || ".join(
        f"coalesce(json_extract(body, '$.about.{key}'), '')" for key in _SEARCHED_METADATA_KEYS
    )
    terms = [
        term
        for term in normalise_name(text.replace(", ", " ")).split()
        if term not in _RUN_NAME_STOP_WORDS
    ]
    where, values = _build_where_clause(
        journal, ReviewFilter(from_s=review_filter.from_s, until_s=review_filter.until_s)
    )
    columns = f"seq, run, {metadata_expression}" if terms else "seq, run, ''"
    query = (
        f"SELECT {columns} FROM events WHERE kind = 'began' AND {where} ORDER BY at DESC, seq DESC"
    )
    matching_seqs = [
        seq
        for seq, run, metadata_text in journal.query_rows(query, *values)
        if all(
            term in normalise_name(metadata_text)
            or (len(term) >= MIN_ID_SEARCH_LENGTH and term in run)
            for term in terms
        )
    ]
    page = (
        event
        for seq in matching_seqs[offset : offset + limit]
        for event in journal.query_events("seq = ?", seq)
    )
    return len(matching_seqs), [event for event in page if isinstance(event, RunStarted)]
