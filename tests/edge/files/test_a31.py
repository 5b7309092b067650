import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.simulators.rail.motion import select_steps
from edge.core.errors import InputError
from edge.core.messages import Echoes
from edge.files.reader import read_file
from testkit.cli_runner import run_cli
from testkit.rail_builders import run_scan, simulate_rail
from tests.support import a31_writer

LEFT = simulate_rail(12_000, cracks=[3000], joints=[9000])
RIGHT = simulate_rail(12_000, cracks=[6000], seed=2)


@pytest.fixture
def scan_recording(tmp_path):
    def write_and_scan(extra_records=None, end=a31_writer.END_MARKER, **header):
        (path := tmp_path / "RUN.A31").write_bytes(
            a31_writer.encode_header(**header)
            + a31_writer.encode_body([LEFT, RIGHT], extra_records)
            + end
        )
        return run_scan(path, check=False)

    return write_and_scan


def select_fields(events, kind, *keys):
    selected = (
        event for event in events if event["event"] == kind and event.get("reason") != "edge"
    )
    return [tuple(event.get(key) for key in keys) for event in selected]


def test_echoes_round_trip_when_reversing_beyond_start(tmp_path):
    steps = np.r_[4600:5200, 5198:4300:-1]
    rails, counts = [select_steps(rail, steps) for rail in (LEFT, RIGHT)], (steps - 4600).tolist()
    skipped = b"\x82\x02\0\0\0" + b"\xff" * 9 + b"\xc2\x01\x01\0\0\0\xff\xb9" + bytes(128)
    tandem = bytes([12 << 2, 50, 0xF0])
    content = a31_writer.encode_body(rails, {7: skipped + tandem}, counts)
    (tmp_path / "a").write_bytes(
        a31_writer.encode_header() + content + a31_writer.END_MARKER + b"anything"
    )
    messages = list(read_file(tmp_path / "a", None)[1])
    for side, sent in enumerate(rails):
        decoded = Echoes.concatenate(
            [
                message
                for message in messages
                if isinstance(message, Echoes) and message.rail == side
            ]
        )
        assert decoded.position_mm == pytest.approx(np.array(counts) * 1.85)
        for name in ("step", "channel", "time_us", "amplitude_db"):
            assert getattr(decoded, name) == pytest.approx(getattr(sent, name), abs=0.005)


def test_scan_reports_line_chainage_fix_and_marks_for_both_rails(scan_recording):
    extra_records = {
        0: a31_writer.encode_text(0xA3, "старт"),
        1500: b"\xc0" + struct.pack("<2f", 59.5, 30.5),
        3000: a31_writer.encode_post(13, 12, 1, 10),
        3240: a31_writer.encode_text(0xA2, "21.2", b"\x02"),
    }
    events = scan_recording(extra_records, direction=-1, start=(13, 1, 9), swapped=1)
    assert select_fields(events, "alarm", "line", "track", "side", "chainage_m", "latitude") == [
        ("Лужский", "2", "right", pytest.approx(13_006, abs=0.05), 59.5),
        ("Лужский", "2", "left", pytest.approx(12_999.55, abs=0.05), 59.5),
    ]
    assert select_fields(events, "landmark", "text") == [
        ("старт",),
        ("Post km 13 picket 1",),
        ("Operator's flaw mark, left rail: 21.2",),
    ]
    assert not select_fields(events, "untested")


@pytest.mark.parametrize(
    ("start_record", "stop_record", "expected"),
    [
        (bytes([0x91, 1, 6, 30]), bytes([0x91, 1, 6, 40]), [(1, "gain")]),
        (bytes([0x90, 1, 6, 250]), bytes([0x90, 1, 6, 4]), [(1, "gain")]),
        (bytes([0x91, 1, 6, 38]), b"", []),
        (bytes([0x91, 1, 6, 50]), b"", []),
        (bytes([0xBC, 6 << 2]), bytes([0xBC, 0x80 | 6 << 2]), [(0, "coupling")]),
        (b"\xaa\0\0\0\0\1", b"\xaa\0\0\0\0\0", [(0, "overspeed"), (1, "overspeed")]),
    ],
)
def test_gain_coupling_and_speed_records_mark_track_untested(
    scan_recording, start_record, stop_record, expected
):
    events = scan_recording(
        {0: bytes([0x91, 1, 6, 40, 0x90, 1, 6, 4]), 2000: start_record, 2500: stop_record}
    )
    assert select_fields(events, "untested", "rail", "reason") == expected
    for from_mm, to_mm in select_fields(events, "untested", "from_mm", "to_mm"):
        assert (from_mm, to_mm) == pytest.approx((3700, 4625), abs=300)
    assert len(select_fields(events, "alarm")) == 2


def test_truncated_file_is_read_up_to_truncation(scan_recording):
    events = scan_recording(end=b"\xa0\x01")
    assert len(select_fields(events, "alarm")) == 2
    assert select_fields(events, "untested", "reason") == [("lost_frames",)] * 2


def test_alarms_before_invalid_record_are_reported(tmp_path):
    (tmp_path / "a.a31").write_bytes(
        a31_writer.encode_header() + a31_writer.encode_body([LEFT, RIGHT], {}) + b"\xe7"
    )
    result = run_cli("scan", tmp_path / "a.a31", check=False)
    assert (result.returncode, result.stdout.count("ALARM")) == (2, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an Avicon recording"),
        (a31_writer.encode_header()[:999], "header is truncated"),
        (a31_writer.encode_header(device=b"A15N1"), "A15N1"),
        (a31_writer.encode_header(step=0), "step_mm"),
        (a31_writer.encode_header() + a31_writer.END_MARKER, "no steps"),
        (
            a31_writer.encode_header() + b"\xf2\x01\xe7",
            "byte 5312: unknown record kind 0xe7",
        ),
    ],
    ids=range(6),
)
def test_invalid_file_is_rejected_with_cause(tmp_path, content, cause):
    (tmp_path / "a.a31").write_bytes(content)
    result = run_cli("scan", tmp_path / "a.a31", check=False)
    assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (
        2,
        True,
        False,
    )


@given(st.lists(st.tuples(st.integers(0, 900), st.binary(max_size=9)), max_size=4))
def test_corrupt_file_yields_consistent_messages_or_input_error(tmp_path_factory, changes):
    content = bytearray(
        a31_writer.encode_body(
            [rail.slice_steps(0, 100) for rail in (LEFT, RIGHT)],
            {9: a31_writer.encode_post(1, 2, 10, 1)},
        )
    )
    for offset, replacement in changes:
        content[offset : offset + 2] = replacement
    (path := tmp_path_factory.mktemp("a31") / "a.a31").write_bytes(
        a31_writer.encode_header() + content
    )
    with suppress(InputError):
        for message in read_file(path, None)[1]:
            if isinstance(message, Echoes):
                assert set(message.step) <= set(range(len(message.position_mm)))
                assert set(message.channel) <= set(range(9))
