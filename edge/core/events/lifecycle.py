"""The start and end of a run, its input files, and changes to the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from edge.core.events.base import Event


@dataclass(frozen=True, kw_only=True)
class RunStarted(Event):
    kind = "began"
    is_published = is_network_only = True
    task: str
    instrument: str
    bundle: str
    about: dict[str, Any]  # as entered: a run's configuration, or a job's wheel and recipe
    sweep_mm: tuple[float, float] = (0, 0)
    box: str | None = None
    reanalyses: str | None = None  # the id of a run, or of a recording if the run is unknown


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    kind = "ended"
    is_published = is_network_only = True


@dataclass(frozen=True, kw_only=True)
class RecordingLinked(Event):
    """Links a run to the recording that stores its frames."""

    kind = "recorded"
    recording: str  # the id in the recording's header
    number: int  # the number in the recording's file name


@dataclass(frozen=True, kw_only=True)
class FileProcessed(Event):
    """A file in the watched directory was analysed, and will not be processed again."""

    kind = "viewed"
    stamp: str = ""  # NAME/SIZE/MTIME
    digest: str | None = None  # of the file's content


@dataclass(frozen=True, kw_only=True)
class SystemChanged(Event):
    """A change to the device: a flash, a rollback, a fallback or a quarantined file."""

    kind = "change"
    is_published = True
    text: str
    bundle: str
