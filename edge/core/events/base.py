"""The base classes of all events, and their JSON form."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, ClassVar

from edge.core.run_config import Side


def generate_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: ClassVar[str]
    is_journalled: ClassVar[bool] = True
    is_published: ClassVar[bool] = False
    is_network_only: ClassVar[bool] = False  # not sent to serial outputs
    id: str = field(default_factory=generate_id, compare=False)
    run: str = field(default="", compare=False)  # a rail run or a wheel job
    time: str | None = field(default=None, compare=False)  # time and seq are set by the journal
    seq: int | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, in which `class_` is `class` and unset fields are omitted."""
        event_type: type = type(self)
        values = {
            key: getattr(self, name) for key, name in get_json_field_names(event_type).items()
        }
        set_values = {key: value for key, value in values.items() if value not in (None, "")}
        return {"event": self.kind} | set_values


@cache
def get_json_field_names(event_type: type) -> dict[str, str]:
    return {spec.name.rstrip("_"): spec.name for spec in fields(event_type) if spec.repr}


@dataclass(frozen=True, kw_only=True)
class TrackEvent(Event):
    """An event on a rail. Positions are comparable only within one stretch of a run."""

    rail: int | None = None
    line: str = ""
    track: str = ""
    side: Side | None = None
    stretch: int | None = None
    unsure: bool | None = None  # odometry lost the position, and no post has corrected it yet

    def _format_track_parts(self) -> list[str]:
        parts = []
        if self.side:
            parts.append(f"{self.side} rail")
        elif self.rail:
            parts.append(f"rail {self.rail}")
        if self.unsure:
            parts.append("place unsure")
        return parts


@dataclass(frozen=True, kw_only=True)
class PointEvent(TrackEvent):
    position_mm: float
    pass_: int | None = None
    chainage_m: float | None = None

    def format_location(self) -> str:
        parts = [f"{self.position_mm / 1000:.3f} m", *self._format_track_parts()]
        if self.chainage_m is not None:
            parts.append(f"km {self.chainage_m / 1000:.4f}")
        return ", ".join(parts)
