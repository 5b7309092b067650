from dataclasses import replace

import numpy as np
import pytest

from calib.simulators.rail.motion import select_steps
from edge.core.events import Landmark, ReferenceCheckResult, Sighting, Untested
from edge.core.messages import GnssFix, Mark, Start
from edge.core.run_config import Reflector, RunConfig
from edge.link.profile import load_profile
from edge.rail.inspection import RailInspection
from edge.rail.scan import scan_rail
from testkit.rail_builders import (
    AVICON_PROFILE,
    EmptyDetector,
    drop_echoes,
    end_inspection,
    filter_alarms,
    get_alarm_positions,
    simulate_rail,
)

CRACKED = simulate_rail(6000, cracks=[3000])


@pytest.fixture
def inspection(rail_detector):
    return RailInspection(AVICON_PROFILE, rail_detector)


@pytest.mark.parametrize("shift_mm", [*range(0, 528, 44), -1e6, 9e8])
def test_flaw_gives_one_alarm_at_any_window_offset(rail_detector, shift_mm):
    shifted = replace(CRACKED, position_mm=CRACKED.position_mm + shift_mm)
    (alarm,) = filter_alarms(scan_rail([shifted], AVICON_PROFILE, rail_detector))
    assert (alarm.class_, alarm.severity) == ("base_crack", "high")
    assert alarm.position_mm == pytest.approx(3000 + shift_mm, abs=20)
    assert alarm.depth_mm == pytest.approx(174, abs=12)


def test_repeat_passes_add_sightings_and_clean_pass_keeps_alarm(inspection):
    step_indices = np.r_[0:2200, 2198:1000:-1, 1000:2200, 2198:1000:-1]
    clean = drop_echoes(CRACKED, CRACKED.channel > 0).slice_steps(1000, 3000)
    events = inspection.process_messages(
        [select_steps(CRACKED, step_indices), clean]
    ) + end_inspection(inspection)
    (alarm,) = filter_alarms(events)
    assert [(event.of, event.pass_) for event in events if isinstance(event, Sighting)] == [
        (alarm.id, pass_) for pass_ in (2, 3, 4)
    ]


@pytest.mark.parametrize("name", ["avicon31", "egt60"])
@pytest.mark.parametrize("x_mm", range(3000, 3528, 66))
def test_alarm_latency_is_under_one_metre_after_last_probe(rail_detector, name, x_mm):
    profile = load_profile(name)
    inspection, blocks = (
        RailInspection(profile, rail_detector),
        simulate_rail(7000, [x_mm], profile=profile).split_into_blocks(8),
    )
    at_mm = next(
        block.position_mm[-1]
        for block in blocks
        if filter_alarms(inspection.process_messages([block]))
    )
    assert at_mm + profile.offset_range_mm[0] - x_mm <= 1000


def test_pause_flushes_crossed_rail_without_duplicate_alarm(inspection):
    assert not filter_alarms(inspection.process_messages([CRACKED.slice_steps(0, 1680)]))
    assert get_alarm_positions(inspection.handle_pause()) == [3000]
    assert not filter_alarms(
        inspection.process_messages([CRACKED.slice_steps(1680, 4000)]) + end_inspection(inspection)
    )


def test_interleaved_rails_alarm_independently(inspection):
    other_rail = replace(simulate_rail(6000, cracks=[3000, 4500]), rail=1)
    interleaved = [
        block
        for pair in zip(
            CRACKED.split_into_blocks(50), other_rail.split_into_blocks(50), strict=True
        )
        for block in pair
    ]
    events = inspection.process_messages(interleaved) + end_inspection(inspection)
    assert sorted(
        zip(
            [alarm.rail for alarm in filter_alarms(events)],
            get_alarm_positions(events),
            strict=True,
        )
    ) == [
        (0, 3000),
        (1, 3000),
        (1, 4500),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_intermittent_back_wall_loss_gives_one_alarm_and_untested_rail(rail_detector, seed):
    rng, echoes = np.random.default_rng(seed), simulate_rail(8000)
    gaps_mm = np.full(90, 10.0) if seed == 0 else rng.uniform(10, 10 + 13 * seed, 90)
    edges_mm = 2500 + np.cumsum(np.column_stack([gaps_mm, gaps_mm * 7 / 3]))
    at_mm = echoes.position_mm[echoes.step]
    lost = (np.searchsorted(np.r_[2500, edges_mm], at_mm) % 2 == 1) & (at_mm < 5200)
    events = list(scan_rail([drop_echoes(echoes, lost)], AVICON_PROFILE, rail_detector))
    assert [(alarm.class_, alarm.by) for alarm in filter_alarms(events)] == [
        ("back_wall_loss", "rule")
    ]
    assert (
        sum(
            event.to_mm - event.from_mm
            for event in events
            if isinstance(event, Untested) and event.reason == "coupling"
        )
        > 2500
    )


def test_flaw_within_back_wall_loss_has_separate_alarm(rail_detector):
    at_mm = CRACKED.position_mm[CRACKED.step]
    uncoupled = drop_echoes(CRACKED, (CRACKED.channel == 0) & (at_mm > 1000) & (at_mm < 5000))
    assert [
        alarm.class_
        for alarm in filter_alarms(scan_rail([uncoupled], AVICON_PROFILE, rail_detector))
    ] == [
        "back_wall_loss",
        "base_crack",
    ]


def test_unclassified_strong_echoes_raise_rule_alarm(rail_detector):
    events = list(scan_rail([CRACKED], AVICON_PROFILE, EmptyDetector(rail_detector)))
    assert ([alarm.class_ for alarm in filter_alarms(events)], get_alarm_positions(events)) == (
        ["unexplained_echo"],
        [3000],
    )


def test_alarm_has_chainage_landmark_and_gnss_fix(inspection):
    echoes = simulate_rail(9000, cracks=[4000, 7500], joints=[2000], seed=2)
    events = inspection.execute_command(
        Start(RunConfig(start_km=12, direction="down"))
    ) + inspection.process_messages([echoes.slice_steps(0, 2200)])
    inspection.process_messages([GnssFix(50.1, 8.6)])
    events += inspection.process_messages(
        [echoes.slice_steps(2200, 3501), Mark("post", 11_990), echoes.slice_steps(3501, 9000)]
    )
    first, second = filter_alarms(events + end_inspection(inspection))
    assert [event.class_ for event in events if isinstance(event, Landmark)] == ["joint", "mark"]
    assert (first.chainage_m, second.chainage_m) == pytest.approx((11_996, 11_988.975), abs=0.03)
    assert (first.landmark, second.landmark, first.latitude) == ("joint", "post", 50.1)
    assert (first.from_landmark_mm, second.from_landmark_mm) == pytest.approx((2000, 1025), abs=30)


def test_gnss_movement_without_steps_reports_encoder_stall(inspection):
    inspection.process_messages([CRACKED.slice_steps(0, 500)])
    assert not inspection.process_messages([GnssFix(50.1, 8.6)]) + inspection.process_messages(
        [GnssFix(50.10005, 8.6)]
    )
    assert [
        event.reason
        for event in inspection.process_messages([GnssFix(50.1003, 8.6)])
        if isinstance(event, Untested)
    ] == ["encoder"]


@pytest.mark.parametrize(
    ("reflectors_mm", "missed"), [([3000], ()), ([3000, 3040], ("3040",)), ([4500], ("4500",))]
)
def test_reference_check_reports_missed_reflectors(inspection, reflectors_mm, missed):
    inspection.execute_command(
        Start(
            RunConfig(
                reflectors=[
                    Reflector(name=str(x_mm), position_mm=x_mm, probes=["F42"])
                    for x_mm in reflectors_mm
                ]
            )
        )
    )
    (check,) = [
        event
        for event in inspection.process_messages([CRACKED]) + end_inspection(inspection)
        if isinstance(event, ReferenceCheckResult)
    ]
    assert (check.passed, check.missed) == (not missed, missed)


def test_holes_without_0_degree_arc_raise_no_alarm(rail_detector):
    echoes = simulate_rail(6000, joints=[3000], seed=2)
    no_arcs = drop_echoes(echoes, (echoes.channel == 0) & (echoes.time_us < 50))
    assert not filter_alarms(scan_rail([no_arcs], AVICON_PROFILE, rail_detector))
