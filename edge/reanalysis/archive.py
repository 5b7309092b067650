"""Lists the recordings in an archive, and groups the files that belong to one run."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.core.events import Landmark, RunStarted
from edge.core.messages import AScans, Echoes, RecordingHeader, Start
from edge.core.timestamps import format_timestamp
from edge.files.a31_header import read_header
from edge.files.reader import TEXT_SUFFIXES, is_a31, is_recording, read_recording

SUFFIXES = (".flawd", ".a31", ".nde")
BLOCK_BYTES = 1 << 20
# This prefix of an .a31 file identifies its run, so a truncated copy is the same run.
FINGERPRINT_BYTES = 1 << 15
MAX_HEADER_FRAMES = 10_000  # The daemon's frames come first; step data may start much later.


@dataclass(frozen=True)
class OriginalRun:
    """The journal run from which a recording was made."""

    began: RunStarted
    # Set only if the recording lacks its run configuration and marks: the position of the run's
    # first step, and the marks from the journal.
    from_mm: float | None = None
    marks: tuple[Landmark, ...] = ()


@dataclass(frozen=True)
class Recording:
    files: tuple[Path, ...]  # as passed on the command line
    fingerprint: str  # digest of the files' content
    id: str  # from the header of the first file, or else the fingerprint
    time: str  # start timestamp
    size_bytes: int
    header: RecordingHeader | None = None
    has_run_config: bool = False
    is_continued: bool = False
    is_empty: bool = False  # a daemon recording with no echo or A-scan data
    original_runs: tuple[OriginalRun, ...] = ()

    def concatenate_recording(self, continuation: Recording) -> Recording:
        return replace(
            self,
            files=self.files + continuation.files,
            fingerprint=self.fingerprint + continuation.fingerprint,
            size_bytes=self.size_bytes + continuation.size_bytes,
            is_empty=self.is_empty and continuation.is_empty,
        )


def list_recording_files(path: Path, echo_lists: bool) -> list[Path]:
    """List the recordings under `path` by name, which is chronological for a daemon's files."""
    if not path.is_dir():
        return [path]
    suffixes = SUFFIXES + TEXT_SUFFIXES if echo_lists else SUFFIXES
    paths = [
        candidate
        for candidate in sorted(path.rglob("*"))
        if candidate.suffix.lower() in suffixes
        and not candidate.name.startswith(".")
        and not candidate.is_dir()
    ]
    if not paths:
        raise InputError(f"{path}: no {', '.join(suffixes)} files are in this directory")
    return paths


def _compute_fingerprint(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()[:16]


def read_recording_metadata(path: Path) -> Recording:
    """Read a recording's metadata. The timestamp defaults to the file's modification time."""
    file_stat = path.stat()
    fingerprint = _compute_fingerprint(path)
    recording = Recording(
        (path,), fingerprint, fingerprint, format_timestamp(file_stat.st_mtime), file_stat.st_size
    )
    if is_a31(path):
        with path.open("rb") as file:
            run_id = compute_short_digest(file.read(FINGERPRINT_BYTES))
        return replace(
            recording, id=run_id, time=read_header(path).time or recording.time, has_run_config=True
        )
    if not is_recording(path):
        return recording
    for message in islice(read_recording(path), MAX_HEADER_FRAMES):
        if isinstance(message, RecordingHeader):
            time = message.time or recording.time
            recording = replace(recording, header=message, id=message.id or recording.id, time=time)
        elif isinstance(message, Start):
            recording = replace(recording, has_run_config=True, is_continued=message.continued)
        elif isinstance(message, Echoes | AScans):
            return recording
    return replace(recording, is_empty=recording.header is not None and not _has_data(path))


def _has_data(path: Path) -> bool:
    return any(isinstance(message, Echoes | AScans) for message in read_recording(path))


def _parse_file_number(path: Path) -> int | None:
    digits = re.match(r"\d+", path.name)
    return int(digits[0]) if digits else None


def _is_continued_by(previous: Recording, following: Recording) -> bool:
    previous_path, following_path = previous.files[-1], following.files[0]
    is_next = previous_path.parent == following_path.parent and (
        _parse_file_number(previous_path) or -1
    ) + 1 == _parse_file_number(following_path)
    is_same_run = bool(previous.original_runs) and previous.original_runs == following.original_runs
    profiles = [
        recording.header and recording.header.profile for recording in (previous, following)
    ]
    return is_next and (following.is_continued or is_same_run) and profiles[0] == profiles[1]


def join_recordings(recordings: Sequence[Recording]) -> Iterator[Recording]:
    """Concatenate the files of each run, and drop empty and duplicate recordings.

    A run continues in a new file after a restart, and when a file reaches its size limit.
    """
    joined_recordings: list[Recording] = []
    for recording in recordings:
        if joined_recordings and _is_continued_by(joined_recordings[-1], recording):
            joined_recordings[-1] = joined_recordings[-1].concatenate_recording(recording)
        else:
            joined_recordings.append(recording)
    first_by_fingerprint = {
        joined.fingerprint: joined for joined in reversed(joined_recordings) if not joined.is_empty
    }
    return (
        joined
        for joined in joined_recordings
        if first_by_fingerprint.get(joined.fingerprint) is joined
    )
