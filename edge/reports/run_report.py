"""The report of a run or a wheel job, as printable HTML, CSV or GeoJSON."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Any

from edge.core.errors import InputError
from edge.core.events import (
    Alarm,
    Finding,
    Landmark,
    ReferenceCheckResult,
    RunStarted,
    Stretch,
    get_severity_rank,
)
from edge.journal.reader import JournalReader
from edge.journal.runs import AlarmRecord, RunRecord, compute_run_coverage
from edge.rail.quality.coverage import Coverage
from edge.reports.annotators import render_evidence_png
from edge.reports.export_formats import format_csv, format_geojson
from edge.reports.local_time import format_local_time

COLUMNS = (
    "event", "id", "time", "class", "severity", "score", "by", "rail", "position_mm", "chainage_m",
    "landmark", "from_landmark_mm", "latitude", "longitude", "wheel", "angle_deg", "zone",
    "depth_mm", "extent_mm", "amplitude_db", "image", "reason", "from_mm", "to_mm", "verdict",
    "bundle", "trained_on", "judgement", "name", "note", "line", "track", "side", "stretch",
    "unsure", "from_chainage_m", "to_chainage_m", "walk", "escalates", "length_mm", "height_mm",
    "code", "wheelset", "shallowest_mm", "deepest_mm", "across_mm", "width_mm", "cut_mm",
    "diameter_after_mm", "action", "test", "in_doubt", "run", "run_name", "local_time", "defect",
    "trend", "from_deg", "to_deg", "amendment",
)  # fmt: skip


@dataclass(frozen=True)
class Report:
    journal: JournalReader
    run: RunRecord
    alarms: list[AlarmRecord]  # includes the indications that a reviewer confirmed
    indications: list[AlarmRecord]
    coverage: Coverage
    time_zone: tzinfo | None

    @property
    def title(self) -> str:
        run_started = self.run.began
        date = format_local_time(run_started.time, self.time_zone)[:10]
        return f"{self.run.name} {date} {run_started.run}"


def _is_confirmed(record: AlarmRecord) -> bool:
    return bool(record.reviews) and record.reviews[-1].judgement == "confirmed"


def load_run_report(
    journal: JournalReader, run_id: str | None, time_zone: tzinfo | None = None
) -> Report:
    """Load the report of `run_id`, or of the latest run. `time_zone` defaults to the machine's."""
    start_events = (
        journal.get_run_events(run_id, RunStarted)
        if run_id
        else journal.get_latest_events(RunStarted, 1, local_only=True)
        or journal.get_latest_events(RunStarted, 1)
    )
    if run_id and not start_events:  # the journal may hold only re-analyses of this run
        start_events = [
            reanalysis
            for reanalysis in journal.list_reanalyses()
            if reanalysis.reanalyses == run_id
        ][-1:]
    if not start_events:
        raise InputError(
            f"the journal has no run, wheel or wheelset {run_id}"
            if run_id
            else "the journal has no run yet"
        )
    run_started, alarms, indications = start_events[0], list[AlarmRecord](), list[AlarmRecord]()
    findings = journal.get_run_findings(run_started.run)
    promoted_ids = {getattr(finding, "raises", None) for finding in findings}
    for record in (
        AlarmRecord.from_journal(journal, finding)
        for finding in findings
        if finding.id not in promoted_ids
    ):
        (
            alarms if isinstance(record.alarm, Alarm) or _is_confirmed(record) else indications
        ).append(record)
    return Report(
        journal,
        RunRecord.from_journal(journal, run_started),
        alarms,
        indications,
        compute_run_coverage(journal, run_started),
        time_zone,
    )


def encode_finding_image(journal: JournalReader, finding: Finding) -> str:
    """Return the finding's PNG in base64 for a data URL, or "" if it has no image."""
    evidence = journal.get_detection_image(finding.id)
    return (
        base64.b64encode(render_evidence_png(evidence, finding.class_)).decode() if evidence else ""
    )


def render_template(
    name: str, journal: JournalReader, time_zone: tzinfo | None, **values: object
) -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters |= {
        "local": partial(format_local_time, time_zone=time_zone),
        "base64_image": partial(encode_finding_image, journal),
    }
    return environment.get_template(name).render(values)


def sort_by_severity(records: list[AlarmRecord]) -> list[AlarmRecord]:
    return sorted(records, key=lambda record: -get_severity_rank(record.alarm.severity))


def _render_html(report: Report) -> str:
    journal, run_started = report.journal, report.run.began
    landmarks = journal.get_run_events(run_started.run, Landmark)
    return render_template(
        "run.html",
        journal,
        report.time_zone,
        title=report.title,
        run=report.run,
        run_started=run_started,
        alarms=sort_by_severity(report.alarms),
        indications=sort_by_severity(report.indications),
        amendment_ids={amendment.id for amendment in report.run.amendments},
        coverage=report.coverage,
        uncertain_stretches=[
            stretch
            for stretch in journal.get_run_events(run_started.run, Stretch)
            if stretch.unsure
        ],
        marks=[mark for mark in landmarks if mark.text],
        references=journal.get_run_events(run_started.run, ReferenceCheckResult)
        or journal.get_preceding_reference_checks(run_started),
        function_checks={
            (landmark.rail, probe): landmark
            for landmark in landmarks
            for probe in landmark.proved or ()
        },
    )


def _add_run_columns(report: Report, row: dict[str, Any]) -> dict[str, Any]:
    run, failed_check = report.run, report.run.doubted_by
    time = format_local_time(row.get("time") or run.began.time, report.time_zone)
    run_columns = {"run": run.began.run, "run_name": run.name, "local_time": time}
    return row | run_columns | ({"in_doubt": failed_check.id} if failed_check else {})


def create_report_rows(report: Report) -> list[dict[str, Any]]:
    """Return one row per alarm (with its latest review), untested interval and verdict."""
    rows, amendment_ids = [], {amendment.id for amendment in report.run.amendments}
    for record in report.alarms:
        review = record.reviews[-1].to_dict() if record.reviews else {}
        amendment_column = {"amendment": True} if review.get("id") in amendment_ids else {}
        rows.append(
            review | record.alarm.to_dict() | {"extent_mm": record.extent_mm} | amendment_column
        )
    rows += [event.to_dict() for event in (*report.coverage.untested, *report.run.verdicts)]
    return [_add_run_columns(report, row) for row in rows]


def render_run_report(report: Report, file_format: str) -> str:
    if file_format == "csv":
        return format_csv(create_report_rows(report), COLUMNS)
    if file_format == "geojson":
        rows = (_add_run_columns(report, record.to_dict()) for record in report.alarms)
        return format_geojson(row for row in rows if "latitude" in row)
    return _render_html(report)
