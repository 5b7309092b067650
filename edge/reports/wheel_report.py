"""The history of a wheel or a wheelset: each visit's verdict, findings and cut."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

from edge.core.errors import InputError
from edge.core.events import get_severity_rank
from edge.journal.reader import JournalReader
from edge.register.defects import Defect
from edge.register.wheels import WheelVisit, build_wheel_defects, load_wheel_visits
from edge.reports import run_report
from edge.reports.export_formats import format_csv


@dataclass(frozen=True)
class WheelHistory:
    journal: JournalReader
    name: str
    visits: list[WheelVisit]
    defects: list[Defect]
    time_zone: tzinfo | None

    def format_lines(self) -> Iterator[str]:
        for visit in self.visits:
            cut = (
                f", cut {visit.verdict.cut_mm:g} mm"
                if visit.verdict and visit.verdict.cut_mm
                else ""
            )
            run_started, findings = visit.record.began, f"findings: {len(visit.alarms)}"
            summary = f"{format_visit_outcome(visit)}, {findings}{cut}"
            yield f"{run_started.run}  {run_started.time}  {visit.wheel}  {summary}"

    def get_trends(self) -> dict[str, dict[str, Any]]:
        """Return the defect id, trend and state for each alarm id."""
        return {
            alarm_id: {"defect": defect.id, "trend": visit.trend, "state": defect.state}
            for defect in self.defects
            for visit in defect.visits
            for alarm_id in visit.alarms
        }


def format_visit_outcome(visit: WheelVisit) -> str:
    if visit.is_reference:
        return "reference check"
    if (verdict := visit.verdict) is None:
        return "no verdict"
    if verdict.test:
        return f"{verdict.verdict} (forced as a test)"
    return verdict.verdict + (" (in doubt)" if visit.record.doubted_by else "")


def load_wheel_history(
    journal: JournalReader, name: str, time_zone: tzinfo | None = None
) -> WheelHistory | None:
    visits = load_wheel_visits(journal, name)
    return (
        WheelHistory(journal, name, visits, build_wheel_defects(journal, visits), time_zone)
        if visits
        else None
    )


def render_wheel_history(history: WheelHistory, file_format: str) -> str:
    journal, trends = history.journal, history.get_trends()
    if file_format == "geojson":
        raise InputError("a wheel report has no coordinates for GeoJSON; use NAME.html or NAME.csv")
    if file_format == "csv":
        reports = [
            run_report.load_run_report(journal, visit.record.began.run, history.time_zone)
            for visit in history.visits
        ]
        rows = (
            row | trends.get(row.get("id", ""), {})
            for report in reports
            for row in run_report.create_report_rows(report)
        )
        return format_csv(rows, run_report.COLUMNS)
    return run_report.render_template(
        "wheel.html",
        journal,
        history.time_zone,
        title=f"History of {history.name}",
        history=history,
        defects=sorted(history.defects, key=lambda defect: -get_severity_rank(defect.severity)),
        format_outcome=format_visit_outcome,
        trends=trends,
    )
