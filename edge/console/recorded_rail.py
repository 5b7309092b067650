"""Random access by position to the echoes in a run's recordings."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edge.core.events import RecordingLinked, Stretch
from edge.core.messages import Echoes
from edge.files.reader import read_recording_header
from edge.link.profile import Profile, parse_recorded_profile
from edge.link.protocol import Framer, decode_frame_echoes, get_frame_position

BLOCK_BYTES = 16 << 10  # about 3 m of one rail
MIN_READ_BYTES = 2 << 10
MAX_FRAME_BYTES = 256 << 10  # the largest echo frame that is searched for
MAX_REVERSAL_MM = 2000.0  # the longest reversal assumed within one block


class _IndexEntry(NamedTuple):
    offset: int
    session: int
    count_mm: float


def _find_next_entry(file: BinaryIO, offset: int) -> _IndexEntry | None:
    framer, buffer = Framer(), b""
    file.seek(offset)
    while len(buffer) < MAX_FRAME_BYTES and (chunk := file.read(max(MIN_READ_BYTES, len(buffer)))):
        buffer += chunk
        for frame in framer(chunk):
            if position := get_frame_position(frame):
                return _IndexEntry(offset + buffer.find(frame), position.session, position.count_mm)
    return None


class RecordingIndex:
    """A sparse index of encoder position by file offset, extended as the recording grows."""

    def __init__(self, directories: Sequence[Path], recording_event: RecordingLinked) -> None:
        self._directories, self._recording_event = directories, recording_event
        self._path: Path | None = None
        self._entries: list[_IndexEntry] = []
        self._next_offset = 0
        self._lock = threading.Lock()
        self.profile: Profile | None = None

    def find_path(self) -> Path | None:
        """Locate the recording, which is renamed after analysis and deleted to free disk space."""
        if self._path and self._path.exists():
            return self._path
        pattern = f"{self._recording_event.number:06}.*.flawd"
        for path in (
            candidate for directory in self._directories for candidate in directory.rglob(pattern)
        ):
            header, _ = read_recording_header(path)
            if header and header.id == self._recording_event.recording and header.profile:
                self._path, self.profile = path, parse_recorded_profile(header.profile, path)
                return path
        return None

    def _extend_index(self, file: BinaryIO, file_size: int) -> list[_IndexEntry]:
        with self._lock:
            while self._next_offset < file_size:
                if (
                    entry := _find_next_entry(file, self._next_offset)
                ) is None and file_size - self._next_offset < MAX_FRAME_BYTES:
                    break
                self._entries += [entry] if entry else []
                self._next_offset = (entry.offset if entry else self._next_offset) + BLOCK_BYTES
            return list(self._entries)

    def read_frames(self, session: int | None, low_mm: float, high_mm: float) -> Iterator[bytes]:
        """Yield the frames of each block whose encoder range may overlap `low_mm` to `high_mm`."""
        if (path := self.find_path()) is None:
            return
        with path.open("rb") as file:
            file_size = path.stat().st_size
            entries = self._extend_index(file, file_size)
            low_mm, high_mm = low_mm - MAX_REVERSAL_MM, high_mm + MAX_REVERSAL_MM
            for entry, next_entry in zip_longest(entries, entries[1:]):
                # A block's range is unknown at the end of the file and at an instrument restart.
                if next_entry and next_entry.session == entry.session:
                    start_mm, end_mm = entry.count_mm, next_entry.count_mm
                    is_outside = max(start_mm, end_mm) < low_mm or min(start_mm, end_mm) > high_mm
                    if is_outside or session not in (None, entry.session):
                        continue
                file.seek(entry.offset)
                yield from Framer()(
                    file.read((next_entry.offset if next_entry else file_size) - entry.offset)
                )


@dataclass(frozen=True)
class RecordedRun:
    indices: Sequence[RecordingIndex]
    stretches: Sequence[Stretch]

    @property
    def profile(self) -> Profile | None:
        return next((index.profile for index in self.indices if index.find_path()), None)

    def read_echoes(self, stretch: int, rail: int, low_mm: float, high_mm: float) -> Echoes | None:
        """Return the echoes of all passes between `low_mm` and `high_mm`, or None without any."""
        stretch_event = self.stretches[stretch - 1] if 0 < stretch <= len(self.stretches) else None
        session, shift_mm = (
            (stretch_event.session, stretch_event.shift_mm or 0) if stretch_event else (None, 0)
        )
        low_mm, high_mm, blocks = low_mm - shift_mm, high_mm - shift_mm, []
        for frame in (
            block_frame
            for index in self.indices
            for block_frame in index.read_frames(session, low_mm, high_mm)
        ):
            position = get_frame_position(frame)
            if position and position.rail == rail and session in (None, position.session):
                ends_mm = position.count_mm, position.last_mm
                if min(ends_mm) <= high_mm and max(ends_mm) >= low_mm:
                    blocks += decode_frame_echoes(frame)
        if not blocks:
            return None
        joined = Echoes.concatenate(blocks)
        return replace(joined, position_mm=joined.position_mm + shift_mm)
