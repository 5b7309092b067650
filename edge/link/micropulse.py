"""A parser for the binary messages of a Peak NDT MicroPulse (reference PNL1267, issue 1.02)."""

from __future__ import annotations

import codecs
from itertools import groupby

import numpy as np
from pydantic import Field

from edge.core.errors import InputError
from edge.core.messages import AScans, FrameLoss, LinkMessage
from edge.core.toml_config import FilePath, StrictModel
from edge.link.envelope import compute_envelope, scale_to_screen_height
from edge.link.profile import WheelProfile

A_SCAN, POINT, MISSED_POINT, EXTENDED, OVERLOAD = 0x1A, 0x13, 0x14, 0x2D, 0x2A
LONG_POINT, LONG_MISSED_POINT, LONG_ERROR = 0x41, 0x42, 0x43  # after EXTENDED and its length
END_OF_CYCLE, COMMAND_ERROR = 0x01, 0x06
# These include a low grass (grain noise) level and a missing interface echo.
COUPLING_FAILURE_KINDS = (0x1E, 0x25, 0x27, 0x28)
OVERTEMPERATURE_ERROR, MAX_LINE_LENGTH = 4, 1024
A_SCAN_HEADER_BYTES = 8
MAX_MESSAGE_BYTES = 1 << 20
# In these messages, the three bytes after the kind hold the total length.
_LENGTH_PREFIXED_KINDS = (A_SCAN, 0x1C, 0x1D, 0x1E, EXTENDED)
_FIXED_LENGTHS = {0x00: 1, 0x01: 2, 0x06: 2, 0x13: 5, 0x14: 5, 0x15: 18, 0x23: 32}
_FIXED_LENGTHS |= {0x24: 10, 0x25: 10, 0x26: 10, 0x27: 4, 0x28: 4, 0x29: 4}
_BIT_DEPTH_BY_FORMAT = {1: 8, 2: 10, 3: 12, 4: 16}


class MicroPulseSettings(StrictModel):
    """Settings that must agree with the set-up script."""

    script: FilePath  # sent on each connection
    first_test: int = Field(default=1, ge=1, le=2048)  # the test that is channel 0
    counts_per_step: float = 1  # location counts; negative if the location decreases
    rf: bool = False  # True if the script's AWF command selects unrectified samples

    def read_commands(self) -> bytes:
        """Return the script with each line terminated by CR, whatever its line endings are."""
        lines = self.script.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_LENGTH:
                raise InputError(
                    f"{self.script}: line {line_number} has {len(line)} characters; "
                    f"expected at most {MAX_LINE_LENGTH}"
                )
        return b"".join(line + b"\r" for line in lines)


def _parse_error_message(message: bytes) -> InputError:
    """Parse a long error message: header, error type, two-byte position and command line."""
    kind, line = message[5:6], message[8:].decode("ascii", "replace").strip("\0\r\n ")[:80]
    if kind and kind[0] == OVERTEMPERATURE_ERROR:
        return InputError("MicroPulse: overtemperature error")
    if kind and kind[0] > OVERTEMPERATURE_ERROR:
        return InputError(f"MicroPulse: hardware fault (type {kind[0]})")
    return InputError(f"MicroPulse: rejected a command of the set-up script: {line!r}")


class MicroPulseReader:
    """An incremental parser of the MicroPulse stream.

    The stream has no checksum or sync bytes, so an unknown message raises InputError, which closes
    the connection.
    """

    def __init__(self, settings: MicroPulseSettings, profile: WheelProfile) -> None:
        self._settings, self._profile = settings, profile
        self._buffer = b""
        self._step: int | None = None
        self._scans: dict[int, bytes] = {}
        self._bit_depth, self._is_uncoupled, self._location = 8, False, 0

    def __call__(self, data: bytes) -> list[LinkMessage]:
        buffer, offset = self._buffer + data, 0
        messages: list[LinkMessage] = []
        while offset < len(buffer):
            kind = buffer[offset]
            if kind in _LENGTH_PREFIXED_KINDS:
                if offset + 4 > len(buffer):
                    break
                length = int.from_bytes(buffer[offset + 1 : offset + 4], "little")
                if not 5 <= length <= MAX_MESSAGE_BYTES:
                    raise InputError(
                        f"MicroPulse: message 0x{kind:02X} has length {length}; "
                        f"expected 5 to {MAX_MESSAGE_BYTES} bytes"
                    )
            elif kind == OVERLOAD:
                if offset + 2 > len(buffer):
                    break
                if (length := buffer[offset + 1]) < 2:
                    raise InputError(
                        f"MicroPulse: message 0x2A has length {length}; expected at least 2 bytes"
                    )
            elif not (length := _FIXED_LENGTHS.get(kind, 0)):
                raise InputError(f"MicroPulse: unknown message 0x{kind:02X}")
            if offset + length > len(buffer):
                break
            if kind == A_SCAN:
                self._store_a_scan(buffer[offset : offset + length])
            else:
                messages += self._handle_message(buffer[offset : offset + length])
            offset += length
        self._buffer = buffer[offset:]
        # A coupling failure may follow a point's last A-scan, so flush only when the link is idle.
        if not data and len(self._scans) == self._profile.channels:
            messages += self._flush_scans()
        return messages

    def _store_a_scan(self, message: bytes) -> None:
        if len(message) < A_SCAN_HEADER_BYTES or message[6] & 0x1F not in _BIT_DEPTH_BY_FORMAT:
            raise InputError(
                "MicroPulse: an A-scan is not in a linear, unpacked format: use DOF 1 to 4"
            )
        test = ((message[4] | message[5] << 8) & 0x7FF) + 1
        bit_depth = _BIT_DEPTH_BY_FORMAT[message[6] & 0x1F]
        channel, profile = test - self._settings.first_test, self._profile
        if not 0 <= channel < profile.channels:
            raise InputError(
                f"MicroPulse: test {test} is not a channel of {profile.name}; check first_test"
            )
        if len(message) - A_SCAN_HEADER_BYTES != profile.samples * (1 + (bit_depth > 8)) or (
            self._scans and bit_depth != self._bit_depth
        ):
            raise InputError(
                f"MicroPulse: test {test} does not have {profile.name}'s {profile.samples} samples"
            )
        if self._step is not None:
            self._scans[channel], self._bit_depth = message[A_SCAN_HEADER_BYTES:], bit_depth

    def _handle_message(self, message: bytes) -> list[LinkMessage]:
        kind, extended_kind = message[0], message[4] if message[0] == EXTENDED else None
        if extended_kind == LONG_ERROR:
            raise _parse_error_message(message)
        if kind == COMMAND_ERROR:
            raise InputError(
                f"MicroPulse: rejected a command of the set-up script (code {message[1]})"
            )
        if kind in COUPLING_FAILURE_KINDS:
            self._is_uncoupled = True
        elif kind == END_OF_CYCLE:
            return self._flush_scans()
        elif kind == MISSED_POINT or extended_kind == LONG_MISSED_POINT:
            scans, self._step = self._flush_scans(), None
            return [*scans, FrameLoss("the MicroPulse missed an inspection point")]
        elif kind == POINT or extended_kind == LONG_POINT:
            scans, location_bytes = self._flush_scans(), 3 if kind == POINT else 4
            modulus = 1 << 8 * location_bytes
            delta = int.from_bytes(message[-location_bytes:], "little") - self._location
            self._location += (delta + modulus // 2) % modulus - modulus // 2
            self._step = round(self._location / self._settings.counts_per_step)
            return scans
        return []

    def _flush_scans(self) -> list[LinkMessage]:
        scans, self._scans = self._scans, {}
        if self._step is None or not scans:
            return []
        is_uncoupled, self._is_uncoupled = self._is_uncoupled, False
        messages: list[LinkMessage] = []
        for _, group in groupby(enumerate(sorted(scans)), lambda pair: pair[1] - pair[0]):
            channels = [channel for _, channel in group]
            samples = np.frombuffer(
                b"".join(scans[channel] for channel in channels),
                "<u2" if self._bit_depth > 8 else "u1",
            )
            samples, level_count = samples.reshape(1, len(channels), -1), 2**self._bit_depth
            if self._settings.rf:
                samples = compute_envelope(samples - np.float32(level_count / 2), level_count / 2)
            elif self._bit_depth > 8:
                samples = scale_to_screen_height(samples, level_count - 1)
            messages.append(
                AScans(self._step, channels[0], samples, "coupling" if is_uncoupled else None)
            )
        return messages
