"""Lists a journal's runs, and writes the report of a run or a wheel."""

from pathlib import Path

from edge.core.errors import escape_unprintable
from edge.core.events import RunStarted
from edge.journal.reader import open_journal
from edge.reports import run_report, wheel_report
from edge.reports.export_formats import create_file_name, get_file_format

MAX_LISTED_RUNS = 100


def print_latest_runs(journal_path: Path) -> None:
    with open_journal(journal_path) as journal:
        for start in reversed(journal.get_latest_events(RunStarted, MAX_LISTED_RUNS)):
            details = ", ".join(
                f"{name} {value}" for name, value in start.about.items() if name != "reflectors"
            )
            print(escape_unprintable(f"{start.run}  {start.time}  {details}"))


def write_report(journal_path: Path, subject_id: str | None, output_path: Path | None) -> None:
    """`subject_id` names a run, a job, a wheel or a wheelset. None selects the latest run."""
    with open_journal(journal_path) as journal:
        if (
            subject_id
            and not journal.get_run_events(subject_id, RunStarted)
            and (history := wheel_report.load_wheel_history(journal, subject_id))
        ):
            print(*map(escape_unprintable, history.format_lines()), sep="\n")
            output_path = output_path or Path(create_file_name(subject_id, "html"))
            text = wheel_report.render_wheel_history(history, get_file_format(output_path))
        else:
            report = run_report.load_run_report(journal, subject_id)
            output_path = output_path or Path(create_file_name(report.title, "html"))
            text = run_report.render_run_report(report, get_file_format(output_path))
    output_path.write_bytes(text.encode())
    print(f"wrote {output_path}")
