"""Builds the message stream or the data set that the options of `flawd simulate` describe."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from calib import simulate
from calib.datasets.dataset import SimulatedDataset
from calib.datasets.labels.yolo import write_yolo
from calib.simulators.rail.repeat_run import RepeatRunConfig, simulate_repeat_run
from calib.simulators.rail.track import simulate_track
from calib.simulators.wheel.wheel import create_random_wheel, create_reference_wheel
from edge.core.errors import InputError
from edge.core.messages import LinkMessage
from edge.link.profile import Profile, load_rail_profile, load_wheel_profile
from edge.link.replay import replay_messages
from edge.wheel.recipe import Recipe, load_recipe

SECOND_RAIL_SEED_OFFSET = 1 << 32


@dataclass(frozen=True)
class RepeatOptions:
    """How a repeat run differs from the first run. The defaults select the first run."""

    day: int = 0
    is_backwards: bool = False
    is_aged: bool = False
    encoder_error_percent: float = 0
    first_instrument: str | None = None


@dataclass(frozen=True)
class SimulatedStream:
    profile: Profile
    messages: Iterable[LinkMessage]

    def write(self, output_path: Path) -> None:
        simulate.write_simulation(output_path, self.messages, self.profile)

    def send(self, address: str, speed_kmh: float, ends_run: bool, as_micropulse: bool) -> None:
        if as_micropulse:
            simulate.send_micropulse_stream(address, self.messages, self.profile, speed_kmh)
        else:
            replay_messages(address, self.messages, self.profile, speed_kmh, ends_run)


def write_simulated_dataset(
    output_directory: Path, task: Literal["rail", "wheel"], seed: int, image_count: int
) -> int:
    """Write labelled images in YOLO format, and return their number."""
    dataset = SimulatedDataset(task)
    samples = islice(dataset.iter_split_samples("train", seed), image_count)
    return write_yolo(output_directory, samples, dataset.spec)


def create_rail_stream(
    instrument: str,
    seed: int,
    *,
    length_m: float,
    flaws_per_km: int,
    rail_count: int,
    link_outages: Sequence[str],
    reversals: Sequence[str],
    repeat: RepeatOptions,
    output_path: Path | None,
) -> SimulatedStream:
    """`link_outages` and `reversals` are FROM:TO in metres. `output_path` is only validated."""
    profile = load_rail_profile(instrument)
    first_profile = (
        load_rail_profile(repeat.first_instrument) if repeat.first_instrument else profile
    )
    repeat_config = RepeatRunConfig(
        repeat.day or 1, repeat.is_backwards, repeat.encoder_error_percent / 100, repeat.is_aged
    )
    length_mm, flaw_spacing_mm = length_m * 1000, 1e6 / max(flaws_per_km, 1e-9)
    rail_seeds = [seed + rail * SECOND_RAIL_SEED_OFFSET for rail in range(rail_count)]
    if repeat.is_backwards:
        rail_seeds.reverse()
    is_repeat = any(astuple(repeat))
    tracks = [
        simulate_repeat_run(
            first_profile, profile, rail_seed, length_mm, flaw_spacing_mm, repeat_config
        )
        if is_repeat
        else simulate_track(profile, rail_seed, length_mm, flaw_spacing_mm)
        for rail_seed in rail_seeds
    ]
    outages_mm = simulate.parse_interval_options("--cut", link_outages)
    reversals_mm = simulate.parse_interval_options("--back-up", reversals)
    if output_path and output_path.suffix.lower() == ".csv" and (rail_count > 1 or outages_mm):
        raise InputError(
            f"{output_path}: an echo list has one rail and no link outages; write NAME.flawd"
        )
    messages = simulate.generate_rail_messages(profile, tracks, outages_mm, reversals_mm)
    return SimulatedStream(profile, messages)


def create_wheel_stream(
    instrument: str,
    seed: int,
    *,
    recipe_path: Path | None,
    is_reference: bool,
    flaw_count: int,
    uncoupled_channels: Sequence[int],
    revolutions: float,
) -> SimulatedStream:
    """With `revolutions` 0, the stream is infinite."""
    profile = load_wheel_profile(instrument)
    recipe = load_recipe(recipe_path) if recipe_path else Recipe()
    if is_reference and not recipe.reflectors:
        raise InputError("--reference needs a --recipe that lists reflectors")
    wheel = (
        create_reference_wheel(profile, recipe, [seed])
        if is_reference
        else create_random_wheel(profile, recipe, [seed], flaw_count, uncoupled_channels)
    )
    return SimulatedStream(profile, simulate.generate_wheel_messages(wheel, revolutions))
