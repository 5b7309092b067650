"""The header of a native Avicon-31 recording. All fields are little-endian."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from edge.core.errors import InputError
from edge.core.run_config import RunConfig
from edge.core.timestamps import format_timestamp

MAGIC, HEADER_BYTES = b"RSPBRAFD", 5310
SCHEMES = (b"A31S1", b"A31S2")
PROBE_NAMES_BY_ID = {
    0x01: "N0", 0x06: "F58G", 0x07: "F58F", 0x0B: "B58G", 0x0C: "B58F",
    0x17: "F70", 0x18: "B70", 0x19: "F42", 0x1A: "B42",
}  # fmt: skip
# Byte offsets of the header fields.
_DEVICE, _DIRECTION, _STEP, _SYSTEM, _FLAGS = 10, 18, 22, 24, 25
_SECTION, _OPERATOR, _TRACK, _DATE, _START, _SWAPPED = 2968, 3098, 3228, 3236, 3246, 3279
_CHANNEL_IDS, _GATES, _TRACK_TEXT = 3288, 3320, 3495
_COUPLING_FLAG, _HAND_SCAN_FLAG = 26, 29
_KM_AND_PICKETS, PICKET_M = 0, 100
_MAX_TEXT_LENGTH = 64
_VALID_YEARS = range(2000, 2200)


@dataclass(frozen=True)
class A31Header:
    run_config: RunConfig
    time: str | None  # from the instrument's clock, which has no time zone
    step_mm: float
    probes: tuple[str | None, ...]  # by channel index; None for one that flawd does not use
    first_gate_indices: frozenset[int]  # the channel indices whose settings apply to their probes
    has_coupling: bool


def compute_chainage_m(km: int, picket: int, metre: int = 0) -> int:
    return 1000 * km + PICKET_M * (picket - 1) + metre


def decode_text(content: bytes) -> str:
    return content.decode("utf-16-le", errors="replace").strip("\0 ")


def _read_text(header: bytes, offset: int) -> str:
    (length,) = struct.unpack_from("<H", header, offset)
    return decode_text(header[offset + 2 : offset + 2 + 2 * min(length, _MAX_TEXT_LENGTH)])


def _read_timestamp(header: bytes) -> str | None:
    year, month, day, hour, minute = struct.unpack_from("<5H", header, _DATE)
    if year not in _VALID_YEARS:
        return None
    try:
        return format_timestamp(
            datetime(year, month, day, hour, minute, tzinfo=timezone.utc).timestamp()
        )
    except ValueError:
        return None


def _read_run_config(header: bytes, path: Path) -> RunConfig:
    (direction,) = struct.unpack_from("<i", header, _DIRECTION)
    (track,) = struct.unpack_from("<i", header, _TRACK)
    km, picket, metre = struct.unpack_from("<3i", header, _START)
    if direction not in (-1, 1):
        raise InputError(f"{path}: byte {_DIRECTION}: direction is {direction}; expected 1 or -1")
    has_chainage = header[_SYSTEM] == _KM_AND_PICKETS and picket >= 1
    start_km = compute_chainage_m(km, picket, metre) / 1000 if has_chainage else None
    if abs(start_km or 0) > 1e5:
        raise InputError(f"{path}: byte {_START}: start_km is {start_km}; expected -1e5 to 1e5")
    return RunConfig(
        line=_read_text(header, _SECTION),
        track=_read_text(header, _TRACK_TEXT) or str(track or ""),
        side="right" if header[_SWAPPED] else "left",
        operator=_read_text(header, _OPERATOR),
        start_km=start_km,
        direction="up" if direction > 0 else "down",
    )


def read_header(path: Path) -> A31Header:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header.startswith(MAGIC):
        raise InputError(
            f"{path}: not an Avicon recording; expected the signature {MAGIC.decode()}"
        )
    if len(header) < HEADER_BYTES:
        raise InputError(
            f"{path}: header is truncated at {len(header)} bytes; expected {HEADER_BYTES}"
        )
    if header[_FLAGS + _HAND_SCAN_FLAG]:
        raise InputError(f"{path}: a hand scan; expected a trolley run")
    if (device := header[_DEVICE : _DEVICE + len(SCHEMES[0])]) not in SCHEMES:
        raise InputError(
            f"{path}: recorded by {device.decode('ascii', 'replace')}; "
            "expected an Avicon-31 with scheme 1 or 2"
        )
    (step,) = struct.unpack_from("<H", header, _STEP)
    gates = struct.unpack_from("<16H", header, _GATES)
    return A31Header(
        run_config=_read_run_config(header, path),
        time=_read_timestamp(header),
        step_mm=step / 100,
        probes=tuple(map(PROBE_NAMES_BY_ID.get, struct.unpack_from("<16H", header, _CHANNEL_IDS))),
        first_gate_indices=frozenset(
            index for index, gate in enumerate(gates) if gate == min(gates)
        ),
        has_coupling=bool(header[_FLAGS + _COUPLING_FLAG]),
    )
