"""The payload of an echo frame. docs/link.md specifies the byte layout."""

from __future__ import annotations

import struct
from collections.abc import Iterable

import numpy as np

from edge.core.messages import Echoes, QualityFlag

MAX_POSITION_UM = 10**13
PAYLOAD_HEADER = struct.Struct("<qHI")  # origin_um, step_count, echo_count
OFFSET_BYTES = 4
_ECHO_DTYPE = np.dtype([("step", "<u2"), ("channel", "u1"), ("db", "i1"), ("time", "<u2")])
_UNGRADED_DB = -128


def pack_echoes(echoes: Echoes) -> bytes:
    position_um = np.round(echoes.position_mm * 1000).astype(np.int64)
    rows = np.empty(len(echoes.step), _ECHO_DTYPE)
    rows["step"], rows["channel"] = echoes.step, echoes.channel
    rows["db"] = np.nan_to_num(np.round(echoes.amplitude_db).clip(-127, 127), nan=_UNGRADED_DB)
    rows["time"] = np.round(echoes.time_us * 100).clip(0, 65535)
    header = PAYLOAD_HEADER.pack(position_um[0], len(position_um), len(rows))
    return b"".join(
        (header, (position_um - position_um[0]).astype("<i4").tobytes(), rows.tobytes())
    )


def parse_echoes(payloads: Iterable[bytes], rail: int, quality_flag: QualityFlag | None) -> Echoes:
    """Parse the payloads of consecutive frames into one block.

    Raises ValueError or struct.error if a payload is malformed.
    """
    header_values: list[int] = []
    offsets, rows, echo_bytes = [], [], _ECHO_DTYPE.itemsize
    for payload in payloads:
        origin_um, step_count, echo_count = PAYLOAD_HEADER.unpack_from(payload)
        rows_offset = PAYLOAD_HEADER.size + OFFSET_BYTES * step_count
        expected_bytes = rows_offset + echo_bytes * echo_count
        if not step_count:
            raise ValueError("step_count is 0; expected at least 1")
        if len(payload) != expected_bytes:
            raise ValueError(
                f"echo payload is {len(payload)} bytes; expected {expected_bytes} "
                f"for step_count={step_count}, echo_count={echo_count}"
            )
        if abs(origin_um) > MAX_POSITION_UM or rail > 1:
            raise ValueError(
                f"origin_um={origin_um}, rail={rail}; expected an origin within "
                f"±{MAX_POSITION_UM} and rail 0 or 1"
            )
        header_values += origin_um, step_count, echo_count
        offsets.append(payload[PAYLOAD_HEADER.size : rows_offset])
        rows.append(payload[rows_offset:])
    origins_um, step_counts, echo_counts = np.array(header_values).reshape(-1, 3).T
    echoes, step_ends = np.frombuffer(b"".join(rows), _ECHO_DTYPE), step_counts.cumsum()
    step = echoes["step"] + (step_ends - step_counts).repeat(echo_counts)
    amplitude_db = echoes["db"]
    if (step >= step_ends.repeat(echo_counts)).any() or (step[1:] < step[:-1]).any():
        raise ValueError("echoes are not in step order, or a step index exceeds step_count")
    return Echoes(
        (np.frombuffer(b"".join(offsets), "<i4") + origins_um.repeat(step_counts)) / 1000,
        step,
        echoes["channel"].astype(np.int64),
        echoes["time"] / 100,
        np.where(amplitude_db == _UNGRADED_DB, np.nan, amplitude_db),
        rail,
        quality_flag,
    )
