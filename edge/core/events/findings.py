"""Alarms and indications, their later updates, and suppressed candidates."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar, get_args

from edge.core.array_types import Pixels
from edge.core.events.base import Event, PointEvent
from edge.core.run_config import Direction

Outcome = Literal["alarm", "merged", "escalated", "indication", "explained"]
Trend = Literal["new", "unchanged", "grown", "not_seen_again", "not_tested_since"]
DefectState = Literal["open", "watched", "clamped", "repaired", "false"]
Severity = Literal["low", "medium", "high", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
RailFindingT = TypeVar("RailFindingT", bound="RailFinding")


def get_severity_rank(severity: Severity) -> int:
    """Return a sort key that increases with severity."""
    return SEVERITIES.index(severity)


@dataclass(frozen=True)
class DetectionImage:
    """The detector's input image, and the detected box on it."""

    image: Pixels
    box: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Finding(Event):
    """The fields that alarms and indications share."""

    class_: str
    score: float
    severity: Severity
    depth_mm: float
    by: Literal["network", "rule", "test", "person"]
    bundle: str
    trained_on: str | None = None
    amplitude_db: float | None = None
    extent_mm: float | None = None
    defect: str | None = field(default=None, compare=False)  # a known defect at this position
    trend: Trend | None = None
    state: DefectState | None = None  # of that defect
    evidence: DetectionImage | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Alarm(Finding):
    """An alarm. Only a test alarm is neither a RailAlarm nor a WheelAlarm."""

    kind = "alarm"
    is_published = True
    escalates: str | None = field(default=None, compare=False)  # an earlier alarm at this position
    test: bool | None = None

    def format_location(self) -> str:
        return "no place"


@dataclass(frozen=True, kw_only=True)
class RailFinding(PointEvent, Finding):
    landmark: str | None = None  # the nearest joint or mark
    from_landmark_mm: float | None = None
    walk: Direction | None = None  # chainage direction from that landmark to the finding
    latitude: float | None = None
    longitude: float | None = None
    image: str | None = None  # the file name, if the input was a vendor's image
    probes: tuple[str, ...] | None = None
    looking: tuple[str, ...] | None = None
    peaks_db: tuple[float, ...] | None = None  # one value per entry of probes
    length_mm: float | None = None
    height_mm: float | None = None
    energy_db: float | None = None
    code: str | None = None  # suggested, from the railway's catalogue of defects

    def apply_location_update(self: RailFindingT, update: LocationUpdated) -> RailFindingT:
        updated = replace(
            self,
            landmark=update.landmark,
            from_landmark_mm=update.from_landmark_mm,
            walk=update.walk,
        )
        if update.chainage_m is None:
            return updated
        return replace(updated, chainage_m=update.chainage_m, unsure=update.unsure)

    def format_location(self) -> str:
        parts = [super().format_location()]
        if self.from_landmark_mm is not None:
            parts.append(f"{abs(self.from_landmark_mm) / 1000:.2f} m from {self.landmark}")
        if self.walk:
            parts.append(f"walking towards {'higher' if self.walk == 'up' else 'lower'} km")
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class RailAlarm(RailFinding, Alarm):
    raises: str | None = field(default=None, compare=False)  # the indication that it promotes


@dataclass(frozen=True, kw_only=True)
class Indication(RailFinding):
    """A finding with real echoes that are too weak for an alarm."""

    kind = "indication"


@dataclass(frozen=True, kw_only=True)
class WheelAlarm(Alarm):
    angle_deg: float
    zone: str
    channels: tuple[int, ...]
    wheel: str | None = None
    length_mm: float | None = None  # this field and the next four are sized by the 6 dB drop
    shallowest_mm: float | None = None
    deepest_mm: float | None = None
    across_mm: float | None = None
    width_mm: float | None = None
    screen_percent: float | None = None
    group: str | None = None  # of an .nde file

    def format_location(self) -> str:
        channels = f"channels {self.channels[0]} to {self.channels[-1]}"
        return f"{self.angle_deg}°, zone {self.zone.replace('_', ' ')}, {channels}"


@dataclass(frozen=True, kw_only=True)
class WheelIndication(Finding):
    """A flaw that a user has annotated on a wheel."""

    kind = "indication"
    angle_deg: float
    channels: tuple[int, ...]
    wheel: str | None = None

    def format_location(self) -> str:
        return f"{self.angle_deg}°, channel {self.channels[0]}"


@dataclass(frozen=True, kw_only=True)
class Sighting(PointEvent):
    """A repeat detection of an alarm's flaw, in a later pass or further along the rail."""

    kind = "sighting"
    of: str = field(compare=False)  # the alarm's id
    class_: str
    score: float
    extent_mm: float | None = None


@dataclass(frozen=True, kw_only=True)
class LocationUpdated(Event):
    """An update of an alarm's location from a joint or mark that was passed later.

    That landmark is nearer than the one that the alarm names, or it corrects the chainage.
    """

    kind = "located"
    of: str = field(compare=False)
    landmark: str
    from_landmark_mm: float
    walk: Direction
    chainage_m: float | None = None
    unsure: bool | None = None


@dataclass(frozen=True, kw_only=True)
class DefectMatched(Event):
    """A match between an alarm and a known defect, which may have grown."""

    kind = "recognised"
    is_published = is_network_only = True
    of: str = field(compare=False)
    defect: str = field(compare=False)
    trend: Trend
    state: DefectState


@dataclass(frozen=True, kw_only=True)
class SuppressedCandidate(Event):
    """A candidate that raised no alarm. It is counted, and listed by --explain."""

    is_journalled = False
    class_: str
    reason: str
    score: float
    depth_mm: float
    rail: int | None = None
    position_mm: float | None = None
    angle_deg: float | None = None

    def format_location(self) -> str:
        position = (
            f"{self.angle_deg}°" if self.position_mm is None else f"{self.position_mm / 1000:.3f} m"
        )
        return f"{position}, {self.depth_mm:g} mm deep"


@dataclass(frozen=True, kw_only=True)
class Merged(SuppressedCandidate):
    kind = "merged"


@dataclass(frozen=True, kw_only=True)
class Explained(SuppressedCandidate):
    kind = "explained"
