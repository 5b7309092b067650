"""Raw recordings on disk, and their retention.

A recording is a file of link frames. Its name includes its stage: `waiting` until it is completely
analysed, then `clean` or `findings`.
"""

from __future__ import annotations

import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from edge.core.errors import format_error
from edge.core.events import generate_id
from edge.core.faults import Fault, FaultCode
from edge.core.messages import Command, RecordingHeader, Start
from edge.core.run_config import RunConfig
from edge.core.timestamps import format_timestamp
from edge.daemon.settings import StorageSettings
from edge.files.reader import read_recording_header
from edge.link.protocol import END, KEEP_ALIVE, SETTINGS, encode_device_frame, get_frame_kind

MAX_FILE_BYTES = 256 << 20
MIN_FILE_COUNT = 8  # Files per storage budget, so that retention deletes a small part at a time.
CHECK_INTERVAL_S = 1.0
CHECK_INTERVAL_BYTES = 8 << 20
_FILE_NAME_PATTERN = re.compile(r"(\d+)\.(waiting|clean|findings)\.flawd")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extent:
    """A byte range of complete frames in the recording with this `number`."""

    number: int
    start: int
    stop: int

    @property
    def size_bytes(self) -> int:
        return self.stop - self.start


class RecordingStore:
    """The receiver thread appends frames; the pipeline reads them and marks them as analysed."""

    def __init__(
        self,
        directory: Path,
        storage: StorageSettings,
        create_header: Callable[[], RecordingHeader],
    ) -> None:
        self._directory, self._storage, self.create_header = directory, storage, create_header
        self._budget_bytes = int(storage.recordings_gb * 1e9)
        self._file_descriptor: int | None = None
        self._file_number = max((number for number, _, _ in self._list_files()), default=0)
        self._file_size_bytes = self._bytes_since_check = 0
        self._last_check_s = -math.inf
        self._has_data = False  # The open file has more than settings and keep-alive frames.
        self._last_extent: Extent | None = None  # the most recently written extent
        self.run_config: RunConfig | None = None  # of the open run, for its continuation files
        self.ids: dict[int, str | None] = {}  # recording id by file number, until analysed
        self.fault: Fault | None = None

    def _list_files(self) -> list[tuple[int, str, Path]]:
        try:
            matches = filter(None, map(_FILE_NAME_PATTERN.fullmatch, os.listdir(self._directory)))
        except OSError:
            return []
        return sorted((int(match[1]), match[2], self._directory / match[0]) for match in matches)

    def _get_path(self, number: int, stage: str = "waiting") -> Path:
        return self._directory / f"{number:06}.{stage}.flawd"

    def find_unanalysed_extents(
        self, analysed_extent: Extent
    ) -> list[tuple[RecordingHeader, Extent]]:
        """Return the extents that were recorded but not analysed before a restart, with headers."""
        self._file_number = max(self._file_number, analysed_extent.number)
        unanalysed = []
        for number, stage, path in self._list_files():
            if stage != "waiting" or number < analysed_extent.number:
                continue
            with suppress(OSError):
                header, start = read_recording_header(path)
                self.ids[number] = header.id if header else None
                if number == analysed_extent.number:
                    start = max(start, analysed_extent.stop)
                if (extent := Extent(number, start, path.stat().st_size)).size_bytes > 0:
                    unanalysed.append((header or RecordingHeader("unknown"), extent))
        return unanalysed

    def record_command(self, command: Command) -> Extent | None:
        """Record an operator command. Each run starts a new file."""
        if isinstance(command, Start):
            self.rotate_file()
            self.run_config = None
        extent = self.append_frames([encode_device_frame(command, self.create_header().instrument)])
        if isinstance(command, Start):
            self.run_config, self._has_data = command.plan, True
        return extent

    def append_frames(self, frames: Sequence[bytes]) -> Extent | None:
        """Append `frames`, of which only the last may be an END frame, and return their extent.

        Return None if the write fails, or if no file is open and the frames are only idle traffic.
        """
        kinds = set(map(get_frame_kind, frames))
        is_idle = kinds <= ({KEEP_ALIVE} if self.run_config else {KEEP_ALIVE, END})
        extent = self._write_data(b"".join(frames), may_open_file=not is_idle or bool(self.fault))
        if not kinds <= {KEEP_ALIVE, SETTINGS, END}:
            self._has_data = True
        if END in kinds:
            self.run_config = None
            self.rotate_file()
        return extent

    def _write_data(self, data: bytes, may_open_file: bool) -> Extent | None:
        self._bytes_since_check += len(data)
        is_check_due = time.monotonic() - self._last_check_s > CHECK_INTERVAL_S
        if self.fault and not is_check_due:
            return None
        try:
            if self._file_size_bytes > min(MAX_FILE_BYTES, self._budget_bytes // MIN_FILE_COUNT):
                self.close()
            if is_check_due or self._bytes_since_check > CHECK_INTERVAL_BYTES:
                self._apply_retention()
            if self._file_descriptor is None and not may_open_file:
                return None
            if os.write(self._file_descriptor or self._open_next_file(), data) < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            self.fault = Fault(FaultCode.RECORDING, format_error(error))
            self.close()
            return None
        self._file_size_bytes, self.fault = self._file_size_bytes + len(data), None
        self._last_extent = Extent(
            self._file_number, self._file_size_bytes - len(data), self._file_size_bytes
        )
        return self._last_extent

    def _open_next_file(self) -> int:
        header = replace(self.create_header(), id=generate_id(), time=format_timestamp(time.time()))
        path, self.ids[self._file_number + 1] = self._get_path(self._file_number + 1), header.id
        preamble = encode_device_frame(header, header.instrument)
        if self.run_config:
            preamble += encode_device_frame(
                Start(self.run_config, continued=True), header.instrument
            )
        self._file_descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o640)
        if os.write(self._file_descriptor, preamble) < len(preamble):
            raise OSError("the disk is full")
        self._file_number, self._file_size_bytes, self._has_data = (
            self._file_number + 1,
            len(preamble),
            bool(self.run_config),
        )
        return self._file_descriptor

    def _apply_retention(self) -> None:
        """Delete recordings until the storage budget and the free space limit are met.

        The oldest by file number go first, and those with findings last. Recordings that are not
        yet analysed are never deleted.
        """
        self._last_check_s, self._bytes_since_check = time.monotonic(), 0
        self._directory.mkdir(parents=True, exist_ok=True)
        if not os.access(self._directory, os.W_OK):
            raise OSError(f"{self._directory} is read-only")
        sizes = {}
        for number, stage, path in self._list_files():
            with suppress(FileNotFoundError):
                sizes[stage, number, path] = path.stat().st_size
        excess_bytes = sum(sizes.values()) - self._budget_bytes
        shortfall_bytes = self._storage.keep_free_mb * 1e6 - shutil.disk_usage(self._directory).free
        for (stage, _, path), size_bytes in sorted(sizes.items()):
            if stage != "waiting" and max(excess_bytes, shortfall_bytes) > 0:
                path.unlink()
                log.info("retention removed %s", path.name)
                excess_bytes, shortfall_bytes = (
                    excess_bytes - size_bytes,
                    shortfall_bytes - size_bytes,
                )
        if shortfall_bytes > 0:
            self.close()
            raise OSError(
                f"under {self._storage.keep_free_mb:g} MB are free, and nothing more can be removed"
            )

    def read(self, extent: Extent) -> bytes:
        with self._get_path(extent.number).open("rb") as file:
            file.seek(extent.start)
            return file.read(extent.stop - extent.start)

    def mark_analysed(self, end_number: int, numbers_with_findings: set[int]) -> None:
        """Rename the recordings below `end_number`, whose results are committed, as analysed."""
        for number, stage, path in self._list_files():
            if stage == "waiting" and number < end_number:
                with suppress(OSError):
                    path.rename(
                        self._get_path(
                            number, "findings" if number in numbers_with_findings else "clean"
                        )
                    )
                    numbers_with_findings.discard(number)
                    self.ids.pop(number, None)

    def is_last_extent(self, extent: Extent) -> bool:
        """Return whether the latest recording is closed and `extent` is at its end."""
        is_closed, last_extent = self._file_descriptor is None, self._last_extent
        return (
            is_closed
            and last_extent is not None
            and (last_extent.number, last_extent.stop) == (extent.number, extent.stop)
        )

    def rotate_file(self) -> None:
        """Start a new file with the next frames, unless the open file has no data yet."""
        if self._has_data:
            self.close()

    def close(self) -> None:
        if self._file_descriptor is not None:
            with suppress(OSError):
                os.close(self._file_descriptor)
        self._file_descriptor, self._file_size_bytes = None, 0
