"""Choose the alarm threshold on validation data."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import ModuleType
from typing import NamedTuple

import numpy as np

from calib.datasets.dataset import Dataset, SimulatedDataset
from calib.rail_evaluation import SimulatedRun
from edge.app.process_pool import MAX_WORKERS, create_process_pool, get_usable_cores
from edge.bundle.detector import detect_with_engine
from edge.core.array_types import Pixels
from edge.core.boxes import Boxes
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import DEFAULT_POSTPROCESSING, Postprocessing
from edge.core.protocols import Engine
from edge.engine.onnx_engine import CpuEngine
from edge.link.profile import load_rail_profile
from export.evaluation.scoring import DetectionScores, predict_flaws

# The built-in bundle's rate; simulated track is noisier than real track.
FALSE_ALARMS_PER_KM = 1.2
IMAGES_PER_KM = 100
SEGMENT_KM = 2.0  # 1 km of jointed and 1 km of welded rail
INSTRUMENTS = ("avicon31", "egt60")
VALIDATION_SEED = 1_000_000
MAX_THRESHOLD = 0.98
CANDIDATE_THRESHOLDS = np.array([*range(50, 900, 25), *range(900, 990, 10)]) / 1000


@dataclass(frozen=True)
class ModelUnderTest:
    """A detector for the pipeline that exposes its engine, for scores below the threshold."""

    spec: ModelSpec
    bundle_id: str
    engine: Engine
    engine_name: str
    threshold: float
    backend: str = "onnxruntime"  # the runtime that executes the graph
    postprocessing: Postprocessing = DEFAULT_POSTPROCESSING

    def detect_boxes(self, images: Sequence[Pixels], min_score: float | None = None) -> list[Boxes]:
        return detect_with_engine(
            self.engine,
            images,
            self.spec,
            min_score or self.threshold,
            self.postprocessing.landmark_min_score,
        )


def find_best_f1_threshold(scores: DetectionScores) -> float:
    """Return the median of the thresholds whose F1 is within 0.002 of the maximum."""
    f1 = np.array([scores.compute_rates(threshold).f1 or 0 for threshold in CANDIDATE_THRESHOLDS])
    return round(float(np.median(CANDIDATE_THRESHOLDS[f1 >= f1.max() - 0.002])), 3)


class TrackSegment(NamedTuple):
    """A segment of simulated track."""

    instrument: str
    km: float
    seed: int


# Maps a threshold and segments to the scores of each segment's false alarms.
TrackRunner = Callable[[float, Sequence[TrackSegment]], list[list[float]]]


def _collect_false_alarm_scores(
    engine: Engine, spec: ModelSpec, threshold: float, segment: TrackSegment
) -> list[float]:
    detector = ModelUnderTest(spec, "", engine, "", threshold)
    run = SimulatedRun(load_rail_profile(segment.instrument), detector, segment.km, segment.seed)
    return [alarm.score for alarm in run.false_alarms if alarm.by == "network"]


def _run_segment_in_worker(
    graph: bytes, spec: ModelSpec, threshold: float, segment: TrackSegment
) -> list[float]:
    with closing(CpuEngine(graph)) as engine:
        return _collect_false_alarm_scores(engine, spec, threshold, segment)


def create_track_runner(engine: Engine, spec: ModelSpec) -> TrackRunner:
    return lambda threshold, segments: [
        _collect_false_alarm_scores(engine, spec, threshold, segment) for segment in segments
    ]


def create_parallel_track_runner(graph: bytes, spec: ModelSpec) -> TrackRunner:
    def run_segments(threshold: float, segments: Sequence[TrackSegment]) -> list[list[float]]:
        with create_process_pool(
            get_usable_cores(min(len(segments), MAX_WORKERS)), "spawn"
        ) as pool:
            # A spawned worker would run the caller's script again, unless that has a main guard.
            main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                results = pool.map(
                    partial(_run_segment_in_worker, graph, spec, threshold), segments
                )
            finally:
                sys.modules["__main__"] = main_module
            return list(results)

    return run_segments


def score_validation_split(
    engine: Engine, dataset: Dataset, spec: ModelSpec, image_count: int, seed: int
) -> DetectionScores:
    samples = list(islice(dataset.iter_split_samples("validation", seed), image_count))
    return DetectionScores(samples, predict_flaws(engine, samples, spec), spec)


def is_simulated_rail(dataset: Dataset) -> bool:
    return isinstance(dataset, SimulatedDataset) and dataset.spec.task == "rail"


def raise_threshold_for_false_alarms(
    threshold: float, run_segments: TrackRunner, image_count: int, seed: int
) -> float:
    """Raise `threshold` until every instrument has at most FALSE_ALARMS_PER_KM.

    Flaws are far more frequent in test images than on track, so the best-F1 threshold is too low.
    `image_count` sets the length of the simulated track.
    """
    km = image_count / IMAGES_PER_KM
    segment_count = math.ceil(km / SEGMENT_KM)
    seeds = [VALIDATION_SEED * number + seed for number in range(1, segment_count + 1)]
    segments = [
        TrackSegment(name, km / segment_count, segment_seed)
        for name in INSTRUMENTS
        for segment_seed in seeds
    ]
    scores_by_instrument: dict[str, list[float]] = {name: [] for name in INSTRUMENTS}
    for segment, scores in zip(segments, run_segments(threshold, segments), strict=True):
        scores_by_instrument[segment.instrument] += scores
    allowed_count = math.floor(FALSE_ALARMS_PER_KM * km)
    for scores in scores_by_instrument.values():
        threshold = max([threshold, *sorted(scores, reverse=True)[allowed_count:]])
    return min(threshold, MAX_THRESHOLD)
