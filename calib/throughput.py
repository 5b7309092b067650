"""Measures the device's throughput from link bytes to events, on simulated data."""

from __future__ import annotations

import time
from contextlib import closing
from itertools import chain, islice
from typing import Any

from calib.simulators.rail.track import simulate_track
from calib.simulators.wheel.wheel import create_random_wheel
from edge.bundle.archive import Bundle
from edge.bundle.detector import BackendChoice, BundleDetector, open_detector
from edge.link.profile import RailProfile, WheelProfile, load_rail_profile, load_wheel_profile
from edge.link.protocol import Encoder, decode_stream
from edge.link.replay import split_into_frames
from edge.rail.scan import scan_rail
from edge.wheel.detection.event_builder import WheelJob
from edge.wheel.job import WheelJobProcessor
from edge.wheel.recipe import Recipe

STEP_MM = 1.9
TIME_BUDGET_S = 10.0


def _measure_rail_throughput(profile: RailProfile, detector: BundleDetector) -> dict[str, Any]:
    """Time a short run first, and use its speed to size a second run to TIME_BUDGET_S."""
    speed_kmh, length_m = 0.0, 25.0
    for _ in range(2):
        frames = list(
            map(
                Encoder(),
                split_into_frames(
                    section.echoes for section in simulate_track(profile, 0, length_m * 1000)
                ),
            )
        )
        start_s = time.perf_counter()
        for _ in scan_rail(decode_stream([b"".join(frames)], merge_echoes=True), profile, detector):
            pass
        speed_kmh = 3.6 * length_m / (time.perf_counter() - start_s)
        length_m = min(2000, max(25, speed_kmh / 3.6 * TIME_BUDGET_S / 2))
    return {
        "one_rail_kmh": round(speed_kmh),
        "both_rails_kmh": round(speed_kmh / 2),
        "step_mm": profile.step_mm,
    }


def _measure_wheel_throughput(profile: WheelProfile, detector: BundleDetector) -> dict[str, Any]:
    recipe = Recipe()
    *frames, last_frame = map(
        Encoder(), create_random_wheel(profile, recipe, [0], 1).generate_a_scans()
    )
    processor, start_s = WheelJobProcessor(profile, detector, WheelJob(recipe)), time.perf_counter()
    messages = decode_stream(chain(frames, [last_frame]))
    processor.process_messages(islice(messages, len(frames) + 1))
    last_s = time.perf_counter()
    processor.process_messages(messages)
    processor.finish_job()
    end_s = time.perf_counter()
    return {
        "seconds_a_wheel": round(end_s - start_s, 3),
        "last_a_scan_to_verdict_s": round(end_s - last_s, 3),
    }


def measure_throughput(bundle: Bundle, backend: BackendChoice) -> dict[str, Any]:
    with closing(open_detector(bundle, backend)) as detector:
        if detector.spec.task == "rail":
            metrics = _measure_rail_throughput(
                load_rail_profile("avicon31").model_copy(update={"step_mm": STEP_MM}), detector
            )
        else:
            metrics = _measure_wheel_throughput(load_wheel_profile("paut120"), detector)
        return {"bundle": bundle.id, "engine": detector.name, "data": "simulated"} | metrics
