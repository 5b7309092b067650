"""Removes from the review list the findings that a re-analysis only repeats."""

from __future__ import annotations

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edge.core import rail_matching, wheel_matching
from edge.core.events import Event, RailFinding, parse_event

# Bounds the query only. It exceeds half of a B-scan's length, and a wheel's range of along_mm.
SEARCH_RADIUS_MM = 3000
_SELECT_EARLIER_FINDINGS = f"""
SELECT earlier.seq, earlier.rank, events.body
FROM findings AS repeated
JOIN findings AS earlier INDEXED BY by_place ON earlier.run = repeated.run
    AND earlier.along_mm BETWEEN repeated.along_mm - {SEARCH_RADIUS_MM}
        AND repeated.along_mm + {SEARCH_RADIUS_MM}
JOIN events ON events.seq = earlier.seq
WHERE repeated.seq = ? AND earlier.seq < repeated.seq AND earlier.rail IS repeated.rail
    AND earlier.rank <= repeated.rank AND events.run != ?"""


class _Match(NamedTuple):
    """A candidate pair of findings. Tuple order sorts the best match first."""

    cost: float
    rank_difference: int
    repeated_seq: int
    earlier_seq: int


def _get_match_cost(repeated: Event | None, earlier: Event | None) -> float | None:
    """Return the match cost, or None for different flaws. Costs compare only within one run."""
    if isinstance(repeated, RailFinding) and isinstance(earlier, RailFinding):
        regions = [
            rail_matching.FlawRegion.from_finding(finding) for finding in (repeated, earlier)
        ]
        if rail_matching.is_same_flaw(regions[0], regions[1]):
            return rail_matching.get_match_cost_mm(regions[0], regions[1])
    elif (
        isinstance(repeated, wheel_matching.WheelFinding)
        and isinstance(earlier, wheel_matching.WheelFinding)
        and wheel_matching.is_same_flaw(repeated, earlier)
    ):
        return wheel_matching.get_angle_difference_deg(repeated, earlier)
    return None


def _find_matches(
    database: sqlite3.Connection, run_id: str, seq: int, rank: int, body: str
) -> Iterator[_Match]:
    """Yield the listed findings of earlier analyses that are this flaw, at least as severe."""
    repeated = parse_event(json.loads(body))
    for earlier_seq, earlier_rank, earlier_body in database.execute(
        _SELECT_EARLIER_FINDINGS, (seq, run_id)
    ):
        if (cost := _get_match_cost(repeated, parse_event(json.loads(earlier_body)))) is not None:
            yield _Match(cost, rank - earlier_rank, seq, earlier_seq)


def remove_repeated_findings(database: sqlite3.Connection, seqs: Iterable[int]) -> None:
    """Unlist each of these listed findings, if an earlier analysis has listed the same flaw.

    Matching is one to one: two findings of one analysis are two flaws, so a known finding
    accounts for at most one of them.
    """
    rows_by_run: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    query = "SELECT events.run, rank, body FROM findings JOIN events USING (seq) WHERE seq = ?"
    for seq in sorted(seqs):
        for run_id, rank, body in database.execute(query, (seq,)):
            rows_by_run[run_id].append((seq, rank, body))
    for run_id, rows in rows_by_run.items():
        matches = [match for row in rows for match in _find_matches(database, run_id, *row)]
        matched_seqs: set[int] = set()
        for match in sorted(matches):
            if matched_seqs.isdisjoint(pair := (match.repeated_seq, match.earlier_seq)):
                matched_seqs.update(pair)
                database.execute("DELETE FROM findings WHERE seq = ?", (match.repeated_seq,))
