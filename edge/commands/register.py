"""Commands for the defect register and a line's coverage."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Argument, Option

from edge.app.default_paths import DEFAULT_CONFIG
from edge.commands.options import ConfigOption, JournalOption, JsonOption
from edge.core.errors import InputError

DefectStateChoice = Literal["open", "watched", "clamped", "repaired", "false"]
OutputOption = Annotated[Path | None, Option(help="Write NAME.csv or NAME.geojson.")]


def defects(
    line: Annotated[str | None, Option(help="Default: all lines and wheels.")] = None,
    wheel: Annotated[str | None, Option(help="A wheel's or a wheelset's id.")] = None,
    state: Annotated[list[str] | None, Option(help="Only defects in this state.")] = None,
    out: OutputOption = None,
    journal: JournalOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """List the defects, each with its trend and its state."""
    from edge.app.journal_path import resolve_journal_path
    from edge.app.register_output import list_defects

    if line is not None and wheel is not None:
        raise InputError("give --line or --wheel, not both")
    if unknown_states := set(state or ()) - set(get_args(DefectStateChoice)):
        raise InputError(
            f"--state {min(unknown_states)}: "
            f"expected one of {', '.join(get_args(DefectStateChoice))}"
        )
    list_defects(resolve_journal_path(journal, config), line, wheel, state or (), out, as_json)


def defect(
    name: Annotated[str, Argument(metavar="ID", help="The id of a defect or of its alarm.")],
    state: Annotated[DefectStateChoice | None, Option(help="Set its state.")] = None,
    person: Annotated[str, Option("--name", help="Your name; required with --state.")] = "",
    note: str = "",
    journal: JournalOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Show one defect's history, or set its state."""
    from edge.app.defect_state import set_defect_state
    from edge.app.journal_path import resolve_journal_path
    from edge.app.register_output import print_defect_history

    journal_path = resolve_journal_path(journal, config)
    if bool(state) != bool(person.strip()) or (note and not state):
        raise InputError("--state and --name go together, and --note requires both")
    if state:
        set_defect_state(journal_path, name, {"state": state, "name": person, "note": note})
    print_defect_history(journal_path, name, as_json)


def coverage(
    line: Annotated[str, Option()],
    since: Annotated[
        str, Option(metavar="DATE", help="Only runs on or after this date, such as 2026-09-01.")
    ] = "",
    out: OutputOption = None,
    journal: JournalOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """List the tested and untested segments of a line."""
    from edge.app.journal_path import resolve_journal_path
    from edge.app.register_output import list_coverage

    list_coverage(resolve_journal_path(journal, config), line, since, out, as_json)
