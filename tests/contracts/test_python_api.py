"""The public Python API: exported names, their parameters and their attributes."""

import inspect
from dataclasses import fields, is_dataclass

import flawd


def format_signature(function):
    """Annotations and callable defaults are omitted, because they name internal objects."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=... if inspect.isroutine(parameter.default) else parameter.default,
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def describe_export(value):
    if inspect.isfunction(value):
        return [format_signature(value)]
    if issubclass(value, Exception):
        return ["exception"]
    if issubclass(value, flawd.Event):
        return ["event; see events.txt"]
    if is_dataclass(value):
        return sorted(field.name for field in fields(value))
    if hasattr(value, "model_fields"):
        return sorted(value.model_fields)
    methods = inspect.getmembers(value, inspect.isfunction)
    return [name + format_signature(method) for name, method in methods if name[0] != "_"]


def test_python_api_matches_snapshot(assert_snapshot):
    names = sorted(flawd.__all__)
    sections = [(f"flawd.{name}", describe_export(getattr(flawd, name))) for name in names]
    assert_snapshot("python_api", sections)
