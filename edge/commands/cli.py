"""The `flawd` command. It finds each package's commands through entry points."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import distribution

import typer

from edge.core.errors import EngineError, InputError, print_error

LOG_FORMAT = "%(levelname)s: %(message)s"
EXPORT_MODULES = (
    "torch",
    "torchvision",
    "onnx",
    "onnxslim",
    "safetensors",
    "faster_coco_eval",
    "matplotlib",
)


def _describe_application() -> None:
    """Find flaws in ultrasonic scans of rails and train wheels."""


def create_application(arguments: Sequence[str] = ()) -> typer.Typer:
    """Load only the command that `arguments` names, or all commands if it names none."""
    application = typer.Typer(
        callback=_describe_application,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    entries = distribution("flawd").entry_points.select(group="flawd.commands")
    for entry in [entry for entry in entries if entry.name in arguments[:1]] or entries:
        command = entry.load()
        if isinstance(command, typer.Typer):
            application.add_typer(command, name=entry.name)
        else:
            application.command(entry.name)(command)
    return application


def run_command(arguments: list[str]) -> None:
    """Run one command line, and raise SystemExit with its exit status."""
    if arguments == ["--version"]:
        print(f"flawd {distribution('flawd').version}")
        sys.exit(0)
    try:
        create_application(arguments)(arguments, prog_name="flawd")
    except (InputError, EngineError, OSError) as error:
        print_error(error)
        sys.exit(2)
    except ModuleNotFoundError as error:
        if error.name not in (*EXPORT_MODULES, "distributed"):
            raise
        extra = "export" if error.name in EXPORT_MODULES else "cluster"
        print_error(
            InputError(f'this needs {error.name}: in the checkout, pip install ".[{extra}]"')
        )
        sys.exit(2)


def main() -> None:
    # flawd parallelises its own work, and an idle BLAS thread pool adds start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(10_000)  # at the default of 700, the imports alone trigger 100 collections
    atexit.register(gc.freeze)  # the last collection would be a seventh of a short command's time
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format=LOG_FORMAT)
    run_command(sys.argv[1:])
