"""Events that anchor positions along a rail."""

from __future__ import annotations

from dataclasses import dataclass

from edge.core.events.base import PointEvent


@dataclass(frozen=True, kw_only=True)
class Stretch(PointEvent):
    """The start of a new position axis. Positions before this pass are not comparable with it."""

    kind = "stretch"
    sweep_mm: tuple[float, float]  # how far behind and ahead of the carriage the beams reach
    detail: str | None = None  # why the position is uncertain
    session: int | None = None  # instrument session; position = its encoder count + shift_mm
    shift_mm: float | None = None


@dataclass(frozen=True, kw_only=True)
class Landmark(PointEvent):
    """A detected joint or weld, or a mark that the operator entered."""

    kind = "landmark"
    class_: str
    text: str | None = None
    post: bool | None = None  # the chainage was read from a post, and applies from here on
    # the probes that received an echo from it (function check)
    proved: tuple[str, ...] | None = None
    latitude: float | None = None
    longitude: float | None = None
