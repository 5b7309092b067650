"""Parameters reach the pipeline, and are not part of the reference check's digest."""

from dataclasses import replace

from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import create_reference_wheel
from edge.wheel.inspection import WheelInspection
from edge.wheel.parameters import DEFAULT_PARAMETERS, SeverityParameters, SignalParameters
from edge.wheel.plc.handshake import REFERENCE, WHEEL, StartJob
from edge.wheel.recipe import KnownReflector, Recipe
from edge.wheel.scan import ChannelGroup, scan_groups
from tests.support.wheel_builders import NARROW_PROFILE, simulate_wheel


def test_scan_applies_severity_parameters(wheel_detector):
    flaw = Reflector("internal", 900, 40, 10, 20, half_length_mm=10, curvature=0)
    groups = [ChannelGroup(list(simulate_wheel(flaw).generate_a_scans()), NARROW_PROFILE)]
    for min_db, expected in ((-40, "high"), (40, "low")):
        parameters = replace(DEFAULT_PARAMETERS, severity=SeverityParameters(min_db, min_db))
        events = scan_groups(groups, wheel_detector, Recipe(), parameters=parameters)
        assert [event.severity for event in events if event.kind == "alarm"] == [expected]


def test_changed_parameter_changes_verdict_and_retains_reference_check(wheel_detector):
    recipe = Recipe(reflectors=[KnownReflector(angle_deg=0, depth_mm=25)])

    def run_job(inspection, kind, simulated_wheel):
        inspection.handle_plc_request(StartJob(1, 1, kind, None, "W"))
        return inspection.process_messages(list(simulated_wheel.generate_a_scans()))[-2]

    default = WheelInspection(NARROW_PROFILE, wheel_detector, [recipe])
    assert run_job(default, REFERENCE, create_reference_wheel(NARROW_PROFILE, recipe, [10])).passed
    assert run_job(default, WHEEL, simulate_wheel()).verdict == "ok"

    parameters = replace(DEFAULT_PARAMETERS, signal=SignalParameters(min_channel_grass_fraction=1))
    strict = WheelInspection(NARROW_PROFILE, wheel_detector, [recipe], parameters=parameters)
    strict.restore_state(default.save_state(), history=None)
    assert strict.get_progress().needs_reference == ()
    verdict = run_job(strict, WHEEL, simulate_wheel())
    assert (verdict.verdict, verdict.code) == ("not_decidable", "coupling")
