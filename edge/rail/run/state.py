"""The stored state of an open run."""

from __future__ import annotations

from pydantic import Field

from edge.core.events import generate_id
from edge.rail.position.image_sequence import ImageSequence
from edge.rail.position.odometry import OdometryState
from edge.rail.quality.probe_health import ProbeState


class RunState(OdometryState):
    """With the run's journalled events, everything needed to resume it after a restart."""

    id: str = Field(default_factory=generate_id)
    profile: str | None = None  # digest of the instrument profile
    analysed_mm: dict[int, float] = Field(default_factory=dict)  # by rail
    gain_db: float | None = None  # reported by the instrument, at the last check or the run's start
    probes: dict[int, ProbeState] = Field(default_factory=dict)  # by rail
    last_picture: str | None = None  # digest of the previous image file
    pictures: ImageSequence = Field(default_factory=ImageSequence)
