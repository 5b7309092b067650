"""Alignment of runs, and tracking of defects across them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from edge.core.events import Alarm, Finding, ReferenceCheckResult, Review, RunStarted, Travel
from edge.core.timestamps import format_timestamp
from edge.journal.run_import import append_annotations
from edge.register.live_matcher import LiveDefectMatcher
from testkit.cli_runner import run_cli
from testkit.register_builders import (
    FIRST_DAY_S,
    TrackFeature,
    build_run_events,
    create_joints,
    create_posts,
    read_line_coverage,
    read_line_defects,
    write_runs,
)

IRREGULAR_JOINTS = create_joints(0, 3000, seed=1)
CRACKS = [
    TrackFeature(410.3),
    TrackFeature(1207.7, "head_inside", depth_mm=20),
    TrackFeature(1644.1),
]


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal.sqlite"


def get_visit_counts_and_trends(journal):
    return [(len(defect.visits), defect.trend) for defect in read_line_defects(journal)]


@pytest.mark.parametrize("ends", [(0, 2000), (2000, 0), (2500, 300)])
@pytest.mark.parametrize(("start_error_m", "scale"), [(40, 1.01), (-90, 0.985)])
def test_runs_align_in_either_direction(journal, ends, start_error_m, scale):
    second_run = build_run_events(
        IRREGULAR_JOINTS + CRACKS,
        *ends,
        day=1,
        start_error_m=start_error_m,
        scale=scale,
        missed_fraction=0.2,
        line=" MAIN ",
    )
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS + CRACKS, 0, 2000, missed_fraction=0.2),
        second_run,
    )
    assert get_visit_counts_and_trends(journal) == [(2, "unchanged")] * 3


def test_trends_cover_all_cases(journal):
    first = [TrackFeature(at_m) for at_m in (200, 400, 600, 800, 1900)]
    second = [first[0], replace(first[1], db=12), first[3], TrackFeature(1000)]
    write_runs(journal, build_run_events(IRREGULAR_JOINTS + first, 0, 2000))
    assert get_visit_counts_and_trends(journal) == [(1, "new")] * 5
    write_runs(
        journal,
        build_run_events(
            IRREGULAR_JOINTS + second, 0, 1500, day=1, start_error_m=30, gaps=[(795, 803)]
        ),
    )
    assert [defect.trend for defect in read_line_defects(journal)] == [
        "unchanged", "grown", "not_seen_again", "not_tested_since", "new", "not_tested_since",
    ]  # fmt: skip
    assert not any(defect.unsure for defect in read_line_defects(journal))


def test_adjacent_section_other_rail_and_other_track_do_not_change_trend(journal):
    right_joints = [replace(joint, side="right") for joint in IRREGULAR_JOINTS]
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS + CRACKS[:1], 0, 1000),
        build_run_events(IRREGULAR_JOINTS, 990, 2000, day=1),
    )
    write_runs(
        journal,
        build_run_events(right_joints, 0, 1000, day=2, side="right"),
        build_run_events(IRREGULAR_JOINTS, 0, 1000, day=3, track="2"),
    )
    assert get_visit_counts_and_trends(journal) == [(1, "new")]


def test_slow_growth_accumulates_across_runs_that_miss_the_defect(journal):
    for day, db in enumerate([4, 6, None, None, None, None, None, 8, 10, 10]):
        features = IRREGULAR_JOINTS + ([TrackFeature(300, db=db)] if db else [])
        write_runs(
            journal,
            build_run_events(features, 0, 600, day, start_error_m=7 * day, scale=1 + day / 1000),
        )
    (defect,) = read_line_defects(journal)
    assert [visit.trend for visit in defect.visits] == [
        "new", "unchanged", "unchanged", "grown", "unchanged",
    ]  # fmt: skip


def test_reversed_trolley_maps_rails_by_side(journal):
    features = (
        IRREGULAR_JOINTS
        + [replace(joint, side="right") for joint in IRREGULAR_JOINTS]
        + [TrackFeature(300, side="right")]
    )
    write_runs(journal, build_run_events(features, 0, 600, rails=2))
    write_runs(
        journal,
        build_run_events([*features, TrackFeature(300)], 600, 0, day=1, rails=2, side="right"),
    )
    assert {(defect.side, defect.trend) for defect in read_line_defects(journal)} == {
        ("right", "unchanged"),
        ("left", "new"),
    }


def locate_near_joint(events):
    """Add the location fields that the locator gives a crack next to a joint."""
    location = {"landmark": "joint", "from_landmark_mm": 200, "walk": "up"}
    return [replace(event, **location) if isinstance(event, Finding) else event for event in events]


@pytest.mark.parametrize("landmarks", [[], create_joints(0, 1000)], ids=["none", "all 25 m apart"])
def test_ambiguous_alignment_is_flagged_and_merges_no_defects(journal, landmarks):
    """The second crack is at the next joint, and the second run's start is off by one rail."""
    first, second = (
        TrackFeature(at_m, "hole_upper_inside", depth_mm=90) for at_m in (503.2, 528.2)
    )
    write_runs(journal, locate_near_joint(build_run_events([*landmarks, first], 0, 1000)))
    write_runs(
        journal,
        locate_near_joint(
            build_run_events([*landmarks, second], 0, 1000, day=1, start_error_m=-25)
        ),
    )
    old, new = sorted(read_line_defects(journal), key=lambda defect: defect.visits[0].time)
    assert (old.trend, old.unsure, old.maybe) == ("not_tested_since", True, (new.id,))
    assert (new.trend, new.unsure, new.maybe) == ("new", True, (old.id,))


@pytest.mark.parametrize(
    ("extra_features", "gnss_error_m"),
    [
        (create_posts(700, 701), None),
        ([], 2),
        ([TrackFeature(811.4, "weld")], None),
        ([TrackFeature(711.4)], None),
    ],
    ids=["a post", "GNSS", "a weld", "a flaw"],
)
def test_aperiodic_feature_resolves_alignment_of_evenly_spaced_joints(
    journal, extra_features, gnss_error_m
):
    features = [
        *create_joints(0, 1000),
        *extra_features,
        TrackFeature(503.2, "hole_upper_inside", depth_mm=90),
    ]
    write_runs(
        journal,
        locate_near_joint(build_run_events(features, 0, 1000, gnss_error_m=gnss_error_m)[:-1])
        if not extra_features
        else build_run_events(features, 0, 1000),
    )
    write_runs(
        journal,
        build_run_events(
            features, 0, 1000, day=1, start_error_m=40, scale=1.01, gnss_error_m=gnss_error_m
        ),
    )
    assert set(get_visit_counts_and_trends(journal)) == {(2, "unchanged")}


@pytest.mark.parametrize("start", [{"start_km": None}, {"start_km": None, "direction": "up"}])
def test_run_without_chainage_aligns_by_joints(journal, start):
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS + CRACKS, 0, 2000),
        build_run_events(IRREGULAR_JOINTS + CRACKS, 1800, 1000, day=1, **start),
    )
    assert sorted(get_visit_counts_and_trends(journal)) == [
        (1, "new"),
        (2, "unchanged"),
        (2, "unchanged"),
    ]


def test_gnss_overrides_wrong_start_km(journal):
    write_runs(journal, build_run_events(IRREGULAR_JOINTS + CRACKS, 0, 2000, gnss_error_m=3))
    write_runs(
        journal,
        build_run_events(
            IRREGULAR_JOINTS + CRACKS, 0, 2000, day=1, start_error_m=10_000, gnss_error_m=3
        ),
    )
    assert get_visit_counts_and_trends(journal) == [(2, "unchanged")] * 3


def test_alignment_recovers_after_replaced_rail_and_encoder_slip(journal):
    replaced_joints = [
        joint for joint in IRREGULAR_JOINTS if not 500 < joint.at_m < 900
    ] + create_joints(505, 895, seed=2)
    slipped = [
        replace(feature, at_m=feature.at_m - 3 * (feature.at_m > 1400))
        for feature in replaced_joints + CRACKS
    ]
    write_runs(
        journal,
        build_run_events([*IRREGULAR_JOINTS, *CRACKS, TrackFeature(700)], 0, 2000),
        build_run_events(slipped, 0, 2000, day=1),
    )
    assert get_visit_counts_and_trends(journal) == [
        (2, "unchanged"),
        (1, "not_seen_again"),
        *[(2, "unchanged")] * 2,
    ]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([None, 1]), st.sampled_from([100, 400, 1500]))
@example(seed=5217, irregular=None, length_m=1500)
@example(seed=51, irregular=None, length_m=1500)
@example(seed=1, irregular=None, length_m=400)
@example(seed=28, irregular=None, length_m=400)
def test_distinct_flaws_are_never_merged(tmp_path_factory, seed, irregular, length_m):
    rng, journal = np.random.default_rng(seed), tmp_path_factory.mktemp("line") / "journal"
    chainages_m = np.arange(1, length_m, 0.5)
    flaws = [
        TrackFeature(at_m)
        for at_m in rng.choice(chainages_m, length_m // 50, replace=False).tolist()
    ]
    true_positions, landmarks = {}, create_joints(0, length_m, irregular and seed)
    for day in range(3):
        detected = [flaw for flaw in flaws if rng.random() < 0.7]
        ends, scale = rng.permutation([0, length_m]).tolist(), rng.uniform(0.99, 1.01)
        events = build_run_events(
            landmarks + detected, *ends, day, rng.uniform(-45, 45), scale, missed_fraction=0.1
        )
        for alarm in (event for event in events if isinstance(event, Alarm)):
            true_positions[alarm.id] = round(2 * abs(ends[0] - alarm.position_mm / scale / 1000))
        write_runs(journal, events)
    for defect in read_line_defects(journal):
        assert (
            len({true_positions[alarm] for visit in defect.visits for alarm in visit.alarms}) == 1
        )


def test_indication_becomes_defect_when_repeated_or_accepted(journal):
    weak_flaws = [TrackFeature(at_m, is_weak=True) for at_m in (100, 300, 500)]
    write_runs(journal, first := build_run_events(IRREGULAR_JOINTS + weak_flaws, 0, 600))
    assert not read_line_defects(journal)
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS + weak_flaws[:1], 0, 600, day=1, start_error_m=20),
    )
    accepted = [event for event in first if isinstance(event, Finding)][1]
    append_annotations(
        journal, [Review(run=accepted.run, of=accepted.id, judgement="watch", name="n")]
    )
    assert [(defect.trend, defect.state) for defect in read_line_defects(journal)] == [
        ("unchanged", "open"),
        ("not_seen_again", "watched"),
    ]


def annotate_defect(journal, day, state=None, judgement=None):
    (defect,) = read_line_defects(journal)
    annotation = defect.create_state_change(state, "Crew 4", "")
    if judgement:
        annotation = Review(
            run=annotation.run,
            of=annotation.of,
            follows=annotation.follows,
            judgement=judgement,
            name="n",
        )
    write_runs(
        journal, [replace(annotation, time=format_timestamp(FIRST_DAY_S + 86_400 * day + 60))]
    )
    return read_line_defects(journal)[0].state


def test_only_annotations_close_a_defect_and_new_evidence_reopens_it(journal):
    def add_run(day, *features):
        write_runs(journal, build_run_events([*IRREGULAR_JOINTS, *features], 0, 600, day))
        return read_line_defects(journal)[0].state, read_line_defects(journal)[0].reopened

    assert add_run(0, TrackFeature(300)) == add_run(1) == ("open", None)
    assert annotate_defect(journal, 1, judgement="false") == "false"
    assert add_run(2, TrackFeature(300)) == ("false", None)
    assert add_run(3, TrackFeature(300, db=14)) == ("open", "false")
    assert (
        annotate_defect(journal, 3, "clamped")
        == annotate_defect(journal, 4, judgement="false")
        == "clamped"
    )
    assert annotate_defect(journal, 6, "repaired") == "repaired"
    assert add_run(5, TrackFeature(300, db=14)) == add_run(7) == ("repaired", None)
    assert add_run(8, TrackFeature(300)) == ("open", "repaired")
    # The clock is decades behind.
    assert annotate_defect(journal, -9000, "watched") == "watched"


def test_journal_order_takes_precedence_over_timestamps(journal):
    write_runs(journal, build_run_events([*IRREGULAR_JOINTS, TrackFeature(300)], 0, 600, day=50))
    assert annotate_defect(journal, 51, "repaired") == "repaired"
    write_runs(
        journal, build_run_events([*IRREGULAR_JOINTS, TrackFeature(300, db=14)], 0, 600, day=-900)
    )
    assert [(defect.trend, defect.state) for defect in read_line_defects(journal)] == [
        ("grown", "open")
    ]


def get_untested_intervals(journal, since=""):
    intervals = read_line_coverage(journal, since)
    return [
        (round(interval.from_m), round(interval.to_m), interval.reason)
        for interval in intervals
        if interval.reason and interval.to_m - interval.from_m > 1
    ]


def test_gap_is_filled_only_by_run_that_inspected_same_rail(journal):
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS, 0, 1000, gaps=[(300, 308), (600, 608)]),
        build_run_events(IRREGULAR_JOINTS, 1500, 2000, day=1),
    )
    assert get_untested_intervals(journal) == [
        (300, 308, "lost_frames"), (600, 608, "lost_frames"), (1000, 1500, "not_visited"),
    ]  # fmt: skip
    write_runs(
        journal,
        build_run_events(
            IRREGULAR_JOINTS, 900, 100, day=9, start_error_m=40, gaps=[(300, 308), (700, 708)]
        ),
    )
    assert get_untested_intervals(journal)[:2] == [
        (300, 308, "lost_frames"),
        (340, 348, "lost_frames"),
    ]
    assert get_untested_intervals(journal, format_timestamp(FIRST_DAY_S + 86_400 * 5)) == [
        (0, 140, "not_visited"), (340, 348, "lost_frames"), (740, 748, "lost_frames"),
        (940, 2000, "not_visited"),
    ]  # fmt: skip


def test_gap_without_landmarks_is_filled_only_beyond_chainage_tolerance(journal):
    write_runs(
        journal,
        build_run_events([], 0, 1000, gaps=[(120, 128), (600, 608)]),
        build_run_events([], 100, 1000, day=1),
    )
    assert get_untested_intervals(journal) == [(120, 128, "lost_frames")]


@pytest.mark.parametrize("start_error_m", [-40, 40])
def test_chainage_correction_at_post_leaves_no_gap(journal, start_error_m):
    write_runs(
        journal,
        build_run_events(
            IRREGULAR_JOINTS + create_posts(500, 2000, 500),
            0,
            2000,
            start_error_m=start_error_m,
            scale=1.01,
        ),
    )
    assert not get_untested_intervals(journal)
    assert read_line_coverage(journal)[-1].to_m == pytest.approx(2005, abs=5)


def test_invalidated_run_gives_no_coverage(journal):
    write_runs(
        journal,
        build_run_events([*IRREGULAR_JOINTS, TrackFeature(300)], 0, 600),
        second := build_run_events(IRREGULAR_JOINTS, 0, 900, day=1),
    )
    start_event = RunStarted(task="rail", instrument="i", bundle="b", about={})
    check = ReferenceCheckResult(
        passed=False, bundle="b", found=(), missed=("a",), in_doubt=(second[0].run,)
    )
    write_runs(
        journal,
        [replace(event, run="check", time=second[0].time) for event in (start_event, check)],
    )
    assert get_visit_counts_and_trends(journal) == [(1, "not_tested_since")]
    assert get_untested_intervals(journal) == [(pytest.approx(600, abs=5), 900, "reference")]


def test_live_matcher_annotates_alarms_and_matches_earlier_ones_after_alignment(journal):
    old_flaws = [
        TrackFeature(2),
        TrackFeature(9, is_weak=True),
        TrackFeature(300),
        TrackFeature(400, is_weak=True),
        TrackFeature(450, is_weak=True),
    ]
    write_runs(journal, build_run_events(IRREGULAR_JOINTS + old_flaws, 0, 600))
    known_ids = [defect.id for defect in read_line_defects(journal)]
    new_flaws = [
        *old_flaws[:2],
        replace(old_flaws[2], db=14),
        old_flaws[3],
        TrackFeature(500, is_weak=True),
        TrackFeature(550),
    ]
    matcher, batches = LiveDefectMatcher(journal), []
    for event in build_run_events(IRREGULAR_JOINTS + new_flaws, 0, 600, day=1, start_error_m=-30):
        batches.append(matcher([event]))
    matcher.latest_run.known_defects.result(30)
    events = [event for batch in (*batches, matcher([])) for event in batch]
    alarms = {
        round(event.position_mm / 1000): event for event in events if isinstance(event, Alarm)
    }
    assert list(alarms) == [2, 9, 300, 400, 550]
    assert (alarms[300].defect, alarms[300].trend, alarms[300].state) == (
        known_ids[1],
        "grown",
        "open",
    )
    assert (alarms[2].defect, alarms[550].defect, bool(alarms[400].raises)) == (None, None, True)
    (late_match,) = (event for event in events if event.kind == "recognised")
    assert (late_match.of, late_match.defect, late_match.trend) == (
        alarms[2].id,
        known_ids[0],
        "unchanged",
    )
    assert [event.kind for event in events if not isinstance(event, Travel)][-2:] == [
        "coverage",
        "ended",
    ]
    write_runs(journal, [replace(event, time=events[0].time) for event in events])
    assert [len(defect.visits) for defect in read_line_defects(journal)] == [2, 2, 2, 2, 1]


def test_register_commands_list_export_and_reject_invalid_input(journal, tmp_path):
    line = "=Главный"
    write_runs(
        journal,
        build_run_events(
            IRREGULAR_JOINTS + CRACKS, 0, 2000, line=line, gnss_error_m=1, gaps=[(900, 908)]
        ),
    )
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS + CRACKS[:1], 0, 800, day=1, line=line, start_error_m=40),
    )

    def run_command(*arguments, **options):
        return run_cli(*arguments, "--journal", journal, cwd=tmp_path, **options)

    rows = [json.loads(row) for row in run_command("defects", "--json").stdout.splitlines()]
    assert [(row["class"], row["state"], row["trend"], len(row["runs"])) for row in rows] == [
        ("base_crack", "open", "unchanged", 2),
        ("head_inside", "open", "not_tested_since", 1),
        ("base_crack", "open", "not_tested_since", 1),
    ]
    result = run_command(
        "defect", rows[0]["finding"], "--state", "clamped", "--name", "Crew 4", "--note", "a\x1b"
    )
    assert "clamped by Crew 4  a\\x1b" in result.stdout
    assert (
        rows[0]["id"] in run_command("defects", "--line", line.lower(), "--state", "clamped").stdout
    )
    assert (
        "km 0.8998 to 0.9082: NOT TESTED: lost_frames"
        in run_command("coverage", "--line", line).stdout
    )
    run_command("defects", "--out", "a.csv")
    assert f'"\'{line}"' in (tmp_path / "a.csv").read_text()
    run_command("coverage", "--line", line, "--out", "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    (gap,) = (
        feature for feature in features if feature["properties"].get("reason") == "lost_frames"
    )
    assert gap["geometry"]["coordinates"][0] == pytest.approx([8, 50 + 900 / 111_320], abs=5e-5)
    for arguments, expected_message in [
        (("defects", "--line", "Mian"), line),
        (("coverage", "--line", line, "--since", "1/2/26"), "year, month and day"),
        (("defect", "nonesuch"), "no defect"),
        (("defect", rows[0]["id"], "--state", "false"), "--name"),
    ]:
        result = run_command(*arguments, check=False)
        assert (result.returncode, expected_message in result.stderr) == (2, True)


def add_review(journal, events, judgement):
    finding = next(event for event in events if isinstance(event, Finding))
    review = Review(run=finding.run, of=finding.id, judgement=judgement, name="n", note="")
    append_annotations(journal, [review])


@pytest.mark.parametrize("name", ["back_wall_loss", "unexplained_echo", "broken_rail"])
@pytest.mark.parametrize("crack_first", [False, True])
def test_false_alarm_of_another_kind_does_not_close_crack(journal, name, crack_first):
    false_alarm_run = build_run_events(
        [*IRREGULAR_JOINTS, TrackFeature(410, name, depth_mm=30)], 0, 900, day=1 + crack_first
    )
    crack_run = build_run_events(
        [*IRREGULAR_JOINTS, TrackFeature(410, "split_head", depth_mm=30)],
        0,
        900,
        day=2 - crack_first,
    )
    add_review(write_runs(journal, false_alarm_run), false_alarm_run, "false")
    write_runs(journal, crack_run)
    (crack_defect,) = [
        defect
        for defect in read_line_defects(journal)
        if crack_run[0].run in defect.to_dict()["runs"]
    ]
    assert (crack_defect.state, crack_defect.trend != "not_seen_again") == ("open", True)


def get_tested_km(journal):
    return (
        sum(
            interval.to_m - interval.from_m
            for interval in read_line_coverage(journal)
            if not interval.reason
        )
        / 1000
    )


def test_large_chainage_jump_at_post_is_not_counted_as_tested(journal):
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS + create_posts(500, 600), 0, 1000, start_error_m=-12_000),
    )
    assert get_tested_km(journal) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("ends", "start_error_m"), [((0, 900), 80), ((900, 0), -80), ((0, 900), -80)]
)
def test_rail_is_counted_once_despite_chainage_difference(journal, ends, start_error_m):
    write_runs(
        journal,
        build_run_events(IRREGULAR_JOINTS, 0, 900),
        build_run_events(IRREGULAR_JOINTS, *ends, day=1, start_error_m=start_error_m),
    )
    assert get_tested_km(journal) == pytest.approx(0.9, abs=0.006)
    assert [reason for _, _, reason in get_untested_intervals(journal)] == ["chainage_differs"]


def test_single_rail_run_fills_only_that_rail(journal):
    both_rails = IRREGULAR_JOINTS + [replace(joint, side="right") for joint in IRREGULAR_JOINTS]
    write_runs(
        journal,
        build_run_events(both_rails, 0, 900, gaps=[(400, 410)], rails=2),
        build_run_events(IRREGULAR_JOINTS, 0, 900, day=1),
    )
    assert [
        interval.side
        for interval in read_line_coverage(journal)
        if interval.reason == "lost_frames"
    ] == ["right"]
