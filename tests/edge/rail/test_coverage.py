from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.simulators.rail.motion import select_steps
from edge.core.events import Untested
from edge.core.messages import FrameLoss, InstrumentSettings, Session
from edge.rail.inspection import RailInspection
from testkit.rail_builders import (
    AVICON_PROFILE,
    FailingDetector,
    compute_run_coverage,
    drop_echoes,
    end_inspection,
    filter_alarms,
    get_alarm_positions,
    restart_inspection,
    simulate_rail,
)

RAIL = simulate_rail(9000, cracks=[2500, 5200])
LAST_STEP = len(RAIL.position_mm) - 1
REAR_MM, FRONT_MM = AVICON_PROFILE.sweep_mm
moves = st.integers(-1200, 1500) | st.integers(-30, 30)
legs = st.lists(
    st.tuples(moves, st.sampled_from(["walk"] * 4 + ["lose", "restart", "stop"])),
    min_size=1,
    max_size=9,
)


def iter_leg_steps(legs):
    start = 1000
    for move, kind in [(1, "walk"), *legs, (3, "walk")]:
        stop = int(np.clip(start + move, 0, LAST_STEP))
        if stop != start:
            yield np.arange(start, stop, np.sign(stop - start)) + np.sign(stop - start), kind
        start = stop


def get_coverage_intervals(events):
    return compute_run_coverage(events).entries


def get_untested_intervals(events):
    return [
        (entry.reason, round(entry.from_mm), round(entry.to_mm))
        for entry in get_coverage_intervals(events)
        if entry.reason not in (None, "edge")
    ]


def inspect_messages(detector, messages):
    inspection = RailInspection(AVICON_PROFILE, detector)
    return [
        event for message in messages for event in inspection.process_messages([message])
    ] + end_inspection(inspection)


@given(legs)
def test_inspected_and_untested_intervals_partition_travel(rail_detector, legs):
    inspection, events, received = (
        RailInspection(AVICON_PROFILE, rail_detector),
        [],
        np.zeros(LAST_STEP + 1, bool),
    )
    for steps, kind in iter_leg_steps(legs):
        if kind == "lose":
            events += inspection.process_messages([FrameLoss("test")])
            continue
        if kind == "restart":
            events += inspection.handle_interruption("restart")
            inspection = restart_inspection(inspection, events, rail_detector)
        received[steps] = True
        events += inspection.process_messages([select_steps(RAIL, steps)]) + (
            inspection.handle_pause() if kind == "stop" else []
        )
    intervals, covered_mm = (
        get_coverage_intervals(events + end_inspection(inspection)),
        RAIL.position_mm[received],
    )
    assert all(
        left.to_mm == right.from_mm
        for left, right in pairwise(intervals)
        if left.stretch == right.stretch
    )
    if len(covered_mm) > 1:
        ends_mm = min(entry.from_mm for entry in intervals), max(entry.to_mm for entry in intervals)
        assert ends_mm == (covered_mm[0], covered_mm[-1])
    for entry in (entry for entry in intervals if entry.reason is None):
        needed_mm = covered_mm[
            (covered_mm >= entry.from_mm - FRONT_MM - 4) & (covered_mm <= entry.to_mm - REAR_MM + 4)
        ]
        assert (
            np.diff([entry.from_mm - FRONT_MM, *needed_mm, entry.to_mm - REAR_MM]).max()
            < 2.2 * AVICON_PROFILE.step_mm
        )


@given(st.lists(moves, min_size=1, max_size=6), st.integers(5, 700))
def test_results_are_independent_of_frame_size(rail_detector, moves, block_steps):
    echoes = select_steps(
        RAIL,
        np.concatenate([steps for steps, _ in iter_leg_steps([(move, "walk") for move in moves])]),
    )
    unsplit_events, split_events = (
        inspect_messages(rail_detector, [echoes]),
        inspect_messages(rail_detector, echoes.split_into_blocks(block_steps)),
    )
    assert filter_alarms(split_events) == filter_alarms(unsplit_events)
    assert get_coverage_intervals(split_events) == get_coverage_intervals(unsplit_events)


def test_restart_marks_rail_after_last_result_untested(rail_detector):
    first = RailInspection(AVICON_PROFILE, rail_detector)
    events = first.process_messages([RAIL.slice_steps(0, 2200)])
    second = restart_inspection(first, events, rail_detector)
    events += second.process_messages([RAIL.slice_steps(2200, LAST_STEP)]) + end_inspection(second)
    ((reason, from_mm, to_mm),) = get_untested_intervals(events)
    assert reason == "restart"
    assert 2600 < from_mm < 4070 < to_mm < 4300
    assert get_alarm_positions(events) == [2500, 5200]


@pytest.mark.parametrize(
    ("inserted", "reason"),
    [
        ([FrameLoss("test")], "lost_frames"),
        ([select_steps(RAIL, np.arange(2000, 2100, 4))], "overspeed"),
        ([replace(RAIL.slice_steps(2000, 2100), quality_flag="coupling")], "coupling"),
        (
            [
                InstrumentSettings("other"),
                RAIL.slice_steps(2000, 2100),
                InstrumentSettings("avicon31"),
            ],
            "instrument",
        ),
        (
            [
                replace(
                    RAIL.slice_steps(2000, 2100), channel=RAIL.slice_steps(2000, 2100).channel + 9
                )
            ],
            "instrument",
        ),
    ],
)
def test_break_invalidates_full_beam_sweep(rail_detector, inserted, reason):
    events = inspect_messages(
        rail_detector, [RAIL.slice_steps(0, 2000), *inserted, RAIL.slice_steps(2100, LAST_STEP)]
    )
    ((actual_reason, from_mm, to_mm),) = get_untested_intervals(events)
    assert actual_reason == reason
    assert (from_mm, to_mm) == pytest.approx((3700 + REAR_MM, 3885 + FRONT_MM), abs=4)
    assert {event.reason for event in events if isinstance(event, Untested)} == {reason}


def test_repeat_pass_fills_coverage_gap(rail_detector):
    second_pass = select_steps(RAIL, np.r_[2999:1500:-1, 1500:LAST_STEP])
    assert not get_untested_intervals(
        inspect_messages(
            rail_detector,
            [
                RAIL.slice_steps(0, 2000),
                FrameLoss("test"),
                RAIL.slice_steps(2100, 3000),
                second_pass,
            ],
        )
    )


def test_engine_failure_marks_all_rail_untested(rail_detector):
    assert [
        entry.reason
        for entry in get_coverage_intervals(
            inspect_messages(FailingDetector(rail_detector), [RAIL])
        )
    ] == ["engine"]


def test_web_probe_silent_at_joint_marks_rail_untested(rail_detector):
    echoes = simulate_rail(9000, joints=[3000], seed=2)
    assert not get_untested_intervals(inspect_messages(rail_detector, [echoes]))
    ((reason, from_mm, to_mm),) = get_untested_intervals(
        inspect_messages(rail_detector, [drop_echoes(echoes, echoes.channel == 7)])
    )
    assert (reason, from_mm) == ("silent_channel", 0)
    assert to_mm > 8990


def test_position_continues_after_encoder_reset(rail_detector):
    later = RAIL.slice_steps(2000, LAST_STEP)
    reset = replace(later, position_mm=later.position_mm - later.position_mm[0])
    events = inspect_messages(
        rail_detector, [Session(1), RAIL.slice_steps(0, 2000), Session(2), reset]
    )
    assert get_alarm_positions(events) == [2500, 5200]
    (_, from_mm, at_mm), (_, resume_mm, to_mm) = gaps = get_untested_intervals(events)
    assert [reason for reason, _, _ in gaps] == ["restart"] * 2
    assert (from_mm, at_mm, resume_mm, to_mm) == pytest.approx(
        (3698 + REAR_MM, 3698, 3698, 3698 + FRONT_MM), abs=2
    )


def test_rail_without_frames_is_untested_while_other_rail_continues(rail_detector):
    events = inspect_messages(rail_detector, [RAIL, replace(RAIL.slice_steps(0, 1001), rail=1)])
    assert get_untested_intervals(events) == [("lost_frames", 1850, round(RAIL.position_mm[-1]))]
