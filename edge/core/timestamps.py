"""Timestamps in the journal's format."""

from datetime import datetime, timezone

from edge.core.errors import InputError


def format_timestamp(epoch_s: float) -> str:
    """Format `epoch_s` as fixed-length ISO 8601 in UTC, so that timestamps sort as text."""
    return datetime.fromtimestamp(epoch_s, timezone.utc).isoformat(timespec="milliseconds")


def parse_date_to_timestamp(text: str) -> str:
    """Parse an ISO 8601 date or time, which is local unless it has a UTC offset."""
    try:
        return format_timestamp(
            datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()
        )
    except (ValueError, OverflowError):
        raise InputError(
            f"{text!r} is not a valid date; expected year, month and day as YYYY-MM-DD"
        ) from None


def to_epoch_seconds(time: str | None) -> float:
    return datetime.fromisoformat(time).timestamp() if time else 0
