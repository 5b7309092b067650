"""Formats journal timestamps in local time."""

from __future__ import annotations

from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError


def find_time_zone(name: str | None) -> tzinfo | None:
    """Return the zone called `name`, or None for the machine's zone.

    An unknown `name` also gives None, which is unambiguous because formatted times state their
    zone.
    """
    try:
        return ZoneInfo(name) if name else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None


def format_local_time(timestamp: str | None, time_zone: tzinfo | None) -> str:
    if not timestamp:
        return ""
    local_time = datetime.fromisoformat(timestamp).astimezone(time_zone)
    offset = local_time.isoformat()[-6:]
    name = local_time.tzname() or ""
    zone_label = f"{name} (UTC{offset})" if name.isalpha() and name != "UTC" else f"UTC{offset}"
    return f"{local_time:%Y-%m-%d %H:%M:%S} {zone_label}"
