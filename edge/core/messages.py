"""The pipeline's input messages: instrument frames, operator commands and GNSS fixes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from edge.core.array_types import Floats, Ints, Pixels
from edge.core.run_config import RunConfig

QualityFlag = Literal["coupling", "overspeed", "encoder", "gain", "reference"]
MAX_CHAINAGE_M = 1e8
METRES_PER_DEGREE = 111_320


@dataclass(frozen=True)
class Echoes:
    """Consecutive encoder steps on one rail, and their echoes in step order."""

    position_mm: Floats  # [steps], of the carriage
    step: Ints  # [echoes], index into position_mm
    channel: Ints  # [echoes], index into the profile's channels
    time_us: Floats  # [echoes], round trip in steel
    amplitude_db: Floats  # [echoes], relative to the evaluation level; NaN if not graded
    rail: int = 0
    quality_flag: QualityFlag | None = None  # if set, the steps are analysed but count as untested

    def slice_steps(self, start: int, stop: int) -> Echoes:
        """Return the steps from `start` up to `stop`, with their echoes."""
        first, last = np.searchsorted(self.step, (start, stop))
        return replace(
            self,
            position_mm=self.position_mm[start:stop],
            step=self.step[first:last] - start,
            channel=self.channel[first:last],
            time_us=self.time_us[first:last],
            amplitude_db=self.amplitude_db[first:last],
        )

    @staticmethod
    def concatenate(parts: Sequence[Echoes]) -> Echoes:
        """Concatenate consecutive blocks of one rail."""
        if len(parts) == 1:
            return parts[0]
        step_offsets = accumulate((len(part.position_mm) for part in parts), initial=0)
        return replace(
            parts[0],
            position_mm=np.concatenate([part.position_mm for part in parts]),
            step=np.concatenate(
                [part.step + offset for part, offset in zip(parts, step_offsets, strict=False)]
            ),
            channel=np.concatenate([part.channel for part in parts]),
            time_us=np.concatenate([part.time_us for part in parts]),
            amplitude_db=np.concatenate([part.amplitude_db for part in parts]),
        )

    def split_into_blocks(self, steps_per_block: int) -> list[Echoes]:
        return [
            self.slice_steps(start, start + steps_per_block)
            for start in range(0, len(self.position_mm), steps_per_block)
        ]


@dataclass(frozen=True)
class AScans:
    """Envelopes from neighbouring channels at consecutive encoder steps of a wheel."""

    first_step: int
    first_channel: int
    samples: Pixels  # [steps, channels, samples]; 255 is full screen height
    quality_flag: QualityFlag | None = None


@dataclass(frozen=True)
class ImageFrame:
    """A B-scan image rendered by other software. It is read from a file, never from the link."""

    name: str
    pixels: Pixels | None  # [height, width, 3], RGB; None if the file cannot be read
    stamp: str = ""  # NAME/SIZE/MTIME of a file in the watched directory
    digest: str | None = None  # of the file's content


@dataclass(frozen=True)
class InstrumentSettings:
    instrument: str
    gain_db: float | None = None
    diameter_mm: float | None = None  # of the wheel, so that a recording of it can be scanned


@dataclass(frozen=True)
class Mark:
    """A position that the operator labelled. A kilometre post also gives its true chainage."""

    text: str
    chainage_m: float | None = None
    force: bool = False  # accept the chainage, however much it differs from the odometry
    link_down: bool = False  # the link was down, so the trolley may have moved
    at_mm: float | None = None  # the position at which Mark was pressed, if that was earlier
    stretch: int | None = None  # the stretch of at_mm

    def __post_init__(self) -> None:
        if self.chainage_m is not None and not abs(self.chainage_m) < MAX_CHAINAGE_M:
            raise ValueError(
                f"chainage_m is {self.chainage_m}; expected a magnitude under {MAX_CHAINAGE_M:g}"
            )
        if self.at_mm is not None and not math.isfinite(self.at_mm):
            raise ValueError(f"at_mm is {self.at_mm}; expected a finite number")


@dataclass(frozen=True)
class KeepAlive:
    """The instrument is connected and stationary."""


@dataclass(frozen=True)
class End:
    """The end of a rail run or a wheel revolution."""

    link_down: bool = False


@dataclass(frozen=True)
class Start:
    """The start of a run. It is created by the device, and never sent over the link."""

    plan: RunConfig
    link_down: bool = False
    continued: bool = False  # the run began in an earlier recording


@dataclass(frozen=True)
class RecordingHeader:
    """Metadata of the frames that follow. It is created by the device, and never sent."""

    instrument: str  # the name that the instrument reported
    profile: dict[str, Any] | None = None  # as JSON; recordings of flawd 0.1 have none
    id: str | None = None  # of the recording
    time: str | None = None  # when the recording started


@dataclass(frozen=True)
class Session:
    """The following frames belong to this power-up of the instrument. Created by the decoder."""

    number: int
    is_from_start: bool = False  # none of its frames was missed


@dataclass(frozen=True)
class FrameLoss:
    """Frames are missing at this point of the stream. Created by the decoder, and never sent."""

    reason: str


@dataclass(frozen=True)
class GnssFix:
    """A position from the GNSS receiver."""

    latitude: float
    longitude: float

    def compute_distance_m(self, other: GnssFix) -> float:
        east_deg = (other.longitude - self.longitude) * math.cos(math.radians(self.latitude))
        return METRES_PER_DEGREE * math.hypot(east_deg, other.latitude - self.latitude)


InstrumentMessage = Echoes | AScans | InstrumentSettings | Mark | KeepAlive | End
Command = Start | Mark | End
LinkMessage = InstrumentMessage | Start | RecordingHeader | Session | FrameLoss | GnssFix
Message = LinkMessage | ImageFrame
