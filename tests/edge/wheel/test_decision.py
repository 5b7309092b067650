"""The decision stage, and the guarantee that more evidence never lowers an alarm."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from calib.simulators.wheel.reflectors import Reflector
from edge.core.events import get_severity_rank
from edge.wheel.detection.candidates import Candidate
from edge.wheel.detection.decision import decide_outcomes
from edge.wheel.detection.plate_holes import HolePattern
from edge.wheel.detection.sizing import Echo
from edge.wheel.recipe import Recipe
from edge.wheel.scan import ChannelGroup, scan_groups
from tests.support.wheel_builders import NARROW_PROFILE, inspect_wheel, simulate_wheel

CIRCUMFERENCE_MM = 2880


def create_candidate(position_mm, length_mm, depth_mm, amplitude_db):
    echo = Echo(
        from_mm=position_mm - length_mm / 2,
        to_mm=position_mm + length_mm / 2,
        depth_mm=depth_mm,
        shallowest_mm=depth_mm - 1,
        deepest_mm=depth_mm + 1,
        max_depth_mm=depth_mm + 1,
        peak_level=100,
        is_weak=False,
        channel=3,
        channels=range(3, 5),
        channel_peak_levels=(100, 80),
        column=0,
        rows=(0, 1),
    )
    name = "rim_crack" if depth_mm > 60 else "internal"
    return Candidate(class_name=name, source="rule", score=1, amplitude_db=amplitude_db, echo=echo)


FLAW_SPECS = st.tuples(
    st.sampled_from([0, 30, 2870, 900]),
    st.sampled_from([20, 300]),
    st.sampled_from([20, 22, 29, 40, 58, 66]),
    st.integers(-15, 2),
)


def map_candidates_to_flaws(candidates):
    return {
        decision.candidate: decision.flaw
        for decision in decide_outcomes(candidates, HolePattern(), CIRCUMFERENCE_MM)
    }


@settings(max_examples=300)
@given(st.lists(FLAW_SPECS, max_size=6), st.lists(FLAW_SPECS, max_size=3), st.data())
def test_additional_longer_or_stronger_flaws_never_lower_an_alarm(flaws, extra_flaws, data):
    def create_enlarged_candidate(position_mm, length_mm, depth_mm, amplitude_db):
        extra_length_mm, extra_db = data.draw(st.tuples(*[st.sampled_from([0, 6, 200])] * 2))
        return create_candidate(
            position_mm, length_mm + extra_length_mm, depth_mm, amplitude_db + extra_db
        )

    enlarged = [create_enlarged_candidate(*flaw) for flaw in flaws]
    flaw_by_candidate = map_candidates_to_flaws(
        data.draw(st.permutations(enlarged + [create_candidate(*spec) for spec in extra_flaws]))
    )
    for flaw, candidate in zip(flaws, enlarged, strict=True):
        (isolated,) = map_candidates_to_flaws([create_candidate(*flaw)]).values()
        assert get_severity_rank(flaw_by_candidate[candidate].severity) >= get_severity_rank(
            isolated.severity
        )
        assert flaw_by_candidate[candidate].amplitude_db >= isolated.amplitude_db
        assert flaw_by_candidate[candidate].max_depth_mm >= isolated.max_depth_mm


def test_strong_flaw_rejects_wheel_despite_adjacent_weak_flaw(wheel_detector):
    strong_flaw = Reflector("internal", 900, 40, 10, 20, half_length_mm=10, curvature=0)
    (isolated,), *_ = inspect_wheel(wheel_detector, simulate_wheel(strong_flaw).generate_a_scans())
    recipe = Recipe(reject_from_db=isolated.amplitude_db - 1.5)
    for offset_mm in (-34, -26, 26, 34):
        weak_flaw = replace(strong_flaw, position_mm=900 + offset_mm, snr_db=11)
        assert (
            inspect_wheel(
                wheel_detector, simulate_wheel(strong_flaw, weak_flaw).generate_a_scans(), recipe
            )[1]
            == "not_ok"
        )


def test_all_plate_holes_are_explained(wheel_detector):
    events = list(
        scan_groups(
            [ChannelGroup(simulate_wheel().generate_a_scans(), NARROW_PROFILE)],
            wheel_detector,
            Recipe(),
        )
    )
    holes = [
        event for event in events if event.kind == "explained" and "a plate hole" in event.reason
    ]
    assert len({round((hole.angle_deg - holes[0].angle_deg) % 360 / 60) % 6 for hole in holes}) == 6
