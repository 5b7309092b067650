"""Orders runs and annotations. A device's clock is unreliable, so its row order comes first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from edge.core.events import RunStarted, UserAnnotation
from edge.journal.reader import JournalReader


class OrderedRun(NamedTuple):
    effective_time: str  # the latest timestamp of this run and all earlier runs on its device
    start_event: RunStarted

    @property
    def has_unreliable_clock(self) -> bool:
        return self.effective_time != (self.start_event.time or "")


def sort_runs(journal: JournalReader, runs: Iterable[RunStarted]) -> list[OrderedRun]:
    by_origin = sorted(
        (
            (*journal.get_run_origin(start_event)[:2], start_event.run, start_event)
            for start_event in runs
        ),
        key=_get_origin_key,
    )
    latest_times: dict[str, str] = defaultdict(str)
    ordered_runs = []
    for journal_id, _, _, start_event in by_origin:
        latest_times[journal_id] = max(latest_times[journal_id], start_event.time or "")
        ordered_runs.append(OrderedRun(latest_times[journal_id], start_event))
    return sorted(ordered_runs, key=lambda run: run.effective_time)


def _get_origin_key(row: tuple[str, int, str, RunStarted]) -> tuple[str, int, str]:
    return row[:3]


def sort_annotations(annotations: Sequence[UserAnnotation]) -> list[UserAnnotation]:
    """Sort by timestamp, but place each annotation after the one in its `follows` field."""
    pending = sorted(annotations, key=lambda annotation: (annotation.time or "", annotation.id))
    pending_ids, ordered = {annotation.id for annotation in pending}, []
    while pending:
        annotation = next(
            (candidate for candidate in pending if candidate.follows not in pending_ids), pending[0]
        )
        pending.remove(annotation)
        pending_ids.discard(annotation.id)
        ordered.append(annotation)
    return ordered
