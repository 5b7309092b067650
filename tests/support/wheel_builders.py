"""Builders for small simulated wheels, and for a revolution that embeds the copper block."""

import numpy as np

from calib.simulators.wheel.wheel import SimulatedWheel
from edge.core.messages import AScans
from edge.link.envelope import compute_envelope
from edge.link.profile import load_profile
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.job import WheelJobProcessor
from edge.wheel.recipe import Recipe

NARROW_PROFILE, RECIPE = load_profile("paut120").model_copy(update={"channels": 24}), Recipe()
COPPER_MM_US, COPPER_SAMPLES_US, COPPER_CLEAR_STEPS = 5.01, 100, 25
COPPER_RECIPE = Recipe(plate_holes=0, back_wall_mm=77)
COPPER_HOLES_MM = [(38 + 14.5 * number, 7 + 4.3 * number) for number in range(15)]


def simulate_wheel(*flaws, dry=(), seed=0, profile=NARROW_PROFILE, recipe=RECIPE, probe=None):
    return SimulatedWheel(profile, recipe, np.random.default_rng(seed), flaws, dry, probe)


def run_wheel_job(detector, messages, recipe=RECIPE, profile=NARROW_PROFILE, **job_options):
    processor = WheelJobProcessor(profile, detector, WheelJob(recipe, **job_options))
    processor.process_messages(messages)
    return processor.finish_job()


def inspect_wheel(detector, messages, recipe=RECIPE, profile=NARROW_PROFILE, **job_options):
    job_result = run_wheel_job(detector, messages, recipe, profile, **job_options)
    verdict = job_result.decide_verdict()
    codes = {reason.partition(":")[0] for reason in verdict.reasons}
    return job_result.alarms, verdict.verdict, codes


def collect_samples(wheel, fraction=1):
    """Return the wheel's A-scans as one array [steps, channels, samples]."""
    return np.concatenate([scans.samples for scans in wheel.generate_a_scans(fraction)])


def split_into_frames(samples, steps_per_frame=32):
    return [
        AScans(step, 0, samples[step : step + steps_per_frame])
        for step in range(0, len(samples), steps_per_frame)
    ]


def build_copper_revolution(shared_directory, at_step):
    """Return the profile and A-scans. The block's flaw-free steps, mirrored, pad the rest."""
    rf = np.load(shared_directory / "blocks/copper.npz")["rf"]
    sample_count, step_count = rf.shape[1], COPPER_RECIPE.get_step_count(NARROW_PROFILE)
    step_indices = abs(np.arange(step_count) % (2 * COPPER_CLEAR_STEPS) - COPPER_CLEAR_STEPS)
    step_indices[at_step : at_step + len(rf)] = np.arange(len(rf))
    range_mm = sample_count / COPPER_SAMPLES_US * COPPER_MM_US / 2
    profile = NARROW_PROFILE.model_copy(
        update={"channels": 1, "samples": sample_count, "range_mm": range_mm}
    )
    return profile, split_into_frames(
        compute_envelope(rf[:, None], np.iinfo(rf.dtype).max)[step_indices]
    )
