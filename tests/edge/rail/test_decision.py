"""The decision stage, and the guarantee that more evidence never lowers an alarm."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calib.simulators.rail.motion import select_steps
from edge.core.boxes import Boxes
from edge.core.events import Indication, Sighting, get_severity_rank
from edge.core.messages import Echoes
from edge.core.postprocessing import DEFAULT_POSTPROCESSING
from edge.core.rail_classes import (
    BACK_WALL_LOSS,
    FLAWS,
    SPLIT_HEAD,
    UNEXPLAINED_ECHO,
    get_flaw_kind,
)
from edge.link.protocol import Encoder
from edge.rail.bscan.projection import Projector
from edge.rail.candidates import Candidate, classify_severity
from edge.rail.detection.decision import Proposals, ReportedFlaws, decide_outcomes
from edge.rail.detection.score_adjustment import adjust_score
from edge.rail.inspection import RailInspection
from edge.rail.scan import scan_rail
from testkit.cli_runner import run_cli
from testkit.perturbations import add_echoes
from testkit.rail_builders import (
    AVICON_PROFILE,
    EmptyDetector,
    compute_run_coverage,
    drop_echoes,
    end_inspection,
    filter_alarms,
    load_excerpt,
    overlay_excerpt,
    restart_inspection,
    run_scan,
    simulate_rail,
)

RULES = (BACK_WALL_LOSS, UNEXPLAINED_ECHO)
HEAD_PROBES = range(1, 7)


def make_candidate(name, at_mm, length_mm=40, depth_mm=20, echoes=3, score=1.0):
    return Candidate(
        class_name=name,
        source="rule" if name in RULES else "network",
        score=score,
        severity=classify_severity(name, echoes),
        from_mm=at_mm - length_mm / 2,
        to_mm=at_mm + length_mm / 2,
        top_row=0,
        bottom_row=9,
        depth_mm=depth_mm,
        is_fragment=name in (*RULES, SPLIT_HEAD),
    )


def decide_images(*images):
    reported = ReportedFlaws()
    return [
        decision
        for number, flaws in enumerate(images, 1)
        for decision in decide_outcomes(
            Proposals(pass_=number, threshold=0.9, flaws=flaws), reported
        )
    ]


@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        (make_candidate("head_outside", 1030), "merged"),
        (make_candidate("head_inside", 1030, score=0.6), "merged"),
        (make_candidate(UNEXPLAINED_ECHO, 1030), "merged"),
        (make_candidate("head_inside", 1030, echoes=30), "escalated"),
        (make_candidate("broken_rail", 1050), "escalated"),
        (make_candidate("base_crack", 1000, depth_mm=174), "escalated"),
        (make_candidate(UNEXPLAINED_ECHO, 1000, depth_mm=140), "escalated"),
        (make_candidate(BACK_WALL_LOSS, 1000, 500), "escalated"),
        (make_candidate("head_inside", 1080), "alarm"),
        (make_candidate("web_crack", 1000, depth_mm=90, score=0.6), "indication"),
    ],
)
def test_outcome_of_second_candidate_near_small_head_flaw(second, outcome):
    first, following = decide_images([make_candidate("head_inside", 1000)], [second])
    assert (first.outcome, following.outcome) == ("alarm", outcome)
    assert (following.earlier_alarm_id == first.event_id) == (
        outcome in ("merged", "escalated") and second.score == 1
    )


def test_adjacent_flaws_do_not_merge_transitively():
    holes = [[make_candidate("hole_upper_inside", at_mm, 95, 80)] for at_mm in (1000, 1140, 1280)]
    assert [decision.outcome for decision in decide_images(*holes)] == ["alarm"] * 3
    row = [[make_candidate("head_inside", at_mm)] for at_mm in (1050, 1000, 1100)]
    assert [decision.outcome for decision in decide_images(*row)] == ["alarm", "merged", "alarm"]


FLAW = st.fixed_dictionaries(
    {
        "name": st.sampled_from([*FLAWS, *RULES]),
        "at_mm": st.integers(0, 40).map(lambda index: 20 * index),
        "length_mm": st.sampled_from([20, 40, 90, 300, 600]),
        "depth_mm": st.sampled_from([10, 40, 90, 174]),
        "echoes": st.sampled_from([3, 8, 25]),
        "score": st.sampled_from([0.6, 0.95, 1.0]),
    }
)


def get_covering_alarms(flaws):
    """Map each flaw above the threshold to its most severe alarm and that alarm's group id."""
    images = [
        [make_candidate(**flaw) for image_index, flaw in flaws if image_index == index]
        for index in range(4)
    ]
    decisions, group, latest_by_group = decide_images(*images), {}, {}
    for decision in decisions:
        if decision.outcome in ("alarm", "escalated"):
            is_same_flaw = decision.reason.startswith("graver")
            group[decision.event_id] = (
                group[decision.earlier_alarm_id] if is_same_flaw else decision.event_id
            )
            latest_by_group[group[decision.event_id]] = decision.candidate
    return {
        decision.candidate: (
            latest_by_group[group_id := group[decision.event_id or decision.earlier_alarm_id]],
            group_id,
        )
        for decision in decisions
        if decision.candidate.score >= 0.9
    }


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 3), FLAW), min_size=1, max_size=7), st.data())
def test_more_evidence_never_lowers_alarm(flaws, data):
    extra_flaws = data.draw(st.lists(st.tuples(st.integers(0, 3), FLAW), max_size=3))
    grown = [
        (
            image_index,
            flaw
            | {
                key: flaw[key] + data.draw(st.sampled_from([0, 0, increment]))
                for key, increment in GROWTH
            },
        )
        for image_index, flaw in flaws
    ]
    after = get_covering_alarms(data.draw(st.permutations(grown + extra_flaws)))
    for (_, before), (_, grown_flaw) in zip(flaws, grown, strict=True):
        if before["score"] < 0.9:
            continue
        alarm, _ = after[flaw := make_candidate(**grown_flaw)]
        assert get_severity_rank(alarm.severity) >= get_severity_rank(
            make_candidate(**before).severity
        )
        assert (
            flaw.source == "rule"
            or alarm.source == "rule"
            or get_flaw_kind(alarm.class_name) == get_flaw_kind(flaw.class_name)
        )
    complete = [detection for detection in after if not detection.is_fragment]
    for first in complete:
        for second in complete:
            is_separate = first.get_gap_mm(second.from_mm, second.to_mm) > 60
            if is_separate or get_flaw_kind(first.class_name) != get_flaw_kind(second.class_name):
                assert after[first][1] != after[second][1], "two flaws share an alarm"


GROWTH = (("length_mm", 200), ("echoes", 20), ("score", 0.3))
FLAW_FREE_RAIL = simulate_rail(4000)
REFLECTOR = st.tuples(
    st.integers(1200, 2400),
    st.sampled_from([25, 45, 130]),
    st.sampled_from([40, 150, 400]),
    st.integers(2, 12),
)


def add_flat_reflectors(reflectors):
    echoes = FLAW_FREE_RAIL
    for at_mm, depth_mm, length_mm, amplitude_db in reflectors:
        position_mm = np.arange(0, length_mm, AVICON_PROFILE.step_mm)
        steps, ones = np.arange(len(position_mm)), np.ones(len(position_mm))
        flat = Echoes(position_mm, steps, 0 * steps, ones * depth_mm / 2.95, ones * amplitude_db)
        echoes = overlay_excerpt(echoes, flat, at_mm - 73, [0])
    return echoes


@given(st.lists(REFLECTOR, min_size=1, max_size=3), st.lists(st.integers(1200, 2400), max_size=2))
def test_rule_alarm_is_not_suppressed_by_adjacent_flaw_or_length(
    rail_detector, reflectors, box_positions_mm
):
    class FalsePositiveDetector(EmptyDetector):
        """Returns small head flaws in every image, where there are no echoes."""

        def detect_boxes(self, images, min_score=None):
            corners = [(mm % 320, 5, mm % 320 + 14, 15) for mm in box_positions_mm]
            return [Boxes.from_ground_truth(corners, [0] * len(corners))] * len(images)

    def scan_detections(reflectors, detector):
        events = list(scan_rail([add_flat_reflectors(reflectors)], AVICON_PROFILE, detector))
        severity_ranks = {
            alarm.id: get_severity_rank(alarm.severity) for alarm in filter_alarms(events)
        }
        detections = filter_alarms(events) + [
            detection for detection in events if isinstance(detection, Sighting)
        ]
        return [
            (detection, severity_ranks[getattr(detection, "of", detection.id)])
            for detection in detections
        ]

    combined = scan_detections(reflectors, FalsePositiveDetector(rail_detector))
    for at_mm, depth_mm, length_mm, amplitude_db in reflectors:
        isolated = scan_detections(
            [(at_mm, depth_mm, 40, amplitude_db)], EmptyDetector(rail_detector)
        )
        nearby_ranks = [
            rank
            for detection, rank in combined
            if abs(detection.position_mm - at_mm - length_mm / 2)
            < (detection.extent_mm + length_mm) / 2 + 60
        ]
        assert max(nearby_ranks) >= max(rank for _, rank in isolated)


def test_crack_escalates_back_wall_loss_alarm_after_restart(rail_detector, build_cracked_rail):
    coupled = build_cracked_rail(5000, 2500)
    at_mm = coupled.position_mm[coupled.step]
    uncoupled = drop_echoes(
        coupled, np.where(coupled.channel == 0, abs(at_mm + 73 - 2500) < 50, True)
    )
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    events = inspection.process_messages([uncoupled.slice_steps(0, 2100)])
    assert [part.reason for part in compute_run_coverage(events).untested].count("coupling") == 1
    inspection = restart_inspection(inspection, events, rail_detector)
    events += inspection.process_messages(
        [select_steps(coupled, np.r_[2100:800:-1, 800:2600])]
    ) + end_inspection(inspection)
    loss, crack = filter_alarms(events)
    assert (loss.class_, crack.class_, crack.severity) == (BACK_WALL_LOSS, "base_crack", "high")
    assert crack.escalates == loss.id


@pytest.mark.parametrize("separation_mm", [-80, -30, 0, 30, 80])
@pytest.mark.parametrize(("excerpt_id", "at_mm"), [(202, 243), (204, 205), (206, 252)])
def test_head_flaw_near_base_crack_has_separate_alarm(
    rail_detector, shared_data, build_cracked_rail, excerpt_id, at_mm, separation_mm
):
    """Flaws directly above each other may be classed as a broken rail, which is more severe."""
    both = overlay_excerpt(
        build_cracked_rail(5000, 2500),
        load_excerpt(shared_data, excerpt_id),
        2500 - at_mm + separation_mm,
        HEAD_PROBES,
    )
    kinds = sorted(
        get_flaw_kind(alarm.class_)
        for alarm in filter_alarms(scan_rail([both], AVICON_PROFILE, rail_detector))
    )
    assert kinds == ["base_crack", "head flaw"] or (kinds, separation_mm) == (["broken_rail"], 0)


@pytest.mark.parametrize("separation_mm", [100, 160, 250, 400])
@pytest.mark.parametrize("excerpt_id", [104, 105, 202])
def test_two_head_flaws_are_not_suppressed_as_noise_band(
    rail_detector, shared_data, excerpt_id, separation_mm
):
    echoes = simulate_rail(5000)
    for at_mm in (2000, 2000 + separation_mm):
        echoes = overlay_excerpt(echoes, load_excerpt(shared_data, excerpt_id), at_mm, HEAD_PROBES)
    assert "high" in [
        alarm.severity
        for alarm in filter_alarms(scan_rail([echoes], AVICON_PROFILE, rail_detector))
    ]


def test_adjusted_score_increases_with_echo_count():
    def compute_adjusted_score(echo_count, amplitude_db):
        recording = add_echoes(
            simulate_rail(1000),
            np.arange(200, 200 + echo_count),
            AVICON_PROFILE.normal_channel_index,
            20.0,
            amplitude_db,
        )
        points = Projector(AVICON_PROFILE)(recording)
        window = SimpleNamespace(internal_points=points)
        box = replace(make_candidate(SPLIT_HEAD, 480, 200, score=0.9), top_row=75, bottom_row=85)
        return adjust_score(box, window, DEFAULT_POSTPROCESSING).score

    scores = [
        compute_adjusted_score(*case)
        for case in ((3, -6.0), (3, 4.0), (8, 4.0), (16, 0.0), (40, 9.0))
    ]
    assert scores == sorted(scores)
    assert (scores[1], scores[3:]) == (pytest.approx(0.42, abs=0.01), [0.9, 0.9])


def test_joint_does_not_explain_horizontal_head_echo(rail_detector, shared_data):
    class LandmarkDetector(EmptyDetector):
        def detect_boxes(self, images, min_score=None):
            return [
                boxes[boxes.label >= len(FLAWS)] for boxes in rail_detector.detect_boxes(images)
            ]

    joint, detector = load_excerpt(shared_data, 81), LandmarkDetector(rail_detector)
    (at_mm,) = [
        event.position_mm
        for event in scan_rail([joint], AVICON_PROFILE, detector)
        if event.kind == "landmark"
    ]
    assert not filter_alarms(scan_rail([joint], AVICON_PROFILE, detector))
    flat = drop_echoes(flat := add_flat_reflectors([(73, 30, 60, 10)]), flat.time_us > 20)
    cracked = overlay_excerpt(joint, flat, at_mm - 73 - 70, [0])
    assert [
        alarm.class_ for alarm in filter_alarms(scan_rail([cracked], AVICON_PROFILE, detector))
    ] == [UNEXPLAINED_ECHO]


def test_weak_detection_gives_one_indication(rail_detector):
    class LowScoreDetector(EmptyDetector):
        def detect_boxes(self, images, min_score=None):
            return [
                replace(boxes, score=boxes.score * 0.7)
                for boxes in rail_detector.detect_boxes(images)
            ]

    twice = select_steps(simulate_rail(5000, fittings=[2500]), np.r_[0:2000, 2000:800:-1, 800:2600])
    weak = replace(twice, amplitude_db=np.minimum(twice.amplitude_db, 1))
    events = list(scan_rail([weak], AVICON_PROFILE, LowScoreDetector(rail_detector)))
    (indication,) = [event for event in events if isinstance(event, Indication)]
    assert (filter_alarms(events), round(indication.position_mm, -2)) == ([], 2500)
    assert indication.evidence is not None


def test_scan_explain_lists_suppressed_candidates_with_reasons(tmp_path):
    echoes = select_steps(simulate_rail(7000, [5000], [2000], seed=2), np.r_[0:3400, 3400:2200:-1])
    (path := tmp_path / "run.flawd").write_bytes(Encoder()(echoes))
    default_events, explained = (
        run_scan(path, "--instrument", "avicon31", *options) for options in ([], ["--explain"])
    )
    suppressed = [event for event in explained if event not in default_events]
    assert [event for event in explained if event in default_events] == default_events
    assert all(event["reason"] for event in suppressed)
    counts = Counter((event["event"], event["class"]) for event in suppressed)
    assert min(
        counts["explained", "hole"], counts["explained", "joint"], counts["merged", "base_crack"]
    )
    assert (
        "explained joint at"
        in run_cli("scan", path, "--instrument", "avicon31", "--explain").stdout
    )
