"""Measure the host time of the GPU path with a zero-latency device: python -m bench.host_share

The real TensorRT engine runs on the fake CUDA device, which computes each batch once. During the
timed calls, graph launches and stream synchronisation return immediately.
"""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from bench.figures import print_cpu_info, print_metrics
from bench.gpu_engines import create_rail_calls, open_fp16_detector
from bench.track_rows import (
    CHANNEL_COUNT,
    create_wheel_detect_function,
    simulate_flawed_wheel_scans,
    simulate_wheel_scans,
)
from testkit import fake_cuda

REPEAT_COUNT = 100


def measure_seconds(run, images, engine):
    """Return the median time of `run(images)`, which must use no stream context twice."""
    expected = list(map(len, run(images)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine._gpu.graph_api, "cuGraphLaunch", lambda *_: (fake_cuda.SUCCESS,))
        patch.setattr(engine._gpu._context, "push", int)  # a C function that does nothing
        patch.setattr(engine._gpu.driver.Context, "pop", int)
        for stream_context in engine._stream_contexts:
            # A launch sets these to NaN, and the device overwrites them.
            sentinels = stream_context._sentinels
            restore = partial(sentinels.__setitem__, ..., sentinels.copy())
            patch.setattr(stream_context._stream, "synchronize", restore)
        times_s = []
        for _ in range(REPEAT_COUNT):
            start_s = time.perf_counter()
            results = run(images)
            times_s.append(time.perf_counter() - start_s)
    assert list(map(len, results)) == expected
    return median(times_s)


def measure_wheel(cache_directory):
    with closing(open_fp16_detector("wheel", cache_directory)) as detector:
        for row, scans in {
            "one revolution": simulate_wheel_scans(flaw_count=1)[1],
            "a flaw in every image": simulate_flawed_wheel_scans(detector.spec, 4 * CHANNEL_COUNT),
        }.items():
            calls = [
                scans[start : start + CHANNEL_COUNT]
                for start in range(0, len(scans), CHANNEL_COUNT)
            ]
            seconds = sum(
                measure_seconds(create_wheel_detect_function(detector), images, detector.engine)
                for images in calls
            )
            print_metrics(row=row, data="simulated", images_per_second=round(len(scans) / seconds))


def measure_rail_window(cache_directory):
    """Print the host time of `detect_boxes([window])`."""
    with closing(open_fp16_detector("rail", cache_directory)) as detector:
        for row, (detect, windows) in create_rail_calls(detector).items():
            times_s = [measure_seconds(detect, [window], detector.engine) for window in windows]
            median_us, p90_us = (1e6 * np.percentile(times_s, (50, 90))).round(1)
            print_metrics(
                row=f"one rail window, {row}", data="simulated", median_us=median_us, p90_us=p90_us
            )


def main(cache_directory):
    print_cpu_info()
    with pytest.MonkeyPatch.context() as patch:
        fake_cuda.install_fake_cuda(patch, cache_directory, False)
        measure_rail_window(cache_directory)
        measure_wheel(cache_directory)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
