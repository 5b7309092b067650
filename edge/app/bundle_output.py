"""Prints a bundle's content, or the differences between two bundles."""

import json

from edge.app.table_output import print_table
from edge.bundle.archive import load_bundle
from edge.bundle.description import describe_bundle, find_differences
from edge.core.errors import escape_unprintable


def _format_value(value: object) -> str:
    return (
        "present"
        if isinstance(value, dict)
        else "none"
        if value is None
        else escape_unprintable(value)
    )


def print_bundle(bundle: str, as_json: bool) -> None:
    """`bundle` is a path, or the name of a built-in bundle."""
    print_table(describe_bundle(load_bundle(bundle)), as_json, none_text="none")


def print_bundle_differences(bundle: str, other_bundle: str, as_json: bool) -> None:
    description = describe_bundle(load_bundle(bundle))
    differences = list(find_differences(description, describe_bundle(load_bundle(other_bundle))))
    if as_json:
        print(json.dumps({path: [first, second] for path, first, second in differences}))
        return
    for path, first, second in differences:
        print(f"{escape_unprintable(path)}: {_format_value(first)} -> {_format_value(second)}")
    if not differences:
        print("no differences")
