"""Prints a command's result as indented text or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from edge.core.errors import escape_unprintable


def print_table(
    table: Mapping[str, Any], as_json: bool, none_text: str = "", indent: str = ""
) -> None:
    """In text, empty values are omitted. None is printed as `none_text` if that is set."""
    if as_json:
        print(json.dumps(table))
        return
    for name, value in table.items():
        if isinstance(value, Mapping) and value:
            print(f"{indent}{escape_unprintable(name)}:")
            print_table(value, False, none_text, indent + "  ")
        elif value is None and none_text:
            print(f"{indent}{escape_unprintable(name)}: {none_text}")
        elif value not in (None, {}, [], ()):
            text = "; ".join(map(str, value)) if isinstance(value, list | tuple) else value
            print(f"{indent}{escape_unprintable(name)}: {escape_unprintable(text)}")
