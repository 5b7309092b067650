"""Probe offset calibration at a joint, and detection of offset changes in service."""

import json
from dataclasses import replace

import numpy as np
import pytest

from calib.simulators.rail.motion import select_steps
from calib.simulators.rail.track import simulate_track
from edge.core.errors import InputError
from edge.core.faults import FaultCode
from edge.core.messages import End
from edge.files.images import read_image
from edge.link.profile import load_profile
from edge.rail.calibration.probe_offsets import calibrate_offsets
from edge.rail.inspection import RailInspection
from edge.rail.scan import scan_rail
from testkit.cli_runner import run_cli
from testkit.perturbations import (
    add_probe_offset_errors,
    add_spikes,
    apply_gain,
    build_real_rail,
    clear_probe_offsets,
    disable_channels,
    load_excerpts,
    load_trolley_recording,
)
from testkit.rail_builders import (
    AVICON_PROFILE,
    EmptyDetector,
    compute_run_coverage,
    filter_alarms,
    load_excerpt,
    restart_inspection,
    simulate_rail,
    slice_by_position,
    splice_excerpt,
)

CHANNEL_NAMES = [channel.name for channel in AVICON_PROFILE.channels]
F42, B42 = CHANNEL_NAMES.index("F42"), CHANNEL_NAMES.index("B42")


def get_relative_offsets_mm(profile):
    offsets_mm = np.array([channel.offset_mm for channel in profile.channels])
    return offsets_mm - offsets_mm[profile.normal_channel_index]


def get_verdicts(echoes):
    return {probe.name: probe.finding for probe in calibrate_offsets(echoes, AVICON_PROFILE).probes}


def swap_channels(echoes, first_name, second_name):
    order = np.arange(len(CHANNEL_NAMES))
    order[[CHANNEL_NAMES.index(first_name), CHANNEL_NAMES.index(second_name)]] = (
        CHANNEL_NAMES.index(second_name),
        CHANNEL_NAMES.index(first_name),
    )
    return replace(echoes, channel=order[echoes.channel])


def test_real_joints_give_web_probe_offsets(shared_data):
    for excerpt in load_excerpts(shared_data, "joint").values():
        calibration = calibrate_offsets(excerpt, clear_probe_offsets(AVICON_PROFILE))
        errors_mm = get_relative_offsets_mm(calibration.profile) - get_relative_offsets_mm(
            AVICON_PROFILE
        )
        assert abs(errors_mm[[F42, B42]]).max() <= 12
        assert 171 <= calibration.profile.rail_height_mm <= 178
        assert not {probe.finding for probe in calibration.probes} & {"dead", "swapped"}


@pytest.mark.parametrize("name", ["avicon31", "egt60"])
def test_calibration_is_independent_of_travel_direction(name):
    profile = load_profile(name)
    echoes = add_spikes(simulate_rail(joints=[3000], profile=profile, seed=3), 0.05)
    backward = select_steps(echoes, np.arange(len(echoes.position_mm))[::-1])
    forward_result, backward_result = (
        calibrate_offsets(recording, clear_probe_offsets(profile))
        for recording in (echoes, backward)
    )
    is_web = [channel.role == "web" for channel in profile.channels]
    assert (
        abs(get_relative_offsets_mm(forward_result.profile) - get_relative_offsets_mm(profile))[
            is_web
        ].max()
        <= 12
    )
    assert get_relative_offsets_mm(backward_result.profile)[is_web] == pytest.approx(
        get_relative_offsets_mm(forward_result.profile)[is_web]
    )


@pytest.mark.parametrize(
    ("name", "kind", "span_mm"),
    [
        ("trolley37", "hole_", (2818, 2920)),
        ("jaw_crack", "web_crack", (657, 711)),
        ("190009_20210511", "hole_", (807, 817)),
    ],
)
def test_calibrated_profile_detects_crack_from_other_trolley(
    shared_data, rail_detector, name, kind, span_mm
):
    echoes, source_profile = load_trolley_recording(shared_data, name)
    profile = calibrate_offsets(echoes, clear_probe_offsets(source_profile)).profile
    low_mm, high_mm = np.subtract(
        span_mm, source_profile.channels[source_profile.normal_channel_index].offset_mm
    )
    alarms = filter_alarms(scan_rail([echoes], profile, rail_detector))
    classes = [alarm.class_ for alarm in alarms if low_mm - 50 <= alarm.position_mm <= high_mm + 50]
    assert any(class_name.startswith(kind) for class_name in classes)
    assert kind == "hole_" or not any(class_name.startswith("hole_") for class_name in classes)


def test_calibration_reports_dead_and_swapped_probes(shared_data):
    joint = load_excerpt(shared_data, 82)
    assert get_verdicts(disable_channels(joint, [F42]))["F42"] == "dead"
    assert get_verdicts(add_spikes(disable_channels(joint, [F42]), 0.1))["F42"] == "dead"
    assert get_verdicts(disable_channels(joint, [1]))["F58G"] == "silent"
    for first_name, second_name in (("F42", "B42"), ("F58G", "B58G")):
        verdicts = get_verdicts(swap_channels(joint, first_name, second_name))
        assert {name for name in verdicts if verdicts[name] == "swapped"} == {
            first_name,
            second_name,
        }
    assert get_verdicts(swap_channels(joint, "F42", "F70"))["F42"] == "swapped"
    with pytest.raises(InputError, match="N0 and B70 are swapped"):
        get_verdicts(swap_channels(joint, "N0", "B70"))
    with pytest.raises(InputError, match="N0 is dead"):
        get_verdicts(disable_channels(joint, [0]))


def test_ambiguous_rail_end_keeps_correct_head_offsets(shared_data):
    joint, swapped = (
        load_excerpt(shared_data, 84),
        swap_channels(load_excerpt(shared_data, 88), "F58F", "B58F"),
    )
    recordings = [
        load_excerpt(shared_data, 10101),
        load_excerpt(shared_data, 12281),
        slice_by_position(joint, 800, 2000),
        swapped,
    ]
    for echoes in (*recordings, add_spikes(load_excerpt(shared_data, 86), 0.2)):
        assert (
            max(
                abs(probe.offset_mm - probe.was_mm)
                for probe in calibrate_offsets(echoes, AVICON_PROFILE).probes
            )
            <= 80
        )


def test_calibrate_command_writes_profile_and_image(shared_data, tmp_path):
    output_path, excerpt_directory = tmp_path / "own.toml", shared_data / "rail/avicon31"
    options = "--instrument", "avicon31", "--out", output_path
    refused = run_cli("calibrate", excerpt_directory / "11.csv", *options, check=False)
    assert (refused.returncode, "no joint" in refused.stderr, output_path.exists()) == (
        2,
        True,
        False,
    )
    output = json.loads(
        run_cli("calibrate", excerpt_directory / "10131.csv", *options, "--json").stdout
    )
    profile = load_profile(output_path)
    assert [probe["offset_mm"] for probe in output["probes"]] == [
        channel.offset_mm for channel in profile.channels
    ]
    assert profile.channels[F42].offset_mm == pytest.approx(-54 + 207, abs=12)
    before, after = np.vsplit(read_image(tmp_path / "own-joint.png"), 2)
    assert (before[40:] != after[40:]).any()
    repeated = run_cli("calibrate", excerpt_directory / "82.csv", *options, check=False)
    assert (repeated.returncode, load_profile(output_path)) == (2, profile)


def build_jointed_rail(shared_data, joints):
    echoes = build_real_rail(shared_data, 6000 * (len(joints) + 1))
    for index, joint in enumerate(joints):
        echoes = splice_excerpt(echoes, joint, 3000 + 6000 * index)
    return echoes


def test_correct_profile_has_no_fault_at_real_joints_and_turnouts(shared_data, rail_detector):
    kinds = ("joint", "turnout", "flaw", "unclear")
    for number, excerpt in (
        item for kind in kinds for item in load_excerpts(shared_data, kind).items()
    ):
        inspection = RailInspection(AVICON_PROFILE, EmptyDetector(rail_detector))
        inspection.process_messages([build_jointed_rail(shared_data, [excerpt])])
        # In excerpt 10131, the 0° probe was mounted 207 mm from its offset in the profile.
        assert inspection.get_progress().fault is None or number == 10131


@pytest.mark.parametrize("error_mm", [-290, -130, -80, 80, 140, 207])
def test_probe_offset_error_raises_profile_misfit_fault(shared_data, rail_detector, error_mm):
    profile = add_probe_offset_errors(
        AVICON_PROFILE, error_mm * (np.arange(len(CHANNEL_NAMES)) == F42)
    )
    inspection = RailInspection(profile, EmptyDetector(rail_detector))
    events = inspection.process_messages(
        [build_jointed_rail(shared_data, [load_excerpt(shared_data, 82)])]
    )
    inspection = restart_inspection(inspection, events, rail_detector, profile)
    fault = inspection.get_progress().fault
    assert (fault.code, fault.detail[:3]) == (FaultCode.PROFILE_MISFIT, "F42")
    assert compute_run_coverage(events + inspection.process_messages([End()])).inspected_mm == 0


def test_bolt_holes_reveal_web_probe_gain_drop(shared_data, rail_detector):
    def find_gain_intervals(drop_db):
        joint = load_excerpt(shared_data, 82)
        weak = replace(joint, amplitude_db=joint.amplitude_db - drop_db * (joint.channel == B42))
        echoes = build_jointed_rail(shared_data, [joint] * 3 + [apply_gain(weak, -1e-9)] * 3)
        events = RailInspection(AVICON_PROFILE, EmptyDetector(rail_detector)).process_messages(
            [echoes, End()]
        )
        return [part for part in compute_run_coverage(events).untested if part.reason == "gain"]

    assert find_gain_intervals(4) == []
    (part,) = find_gain_intervals(8)
    assert part.from_mm < 21_000 < 35_000 < part.to_mm


def test_battered_rail_end_keeps_correct_straight_probe_offsets():
    profile = load_profile("egt60")
    joint = next(simulate_track(profile, 1, 25_000, 1e12)).echoes
    straight_probes = [
        probe for probe in calibrate_offsets(joint, profile).probes if probe.name in ("F70", "B70")
    ]
    assert [(probe.finding, probe.offset_mm) for probe in straight_probes] == [
        ("unsure", -542.5),
        ("unsure", -406),
    ]
