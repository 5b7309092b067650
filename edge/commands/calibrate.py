"""The `calibrate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edge.commands.options import InstrumentOption, JsonOption


def calibrate(
    file: Annotated[Path, Argument(help="A recording or an echo list that contains a joint.")],
    out: Annotated[Path, Option(help="The profile to write. An image is saved next to it.")],
    instrument: InstrumentOption = None,
    rail: Annotated[int, Option(min=0, max=1)] = 0,
    as_json: JsonOption = False,
) -> None:
    """Measure a trolley's probe offsets from a pass over a joint, and write its profile."""
    from edge.app.trolley_calibration import calibrate_trolley

    if not calibrate_trolley(file, out, instrument, rail, as_json):
        raise Exit(1)
