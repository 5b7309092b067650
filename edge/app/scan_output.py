"""Formats the output of `flawd scan`, and writes its reports."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edge.app.file_scanner import DetectorCache, Scanner
from edge.app.scan_events import ScanSummary, select_scan_events
from edge.core.errors import InputError, escape_unprintable, format_error
from edge.core.events import (
    Alarm,
    Event,
    Indication,
    Landmark,
    RunStarted,
    SuppressedCandidate,
    Untested,
    Verdict,
)


def _format_event(event: Event) -> str:
    match event:
        case Alarm():
            title = "ALARM, escalated:" if event.escalates else "ALARM"
            details = f"{event.depth_mm:g} mm deep ({event.severity}, score {event.score:.2f})"
            return f"{title} {event.class_} at {event.format_location()}, {details}"
        case Untested():
            return f"untested from {event.format_location()}: {event.reason}"
        case Landmark(text=str(text)):
            return f"mark at {event.format_location()}: {text}"
        case Verdict():
            cut = [f"cut {event.cut_mm:g} mm"] if event.cut_mm else []
            return "; ".join(
                [f"verdict {event.verdict}", *event.reasons, *cut, *filter(None, [event.action])]
            )
        case Indication():
            reason = f"score {event.score:.2f} is under the alarm threshold"
            return f"indication {event.class_} at {event.format_location()}: {reason}"
        case SuppressedCandidate():
            return f"{event.kind} {event.class_} at {event.format_location()}: {event.reason}"
    assert isinstance(event, ScanSummary)
    length = "" if event.inspected_mm is None else f", {event.inspected_mm / 1000:.3f} m inspected"
    detector = f"{event.bundle} on {event.engine}, trained on {event.trained_on} data"
    return f"alarms: {event.alarms}{length} ({detector})"


def _format_json(events: Iterator[Event], source: str) -> Iterator[str]:
    """Yield JSON lines. Ids vary between scans, so `escalates` holds an alarm's ordinal instead."""
    alarm_numbers: dict[str, int] = {}
    for event in events:
        if isinstance(event, Alarm):
            alarm_numbers[event.id] = len(alarm_numbers) + 1
        body = {key: value for key, value in event.to_dict().items() if key not in ("id", "run")}
        if "escalates" in body:
            body["escalates"] = alarm_numbers.get(body["escalates"])
        yield json.dumps(body | {"source": source})


def _write_reports(events: Iterator[Event], source: str, report_stem: Path) -> Iterator[Event]:
    """Yield `events`, and write the daemon's report for them from a temporary journal."""
    from edge.journal.reader import open_journal
    from edge.journal.writer import JournalWriter
    from edge.reports import run_report
    from edge.reports.annotators import render_evidence_png

    report_stem.parent.mkdir(parents=True, exist_ok=True)
    runs, image_count = [], 0
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(JournalWriter(Path(directory, "journal"))) as writer,
    ):
        for event in events:
            if isinstance(event, RunStarted):
                runs.append(event.run)
                event = replace(event, about=event.about | {"file": source})
            elif isinstance(event, Alarm) and event.evidence:
                image_count += 1
                image = render_evidence_png(event.evidence, event.class_)
                Path(f"{report_stem}-alarm{image_count}.png").write_bytes(image)
            if event.id:
                writer.add_events([event])
            yield event
        writer.commit({})
        with open_journal(writer.path) as journal:
            for number, run in enumerate(runs, 1):
                name = f"{report_stem}-run{number}" if number > 1 else report_stem
                for file_format in ("html", "csv"):
                    text = run_report.render_run_report(
                        run_report.load_run_report(journal, run), file_format
                    )
                    Path(f"{name}.report.{file_format}").write_bytes(text.encode(errors="replace"))


def format_scan(
    scanner: Scanner,
    detectors: DetectorCache,
    source: str,
    report_stem: Path | None,
    as_json: bool,
    explain: bool,
) -> Iterator[str | Exception]:
    """Yield the lines to print, followed by the error that ended the scan, if any."""
    try:
        events = scanner(Path(source))
        events = _write_reports(events, source, report_stem) if report_stem else events
        events = select_scan_events(events, detectors, explain)
        if as_json:
            yield from _format_json(events, source)
        else:
            yield from (escape_unprintable(f"{source}: {_format_event(event)}") for event in events)
    except (InputError, OSError) as error:
        has_file_name = Path(source).name in format_error(error)
        yield error if has_file_name else InputError(f"{source}: {error}")
