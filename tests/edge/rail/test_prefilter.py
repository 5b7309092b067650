"""The prefilter skips inference only where that changes no event."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from calib.simulators.rail.track import simulate_track
from edge.core.postprocessing import DEFAULT_POSTPROCESSING
from edge.link.profile import load_profile
from edge.rail.detection import prefilter
from edge.rail.scan import scan_rail
from testkit.perturbations import add_echoes, apply_gain, load_excerpts
from testkit.rail_builders import (
    AVICON_PROFILE,
    drop_echoes,
    filter_alarms,
    iter_windows,
    overlay_excerpt,
    simulate_rail,
    splice_excerpt,
)

MIN_BACK_WALL_TIME_US = 50
ID_FIELDS = ("id", "run", "of", "escalates")


def scan_without_ids(blocks, profile, detector):
    return [
        {key: value for key, value in event.to_dict().items() if key not in ID_FIELDS}
        for event in scan_rail(blocks, profile, detector)
    ]


def assert_prefilter_preserves_events(runs, profile, detector):
    """Compare the events with and without the prefilter, and return the fraction skipped."""
    verdicts, is_quiet = [], prefilter.is_quiet

    def record_is_quiet(window, postprocessing):
        verdicts.append(is_quiet(window, postprocessing))
        return verdicts[-1]

    with pytest.MonkeyPatch.context() as patch:
        for blocks in runs:
            patch.setattr(prefilter, "is_quiet", record_is_quiet)
            filtered_events = scan_without_ids(blocks, profile, detector)
            patch.setattr(prefilter, "is_quiet", lambda *_: False)
            assert filtered_events == scan_without_ids(blocks, profile, detector)
    return np.mean(verdicts)


def test_prefilter_preserves_events_on_real_excerpts(shared_data, rail_detector):
    labels = "flaw", "joint", "weld", "surface", "turnout", "unclear", "plain", "noisy"
    runs = [[excerpt] for label in labels for excerpt in load_excerpts(shared_data, label).values()]
    assert len(runs) == 213
    assert assert_prefilter_preserves_events(runs, AVICON_PROFILE, rail_detector) > 0.3


def test_prefilter_preserves_events_on_attenuated_flaws(shared_data, rail_detector):
    rail = build_back_wall_rail()
    runs = [
        [splice_excerpt(rail, apply_gain(excerpt, -drop_db), 2000)]
        for excerpt in load_excerpts(shared_data, "flaw").values()
        for drop_db in range(2, 28, 2)
    ]
    assert assert_prefilter_preserves_events(runs, AVICON_PROFILE, rail_detector) > 0.2


def test_prefilter_preserves_events_on_flaws_with_only_weak_echoes(shared_data, rail_detector):
    """The back wall is continuous, so only the flaws' weak echoes can trigger inference."""
    runs = []
    for excerpt, amplitude_db in product(
        load_excerpts(shared_data, "flaw").values(), (-2.5, -4, -6)
    ):
        excerpt = drop_echoes(
            excerpt,
            (excerpt.channel == AVICON_PROFILE.normal_channel_index)
            & (excerpt.time_us > MIN_BACK_WALL_TIME_US),
        )
        excerpt = replace(excerpt, amplitude_db=np.minimum(excerpt.amplitude_db, amplitude_db))
        runs.append(
            [
                overlay_excerpt(
                    build_back_wall_rail(), excerpt, 2000, range(len(AVICON_PROFILE.channels))
                )
            ]
        )
    assert any(filter_alarms(scan_rail(blocks, AVICON_PROFILE, rail_detector)) for blocks in runs)
    assert assert_prefilter_preserves_events(runs, AVICON_PROFILE, rail_detector) > 0.5


@pytest.mark.parametrize(
    ("instrument", "gain_db"), [("avicon31", 0), ("avicon31", -6), ("egt60", 0)]
)
def test_prefilter_preserves_events_on_simulated_track(instrument, gain_db, rail_detector):
    profile = load_profile(instrument)
    blocks = [block.echoes for block in simulate_track(profile, 61, 200_000, 4000)]
    blocks = [apply_gain(block, gain_db) for block in blocks] if gain_db else blocks
    assert assert_prefilter_preserves_events([blocks], profile, rail_detector) > 0


def find_active_windows(echoes):
    return [
        window.left_mm
        for window in iter_windows([echoes], AVICON_PROFILE)
        if not prefilter.is_quiet(window, DEFAULT_POSTPROCESSING)
    ]


def build_back_wall_rail():
    """Return a rail whose only echo is a continuous back wall."""
    echoes = simulate_rail(6000)
    steps = np.arange(len(echoes.position_mm))
    empty = drop_echoes(echoes, np.ones(len(echoes.step), bool))
    return add_echoes(empty, steps, AVICON_PROFILE.normal_channel_index, 59.67, 16)


@pytest.mark.parametrize(
    ("echo_count", "amplitude_db", "expected_count"),
    [(2, -4, 0), (3, -6, 2), (1, -2, 2), (1, np.nan, 2)],
)
def test_one_strong_or_three_weak_echoes_trigger_inference(
    echo_count, amplitude_db, expected_count
):
    echoes = add_echoes(
        build_back_wall_rail(),
        1400 + np.arange(echo_count),
        AVICON_PROFILE.normal_channel_index,
        20,
        amplitude_db,
    )
    assert len(find_active_windows(echoes)) == expected_count


@pytest.mark.parametrize(("steps", "expected_count"), [([1400, 1402], 0), ([1400, 1401], 2)])
def test_two_consecutive_back_wall_losses_trigger_inference(steps, expected_count):
    echoes = build_back_wall_rail()
    assert (
        len(find_active_windows(drop_echoes(echoes, np.isin(echoes.step, steps)))) == expected_count
    )
