"""Commands that read recorded files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edge.commands.options import (
    AddressOption,
    BackendOption,
    EndRunOption,
    InstrumentOption,
    JsonOption,
    SpeedOption,
)


def scan(
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...", help="Recordings, .a31, echo lists, .nde, images or directories."
        ),
    ],
    instrument: InstrumentOption = None,
    bundle: Annotated[Path | None, Option(help="Default: the built-in bundle.")] = None,
    backend: BackendOption = "auto",
    recipe: Annotated[Path | None, Option(help="A wheel's recipe, as TOML.")] = None,
    reference: Annotated[
        Path | None, Option(help="A recording of the recipe's reference wheel, for calibration.")
    ] = None,
    report: Annotated[
        Path | None, Option(help="Write reports and images to this directory.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Also print candidates that raised no alarm, and why.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Detect flaws in recorded files."""
    from functools import partial

    from edge.app.batch_scan import create_scan_jobs, print_scans
    from edge.app.scan_events import open_scanner
    from edge.app.scan_output import format_scan

    with open_scanner(instrument, bundle, backend, recipe, reference) as (scanner, detectors):
        scan_function = partial(format_scan, scanner, detectors, as_json=as_json, explain=explain)
        if not print_scans(
            scan_function, create_scan_jobs(files, report), detectors.is_lightweight
        ):
            raise Exit(2)


def replay(
    file: Annotated[Path, Argument(help="A recording, an echo list or a vendor's capture.")],
    to: AddressOption,
    instrument: InstrumentOption = None,
    speed: SpeedOption = 4,
    end: EndRunOption = True,
) -> None:
    """Send a file over a link, as its instrument would."""
    from edge.files.reader import read_file
    from edge.link.profile import load_profile
    from edge.link.replay import replay_messages

    profile, messages = read_file(
        file, load_profile(instrument) if instrument else None, merge_echoes=False
    )
    replay_messages(to, messages, profile, speed, end)


def decode(
    file: Annotated[Path, Argument(help="A capture of a vendor's frames, or a recording.")],
    instrument: InstrumentOption = None,
    rail: Annotated[int, Option(min=0, max=1)] = 0,
) -> None:
    """Decode a capture, and print it as an echo list."""
    from edge.app.capture_decoding import print_echo_list

    print_echo_list(file, instrument, rail)
