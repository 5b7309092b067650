"""Prints or exports the defect register and a line's coverage."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from edge.core.errors import escape_unprintable
from edge.core.timestamps import parse_date_to_timestamp
from edge.journal.reader import open_journal
from edge.register import lookup
from edge.register.coverage.geometry import serialize_with_paths
from edge.reports.export_formats import (
    COVERAGE_COLUMNS,
    DEFECT_COLUMNS,
    Row,
    format_rows,
    get_file_format,
)


def _write_rows(output_path: Path, rows: Iterable[Row], columns: Sequence[str]) -> None:
    file_format = get_file_format(output_path, ("csv", "geojson"))
    output_path.write_bytes(format_rows(file_format, rows, columns).encode())
    print(f"wrote {output_path}")


def list_defects(
    journal_path: Path,
    line: str | None,
    wheel: str | None,
    states: Collection[str],
    output_path: Path | None,
    as_json: bool,
) -> None:
    """Print the defects, or write them to `output_path`. Empty `states` selects all states."""
    with open_journal(journal_path) as journal:
        defects = (
            defect
            for defect in lookup.select_defects(journal, line, wheel, journal_path)
            if not states or defect.state in states
        )
        if output_path:
            _write_rows(output_path, (defect.to_dict() for defect in defects), DEFECT_COLUMNS)
            return
        for defect in defects:
            print(
                json.dumps(defect.to_dict())
                if as_json
                else escape_unprintable(defect.format_summary())
            )


def print_defect_history(journal_path: Path, defect_id: str, as_json: bool) -> None:
    """`defect_id` may also be the id of one of the defect's alarms."""
    with open_journal(journal_path) as journal:
        defect = lookup.get_defect_by_id(journal, defect_id, journal_path)
    if as_json:
        print(json.dumps(defect.to_history_dict()))
        return
    print(escape_unprintable(defect.format_summary()))
    for visit in defect.visits:
        level = "" if visit.amplitude_db is None else f", {visit.amplitude_db:g} dB"
        print(f"  {visit.time}  run {visit.run}  {visit.trend}, {visit.extent_mm:g} mm{level}")
    for annotation in defect.words:
        body = annotation.to_dict()
        change = body.get("state") or f"judged {body['judgement']}"
        text = f"  {annotation.time}  {change} by {annotation.name}  {annotation.note}"
        print(escape_unprintable(text.rstrip()))


def list_coverage(
    journal_path: Path, line: str, since_date: str, output_path: Path | None, as_json: bool
) -> None:
    """Print the segments, or write them to `output_path`. Empty `since_date` selects all runs."""
    with open_journal(journal_path) as journal:
        view = lookup.get_line_view(journal, line, journal_path)
        segments = view.get_coverage(since_date and parse_date_to_timestamp(since_date))
        if omitted_run_ids := view.list_runs_without_chainage():
            print(
                f"omitted, with no start km or km post: runs {', '.join(omitted_run_ids)}",
                file=sys.stderr,
            )
        if output_path:
            rows = serialize_with_paths(journal, view.runs, segments)
            _write_rows(output_path, ({"line": line} | row for row in rows), COVERAGE_COLUMNS)
            return
    if as_json:
        for segment in segments:
            print(json.dumps({"line": line} | segment.to_dict()))
        return
    for segment in segments:
        print(escape_unprintable(segment.format_summary()))
    tested_m = sum(segment.to_m - segment.from_m for segment in segments if not segment.reason)
    untested_m = sum(segment.to_m - segment.from_m for segment in segments if segment.reason)
    print(f"{tested_m / 1000:.4f} km of rail tested, {untested_m / 1000:.4f} km not")
