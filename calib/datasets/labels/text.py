"""Label files as text, XML and numbers, with errors that name the field and its value."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import yaml
from pydantic import ValidationError

from calib.datasets.annotation_index import AnnotationIndex
from edge.core.errors import InputError

_XML_ENCODING_DECLARATION = re.compile(rb"""<\?xml[^>]*encoding=["']([\w.-]+)""")
_PARSE_ERRORS = expat.ExpatError, yaml.YAMLError, ValueError, LookupError, RecursionError
_LINE_ATTRIBUTE = "source line"  # This is not a valid XML name, so no file can set it.
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d?,\d{3}")
# pydantic inserts these into an error's location.
_UNION_MEMBER = re.compile(r"^(int|str|_.*|.*\[.*)$")


def create_field_error(location: str, field: str, value: object, expected: str) -> InputError:
    """Return the error for an invalid `value`, which is None if the field is missing."""
    actual = "missing" if value is None else reprlib.repr(value)
    return InputError(f"{location}: {field} is {actual}; expected {expected}")


def _describe_validation_error(location: Path | str, error: ValidationError) -> str:
    first = error.errors()[0]
    field = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for part in first["loc"]
        if not _UNION_MEMBER.match(str(part))
    )
    expected = re.sub(r"^\w+ should (be|have) |, unable to .*| after validation", "", first["msg"])
    expected = re.sub(r"dictionary or instance of \w+", "object", expected)
    value, expected = (
        (None, "a value") if first["type"] == "missing" else (first["input"], expected)
    )
    return str(create_field_error(str(location), field.lstrip("."), value, expected))


@contextmanager
def collect_errors(annotation_index: AnnotationIndex, location: Path | str) -> Iterator[None]:
    """Record an error in a file, or in a part of it, so that the remainder is still read."""
    try:
        yield
    except InputError as error:
        annotation_index.errors.append(str(error))
    except ValidationError as error:
        annotation_index.errors.append(_describe_validation_error(location, error))
    except UnicodeDecodeError as error:
        cause = f"its encoding is not {error.encoding.upper()}: save it as UTF-8"
        annotation_index.errors.append(f"{location}: {cause}")
    except _PARSE_ERRORS as error:
        annotation_index.errors.append(
            f"{location}: cannot be read: {' '.join(str(error).split())}"
        )


def read_decoded_text(path: Path) -> str:
    """Decode a file with its declared encoding, or the one that its first bytes indicate."""
    content = path.read_bytes()
    declared = _XML_ENCODING_DECLARATION.match(content)
    return content.decode(declared[1].decode() if declared else json.detect_encoding(content))


def read_lines(path: Path) -> list[str]:
    """Return every line, stripped, so that index + 1 is its line number in an editor."""
    return [line.strip() for line in re.split(r"\r*\n|\r", read_decoded_text(path))]


def read_non_blank_lines(path: Path) -> list[str]:
    return list(filter(None, read_lines(path)))


def read_xml(path: Path) -> Element:
    """Parse XML. Tags are in lower case, without a namespace prefix."""
    text, builder, parser = read_decoded_text(path), TreeBuilder(), expat.ParserCreate()
    skipped_line_count = text.removesuffix(text.lstrip()).count("\n")

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        attributes[_LINE_ATTRIBUTE] = str(skipped_line_count + parser.CurrentLineNumber)
        builder.start(tag.rpartition(":")[2].lower(), attributes)

    parser.StartElementHandler = start_element
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.Parse(text.lstrip(), True)
    return builder.close()


def locate_element(path: Path, element: Element) -> str:
    """Return the file and line of an element from `read_xml`."""
    return f"{path}: line {element.get(_LINE_ATTRIBUTE)}"


def parse_float(text: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Any other text gives NaN."""
    with suppress(ValueError):
        if "_" not in text:
            return float(text.replace(",", "."))
    return math.nan


def parse_number(location: str, field: str, value: object) -> float:
    """Return `value` as a finite number, or raise an InputError that names `field`."""
    text = str(value).strip()
    if _THOUSANDS_OR_DECIMAL.fullmatch(text):
        options = f"{text.replace(',', '')} or {text.replace(',', '.')}, as the comma is ambiguous"
        raise create_field_error(location, field, value, options)
    if not math.isfinite(number := parse_float(text)):
        raise create_field_error(location, field, value, "a finite number")
    return number
