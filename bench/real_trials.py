"""Scan the real excerpts with perturbed start, gain, probe offsets, spikes and background.

python -m bench.real_trials [flaws] [false] [limits]
"""

import sys
from collections import Counter
from contextlib import closing

import numpy as np

from bench.figures import print_metrics
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.rail.bscan.windows import CORE_MM
from edge.rail.scan import scan_rail
from testkit.perturbations import (
    ANGLE_PROBES,
    add_probe_offset_errors,
    add_spikes,
    apply_gain,
    build_real_rail,
    get_flaw_span_mm,
    load_excerpts,
)
from testkit.rail_builders import (
    AVICON_PROFILE,
    filter_alarms,
    overlay_excerpt,
    shift_positions,
    slice_by_position,
    splice_excerpt,
)
from testkit.services import SHARED_DATA_DIRECTORY

START_OFFSETS_MM = np.arange(13) * CORE_MM / 13
GAINS_DB = (-2, 2, 4, 6)
MAX_OFFSET_ERROR_MM, SPIKES_PER_STEP = 15, 0.3
FLAW_FREE_TRIALS = (
    *((gain_db, 0, 0) for gain_db in (0, *GAINS_DB)),
    (0, SPIKES_PER_STEP, 0),
    (0, 0, MAX_OFFSET_ERROR_MM),
)
POSITION_TOLERANCE_MM = 50
SPLICE_POSITION_MM, NOISE_MM = 1500, 2000
NOISY_RAIL_LENGTH_MM = 300_000
WELD_POSITION_MM = 150  # from the start of a weld excerpt


def is_flaw_detected(detector, excerpt_id, echoes, shift_mm=0.0, profile=AVICON_PROFILE):
    """Return whether the excerpt's flaw, shifted by `shift_mm`, alarms at the correct position."""
    low_mm, high_mm = np.add(
        get_flaw_span_mm(SHARED_DATA_DIRECTORY, excerpt_id),
        (-POSITION_TOLERANCE_MM, POSITION_TOLERANCE_MM),
    )
    alarms = filter_alarms(scan_rail([echoes], profile, detector))
    return any(low_mm <= alarm.position_mm - shift_mm <= high_mm for alarm in alarms)


def _find_noisiest_slice(excerpt):
    """Return the NOISE_MM slice with the most echoes on the angle probes."""
    positions_mm = excerpt.position_mm[
        excerpt.step[excerpt.channel != AVICON_PROFILE.normal_channel_index]
    ]
    from_mm = positions_mm[
        (positions_mm.searchsorted(positions_mm + NOISE_MM) - np.arange(len(positions_mm))).argmax()
    ]
    return slice_by_position(excerpt, from_mm, from_mm + NOISE_MM)


def _generate_trials(excerpt, flaw_mm, rng):
    """Yield (kind, echoes, shift of the excerpt in mm, profile) for each trial."""
    plain_rail = build_real_rail(SHARED_DATA_DIRECTORY, 6000)
    noisy_excerpts, weld_excerpts = (
        rng.permutation(list(load_excerpts(SHARED_DATA_DIRECTORY, kind).values()))
        for kind in ("noisy", "weld")
    )
    for index, shift_mm in enumerate(START_OFFSETS_MM):
        shifted = shift_positions(excerpt, shift_mm)
        yield "start", shifted, shift_mm, AVICON_PROFILE
        yield "gain", apply_gain(shifted, GAINS_DB[index % len(GAINS_DB)]), shift_mm, AVICON_PROFILE
        errors_mm = rng.uniform(
            -MAX_OFFSET_ERROR_MM, MAX_OFFSET_ERROR_MM, len(AVICON_PROFILE.channels)
        )
        yield "offsets", shifted, shift_mm, add_probe_offset_errors(AVICON_PROFILE, errors_mm)
        yield "spikes", add_spikes(shifted, SPIKES_PER_STEP, index), shift_mm, AVICON_PROFILE
        splice_mm = SPLICE_POSITION_MM + shift_mm
        spliced, shift_mm = (
            splice_excerpt(plain_rail, excerpt, splice_mm),
            splice_mm - excerpt.position_mm[0],
        )
        yield "plain", spliced, shift_mm, AVICON_PROFILE
        noise = _find_noisiest_slice(noisy_excerpts[index % len(noisy_excerpts)])
        centre_mm = flaw_mm + shift_mm
        yield (
            "noisy",
            overlay_excerpt(spliced, noise, centre_mm - NOISE_MM / 2, ANGLE_PROBES),
            shift_mm,
            AVICON_PROFILE,
        )
        weld = weld_excerpts[index % len(weld_excerpts)]
        yield (
            "weld",
            overlay_excerpt(spliced, weld, centre_mm - WELD_POSITION_MM, ANGLE_PROBES),
            shift_mm,
            AVICON_PROFILE,
        )


def measure_detection_rate(detector):
    trial_counts, miss_counts, misses_by_excerpt = Counter(), Counter(), Counter()
    for excerpt_id, excerpt in load_excerpts(SHARED_DATA_DIRECTORY, "flaw").items():
        for kind, *trial in _generate_trials(
            excerpt,
            sum(get_flaw_span_mm(SHARED_DATA_DIRECTORY, excerpt_id)) / 2,
            np.random.default_rng(excerpt_id),
        ):
            trial_counts[kind] += 1
            if not is_flaw_detected(detector, excerpt_id, *trial):
                miss_counts[kind] += 1
                misses_by_excerpt[excerpt_id] += 1
    detection_rate = round(1 - miss_counts.total() / trial_counts.total(), 4)
    print_metrics(
        trials=trial_counts.total(),
        detection_rate=detection_rate,
        missed=miss_counts,
        missed_by_excerpt=misses_by_excerpt,
    )


def measure_false_alarms(detector):
    rails = [
        excerpt
        for label in ("plain", "noisy", "weld")
        for excerpt in load_excerpts(SHARED_DATA_DIRECTORY, label).values()
    ]
    km = sum(np.ptp(excerpt.position_mm) for excerpt in rails) / 1e6
    rng = np.random.default_rng(0)
    for gain_db, spikes_per_step, offset_error_mm in FLAW_FREE_TRIALS:

        def count_alarms(
            excerpt,
            shift_mm=0.0,
            gain_db=gain_db,
            spikes_per_step=spikes_per_step,
            offset_error_mm=offset_error_mm,
        ):
            echoes = add_spikes(
                apply_gain(shift_positions(excerpt, shift_mm), gain_db),
                spikes_per_step,
                rng.integers(1 << 30),
            )
            profile = add_probe_offset_errors(
                AVICON_PROFILE,
                rng.uniform(-offset_error_mm, offset_error_mm, len(AVICON_PROFILE.channels)),
            )
            return len(filter_alarms(scan_rail([echoes], profile, detector)))

        joint_alarmed = [
            count_alarms(excerpt, start_mm) > 0
            for excerpt in load_excerpts(SHARED_DATA_DIRECTORY, "joint").values()
            for start_mm in START_OFFSETS_MM
        ]
        print_metrics(
            gain_db=gain_db,
            spikes_per_step=spikes_per_step,
            offset_error_mm=offset_error_mm,
            false_alarms_per_km=round(sum(map(count_alarms, rails)) / km, 2),
            joints_alarmed=round(float(np.mean(joint_alarmed)), 3),
        )


def measure_detection_limits(detector):
    """Measure detection against noise and gain, which sets the limits for untested rail."""
    noisy = build_real_rail(SHARED_DATA_DIRECTORY, NOISY_RAIL_LENGTH_MM, "noisy")
    levels = [(-2, spikes_per_step) for spikes_per_step in (0, 0.3, 0.75, 1.5, 3)] + [
        (gain_db, 0) for gain_db in (-4, -6, -8)
    ]
    for gain_db, spikes_per_step in levels:
        hits = [
            is_flaw_detected(
                detector,
                excerpt_id,
                add_spikes(
                    apply_gain(shift_positions(excerpt, start_mm), gain_db), spikes_per_step, seed
                ),
                start_mm,
            )
            for excerpt_id, excerpt in load_excerpts(SHARED_DATA_DIRECTORY, "flaw").items()
            for seed, start_mm in enumerate(START_OFFSETS_MM)
        ]
        alarms = filter_alarms(
            scan_rail([add_spikes(noisy, spikes_per_step)], AVICON_PROFILE, detector)
        )
        print_metrics(
            gain_db=gain_db,
            spikes_per_step=spikes_per_step,
            detection_rate=round(float(np.mean(hits)), 3),
            false_alarms_per_km_at_0_db=round(len(alarms) / np.ptp(noisy.position_mm) * 1e6, 1),
        )


if __name__ == "__main__":
    with closing(open_detector(load_built_in_bundle("rail"), "cpu")) as detector:
        benchmarks = {
            "flaws": measure_detection_rate,
            "false": measure_false_alarms,
            "limits": measure_detection_limits,
        }
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name](detector)
