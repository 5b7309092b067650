import re
import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.core.messages import (
    AScans,
    Echoes,
    End,
    FrameLoss,
    InstrumentSettings,
    KeepAlive,
    Mark,
    Session,
)
from edge.link.protocol import HEADER_BYTES, MAX_PAYLOAD_BYTES, Decoder, Encoder, Framer

MUTATIONS = ["keep"] * 6 + ["drop", "repeat", "short", "flag", "mark"]


def pack_frame(kind, payload, number=0, version=1, length=None):
    header = struct.pack(
        "<4sBBBBIII",
        b"FLWD",
        version,
        kind,
        0,
        0,
        7,
        number,
        len(payload) if length is None else length,
    )
    return (
        header
        + struct.pack("<I", zlib.crc32(header))
        + payload
        + struct.pack("<I", zlib.crc32(payload))
    )


def decode_chunks(*chunks):
    framer, decode = Framer(), Decoder()
    frames = [frame for chunk in chunks for frame in framer(chunk)] + framer.drain()
    return [
        message for frame in frames for message in decode(frame) if not isinstance(message, Session)
    ]


@st.composite
def draw_echoes(draw):
    positions = draw(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=9))
    echo_strategy = st.tuples(
        st.integers(0, len(positions) - 1),
        st.integers(0, 31),
        st.integers(0, 65535),
        st.integers(-127, 127) | st.just(np.nan),
    )
    step, channel, time, db = np.reshape(
        sorted(draw(st.lists(echo_strategy, max_size=12)), key=lambda echo: echo[0]), (-1, 4)
    ).T
    return Echoes(
        np.array(positions) / 1000,
        step.astype(int),
        channel.astype(int),
        time / 100,
        db,
        draw(st.integers(0, 1)),
    )


@given(draw_echoes(), st.integers(1, 40))
def test_echoes_round_trip_for_any_chunk_size(block, chunk_size):
    data = Encoder()(block)
    (decoded,) = decode_chunks(
        *(data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size))
    )
    for name in ("position_mm", "step", "channel", "time_us", "amplitude_db", "rail"):
        np.testing.assert_array_equal(getattr(decoded, name), getattr(block, name))


def test_non_echo_messages_round_trip():
    encode, samples = Encoder(), np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    messages = [InstrumentSettings("egt60", 12.5), Mark('km "12"\n', 12_000), KeepAlive(), End()]
    *decoded, scans = decode_chunks(*map(encode, [*messages, AScans(-5, 3, samples, "coupling")]))
    assert decoded == messages
    assert (scans.first_step, scans.first_channel, scans.quality_flag) == (-5, 3, "coupling")
    assert (scans.samples == samples).all()


@given(
    st.lists(
        st.sampled_from(["keep", "drop", "repeat", "truncate", "flip", "garbage"]), max_size=12
    ),
    st.data(),
)
def test_corruption_is_reported_and_affects_no_other_frame(mutations, data):
    encode, stream, intact_numbers = Encoder(), b"", []
    for number, mutation in enumerate(["keep", *mutations, "keep"]):
        sent = bytearray(encode(Mark(str(number))))
        offset = data.draw(st.integers(0, len(sent) - 1))
        if mutation == "flip":
            sent[offset] ^= 0x10
        noise = b"FLWD" + data.draw(st.binary(max_size=40))
        stream += {
            "drop": b"",
            "repeat": sent * 2,
            "truncate": sent[: offset - 4],
            "garbage": noise + sent,
        }.get(mutation, sent)
        intact_numbers += [number] if mutation in ("keep", "repeat", "garbage") else []
    expected = []
    for previous, number in zip([-1, *intact_numbers], intact_numbers, strict=False):
        expected += ["loss"] * (number != previous + 1) + [str(number)]
    assert [
        "loss" if isinstance(message, FrameLoss) else message.text
        for message in decode_chunks(stream)
    ] == expected


@given(st.integers(0, 8), st.binary(max_size=60))
def test_any_payload_decodes_to_one_message(kind, payload):
    assert len(decode_chunks(pack_frame(kind, payload))) == 1


@pytest.mark.parametrize(
    ("malformed_frame", "cause"),
    [
        (pack_frame(1, b"", version=2), "version 2"),
        (pack_frame(9, b""), "kind 9 is unknown"),
        (
            pack_frame(3, struct.pack("<qHI", 0, 2, 0)),
            "14 bytes; expected 22 for step_count=2, echo_count=0",
        ),
        (pack_frame(3, struct.pack("<qHIiHBbH", 0, 1, 1, 0, 5, 0, 0, 0)), "step order"),
        (pack_frame(5, b'{"text": "x", "chainage_m": NaN}'), "malformed"),
    ],
)
def test_malformed_frame_decodes_to_frame_loss(malformed_frame, cause):
    assert cause in decode_chunks(malformed_frame)[0].reason


def test_oversized_frame_does_not_block_framer():
    assert len(Framer()(pack_frame(3, b"", length=MAX_PAYLOAD_BYTES + 1) + pack_frame(1, b""))) == 1


def test_sequence_numbers_wrap_around():
    assert decode_chunks(pack_frame(1, b"", 2**32 - 1), pack_frame(6, b"", 0)) == [
        KeepAlive(),
        End(),
    ]


def test_rf_samples_are_converted_to_envelope():
    time = np.arange(256)
    shape = np.exp(-(((time - 100) / 15) ** 2))
    rf = (32767 * shape * np.sin(time * 1.3)).astype("<i2")
    (scans,) = decode_chunks(
        pack_frame(4, struct.pack("<qHHHHB", 0, 1, 0, 1, 256, 1) + rf.tobytes())
    )
    assert abs(scans.samples[0, 0] - 255 * shape).max() < 2


def test_documented_example_frame_decodes():
    text = (Path(__file__).parents[3] / "docs/link.md").read_text()
    lines = re.search(r"```hex\n(.*?)```", text, re.S)[1].splitlines()
    (decoded,) = decode_chunks(bytes.fromhex("".join(line.partition("#")[0] for line in lines)))
    assert decoded.position_mm.tolist() == [1000, 1003.5]
    assert (decoded.step[0], decoded.channel[0], decoded.time_us[0], decoded.amplitude_db[0]) == (
        1,
        0,
        59.66,
        12,
    )


def summarise_messages(messages):
    """Normalise `messages` by concatenating each rail's echo blocks between other messages."""
    summary, blocks_by_rail = [], {}
    for message in [*messages, End()]:
        if isinstance(message, Echoes) and not message.quality_flag:
            blocks_by_rail.setdefault(message.rail, []).append(message)
            continue
        merged = [Echoes.concatenate(blocks_by_rail.pop(rail)) for rail in sorted(blocks_by_rail)]
        summary += [repr(item) for item in (*merged, message)]
    return summary


@given(
    st.lists(st.tuples(draw_echoes(), st.sampled_from(MUTATIONS)), max_size=10),
    st.sampled_from([1, 1e7]),
)
def test_merged_decoding_matches_frame_by_frame_decoding(sent, position_divisor):
    encode, frames = Encoder(7), []
    for block, mutation in sent:
        block = replace(block, position_mm=block.position_mm / position_divisor)
        frame = encode(replace(block, quality_flag="coupling") if mutation == "flag" else block)
        if mutation == "short":
            frame = pack_frame(3, frame[HEADER_BYTES:-5], int.from_bytes(frame[12:16], "little"))
        frames += {"drop": [], "repeat": [frame, frame]}.get(mutation, [frame])
        if mutation == "mark":
            frames.append(encode(Mark("here")))
    merged_decoder, plain_decoder = Decoder(), Decoder()
    assert summarise_messages(merged_decoder.decode_merged(frames)) == summarise_messages(
        plain_decoder.decode_frames(frames)
    )
    assert merged_decoder.valid_frame_count == plain_decoder.valid_frame_count


def test_consecutive_frames_merge_per_rail_until_encoder_jump():
    def create_block(position_mm, rail):
        return Echoes(np.array([position_mm]), *np.zeros((4, 0), int), rail)

    positions = [(0, 0), (0, 1), (2, 0), (2, 1), (4, 0), (9000, 0), (9000, 1), (9002, 0)]
    _, *decoded = Decoder().decode_merged(
        Encoder().encode_frames(create_block(*position) for position in positions)
    )
    assert [(block.rail, block.position_mm.tolist()) for block in decoded] == [
        (0, [0]), (1, [0, 2]), (0, [2, 4]), (0, [9000, 9002]), (1, [9000]),
    ]  # fmt: skip


def test_framer_works_under_profiler_that_retains_locals():
    """The profiler of a Dask worker occasionally retains the locals of a call."""
    retained_locals, sent = [], Encoder().encode_frames([End(), End()])
    sys.setprofile(lambda call, *_: retained_locals.append(dict(call.f_locals)))
    try:
        framer = Framer()
        frames = [frame for data in sent for frame in framer(data[:-2]) + framer(data[-2:])]
    finally:
        sys.setprofile(None)
    assert frames == sent
