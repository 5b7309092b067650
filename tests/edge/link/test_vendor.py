import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.harness import find_free_port, wait_until
from edge.core.messages import Echoes
from edge.link.profile import BUILT_IN, load_profile
from edge.link.replay import open_connection
from edge.link.transports import Address
from edge.link.vendor import _CHECKSUMS, VendorReader
from testkit.cli_runner import run_cli
from testkit.rail_builders import AVICON_PROFILE, run_scan, simulate_rail

SLOTS = "".join(
    f'{{ channel = "{channel.name}", '
    f'time_us = {{ at = {4 + 3 * index}, type = "u16", scale = 0.01 }}, '
    f'amplitude_db = {{ at = {6 + 3 * index}, type = "u8", mask = 0xF0, '
    f"scale = 2, add = -12 }} }},\n"
    for index, channel in enumerate(AVICON_PROFILE.channels)
)
LAYOUT = f"""
[frame]
sync = "AA 55"
length = 35
byte_order = "big"
position_mm = {{ at = 2, type = "u16", scale = 1.85 }}
checksum = {{ kind = "crc32", at = 31, first = 2 }}
echoes = [{SLOTS}]
"""


@pytest.fixture(scope="module")
def profile_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("vendor") / "vendor.toml"
    path.write_text((BUILT_IN / "avicon31.toml").read_text() + LAYOUT)
    return path


def encode_vendor_frames(echoes, first_count=0):
    slots = np.zeros((len(echoes.position_mm), 9), [("time", ">u2"), ("level", "u1")])
    slots["time"][echoes.step, echoes.channel] = np.round(echoes.time_us * 100)
    slots["level"][echoes.step, echoes.channel] = (echoes.amplitude_db + 12) / 2 * 16 + 3
    bodies = [
        struct.pack(">H", (first_count + index) % 65536) + row.tobytes()
        for index, row in enumerate(slots)
    ]
    return [b"\xaa\x55" + body + struct.pack(">I", zlib.crc32(body)) for body in bodies]


@given(st.sets(st.integers(1, 38), max_size=4), st.integers(1, 100), st.binary(max_size=9))
def test_valid_frames_survive_corruption_fragmentation_and_counter_wraparound(
    profile_path, corrupt_indices, chunk_size, noise
):
    frames = encode_vendor_frames(simulate_rail(74), 65520)
    data = noise + b"".join(
        frame[:20] + noise if index in corrupt_indices else frame
        for index, frame in enumerate(frames)
    )
    reader = VendorReader(load_profile(profile_path))
    messages = [
        message
        for offset in range(0, len(data), chunk_size)
        for message in reader(data[offset : offset + chunk_size])
    ]
    decoded = Echoes.concatenate([message for message in messages if isinstance(message, Echoes)])
    assert np.round(decoded.position_mm / 1.85).tolist() == [
        65520 + index for index in range(40) if index not in corrupt_indices
    ]


def test_checksums_match_published_check_values():
    expected = {
        "sum8": 0xDD,
        "xor8": 0x31,
        "sum16": 0x1DD,
        "crc16-ccitt": 0x29B1,
        "crc16-modbus": 0x4B37,
        "crc32": 0xCBF43926,
    }
    assert {name: checksum(b"123456789") for name, checksum in _CHECKSUMS.items()} == expected


def test_capture_is_decoded_scanned_and_read_live(tmp_path, profile_path, buzzer, start_daemon):
    echoes = simulate_rail(3000, cracks=[1500])
    (tmp_path / "capture.bin").write_bytes(b"".join(encode_vendor_frames(echoes)))
    rows = run_cli(
        "decode", tmp_path / "capture.bin", "--instrument", profile_path
    ).stdout.splitlines()
    assert rows[1] == f"0.000,N0,{echoes.time_us[0]:.2f},{echoes.amplitude_db[0]:g}"
    assert (
        run_scan(tmp_path / "capture.bin", "--instrument", profile_path)[0]["class"] == "base_crack"
    )
    address = f"127.0.0.1:{find_free_port()}"
    start_daemon(
        instrument=profile_path,
        link={"address": f"tcp-listen://{address}", "protocol": "vendor"},
        outputs=[buzzer.settings],
    )
    with open_connection(Address.from_url(f"tcp://{address}")) as port:
        port.write(b"".join(encode_vendor_frames(echoes)))
        assert wait_until(buzzer.get_alarms)[0]["class"] == "base_crack"
