"""Time rail calls against fixed-batch engines of the same graph: python -m bench.gpu_rail"""

from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from bench.gpu_engines import (
    WINDOW_COUNT,
    create_bare_runner,
    create_rail_calls,
    open_fp16_detector,
)
from bench.interleaved_timing import measure_interleaved
from edge.engine.cuda import Gpu

ROUND_S = 0.05  # hundreds of calls


def report_ratio(row, runners, windows, window_count):
    """Print the timings. `ratio` is the first runner's median time divided by the second's."""
    timings = measure_interleaved(runners, windows, window_count, ROUND_S)
    measured_ms, baseline_ms, *_ = (timing["median_ms"] for timing in timings.values())
    ratio = round(measured_ms / baseline_ms, 3)
    print_metrics(row=row, window_count=window_count, ratio=ratio, per_window=timings)


def main(cache_directory):
    with ExitStack() as stack:
        detector, fixed_1, fixed_40 = (
            stack.enter_context(closing(open_fp16_detector("rail", cache_directory, batch_size)))
            for batch_size in (None, 1, WINDOW_COUNT)
        )
        engine, calls = detector.engine, create_rail_calls(detector)
        print_metrics(
            engine=detector.name,
            batch_sizes=engine.batch_sizes,
            cuda_graph=engine.uses_cuda_graphs,
            data="simulated",
        )
        bare_runners = {
            "bare fixed batch-1 engine": create_bare_runner(fixed_1.engine),
            "bare batch-1 profile": create_bare_runner(engine, engine._stream_contexts[:1]),
        }
        for name, (detect, windows) in calls.items():
            with Gpu():
                row = f"one rail window against a bare batch-1 engine, {name}"
                report_ratio(row, {"detect": detect} | bare_runners, windows, 1)
        _, windows = calls["alarm threshold"]
        runners = {
            "detect": detector.detect_boxes,
            "detect, fixed batch of 40": fixed_40.detect_boxes,
        }
        for window_count in (1, 8, WINDOW_COUNT):
            report_ratio("rail windows against a fixed batch of 40", runners, windows, window_count)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
