"""Commands that run the simulators, and that read and write labelled images."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from edge.app.default_paths import DEFAULT_CONFIG
from edge.app.table_output import print_table
from edge.commands.options import (
    BackendOption,
    ConfigOption,
    EndRunOption,
    InstrumentOption,
    JsonOption,
    SeedOption,
    SpeedOption,
)
from edge.core.errors import InputError

Task = Literal["rail", "wheel"]


def demo(
    task: Annotated[Task, Argument()] = "rail",
    seed: SeedOption = 1,
    speed: SpeedOption = 60,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="Console port. Default: any free port.")
    ] = None,
    hold: Annotated[bool, Option("--hold", help="Keep the console running afterwards.")] = False,
) -> None:
    """Run the daemon with a simulated instrument."""
    from calib import demo

    raise Exit(
        not (demo.run_rail_demo if task == "rail" else demo.run_wheel_demo)(seed, speed, port, hold)
    )


def simulate(
    task: Task,
    seed: SeedOption = 0,
    to: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Stream to a link, such as tcp://127.0.0.1:7600."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write NAME.flawd, NAME.csv, or a directory of wheel B-scans.")
    ] = None,
    dataset: Annotated[Path | None, Option(help="Write labelled images to this directory.")] = None,
    pictures: Annotated[int, Option(min=1, help="Number of images for --dataset.")] = 1000,
    instrument: InstrumentOption = None,
    speed: SpeedOption = 4,
    end: EndRunOption = True,
    metres: Annotated[float, Option(min=1, help="Length of the rail.")] = 100,
    flaws: Annotated[
        int | None, Option(min=0, max=1000, help="Flaws per km of rail (40), or per wheel (1).")
    ] = None,
    rails: Annotated[int, Option(min=1, max=2)] = 1,
    cut: Annotated[
        list[str] | None,
        Option(metavar="FROM:TO", help="Drop the link over this range, in metres."),
    ] = None,
    back_up: Annotated[
        list[str] | None, Option(metavar="FROM:TO", help="Reverse over this range, in metres.")
    ] = None,
    day: Annotated[
        int, Option(min=0, help="From 1: repeat the run with different noise and probe errors.")
    ] = 0,
    backwards: Annotated[
        bool, Option("--backwards", help="Repeat the run in the opposite direction.")
    ] = False,
    aged: Annotated[
        bool, Option("--aged", help="Repeat the run with grown and new flaws and replaced rails.")
    ] = False,
    encoder_error: Annotated[
        float, Option(min=-5, max=5, help="Repeat the run with this encoder error, in percent.")
    ] = 0,
    first_by: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Repeat a run made with this instrument.")
    ] = None,
    turns: Annotated[
        float, Option(min=0, help="Revolutions: below 1 is a partial one, and 0 is unlimited.")
    ] = 1,
    dry: Annotated[list[int] | None, Option(help="A channel without coupling.")] = None,
    recipe: Annotated[Path | None, Option(help="The wheel's recipe, as TOML.")] = None,
    reference: Annotated[
        bool, Option("--reference", help="Simulate the recipe's reference wheel.")
    ] = False,
    micropulse: Annotated[
        bool, Option("--micropulse", help="Use the MicroPulse protocol.")
    ] = False,
) -> None:
    """Stream simulated data to a link, or write a recording or a labelled data set."""
    from calib import scenarios

    if sum(map(bool, (to, out, dataset))) != 1 or (out and not turns):
        raise InputError(
            "expected exactly one of --to, --out and --dataset; --out also requires --turns above 0"
        )
    if dataset:
        print(f"wrote {scenarios.write_simulated_dataset(dataset, task, seed, pictures)} images")
        return
    if task == "rail":
        stream = scenarios.create_rail_stream(
            instrument or "egt60",
            seed,
            length_m=metres,
            flaws_per_km=40 if flaws is None else flaws,
            rail_count=rails,
            link_outages=cut or (),
            reversals=back_up or (),
            repeat=scenarios.RepeatOptions(day, backwards, aged, encoder_error, first_by),
            output_path=out,
        )
    else:
        stream = scenarios.create_wheel_stream(
            instrument or "paut120",
            seed,
            recipe_path=recipe,
            is_reference=reference,
            flaw_count=1 if flaws is None else flaws,
            uncoupled_channels=dry or (),
            revolutions=turns,
        )
    if out:
        stream.write(out)
    elif to:
        stream.send(to, speed, end, micropulse)


def dataset(
    path: Annotated[Path, Argument(help="A directory of labelled images, or a label file in it.")],
    sheet: Annotated[Path | None, Option(help="Write a contact sheet, as PNG.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Validate and summarise labelled images."""
    from calib.datasets.label_report import print_label_report

    raise Exit(0 if print_label_report(path, sheet, as_json) else 2)


def reviewed(
    out: Annotated[Path, Argument(help="A new directory.")], config: ConfigOption = DEFAULT_CONFIG
) -> None:
    """Write the reviewed alarms as a labelled data set."""
    from calib.datasets.reviewed_export import export_reviewed_alarms

    counts = export_reviewed_alarms(config, out)
    print(
        f"wrote {out}: {counts['confirmed']} confirmed, {counts['false']} false, "
        f"{counts['left out']} left out"
    )


def plc(
    cell: Annotated[str, Argument(metavar="HOST:PORT")] = "127.0.0.1:5020",
    job: Annotated[int, Option(min=0, max=65535)] = 1,
    wheel: Annotated[str, Option(help="Wheel id: up to 16 ASCII characters.")] = "TEST",
    recipe: Annotated[int, Option(min=1, max=65535)] = 1,
    wheelset: Annotated[str, Option(help="Wheelset id: up to 16 ASCII characters.")] = "",
    side: Literal["left", "right"] | None = None,
    datum: Annotated[
        float | None,
        Option(min=0, max=360, help="Degrees from the datum mark to the first A-scan."),
    ] = None,
    reference: Annotated[bool, Option("--reference", help="Run a reference wheel job.")] = False,
    force: Annotated[
        Literal["ok", "not_ok", "not_decidable"] | None,
        Option(help="Force this verdict. Requires modbus.commissioning."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run one wheel job in the role of the PLC."""
    from calib.plc_job import run_plc_job

    result = run_plc_job(
        cell,
        job_number=job,
        wheel_id=wheel,
        recipe_number=recipe,
        wheelset_id=wheelset,
        side=side,
        datum_deg=datum,
        is_reference=reference,
        forced_verdict=force,
    )
    print_table(result, as_json)


def bench(
    bundle: Annotated[Path | None, Option(help="Default: both built-in bundles.")] = None,
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Measure this device's throughput, in km/h and in seconds per wheel."""
    from calib.throughput import measure_throughput
    from edge.bundle.archive import load_built_in_bundle, open_bundle

    bundles = (
        [open_bundle(bundle)]
        if bundle
        else [load_built_in_bundle("rail"), load_built_in_bundle("wheel")]
    )
    print_table(
        {item.manifest.spec.task: measure_throughput(item, backend) for item in bundles}, as_json
    )
