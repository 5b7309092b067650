"""Errors that are reported to the user as a single line, and their formatting."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


UNKNOWN_RATE_TEXT = "unknown"  # printed for a rate whose denominator is zero
MAX_SUMMARY_CHARACTERS = 300


class InputError(Exception):
    """An invalid file, setting or request. The one-line message gives file, location and cause."""


class EngineError(Exception):
    """An inference engine failed to build or run, or returned invalid output."""


def escape_unprintable(text: object) -> str:
    """Escape control characters in `text`, to prevent terminal escape and log injection."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def format_rate(rate: float | None) -> str:
    return UNKNOWN_RATE_TEXT if rate is None else f"{rate:.4f}"


def format_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return escape_unprintable(f"{error.filename}: {error.strerror}")
    return escape_unprintable(str(error) or type(error).__name__)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def summarize_error(error: BaseException) -> str:
    """Return a library's error message as one line of at most MAX_SUMMARY_CHARACTERS."""
    return escape_unprintable(
        " ".join(str(error).split())[:MAX_SUMMARY_CHARACTERS] or type(error).__name__
    )


def print_error(error: Exception) -> None:
    print(f"flawd: {format_error(error)}", file=sys.stderr)


def convert_validation_error(source: object, error: ValidationError) -> InputError:
    """Convert pydantic's errors to one line, omitting the input values, which may be secrets."""
    causes = [
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}".removeprefix(": ")
        for detail in error.errors()[:3]
    ]
    return InputError(f"{source}: {'; '.join(causes)}".replace("Value error, ", ""))
