"""The `flawd` command, in process."""

import json
import sys
from pathlib import Path
from pkgutil import resolve_name

import typer
from typer.testing import CliRunner

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT_PATH = Path(__file__).parents[2] / "pyproject.toml"


def create_application():
    """Read the entry points from pyproject.toml: installed metadata is stale after a move."""
    project = tomllib.loads(PYPROJECT_PATH.read_text(encoding="utf-8"))["project"]
    application = typer.Typer(add_completion=False)
    for name, target in project["entry-points"]["flawd.commands"].items():
        command = resolve_name(target)
        if isinstance(command, typer.Typer):
            application.add_typer(command, name=name)
        else:
            application.command(name)(command)
    return application


def run_json_command(*arguments):
    """Return the JSON lines that the command prints."""
    result = CliRunner().invoke(
        create_application(), list(map(str, arguments)), catch_exceptions=False
    )
    lines = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert lines, result.output
    return lines
