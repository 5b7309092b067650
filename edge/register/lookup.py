"""Lookup of defects by line, wheel or id."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from edge.core.errors import InputError
from edge.core.events import Finding, RunStarted
from edge.journal.reader import JournalReader
from edge.register.defects import Defect
from edge.register.materialized_views import LineView, list_line_names
from edge.register.wheels import build_wheel_defects, load_wheel_visits


def get_line_view(journal: JournalReader, line: str, journal_path: Path | None) -> LineView:
    if not (view := LineView(journal, line, journal_path)).runs:
        line_names = ", ".join(list_line_names(journal)[:20]) or "none"
        raise InputError(f"the journal has no run on the line {line!r}; its lines: {line_names}")
    return view


def get_wheel_defects(journal: JournalReader, name: str) -> list[Defect]:
    if not (visits := load_wheel_visits(journal, name)):
        raise InputError(f"the journal has no wheel or wheelset {name!r}")
    return build_wheel_defects(journal, visits)


def iter_all_defects(journal: JournalReader, journal_path: Path | None) -> Iterator[Defect]:
    for line in (*list_line_names(journal), ""):
        yield from LineView(journal, line, journal_path).get_defects()
    for wheel in journal.list_flawed_wheel_ids():
        yield from (
            defect
            for defect in get_wheel_defects(journal, wheel)
            if defect.wheel and defect.wheel.lower() == wheel
        )


def select_defects(
    journal: JournalReader, line: str | None, wheel: str | None, journal_path: Path | None
) -> Iterable[Defect]:
    if line is not None:
        return get_line_view(journal, line, journal_path).get_defects()
    return (
        iter_all_defects(journal, journal_path)
        if wheel is None
        else get_wheel_defects(journal, wheel)
    )


def get_defect_by_id(journal: JournalReader, defect_id: str, journal_path: Path | None) -> Defect:
    if (
        defect := find_defect_by_finding_id(journal, defect_id.strip().lower(), journal_path)
    ) is None:
        raise InputError(f"the register has no defect {defect_id!r}")
    return defect


def find_defect_by_finding_id(
    journal: JournalReader, finding_id: str, journal_path: Path | None
) -> Defect | None:
    finding = journal.get_event(finding_id, Finding)
    for start_event in journal.get_run_events(finding.run, RunStarted) if finding else ():
        if start_event.task == "rail":
            defects = LineView(
                journal, start_event.about.get("line", ""), journal_path
            ).get_defects()
        else:
            defects = build_wheel_defects(
                journal, load_wheel_visits(journal, start_event.about.get("wheel") or "")
            )
        return next((defect for defect in defects if defect.has_finding(finding_id)), None)
    return None
