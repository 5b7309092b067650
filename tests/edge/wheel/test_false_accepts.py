"""A wheel is never accepted if it has a flaw, or a region where one could go undetected."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from calib.simulators.wheel.probe import SimulatedProbe
from calib.simulators.wheel.reflectors import Reflector
from calib.wheel_evaluation import create_evaluation_wheel, matches_flaw_position
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.job import WheelJobProcessor
from edge.wheel.recipe import Recipe
from testkit.rail_builders import EmptyDetector
from tests.support.wheel_builders import (
    COPPER_HOLES_MM,
    COPPER_RECIPE,
    NARROW_PROFILE,
    RECIPE,
    build_copper_revolution,
    collect_samples,
    inspect_wheel,
    run_wheel_job,
    simulate_wheel,
    split_into_frames,
)

NO_HOLES_RECIPE = Recipe(plate_holes=0)
CIRCUMFERENCE_MM = 2880


def create_flat_flaw(position_mm, depth_mm, length_mm, snr_db=14, channel=10, channels=1.5):
    return Reflector(
        "flaw",
        position_mm,
        depth_mm,
        channel,
        snr_db,
        length_mm / 2,
        half_width_channels=channels,
        curvature=0,
    )


@pytest.mark.parametrize("length_mm", [350, 1500, 2 * CIRCUMFERENCE_MM])
@pytest.mark.parametrize("depth_mm", [6, 14, 40, 70])
def test_long_flaw_is_not_absorbed_into_noise_floor(wheel_detector, length_mm, depth_mm):
    (alarm,), verdict, _ = inspect_wheel(
        wheel_detector,
        simulate_wheel(create_flat_flaw(2700, depth_mm, length_mm)).generate_a_scans(),
    )
    assert (verdict, alarm.depth_mm) == ("not_ok", pytest.approx(depth_mm, abs=1))
    assert alarm.length_mm == pytest.approx(min(length_mm, CIRCUMFERENCE_MM), abs=6)


@settings(max_examples=120)
@example(
    seed=720, range_mm=60, depth_fraction=0, length_mm=7.39, channels=1, snr_db=12, flaw_count=4
)
@example(seed=1, range_mm=60, depth_fraction=0, length_mm=3000, channels=1, snr_db=12, flaw_count=1)
@given(
    seed=st.integers(0, 10_000),
    range_mm=st.sampled_from([60, 128, 300]),
    depth_fraction=st.floats(0, 1),
    length_mm=st.floats(np.log(6), np.log(2 * CIRCUMFERENCE_MM)).map(np.exp),
    channels=st.floats(0.8, 30),
    snr_db=st.floats(12, 30),
    flaw_count=st.integers(1, 12),
)
def test_flaw_12_db_above_noise_is_never_accepted_and_is_sized(
    wheel_detector, seed, range_mm, depth_fraction, length_mm, channels, snr_db, flaw_count
):
    """The amplitude gate runs without the network. Only unsaturated echoes are sized."""
    profile = NARROW_PROFILE.model_copy(update={"channels": 8, "range_mm": range_mm})
    rng = np.random.default_rng(seed)
    wheel = simulate_wheel(
        seed=seed,
        profile=profile,
        recipe=NO_HOLES_RECIPE,
        probe=SimulatedProbe.create_random(profile, rng),
    )
    depth_mm, position_mm = (
        5 + depth_fraction * (wheel.max_depth_mm - 10),
        rng.uniform(0, CIRCUMFERENCE_MM),
    )
    flaw_count = max(1, min(flaw_count, int(CIRCUMFERENCE_MM / (length_mm + 40))))
    wheel.flaws = tuple(
        create_flat_flaw(
            position_mm + index * CIRCUMFERENCE_MM / flaw_count,
            depth_mm,
            length_mm,
            snr_db,
            seed % 8,
            channels,
        )
        for index in range(flaw_count)
    )
    alarms, verdict, _ = inspect_wheel(
        EmptyDetector(wheel_detector), wheel.generate_a_scans(), NO_HOLES_RECIPE, profile
    )
    assert verdict != "ok"
    assume(wheel.get_peak_level(wheel.flaws[0], seed % 8) < 250)
    expected_length_mm = min(length_mm, CIRCUMFERENCE_MM)
    for flaw in wheel.flaws:
        lengths_mm = [
            alarm.length_mm
            for alarm in alarms
            if matches_flaw_position(alarm.angle_deg, alarm.depth_mm, flaw, wheel)
        ]
        assert pytest.approx(expected_length_mm, abs=max(6, expected_length_mm / 10)) in lengths_mm


@pytest.mark.parametrize("offset_mm", [(240, 0), (0, -10), (25, -8), (240, -30)])
def test_six_cracks_at_hole_pitch_all_alarm(wheel_detector, offset_mm):
    cracks = [
        create_flat_flaw(
            hole.position_mm + offset_mm[0], hole.depth_mm + offset_mm[1], 24, channel=hole.channel
        )
        for hole in simulate_wheel().holes
    ]
    alarms, verdict, _ = inspect_wheel(wheel_detector, simulate_wheel(*cracks).generate_a_scans())
    assert (verdict, len(alarms)) == ("not_ok", 6)
    assert {round(alarm.length_mm / 12) for alarm in alarms} == {2}


def test_stronger_hole_rejects_and_missing_hole_is_not_decidable(wheel_detector):
    wheel = simulate_wheel()
    first_hole, *other_holes = wheel.holes
    wheel.holes = (replace(first_hole, snr_db=first_hole.snr_db + 9), *other_holes)
    assert inspect_wheel(wheel_detector, wheel.generate_a_scans())[1] == "not_ok"
    for wheel.holes in (other_holes, ()):
        assert inspect_wheel(wheel_detector, wheel.generate_a_scans()) == (
            [],
            "not_decidable",
            {"holes"},
        )


def test_wider_hole_rejects_and_extra_hole_is_not_decidable(wheel_detector):
    wheel = simulate_wheel()
    first_hole = wheel.holes[0]
    wheel.flaws = (
        replace(first_hole, channel=first_hole.channel + 2 * first_hole.half_width_channels),
    )
    assert inspect_wheel(wheel_detector, wheel.generate_a_scans())[1] == "not_ok"
    seven_hole_wheel = simulate_wheel(recipe=Recipe(plate_holes=7))
    assert inspect_wheel(wheel_detector, seven_hole_wheel.generate_a_scans())[1:] == (
        "not_decidable",
        {"diameter"},
    )


def test_hole_repeat_echo_is_explained_only_by_recipe(wheel_detector):
    holes = simulate_wheel().holes
    frames = list(
        simulate_wheel(
            *(replace(hole, depth_mm=hole.depth_mm + 9, snr_db=hole.snr_db - 5) for hole in holes)
        ).generate_a_scans()
    )
    assert inspect_wheel(wheel_detector, frames)[1] == "not_ok"
    assert inspect_wheel(wheel_detector, frames, Recipe(hole_repeats_mm=(9,)))[1] == "ok"


@pytest.mark.parametrize("at_step", [1000, 1020])
def test_short_coupling_loss_is_not_decidable(wheel_detector, at_step):
    samples = collect_samples(simulate_wheel())
    samples[at_step : at_step + 10, 5] = collect_samples(simulate_wheel(dry=[5]))[
        at_step : at_step + 10, 5
    ]
    assert inspect_wheel(wheel_detector, split_into_frames(samples))[1:] == (
        "not_decidable",
        {"coupling"},
    )


def test_insufficient_depth_range_is_instrument_fault(wheel_detector):
    samples = collect_samples(simulate_wheel(recipe=NO_HOLES_RECIPE))
    assert (
        run_wheel_job(wheel_detector, split_into_frames(samples), NO_HOLES_RECIPE)
        .decide_verdict()
        .inspected_to_mm
        > 110
    )
    deep_recipe = Recipe(plate_holes=0, depth_mm=125)
    assert inspect_wheel(wheel_detector, split_into_frames(samples), deep_recipe)[2] == {
        "instrument"
    }
    delayed_samples = np.pad(samples, ((0, 0), (0, 0), (320, 0)))[..., :512]
    assert inspect_wheel(wheel_detector, split_into_frames(delayed_samples), NO_HOLES_RECIPE)[
        2
    ] == {"instrument"}


@pytest.mark.parametrize("ringing", [40, 110, 200])
def test_saturated_ringing_does_not_reduce_cut_depth(wheel_detector, ringing):
    probe = replace(
        SimulatedProbe.create_default(NARROW_PROFILE),
        ringing_levels=(ringing, 0),
        ringing_decay_mm=(4, 9),
        ripple=(0, 1),
    )
    recipe, flaw = (
        Recipe(plate_holes=0, dead_zone_mm=8, allowance_mm=0),
        create_flat_flaw(900, 30, 20),
    )
    verdict = run_wheel_job(
        wheel_detector, simulate_wheel(flaw, recipe=recipe, probe=probe).generate_a_scans(), recipe
    ).decide_verdict()
    assert verdict.cut_mm >= flaw.compute_max_depth_mm(CIRCUMFERENCE_MM)


def _add_noise(samples):
    return np.minimum(samples, 254) + np.random.default_rng(0).integers(
        0, 2, samples.shape, np.uint8
    )


def _simulate_stall(samples, from_step, step_count):
    """Repeat one step's grain, with independent amplifier noise."""
    noise = np.random.default_rng(0).integers(0, 4, (step_count, *samples.shape[1:]), np.uint8)
    samples[from_step : from_step + step_count] = np.minimum(samples[from_step], 250) + noise
    return samples


@pytest.mark.parametrize(
    ("corrupt_samples", "reason"),
    [
        (lambda samples: samples[np.zeros(CIRCUMFERENCE_MM, int)], "repeating"),
        (lambda samples: samples[np.arange(CIRCUMFERENCE_MM) % 32], "repeating"),
        (lambda samples: samples[np.arange(CIRCUMFERENCE_MM) % 333], "repeating"),
        (lambda samples: _add_noise(samples[np.arange(CIRCUMFERENCE_MM) % 500]), "repeating"),
        (lambda samples: samples[:, [0, *range(23)]], "repeating"),
        (lambda samples: _simulate_stall(samples, 0, CIRCUMFERENCE_MM), "encoder"),
        (lambda samples: _simulate_stall(samples, 1000, 80), "encoder"),
    ],
)
def test_repeated_data_or_stalled_wheel_is_not_decidable(wheel_detector, corrupt_samples, reason):
    wheel = simulate_wheel(recipe=NO_HOLES_RECIPE)
    wheel.bursts.clear()
    frames = split_into_frames(corrupt_samples(collect_samples(wheel)))
    assert inspect_wheel(wheel_detector, frames, NO_HOLES_RECIPE) == ([], "not_decidable", {reason})


@pytest.mark.parametrize("hole_count", [0, 6])
def test_wheel_larger_than_recipe_is_not_accepted(wheel_detector, hole_count):
    actual_recipe, stated_recipe = (
        Recipe(diameter_mm=diameter_mm, plate_holes=hole_count) for diameter_mm in (920, 840)
    )
    wheel = simulate_wheel(recipe=actual_recipe)
    assert inspect_wheel(wheel_detector, wheel.generate_a_scans(), stated_recipe) == (
        [],
        "not_decidable",
        {"diameter"},
    )
    assert inspect_wheel(wheel_detector, wheel.generate_a_scans(1.2), actual_recipe)[1] == "ok"
    wheel.flaws = (create_flat_flaw(334 / 360 * wheel.circumference_mm, 40, 20),)
    assert inspect_wheel(wheel_detector, wheel.generate_a_scans(), stated_recipe)[1] != "ok"


def test_hole_pitch_reveals_wheel_slip(wheel_detector):
    slipping = collect_samples(simulate_wheel())[(np.arange(CIRCUMFERENCE_MM) * 0.9).astype(int)]
    assert inspect_wheel(wheel_detector, split_into_frames(slipping))[1:] == (
        "not_decidable",
        {"diameter"},
    )


@pytest.mark.parametrize("range_mm", [60, 256, 300])
def test_surface_flaw_is_detected_at_any_range(wheel_detector, range_mm):
    profile = NARROW_PROFILE.model_copy(update={"range_mm": range_mm})
    wheel = simulate_wheel(
        create_flat_flaw(900, 5.5, 16, snr_db=16), profile=profile, recipe=NO_HOLES_RECIPE
    )
    (alarm,), verdict, _ = inspect_wheel(
        wheel_detector, wheel.generate_a_scans(), NO_HOLES_RECIPE, profile
    )
    assert (verdict, alarm.class_) == ("not_ok", "surface")


def test_back_wall_requires_recipe_and_its_loss_is_not_decidable(wheel_detector):
    back_wall_recipe = Recipe(plate_holes=0, back_wall_mm=50)
    with_back_wall, without_back_wall = (
        collect_samples(simulate_wheel(recipe=back_wall_recipe)),
        collect_samples(simulate_wheel(recipe=NO_HOLES_RECIPE)),
    )
    assert (
        inspect_wheel(wheel_detector, split_into_frames(with_back_wall), back_wall_recipe)[1]
        == "ok"
    )
    assert (
        inspect_wheel(wheel_detector, split_into_frames(with_back_wall), NO_HOLES_RECIPE)[1]
        == "not_ok"
    )
    assert inspect_wheel(wheel_detector, split_into_frames(without_back_wall), back_wall_recipe)[
        1:
    ] == (
        "not_decidable",
        {"back_wall"},
    )
    with_back_wall[700:740, 5] = without_back_wall[700:740, 5]
    assert inspect_wheel(wheel_detector, split_into_frames(with_back_wall), back_wall_recipe)[
        2
    ] == {"back_wall"}


def test_back_wall_may_undulate_but_adjacent_echo_alarms(wheel_detector):
    back_wall_recipe, back_wall = (
        Recipe(plate_holes=0, back_wall_mm=50),
        create_flat_flaw(0, 50, 2 * CIRCUMFERENCE_MM, 20, channels=99),
    )
    undulating_wheel = simulate_wheel(replace(back_wall, undulation_mm=2), recipe=NO_HOLES_RECIPE)
    assert (
        inspect_wheel(wheel_detector, undulating_wheel.generate_a_scans(), back_wall_recipe)[1]
        == "ok"
    )
    ring_flaw_wheel = simulate_wheel(
        back_wall, create_flat_flaw(0, 46.8, 2 * CIRCUMFERENCE_MM, 24), recipe=NO_HOLES_RECIPE
    )
    assert (
        inspect_wheel(wheel_detector, ring_flaw_wheel.generate_a_scans(), back_wall_recipe)[1]
        == "not_ok"
    )


def test_missing_entry_echo_is_not_decidable(wheel_detector):
    samples = np.roll(collect_samples(simulate_wheel(recipe=NO_HOLES_RECIPE)), -100, 2)
    samples[..., -100:] = samples[..., 100:200]
    assert (
        inspect_wheel(wheel_detector, split_into_frames(samples), NO_HOLES_RECIPE)[1]
        == "not_decidable"
    )


@pytest.mark.parametrize("at_step", [0, 1001, 2579])
def test_copper_block_holes_alarm_and_ringing_does_not(wheel_detector, shared_data, at_step):
    profile, frames = build_copper_revolution(shared_data, at_step)
    alarms = run_wheel_job(wheel_detector, frames, COPPER_RECIPE, profile).alarms
    positions = sorted((alarm.angle_deg * 8 - at_step, alarm.depth_mm) for alarm in alarms)
    errors_mm = abs(np.subtract(positions[:15], COPPER_HOLES_MM)).max(0)
    assert (errors_mm <= (5, 2)).all()
    assert len(positions) <= 16  # a sixteenth hole merges with the back-wall echo
    assert all(step > 250 and depth_mm > 72 for step, depth_mm in positions[15:])


@pytest.mark.parametrize("slope", [0, 0.3])
def test_cut_removes_deepest_rejectable_flaw(wheel_detector, slope):
    deep_flaw = replace(create_flat_flaw(900, 20, 24), slope=slope)
    frames = list(simulate_wheel(create_flat_flaw(300, 7, 30), deep_flaw).generate_a_scans())
    for min_diameter_mm, action in ((None, None), (840, "turn"), (880, "scrap")):
        recipe = RECIPE.model_copy(update={"least_diameter_mm": min_diameter_mm, "allowance_mm": 2})
        verdict = run_wheel_job(wheel_detector, frames, recipe).decide_verdict()
        assert 0 <= verdict.cut_mm - 2 - deep_flaw.compute_max_depth_mm(CIRCUMFERENCE_MM) <= 2
        assert verdict.diameter_after_mm == pytest.approx(916.7 - 2 * verdict.cut_mm, abs=1.5)
        assert verdict.action == action
    incomplete_result = run_wheel_job(
        wheel_detector, frames[:60], recipe.model_copy(update={"least_diameter_mm": 800})
    )
    assert (
        incomplete_result.decide_verdict().verdict,
        incomplete_result.decide_verdict().cut_mm,
        incomplete_result.decide_verdict().action,
    ) == (
        "not_ok",
        None,
        None,
    )


def test_alarm_position_uses_channel_geometry_and_datum(wheel_detector):
    geometry = {"positions_mm": tuple(range(100, 148, 2)), "angles_deg": (30.0,) * 24}
    frames = simulate_wheel(create_flat_flaw(800, 40, 20)).generate_a_scans()
    (alarm,), *_ = inspect_wheel(
        wheel_detector, frames, RECIPE, NARROW_PROFILE.model_copy(update=geometry), datum_deg=300
    )
    assert (alarm.depth_mm, alarm.across_mm) == pytest.approx((34.6, 140), abs=1.2)
    assert alarm.shallowest_mm < alarm.depth_mm < alarm.deepest_mm < alarm.shallowest_mm + 3
    assert alarm.angle_deg == pytest.approx(40, abs=0.3)


def inspect_evaluation_wheel(detector, profile, seed, wheel_index):
    wheel = create_evaluation_wheel(profile, seed, wheel_index)
    processor = WheelJobProcessor(wheel.profile, detector, WheelJob(wheel.recipe))
    processor.process_messages(wheel.generate_a_scans())
    return wheel, processor.finish_job()


def test_cut_includes_flanks_of_weak_circumferential_flaw(wheel_detector, paut_profile):
    wheel, job_result = inspect_evaluation_wheel(wheel_detector, paut_profile, 2032, 495)
    (ring,) = wheel.flaws
    cut_mm = job_result.decide_verdict().cut_mm - wheel.recipe.allowance_mm
    assert 0 <= cut_mm - ring.compute_max_depth_mm(wheel.circumference_mm) <= 2


@pytest.mark.parametrize("burst_first_sample", [100, 280])
def test_short_flaw_in_the_columns_of_a_deep_burst_alarms(wheel_detector, burst_first_sample):
    """The burst either covers the flaw's depth or lies below it."""
    wheel = simulate_wheel(create_flat_flaw(1001, 40, 6, 12, channels=1))
    wheel.bursts = [(1001, 2, burst_first_sample, 160, 150)]
    (alarm,), verdict, _ = inspect_wheel(EmptyDetector(wheel_detector), wheel.generate_a_scans())
    assert (verdict, alarm.depth_mm) == ("not_ok", pytest.approx(40, abs=1))


def test_residue_of_two_bursts_is_explained(wheel_detector, paut_profile):
    _, job_result = inspect_evaluation_wheel(wheel_detector, paut_profile, 2032, 496)
    assert job_result.decide_verdict().verdict == "ok"
    assert "faint, short, and within a burst" in [
        decision.reason for decision in job_result.analysis.decisions
    ]
