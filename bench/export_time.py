"""Measure time and memory of the Python API and `flawd export`: python -m bench.export_time

Each row covers one process from start to exit, on a typical input and on one ten times as large.
"""

import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_cpu_info, print_metrics
from calib.datasets.dataset import SimulatedDataset
from edge.core.image_codec import encode_png

IMAGE_COUNT, RAIL_LENGTH_M = 500, 1000
EXPORT_MODULE = """
import torch, flawd
from export.models.checkpoint import load_checkpoint, resolve_checkpoint_path

class Detector(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.body, self.head = network.body, network.head

    def forward(self, images):
        return self.head.decode_candidates(self.head(self.body(images)))

checkpoint = load_checkpoint(resolve_checkpoint_path("rail"))
spec = checkpoint.header.config.spec
result = flawd.export_model(
    Detector(checkpoint.model), "images", spec.classes,
    landmark_names=spec.landmarks, threshold=0.85,
)
assert list(result.engines) == ["fp16", "int8"], result.failures
"""
DETECT_BOXES = """
from pathlib import Path
import flawd
from edge.files.images import read_images

with flawd.load_detector("model.bundle") as detector:
    detector.detect_boxes(read_images(Path("images").iterdir()))
"""
COMMANDS = {
    "flawd export": ["-m", "edge", "export", "rail", "--calibration=images", "--out=own.bundle"],
    "export_model": ["-c", EXPORT_MODULE],
    "load_detector and detect_boxes": ["-c", DETECT_BOXES],
    "scan_file": ["-c", "import flawd; flawd.scan_file('run.flawd')"],
    "flawd inspect": ["-m", "edge", "inspect", "own.bundle", "model.bundle"],
}


def measure_process(arguments, directory):
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed with wait status {status}")
    return {"seconds": round(time.perf_counter() - start_s, 1), "peak_mb": usage.ru_maxrss // 1000}


def write_inputs(directory, scale):
    (directory / "images").mkdir()
    for index, sample in enumerate(
        islice(SimulatedDataset("rail").iter_split_samples("test", 7), IMAGE_COUNT * scale)
    ):
        (directory / f"images/{index}.png").write_bytes(encode_png(sample.image))
    length = f"--metres={RAIL_LENGTH_M * scale}"
    measure_process(["-m", "edge", "simulate", "rail", length, "--out=run.flawd"], directory)


def main():
    print_cpu_info()
    for scale in map(int, sys.argv[1:] or (1, 10)):
        with TemporaryDirectory() as directory:
            write_inputs(Path(directory), scale)
            for name, arguments in COMMANDS.items():
                print_metrics(row=name, scale=scale, **measure_process(arguments, directory))


if __name__ == "__main__":
    main()
