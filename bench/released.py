"""Compare the speed of this checkout and an earlier commit on the real flaw-free excerpts.

python -m bench.released [COMMIT]

The two versions alternate within one run.
"""

import os
import subprocess
import sys
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.daemon import measure_ingest_time
from bench.figures import print_cpu_info, print_metrics, read_memory_mb
from calib.harness import DaemonProcess
from edge.link.protocol import Encoder
from edge.link.replay import split_into_frames
from testkit.cli_runner import run_cli_process
from testkit.perturbations import concatenate_excerpts, read_excerpt_labels
from testkit.rail_builders import load_excerpt
from testkit.real_recordings import FLAW_FREE_LABELS
from testkit.services import SHARED_DATA_DIRECTORY

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "16feb93"  # 0.2.0
ROUND_COUNT = 5
STREAM_KM = 10


def install_source(source, directory):
    """Install `source` with pip, and return the environment in which `python -m edge` runs it."""
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory, source
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    return {"PYTHONPATH": str(directory)}


def extract_commit(commit, directory):
    directory.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory


def list_excerpt_files(labels):
    rows = read_excerpt_labels(SHARED_DATA_DIRECTORY).values()
    return [
        SHARED_DATA_DIRECTORY / "rail/avicon31" / row["file"]
        for row in rows
        if row["label"] in labels
    ]


def encode_stream(labels):
    """Encode the excerpts, repeated in their original order, as the link frames of one run."""
    excerpts = [
        load_excerpt(SHARED_DATA_DIRECTORY, file.stem) for file in list_excerpt_files(labels)
    ]
    return b"".join(
        map(Encoder(), split_into_frames([concatenate_excerpts(cycle(excerpts), STREAM_KM * 1e6)]))
    )


def measure_scan(environment, directory, files):
    start_s = time.perf_counter()
    arguments = "scan", "--instrument=avicon31", "--backend=cpu", "--json", *files
    result = run_cli_process(*arguments, env=os.environ | environment, cwd=directory)
    return {"seconds": time.perf_counter() - start_s, "alarms": result.stdout.count('"alarm"')}


def measure_link(environment, directory, stream):
    with closing(
        DaemonProcess(directory, instrument="avicon31", backend="cpu").start(environment)
    ) as daemon:
        seconds = measure_ingest_time(daemon, stream)
        return {
            "seconds": seconds,
            "kmh": STREAM_KM / seconds * 3600,
            "alarms": daemon.call_api("/api/status")["counts"].get("alarm", 0),
            "peak_mb": read_memory_mb(daemon.process.pid, "VmHWM"),
        }


def compare_versions(row, environments, measure, data):
    results = {name: [] for name in environments}
    for _ in range(ROUND_COUNT):
        for name, environment in environments.items():
            with TemporaryDirectory() as directory:
                results[name].append(measure(environment, Path(directory), data))
    medians = {
        name: {
            key: round(median(metrics[key] for metrics in version_results), 3)
            for key in version_results[0]
        }
        for name, version_results in results.items()
    }
    baseline_s, current_s = (metrics["seconds"] for metrics in medians.values())
    print_metrics(row=row, speedup=round(baseline_s / current_s, 2), **medians)


def main(commit, directory):
    print_cpu_info()
    environments = {
        commit: install_source(
            extract_commit(commit, directory / "source"), directory / "baseline"
        ),
        "current": install_source(ROOT, directory / "current"),
    }
    compare_versions(
        "scan of the flaw-free excerpts",
        environments,
        measure_scan,
        list_excerpt_files(FLAW_FREE_LABELS),
    )
    for labels in (("plain", "noisy"), ("plain",)):
        row = f"link to journal, {' and '.join(labels)} excerpts"
        compare_versions(row, environments, measure_link, encode_stream(labels))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(sys.argv[1] if sys.argv[1:] else RELEASE, Path(temporary_directory))
