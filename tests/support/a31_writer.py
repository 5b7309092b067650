"""A writer for the Avicon-31 format, based on the manufacturer's source code."""

import struct

import numpy as np

CHANNEL_IDS = [1, 1, 6, 0x0B, 0x17, 0x18, 0x19, 0x1A, 0x19, 0x1A, 7, 0x0C, 0x10, 0x16, 0x11, 0x15]
CHANNEL_GATES = [1, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0]
CHANNEL_INDICES = [1, 2, 10, 3, 11, 4, 5, 6, 7]  # of the built-in profile's channels
END_MARKER = b"\xff" * 14


def encode_text(kind, text, side=b""):
    return bytes([kind, len(text)]) + side + text.encode("utf-16-le")


def encode_post(km_before, km_after, picket_before, picket_after):
    return b"\xa0" + struct.pack("<4i128x", km_before, km_after, picket_before, picket_after)


def encode_header(
    direction=1, start=(12, 5, 20), swapped=0, device=b"A31S1", step=185, line="Лужский"
):
    header = bytearray(5310)
    struct.pack_into(
        "<8s2s5s3BiHB", header, 0, b"RSPBRAFD", b"\xde\xfe", device, 1, 3, 6, direction, step, 0
    )
    header[25 + 26], header[3279] = 1, swapped
    struct.pack_into("<H128s", header, 2968, len(line), line.encode("utf-16-le"))
    struct.pack_into("<i", header, 3228, 2)
    struct.pack_into("<5H3i", header, 3236, 2024, 5, 17, 9, 30, *start)
    struct.pack_into("<32H", header, 3288, *CHANNEL_IDS, *CHANNEL_GATES)
    return bytes(header)


def encode_body(rails, extra_records=None, counts=None):
    """Encode `rails`, which must have the same steps.

    `extra_records` maps a step to raw records.
    """
    parts, previous_count = [], 0
    counts = range(len(rails[0].position_mm)) if counts is None else counts
    bounds = [np.searchsorted(rail.step, np.arange(len(counts) + 1)) for rail in rails]
    for step, count in enumerate(counts):
        is_short = count >> 8 == previous_count >> 8
        parts.append(bytes([0xF2, count & 255]) if is_short else b"\xf3" + struct.pack("<i", count))
        for side, (rail, first_echoes) in enumerate(zip(rails, bounds, strict=True)):
            echoes_by_channel = {}
            for echo_index in range(first_echoes[step], first_echoes[step + 1]):
                channel = rail.channel[echo_index]
                ticks = round(rail.time_us[echo_index] * (1 if channel else 3))
                echoes_by_channel.setdefault(channel, []).append(
                    (ticks, int(rail.amplitude_db[echo_index] / 2 + 6))
                )
            for channel, echoes in echoes_by_channel.items():
                for start in range(0, len(echoes), 4):
                    ticks, levels = zip(*echoes[start : start + 4], strict=True)
                    packed = [
                        high << 4 | low
                        for high, low in zip(levels[::2], (*levels[1::2], 0), strict=False)
                    ]
                    kind = side << 6 | CHANNEL_INDICES[channel] << 2 | len(ticks) - 1
                    parts.append(bytes([kind, *ticks, *packed]))
        parts.append((extra_records or {}).get(step, b""))
        previous_count = count
    return b"".join(parts)
