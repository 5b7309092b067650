"""The defects and coverage of a line, as materialised views.

For a long history they are cached in the journal, under a key that changes with the events from
which they were computed.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.core.events import DefectStateChanged, Landmark, Review, RunStarted, UserAnnotation
from edge.core.run_config import normalise_name
from edge.journal.reader import JournalReader, open_journal
from edge.journal.schema import open_secondary_writer
from edge.register.coverage.line_coverage import (
    Piece,
    compute_coverage_intervals,
    merge_coverage_since,
)
from edge.register.defects import Defect, apply_annotations
from edge.register.tracking.line_history import LineHistory, get_accepted_finding_ids
from edge.register.tracking.rail_defects import build_rail_defects

T = TypeVar("T")
# Increment this when a change to the register gives a different view of the same events.
VIEW_VERSION = 2
MIN_EVENTS_TO_CACHE = 2000
CACHE_WRITE_TIMEOUT_MS = 200
# Journals store these names in the `views` table, so they must not follow a class rename.
_STORED_VIEW_NAMES: dict[type, str] = {Defect: "Defect", Piece: "Piece"}
_get_type_adapter = cache(TypeAdapter)


def load_annotations(journal: JournalReader, runs: Sequence[RunStarted]) -> list[UserAnnotation]:
    annotation_types: tuple[type[UserAnnotation], ...] = (Review, DefectStateChanged)
    return [
        annotation
        for start_event in runs
        for annotation_type in annotation_types
        for annotation in journal.get_run_events(start_event.run, annotation_type)
    ]


def list_line_names(journal: JournalReader) -> list[str]:
    """Return one spelling of each distinct line name."""
    return list(
        {normalise_name(name): name for name in sorted(journal.list_lines(), reverse=True)}.values()
    )[::-1]


class LineView:
    def __init__(
        self, journal: JournalReader, line: str, cache_journal_path: Path | None = None
    ) -> None:
        self._journal, self._line_name, self._cache_journal_path = (
            journal,
            normalise_name(line),
            cache_journal_path,
        )
        self.runs = journal.list_line_runs(line)
        self._run_sizes = sorted(
            (start_event.run, *journal.get_run_size(start_event.run)) for start_event in self.runs
        )
        self._should_cache = (
            sum(event_count for _, event_count, _ in self._run_sizes) >= MIN_EVENTS_TO_CACHE
        )

    @cached_property
    def _cache_key(self) -> str:
        journal = self._journal
        failed_check_ids = journal.list_failed_check_ids()
        accepted_ids = sorted(get_accepted_finding_ids(journal, self.runs))
        return compute_short_digest(
            json.dumps([VIEW_VERSION, self._run_sizes, failed_check_ids, accepted_ids]).encode()
        )

    @cached_property
    def _history(self) -> LineHistory:
        return LineHistory(self._journal, self.runs)

    def _get_view(
        self, item_type: type[T], compute_view: Callable[[LineHistory], list[T]]
    ) -> list[T]:
        if not self._should_cache:
            return compute_view(self._history)
        name = f"{_STORED_VIEW_NAMES[item_type]} {self._line_name}"
        adapter = _get_type_adapter(list[item_type])  # type: ignore[valid-type]
        if cached_json := self._journal.get_materialized_view(name, self._cache_key):
            with suppress(ValueError):
                return list(adapter.validate_json(cached_json))
        items = compute_view(self._history)
        if self._cache_journal_path and self._journal.has_views_table:
            row = name, self._cache_key, adapter.dump_json(items, exclude_defaults=True)
            with (
                suppress(InputError, OSError),  # The view is recomputed on the next request.
                open_secondary_writer(self._cache_journal_path, CACHE_WRITE_TIMEOUT_MS) as database,
                database,
            ):
                database.execute("REPLACE INTO views VALUES (?, ?, ?)", row)
        return items

    def get_unannotated_defects(self) -> list[Defect]:
        return self._get_view(Defect, build_rail_defects)

    def get_defects(self) -> list[Defect]:
        return apply_annotations(
            self.get_unannotated_defects(), load_annotations(self._journal, self.runs)
        )

    def get_coverage(self, since: str = "") -> list[Piece]:
        return merge_coverage_since(self._get_view(Piece, compute_coverage_intervals), since)

    def list_runs_without_chainage(self) -> list[str]:
        """Return the ids of the runs that have travel but no chainage."""
        run_ids_with_travel = {run_id for run_id, _, travel_mm in self._run_sizes if travel_mm}
        return [
            start_event.run
            for start_event in self.runs
            if start_event.run in run_ids_with_travel
            and not {"start_km", "reflectors"} & start_event.about.keys()
            and not any(
                mark.post for mark in self._journal.get_run_events(start_event.run, Landmark)
            )
        ]

    def refresh_cache(self) -> None:
        if self._should_cache:
            self._get_view(Defect, build_rail_defects)
            self._get_view(Piece, compute_coverage_intervals)


def refresh_all_views(journal_path: Path) -> None:
    """Precompute the views of all lines after runs are added, so that queries are fast."""
    with open_journal(journal_path) as journal:
        lines = list_line_names(journal)
    for line in lines:
        with open_journal(journal_path) as journal:
            LineView(journal, line, journal_path).refresh_cache()
