"""Rail is never reported as inspected where a flaw could not have been detected."""

from dataclasses import replace

import numpy as np
import pytest

from calib.simulators.rail.motion import select_steps
from edge.core.errors import InputError
from edge.core.events import Landmark, RailFinding, ReferenceCheckResult
from edge.core.faults import FaultCode
from edge.core.messages import End, ImageFrame, InstrumentSettings, Start
from edge.core.rail_classes import HEAD_FLAWS
from edge.core.run_config import Reflector, RunConfig
from edge.files.echo_csv import read_echo_list
from edge.rail.bscan.projection import Projector, render_b_scan
from edge.rail.detection.defect_codes import DefectCodes
from edge.rail.detection.image_input import has_back_wall
from edge.rail.inspection import RailInspection
from edge.rail.scan import scan_rail
from testkit.perturbations import (
    ANGLE_PROBES,
    add_flat_echo,
    add_spikes,
    apply_gain,
    build_real_rail,
    concatenate_excerpts,
    disable_channels,
    load_excerpts,
    replay_steps,
    shift_back_wall,
)
from testkit.rail_builders import (
    AVICON_PROFILE,
    EmptyDetector,
    compute_run_coverage,
    filter_alarms,
    get_alarm_positions,
    load_excerpt,
    overlay_excerpt,
    restart_inspection,
    shift_positions,
    simulate_rail,
    slice_by_position,
    splice_excerpt,
)

FAULT_ONSET_MM = 50_000
BEAM_RANGE_MM = 250  # from the carriage to the furthest point of a beam


def inspect_messages(detector, *messages):
    return RailInspection(AVICON_PROFILE, detector).process_messages([*messages, End()])


def get_untested_intervals_m(events):
    """Return (reason, from_m, to_m) for each untested interval, rounded to 1 m."""
    parts = [part for part in compute_run_coverage(events).untested if part.reason != "edge"]
    return [(part.reason, round(part.from_mm / 1000), round(part.to_mm / 1000)) for part in parts]


def get_inspected_after(events, from_mm):
    entries = [entry for entry in compute_run_coverage(events).entries if entry.reason is None]
    return [entry for entry in entries if entry.to_mm > from_mm + BEAM_RANGE_MM]


@pytest.fixture(scope="module")
def flaw_free_rail(shared_data):
    return build_real_rail(shared_data, 80_000)


@pytest.mark.parametrize("block_steps", [32, 9999])
@pytest.mark.parametrize(
    ("reason", "inject_fault"),
    [
        ("gain", lambda echoes: apply_gain(echoes, -8, FAULT_ONSET_MM)),
        ("noise", lambda echoes: add_spikes(echoes, 3, from_mm=FAULT_ONSET_MM)),
        ("noise", lambda echoes: add_spikes(echoes, 0.75, from_mm=FAULT_ONSET_MM)),
        ("repeating", lambda echoes: replay_steps(echoes, FAULT_ONSET_MM, 1)),
        ("repeating", lambda echoes: replay_steps(echoes, FAULT_ONSET_MM, 1999)),
    ],
)
def test_signal_fault_marks_rail_untested_from_onset(
    rail_detector, flaw_free_rail, reason, inject_fault, block_steps
):
    inspection = RailInspection(AVICON_PROFILE, EmptyDetector(rail_detector))
    events = [
        event
        for part in (*inject_fault(flaw_free_rail).split_into_blocks(block_steps), End())
        for event in inspection.process_messages([part])
    ]
    assert not get_inspected_after(events, FAULT_ONSET_MM + (500 if reason == "noise" else 0))
    assert reason in [event.reason for event in events if event.kind == "untested"]
    assert compute_run_coverage(events).inspected_mm > 0.8 * FAULT_ONSET_MM


def test_moderate_spike_rate_keeps_coverage_and_findings(
    rail_detector, shared_data, flaw_free_rail
):
    flaws = list(load_excerpts(shared_data, "flaw").values())
    echoes = slice_by_position(flaw_free_rail, 0, 45_000)
    for index, excerpt in enumerate(flaws):
        echoes = splice_excerpt(echoes, excerpt, 3000 + 3500 * index)
    events = inspect_messages(rail_detector, add_spikes(echoes, 0.3))
    findings_mm = [event.position_mm for event in events if isinstance(event, RailFinding)]
    assert {(position_mm - 3000) // 3500 for position_mm in findings_mm} >= set(range(len(flaws)))
    assert get_untested_intervals_m(events) == []


def test_gain_fault_survives_restart_and_clears_on_recovery(rail_detector, flaw_free_rail):
    echoes, inspection = (
        apply_gain(flaw_free_rail, -8, 30_000, 60_000),
        RailInspection(AVICON_PROFILE, rail_detector),
    )
    events = inspection.process_messages([slice_by_position(echoes, 0, 30_000)])
    inspection = restart_inspection(inspection, events, rail_detector)
    events += inspection.process_messages([slice_by_position(echoes, 30_000, 80_000), End()])
    assert 60 <= get_untested_intervals_m(events)[-1][2] <= 63
    assert get_inspected_after(events, 30_000)[0].from_mm > 60_000


@pytest.mark.parametrize(("drop_db", "reasons"), [(-2, []), (4, []), (6, ["gain"])])
def test_reported_gain_drop_is_compensated_or_untested(
    rail_detector, shared_data, drop_db, reasons
):
    echoes = splice_excerpt(
        build_real_rail(shared_data, 9000), load_excerpt(shared_data, 206), 6000
    )
    events = inspect_messages(
        rail_detector,
        InstrumentSettings("avicon31", 40),
        slice_by_position(echoes, 0, 4000),
        InstrumentSettings("avicon31", 40 - drop_db),
        apply_gain(slice_by_position(echoes, 4000, 9000), -drop_db),
    )
    assert [reason for reason, _, _ in get_untested_intervals_m(events)] == reasons
    assert reasons or 6300 in get_alarm_positions(events)


@pytest.mark.parametrize("spikes_per_step", [0, 0.02, 0.2])
def test_silent_angle_probes_mark_welded_rail_untested(rail_detector, shared_data, spikes_per_step):
    echoes = concatenate_excerpts(
        [
            build_real_rail(shared_data, FAULT_ONSET_MM, "noisy"),
            build_real_rail(shared_data, 300_000),
        ]
    )
    events = inspect_messages(
        EmptyDetector(rail_detector),
        add_spikes(disable_channels(echoes, ANGLE_PROBES, FAULT_ONSET_MM), spikes_per_step),
    )
    assert not get_inspected_after(events, FAULT_ONSET_MM + 1000)
    assert ("silent_channel", 350) in [
        (reason, to_m) for reason, _, to_m in get_untested_intervals_m(events)
    ]


def test_dead_probe_invalidates_all_passes_since_last_function_check(
    rail_detector, shared_data, flaw_free_rail
):
    echoes = slice_by_position(flaw_free_rail, 0, 30_000)
    for at_mm in (4000, 24_000):
        echoes = splice_excerpt(echoes, load_excerpt(shared_data, 82), at_mm)
    passes = select_steps(
        disable_channels(echoes, [7], 10_000), np.r_[0:9000, 9000:8000:-1, 8000:15_500]
    )
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    events = inspection.process_messages([passes.slice_steps(0, 11_000)])
    inspection = restart_inspection(inspection, events, rail_detector)
    events += inspection.process_messages([passes.slice_steps(11_000, 99_999)])
    unverified_m = inspection.get_progress().proofs_m[0]
    assert unverified_m["B42"] < 6 < 20 < unverified_m["F42"]
    assert not get_inspected_after(events + inspection.process_messages([End()]), 5000)
    first, second = (event.proved for event in events if isinstance(event, Landmark))
    assert set(first) - set(second) == {"F42"}


def test_silent_probe_fault_persists_into_next_run(rail_detector, shared_data, flaw_free_rail):
    jointed_rail = splice_excerpt(
        slice_by_position(flaw_free_rail, 0, 9000), load_excerpt(shared_data, 82), 4000
    )
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    for echoes in (jointed_rail, slice_by_position(flaw_free_rail, 0, 9000)):
        dead = add_spikes(disable_channels(echoes, ANGLE_PROBES), 0.02)
        assert compute_run_coverage(inspection.process_messages([dead, End()])).inspected_mm == 0
    assert get_inspected_after(inspection.process_messages([jointed_rail, End()]), 6000)


def test_row_of_strong_head_flaws_is_not_suppressed_as_noise_band(
    rail_detector, shared_data, flaw_free_rail
):
    echoes = slice_by_position(flaw_free_rail, 0, 6000)
    for at_mm in range(2000, 3200, 60):
        echoes = overlay_excerpt(echoes, load_excerpt(shared_data, 202), at_mm, range(1, 7))
    assert filter_alarms(inspect_messages(rail_detector, echoes))


def test_changing_echoes_at_constant_position_report_encoder_stall(
    rail_detector, shared_data, flaw_free_rail
):
    def inspect_with_stall(echoes):
        stationary = replace(echoes, position_mm=np.full(len(echoes.position_mm), 5000.0))
        return inspect_messages(
            rail_detector,
            slice_by_position(flaw_free_rail, 0, 5000),
            *stationary.split_into_blocks(5),
            slice_by_position(flaw_free_rail, 5001, 8000),
        )

    joint = load_excerpt(shared_data, 82)
    assert {reason for reason, _, _ in get_untested_intervals_m(inspect_with_stall(joint))} == {
        "encoder"
    }
    stationary_at_hole = select_steps(joint, np.full(900, np.bincount(joint.step).argmax()))
    assert get_untested_intervals_m(inspect_with_stall(add_spikes(stationary_at_hole, 0.3))) == []


@pytest.mark.parametrize("length_mm", [60, 300, 1000, 10_000])
@pytest.mark.parametrize("depth_mm", [25, 60, 88, "base"])
def test_horizontal_reflector_alarms_at_any_length(
    rail_detector, flaw_free_rail, depth_mm, length_mm
):
    echoes, span_mm = (
        slice_by_position(flaw_free_rail, 0, length_mm + 6000),
        (3000, 3000 + length_mm),
    )
    if depth_mm == "base":
        echoes = shift_back_wall(echoes, -20, *span_mm)
    else:
        echoes = add_flat_echo(echoes, *span_mm, depth_mm, 4)
    assert [
        position_mm
        for position_mm in get_alarm_positions(inspect_messages(rail_detector, echoes))
        if 3000 <= position_mm <= 3700
    ]


def test_other_rail_height_is_inspected_and_height_step_alarms(rail_detector, flaw_free_rail):
    echoes = slice_by_position(flaw_free_rail, 0, 20_000)
    low = inspect_messages(rail_detector, shift_back_wall(echoes, -27))
    assert (filter_alarms(low), get_untested_intervals_m(low)) == ([], [])
    mixed = inspect_messages(rail_detector, shift_back_wall(echoes, -27, 10_000))
    assert {position_mm // 2000 for position_mm in get_alarm_positions(mixed)} == {5}
    assert get_inspected_after(mixed, 10_000)[0].from_mm < 12_000


@pytest.mark.parametrize("offset_mm", [*np.arange(-19, -13, 0.5), *np.arange(13, 19, 0.5)])
def test_run_starts_without_alarm_at_any_rail_height(rail_detector, flaw_free_rail, offset_mm):
    events = inspect_messages(
        rail_detector, shift_back_wall(slice_by_position(flaw_free_rail, 0, 4000), offset_mm)
    )
    assert (filter_alarms(events), get_untested_intervals_m(events)) == ([], [])


CRACK = {"name": "crack", "position_mm": 3000}


def run_reference_check(inspection, echoes, **overrides):
    events = inspection.process_messages(
        [Start(RunConfig(reflectors=[Reflector(**CRACK | overrides)])), echoes, End()]
    )
    (check,) = [event for event in events if isinstance(event, ReferenceCheckResult)]
    return check


def test_reference_check_requires_listed_probes(rail_detector, shared_data):
    echoes = splice_excerpt(simulate_rail(8000, cracks=[3000]), load_excerpt(shared_data, 82), 5000)
    inspection, dead = (
        RailInspection(AVICON_PROFILE, rail_detector),
        disable_channels(echoes, [2, 8]),
    )
    assert run_reference_check(inspection, echoes).passed
    assert run_reference_check(inspection, dead).missed == ("any echo on F58F, B42",)
    assert run_reference_check(inspection, dead, probes=["f42"]).passed
    assert run_reference_check(inspection, dead, probes=["F42", "B42"]).missed == ("crack on B42",)
    assert not run_reference_check(inspection, disable_channels(echoes, [0]), probes=["F42"]).passed
    assert "a run without noise" in run_reference_check(inspection, add_spikes(echoes, 1)).missed
    assert not run_reference_check(inspection, add_spikes(dead, 0.02)).passed
    with pytest.raises(InputError, match="'F45' is not one of"):
        inspection.validate_command(
            Start(RunConfig(reflectors=[Reflector(**CRACK, probes=["F45"])]))
        )


def test_failed_reference_check_marks_rail_untested_until_one_passes(rail_detector):
    inspection, cracked = (
        RailInspection(AVICON_PROFILE, rail_detector),
        simulate_rail(6000, cracks=[3000]),
    )
    before = inspection.process_messages([cracked, End()])
    assert run_reference_check(inspection, simulate_rail(6000), probes=["F42"]).in_doubt == (
        before[0].run,
    )
    inspection = restart_inspection(inspection, [], rail_detector)
    fault = inspection.get_progress().fault
    assert (fault.code, fault.detail[:5]) == (FaultCode.REFERENCE_FAILED, "crack")
    after = inspection.process_messages([cracked, End()])
    assert (compute_run_coverage(after).inspected_mm, get_alarm_positions(after)) == (0, [3000])
    assert run_reference_check(inspection, cracked, probes=["F42"]).passed
    assert (
        inspection.get_progress().fault,
        get_untested_intervals_m(inspection.process_messages([cracked, End()])),
    ) == (None, [])


def test_passed_reference_check_sets_gain_baseline(rail_detector, shared_data, flaw_free_rail):
    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    echoes = splice_excerpt(
        slice_by_position(flaw_free_rail, 0, 6000), load_excerpt(shared_data, 661), 2820
    )
    assert run_reference_check(inspection, echoes, probes=["F42"]).passed
    events = inspection.process_messages(
        [apply_gain(slice_by_position(flaw_free_rail, 0, 9000), -10), End()]
    )
    assert compute_run_coverage(events).inspected_mm == 0


@pytest.mark.parametrize(("drop_db", "missed"), [(4, ()), (6, ("crack on F42 by 6 dB",))])
def test_reflector_amplitude_sets_probe_baseline(
    rail_detector, shared_data, flaw_free_rail, drop_db, missed
):
    def attenuate_web_probe(echoes, drop_db):
        return replace(echoes, amplitude_db=echoes.amplitude_db - drop_db * (echoes.channel == 7))

    inspection = RailInspection(AVICON_PROFILE, rail_detector)
    echoes = splice_excerpt(
        slice_by_position(flaw_free_rail, 0, 6000), load_excerpt(shared_data, 661), 2820
    )
    (first_db,) = run_reference_check(inspection, echoes, probes=["F42"]).peaks_db
    # A passed check does not lower the baseline.
    assert run_reference_check(inspection, attenuate_web_probe(echoes, 2), probes=["F42"]).passed
    inspection = restart_inspection(inspection, [], rail_detector)
    assert (
        run_reference_check(inspection, attenuate_web_probe(echoes, drop_db), probes=["F42"]).missed
        == missed
    )
    (alarm,) = filter_alarms(
        inspection.process_messages([attenuate_web_probe(echoes, drop_db), End()])
    )
    assert alarm.peaks_db[0] == first_db["F42"] - drop_db * bool(missed)
    assert run_reference_check(
        inspection, attenuate_web_probe(echoes, 6), probes=["F42"], height_db=first_db["F42"] - 6
    ).passed


@pytest.mark.parametrize("is_inverted", [False, True])
def test_blank_uncoupled_or_repeated_image_is_untested(rail_detector, flaw_free_rail, is_inverted):
    points = Projector(AVICON_PROFILE)(add_spikes(flaw_free_rail, 0.02))
    good, other = render_b_scan(points, 1000), render_b_scan(points, 2000)
    uncoupled = np.where(np.arange(good.shape[1])[:, None] < 150, 0, good)
    images = [good, good, other, np.zeros_like(good), other, uncoupled]
    files = [
        ImageFrame(f"{index}.png", 255 - image if is_inverted else image)
        for index, image in enumerate(images)
    ]
    inspection = RailInspection(AVICON_PROFILE, EmptyDetector(rail_detector), image_files=True)
    reasons = [
        entry.reason for entry in compute_run_coverage(inspection.process_messages(files)).entries
    ]
    assert reasons == [None, "repeating", None, "coupling", None, "coupling"]


def test_has_back_wall_accepts_dotted_line_and_rejects_border_and_speckle():
    blank = np.zeros((400, 1000, 3), np.uint8)
    dotted, framed = blank.copy(), np.pad(blank, ((1, 1), (1, 1), (0, 0)), constant_values=255)
    dotted[350:352, np.arange(1000) % 4 < 2] = 255
    speckled = blank + 255 * (np.random.default_rng(0).random((400, 1000, 1)) < 0.01).astype(
        np.uint8
    )
    assert list(map(has_back_wall, (dotted, framed, speckled))) == [True, False, False]


@pytest.mark.parametrize("excerpt_id", [531, 661, 211])
@pytest.mark.parametrize("cause", ["in metres", "sorted by channel"])
def test_echo_list_with_invalid_positions_is_rejected(tmp_path, shared_data, excerpt_id, cause):
    header, *rows = (shared_data / f"rail/avicon31/{excerpt_id}.csv").read_text().splitlines()
    cells = [row.split(",") for row in rows] + [["50", "F42", "40", "0"]] * (cause != "in metres")
    if cause == "in metres":
        cells = [[str(float(position_mm) / 1000), *rest] for position_mm, *rest in cells]
    else:
        cells.sort(key=lambda row: row[1])
    (path := tmp_path / "list.csv").write_text("\n".join([header, *map(",".join, cells)]))
    with pytest.raises(InputError, match=cause):
        list(read_echo_list(path, AVICON_PROFILE))


def test_alarm_includes_probes_and_size(rail_detector, flaw_free_rail):
    flat = add_flat_echo(slice_by_position(flaw_free_rail, 0, 5000), 2000, 2030, 60, 12)
    (alarm,) = filter_alarms(scan_rail([flat], AVICON_PROFILE, rail_detector))
    assert (alarm.probes, alarm.looking, alarm.height_mm) == (("N0",), ("down",), 0)
    assert alarm.length_mm == pytest.approx(30, abs=3)


def test_alarm_code_depends_on_class_and_location(rail_detector, shared_data, flaw_free_rail):
    echoes = slice_by_position(flaw_free_rail, 0, 9000)
    for at_mm, excerpt_id in ((2000, 204), (5000, 531)):
        echoes = splice_excerpt(echoes, load_excerpt(shared_data, excerpt_id), at_mm)
    assert {alarm.code for alarm in filter_alarms(inspect_messages(rail_detector, echoes))} == {
        "211",
        "135",
    }
    custom_codes = dict.fromkeys(HEAD_FLAWS, DefectCodes(plain="21.2"))
    events = RailInspection(AVICON_PROFILE, rail_detector, codes=custom_codes).process_messages(
        [echoes, End()]
    )
    assert {alarm.code for alarm in filter_alarms(events)} == {"21.2", "135"}


@pytest.mark.parametrize("offset_mm", range(0, 528, 37))
@pytest.mark.parametrize("excerpt_id", [531, 551])
def test_marginal_flaw_alarms_at_any_grid_offset(rail_detector, shared_data, excerpt_id, offset_mm):
    assert filter_alarms(
        scan_rail(
            [shift_positions(load_excerpt(shared_data, excerpt_id), offset_mm)],
            AVICON_PROFILE,
            rail_detector,
        )
    )
