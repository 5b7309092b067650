"""The rows of bench.peers for complete simulated tracks and wheels.

Each row is a name, the B-scans for the peer, and flawd's runners for the same data: from those
B-scans to boxes, and from raw instrument data to events.
"""

from itertools import islice

from calib.datasets.dataset import SimulatedDataset
from calib.simulators.rail.track import simulate_track
from calib.simulators.wheel.wheel import create_random_wheel
from edge.link.profile import load_rail_profile, load_wheel_profile
from edge.rail.bscan.projection import WINDOW_MM
from edge.rail.detection.prefilter import detect_window_boxes
from edge.rail.inspection import MAX_PENDING_COUNT
from edge.rail.scan import scan_rail
from edge.wheel.bscan.rendering import get_tile_top_rows
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.tiled_inference import CORE_COLUMNS, MARGIN_COLUMNS
from edge.wheel.recipe import Recipe
from edge.wheel.scan import ChannelGroup, scan_groups
from testkit.rail_builders import iter_windows

SEED = 2051
TRACK_MM, TYPICAL_FLAW_SPACING_MM, DENSE_FLAW_SPACING_MM = 500_000, 25_000, 600
CHANNEL_COUNT = 120


def create_batched_runner(run, inputs, batch_size):
    return lambda _: [
        run(inputs[start : start + batch_size]) for start in range(0, len(inputs), batch_size)
    ]


def create_rail_row(detector, instrument, flaw_spacing_mm, only_flawed):
    profile = load_rail_profile(instrument)
    sections = list(simulate_track(profile, SEED, TRACK_MM, flaw_spacing_mm))
    blocks = [section.echoes for section in sections]
    flaws = [flaw for section in sections for flaw in section.flaws]
    windows = [
        window
        for window in iter_windows(blocks, profile)
        if not only_flawed or any(0 <= flaw.from_mm - window.left_mm < WINDOW_MM for flaw in flaws)
    ]
    stages = {
        "to boxes": create_batched_runner(
            lambda batch: detect_window_boxes(batch, detector), windows, MAX_PENDING_COUNT
        )
    }
    if not only_flawed:
        stages["raw data to events"] = lambda _: list(scan_rail(blocks, profile, detector))
    return [window.image for window in windows], stages


def create_rail_benchmarks(detector):
    for instrument in ("avicon31", "egt60"):
        yield (
            f"rail, {instrument} track",
            *create_rail_row(detector, instrument, TYPICAL_FLAW_SPACING_MM, False),
        )
    yield (
        "rail, a flaw in each window",
        *create_rail_row(detector, "avicon31", DENSE_FLAW_SPACING_MM, True),
    )


def simulate_wheel_scans(flaw_count):
    """Return a simulated wheel's A-scans, and its B-scans tiled as in the wheel pipeline."""
    profile = load_wheel_profile("paut120")
    a_scans = list(create_random_wheel(profile, Recipe(), [SEED], flaw_count).generate_a_scans())
    revolution = Revolution(profile, Recipe())
    for block in a_scans:
        revolution.add_scans(block)
    corners = [
        (core_column - MARGIN_COLUMNS, top_row)
        for core_column in range(0, len(revolution.columns), CORE_COLUMNS)
        for top_row in get_tile_top_rows(revolution.columns.shape[2])
    ]
    return ChannelGroup(a_scans, profile), [
        scan for corner in corners for scan in revolution.render_sector(*corner)
    ]


def simulate_flawed_wheel_scans(spec, count):
    samples = SimulatedDataset("wheel").iter_split_samples("test", SEED)
    flawed = (sample.image for sample in samples if (sample.boxes.label < len(spec.flaws)).any())
    return list(islice(flawed, count))


def create_wheel_detect_function(detector):
    return lambda batch: detector.detect_boxes(
        batch, detector.postprocessing.wheel_min_score_fraction * detector.threshold
    )


def create_wheel_benchmarks(detector):
    group, scans = simulate_wheel_scans(flaw_count=1)
    stages = {
        "to boxes": create_batched_runner(
            create_wheel_detect_function(detector), scans, CHANNEL_COUNT
        ),
        "raw data to events": lambda _: list(scan_groups([group], detector, Recipe())),
    }
    yield "wheel, one revolution", scans, stages
    scans = simulate_flawed_wheel_scans(detector.spec, 4 * CHANNEL_COUNT)
    stages = {
        "to boxes": create_batched_runner(
            create_wheel_detect_function(detector), scans, CHANNEL_COUNT
        )
    }
    yield "wheel, a flaw in every image", scans, stages
