"""Events that record what was inspected, and what was not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from edge.core.events.base import Event, TrackEvent

UntestedReason = Literal[
    "edge", "lost_frames", "overspeed", "encoder", "coupling", "noise",
    "silent_channel", "engine", "restart", "instrument", "short_turn", "gain", "repeating",
    "reference", "back_wall",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Untested(TrackEvent):
    """An untested interval along a rail or around a wheel's tread."""

    kind = "untested"
    is_published = True
    reason: UntestedReason
    from_mm: float
    to_mm: float
    from_chainage_m: float | None = None
    to_chainage_m: float | None = None
    from_deg: float | None = None
    to_deg: float | None = None  # at most from_deg + 360, so it may exceed 360
    channels: tuple[int, ...] | None = None
    detail: str | None = None

    def format_location(self) -> str:
        parts = [
            f"{self.from_mm / 1000:.3f} to {self.to_mm / 1000:.3f} m",
            *self._format_track_parts(),
        ]
        if self.from_deg is not None:
            parts = [f"{self.from_deg}° to {self.to_deg}°"]
        if self.from_chainage_m is not None and self.to_chainage_m is not None:
            parts.append(f"km {self.from_chainage_m / 1000:.4f} to {self.to_chainage_m / 1000:.4f}")
        if self.channels:
            parts.append(
                f"{len(self.channels)} of channels {self.channels[0]} to {self.channels[-1]}"
            )
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Travel(Event):
    """An interval that the carriage covered in one pass. It is inspected if `reason` is None."""

    kind = "travel"
    rail: int
    pass_: int
    from_mm: float
    to_mm: float
    reason: UntestedReason | None = None


@dataclass(frozen=True, kw_only=True)
class CoverageSummary(Event):
    """The coverage totals of a run, emitted when it ends."""

    kind = "coverage"
    is_published = is_network_only = True
    inspected_mm: float
    untested_mm: float
    line: str = ""
    track: str = ""
    from_chainage_m: float | None = None
    to_chainage_m: float | None = None
    untested_parts: int = 0
    untested: tuple[dict[str, Any], ...] = ()  # only the longest untested intervals
