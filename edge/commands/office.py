"""Commands that work on the records of several devices."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edge.commands.options import InstrumentOption, JsonOption


def collect(
    sources: Annotated[
        list[Path],
        Argument(metavar="STATE|JOURNAL...", help="State directories or copied journals."),
    ],
    into: Annotated[
        Path, Option(metavar="JOURNAL", help="The destination journal or state directory.")
    ],
    line: Annotated[list[str] | None, Option(help="Only this line's history.")] = None,
) -> None:
    """Merge devices' records into one journal. Repeating the command changes nothing."""
    from edge.app.journal_collection import collect_journals

    raise Exit(0 if collect_journals(sources, into, line or ()) else 2)


def console(
    journal: Annotated[Path, Option(help="A journal or a state directory.")],
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8600.")] = None,
    settings: Annotated[
        Path | None, Option(help="A TOML file with the keys of a device's [console].")
    ] = None,
    recordings: Annotated[
        list[Path] | None, Option(help="A directory of recordings, for the B-scan viewer.")
    ] = None,
) -> None:
    """Serve the console on a journal, without an instrument."""
    from edge.app.journal_path import resolve_journal_path
    from edge.app.office_console import serve_office_console

    serve_office_console(resolve_journal_path(journal), port, settings, recordings or [])


def reanalyse(
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Recordings, or directories of recordings.")
    ],
    bundle: Annotated[Path | None, Option(help="Default: the built-in bundle.")] = None,
    journal: Annotated[
        Path | None,
        Option(help="Holds the old and new results. Default: the journal next to the first path."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, as tcp://HOST:8786.")
    ] = None,
    jobs: Annotated[int | None, Option(min=1, help="Local cores to use. Default: all.")] = None,
    instrument: InstrumentOption = None,
    recipe: Annotated[Path | None, Option(help="For wheels: their recipe, as TOML.")] = None,
    reference: Annotated[
        Path | None, Option(help="A recording of that recipe's reference wheel.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Re-analyse recordings with another bundle, and list new and missing findings."""
    from edge.reanalysis.analysis import AnalysisConfig
    from edge.reanalysis.runner import reanalyse_archive

    analysis_config = AnalysisConfig.from_options(bundle, instrument, recipe, reference)
    raise Exit(
        0 if reanalyse_archive(paths, analysis_config, journal, scheduler, jobs, as_json) else 2
    )
