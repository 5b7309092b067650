"""Test frames, interleaved timing and peer network export for the rows of bench.peers."""

import time
from itertools import islice

import numpy as np

from bench.figures import print_metrics
from bench.peer_setup import import_ultralytics
from calib.datasets.dataset import SimulatedDataset

FRAME_COUNT, ROUNDS, ROUND_S = 240, 7, 0.6


def generate_frames(task, count=FRAME_COUNT):
    return [
        sample.image
        for sample in islice(SimulatedDataset(task).iter_split_samples("test", 8), count)
    ]


def measure_interleaved(runners, images, batch_size, round_s=None):
    """Return the median and p99 milliseconds per image of each runner.

    A runner takes a list of images. The runners alternate, so that background load affects all of
    them equally. The first round is a warm-up.
    """
    times_ms = {name: [] for name in runners}
    for round_index in range(ROUNDS + 1):
        for name, runner in runners.items():
            deadline_s, start = time.perf_counter() + (round_s or ROUND_S), 0
            while (start_s := time.perf_counter()) < deadline_s:
                runner(images[start : start + batch_size])
                times_ms[name] += [(time.perf_counter() - start_s) * 1000 / batch_size] * bool(
                    round_index
                )
                start = (start + batch_size) % (len(images) // batch_size * batch_size)
    return {
        name: {
            "median_ms": round(float(np.median(samples_ms)), 4),
            "p99_ms": round(float(np.percentile(samples_ms, 99)), 4),
        }
        for name, samples_ms in times_ms.items()
    }


def compare_with_peers(row, flawd_runners, peer_runners, images, batch_size):
    timings = measure_interleaved(flawd_runners | peer_runners, images, batch_size)
    fastest_peer_ms = min(timings[name]["median_ms"] for name in peer_runners)
    speedups = {
        name: round(fastest_peer_ms / timings[name]["median_ms"], 2) for name in flawd_runners
    }
    print_metrics(
        row=row, batch_size=batch_size, speedup_over_fastest_peer=speedups, per_image=timings
    )
    return timings


def export_yolo_onnx(name, shape, directory, batch_size=1):
    network = import_ultralytics().nn.tasks.DetectionModel(
        f"{name}.yaml", ch=shape[2], nc=4, verbose=False
    )
    model = import_ultralytics().YOLO(f"{name}.yaml")
    network.args = model.model.args
    network.task = "detect"
    network.pt_path = str(directory / f"{name}.pt")
    model.model = network.eval()
    return model.export(
        format="onnx", imgsz=shape[:2], opset=19, simplify=False, batch=batch_size, verbose=False
    )
