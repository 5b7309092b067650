"""The pipeline's input queue. A backlog spills to the raw recording, so no frame is dropped.

Tasks use the same queue, so that a job start or a mark takes effect between the correct frames.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from edge.core.events import Event, RecordingLinked
from edge.core.messages import Command, ImageFrame, Message, RecordingHeader
from edge.daemon.recordings import Extent, RecordingStore
from edge.link.protocol import END, Decoder, Framer, get_frame_kind

Task = Callable[[], list[Event]]
STATE_KEY = "spool"
MAX_BUFFERED_BYTES = 16 << 20
# If recording fails, frames beyond this limit are dropped and their rail is reported as untested.
MAX_UNRECORDED_BYTES = 256 << 20
BATCH_BYTES = 256 << 10
MAX_QUEUED_IMAGES = 4
MAX_REPLAY_ATTEMPTS = 3  # consecutive restarts without progress on the same backlog
log = logging.getLogger(__name__)


@dataclass
class _QueueItem:
    # None if the frames must be read from the recording.
    content: Sequence[bytes] | ImageFrame | RecordingHeader | Task | None
    extent: Extent | None = None
    size_bytes: int = 0  # bytes buffered in memory
    enqueued_s: float = field(default_factory=time.monotonic)

    def try_merge(self, next_item: _QueueItem) -> bool:
        """Extend this item by `next_item` if possible: spilled frames use one item per second."""
        if (
            self.content is not None
            or next_item.content is not None
            or next_item.enqueued_s - self.enqueued_s >= 1
        ):
            return False
        if not (self.extent and next_item.extent and self.extent.number == next_item.extent.number):
            return False
        self.extent = replace(self.extent, stop=next_item.extent.stop)
        return True


def _parse_saved_state(saved_state: str) -> tuple[Extent, set[int], int]:
    """Return the last analysed extent, the file numbers with findings, and the replay attempts."""
    try:
        analysed_extent, numbers_with_findings, replay_attempts = json.loads(saved_state)
        return Extent(*map(int, analysed_extent)), set(numbers_with_findings), int(replay_attempts)
    except (ValueError, TypeError):  # All waiting recordings are then analysed again.
        return Extent(0, 0, 0), set(), 0


class Spool:
    def __init__(self, recordings: RecordingStore, saved_state: str) -> None:
        self._recordings, self._decoder, self._framer = recordings, Decoder(), Framer()
        self._analysed_extent, self._numbers_with_findings, replay_attempts = _parse_saved_state(
            saved_state
        )
        backlog = recordings.find_unanalysed_extents(self._analysed_extent)
        self._replay_attempts = replay_attempts + 1 if backlog else 0
        # Data that crashes the daemon must not cause an endless restart loop.
        if self._replay_attempts > MAX_REPLAY_ATTEMPTS:
            first_number = backlog[0][1].number
            log.error("skipping recordings from number %d on; their rail is untested", first_number)
            self._numbers_with_findings.update(extent.number for _, extent in backlog)
            self._analysed_extent, backlog = backlog[-1][1], []
        self._items: deque[_QueueItem] = deque()
        for header, extent in backlog:
            self._items += _QueueItem(header), _QueueItem(None, extent)
        if backlog:
            self._items.append(_QueueItem(recordings.create_header()))
        self._condition, self._recording_lock = threading.Condition(), threading.Lock()
        self._buffered_bytes = self._marked_end_number = self._queued_image_count = (
            self._dequeued_image_count
        ) = self._linked_number = 0
        self._should_rotate = False

    def receive_content(self, content: Sequence[bytes] | ImageFrame) -> None:
        """Record and enqueue `content`. Called from the receiver thread."""
        if isinstance(content, ImageFrame):
            self._enqueue_item(_QueueItem(content))
            return
        split_indexes = [
            index + 1 for index, frame in enumerate(content) if get_frame_kind(frame) == END
        ]
        with self._recording_lock:
            if self._should_rotate:
                self._should_rotate = False
                self._recordings.rotate_file()
            for start, stop in zip(
                (0, *split_indexes), (*split_indexes, len(content)), strict=True
            ):
                if start < stop:
                    self._record_frames(content[start:stop])

    def _record_frames(self, frames: Sequence[bytes]) -> None:
        extent = self._recordings.append_frames(frames)
        if self._buffered_bytes < (MAX_BUFFERED_BYTES if extent else MAX_UNRECORDED_BYTES):
            self._enqueue_item(_QueueItem(frames, extent, sum(map(len, frames))))
        elif extent:
            self._enqueue_item(_QueueItem(None, extent))

    def add_task(
        self, task: Task, recorded_as: Command | None = None, new_recording: bool = False
    ) -> None:
        """Enqueue `task` from any thread. After a crash, `recorded_as` is replayed from disk."""
        self._should_rotate |= new_recording
        if recorded_as is None:
            self._enqueue_item(_QueueItem(task))
            return
        with self._recording_lock:
            self._enqueue_item(_QueueItem(task, self._recordings.record_command(recorded_as)))

    def _enqueue_item(self, item: _QueueItem) -> None:
        with self._condition:
            if not (self._items and self._items[-1].try_merge(item)):
                self._items.append(item)
            self._buffered_bytes += item.size_bytes
            if isinstance(item.content, ImageFrame):
                self._queued_image_count += 1
            self._condition.notify()

    def can_accept_images(self) -> bool:
        return self._queued_image_count < MAX_QUEUED_IMAGES

    @property
    def lag_s(self) -> float:
        with self._condition:
            return time.monotonic() - self._items[0].enqueued_s if self._items else 0.0

    def dequeue_batch(self, timeout_s: float) -> list[Message] | Task:
        """Return the next task, or up to about BATCH_BYTES of queued messages."""
        batch: list[_QueueItem] = []
        with self._condition:
            self._condition.wait_for(lambda: self._items, timeout_s)
            if self._items and callable(task := self._items[0].content):
                self._analysed_extent = self._items.popleft().extent or self._analysed_extent
                return task
            batch_bytes = 0
            while (
                self._items and batch_bytes < BATCH_BYTES and not callable(self._items[0].content)
            ):
                batch.append(item := self._pop_chunk())
                batch_bytes += item.size_bytes or BATCH_BYTES
                self._buffered_bytes -= item.size_bytes
                if isinstance(item.content, ImageFrame):
                    self._queued_image_count -= 1
                    self._dequeued_image_count += 1
                if item.extent and self._is_end_of_recording(item.extent):
                    # Otherwise the last alarms of this recording would be attributed to the next.
                    break
        return [message for item in batch for message in self._decode_item(item)]

    @property
    def valid_frame_count(self) -> int:
        """The number of valid frames and images that have been dequeued."""
        return self._decoder.valid_frame_count + self._dequeued_image_count

    def _is_end_of_recording(self, extent: Extent) -> bool:
        next_extent = self._items[0].extent if self._items else None
        return (
            next_extent.number != extent.number
            if next_extent
            else self._recordings.is_last_extent(extent)
        )

    def _pop_chunk(self) -> _QueueItem:
        item = self._items[0]
        if item.content is not None or not item.extent or item.extent.size_bytes <= BATCH_BYTES:
            return self._items.popleft()
        head = replace(item.extent, stop=item.extent.start + BATCH_BYTES)
        item.extent = replace(item.extent, start=head.stop)
        return _QueueItem(None, head, 0, item.enqueued_s)

    def _decode_item(self, item: _QueueItem) -> list[Message]:
        content, extent = item.content, item.extent
        if isinstance(content, ImageFrame):
            return [content]
        # The previous recording may end in a truncated frame.
        if isinstance(content, RecordingHeader):
            return [*self._decoder.decode_merged(self._framer.drain()), content]
        if content is None and extent:
            try:
                content = self._framer(self._recordings.read(extent))
            except OSError as error:  # The next frame's sequence number will reveal the loss.
                log.error("reading recording %d failed: %s", extent.number, error)
        self._analysed_extent, self._replay_attempts = extent or self._analysed_extent, 0
        return [*self._decoder.decode_merged(content if isinstance(content, Sequence) else ())]

    def link_recording(self, run: str) -> list[Event]:
        """Return an event that links `run` to the recording of the last batch, once per file."""
        number = self._analysed_extent.number
        recording_id = self._recordings.ids.get(number)
        if recording_id is None or self._linked_number == number:
            return []
        self._linked_number = number
        return [RecordingLinked(run=run, recording=recording_id, number=number)]

    def mark_for_retention(self) -> None:
        """Mark the recording of the last batch as having findings, so that it is deleted last."""
        self._numbers_with_findings.add(self._analysed_extent.number)

    def serialize_state(self) -> str:
        extent = self._analysed_extent
        complete_frames = extent.number, 0, max(0, extent.stop - self._framer.pending_bytes)
        return json.dumps(
            [complete_frames, sorted(self._numbers_with_findings), self._replay_attempts]
        )

    def on_committed(self) -> None:
        """Mark the finished recordings as analysed, now that their results are in the journal."""
        end_number = self._analysed_extent.number
        if self._recordings.is_last_extent(self._analysed_extent):
            end_number += 1
        if end_number > self._marked_end_number:
            self._recordings.mark_analysed(end_number, self._numbers_with_findings)
            self._marked_end_number = end_number
