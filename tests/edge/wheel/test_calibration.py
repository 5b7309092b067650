"""Amplitude calibration from the reference wheel, and detection of gain changes."""

from dataclasses import replace

import pytest
import tomli_w

from calib.simulate import generate_wheel_messages, write_simulation
from calib.simulators.wheel.probe import SimulatedProbe
from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import REFERENCE_SNR_DB, create_reference_wheel
from edge.core.events import ReferenceCheckResult, Verdict, WheelAlarm
from edge.core.faults import FaultCode
from edge.core.messages import InstrumentSettings
from edge.wheel.inspection import WheelInspection
from edge.wheel.plc import handshake
from edge.wheel.plc.handshake import StartJob
from edge.wheel.recipe import KnownReflector, Recipe
from testkit.rail_builders import run_scan
from tests.support.wheel_builders import NARROW_PROFILE, inspect_wheel, simulate_wheel

REFLECTORS = KnownReflector(angle_deg=0, depth_mm=25), KnownReflector(angle_deg=100, depth_mm=55)
RECIPE = Recipe(reflectors=REFLECTORS, reject_from_db=-6)
DEFAULT_PROBE = SimulatedProbe.create_default(NARROW_PROFILE)


def run_job(inspection, wheel, kind=handshake.WHEEL, leading_messages=()):
    events = inspection.handle_plc_request(
        StartJob(1, 1, kind, None, "W")
    ) + inspection.process_messages([*leading_messages, *wheel.generate_a_scans()])
    (result,) = [event for event in events if isinstance(event, Verdict | ReferenceCheckResult)]
    return result, [event for event in events if isinstance(event, WheelAlarm)]


def run_reference_check(inspection, gain_db=0, recipe=RECIPE, **options):
    wheel = create_reference_wheel(
        NARROW_PROFILE, recipe, [int(10 + gain_db)], DEFAULT_PROBE.apply_gain(gain_db)
    )
    return run_job(inspection, wheel, handshake.REFERENCE, **options)[0]


@pytest.fixture
def inspection(wheel_detector):
    inspection = WheelInspection(NARROW_PROFILE, wheel_detector, [RECIPE])
    assert inspection.get_progress().fault.code is FaultCode.REFERENCE_DUE
    assert run_reference_check(
        inspection, leading_messages=[InstrumentSettings("paut120", 40)]
    ).passed
    assert inspection.get_progress().fault is None
    return inspection


def create_flawed_wheel(depth_mm=25, channel=6, offset_db=0, probe=DEFAULT_PROBE):
    """Return the reference wheel with one flaw in place of its reflectors."""
    wheel = create_reference_wheel(NARROW_PROFILE, RECIPE, [0], probe)
    wheel.flaws = (Reflector("flaw", 900, depth_mm, channel, REFERENCE_SNR_DB + offset_db, 5),)
    return wheel


def test_amplitude_is_corrected_for_depth_and_channel(inspection):
    weakest, strongest = int(DEFAULT_PROBE.gain.argmin()), int(DEFAULT_PROBE.gain.argmax())
    for depth_mm, channel in ((25, weakest), (40, strongest), (55, weakest)):
        _, (alarm,) = run_job(inspection, create_flawed_wheel(depth_mm, channel))
        assert alarm.amplitude_db == pytest.approx(0, abs=1)
    verdict, (alarm,) = run_job(inspection, create_flawed_wheel(offset_db=-7.5))
    assert (verdict.verdict, alarm.amplitude_db) == ("ok", pytest.approx(-7.5, abs=1.2))


@pytest.mark.parametrize("gain_db", [-2, -4, -9])
def test_gain_drop_is_compensated_or_not_decidable(inspection, gain_db):
    verdict, (alarm,) = run_job(
        inspection, create_flawed_wheel(probe=DEFAULT_PROBE.apply_gain(gain_db))
    )
    assert (verdict.verdict, alarm.amplitude_db) == ("not_ok", pytest.approx(0, abs=2))
    verdict, _ = run_job(
        inspection, simulate_wheel(seed=3, probe=DEFAULT_PROBE.apply_gain(gain_db))
    )
    assert verdict.code == ("gain" if gain_db < -5 else None)


def test_grass_level_out_of_range_is_not_decidable(inspection):
    assert (
        run_job(inspection, simulate_wheel(probe=replace(DEFAULT_PROBE, grass_level=60)))[0].code
        == "noise"
    )
    assert (
        run_job(inspection, simulate_wheel(probe=replace(DEFAULT_PROBE, grass_level=9)))[0].code
        == "gain"
    )


def test_reported_gain_drop_and_weak_channel_are_detected(inspection):
    weak_probe = replace(
        DEFAULT_PROBE,
        gain=DEFAULT_PROBE.gain * [0.3 if channel == 7 else 1 for channel in range(24)],
    )
    assert (
        run_job(inspection, simulate_wheel(probe=weak_probe))[0].reasons[0].endswith("on channel 7")
    )
    assert (
        run_job(inspection, simulate_wheel(), leading_messages=[InstrumentSettings("paut120", 34)])[
            0
        ].code
        == "gain"
    )


@pytest.mark.parametrize("direction", [1, -1])
def test_cumulative_drift_over_3_db_fails_reference_check(inspection, direction):
    assert run_reference_check(inspection, 2 * direction).passed
    passed, _ = run_job(inspection, simulate_wheel(probe=DEFAULT_PROBE.apply_gain(2 * direction)))
    failed = run_reference_check(inspection, 4 * direction)
    assert (failed.passed, failed.runs_in_doubt) == (False, (passed.run,))
    fault = inspection.get_progress().fault
    assert fault.code is FaultCode.REFERENCE_FAILED
    assert "the height of 0° at 25 mm" in fault.detail


def test_stated_reflector_amplitude_applies_to_first_check(wheel_detector):
    recipe = Recipe(reflectors=(KnownReflector(angle_deg=0, depth_mm=25, percent=80),))
    assert not run_reference_check(
        WheelInspection(NARROW_PROFILE, wheel_detector, [recipe]), recipe=recipe
    ).passed


def test_reference_wheel_explains_circumferential_echo(wheel_detector):
    def add_groove(wheel):
        wheel.flaws += (Reflector("groove", 0, 70, 20, 14, 3000, curvature=0),)
        return wheel

    inspection = WheelInspection(NARROW_PROFILE, wheel_detector, [RECIPE])
    assert run_job(inspection, add_groove(simulate_wheel()))[0].verdict != "ok"
    assert run_job(
        inspection,
        add_groove(create_reference_wheel(NARROW_PROFILE, RECIPE, [0])),
        handshake.REFERENCE,
    )[0].passed
    assert run_job(inspection, add_groove(simulate_wheel()))[1] == []


def test_uncalibrated_finding_near_reject_level_is_not_decidable(wheel_detector):
    frames = list(create_flawed_wheel().generate_a_scans())
    (alarm,), *_ = inspect_wheel(wheel_detector, frames)
    recipes = [Recipe(reject_from_db=alarm.amplitude_db + margin_db) for margin_db in (-1, 3, 7)]
    verdicts = [inspect_wheel(wheel_detector, frames, recipe)[1] for recipe in recipes]
    assert verdicts == ["not_ok", "not_decidable", "ok"]


def test_scan_calibrates_from_reference_recording(tmp_path):
    wheels = {
        "r": create_reference_wheel(NARROW_PROFILE, RECIPE, [0]),
        "w": create_flawed_wheel(probe=DEFAULT_PROBE.apply_gain(-9)),
    }
    for name, wheel in wheels.items():
        write_simulation(
            tmp_path / f"{name}.flawd", generate_wheel_messages(wheel, 1), NARROW_PROFILE
        )
    for name, settings in (("probe", NARROW_PROFILE), ("recipe", RECIPE)):
        (tmp_path / name).write_text(tomli_w.dumps(settings.model_dump(exclude_defaults=True)))
    options = "--instrument", "probe", "--recipe", "recipe", "--reference", "r.flawd"
    alarm, *_, verdict, _ = run_scan("w.flawd", *options, cwd=tmp_path)
    assert (verdict["verdict"], alarm["amplitude_db"]) == ("not_ok", pytest.approx(0, abs=2))
