"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
SeedOption = Annotated[int, Option(min=0)]
ConfigOption = Annotated[Path, Option(envvar="FLAWD_CONFIG", help="The configuration file.")]
JournalOption = Annotated[
    Path | None, Option(help="A journal or a state directory, instead of --config.")
]
BackendOption = Annotated[Literal["auto", "tensorrt", "cpu"], Option(help="The inference backend.")]
InstrumentOption = Annotated[
    str | None, Option(metavar="NAME|FILE", help="egt60, avicon31, paut120 or a profile.")
]
AddressOption = Annotated[str, Option(metavar="ADDRESS", help="Such as tcp://127.0.0.1:7600.")]
SpeedOption = Annotated[float, Option(min=0, help="In km/h; 0 sends as fast as the link allows.")]
EndRunOption = Annotated[bool, Option(help="End the run when the data ends.")]
