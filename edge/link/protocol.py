"""The flawd link protocol, version 1. docs/link.md specifies the byte layout."""

from __future__ import annotations

import json
import secrets
import struct
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict
from functools import cache
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from edge.core.messages import (
    AScans,
    Command,
    Echoes,
    End,
    FrameLoss,
    GnssFix,
    InstrumentMessage,
    InstrumentSettings,
    KeepAlive,
    LinkMessage,
    Mark,
    QualityFlag,
    RecordingHeader,
    Session,
    Start,
)
from edge.link.echo_payload import (
    MAX_POSITION_UM,
    OFFSET_BYTES,
    PAYLOAD_HEADER,
    pack_echoes,
    parse_echoes,
)
from edge.link.envelope import compute_envelope

MAGIC, VERSION = b"FLWD", 1
MAX_PAYLOAD_BYTES = 4 << 20
MAX_TEXT_BYTES = 4096
# Frames further apart are not merged, so that their order survives a jump or a lagging rail.
MAX_MERGE_DISTANCE_UM = 1_000_000
# A sequence number up to this far behind is a duplicate. An older one indicates a restart.
DUPLICATE_WINDOW_FRAMES = 4096

DEVICE_SESSION = 0x58424C46  # "FLBX": the unnumbered frames that the device adds to a recording

KEEP_ALIVE, SETTINGS, ECHOES, A_SCANS, MARK, END = range(1, 7)
# magic, version, kind, rail, quality code, session, sequence number, payload length
_HEADER = struct.Struct("<4sBBBBIII")
_KIND_OFFSET, _RAIL_OFFSET = 5, 6
_CRC = struct.Struct("<I")
HEADER_BYTES = _HEADER.size + _CRC.size
_HEADER_AND_ORIGIN = struct.Struct(_HEADER.format + "4xq")
# first step, step count, first channel, channel count, sample count, sample format
_A_SCAN_HEADER = struct.Struct("<qHHHHB")
_QUALITY_FLAGS: tuple[QualityFlag | None, ...] = (None, "coupling", "overspeed", "encoder")
_CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any data that is followed by its own CRC-32
_get_type_adapter = cache(TypeAdapter)


def _parse_a_scans(payload: memoryview, quality_flag: QualityFlag | None) -> AScans:
    first_step, step_count, first_channel, channel_count, sample_count, sample_format = (
        _A_SCAN_HEADER.unpack_from(payload)
    )
    if (
        sample_format > 1
        or not step_count * channel_count * sample_count
        or abs(first_step) > MAX_POSITION_UM
    ):
        raise ValueError(
            f"A-scan header is out of range: sample_format={sample_format}, "
            f"shape={(step_count, channel_count, sample_count)}, first_step={first_step}"
        )
    data = np.frombuffer(payload, ("u1", "<i2")[sample_format], offset=_A_SCAN_HEADER.size)
    data = data.reshape(step_count, channel_count, sample_count)
    return AScans(
        first_step,
        first_channel,
        compute_envelope(data, 32767) if sample_format else data,
        quality_flag,
    )


def _parse_instrument_payload(
    kind: int, rail: int, quality_code: int, payload: memoryview
) -> InstrumentMessage:
    if quality_code >= len(_QUALITY_FLAGS):
        raise ValueError(f"quality code is {quality_code}; expected 0 to {len(_QUALITY_FLAGS) - 1}")
    if kind == ECHOES:
        return parse_echoes([bytes(payload)], rail, _QUALITY_FLAGS[quality_code])
    if kind == A_SCANS:
        return _parse_a_scans(payload, _QUALITY_FLAGS[quality_code])
    if kind in (SETTINGS, MARK) and len(payload) <= MAX_TEXT_BYTES:
        message: InstrumentMessage = _get_type_adapter(
            Mark if kind == MARK else InstrumentSettings
        ).validate_json(bytes(payload))
        return message
    if kind in (KEEP_ALIVE, END):
        return End() if kind == END else KeepAlive()
    raise ValueError(f"frame kind {kind} is unknown, or its text exceeds {MAX_TEXT_BYTES} bytes")


def _parse_device_payload(kind: int, payload: bytes) -> RecordingHeader | Command:
    fields = json.loads(payload)
    if not isinstance(fields, dict):
        raise ValueError("device frame payload is not a JSON object")
    message_type = {MARK: Mark, END: End}.get(kind, Start if "plan" in fields else RecordingHeader)
    message: RecordingHeader | Command = _get_type_adapter(message_type).validate_python(fields)
    return message


def _pack_frame(
    kind: int,
    payload: bytes,
    session: int,
    sequence_number: int,
    rail: int = 0,
    quality_code: int = 0,
) -> bytes:
    header = _HEADER.pack(
        MAGIC, VERSION, kind, rail, quality_code, session, sequence_number, len(payload)
    )
    crcs = _CRC.pack(zlib.crc32(header)), _CRC.pack(zlib.crc32(payload))
    return b"".join((header, crcs[0], payload, crcs[1]))


def encode_device_frame(message: RecordingHeader | Command, instrument: str) -> bytes:
    """Encode a frame that the device adds to a recording. A header or start is a SETTINGS frame."""
    kind = {Mark: MARK, End: END}.get(type(message), SETTINGS)
    message_type: type = type(message)
    fields = _get_type_adapter(message_type).dump_python(
        message, mode="json", exclude_defaults=True
    )
    if kind == SETTINGS:
        fields["instrument"] = instrument
    return _pack_frame(kind, json.dumps(fields).encode(), DEVICE_SESSION, 0)


class Encoder:
    """Encodes messages into frames, as an instrument does."""

    def __init__(self, session: int | None = None) -> None:
        self._session = secrets.randbits(32) if session is None else session
        self._sequence_number = -1

    def __call__(self, message: LinkMessage) -> bytes:
        """Encode `message`.

        A FrameLoss only skips a sequence number, which the receiver detects.
        """
        if isinstance(message, Start | RecordingHeader | GnssFix):
            return b""
        if isinstance(message, Session):
            self._session, self._sequence_number = secrets.randbits(32), -1
            return b""
        self._sequence_number = (self._sequence_number + 1) % 2**32
        match message:
            case FrameLoss():
                return b""
            case Echoes():
                return self._encode_frame(
                    ECHOES, pack_echoes(message), message.rail, message.quality_flag
                )
            case AScans():
                step_count, channel_count, sample_count = message.samples.shape
                sizes = (step_count, message.first_channel, channel_count, sample_count)
                header = _A_SCAN_HEADER.pack(message.first_step, *sizes, 0)
                return self._encode_frame(
                    A_SCANS, header + message.samples.tobytes(), 0, message.quality_flag
                )
            case InstrumentSettings() | Mark():
                kind = MARK if isinstance(message, Mark) else SETTINGS
                fields = {key: value for key, value in asdict(message).items() if value is not None}
                return self._encode_frame(kind, json.dumps(fields).encode())
            case _:
                return self._encode_frame(END if isinstance(message, End) else KEEP_ALIVE, b"")

    def _encode_frame(
        self, kind: int, payload: bytes, rail: int = 0, quality_flag: QualityFlag | None = None
    ) -> bytes:
        return _pack_frame(
            kind,
            payload,
            self._session,
            self._sequence_number,
            rail,
            _QUALITY_FLAGS.index(quality_flag),
        )

    def encode_frames(self, messages: Iterable[LinkMessage]) -> list[bytes]:
        return [frame for message in messages if (frame := self(message))]


class Framer:
    """Splits a byte stream, which may be corrupt, into complete frames with valid checksums."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def __call__(self, data: bytes) -> list[bytes]:
        buffer = self._buffer
        buffer += data
        frames, offset = [], 0
        # Slices are copied: a memoryview that a profiler retains would prevent resizing the buffer.
        while (frame_start := buffer.find(MAGIC, offset)) >= 0:
            payload_start = frame_start + HEADER_BYTES
            if payload_start > len(buffer):
                break
            length = _HEADER.unpack_from(buffer, frame_start)[-1]
            if length <= MAX_PAYLOAD_BYTES and _has_valid_crc(buffer[frame_start:payload_start]):
                if (frame_end := payload_start + length + _CRC.size) > len(buffer):
                    break
                if _has_valid_crc(buffer[payload_start:frame_end]):
                    frames.append(bytes(buffer[frame_start:frame_end]))
                    offset = frame_end
                    continue
            offset = frame_start + 1
        consumed_bytes = (
            frame_start if frame_start >= 0 else max(offset, len(buffer) - len(MAGIC) + 1)
        )
        del buffer[:consumed_bytes]
        return frames

    @property
    def pending_bytes(self) -> int:
        return len(self._buffer)

    def drain(self) -> list[bytes]:
        """Discard a truncated frame, and return the complete frames that follow its header."""
        frames = []
        while self._buffer:
            del self._buffer[0]
            frames += self(b"")
        return frames


def _has_valid_crc(data: bytearray) -> bool:
    return zlib.crc32(data) == _CRC_RESIDUE


def _is_within_merge_distance(origin_um: int, others_um: Collection[int]) -> bool:
    return (
        max(others_um) - MAX_MERGE_DISTANCE_UM
        <= origin_um
        <= min(others_um) + MAX_MERGE_DISTANCE_UM
    )


def get_frame_kind(frame: bytes) -> int:
    return frame[_KIND_OFFSET]


class FramePosition(NamedTuple):
    session: int
    rail: int
    count_mm: float  # the position of the first step
    last_mm: float


def get_frame_position(frame: bytes) -> FramePosition | None:
    """Return an echo frame's position without decoding its echoes, or None for other frames."""
    _, version, kind, rail, _, session, _, length = _HEADER.unpack_from(frame)
    if (version, kind) != (VERSION, ECHOES) or length < PAYLOAD_HEADER.size:
        return None
    origin_um, step_count, _ = PAYLOAD_HEADER.unpack_from(frame, HEADER_BYTES)
    last_offset = HEADER_BYTES + PAYLOAD_HEADER.size + OFFSET_BYTES * (step_count - 1)
    last_um = origin_um + int.from_bytes(
        frame[last_offset : last_offset + OFFSET_BYTES], "little", signed=True
    )
    return FramePosition(session, rail, origin_um / 1000, last_um / 1000)


def decode_frame_echoes(frame: bytes) -> list[Echoes]:
    return [message for message in Decoder()(frame) if isinstance(message, Echoes)]


def is_device_frame(frame: bytes) -> bool:
    """Return whether a device wrote `frame`, rather than an instrument."""
    return int.from_bytes(frame[8:12], "little") == DEVICE_SESSION


class Decoder:
    """Decodes frames into messages. Duplicates are dropped, and a gap becomes a FrameLoss."""

    def __init__(self) -> None:
        self._session: int | None = None
        self._expected_number = 0
        self.valid_frame_count = 0

    def __call__(self, frame: bytes) -> list[LinkMessage]:
        _, version, kind, rail, quality_code, session, sequence_number, _ = _HEADER.unpack_from(
            frame
        )
        if version != VERSION:
            return [FrameLoss(f"a frame has link version {version}; expected {VERSION}")]
        messages: list[LinkMessage] = []
        if session != DEVICE_SESSION:
            if session != self._session:
                messages.append(Session(session, is_from_start=sequence_number <= 1))
            elif 0 < (self._expected_number - sequence_number) % 2**32 <= DUPLICATE_WINDOW_FRAMES:
                return []
            elif sequence_number != self._expected_number:
                messages.append(FrameLoss(f"frames before number {sequence_number} are missing"))
            self._session, self._expected_number = session, (sequence_number + 1) % 2**32
        try:
            if session == DEVICE_SESSION:
                messages.append(_parse_device_payload(kind, frame[HEADER_BYTES : -_CRC.size]))
            else:
                payload = memoryview(frame)[HEADER_BYTES : -_CRC.size]
                messages.append(_parse_instrument_payload(kind, rail, quality_code, payload))
            self.valid_frame_count += not isinstance(messages[-1], RecordingHeader)
        except (ValueError, RecursionError, struct.error) as error:
            messages.append(
                FrameLoss(f"frame {sequence_number} is malformed: {str(error).splitlines()[0]}")
            )
        return messages

    def decode_frames(self, frames: Iterable[bytes]) -> list[LinkMessage]:
        return [message for frame in frames for message in self(frame)]

    def decode_merged(self, frames: Iterable[bytes]) -> list[LinkMessage]:
        """Decode like `decode_frames`, but merge consecutive echo frames into one block per rail.

        Only frames without a quality flag are merged. This is faster than decoding each frame.
        """
        messages: list[LinkMessage] = []
        batch: list[bytes] = []
        last_origins_um: dict[int, int] = {}  # by rail
        for frame in frames:
            origin_um = self._get_mergeable_origin_um(frame, len(batch))
            if batch and (
                origin_um is None
                or not _is_within_merge_distance(origin_um, last_origins_um.values())
            ):
                messages += self._decode_batch(batch)
                batch, last_origins_um = [], {}
            if origin_um is None:
                messages += self(frame)
            else:
                batch.append(frame)
                last_origins_um[frame[_RAIL_OFFSET]] = origin_um
        return messages + self._decode_batch(batch)

    def _get_mergeable_origin_um(self, frame: bytes, pending_count: int) -> int | None:
        """Return the origin of an unflagged, in-sequence echo frame, or None for other frames.

        `pending_count` is the number of preceding frames that have not been decoded yet.
        """
        if len(frame) < _HEADER_AND_ORIGIN.size:
            return None
        _, version, kind, _, quality_code, session, sequence_number, _, origin_um = (
            _HEADER_AND_ORIGIN.unpack_from(frame)
        )
        in_sequence = (
            session == self._session and sequence_number == self._expected_number + pending_count
        )
        is_unflagged_echo = version == VERSION and kind == ECHOES and not quality_code
        return origin_um if in_sequence and is_unflagged_echo else None

    def _decode_batch(self, batch: list[bytes]) -> list[LinkMessage]:
        payloads_by_rail: dict[int, list[bytes]] = defaultdict(list)
        for frame in batch:
            payloads_by_rail[frame[_RAIL_OFFSET]].append(frame[HEADER_BYTES : -_CRC.size])
        try:
            blocks: list[LinkMessage] = [
                parse_echoes(payloads, rail, None) for rail, payloads in payloads_by_rail.items()
            ]
        except (ValueError, struct.error):  # decode frame by frame, to find the malformed one
            return self.decode_frames(batch)
        self._expected_number = (self._expected_number + len(batch)) % 2**32
        self.valid_frame_count += len(batch)
        return blocks


def decode_stream(chunks: Iterable[bytes], merge_echoes: bool = False) -> Iterator[LinkMessage]:
    """Decode a finite stream. A truncated stream yields every message before the truncation."""
    framer, decode = Framer(), Decoder().decode_merged if merge_echoes else Decoder().decode_frames
    for chunk in chunks:
        yield from decode(framer(chunk))
    yield from decode(framer.drain())
