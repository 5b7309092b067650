"""A parser for a vendor's fixed-length binary frames, driven by the profile's declared layout."""

from __future__ import annotations

import binascii
import operator
import zlib
from collections.abc import Callable
from functools import reduce

import numpy as np

from edge.core.array_types import Floats, Ints, Pixels
from edge.core.errors import InputError
from edge.core.messages import Echoes, FrameLoss, LinkMessage, Session
from edge.link.profile import RailProfile
from edge.link.vendor_layout import IntegerField

MAX_JUMP_MM = 100.0  # between two frames; more than a few lost frames can explain
FRAMES_PER_BLOCK = 1024


def _compute_modbus_crc(data: bytes) -> int:
    crc = 0xFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0xA001 * (crc & 1)
    return crc


_CHECKSUMS: dict[str, Callable[[bytes], int]] = {
    "sum8": lambda data: sum(data) % 256,
    "xor8": lambda data: reduce(operator.xor, data, 0),
    "sum16": lambda data: sum(data) % 65536,
    "crc16-ccitt": lambda data: binascii.crc_hqx(data, 0xFFFF),
    "crc16-modbus": _compute_modbus_crc,
    "crc32": zlib.crc32,
}


class VendorReader:
    def __init__(self, profile: RailProfile) -> None:
        if profile.frame is None:
            raise InputError(f"instrument {profile.name}: the profile declares no [frame] layout")
        self._layout, self._sync = profile.frame, bytes.fromhex(profile.frame.sync)
        names = [channel.name for channel in profile.channels]
        slots = [slot.channel for slot in self._layout.echoes]
        if mismatched := set(slots) ^ set(names):
            raise InputError(
                f"instrument {profile.name}: frame.echoes and channels differ in {min(mismatched)}"
            )
        self._slot_channels = np.array([names.index(name) for name in slots])
        self._checksum_bytes = (
            self._layout.checksum.integer_field.size_bytes if self._layout.checksum else 0
        )
        self._buffer = b""
        self._encoder_counts: dict[int, int] = {}  # the unwrapped encoder count of each rail
        self._session_count = 0

    def __call__(self, data: bytes) -> list[LinkMessage]:
        buffer, length = self._buffer + data, self._layout.length
        # Without a checksum, only the next frame's sync bytes show that a frame is complete.
        required_bytes = length + (0 if self._layout.checksum else len(self._sync))
        messages: list[LinkMessage] = []
        valid_frames: list[bytes] = []
        offset = 0
        while offset + required_bytes <= len(buffer):
            if buffer.startswith(self._sync, offset) and self._is_valid_frame(
                buffer[offset : offset + required_bytes]
            ):
                valid_frames.append(buffer[offset : offset + length])
                offset += length
                continue
            sync_offset = buffer.find(self._sync, offset + 1)
            if valid_frames or not messages:
                messages += [
                    *self._decode_frames(valid_frames),
                    FrameLoss("skipped bytes that are not a valid frame"),
                ]
            valid_frames, offset = (
                [],
                sync_offset if sync_offset >= 0 else max(offset + 1, len(buffer) - len(self._sync)),
            )
        self._buffer = buffer[offset:]
        return [*messages, *self._decode_frames(valid_frames)]

    def _is_valid_frame(self, frame: bytes) -> bool:
        checksum = self._layout.checksum
        if checksum is None:
            return frame.endswith(self._sync)
        stored = frame[checksum.at : checksum.at + self._checksum_bytes]
        computed = _CHECKSUMS[checksum.kind](frame[checksum.first : checksum.at])
        return computed == int.from_bytes(stored, self._layout.byte_order)

    def _read_integers(self, frames: Pixels, field: IntegerField) -> Ints:
        byte_weights = 256 ** np.arange(field.size_bytes, dtype=np.int64)
        byte_weights = byte_weights if self._layout.byte_order == "little" else byte_weights[::-1]
        raw: Ints = frames[:, field.at : field.at + field.size_bytes] @ byte_weights
        if field.mask:
            raw = (raw & field.mask) // (field.mask & -field.mask)
        if field.type.startswith("i"):
            raw = raw - (raw >> (field.bit_count - 1) << field.bit_count)
        return raw

    def _read_scaled_values(
        self, frames: Pixels, field: IntegerField | None, default: float
    ) -> Floats:
        if field is None:
            return np.full(len(frames), default)
        return self._read_integers(frames, field) * field.scale + field.add

    def _decode_frames(self, valid_frames: list[bytes]) -> list[LinkMessage]:
        """Decode validated frames, starting a new session at each jump of the position counter.

        The stream does not signal an instrument restart, so the odometry decides what a jump means.
        """
        frames = np.frombuffer(b"".join(valid_frames), np.uint8).reshape(-1, self._layout.length)
        messages: list[LinkMessage] = []
        while len(frames):
            block = frames[:FRAMES_PER_BLOCK]
            rails = self._read_scaled_values(block, self._layout.rail, 0).astype(int)
            jump_index = self._find_first_jump(block, rails)
            block, rails, frames = (
                block[:jump_index],
                rails[:jump_index],
                frames[len(block[:jump_index]) :],
            )
            messages += [
                self._decode_rail(block[rails == rail], rail) for rail in (0, 1) if rail in rails
            ]
            if jump_index is not None:
                self._encoder_counts.clear()
                self._session_count += 1
                messages.append(Session(self._session_count, is_from_start=True))
        return messages

    def _compute_increments(self, frames: Pixels, rail: int) -> tuple[int, Ints]:
        """Return the count before `frames`, and each frame's increment with wraparound removed."""
        counter = self._layout.position_mm
        raw, modulus = self._read_integers(frames, counter), 1 << counter.bit_count
        previous_count = self._encoder_counts.get(rail, int(raw[0]))
        return previous_count, (
            np.diff(raw, prepend=previous_count) + modulus // 2
        ) % modulus - modulus // 2

    def _find_first_jump(self, frames: Pixels, rails: Ints) -> int | None:
        jump_indices: list[int] = []
        for rail in (rail for rail in (0, 1) if rail in rails):
            rail_indices = np.flatnonzero(rails == rail)
            increments_mm = (
                self._compute_increments(frames[rail_indices], rail)[1]
                * self._layout.position_mm.scale
            )
            jump_indices += rail_indices[abs(increments_mm) > MAX_JUMP_MM][:1].tolist()
        return min(jump_indices, default=None)

    def _decode_rail(self, frames: Pixels, rail: int) -> Echoes:
        counter, slots = self._layout.position_mm, self._layout.echoes
        previous_count, increments = self._compute_increments(frames, rail)
        counts = previous_count + increments.cumsum()
        self._encoder_counts[rail] = int(counts[-1])
        has_echo = np.stack(
            [self._read_integers(frames, slot.time_us) != slot.empty for slot in slots], 1
        )
        time_us = np.stack([self._read_scaled_values(frames, slot.time_us, 0) for slot in slots], 1)
        amplitude_db = np.stack(
            [self._read_scaled_values(frames, slot.amplitude_db, np.nan) for slot in slots], 1
        )
        step, slot = np.nonzero(has_echo)
        position_mm = counts * counter.scale + counter.add
        return Echoes(
            position_mm,
            step,
            self._slot_channels[slot],
            time_us[has_echo],
            amplitude_db[has_echo],
            rail,
        )
