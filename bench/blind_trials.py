"""Scan real rail with an instrument fault, a long horizontal crack or a different rail height.

python -m bench.blind_trials
"""

from contextlib import closing
from dataclasses import replace

import numpy as np

from bench.figures import print_metrics
from bench.real_trials import POSITION_TOLERANCE_MM
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.messages import End
from edge.rail.inspection import RailInspection
from testkit.perturbations import (
    ANGLE_PROBES,
    add_flat_echo,
    add_spikes,
    apply_gain,
    build_real_rail,
    concatenate_excerpts,
    disable_channels,
    get_flaw_span_mm,
    load_excerpts,
    replay_steps,
    shift_back_wall,
)
from testkit.rail_builders import (
    AVICON_PROFILE,
    compute_run_coverage,
    filter_alarms,
    slice_by_position,
    splice_excerpt,
)
from testkit.services import SHARED_DATA_DIRECTORY

FAULT_START_MM, FAULTY_MM, FIRST_FLAW_MM, FLAW_SPACING_MM = 50_000, 500_000, 3000, 20_000
BLOCK_STEPS = 512
FLAT_START_MM, FLAT_DB = 3000, 4
FLAT_LENGTHS_MM = (60, 100, 200, 300, 500, 1000, 3000, 10_000)
START_OFFSETS_MM = (0, 130, 260, 390)


def inspect_rails(detector, *rails):
    """Inspect the rails with their frames interleaved by position, as on a link."""
    blocks = sorted(
        (block for echoes in rails for block in echoes.split_into_blocks(BLOCK_STEPS)),
        key=lambda block: block.position_mm[0],
    )
    return RailInspection(AVICON_PROFILE, detector).process_messages([*blocks, End()])


def build_flawed_rail():
    """Return real open rail with the real open-rail flaws spliced in, and their spans in mm."""
    echoes = concatenate_excerpts(
        [
            build_real_rail(SHARED_DATA_DIRECTORY, FAULT_START_MM, "noisy"),
            build_real_rail(SHARED_DATA_DIRECTORY, FAULTY_MM),
        ]
    )
    short_excerpts = [
        (excerpt_id, excerpt)
        for excerpt_id, excerpt in load_excerpts(SHARED_DATA_DIRECTORY, "flaw").items()
        if np.ptp(excerpt.position_mm) < 600
    ]
    spans_mm = []
    for index, position_mm in enumerate(
        range(FAULT_START_MM + FIRST_FLAW_MM, FAULTY_MM, FLAW_SPACING_MM)
    ):
        excerpt_id, excerpt = short_excerpts[index % len(short_excerpts)]
        echoes = splice_excerpt(echoes, excerpt, position_mm)
        spans_mm.append(
            np.add(
                get_flaw_span_mm(SHARED_DATA_DIRECTORY, excerpt_id),
                position_mm - excerpt.position_mm[0],
            )
        )
    return echoes, spans_mm


def run_fault_trials(detector):
    echoes, spans_mm = build_flawed_rail()
    other_rail = replace(build_real_rail(SHARED_DATA_DIRECTORY, FAULT_START_MM + FAULTY_MM), rail=1)
    trials = {
        "none": [echoes],
        "gain falls 8 dB": [apply_gain(echoes, -8, FAULT_START_MM)],
        "3 spikes a step": [add_spikes(echoes, 3, from_mm=FAULT_START_MM)],
        "one frame repeats": [replay_steps(echoes, FAULT_START_MM, 32)],
        "all angle probes die": [disable_channels(echoes, ANGLE_PROBES, FAULT_START_MM)],
        "one rail sends nothing": [slice_by_position(echoes, 0, FAULT_START_MM), other_rail],
    }
    for name, rails in trials.items():
        events = inspect_rails(detector, *rails)
        intervals = [
            interval for interval in compute_run_coverage(events).entries if interval.rail == 0
        ]
        inspected = [interval for interval in intervals if interval.reason is None]
        alarm_positions_mm = [
            alarm.position_mm for alarm in filter_alarms(events) if alarm.rail == 0
        ]
        missed = [
            (low_mm, high_mm)
            for low_mm, high_mm in spans_mm
            if not any(
                low_mm - POSITION_TOLERANCE_MM <= alarm_mm <= high_mm + POSITION_TOLERANCE_MM
                for alarm_mm in alarm_positions_mm
            )
        ]
        print_metrics(
            fault=name,
            flaws=len(spans_mm),
            missed=len(missed),
            missed_in_inspected_rail=sum(
                any(
                    interval.from_mm <= high_mm and interval.to_mm >= low_mm
                    for interval in inspected
                )
                for low_mm, high_mm in missed
            ),
            inspected_m=round(
                sum(interval.to_mm - interval.from_mm for interval in inspected) / 1000
            ),
            reasons=sorted({interval.reason for interval in intervals} - {None, "edge"}),
        )


def run_flat_crack_trials(detector):
    for depth_mm in (25, 60, 88, "20 above the base"):
        alarm_counts = []
        for length_mm in FLAT_LENGTHS_MM:
            flaw_free_rail = build_real_rail(SHARED_DATA_DIRECTORY, length_mm + 2 * FLAT_START_MM)
            for offset_mm in START_OFFSETS_MM:
                span_mm = FLAT_START_MM + offset_mm, FLAT_START_MM + offset_mm + length_mm
                if isinstance(depth_mm, str):
                    echoes = shift_back_wall(flaw_free_rail, -20, *span_mm)
                else:
                    echoes = add_flat_echo(flaw_free_rail, *span_mm, depth_mm, FLAT_DB)
                alarm_counts.append(len(filter_alarms(inspect_rails(detector, echoes))))
        alarmed_count = int(np.count_nonzero(alarm_counts))
        print_metrics(
            flat_echo_at_mm=depth_mm,
            trials=len(alarm_counts),
            alarmed=alarmed_count,
            max_alarms=max(alarm_counts),
        )


def run_light_rail_trial(detector):
    events = inspect_rails(
        detector, shift_back_wall(build_real_rail(SHARED_DATA_DIRECTORY, FAULTY_MM), 149 - 176)
    )
    coverage = compute_run_coverage(events)
    lengths_m = {
        "inspected_m": coverage.inspected_mm / 1000,
        "untested_m": coverage.untested_mm / 1000,
    }
    print_metrics(back_wall_mm=149, alarms=len(filter_alarms(events)), **lengths_m)


if __name__ == "__main__":
    with closing(open_detector(load_built_in_bundle("rail"), "cpu")) as detector:
        for run_trials in (run_fault_trials, run_flat_crack_trials, run_light_rail_trial):
            run_trials(detector)
