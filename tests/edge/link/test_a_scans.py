import json
import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.simulators.wheel.micropulse import encode_micropulse
from calib.simulators.wheel.probe import SimulatedProbe
from calib.simulators.wheel.reflectors import Reflector
from edge.core.errors import InputError
from edge.core.messages import AScans, FrameLoss
from edge.files.nde import open_nde
from edge.link.micropulse import MicroPulseReader, MicroPulseSettings
from edge.link.profile import WheelProfile
from testkit.cli_runner import run_cli
from testkit.rail_builders import run_scan
from tests.support.wheel_builders import NARROW_PROFILE, collect_samples, simulate_wheel

SMALL_PROFILE = WheelProfile(
    task="wheel", name="small", step_mm=1, channels=3, samples=128, range_mm=100
)
SAMPLES = np.random.default_rng(0).integers(0, 256, (4, 3, 128), np.uint8)


def create_reader(**settings):
    return MicroPulseReader(MicroPulseSettings(script=Path(__file__), **settings), SMALL_PROFILE)


def encode_a_scan(test, samples, data_format):
    return (
        b"\x1a"
        + (8 + len(samples)).to_bytes(3, "little")
        + (test - 1 | 5 << 11).to_bytes(2, "little")
        + bytes([data_format, 0])
        + samples
    )


@given(
    st.integers(1, 500),
    st.sampled_from([b"", b"\x00\x00", b"\x2a\x05abc", b"\x1c\x06\x00\x00ab", b"\x23" + bytes(31)]),
)
def test_micropulse_a_scans_round_trip_for_any_chunk_size(chunk_size, other_message):
    data = other_message + encode_micropulse(AScans(2**23 - 2, 0, SAMPLES), first_test=256)
    reader = create_reader(first_test=256)
    messages = [
        message
        for offset in range(0, len(data), chunk_size)
        for message in reader(data[offset : offset + chunk_size])
    ]
    assert [scans.first_step for scans in messages] == list(range(2**23 - 2, 2**23 + 2))
    assert (np.concatenate([scans.samples for scans in messages]) == SAMPLES).all()


def test_micropulse_parses_long_location_missed_point_coupling_and_rf():
    rf = (2048 + 1024 * np.sin(np.arange(128) * np.pi / 4)).astype("<u2").tobytes()
    point = b"\x2d\x0a\x00\x00\x41\x01" + (-40).to_bytes(4, "little", signed=True)
    data = (
        point
        + encode_a_scan(1, rf, 3)
        + encode_a_scan(3, rf, 3)
        + b"\x28abc"
        + b"\x14\x01\x00\x00\x00"
    )
    first, third, loss = create_reader(rf=True, counts_per_step=-4)(data)
    assert (first.first_step, first.first_channel, third.first_channel, third.quality_flag) == (
        10,
        0,
        2,
        "coupling",
    )
    assert abs(first.samples - 127.5).max() < 1.5
    assert isinstance(loss, FrameLoss)


@pytest.mark.parametrize("message", [b"\x25" + bytes(9), b"\x27abc"])
def test_micropulse_low_grass_or_missing_interface_echo_flags_coupling(message):
    data = encode_micropulse(AScans(0, 0, SAMPLES[:1]))
    assert create_reader()(data[:-2] + message + data[-2:])[0].quality_flag == "coupling"


def test_micropulse_long_missed_point_is_frame_loss():
    assert isinstance(create_reader()(b"\x2d\x0a\x00\x00\x42\x01abcd")[0], FrameLoss)


@pytest.mark.parametrize(
    "text", [b"DOF 1\nAWF 0", b"DOF 1\r\nAWF 0\r\n", b"\xef\xbb\xbfDOF 1\rAWF 0\n"]
)
def test_micropulse_commands_end_with_cr(tmp_path, text):
    (tmp_path / "setup.mps").write_bytes(text)
    assert MicroPulseSettings(script=tmp_path / "setup.mps").read_commands() == b"DOF 1\rAWF 0\r"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x77", "unknown message 0x77"),
        (b"\x06\x03", "rejected a command"),
        (b"\x2d\x0e\x00\x00\x43\x01\x04\x00GAM 1\r", "script: 'GAM 1'"),
        (b"\x2d\x08\x00\x00\x43\x04\x00\x00", "overtemperature"),
        (b"\x2d\x08\x00\x00\x43\x06\x00\x00", "hardware"),
        (b"\x2a\x00", "length"),
        (b"\x1a\xff\xff\xff", "length"),
        (encode_a_scan(1, bytes(128), 5), "DOF"),
        (encode_a_scan(256, bytes(128), 1), "first_test"),
        (encode_a_scan(1, bytes(100), 1), "128 samples"),
    ],
)
def test_micropulse_errors_name_their_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        create_reader()(data)


@pytest.mark.parametrize(
    ("name", "shape", "sample_us", "range_mm", "full_percent"),
    [
        ("Plate_Escan.nde", (22, 49, 620), 0.13, 130.6, 200),
        ("oneline-scan-plate-paut-linear.nde", (300, 3, 568), 0.01, 16.7, 100),
    ],
)
def test_real_nde_files_have_expected_geometry_and_verdict(
    shared_data, name, shape, sample_us, range_mm, full_percent
):
    (nde,) = open_nde(shared_data / "nde" / name)
    assert (nde.shape, nde.step_mm, nde.is_rf) == (shape, 1, False)
    assert (nde.sample_us, nde.range_mm) == pytest.approx((sample_us, range_mm), rel=0.01)
    with h5py.File(nde.path) as file:
        assert nde.read_amplitude_percent().max() == pytest.approx(
            file[nde.data_path][:].max() / 32767 * full_percent
        )
    verdict = run_scan(nde.path)[-2]
    assert verdict["verdict"] == "not_decidable"
    assert any(
        reason.startswith(f"short_turn: {shape[0]} to 2880 mm") for reason in verdict["reasons"]
    )


def test_nde_version_4_rf_is_converted_to_envelope(shared_data, tmp_path):
    example = (shared_data / "nde/setup_ut_ascans.json").read_text()
    setup = json.loads(re.sub(r",\s*}", "}", example))  # Evident's example has a stray comma
    with h5py.File(tmp_path / "new.nde", "w") as file:
        file["Public/Setup"] = json.dumps(setup)
        file[setup["groups"][0]["datasets"][0]["path"]] = np.tile(
            0.5 * np.sin(np.arange(3000) * np.pi / 10), (5, 1, 1)
        )
    (nde,) = open_nde(tmp_path / "new.nde")
    assert (nde.shape, nde.is_rf, round(nde.range_mm, 2)) == ((5, 1, 3000), True, 88.35)
    assert abs(list(nde.iter_a_scans())[-1].samples - 127.5).max() < 1


def write_nde(path, *groups):
    """Write a version 4 file. Each group is (samples, status, offset_s, angle_deg)."""
    setup = {"version": "4.0.0", "groups": []}
    with h5py.File(path, "w") as file:
        for index, (samples, status, offset_s, angle_deg) in enumerate(groups):
            steps, beams, sample_count = samples.shape
            axes = [("UCoordinate", steps, 1e-3, 0), ("VCoordinate", beams, 2e-3, 0.01)]
            axes.append(("Ultrasound", sample_count, 0.5e-3 / 5900, offset_s))
            keys = "axis", "quantity", "resolution", "offset"
            axes = [dict(zip(keys, axis, strict=True)) for axis in axes]
            values = {"min": 0, "max": 255, "unitMin": 0, "unitMax": 100}
            file[f"{index}/a"], file[f"{index}/s"] = samples, status
            datasets = [
                {
                    "dataClass": "AScanAmplitude",
                    "path": f"{index}/a",
                    "dataValue": values,
                    "dimensions": axes,
                },
                {
                    "dataClass": "AScanStatus",
                    "path": f"{index}/s",
                    "dataValue": {"hasData": 1, "noSynchro": 4},
                },
            ]
            probe = {"velocity": 5900, "beams": [{"refractedAngle": angle_deg}] * beams}
            processes = [{"ultrasonicPhasedArray": probe}]
            setup["groups"].append(
                {"name": f"G{index}", "datasets": datasets, "processes": processes}
            )
        file["Public/Setup"] = json.dumps(setup)
    return path


def test_nde_scan_applies_status_time_offset_groups_and_angles(tmp_path):
    profile = NARROW_PROFILE.model_copy(update={"channels": 6})
    triggered = replace(
        SimulatedProbe.create_default(profile), water_path_mm=np.zeros(6), water_path_variation_mm=0
    )
    flaw = Reflector("internal", 900, 40, 3, 16)
    flawless, flawed = (
        collect_samples(simulate_wheel(*flaws, profile=profile, probe=triggered))
        for flaws in ((), (flaw,))
    )
    valid = np.ones((2880, 6), np.uint8)
    missing, unsynchronised = valid.copy(), valid.copy()
    missing[890:910], unsynchronised[5, 2] = 0, 5

    def scan_groups(*groups):
        *events, verdict, _ = run_scan(write_nde(tmp_path / "w.nde", *groups))
        alarms = [
            (event.get("group"), round(event["depth_mm"]))
            for event in events
            if event["event"] == "alarm"
        ]
        return verdict["verdict"], verdict.get("code"), alarms

    assert scan_groups((flawless, valid, 0, 0)) == ("ok", None, [])
    assert scan_groups((flawed, missing, 0, 0)) == ("not_decidable", "lost_frames", [])
    assert scan_groups((flawless, unsynchronised, 0, 0))[:2] == ("not_decidable", "lost_frames")
    assert scan_groups((flawless, valid, 0, 0), (flawed, valid, 0, 30))[2] == [("G1", 35)]
    immersed = (
        collect_samples(simulate_wheel(profile=profile))[..., 8:],
        valid,
        8 * 0.5e-3 / 5900,
        0,
    )
    assert scan_groups(immersed) == ("ok", None, [])
    delayed = flawed[..., 118:], valid, 10e-6, 0
    assert scan_groups(delayed) == ("not_ok", "flaw", [(None, 40)])
    assert scan_groups((flawless[..., 118:], *delayed[1:]))[:2] == ("not_decidable", "instrument")


def test_damaged_nde_files_report_their_cause(shared_data, tmp_path):
    (tmp_path / "truncated.nde").write_bytes(
        (shared_data / "nde/Plate_Escan.nde").read_bytes()[:99_999]
    )
    h5py.File(tmp_path / "empty.nde", "w").close()
    result = run_cli("scan", "truncated.nde", "empty.nde", cwd=tmp_path, check=False)
    assert result.returncode == 2
    assert [line.split(": ")[2][:7] for line in result.stderr.splitlines()] == [
        "damaged",
        "invalid",
    ]
