"""Compare GPU and CPU alarms on the real excerpts: python -m bench.gpu_excerpts

FP16 must give the FP32 alarms on every excerpt. INT8 rounding differs between GPU and CPU, so a
weak alarm may appear or disappear: such excerpts are listed, and none may have a labelled flaw.
"""

import csv
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import iter_verified_detectors, open_detector
from edge.core.events import Alarm
from edge.files.reader import read_file
from edge.link.profile import load_profile
from edge.rail.scan import scan_rail

EXCERPT_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data" / "rail"
CPU_REFERENCE_GRAPHS = {"fp16": "cpu-fp32", "int8": "cpu-int8"}
POSITION_TOLERANCE_MM = 6  # about three steps of the encoder


def read_labels(directory):
    with (directory / "avicon31-labels.csv").open() as file:
        return {row["file"]: row["label"] for row in csv.DictReader(file)}


def scan_alarms(path, detector):
    """Return (class, position in mm) for each alarm in a recording."""
    profile, messages = read_file(path, load_profile("avicon31"))
    events = scan_rail(messages, profile, detector)
    return [(event.class_, event.position_mm) for event in events if isinstance(event, Alarm)]


def has_same_alarms(actual, expected):
    return len(actual) == len(expected) and all(
        actual_class == expected_class and abs(actual_mm - expected_mm) <= POSITION_TOLERANCE_MM
        for (actual_class, actual_mm), (expected_class, expected_mm) in zip(
            actual, expected, strict=True
        )
    )


def compare_excerpt_alarms(directory, gpu, cpu):
    """Print the comparison, and return whether the GPU graph passes."""
    labels, mismatches, cpu_alarm_count = read_labels(directory), [], 0
    for file_name, label in labels.items():
        gpu_alarms, cpu_alarms = (
            scan_alarms(directory / "avicon31" / file_name, detector) for detector in (gpu, cpu)
        )
        cpu_alarm_count += len(cpu_alarms)
        if not has_same_alarms(gpu_alarms, cpu_alarms):
            mismatches.append(
                {"excerpt": file_name, "label": label, "gpu": gpu_alarms, "cpu": cpu_alarms}
            )
    if gpu.graph.precision == "int8":
        passed = not any(mismatch["label"] == "flaw" for mismatch in mismatches)
    else:
        passed = not mismatches
    print_metrics(
        engine=gpu.name,
        reference=cpu.name,
        data="real",
        excerpts=len(labels),
        cpu_alarms=cpu_alarm_count,
        mismatches=mismatches,
        passed=passed,
    )
    return passed


def compare_precisions(directory, cache_directory):
    """Compare each usable GPU precision and report the skipped ones. Raise if none is usable."""
    if not directory.is_dir():
        print_metrics(not_run="real excerpts: ../shared/data is missing")
        return True
    bundle, skipped_graphs, results = load_built_in_bundle("rail"), {}, []
    for gpu in iter_verified_detectors(bundle, "tensorrt", cache_directory, skipped_graphs):
        cpu_graph = CPU_REFERENCE_GRAPHS[gpu.graph.precision]
        with closing(gpu), closing(open_detector(bundle, "cpu", preferred_graph=cpu_graph)) as cpu:
            results.append(compare_excerpt_alarms(directory, gpu, cpu))
    for name, reason in skipped_graphs.items():
        print_metrics(not_run=f"{name}: {reason}")
    return all(results)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        sys.exit(
            0
            if compare_precisions(EXCERPT_DIRECTORY, Path(temporary_directory))
            else "GPU alarms differ from CPU alarms"
        )
