"""A bundle's self-test on this device: one child process per graph, which isolates a crash."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from edge.bundle.archive import BUILT_IN, Bundle, load_built_in_bundle, open_bundle
from edge.bundle.detector import (
    BackendChoice,
    BundleDetector,
    create_no_graph_error,
    open_graph,
    select_graphs,
)
from edge.bundle.keys import TrustStore
from edge.bundle.manifest import Graph
from edge.core.errors import EngineError, InputError, format_error
from edge.core.events import DetectionImage
from edge.core.model_spec import Task
from edge.engine.plan_cache import PlanCache

TIMEOUT_S = 1800  # per graph; building a large network on a Jetson takes many minutes
BENCHMARK_DURATION_S = 0.15
BENCHMARK_BATCH_COUNT = 4  # enough to fill an engine's pipeline
NICENESS = 5  # the inspection continues during the test
OOM_SCORE_ADJ_PATH = Path("/proc/self/oom_score_adj")
MAX_OOM_SCORE_ADJ = "1000"  # the maximum; raising the score needs no privilege


@dataclass(frozen=True)
class SelfTest:
    path: Path
    # The trust store is None only for a file in BUILT_IN, which is unsigned.
    trust_store: TrustStore | None
    backend: BackendChoice
    plan_directory: Path
    reference: Sequence[DetectionImage]


@dataclass
class SelfTestResult:
    ms_per_image: dict[str, float] = field(default_factory=dict)  # of each graph that passed
    skipped_graphs: dict[str, str] = field(default_factory=dict)

    @property
    def fastest_graph(self) -> str:
        return min(
            self.ms_per_image, key=lambda name: (name.startswith("cpu"), self.ms_per_image[name])
        )


def measure_ms_per_image(detector: BundleDetector) -> float:
    golden_frames = detector.bundle.read_golden_frames()
    image_count = BENCHMARK_BATCH_COUNT * detector.graph.batch
    images = [golden_frames[index % len(golden_frames)] for index in range(image_count)]
    durations_s, deadline_s = [], time.perf_counter() + BENCHMARK_DURATION_S
    while (start_s := time.perf_counter()) < deadline_s:
        detector.detect_boxes(images)
        durations_s.append(time.perf_counter() - start_s)
    return round(1000 * min(durations_s) / len(images), 3)


def run_self_test(self_test: SelfTest) -> SelfTestResult:
    """Test each graph of `self_test.backend`, and raise EngineError if none passes."""
    try:
        bundle = _load_tested_bundle(self_test)
    except InputError as error:
        raise EngineError(format_error(error)) from error
    result, cache = SelfTestResult(), PlanCache(self_test.plan_directory)
    for graph in select_graphs(bundle, self_test.backend):
        key = _format_failure_key(bundle, graph.name)
        # Record a failure in advance, in case this process exits before the child.
        if graph.backend == "tensorrt":
            cache.put(key, b"its last trial did not pass")
        try:
            result.ms_per_image[graph.name] = _run_child(self_test, graph)
        except EngineError as error:
            result.skipped_graphs[graph.name] = " ".join(str(error).split())
        else:
            cache.remove(key)
    # The daemon retries TensorRT graphs, but not CPU graphs. CPU failures are therefore recorded
    # only if another graph passed: a transient memory shortage must not leave the active bundle
    # without a usable graph.
    if not result.ms_per_image:
        raise create_no_graph_error(bundle, self_test.backend, result.skipped_graphs)
    for graph_name, reason in result.skipped_graphs.items():
        cache.put(_format_failure_key(bundle, graph_name), reason.encode())
    return result


def read_failures(bundle: Bundle, cache_directory: Path) -> dict[str, str]:
    """Map the name of each graph that failed its last self-test to the reason.

    Such a graph may have a plan, cached by the child or prebuilt, that would crash the daemon.
    """
    cache = PlanCache(cache_directory)
    return {
        graph.name: reason.decode()
        for graph in bundle.manifest.graphs
        if (reason := cache.get(_format_failure_key(bundle, graph.name)))
    }


def _format_failure_key(bundle: Bundle, graph_name: str) -> str:
    return f"{bundle.id}-{graph_name}.failed"


def _run_child(self_test: SelfTest, graph: Graph) -> float:
    """Return the graph's milliseconds per image, or raise EngineError."""
    command = [
        sys.executable,
        "-c",
        f"from {__name__} import run_child_process; run_child_process()",
    ]
    request = pickle.dumps((self_test, graph))
    try:
        # cwd="/" prevents importing an `edge` directory from the user's working directory.
        child = subprocess.run(
            command, input=request, capture_output=True, timeout=TIMEOUT_S, cwd="/"
        )
    except subprocess.TimeoutExpired:
        raise EngineError(f"self-test timed out after {TIMEOUT_S} s") from None
    if child.returncode == -signal.SIGKILL:
        raise EngineError("self-test was killed, probably because the device ran out of memory")
    if child.returncode or not child.stdout:
        status = f"status {child.returncode}"
        if child.returncode < 0:
            status = f"signal {-child.returncode} ({signal.strsignal(-child.returncode)})"
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise EngineError(f"self-test crashed with {status}: {last_line}".removesuffix(": "))
    response: float | str = pickle.loads(child.stdout)
    if isinstance(response, str):
        raise EngineError(response)
    return response


def _load_tested_bundle(self_test: SelfTest) -> Bundle:
    if self_test.trust_store is not None:
        return open_bundle(self_test.path, self_test.trust_store)
    for task in get_args(Task):
        if self_test.path.resolve() == (BUILT_IN / f"{task}.bundle").resolve():
            return load_built_in_bundle(task)
    raise InputError(
        f"{self_test.path}: only a built-in bundle can be tested without a trusted key"
    )


def run_child_process() -> None:
    """Read a SelfTest and a Graph from stdin, and write ms per image or an error message."""
    with suppress(OSError):  # some containers mount /proc read-only
        OOM_SCORE_ADJ_PATH.write_text(MAX_OOM_SCORE_ADJ)
    os.nice(NICENESS)
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # TensorRT writes to the standard output
    self_test, graph = pickle.load(sys.stdin.buffer)
    response: float | str
    try:
        detector = open_graph(
            _load_tested_bundle(self_test), graph, self_test.plan_directory, self_test.reference
        )
        with closing(detector):
            response = measure_ms_per_image(detector)
    except (EngineError, InputError) as error:
        response = format_error(error)
    with output:
        pickle.dump(response, output)
