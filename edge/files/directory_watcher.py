"""A frame source that polls a directory to which a vendor's software writes B-scan images."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge.core.array_types import Pixels
from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.core.events import FileProcessed
from edge.core.faults import Fault
from edge.core.image_codec import decode_image
from edge.core.messages import FrameLoss, ImageFrame, KeepAlive, LinkMessage
from edge.files.images import get_natural_sort_key, is_image_name
from edge.link.protocol import Encoder

POLL_INTERVAL_S = 0.2
BACKPRESSURE_POLL_INTERVAL_S = 0.002  # between checks for capacity in the pipeline
UNREADABLE_TIMEOUT_S = 10.0  # an unreadable file blocks later files for this long
RECHECKS_PER_POLL = 500  # known files that each poll checks for changes, round-robin
UNREADABLE_IMAGE_REASON = "an image cannot be read yet"
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"


@dataclass(frozen=True, slots=True)
class _FileVersion:
    stamp: str
    digest: str | None


def _decode_complete_image(content: bytes) -> Pixels | None:
    """Decode `content`, or return None if it is corrupt or truncated.

    OpenCV fills the missing part of a truncated JPEG with grey, so the end marker is checked.
    """
    if content.startswith(JPEG_START) and JPEG_END not in content[-1024:]:
        return None
    try:
        return decode_image(content, "")
    except InputError:
        return None


class DirectoryWatcher:
    """Returns each image once, in natural name order, as soon as its file stops changing.

    A known file name counts as a new image only if its content has changed.
    """

    def __init__(
        self,
        directory: Path,
        processed_files: Iterable[FileProcessed],
        has_capacity: Callable[[], bool],
    ) -> None:
        self._directory, self._has_capacity, self._encoder = directory, has_capacity, Encoder()
        self._known_files = {
            event.stamp.split("/")[0]: _FileVersion(event.stamp, event.digest)
            for event in processed_files
        }
        self._recheck_queue: list[str] = []
        self._pending_files: dict[str, tuple[str, float]] = {}  # by name: (stamp, time first seen)
        self._ready_names: deque[str] = deque()
        self._last_poll_s = 0.0
        self._is_blocked = False  # an unreadable file has blocked later files
        self._last_frame: ImageFrame | None = None

    def read(self) -> Sequence[bytes] | ImageFrame:
        if time.monotonic() - self._last_poll_s > POLL_INTERVAL_S:
            self._last_poll_s = time.monotonic()
            if not self._ready_names:
                self._poll_directory()
            is_blocked, self._is_blocked = self._is_blocked, False
            messages: list[LinkMessage] = (
                [FrameLoss(UNREADABLE_IMAGE_REASON), KeepAlive()] if is_blocked else [KeepAlive()]
            )
            return list(self._encoder.encode_frames(messages))
        if self._ready_names and self._has_capacity():
            return self._load_image(self._ready_names.popleft()) or ()
        time.sleep(BACKPRESSURE_POLL_INTERVAL_S if self._ready_names else POLL_INTERVAL_S)
        return ()

    def _get_stamp(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            stat = os.stat(os.path.join(self._directory, name))
            return f"{name}/{stat.st_size}/{stat.st_mtime_ns}"
        return None

    def _poll_directory(self) -> None:
        """Queue the files that have stopped changing.

        Only new and a few known files need a stat.
        """
        names = set(os.listdir(self._directory))
        self._recheck_queue = self._recheck_queue or list(names & self._known_files.keys())
        rechecked = self._recheck_queue[-RECHECKS_PER_POLL:]
        del self._recheck_queue[-RECHECKS_PER_POLL:]
        new_names = filter(is_image_name, names - self._known_files.keys())
        previous, self._pending_files, now_s = self._pending_files, {}, time.monotonic()
        for name in {*new_names, *previous, *rechecked}:
            stamp, known_version = self._get_stamp(name), self._known_files.get(name)
            if stamp and not (known_version and known_version.stamp == stamp):
                is_stable = name in previous and previous[name][0] == stamp
                self._pending_files[name] = previous[name] if is_stable else (stamp, now_s)
        for name in sorted(self._pending_files, key=get_natural_sort_key):
            if self._pending_files[name][1] == now_s:
                break
            self._ready_names.append(name)

    def _load_image(self, name: str) -> ImageFrame | None:
        stamp, first_seen_s = self._pending_files[name]
        try:
            content = (self._directory / name).read_bytes()
        except OSError:
            content = b""
        digest, known_version = compute_short_digest(content), self._known_files.get(name)
        is_duplicate = (
            known_version is not None and known_version.digest == digest
        ) or self._is_renamed_file(digest)
        pixels = None if is_duplicate else _decode_complete_image(content)
        if (
            pixels is None
            and not is_duplicate
            and time.monotonic() - first_seen_s < UNREADABLE_TIMEOUT_S
        ):
            self._ready_names.clear()
            self._is_blocked = True
            return None
        del self._pending_files[name]
        self._known_files[name] = _FileVersion(stamp, digest)
        self._last_frame = ImageFrame(name, pixels, stamp, digest)
        return None if is_duplicate else self._last_frame

    def _is_renamed_file(self, digest: str) -> bool:
        last_frame = self._last_frame
        return (
            last_frame is not None
            and last_frame.digest == digest
            and self._get_stamp(last_frame.name) is None
        )

    def get_fault(self) -> Fault | None:
        """Return None: a second writer to a directory cannot be detected."""
        return None

    def close(self) -> None:
        """Do nothing: the watcher holds no open resources."""
