"""Exports rows as CSV and GeoJSON."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from edge.core.errors import InputError

Row = Mapping[str, Any]
MEDIA_TYPES = {"html": "text/html", "csv": "text/csv", "geojson": "application/geo+json"}
DEFECT_COLUMNS = (
    "id", "class", "severity", "state", "trend", "trend_when_seen", "line", "track", "side", "rail",
    "chainage_m", "landmark", "from_landmark_mm", "walk", "latitude", "longitude", "wheel",
    "wheelset", "angle_deg", "depth_mm", "extent_mm", "amplitude_db", "code", "first_seen",
    "last_seen", "runs", "unsure", "maybe", "name", "note", "state_time", "reopened",
    "place_unsure",
)  # fmt: skip
COVERAGE_COLUMNS = (
    "line", "track", "side", "rail", "from_chainage_m", "to_chainage_m", "tested", "reason", "run",
    "time", "unsure",
)  # fmt: skip


def get_file_format(path: Path, allowed_formats: Sequence[str] = tuple(MEDIA_TYPES)) -> str:
    if (file_format := path.suffix.lower()[1:]) not in allowed_formats:
        raise InputError(f"{path}: the file name must end in .{' or .'.join(allowed_formats)}")
    return file_format


def create_file_name(name: str, file_format: str) -> str:
    """Return a safe file name derived from the user-supplied `name`."""
    stem = re.sub(r"[^\w.-]+", "_", name).strip("._-")[:120]
    return f"{stem or 'report'}.{file_format}"


def _escape_cell(value: object) -> object:
    """Escape text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, list | tuple):
        value = "; ".join(map(str, value))
    is_formula = isinstance(value, str) and (
        value[:1] in ("\t", "\r", "\n") or value.lstrip()[:1] in ("=", "+", "-", "@")
    )
    return f"'{value}" if is_formula else value


def format_csv(rows: Iterable[Row], columns: Sequence[str]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_escape_cell(row.get(column, "")) for column in columns] for row in rows)
    return "\N{ZERO WIDTH NO-BREAK SPACE}" + buffer.getvalue()  # Excel needs a BOM to read UTF-8


def _create_geometry(row: Row) -> dict[str, Any] | None:
    if "path" in row:
        return {"type": "LineString", "coordinates": row["path"]}
    if "latitude" in row:
        return {"type": "Point", "coordinates": [row["longitude"], row["latitude"]]}
    return None


def format_geojson(rows: Iterable[Row]) -> str:
    """Return a FeatureCollection. A row without a GNSS fix has a null geometry."""
    features = [
        {
            "type": "Feature",
            "geometry": _create_geometry(row),
            "properties": {key: value for key, value in row.items() if key != "path"},
        }
        for row in rows
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def format_rows(file_format: str, rows: Iterable[Row], columns: Sequence[str]) -> str:
    return format_csv(rows, columns) if file_format == "csv" else format_geojson(rows)
