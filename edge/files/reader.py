"""Reading of recordings, echo lists and captures of a vendor's frames as messages."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from edge.core.errors import InputError
from edge.core.messages import (
    AScans,
    Echoes,
    FrameLoss,
    InstrumentSettings,
    LinkMessage,
    RecordingHeader,
)
from edge.files import a31_header
from edge.files.a31 import read_a31
from edge.files.echo_csv import read_echo_list
from edge.link.profile import (
    Profile,
    RailProfile,
    list_built_in_profiles,
    load_profile,
    parse_recorded_profile,
)
from edge.link.protocol import MAGIC, Decoder, Framer, decode_stream
from edge.link.vendor import VendorReader

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_HEADER_CHUNKS = 2


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, 1 << 18), b"")


def read_recording(path: Path) -> Iterator[LinkMessage]:
    return decode_stream(read_chunks(path))


def read_recording_header(path: Path) -> tuple[RecordingHeader | None, int]:
    """Return a recording's header and the length of its frame in bytes, or (None, 0)."""
    framer = Framer()
    for chunk in islice(read_chunks(path), MAX_HEADER_CHUNKS):
        for frame in framer(chunk):
            message = Decoder()(frame)[-1]
            if isinstance(message, InstrumentSettings):
                message = RecordingHeader(message.instrument)
            return (message, len(frame)) if isinstance(message, RecordingHeader) else (None, 0)
    return None, 0


def _require_steps(path: Path, messages: Iterator[LinkMessage]) -> Iterator[LinkMessage]:
    """Yield `messages`, and raise InputError at the end if none of them has steps.

    A RecordingHeader is converted to InstrumentSettings, because the caller has chosen the profile.
    """
    has_steps, loss_detail = False, ""
    for message in messages:
        if isinstance(message, Echoes | AScans):
            has_steps = True
        elif isinstance(message, FrameLoss):
            loss_detail = f" ({message.reason})"
        yield (
            InstrumentSettings(message.instrument)
            if isinstance(message, RecordingHeader)
            else message
        )
    if not has_steps:
        raise InputError(f"{path}: it holds no steps{loss_detail}")


def _read_recorded_profile(path: Path) -> Profile:
    """Return the profile in the recording's header, or the built-in one that it names."""
    for message in islice(read_recording(path), 4):
        if isinstance(message, RecordingHeader) and message.profile:
            return parse_recorded_profile(message.profile, path)
        if isinstance(message, InstrumentSettings):
            if message.instrument.lower() in list_built_in_profiles():
                return load_profile(message.instrument)
            break
    raise InputError(f"{path}: no recording that names a built-in instrument: give --instrument")


def _has_format(path: Path, suffix: str, magic: bytes) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == suffix or file.read(len(magic)) == magic


def is_recording(path: Path) -> bool:
    return _has_format(path, ".flawd", MAGIC)


def is_a31(path: Path) -> bool:
    return _has_format(path, ".a31", a31_header.MAGIC)


def read_file(
    path: Path, profile: Profile | None, *continuation_paths: Path, merge_echoes: bool = True
) -> tuple[Profile, Iterator[LinkMessage]]:
    """Return the profile and the messages of a file in any supported format.

    A recording may continue in `continuation_paths`. Without `merge_echoes`, each of its frames is
    one message.
    """
    if is_recording(path):
        messages = decode_stream(
            chain.from_iterable(map(read_chunks, (path, *continuation_paths))), merge_echoes
        )
        return profile or _read_recorded_profile(path), _require_steps(path, messages)
    if is_a31(path):
        a31_profile, messages = read_a31(path, profile)
        return a31_profile, _require_steps(path, messages)
    if not isinstance(profile, RailProfile):
        raise InputError(
            f"{path}: not a flawd recording; "
            "for an echo list, select a rail profile with --instrument"
        )
    if profile.frame and path.suffix.lower() not in TEXT_SUFFIXES:
        captured = chain.from_iterable(map(VendorReader(profile), read_chunks(path)))
        return profile, _require_steps(path, captured)
    return profile, _require_steps(path, read_echo_list(path, profile))
