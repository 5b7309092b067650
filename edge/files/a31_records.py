"""The record types of an Avicon-31 recording: their sizes, and the parsing of marks."""

from __future__ import annotations

import struct

from edge.core.messages import MAX_CHAINAGE_M, GnssFix, Mark
from edge.files.a31_header import compute_chainage_m, decode_text

ECHO_KIND_COUNT = 0x80  # every kind below this value is an echo record
SHORT_POSITION, POSITION, END = 0xF2, 0xF3, 0xFF
SENSITIVITY, ATTENUATOR, COUPLING, SPEED = 0x90, 0x91, 0xBC, 0xAA
POST, TURNOUT, FLAW_MARK, NOTE, OTHER_POST = 0xA0, 0xA1, 0xA2, 0xA3, 0xA7
TURNOUT_BEGINS, TURNOUT_ENDS, GNSS_FIX_KINDS = 0xB6, 0xB7, (0xC0, 0xC3)
SETTING_KINDS = frozenset((SENSITIVITY, ATTENUATOR, COUPLING, SPEED))
MARK_KINDS = (
    POST,
    TURNOUT,
    FLAW_MARK,
    NOTE,
    OTHER_POST,
    TURNOUT_BEGINS,
    TURNOUT_ENDS,
    *GNSS_FIX_KINDS,
)
HANDLED_KINDS = SETTING_KINDS.union(MARK_KINDS)
END_RECORD_BYTES, MAX_MARK_LENGTH = 14, 200

# The number of bytes that follow the kind byte.
_FIXED_BODY_BYTES = {
    **dict.fromkeys((0x9B, 0xA4, 0xA5, TURNOUT_BEGINS, TURNOUT_ENDS), 0),
    **dict.fromkeys(range(0x90, 0x96), 3),
    **dict.fromkeys((0xB3, 0xB5, 0xB8, SPEED), 5),
    **dict.fromkeys((0xAC, 0xBB, 0xC1), 9),
    SHORT_POSITION: 1, POSITION: 4, COUPLING: 1, POST: 144, OTHER_POST: 136,
    0x96: 7, 0x9C: 4, 0xA6: 2, 0xA8: 1, 0xA9: 24, 0xAB: 129, 0xAF: 15, 0xB0: 2, 0xB1: 182,
    0xB2: 8, 0xB4: 246, 0xB9: 128, 0xBA: 2048, 0xC0: 8, 0xC3: 12, 0xC4: 2015, 0xC5: 6, 0xF0: 4,
}  # fmt: skip
# (struct format up to the item count, bytes per item, extra bytes)
_VARIABLE_LAYOUTS = {
    TURNOUT: ("<B", 2, 0), NOTE: ("<B", 2, 0), FLAW_MARK: ("<B", 2, 1),
    0x82: ("<I", 1, 7), 0xAD: ("<I", 1, 0), 0xBE: ("<I", 1, 0), 0xC6: ("<I", 1, 1),
    0xC8: ("<I", 1, 1), 0xC7: ("<H", 1, 1), 0xBD: ("<B", 1, 1), 0xBF: ("<B", 3, 0),
    0xAE: ("<B", 2, 10), 0xC2: ("<xI", 1, 0),
}  # fmt: skip
# An echo record has the kind byte, one delay byte per echo and one 4-bit level per echo.
ECHO_RECORD_BYTES = [
    1 + count + (count + 1) // 2 for kind in range(ECHO_KIND_COUNT) for count in [kind % 4 + 1]
]


def get_record_size(data: memoryview, offset: int) -> int | None:
    """Return the size in bytes of the non-echo record at `offset`, or None for an unknown kind.

    Raises struct.error if the record is truncated.
    """
    if (kind := data[offset]) in _FIXED_BODY_BYTES:
        return 1 + _FIXED_BODY_BYTES[kind]
    if kind not in _VARIABLE_LAYOUTS:
        return None
    layout, item_bytes, extra_bytes = _VARIABLE_LAYOUTS[kind]
    (count,) = struct.unpack_from(layout, data, offset + 1)
    return 1 + struct.calcsize(layout) + item_bytes * int(count) + extra_bytes


def _parse_post(body: bytes) -> Mark:
    """Parse a post. It is at the start of the higher of its two pickets, in either direction."""
    km_before, km_after, picket_before, picket_after = struct.unpack_from("<4i", body)
    km, picket = max((km_before, picket_before), (km_after, picket_after))
    chainage_m = compute_chainage_m(km, picket)
    is_valid = picket >= 1 and abs(chainage_m) < MAX_CHAINAGE_M
    return Mark(f"Post km {km} picket {picket}", chainage_m if is_valid else None, force=True)


def _format_flaw_mark(body: bytes, swapped: bool) -> str:
    sides = ("right", "left") if swapped else ("left", "right")
    side_text = f", {sides[body[1] - 1]} rail" if body[1] in (1, 2) else ""
    return f"Operator's flaw mark{side_text}: {decode_text(body[2:])}"


def parse_mark(kind: int, body: bytes, swapped: bool) -> Mark | GnssFix | None:
    """Parse a mark or a GNSS fix. `body` is the record without its kind byte."""
    if kind in GNSS_FIX_KINDS:
        latitude, longitude = (round(degrees, 7) for degrees in struct.unpack_from("<2f", body))
        is_valid = abs(latitude) <= 90 and abs(longitude) <= 180 and bool(latitude or longitude)
        return GnssFix(latitude, longitude) if is_valid else None
    if kind == POST:
        return _parse_post(body)
    if kind == OTHER_POST:
        text = "Post {} + {}".format(*struct.unpack_from("<2i", body))
    elif kind == FLAW_MARK:
        text = _format_flaw_mark(body, swapped)
    elif kind in (TURNOUT, NOTE):
        text = ("Turnout " if kind == TURNOUT else "") + decode_text(body[1:])
    elif kind in (TURNOUT_BEGINS, TURNOUT_ENDS):
        text = "Turnout begins" if kind == TURNOUT_BEGINS else "Turnout ends"
    else:
        return None
    return Mark(text[:MAX_MARK_LENGTH]) if text else None
