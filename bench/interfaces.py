"""Time each command on a typical input and on one ten times as large.

python -m bench.interfaces
"""

import json
import os
import subprocess
import sys
import time
from collections import deque
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

from bench.figures import print_cpu_info, print_metrics
from calib.datasets.dataset import SimulatedDataset
from calib.datasets.image_dataset import ImageDataset, load_annotation_index
from calib.harness import DaemonProcess, wait_until
from edge.bundle.archive import load_built_in_bundle
from testkit.cli_runner import run_cli_process
from testkit.services import Signer


def measure_command(directory, command):
    start_s = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "edge", *command.split()],
        cwd=directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert not status, command
    seconds = round(time.perf_counter() - start_s, 2)
    print_metrics(command=command, seconds=seconds, peak_mb=usage.ru_maxrss // 1000)


def write_nde_file(path, channel_count):
    """Write one revolution of grain noise as an NDE version 4 file."""
    shape = 2880, channel_count, 512
    axes = [("UCoordinate", 2880, 1e-3), ("Beam", channel_count, 1), ("Ultrasound", 512, 8.5e-8)]
    dataset = {
        "dataClass": "AScanAmplitude",
        "path": "/Public/A",
        "dataValue": {"min": 0, "max": 32767, "unitMin": 0, "unitMax": 100},
        "dimensions": [
            {"axis": axis, "quantity": count, "resolution": step} for axis, count, step in axes
        ],
    }
    probe = {"ultrasonicPhasedArray": {"velocity": 5900, "beams": [{"refractedAngle": 0}]}}
    with h5py.File(path, "w") as file:
        file["Public/Setup"] = json.dumps(
            {"version": "4.1.0", "groups": [{"datasets": [dataset], "processes": [probe]}]}
        )
        amplitudes = file.create_dataset("Public/A", shape, "i2")
        for start in range(0, 2880, 288):
            amplitudes[start : start + 288] = np.random.default_rng(start).integers(
                0, 3000, (288, *shape[1:]), np.int16
            )


def measure_function(name, function):
    start_s = time.perf_counter()
    function()
    print_metrics(stage=name, seconds=round(time.perf_counter() - start_s, 2))


def measure_file_commands(run, directory, scale):
    for suffix in ("csv", "flawd"):
        rail_arguments = f"rail{scale}.{suffix} --instrument avicon31"
        run(f"simulate rail --metres {1000 * scale} --out {rail_arguments}")
        run(f"scan {rail_arguments}")
    write_nde_file(directory / f"channels{12 * scale}.nde", 12 * scale)
    run(f"scan channels{12 * scale}.nde")
    run(f"simulate wheel --turns {scale} --out turns{scale}.flawd")
    for wheel_path in ("turns1.flawd", "wheel"):
        run("scan" + f" {wheel_path}" * scale)


def measure_training_commands(run, directory, scale):
    image_count, dataset_name = 400 * scale, f"set{400 * scale}"
    run(f"simulate rail --dataset {dataset_name} --pictures {image_count}")
    run(f"dataset {dataset_name}")
    run(f"scan {dataset_name}/images --instrument egt60")
    run(f"train {dataset_name} --steps 50 --out {dataset_name}.safetensors")
    run(f"export rail --pictures {image_count} --out out.bundle")


def measure_training_stages(directory, scale):
    """Time data loading and INT8 calibration in this process.

    This runs last and imports lazily, because a child's peak memory includes that of its parent.
    """
    import onnx

    from export.graphs.calibration import calibrate_ranges

    image_count, simulated = 400 * scale, SimulatedDataset("rail")
    labelled = ImageDataset(
        load_annotation_index(directory / f"set{image_count}"), simulated.spec, use_all_images=True
    )
    for dataset in (labelled, simulated):
        stream = islice(dataset.iter_training_samples(0, 0), image_count)
        measure_function(
            f"load {image_count} from {type(dataset).__name__}", partial(deque, stream, 0)
        )
    graph = onnx.load_from_string(load_built_in_bundle("rail").read("cpu-fp32.onnx"))
    calibration_images = [
        sample.image for sample in islice(labelled.iter_split_samples("train", 0), 256 * scale)
    ]
    measure_function(
        f"calibrate on {len(calibration_images)}",
        partial(calibrate_ranges, graph, calibration_images),
    )


def measure_daemon_commands(run, directory, scale):
    (device_directory := directory / f"box{scale}").mkdir()
    # A plan for another GPU enlarges the bundle. It is signed, copied and read like any member.
    plan = {"plans/other.plan": os.urandom(3_200_000 * (scale - 1))}
    Signer(device_directory).add_to_trust_store().create_bundle("rail", "new", plan)
    with closing(DaemonProcess(device_directory, instrument="avicon31").start()) as daemon:
        run_cli_process(
            "replay", directory / f"rail{scale}.flawd", "--to", daemon.link_address, "--speed", 0
        )
        wait_until(lambda: daemon.call_api("/api/status")["counts"].get("ended"), 300)
        run(f"report --config {device_directory.name}/flawd.toml --out km{scale}.html")
        run(f"flash --config {device_directory.name}/flawd.toml {device_directory.name}/new.bundle")


def main(directory):
    run = partial(measure_command, directory)
    for command in ("--help", "scan --help", "bench", "simulate wheel --out wheel"):
        run(command)
    for scale in (1, 10):
        for measure in (measure_file_commands, measure_daemon_commands, measure_training_commands):
            measure(run, directory, scale)
    for scale in (1, 10):
        measure_training_stages(directory, scale)


if __name__ == "__main__":
    print_cpu_info()
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
