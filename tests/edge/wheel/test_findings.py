from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.simulators.wheel.reflectors import Reflector
from edge.core.boxes import Boxes
from edge.core.image_codec import cv2
from edge.core.messages import Session
from edge.wheel.bscan import rendering
from testkit.cli_runner import run_cli
from testkit.rail_builders import FailingDetector, run_scan
from tests.support.wheel_builders import NARROW_PROFILE, inspect_wheel, simulate_wheel


@pytest.mark.parametrize("position_mm", [0, 2, 2878, 416, 1440, 2700])
def test_flaw_across_channels_or_seam_yields_one_alarm(wheel_detector, position_mm):
    flaw = Reflector(
        "internal", position_mm, 40, 10, 14, half_length_mm=15, half_width_channels=2, curvature=0
    )
    (alarm,), verdict, _ = inspect_wheel(wheel_detector, simulate_wheel(flaw).generate_a_scans())
    assert (verdict, alarm.class_, alarm.zone) == ("not_ok", "internal", "internal")
    assert set(alarm.channels) >= {9, 10, 11}
    assert abs((alarm.angle_deg - position_mm / 8 + 180) % 360 - 180) < 1.5
    assert alarm.depth_mm == pytest.approx(40, abs=1.5)
    assert alarm.length_mm == pytest.approx(30, abs=3)


@pytest.mark.parametrize("seed", range(4))
def test_holes_and_bursts_do_not_alarm(wheel_detector, seed):
    wheel = simulate_wheel(seed=seed)
    wheel.bursts += [(step, 1 + step % 2, step % 450, 12, 220) for step in range(7, 2880, 61)]
    assert inspect_wheel(wheel_detector, wheel.generate_a_scans()) == ([], "ok", set())


def test_off_pitch_hole_and_crack_near_hole_alarm(wheel_detector):
    hole = simulate_wheel().holes[0]
    stray_hole = replace(hole, position_mm=(hole.position_mm + 200) % 2880)
    crack = Reflector(
        "rim_crack", hole.position_mm, hole.depth_mm - 10, hole.channel, 14, curvature=0
    )
    for flaw in (stray_hole, crack):
        wheel = simulate_wheel(flaw)
        alarms, verdict, _ = inspect_wheel(wheel_detector, wheel.generate_a_scans())
        assert ([alarm.class_ for alarm in alarms], verdict) == (["rim_crack"], "not_ok")


def _replace_one_frame(replace_frame):
    scans = list(simulate_wheel().generate_a_scans())
    return [*scans[:40], *replace_frame(scans[40]), *scans[41:]]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (lambda: simulate_wheel().generate_a_scans(0.99), "short_turn"),
        (list, "short_turn"),
        (lambda: simulate_wheel(dry=[3]).generate_a_scans(), "coupling"),
        (lambda: _replace_one_frame(lambda scans: []), "lost_frames"),
        (
            lambda: _replace_one_frame(
                lambda scans: [replace(scans, samples=scans.samples[:, :-1])]
            ),
            "lost_frames",
        ),
        (
            lambda: _replace_one_frame(lambda scans: [replace(scans, quality_flag="coupling")]),
            "coupling",
        ),
        (
            lambda: _replace_one_frame(
                lambda scans: [replace(scans, samples=scans.samples[..., :256])]
            ),
            "instrument",
        ),
        (lambda: _replace_one_frame(lambda scans: [replace(scans, first_step=0)]), "encoder"),
        (lambda: _replace_one_frame(lambda scans: [Session(2), scans]), "restart"),
        (
            lambda: (
                replace(scans, samples=scans.samples | 128)
                for scans in simulate_wheel().generate_a_scans()
            ),
            "noise",
        ),
    ],
)
def test_incomplete_scan_is_not_decidable(wheel_detector, messages, reason):
    _, verdict, reasons = inspect_wheel(wheel_detector, messages())
    assert verdict == "not_decidable"
    assert reason in reasons


def test_second_lap_fills_gap(wheel_detector):
    scans = list(simulate_wheel().generate_a_scans())
    second_lap = [replace(block, first_step=block.first_step + 2880) for block in scans[:9]]
    assert inspect_wheel(wheel_detector, [*scans[:4], *scans[5:], *second_lap])[1] == "ok"


def test_engine_failure_is_not_decidable(wheel_detector):
    assert (
        inspect_wheel(FailingDetector(wheel_detector), simulate_wheel().generate_a_scans())[1]
        == "not_decidable"
    )


def test_uncalibrated_amplitude_is_relative_to_reference_percent(wheel_detector):
    scans = list(simulate_wheel(Reflector("internal", 900, 40, 10, 10)).generate_a_scans())
    (alarm,), *_ = inspect_wheel(wheel_detector, scans)
    peak = max(block.samples[:, 10, 150:230].max() for block in scans[27:30])
    assert alarm.amplitude_db == pytest.approx(20 * np.log10(peak / 204), abs=0.6)


@given(st.integers(2, 700), st.integers(1, 300), st.data())
def test_resize_max_pool_preserves_single_peak(length, count, data):
    samples, peak_index = np.zeros((1, length), np.uint8), data.draw(st.integers(0, length - 1))
    samples[0, peak_index] = 200
    resized = rendering.resize_max_pool(samples, count)[0]
    assert resized.max() == 200
    assert abs(resized.argmax() - peak_index * count / length) <= 2 + count / length


@pytest.mark.parametrize("position_mm", [700, 1440, 2300, 0])
def test_boxes_on_folded_b_scan_are_unfolded_and_merged(wheel_detector, position_mm):
    class BrightSpotDetector:
        """Detects each bright region at a depth of about 40 mm, in either half of the fold."""

        bundle_id, threshold = "folded", 0.5
        spec = wheel_detector.spec.model_copy(
            update={"rendering": "folded", "height": 640, "width": 640}
        )

        def detect_boxes(self, images):
            results = []
            for fold in images:
                assert fold.shape == (640, 640, 1)
                bright = (fold[..., 0] > 150) & (abs(np.arange(640) % 320 - 120) < 25)[:, None]
                left, top, width, height, _ = cv2.connectedComponentsWithStats(
                    bright.astype(np.uint8)
                )[2][1:].T
                results.append(
                    Boxes.from_ground_truth(
                        np.column_stack([left, top, left + width, top + height]), [2] * len(left)
                    )
                )
            return results

    wheel = simulate_wheel(
        Reflector("internal", position_mm, 40, 10, 22, half_length_mm=20, curvature=0)
    )
    wheel.bursts.clear()
    (alarm,), *_ = inspect_wheel(BrightSpotDetector(), wheel.generate_a_scans())
    assert abs((alarm.angle_deg - position_mm / 8 + 180) % 360 - 180) < 3
    assert (alarm.depth_mm, alarm.by) == (pytest.approx(40, abs=2), "network")


def test_recording_and_b_scan_directory_yield_same_alarm(tmp_path):
    (tmp_path / "probe.toml").write_text(
        "".join(
            f"{key} = {value!r}\n"
            for key, value in NARROW_PROFILE.model_dump(exclude_defaults=True).items()
        )
    )
    results = []
    for name in ("turn.flawd", "turn"):
        run_cli(
            "simulate",
            "wheel",
            "--seed",
            4,
            "--instrument",
            "probe.toml",
            "--out",
            name,
            cwd=tmp_path,
        )
        alarm, verdict, _ = run_scan(name, "--instrument", "probe.toml", cwd=tmp_path)
        results.append((alarm["class"], alarm["angle_deg"], alarm["depth_mm"], verdict["verdict"]))
    assert results[0] == results[1]
    assert results[0][-1] == "not_ok"
    (tmp_path / "turn/channel_023.png").unlink()
    assert "lost_frames" in str(run_scan("turn", "--instrument", "probe.toml", cwd=tmp_path))
