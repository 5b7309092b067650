"""Build short simulated rails with known reflectors, and run the rail inspection on them."""

import json
from dataclasses import replace

import numpy as np

from calib.simulators.rail import landmarks
from calib.simulators.rail.scene import Scene
from edge.core.boxes import NO_BOXES
from edge.core.errors import EngineError
from edge.core.events import Alarm, RunStarted, parse_event
from edge.core.messages import Echoes, End
from edge.files.reader import read_file
from edge.link.profile import load_profile
from edge.rail.bscan.windows import Window, WindowBuilder
from edge.rail.inspection import RailInspection
from edge.rail.position.passes import PassStart, PassTracker
from edge.rail.quality.coverage import CoverageAccumulator
from testkit.cli_runner import run_cli

AVICON_PROFILE = load_profile("avicon31")


def simulate_rail(
    length_mm=6000, cracks=(), joints=(), fittings=(), profile=AVICON_PROFILE, seed=1
):
    """Simulate noise-free rail with base cracks, joints and fittings at positions in mm.

    A fitting is not a flaw, but gives echoes low in the web.
    """
    position_mm = np.round(np.arange(0, length_mm, profile.step_mm), 3)
    scene = Scene(profile, np.random.default_rng(seed), position_mm)
    scene.add_point_reflectors(scene.normal_channel, -5000, 50, 0)
    for x_mm in joints:
        landmarks.add_joint(scene, x_mm)
    for x_mm in cracks:
        for channel in scene.find_channels("web"):
            scene.add_point_reflectors(channel, x_mm, scene.height_mm - 2, 16, spread=0.7)
    for x_mm in fittings:
        for channel in scene.find_channels("web"):
            scene.add_point_reflectors(channel, x_mm, 135, 14, spread=0.6)
    return scene.simulate_echoes()[0]


def drop_echoes(echoes, drop_mask):
    columns = {
        name: getattr(echoes, name)[~drop_mask]
        for name in ("step", "channel", "time_us", "amplitude_db")
    }
    return replace(echoes, **columns)


def filter_alarms(events):
    return [event for event in events if isinstance(event, Alarm)]


def get_alarm_positions(events):
    """Return the alarm positions, rounded to 100 mm."""
    return [round(alarm.position_mm, -2) for alarm in filter_alarms(events)]


def run_scan(*arguments, **options):
    process = run_cli("scan", "--json", *arguments, **options)
    return [json.loads(line) for line in process.stdout.splitlines()]


def end_inspection(inspection):
    return inspection.process_messages([End()])


def compute_run_coverage(events):
    """Return the coverage of the single run in `events`."""
    accumulator = CoverageAccumulator(
        next(event for event in events if isinstance(event, RunStarted))
    )
    for event in events:
        accumulator.add_event(event)
    return accumulator.compute_coverage()


def restart_inspection(inspection, events, detector, profile=AVICON_PROFILE, **options):
    """Simulate a daemon restart, and return an inspection restored from journalled data only."""
    journalled = [
        parse_event(json.loads(json.dumps(event.to_dict())))
        for event in events
        if event.kind != "travel"
    ]
    restarted = RailInspection(profile, detector, **options)
    events += restarted.restore_state(
        inspection.save_state(),
        lambda run: [event for event in journalled if event and event.run == run],
    )
    return restarted


class EmptyDetector:
    """A detector that returns no boxes, so that only the rules propose candidates."""

    bundle_id, threshold = "blind", 0.9

    def __init__(self, detector):
        self.spec, self.postprocessing = detector.spec, detector.postprocessing

    def detect_boxes(self, images, min_score=None):
        return [NO_BOXES] * len(images)


class FailingDetector(EmptyDetector):
    def detect_boxes(self, images, min_score=None):
        raise EngineError("test")


def load_excerpt(shared_data, name):
    return Echoes.concatenate(
        list(read_file(shared_data / f"rail/avicon31/{name}.csv", AVICON_PROFILE)[1])
    )


def shift_positions(echoes, offset_mm):
    return replace(echoes, position_mm=echoes.position_mm + offset_mm)


def splice_excerpt(echoes, excerpt, at_mm):
    """Replace the steps of `echoes` from `at_mm` onward with `excerpt`, over its length."""
    excerpt = shift_positions(excerpt, at_mm - excerpt.position_mm[0])
    first, last = np.searchsorted(echoes.position_mm, (at_mm, excerpt.position_mm[-1] + 0.1))
    return Echoes.concatenate(
        [echoes.slice_steps(0, first), excerpt, echoes.slice_steps(last, len(echoes.position_mm))]
    )


def overlay_excerpt(echoes, excerpt, at_mm, channels):
    """Add the echoes of `excerpt` on `channels` to the nearest steps, starting at `at_mm`."""
    excerpt = drop_echoes(excerpt, ~np.isin(excerpt.channel, channels))
    positions_mm = excerpt.position_mm[excerpt.step] - excerpt.position_mm[0] + at_mm
    step = np.r_[echoes.step, np.searchsorted(echoes.position_mm, positions_mm)]
    order = np.argsort(step, kind="stable")
    columns = {
        name: np.r_[getattr(echoes, name), getattr(excerpt, name)][order]
        for name in ("channel", "time_us", "amplitude_db")
    }
    return replace(echoes, step=step[order], **columns)


def slice_by_position(echoes, from_mm, to_mm):
    return echoes.slice_steps(*np.searchsorted(echoes.position_mm, (from_mm, to_mm)))


def iter_windows(blocks, profile):
    """Yield the windows of one uninterrupted pass over `blocks`."""
    tracker, builder = PassTracker(0, profile.step_mm, 1), WindowBuilder(profile)
    for move in (move for block in blocks for move in tracker.track_steps(block)):
        apply_move = builder.start_pass if isinstance(move, PassStart) else builder.add_steps
        yield from (item for item in apply_move(move) if isinstance(item, Window))
