"""The images and ground truth that an export is calibrated on and judged by."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from calib.calibration_set import select_calibration_set
from calib.datasets.dataset import Dataset
from calib.datasets.image_dataset import fold_image
from calib.samples import Sample
from calib.unlabelled_data import UnlabelledData
from edge.bundle.manifest import GroundTruth
from edge.core.array_types import Pixels
from edge.core.boxes import NO_BOXES, Boxes
from edge.core.errors import InputError
from edge.core.letterbox import LetterboxConfig, letterbox_image
from edge.core.model_spec import ModelSpec
from edge.engine.onnx_engine import CpuEngine
from export.accuracy_gate import find_regressions
from export.config import ExportConfig
from export.evaluation.scoring import INFERENCE_BATCH_SIZE, DetectionScores, predict_flaws
from export.evaluation.threshold import (
    create_parallel_track_runner,
    find_best_f1_threshold,
    is_simulated_rail,
    raise_threshold_for_false_alarms,
    score_validation_split,
)
from export.failure_diagnosis import diagnose_failure, find_recall_failures
from export.float_model import FloatModel
from export.graphs.calibration import calibrate_ranges
from export.graphs.quantise import quantise_graph

MAX_CALIBRATION_IMAGES = 256
MAX_TRAINING_SAMPLES = 2000  # among which the calibration images are chosen
MAX_UNLABELLED_BYTES = 512 << 20
MAX_SCORE_MARGIN = 0.1


@dataclass(frozen=True)
class GateData:
    ground_truth: GroundTruth
    threshold: float
    reference: DetectionScores  # the float model on the test images
    calibration_samples: Sequence[Sample]


def _choose_threshold(
    model: FloatModel, dataset: Dataset, calibration_samples: Sequence[Sample], config: ExportConfig
) -> float:
    spec, float_graph = model.spec, model.serialize(model.graph)
    with closing(CpuEngine(float_graph)) as engine:
        scores = score_validation_split(engine, dataset, spec, config.max_images, config.seed)
    threshold = find_best_f1_threshold(scores)
    if not is_simulated_rail(dataset):
        return threshold
    # The simulated track is long, so it runs in INT8 if that passes on the validation images.
    ranges = calibrate_ranges(model.graph, [sample.image for sample in calibration_samples])
    int8_graph = model.serialize(quantise_graph(model.graph, ranges, "cpu"))
    with closing(CpuEngine(int8_graph)) as engine:
        int8_scores = DetectionScores(
            scores.samples, predict_flaws(engine, scores.samples, spec), spec
        )
    has_regressions = any(find_regressions(scores, int8_scores, threshold, "labels"))
    runs = create_parallel_track_runner(float_graph if has_regressions else int8_graph, spec)
    return raise_threshold_for_false_alarms(threshold, runs, config.max_images, config.seed)


def prepare_labelled(
    model: FloatModel, dataset: Dataset, calibration: UnlabelledData | None, config: ExportConfig
) -> GateData:
    """Judge by the test split. Calibrate on `calibration`, or else on the training split."""
    count = min(config.max_images, MAX_TRAINING_SAMPLES)
    training_samples = pool = list(
        islice(dataset.iter_split_samples("calibration", config.seed), count)
    )
    if calibration:
        threshold = config.threshold or model.default_threshold
        pool, _ = _label_images(model, calibration, threshold, config.max_images)
    calibration_samples = select_calibration_set(pool, MAX_CALIBRATION_IMAGES)
    threshold = config.threshold or _choose_threshold(model, dataset, calibration_samples, config)
    samples = list(islice(dataset.iter_split_samples("test", config.seed), config.max_images))
    reference = DetectionScores(
        samples, predict_flaws(model.reference, samples, model.spec), model.spec
    )
    if not len(reference.ground_truth.label):
        raise InputError("the test images hold no flaw, so accuracy cannot be measured")
    if failures := find_recall_failures(reference, threshold, config.min_recall):
        cause = diagnose_failure(model.reference, reference, threshold, training_samples)
        raise InputError(f"the model finds {'; '.join(failures)}. Likely cause: {cause}")
    return GateData("labels", threshold, reference, calibration_samples)


def _fit_images(images: Iterable[Pixels], spec: ModelSpec, source: str) -> Iterator[Sample]:
    for image in images:
        if spec.rendering == "folded":
            fitted = fold_image(image, spec)
        elif spec.fitting or image.shape[:2] == spec.shape[:2]:
            fitted, _ = letterbox_image(image, spec.shape, spec.fitting or LetterboxConfig())
        else:
            raise InputError(
                f"{source}: an image is {image.shape[1]}x{image.shape[0]}, and this detector reads "
                f"flawd's own {spec.width}x{spec.height} B-scans: calibrate it on recordings"
            )
        yield Sample.from_boxes(fitted, NO_BOXES, source)


def _create_pseudo_labels(sample: Sample, detections: Boxes, threshold: float) -> Sample:
    """Detections clearly above the threshold become labels, and those near it are ignored.

    Any rounding moves some borderline scores across the threshold, in both directions.
    """
    margin = min(MAX_SCORE_MARGIN, threshold / 4, (1 - threshold) / 2)
    labels = detections[detections.score >= threshold + margin]
    borderline = detections.corners[abs(detections.score - threshold) < margin]
    boxes = Boxes.from_ground_truth(labels.corners, labels.label)
    return Sample(sample.image, boxes, labels.score, sample.source, borderline)


def _label_images(
    model: FloatModel, data: UnlabelledData, threshold: float, max_images: int
) -> tuple[list[Sample], list[Boxes]]:
    """Return pseudo-labelled samples, and the float model's detections in each.

    Flaws are rare in a recording, so images without one may fill only half of the limit.
    """
    source, spec = data.summary.source, model.spec
    limit = min(max_images, MAX_UNLABELLED_BYTES // math.prod(spec.shape))
    stream = _fit_images(data.images, spec, source)
    samples: list[Sample] = []
    detections, image_count, flaw_free_count, best_score = [], 0, 0, 0.0
    while len(samples) < limit and (batch := list(islice(stream, INFERENCE_BATCH_SIZE))):
        for unlabelled, boxes in zip(
            batch, predict_flaws(model.reference, batch, spec), strict=True
        ):
            sample = _create_pseudo_labels(unlabelled, boxes, threshold)
            image_count, best_score = image_count + 1, boxes.score.max(initial=best_score)
            flaw_free_count += not len(sample.boxes)
            if len(sample.boxes) or flaw_free_count <= limit // 2:
                samples.append(sample)
                detections.append(boxes)
    if flaw_free_count == image_count:
        raise InputError(
            f"{source}: the model's best flaw score in {image_count} images is {best_score:.2f}; "
            f"expected some clearly above the threshold of {threshold:g}. Calibration needs "
            "B-scans with flaws: add some, check size and colour order, or lower the threshold"
        )
    return samples[:limit], detections[:limit]


def prepare_unlabelled(model: FloatModel, data: UnlabelledData, config: ExportConfig) -> GateData:
    """Judge by the float model's own detections. At most half of the images calibrate."""
    threshold = config.threshold or model.default_threshold
    samples, detections = _label_images(model, data, threshold, config.max_images)
    by_score = np.argsort([-sample.strength.max(initial=0) for sample in samples], kind="stable")
    pool = [samples[index] for index in by_score[::2]]
    reference = DetectionScores(samples, detections, model.spec)
    return GateData(
        "float_model", threshold, reference, select_calibration_set(pool, MAX_CALIBRATION_IMAGES)
    )
