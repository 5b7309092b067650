"""A reader that converts native Avicon-31 recordings into the messages of a two-rail run."""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from edge.core.array_types import Floats, Pixels
from edge.core.errors import InputError, convert_validation_error
from edge.core.gain_compensation import compensate_gain
from edge.core.messages import Echoes, FrameLoss, LinkMessage, QualityFlag, Start
from edge.files import a31_header, a31_records
from edge.files.a31_header import A31Header
from edge.link.profile import Profile, RailProfile, load_profile

STEPS_PER_BLOCK = 2048
DB_PER_LEVEL, EVALUATION_LEVEL = 2, 6
MIN_AMPLITUDE_DB = -6  # the lowest in the training data; the instrument can record from -12 dB
NORMAL_TICKS_PER_US = 3
UNUSED_CHANNEL = -1
log = logging.getLogger(__name__)


def _resolve_profile(path: Path, header: A31Header, override: Profile | None) -> RailProfile:
    """Combine the file's step length with the geometry of `override` or the built-in profile."""
    profile = override or load_profile("avicon31")
    names = (
        {channel.name.upper() for channel in profile.channels} if profile.task == "rail" else set()
    )
    if missing := [name for name in a31_header.PROBE_NAMES_BY_ID.values() if name not in names]:
        raise InputError(f"{path}: the instrument {profile.name} has no probe {missing[0]}")
    if "N0" not in header.probes:
        raise InputError(f"{path}: the header lists no 0° channel")
    try:
        return RailProfile.model_validate(profile.model_dump() | {"step_mm": header.step_mm})
    except ValidationError as error:
        raise convert_validation_error(path, error) from error


class _InstrumentState:
    """The gain, coupling and speed state that the recording has reported so far."""

    def __init__(self, header: A31Header, channels: list[int]) -> None:
        self._header, self._channels = header, channels
        self._current_db: dict[tuple[int, int, int], int] = {}  # by side, channel index and kind
        self._baseline_db: dict[tuple[int, int, int], int] = {}
        self._uncoupled_probes: set[tuple[int, int]] = set()
        self._is_overspeed = False

    def apply_record(self, kind: int, body: bytes, has_moved: bool) -> None:
        """Apply a settings record. The gain at which the trolley starts moving is the baseline."""
        if kind in (a31_records.SENSITIVITY, a31_records.ATTENUATOR):
            side, index, value_db = struct.unpack(
                "<BBb" if kind == a31_records.SENSITIVITY else "<3B", body
            )
            self._current_db[side, index, kind] = value_db
            if not has_moved or (side, index, kind) not in self._baseline_db:
                self._baseline_db[side, index, kind] = value_db
        elif kind == a31_records.SPEED:
            self._is_overspeed = bool(body[-1])
        elif self._header.has_coupling:
            probe = body[0] >> 6 & 1, body[0] >> 2 & 15
            if body[0] >> 7 or self._channels[probe[1]] == UNUSED_CHANNEL:
                self._uncoupled_probes.discard(probe)
            else:
                self._uncoupled_probes.add(probe)

    def get_quality_flag(self, side: int) -> QualityFlag | None:
        if any(probe_side == side for probe_side, _ in self._uncoupled_probes):
            return "coupling"
        return "overspeed" if self._is_overspeed else None

    def compute_gain_drop_db(self, side: int, channel_count: int) -> Floats:
        """Return the gain drop of each channel.

        Gain is the attenuator zero plus the sensitivity.
        """
        drop_by_index_db = np.zeros(len(self._channels))
        for key, value_db in self._current_db.items():
            if key[0] == side and key[1] in self._header.first_gate_indices:
                drop_by_index_db[key[1]] += self._baseline_db[key] - value_db
        gain_drop_db = np.zeros(channel_count + 1)  # the last element collects UNUSED_CHANNEL
        np.maximum.at(gain_drop_db, self._channels, drop_by_index_db)
        return gain_drop_db[:channel_count]


class _A31Reader:
    def __init__(self, path: Path, header: A31Header, profile: RailProfile) -> None:
        self._path, self._header, self._profile = path, header, profile
        self._bytes: Pixels = np.memmap(path, np.uint8, "r").view(np.ndarray)
        indices_by_name = {
            channel.name.upper(): index for index, channel in enumerate(profile.channels)
        }
        self._channels = [indices_by_name.get(name or "", UNUSED_CHANNEL) for name in header.probes]
        self._state = _InstrumentState(header, self._channels)
        self._encoder_counts: list[int] = []  # for each step of this block
        self._first_records: list[int] = []  # the index of each step's first echo record
        self._record_offsets: list[int] = []  # the file offsets of the echo records
        # Non-echo records at the latest step. They take effect from the next step.
        self._pending_records: list[tuple[int, bytes]] = []
        self._has_moved = False

    def _decode_block(self) -> Iterator[Echoes]:
        offsets = np.array(self._record_offsets, np.int64)
        kind = self._bytes[offsets].astype(np.int64)
        echo_counts = kind % 4 + 1
        record_index = np.repeat(np.arange(len(offsets)), echo_counts)
        echo_index = np.arange(len(record_index)) - np.repeat(
            echo_counts.cumsum() - echo_counts, echo_counts
        )
        ticks = self._bytes[offsets[record_index] + 1 + echo_index]
        packed_levels = self._bytes[
            offsets[record_index] + 1 + echo_counts[record_index] + echo_index // 2
        ]
        level = np.where(echo_index % 2, packed_levels & 15, packed_levels >> 4).astype(float)
        amplitude_db = DB_PER_LEVEL * (level - EVALUATION_LEVEL)
        channel = np.take(self._channels, kind[record_index] >> 2 & 15)
        time_us = ticks / np.where(
            channel == self._profile.normal_channel_index, NORMAL_TICKS_PER_US, 1
        )
        step = np.searchsorted(self._first_records, record_index, "right") - 1
        position_mm = np.round(np.array(self._encoder_counts) * self._header.step_mm, 3)
        for side in (0, 1):
            mask = (kind[record_index] >> 6 == side) & (channel != UNUSED_CHANNEL)
            echoes = Echoes(
                position_mm, step[mask], channel[mask], time_us[mask], amplitude_db[mask], side
            )
            echoes = replace(echoes, quality_flag=self._state.get_quality_flag(side))
            gain_drop_db = self._state.compute_gain_drop_db(side, len(self._profile.channels))
            yield _drop_weak_echoes(compensate_gain(echoes, gain_drop_db, graded=True))

    def _flush_block(self) -> Iterator[LinkMessage]:
        """Yield the buffered steps, then process the records that followed the last of them."""
        pending_records, self._pending_records = self._pending_records, []
        if self._encoder_counts:
            yield from self._decode_block()
        for kind, body in pending_records:
            if kind in a31_records.SETTING_KINDS:
                self._state.apply_record(kind, body, self._has_moved)
            elif not self._encoder_counts:  # a mark needs a step for its position
                self._pending_records.append((kind, body))
            elif mark := a31_records.parse_mark(
                kind, body, self._header.run_config.side == "right"
            ):
                yield mark
        for buffer in (self._encoder_counts, self._first_records, self._record_offsets):
            buffer.clear()

    def _read_non_echo_record(self, data: memoryview, offset: int) -> int:
        """Queue a non-echo record if it is handled, and return the offset of the next record.

        Raises struct.error if the record is truncated.
        """
        if (size := a31_records.get_record_size(data, offset)) is None:
            raise InputError(f"{self._path}: byte {offset}: unknown record kind {data[offset]:#x}")
        if offset + size > len(data):
            raise struct.error
        if data[offset] in a31_records.HANDLED_KINDS:
            self._pending_records.append((data[offset], bytes(data[offset + 1 : offset + size])))
        return offset + size

    def _read_records(self) -> Iterator[LinkMessage]:
        """Iterate over the records.

        This is the hot loop, so it only collects echo record offsets.
        """
        data, offset, encoder_count = self._bytes.data, a31_header.HEADER_BYTES, 0
        encoder_counts = self._encoder_counts
        first_records = self._first_records
        record_offsets = self._record_offsets
        record_sizes = a31_records.ECHO_RECORD_BYTES
        end = len(data)
        while (kind := data[offset]) != a31_records.END:
            if kind < a31_records.ECHO_KIND_COUNT:
                if offset + record_sizes[kind] > end:
                    raise IndexError
                if not encoder_counts:
                    yield from self._flush_block()
                    encoder_counts.append(encoder_count)
                    first_records.append(0)
                record_offsets.append(offset)
                offset += record_sizes[kind]
                continue
            if kind == a31_records.SHORT_POSITION:
                encoder_count, offset = encoder_count & ~0xFF | data[offset + 1], offset + 2
            elif kind == a31_records.POSITION:
                (encoder_count,), offset = struct.unpack_from("<i", data, offset + 1), offset + 5
            else:
                offset = self._read_non_echo_record(data, offset)
                continue
            if self._pending_records or len(encoder_counts) >= STEPS_PER_BLOCK:
                yield from self._flush_block()
            self._has_moved = self._has_moved or encoder_count != 0
            encoder_counts.append(encoder_count)
            first_records.append(len(record_offsets))
        if bytes(data[offset : offset + a31_records.END_RECORD_BYTES]).strip(b"\xff"):
            raise InputError(f"{self._path}: byte {offset}: corrupt end record")

    def __iter__(self) -> Iterator[LinkMessage]:
        yield Start(self._header.run_config)
        try:
            yield from self._read_records()
        except (IndexError, struct.error):
            yield from self._flush_block()
            log.warning("%s: it is cut short; only the complete records are read", self._path)
            yield FrameLoss("the file is truncated")
        except InputError:  # the steps before the error are still valid
            yield from self._flush_block()
            raise
        else:
            yield from self._flush_block()


def _drop_weak_echoes(echoes: Echoes) -> Echoes:
    mask = echoes.amplitude_db >= MIN_AMPLITUDE_DB
    return replace(
        echoes,
        step=echoes.step[mask],
        channel=echoes.channel[mask],
        time_us=echoes.time_us[mask],
        amplitude_db=echoes.amplitude_db[mask],
    )


def read_a31(
    path: Path, profile_override: Profile | None
) -> tuple[RailProfile, Iterator[LinkMessage]]:
    header = a31_header.read_header(path)
    profile = _resolve_profile(path, header, profile_override)
    return profile, iter(_A31Reader(path, header, profile))
