"""Redacts secrets from a configuration, and from any text that may quote it."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel, SecretStr

from edge.app.config import Config

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

REDACTED_TEXT = "<hidden>"
MIN_SECRET_LENGTH = 4  # a shorter string would match inside too many ordinary words
_SECRET_NAME = r"[\w-]*(?:pass(?:word|wd|phrase)|token|secret|key|url|username)"
_ASSIGNMENT = re.compile(
    rf"""(?i)\b({_SECRET_NAME}["']?[ \t]*=[ \t]*)("(?:\\.|[^"\\\n])+"|'[^'\n]+'|\S+)"""
)
# A value that does not match its key's pattern may be a secret pasted under the wrong key.
_VALUE_PATTERNS: dict[str | int, str] = {"host": r"[\w.-]*|[\da-fA-F:]*", "type": r"[a-z]{0,8}"}
_REDACTION_PATTERNS = (
    # A private key, complete or truncated.
    (r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.{0,8000}?-----END [A-Z ]*-----", REDACTED_TEXT),
    (r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*(?:\n[\w+/=]+$)*", REDACTED_TEXT),
    (r"[A-Za-z0-9+/]{60,}={0,2}", REDACTED_TEXT),
    # The credentials before a host, with or without a scheme, and a URL's path and query.
    (r"""(?<=://)[^\s"]*@""", f"{REDACTED_TEXT}@"),
    (r"""(?<![^\s"'])[^\s"':/]+:(?!//)[^\s"]*@""", f"{REDACTED_TEXT}@"),
    (r"""(?i)\b((?:http|mqtt|ws)s?:/+[^\s/?#"']+)[/?#][^\s"']+""", rf"\1/{REDACTED_TEXT}"),
    (r"(?i)\b(bearer )\S+", rf"\1{REDACTED_TEXT}"),
)


def _iter_fields(annotation: object) -> Iterator[tuple[str, object]]:
    """Yield the name and type annotation of each setting, recursively."""
    if (
        isinstance(annotation, type)
        and not get_args(annotation)
        and issubclass(annotation, BaseModel)
    ):
        for name, field in annotation.model_fields.items():
            yield field.alias or name, field.annotation
            yield from _iter_fields(field.annotation)
    for type_argument in get_args(annotation):
        yield from _iter_fields(type_argument)


def _get_allowed_names() -> set[str]:
    """Return the allowlist of settings to show, so that a misspelt `password` is redacted too.

    `username` is excluded because some brokers take a token in it, and `key` because a key may be
    pasted instead of its path.
    """
    fields = list(_iter_fields(Config))
    secret_names = {
        name for name, annotation in fields if SecretStr in (annotation, *get_args(annotation))
    }
    return {name for name, _ in fields} - secret_names - {"username", "key"}


def _iter_leaves(
    value: object, path: tuple[str | int, ...]
) -> Iterator[tuple[list[str | int], object]]:
    if isinstance(value, dict) and value:
        for name, child in value.items():
            yield from _iter_leaves(child, (*path, name))
    elif isinstance(value, list) and value:
        for index, child in enumerate(value):
            yield from _iter_leaves(child, (*path, index))
    else:
        yield list(path), value


class Redactor:
    """Collects the secrets in a configuration's text, which need not be valid TOML."""

    def __init__(self, config_text: str) -> None:
        self._allowed_names = _get_allowed_names()
        self._secrets: set[str] = set()
        for _, value in _ASSIGNMENT.findall(config_text):  # includes comments and invalid lines
            self._add_secret(value.strip("\"'"))
        try:
            lines = self._redact_settings(config_text)
        except (ValueError, RecursionError):
            lines = ["# This is not valid TOML, so each line is read by itself."]
            lines += self._redact_lines(config_text)
        self.redacted_config = self.redact_text("".join(f"{line}\n" for line in lines))

    def _add_secret(self, secret: str) -> None:
        for part in map(str.strip, secret.splitlines()):
            if len(part) >= MIN_SECRET_LENGTH and not part.startswith("-----"):
                self._secrets |= {part, json.dumps(part)[1:-1], repr(part)[1:-1]}

    def _redact_settings(self, toml_text: str) -> list[str]:
        """Return one line per setting. Comments are dropped, since they can hold old passwords."""
        lines = []
        for path, value in _iter_leaves(tomllib.loads(toml_text), ()):
            if not path:
                continue
            is_allowed = all(isinstance(key, int) or key in self._allowed_names for key in path)
            if is_allowed and re.fullmatch(_VALUE_PATTERNS.get(path[-1], "(?s).*"), str(value)):
                value_text = json.dumps(value, default=str, ensure_ascii=False)
            else:
                self._add_secret(str(value))
                value_text = REDACTED_TEXT
            lines.append(f"{'.'.join(map(str, path))} = {value_text}")
        return lines

    def _redact_lines(self, config_text: str) -> Iterator[str]:
        in_multiline_string = False
        for line_number, line in enumerate(config_text.splitlines(), 1):
            try:
                settings = [REDACTED_TEXT] if in_multiline_string else self._redact_settings(line)
            except (ValueError, RecursionError):
                settings = [f"{REDACTED_TEXT}, not valid by itself"]
            yield from (f"line {line_number}: {setting}" for setting in settings)
            if (line.count('"""') + line.count("'''")) % 2:
                in_multiline_string = not in_multiline_string

    def redact_text(self, text: str) -> str:
        """Redact known secrets and secret patterns, since a log may quote an old configuration."""
        for pattern, replacement in _REDACTION_PATTERNS:
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        text = _ASSIGNMENT.sub(rf"\1{REDACTED_TEXT}", text)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, REDACTED_TEXT)
        return text
