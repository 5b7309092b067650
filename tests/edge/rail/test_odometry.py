"""Position, stretches and chainage."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.simulators.rail.motion import select_steps
from edge.core.errors import InputError
from edge.core.events import Landmark, LocationUpdated, Stretch, TrackEvent
from edge.core.messages import End, FrameLoss, GnssFix, KeepAlive, Mark, Session, Start
from edge.core.run_config import RunConfig
from edge.core.toml_config import tomllib
from edge.link.profile import RailProfile
from edge.link.protocol import Decoder, Encoder
from edge.link.vendor import VendorReader
from edge.rail.inspection import RailInspection
from testkit.rail_builders import (
    AVICON_PROFILE,
    compute_run_coverage,
    end_inspection,
    filter_alarms,
    get_alarm_positions,
    load_excerpt,
    restart_inspection,
    shift_positions,
    simulate_rail,
    slice_by_position,
    splice_excerpt,
)
from tests.edge.link.test_vendor import LAYOUT, encode_vendor_frames

VENDOR_PROFILE = RailProfile.model_validate(AVICON_PROFILE.model_dump() | tomllib.loads(LAYOUT))
RUN_CONFIG = RunConfig(line="North", track="2", side="left", start_km=12.4)
FLAW_FREE_RAIL = simulate_rail(9000)


@pytest.fixture
def inspection(rail_detector):
    return RailInspection(AVICON_PROFILE, rail_detector)


def get_coverage_gaps(events):
    return [part for part in compute_run_coverage(events).untested if part.reason != "edge"]


def test_chainage_is_unsure_after_instrument_and_device_restart(
    inspection, rail_detector, build_cracked_rail
):
    first = build_cracked_rail(50_000, 9400)
    events = inspection.process_messages(
        [Start(RUN_CONFIG), Session(1), slice_by_position(first, 0, 20_000), FrameLoss("test")]
    )
    events += inspection.process_messages([slice_by_position(first, 21_000, 50_000)])
    inspection = restart_inspection(inspection, events, rail_detector)
    second = build_cracked_rail(40_000, 9400, 35_000)
    events += inspection.process_messages(
        [Session(2), slice_by_position(second, 1200, 30_000), Mark("post", 12_483)]
    )
    events += inspection.process_messages(
        [slice_by_position(second, 30_000, 40_000)]
    ) + end_inspection(inspection)
    assert get_alarm_positions(events) == [9400, 59_400, 85_000]
    assert [(round(alarm.chainage_m, 1), alarm.unsure) for alarm in filter_alarms(events)] == [
        (12_409.4, None),
        (12_459.4, True),
        (12_488, None),
    ]
    lost, before, after = get_coverage_gaps(events)
    assert (lost.reason, round(lost.from_chainage_m), lost.unsure) == ("lost_frames", 12_420, None)
    assert (before.reason, after.reason, after.unsure) == ("restart", "restart", True)
    assert before.to_mm == after.from_mm < 50_000 < 51_200 < after.to_mm


class InstrumentHarness:
    """An instrument of either protocol and an inspection, each of which can be restarted."""

    def __init__(self, vendor, detector, encoder_count):
        self.vendor, self.detector, self.encoder_count = vendor, detector, encoder_count
        self.profile = VENDOR_PROFILE if vendor else AVICON_PROFILE
        self.inspection, self.events = RailInspection(self.profile, detector), []
        self.encode, self.decode, self.read = Encoder(), Decoder(), VendorReader(VENDOR_PROFILE)

    def restart_instrument(self, keeps_count):
        self.encoder_count = self.encoder_count if keeps_count else 0
        if not self.vendor:
            self.encode = Encoder()

    def restart_device(self):
        self.inspection = restart_inspection(
            self.inspection, self.events, self.detector, self.profile
        )
        self.decode, self.read = Decoder(), VendorReader(VENDOR_PROFILE)
        if self.vendor:
            self.encode = Encoder()

    def drop_steps(self, step_count):
        self.encoder_count += step_count
        if step_count:
            self.encode(FrameLoss("missed"))

    def send_echoes(self, echoes):
        if self.vendor:
            messages = self.read(b"".join(encode_vendor_frames(echoes, self.encoder_count)))
        else:
            messages = shift_positions(
                echoes, self.encoder_count * AVICON_PROFILE.step_mm
            ).split_into_blocks(500)
        self.encoder_count += len(echoes.position_mm)
        decoded = [
            message
            for frame in self.encode.encode_frames(messages)
            for message in self.decode(frame)
        ]
        self.events += self.inspection.process_messages(decoded)


LEG = simulate_rail(2600, cracks=[1300])
LEG_STEPS = len(LEG.position_mm)
BREAK = st.tuples(
    st.sampled_from(["device", "instrument", "instrument, count kept", "both", "neither"]),
    st.integers(0, 3 * LEG_STEPS) | st.integers(0, 70_000) | st.sampled_from([0, LEG_STEPS]),
)


@given(st.booleans(), st.sampled_from([0, 20_000, 64_000]), st.lists(BREAK, min_size=1, max_size=4))
def test_new_rail_never_overlaps_old_rail_after_restart(
    rail_detector, vendor, encoder_count, breaks
):
    """Each leg is new rail with its own crack, at the same count if the encoder was reset."""
    harness = InstrumentHarness(vendor, rail_detector, encoder_count)
    harness.send_echoes(LEG)
    for restart_kind, missed_step_count in breaks:
        harness.events += harness.inspection.handle_pause()
        before = compute_run_coverage(harness.events).entries
        if restart_kind in ("instrument", "instrument, count kept", "both"):
            harness.restart_instrument(keeps_count="kept" in restart_kind)
        if restart_kind in ("device", "both"):
            harness.restart_device()
        harness.drop_steps(missed_step_count)
        harness.send_echoes(LEG)
        inspected = [
            entry for entry in compute_run_coverage(harness.events).entries if entry.reason is None
        ]
        for old in (entry for entry in before if entry.reason not in (None, "edge")):
            overlapping = [
                entry
                for entry in inspected
                if entry.from_mm < old.to_mm - 1 and entry.to_mm > old.from_mm + 1
            ]
            assert not [entry for entry in overlapping if entry.stretch == old.stretch]
    events = harness.events + end_inspection(harness.inspection)
    alarms_mm = [alarm.position_mm for alarm in filter_alarms(events)]
    assert len(alarms_mm) == len(breaks) + 1
    assert (np.diff(alarms_mm) > 1500).all()
    assert not [event for event in events if event.kind == "sighting"]
    assert compute_run_coverage(events).inspected_mm <= 2600 * len(alarms_mm)


@pytest.mark.parametrize(
    ("restart", "at_m", "crack_m"),
    [("device", 150, 155), ("instrument", 40, 60), ("instrument", 100, 104)],
)
def test_position_continues_across_vendor_counter_wraparound(rail_detector, restart, at_m, crack_m):
    harness = InstrumentHarness(True, rail_detector, 0)
    harness.send_echoes(simulate_rail(at_m * 1000))
    harness.restart_device() if restart == "device" else harness.restart_instrument(
        keeps_count=False
    )
    harness.send_echoes(
        simulate_rail((crack_m - at_m + 2) * 1000, cracks=[(crack_m - at_m) * 1000])
    )
    assert get_alarm_positions(harness.events) == [crack_m * 1000]


def test_alarms_and_gaps_do_not_merge_across_stretches(inspection):
    echoes = simulate_rail(6000, cracks=[3000])
    events = inspection.process_messages(
        [Session(1), echoes.slice_steps(0, 1000), FrameLoss("test"), echoes.slice_steps(1100, 3000)]
    )
    events += inspection.process_messages(
        [Session(2), select_steps(echoes, np.r_[3000:0:-1, 0:3200])]
    )
    events += end_inspection(inspection)
    assert [(alarm.stretch, alarm.escalates) for alarm in filter_alarms(events)] == [
        (1, None),
        (2, None),
    ]
    assert (1, "lost_frames") in [(gap.stretch, gap.reason) for gap in get_coverage_gaps(events)]


@pytest.mark.parametrize("jump_mm", [-5000, 30_000])
def test_encoder_jump_on_both_rails_begins_one_stretch(inspection, jump_mm):
    echoes = simulate_rail(5000, cracks=[2500])
    both = [
        replace(part, rail=rail)
        for part in (echoes, shift_positions(echoes, 5000 + jump_mm))
        for rail in (0, 1)
    ]
    events = inspection.process_messages(both) + end_inspection(inspection)
    assert [event.stretch for event in events if isinstance(event, Stretch)] == [1, 2]
    alarms = filter_alarms(events)
    assert sorted((alarm.stretch, alarm.rail, bool(alarm.unsure)) for alarm in alarms) == [
        (1, 0, False), (1, 1, False), (2, 0, True), (2, 1, True)
    ]  # fmt: skip


def test_encoder_stall_makes_position_unsure(inspection):
    events = inspection.process_messages(
        [FLAW_FREE_RAIL.slice_steps(0, 999), GnssFix(50.1, 8.6), GnssFix(50.1003, 8.6)]
    )
    assert not inspection.get_progress().unsure
    events += inspection.process_messages([FLAW_FREE_RAIL.slice_steps(999, 2000)])
    assert (
        inspection.get_progress().unsure,
        {gap.reason for gap in get_coverage_gaps(events)},
    ) == (
        True,
        {"encoder"},
    )


@pytest.mark.parametrize("session", [1, 2])
def test_run_started_with_link_down_is_unsure(inspection, build_cracked_rail, session):
    inspection.process_messages([Session(1), slice_by_position(FLAW_FREE_RAIL, 0, 1000), End()])
    events = inspection.execute_command(Start(RUN_CONFIG, link_down=True))
    events += inspection.process_messages(
        [Session(session), shift_positions(build_cracked_rail(4000, 2000), 6000), End()]
    )
    (alarm,), (gap,) = filter_alarms(events), get_coverage_gaps(events)
    assert (alarm.unsure, gap.unsure, gap.reason) == (True, True, "lost_frames")
    assert gap.from_mm == pytest.approx(1000 if session == 1 else 6000, abs=2)


def test_position_stays_sure_if_stationary_while_link_is_down(inspection):
    inspection.process_messages([Session(1), slice_by_position(FLAW_FREE_RAIL, 0, 1000), End()])
    events = inspection.process_messages(
        [
            Start(RUN_CONFIG, link_down=True),
            FrameLoss("test"),
            slice_by_position(FLAW_FREE_RAIL, 1000, 4000),
        ]
    )
    assert (
        inspection.get_progress().unsure,
        get_coverage_gaps(events + end_inspection(inspection)),
    ) == (
        False,
        [],
    )


@pytest.mark.parametrize("command", [End(link_down=True), Start(RUN_CONFIG, link_down=True)])
def test_run_ended_with_link_down_reports_lost_frames(inspection, command):
    events = inspection.process_messages(
        [Start(RUN_CONFIG), FLAW_FREE_RAIL]
    ) + inspection.handle_interruption("lost_frames")
    (gap,) = get_coverage_gaps(events + inspection.execute_command(command))
    assert (gap.reason, gap.to_chainage_m) == ("lost_frames", pytest.approx(12_409, abs=0.01))


def test_post_marked_with_link_down_is_sure_only_if_stationary(rail_detector):
    for resume_mm, unsure in ((4000, False), (5000, True)):
        inspection = RailInspection(AVICON_PROFILE, rail_detector)
        inspection.process_messages(
            [Start(RUN_CONFIG), slice_by_position(FLAW_FREE_RAIL, 0, 4000), FrameLoss("test")]
        )
        inspection.execute_command(Mark("post", 12_405, link_down=True))
        inspection.process_messages([slice_by_position(FLAW_FREE_RAIL, resume_mm, 9000)])
        assert inspection.get_progress().unsure == unsure


@pytest.mark.parametrize(
    ("marks", "chainage_m"),
    [
        ([Mark("post", 12_410), Mark("post", 12_420)], 12_422),
        ([Mark("post", 124_020)], 12_405),
        ([Mark("post", 12_410), Mark("post", 124_020)], 12_412),
        ([Mark("post", 124_020, force=True)], 124_022),
        ([Mark("post", 124_020, force=True), Mark("post", 12_402)], 12_404),
    ],
)
def test_post_is_applied_or_rejected_without_side_effects(
    inspection, rail_detector, marks, chainage_m
):
    echoes = simulate_rail(7000, cracks=[5000])
    events, refusals = (
        inspection.process_messages([Start(RUN_CONFIG), slice_by_position(echoes, 0, 3000)]),
        [],
    )
    for mark in marks:
        try:
            events += inspection.execute_command(mark)
        except InputError as error:
            refusals.append("--force" in str(error))
    assert refusals == [True for mark in marks if mark.chainage_m > 20_000 and not mark.force]
    inspection = restart_inspection(inspection, events, rail_detector)
    (alarm,) = filter_alarms(inspection.process_messages([slice_by_position(echoes, 3000, 7000)]))
    assert alarm.chainage_m == pytest.approx(chainage_m, abs=0.03)


def test_implausible_post_from_instrument_is_stored_as_text(inspection):
    (mark,) = [
        event
        for event in inspection.process_messages(
            [Start(RUN_CONFIG), FLAW_FREE_RAIL, Mark("p", 124_020)]
        )
        if event.kind == "landmark"
    ]
    assert (mark.text, mark.post, round(mark.chainage_m)) == ("p (km 124.02 refused)", None, 12_409)


@pytest.mark.parametrize("phase_mm", range(0, 528, 48))
def test_flaw_just_before_joint_is_located_from_that_joint(rail_detector, shared_data, phase_mm):
    joint, at_mm = load_excerpt(shared_data, 82), 14_000 + phase_mm
    joint_events = RailInspection(AVICON_PROFILE, rail_detector).process_messages([joint, End()])
    (joint_mm,) = [event.position_mm for event in joint_events if isinstance(event, Landmark)]
    echoes = splice_excerpt(
        simulate_rail(17_000), joint, at_mm + 350 - joint_mm + joint.position_mm[0]
    )
    echoes = splice_excerpt(
        echoes, slice_by_position(load_excerpt(shared_data, 661), 0, 260), at_mm - 180
    )
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    messages = [
        Start(RUN_CONFIG),
        slice_by_position(echoes, 0, 1300),
        Mark("post"),
        *slice_by_position(echoes, 1300, 1e9).split_into_blocks(32),
    ]
    events = [event for message in messages for event in inspection.process_messages([message])]
    (alarm,) = [alarm for alarm in filter_alarms(events) if alarm.class_ == "base_crack"]
    assert (alarm.landmark, alarm.walk) == ("joint", "down")
    assert alarm.from_landmark_mm == pytest.approx(-350, abs=30)


def test_later_nearer_joint_updates_alarm_location(inspection):
    echoes = simulate_rail(16_000, cracks=[12_000], joints=[2000, 14_000], seed=2)
    events = inspection.process_messages([Start(RunConfig(direction="down")), echoes])
    alarm, (update,) = (
        filter_alarms(events)[0],
        [event for event in events if isinstance(event, LocationUpdated)],
    )
    assert (round(alarm.from_landmark_mm, -2), alarm.walk) == (10_000, "down")
    assert (update.of, round(update.from_landmark_mm, -2), update.walk) == (alarm.id, -2000, "up")


def test_track_events_include_line_track_side_and_chainage(inspection):
    echoes = replace(simulate_rail(9000, cracks=[4000], joints=[2000], seed=2), rail=1)
    reverse_pass = select_steps(echoes, np.r_[3000:1500:-1])
    messages = [
        Start(RUN_CONFIG),
        KeepAlive(),
        echoes.slice_steps(0, 500),
        FrameLoss("test"),
        echoes.slice_steps(600, 3000),
        reverse_pass,
    ]
    events = inspection.process_messages([*messages, Mark("bridge"), End()])
    records = [
        event.to_dict()
        for event in events + compute_run_coverage(events).untested
        if isinstance(event, TrackEvent)
    ]
    kinds = {"stretch", "untested", "landmark", "alarm", "sighting"}
    assert {record["event"] for record in records} == kinds
    for record in records:
        assert (record["line"], record["track"]) == ("North", "2")
        assert record.get("side") == ("right" if "rail" in record else None)
        assert 12_399 < record.get("chainage_m", record.get("to_chainage_m")) < 12_409


@pytest.mark.parametrize(
    ("interruptions", "unsure"), [([], None), (["restart"], True), ([FrameLoss("again")], True)]
)
def test_post_marked_after_frame_loss_applies_at_next_step(
    inspection, rail_detector, build_cracked_rail, interruptions, unsure
):
    events = inspection.process_messages(
        [Start(RUN_CONFIG), FLAW_FREE_RAIL, FrameLoss("test"), KeepAlive()]
    )
    events += inspection.execute_command(Mark("post", 12_450))
    if interruptions == ["restart"]:
        inspection = restart_inspection(inspection, events, rail_detector)
    else:
        events += inspection.process_messages(interruptions)
    events += inspection.process_messages(
        [shift_positions(build_cracked_rail(7000, 5000), 50_000), End()]
    )
    (alarm,), (gap,) = filter_alarms(events), get_coverage_gaps(events)
    assert (round(alarm.chainage_m, 1), alarm.unsure, alarm.landmark) == (12_455, unsure, "post")
    assert (gap.from_chainage_m, gap.to_chainage_m) == pytest.approx((12_409, 12_450), abs=1)


def test_run_ended_after_frame_loss_reports_lost_frames(inspection):
    events = inspection.process_messages(
        [Start(RUN_CONFIG), FLAW_FREE_RAIL, FrameLoss("test"), KeepAlive(), End()]
    )
    assert [gap.reason for gap in get_coverage_gaps(events)] == ["lost_frames"]


@pytest.mark.parametrize("count_ratio", [0, 0.1])
def test_encoder_quality_flag_makes_position_unsure(inspection, count_ratio):
    slipping = replace(
        FLAW_FREE_RAIL,
        position_mm=9000 + count_ratio * FLAW_FREE_RAIL.position_mm,
        quality_flag="encoder",
    )
    after = shift_positions(simulate_rail(4000, cracks=[2000]), slipping.position_mm[-1] + 2)
    events = inspection.process_messages(
        [Start(RUN_CONFIG), FLAW_FREE_RAIL, *slipping.split_into_blocks(999), after, End()]
    )
    assert [alarm.unsure for alarm in filter_alarms(events)] == [True]
    assert {gap.reason for gap in get_coverage_gaps(events)} == {"encoder"}


def test_post_matching_opposite_direction_is_rejected(inspection):
    inspection.process_messages([Start(RUN_CONFIG), simulate_rail(20_000)])
    with pytest.raises(InputError, match="fits the other --direction"):
        inspection.execute_command(Mark("post", 12_381))
    inspection.execute_command(Mark("post", 12_440))


def test_corrected_post_updates_chainage_of_earlier_alarms(inspection):
    echoes = simulate_rail(9000, cracks=[6000])
    inspection.process_messages(
        [Start(RUN_CONFIG), echoes.slice_steps(0, 1000), Mark("typo", 12_420)]
    )
    (alarm,) = filter_alarms(
        inspection.process_messages([select_steps(echoes, np.r_[1000:4500, 4500:998:-1])])
    )
    (update,) = [
        event
        for event in inspection.execute_command(Mark("post", 12_402))
        if isinstance(event, LocationUpdated)
    ]
    assert (round(alarm.chainage_m), round(alarm.apply_location_update(update).chainage_m)) == (
        12_424,
        12_406,
    )


def test_rail_without_frames_warns_every_ten_metres(inspection):
    inspection.process_messages([replace(FLAW_FREE_RAIL.slice_steps(0, 1001), rail=1)])
    events = [
        event
        for block in simulate_rail(35_000).split_into_blocks(500)
        for event in inspection.process_messages([block])
    ]
    warnings = [
        (event.rail, event.from_mm, round(event.to_mm, -4))
        for event in events
        if event.kind == "untested"
    ]
    assert warnings == [(1, 1850, to_mm) for to_mm in (10_000, 20_000, 30_000)]
