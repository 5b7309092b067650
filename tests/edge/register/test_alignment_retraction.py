"""Retraction of an alignment that two different flaws, a whole number of rails apart, confirmed."""

import pytest

from edge.core.events import Alarm, DefectMatched
from edge.register.live_matcher import LiveDefectMatcher
from testkit.register_builders import (
    TrackFeature,
    build_run_events,
    create_joints,
    read_line_defects,
    write_runs,
)

REGULAR_JOINTS = create_joints(0, 1000)


def build_run(flaw_chainages_m, day, is_reversed=False):
    flaws = [TrackFeature(at_m) for at_m in flaw_chainages_m]
    ends_m = (1000, 0) if is_reversed else (0, 1000)
    return build_run_events(REGULAR_JOINTS + flaws, *ends_m, day)


def get_visit_counts(journal_path):
    """Return the visit count of each defect, ordered by chainage."""
    return [len(defect.visits) for defect in read_line_defects(journal_path)]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_later_flaws_retract_coincidental_match(tmp_path, is_reversed):
    repeated_m = (111.0, 219.5, 294.0) if is_reversed else (711.0, 819.5, 894.0)
    journal_path = write_runs(
        tmp_path / "journal",
        build_run([440.5, *repeated_m], 0),
        build_run([490.5, *repeated_m], 1, is_reversed),
    )
    assert get_visit_counts(journal_path) == ([2, 2, 2, 1, 1] if is_reversed else [1, 1, 2, 2, 2])


def test_equal_evidence_for_two_shifts_merges_no_defects(tmp_path):
    journal_path = write_runs(
        tmp_path / "journal", build_run([440.5, 811.0], 0), build_run([490.5, 811.0], 1)
    )
    assert get_visit_counts(journal_path) == [1] * 4
    assert all(defect.unsure for defect in read_line_defects(journal_path))


def test_encoder_slip_retracts_no_earlier_match(tmp_path):
    features = [*REGULAR_JOINTS, *map(TrackFeature, (40.5, 61.0, 611.0, 719.5, 794.0))]
    slipped = [TrackFeature(item.at_m + 3 * (item.at_m > 90), item.name) for item in features]
    journal_path = write_runs(
        tmp_path / "journal",
        build_run_events(features, 0, 1000),
        build_run_events(slipped, 0, 1000, day=1),
    )
    assert get_visit_counts(journal_path) == [2] * 5


def test_live_matcher_publishes_corrected_match_after_retraction(tmp_path):
    """A shift by two rails pairs 290.5 m with 240.5 m, and then 440.5 m with 390.5 m."""
    repeated_m = (440.5, 611.0, 719.5, 794.0, 872.5)
    journal_path = write_runs(tmp_path / "journal", build_run([240.5, 390.5, *repeated_m], 0))
    defect_ids = [defect.id for defect in read_line_defects(journal_path)]
    matcher = LiveDefectMatcher(journal_path)
    start_event, *later_events = build_run([290.5, *repeated_m], 1)
    matcher([start_event])
    matcher.latest_run.known_defects.result(30)
    events = matcher(later_events)
    alarms = [event for event in events if isinstance(event, Alarm)]
    late_matches = {event.of: event.defect for event in events if isinstance(event, DefectMatched)}
    assert alarms[1].defect == defect_ids[1]
    assert [late_matches.get(alarm.id, alarm.defect) for alarm in alarms[1:]] == defect_ids[2:]
