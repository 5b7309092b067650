import json
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

from calib.datasets.dataset import SimulatedDataset
from calib.rail_evaluation import AlarmMatching
from calib.simulators.rail.scene import Scene
from calib.simulators.rail.track import GroundTruthFeature, simulate_track
from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import SimulatedWheel
from edge.core.rail_classes import FLAWS
from edge.link.profile import load_profile
from edge.rail.bscan.projection import Projector
from edge.wheel.recipe import Recipe
from testkit.cli_runner import run_cli, run_cli_process


@pytest.mark.parametrize("name", ["avicon31", "egt60"])
def test_all_channels_project_a_reflector_to_its_position(name):
    profile = load_profile(name)
    scene = Scene(profile, np.random.default_rng(0), np.arange(0, 4000, profile.step_mm))
    for channel in range(9):
        scene.add_point_reflectors(channel, 2000, 40, 8)
    points = Projector(profile)(scene.simulate_echoes()[0])
    for channel in range(9):
        channel_points = points[(points.channel == channel) & (points.depth_mm < 100)]
        assert np.median(channel_points.x_mm) == pytest.approx(2000, abs=9)
        assert channel_points.depth_mm.min() - 2 < 40 < channel_points.depth_mm.max() + 2


def test_track_has_long_flaws_varied_heights_and_flaws_near_other_features(
    avicon_profile,
):
    sections = list(simulate_track(avicon_profile, 0, 1_500_000, flaw_spacing_mm=3000))
    flaws = [flaw for section in sections for flaw in section.flaws]

    def count_flaws_near(names):
        return sum(
            0 < abs(flaw.from_mm - feature.from_mm) < 110
            for section in sections
            for flaw in section.flaws
            for feature in section.ground_truth
            if feature.name in names and not flaw.name.startswith("hole")
        )

    assert min(count_flaws_near(names) for names in (["weld"], ["joint"], FLAWS)) >= 5
    assert max(flaw.to_mm - flaw.from_mm for flaw in flaws) > 5000
    back_wall_depths_mm = [
        np.quantile(section.echoes.time_us[section.echoes.channel == 0], 0.8) * 2.95
        for section in sections
    ]
    assert np.ptp(back_wall_depths_mm) > 25


def test_alarm_matches_at_most_one_flaw():
    flaws = [GroundTruthFeature("", 0, 20, 3, 0), GroundTruthFeature("", 60, 80, 3, 1)]
    assert AlarmMatching.from_positions(flaws, [40]) == AlarmMatching([[0], []], [])
    assert AlarmMatching.from_positions(flaws, [45, 500, -20, 70]) == AlarmMatching(
        [[2], [0, 3]], [1]
    )


def test_track_is_deterministic_per_seed(avicon_profile):
    first, repeated, other = (
        next(simulate_track(avicon_profile, seed, 5000)).echoes.time_us for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(("task", "floor"), [("rail", 3), ("wheel", 6)])
@pytest.mark.slow
def test_20_percent_of_test_flaws_are_at_the_detection_floor(task, floor):
    dataset = SimulatedDataset(task)
    samples = list(islice(dataset.iter_split_samples("test", 0), 2500))
    flaw_class_count = len(dataset.spec.flaws)
    strength = np.concatenate(
        [sample.strength[sample.boxes.label < flaw_class_count] for sample in samples]
    )
    assert strength.min() == floor
    assert (strength == floor).mean() == pytest.approx(0.2, abs=0.035)
    assert {label for sample in samples for label in sample.boxes.label} == set(
        range(len(dataset.spec.classes))
    )


def test_wheel_flaw_at_detection_floor_is_6_db_above_peak_grain_noise(paut_profile):
    wheel = SimulatedWheel(
        paut_profile,
        Recipe(plate_holes=0),
        np.random.default_rng(0),
        [Reflector("internal", 500, 40, 7, 6, curvature=0)],
    )
    wheel.bursts.clear()
    scan = wheel.generate_b_scan(7, 0, 2880)[:, 170:215]
    assert 20 * np.log10(scan[500].max() / np.percentile(scan[600:], 99)) == pytest.approx(6, abs=1)


@pytest.mark.parametrize(
    ("task", "expected_summary"), [("rail", "0 false alarms"), ("wheel", "Each verdict")]
)
@pytest.mark.slow
def test_demo_matches_ground_truth_without_torch(task, expected_summary):
    code = "import sys; sys.modules.update(torch=None, onnx=None); import edge.__main__"
    process = subprocess.run(
        [sys.executable, "-c", code, "demo", task], capture_output=True, text=True
    )
    assert (process.returncode, "MISSED" in process.stdout) == (0, False), (
        process.stdout + process.stderr
    )
    assert expected_summary in process.stdout.splitlines()[-1]


@pytest.mark.slow
def test_evaluate_scores_simulated_wheels_and_track():
    wheels = json.loads(
        run_cli("evaluate", "wheel", "--simulated", 3, "--pictures", 100, "--json").stdout
    )
    assert (wheels["true_alarm_rate"], wheels["false_alarm_rate"]) == (1, 0)
    rail = json.loads(
        run_cli("evaluate", "rail", "--simulated", 2, "--pictures", 100, "--json").stdout
    )
    assert min(rail["true_alarm_rate_above_floor"], rail["alarm_or_indication_rate"]) > 0.9
    assert rail["false_alarms_per_km"] < rail["plain_gate"]["false_alarms_per_km"] / 20
    assert all("simulated" in metrics["data"] for metrics in (wheels, rail))


@pytest.mark.slow
def test_bench_measures_both_tasks():
    metrics = json.loads(run_cli_process("bench", "--json").stdout)
    assert metrics["rail"]["one_rail_kmh"] > metrics["rail"]["both_rails_kmh"] > 0
    assert metrics["wheel"]["seconds_a_wheel"] > metrics["wheel"]["last_a_scan_to_verdict_s"] > 0
