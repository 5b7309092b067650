"""Commands for runs, marks and reports."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from edge.app.default_paths import DEFAULT_CONFIG
from edge.commands.options import ConfigOption, JournalOption


def start(
    line: str = "",
    track: str = "",
    side: Annotated[
        Literal["left", "right"] | None, Option(help="The rail under the instrument's rail 0.")
    ] = None,
    operator: str = "",
    km: Annotated[float | None, Option(help="The chainage at the start position.")] = None,
    direction: Annotated[
        Literal["up", "down"], Option(help="Whether chainage rises or falls going forward.")
    ] = "up",
    reference: Annotated[
        Path | None, Option(help="Check a reference rail against this list of reflectors.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Start a rail run, ending any open run."""
    from edge.app.run_control import start_run

    run_config = {
        "line": line,
        "track": track,
        "side": side,
        "operator": operator,
        "start_km": km,
        "direction": direction,
    }
    start_run(config, run_config, reference)


def end(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """End the rail run. The exit status is 1 if it was a reference check that failed."""
    from edge.app.run_control import end_run

    raise Exit(0 if end_run(config) else 1)


def mark(
    text: Annotated[str, Argument(help="A description of the position.")],
    km: Annotated[float | None, Option(help="At a kilometre post: its chainage.")] = None,
    force: Annotated[
        bool, Option("--force", help="Accept a --km that is far from the measured chainage.")
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Mark the trolley's current position."""
    from edge.app.run_control import add_mark

    add_mark(config, text, km, force)


def report(
    run: Annotated[
        str | None,
        Argument(help="A run's, a job's, a wheel's or a wheelset's id. Default: the latest run."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="NAME.html, NAME.csv or NAME.geojson. Without it, list the runs.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    journal: JournalOption = None,
) -> None:
    """Write a run's report, or a wheel's history."""
    from edge.app.journal_path import resolve_journal_path
    from edge.app.report_output import print_latest_runs, write_report

    if out is None and run is None:
        print_latest_runs(resolve_journal_path(journal, config))
    else:
        write_report(resolve_journal_path(journal, config), run, out)
