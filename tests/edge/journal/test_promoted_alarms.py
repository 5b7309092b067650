"""An indication that the register has promoted to an alarm does not alarm a second time."""

from dataclasses import replace

import pytest

from edge.core.events import Indication, LocationUpdated, RailAlarm, Sighting, generate_id
from edge.rail.quality.coverage import CoverageAccumulator
from edge.register.live_matcher import LiveDefectMatcher
from testkit.register_builders import (
    TrackFeature,
    build_run_events,
    create_joints,
    read_line_defects,
    write_runs,
)

TRACK = [*create_joints(0, 600, seed=1), TrackFeature(400, is_weak=True)]


@pytest.fixture
def journal_path(tmp_path):
    return write_runs(tmp_path / "journal.sqlite", build_run_events(TRACK, 0, 600))


def create_alarm(indication, **fields):
    """The tracker's alarm for a later pass over the flaw of `indication`."""
    later_pass = {"id": generate_id(), "pass_": 2, "score": 0.99}
    return RailAlarm(**vars(indication) | later_pass | fields)


def run_register(journal_path, create_later_events, is_one_batch=False):
    """Return the events of a second run, with more events inserted after its indication."""
    start_event, *events = build_run_events(TRACK, 0, 600, day=1)
    index = next(index for index, event in enumerate(events) if isinstance(event, Indication))
    events[index + 1 : index + 1] = create_later_events(events[index])
    register = LiveDefectMatcher(journal_path)
    published = register([start_event])
    register.latest_run.known_defects.result(30)
    for batch in [events] if is_one_batch else [[event] for event in events]:
        published += register(batch)
    return [replace(event, time=start_event.time) for event in published]


def select_events(events, event_type):
    return [event for event in events if isinstance(event, event_type)]


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_stronger_pass_merges_into_promoted_alarm(journal_path, is_one_batch):
    def create_later_events(indication):
        alarm = create_alarm(indication, position_mm=indication.position_mm + 15)
        third_pass = {"pass_": 3, "position_mm": alarm.position_mm, "rail": 0, "score": 0.9}
        return [
            alarm,
            Sighting(run=alarm.run, of=alarm.id, class_=alarm.class_, **third_pass),
            LocationUpdated(
                run=alarm.run, of=alarm.id, landmark="joint", from_landmark_mm=900, walk="up"
            ),
        ]

    events = run_register(journal_path, create_later_events, is_one_batch)
    (alarm,) = select_events(events, RailAlarm)
    assert alarm.raises == select_events(events, Indication)[0].id
    sightings = [(event.of, event.pass_) for event in select_events(events, Sighting)]
    assert sightings == [(alarm.id, 2), (alarm.id, 3)]
    assert [event.of for event in select_events(events, LocationUpdated)] == [alarm.id]
    assert [
        len(defect.visits) for defect in read_line_defects(write_runs(journal_path, events))
    ] == [2]


@pytest.mark.parametrize(
    ("severities", "expected"),
    [
        (["high"], ["medium", "high"]),
        (["medium", "high"], ["medium", "high"]),
        (["low", "medium"], ["medium"]),
        (["low", "medium", "high", "critical"], ["medium", "high", "critical"]),
    ],
)
def test_only_higher_severity_escalates_promoted_alarm(journal_path, severities, expected):
    def create_later_events(indication):
        alarms = []
        for severity in severities:
            escalates = alarms[-1].id if alarms else None
            alarms.append(create_alarm(indication, severity=severity, escalates=escalates))
        return alarms

    events = run_register(journal_path, create_later_events)
    alarms = select_events(events, RailAlarm)
    assert [alarm.severity for alarm in alarms] == expected
    assert [alarm.escalates for alarm in alarms] == [None, *(alarm.id for alarm in alarms[:-1])]
    assert len(read_line_defects(write_runs(journal_path, events))) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"class_": "head_inside", "depth_mm": 20},
        {"class_": "web_crack"},
        {"rail": 1},
        {"stretch": 2},
    ],
)
def test_different_flaw_at_promoted_alarm_still_alarms(journal_path, fields):
    events = run_register(journal_path, lambda indication: [create_alarm(indication, **fields)])
    assert [bool(alarm.raises) for alarm in select_events(events, RailAlarm)] == [True, False]


def test_promoted_alarm_absorbs_only_one_of_two_adjacent_flaws(journal_path):
    def create_later_events(indication):
        position_mm = indication.position_mm
        return [create_alarm(indication, position_mm=position_mm + offset) for offset in (-40, 40)]

    events = run_register(journal_path, create_later_events)
    assert [bool(alarm.raises) for alarm in select_events(events, RailAlarm)] == [True, False]


def test_promotion_in_failed_batch_withholds_no_alarm(journal_path, monkeypatch):
    """The daemon publishes a failed batch unchanged, so its promotion never goes out."""
    start_event, *events = build_run_events(TRACK, 0, 600, day=1)
    (indication,) = select_events(events, Indication)
    register = LiveDefectMatcher(journal_path)
    register([start_event])
    register.latest_run.known_defects.result(30)
    with monkeypatch.context() as patch:
        patch.delattr(CoverageAccumulator, "create_summary")  # raises at the batch's last event
        with pytest.raises(AttributeError):
            register(events)
    alarm = create_alarm(indication)
    assert register([alarm]) == [alarm]
