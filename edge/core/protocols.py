"""The interfaces between layers: frame source, engine, detector, inspection and output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from edge.core.array_types import Floats, Pixels
from edge.core.boxes import Boxes
from edge.core.events import Event, UntestedReason
from edge.core.faults import Fault
from edge.core.messages import Command, ImageFrame, Message
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import Postprocessing
from edge.core.status import Progress, Status

RunHistoryReader = Callable[[str], Sequence[Event]]  # a run's journalled events, in order


class Source(Protocol):
    def read(self) -> Sequence[bytes] | ImageFrame:
        """Return complete frames or an image, or no frames after a short timeout.

        Raises OSError or InputError.
        """

    def get_fault(self) -> Fault | None:
        """Return a fault that is active even though frames arrive, or None."""

    def close(self) -> None: ...


class Engine(Protocol):
    def infer_batch(self, images: Sequence[Pixels]) -> Floats:
        """Return [len(images), k, 6] candidates for any number of images, in input order."""

    def close(self) -> None: ...


class Detector(Protocol):
    """An engine with its bundle's classes and threshold."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def bundle_id(self) -> str: ...

    @property
    def threshold(self) -> float:
        """The minimum score for an alarm."""

    @property
    def postprocessing(self) -> Postprocessing:
        """The parameters that are fitted to the network."""

    def detect_boxes(self, images: Sequence[Pixels], min_score: float | None = None) -> list[Boxes]:
        """Return each image's boxes with at least `min_score` (default: `threshold`).

        Raises EngineError.
        """


class Inspection(Protocol):
    """A rail or wheel inspection. It maps messages to events, with no clock, socket or disk."""

    def process_messages(self, messages: Sequence[Message]) -> list[Event]: ...

    def validate_command(self, command: Command) -> None:
        """Raise InputError if this kind of command is never supported. Thread-safe."""

    def execute_command(self, command: Command) -> list[Event]:
        """Execute `command`. A rejected command raises InputError and has no effect."""

    def handle_pause(self) -> list[Event]:
        """Handle a short period without movement."""

    def handle_interruption(self, reason: UntestedReason) -> list[Event]:
        """Handle a lost link or a daemon shutdown."""

    def get_progress(self) -> Progress: ...

    def get_live_image(self, rail: int) -> Pixels | None:
        """Return the current B-scan of `rail`. Thread-safe."""

    def save_state(self) -> dict[str, str]:
        """Return the state that must survive a restart, as serialised values by key."""

    def restore_state(self, saved: Mapping[str, str], history: RunHistoryReader) -> list[Event]:
        """Restore the output of `save_state`. Raises ValueError if `saved` is corrupt."""


class EventEnricher(Protocol):
    def __call__(self, events: Sequence[Event]) -> list[Event]:
        """Return `events`, annotated with data from earlier runs. Also called with no events."""

    def resume_run(self, run: str) -> None:
        """Resume the open run after a restart."""


class Output(Protocol):
    def send(self, message: Mapping[str, Any]) -> None:
        """Return once the receiver has `message`, or raise OSError within a few seconds."""

    def publish_heartbeat(self, status: Status) -> None: ...

    def close(self) -> None: ...


class Listener(Protocol):
    """An observer, such as the PLC server. It runs on the pipeline thread and must not block."""

    def on_events_recorded(self, events: Sequence[Event]) -> None:
        """Handle `events` after they were written to disk, or after the write failed."""

    def publish_heartbeat(self, status: Status) -> None: ...

    def get_fault(self) -> Fault | None: ...
