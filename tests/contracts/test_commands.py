"""The command-line interface, without its help text."""

import inspect

from typer.main import get_command
from typer.utils import get_params_from_function

from tests.contracts.application import create_application
from tests.contracts.key_paths import describe_type


def describe_parameter(parameter, declaration):
    """An argument is identified by its position, so its Python name is omitted."""
    is_option = parameter.param_type_name == "option"
    name = "/".join([*parameter.opts, *parameter.secondary_opts]) if is_option else "ARGUMENT"
    (line,) = describe_type(declaration.annotation, name)
    attributes = {
        "min": getattr(declaration.default, "min", None),
        "max": getattr(declaration.default, "max", None),
        "default": parameter.default,
        "envvar": parameter.envvar,
    }
    parts = [f"{key}={value}" for key, value in attributes.items() if value is not None]
    return ", ".join([line.removesuffix(" | null"), *parts, *["required"] * parameter.required])


def describe_commands(group, prefix):
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from describe_commands(command, f"{prefix} {name}")
            continue
        declarations = get_params_from_function(inspect.unwrap(command.callback))
        lines = [describe_parameter(x, declarations[x.name]) for x in command.params]
        options = sorted(line for line in lines if line.startswith("-"))
        yield f"{prefix} {name}", [line for line in lines if line not in options] + options


def test_commands_match_snapshot(assert_snapshot):
    assert_snapshot("commands", describe_commands(get_command(create_application()), "flawd"))
