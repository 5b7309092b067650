"""Match detections to ground truth and compute detection metrics."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.rail_evaluation import compute_ratio
from calib.samples import Sample
from edge.bundle.detector import detect_with_engine
from edge.bundle.manifest import Accuracy
from edge.core.array_types import Flags, Floats, Ints
from edge.core.boxes import Boxes, compute_iou
from edge.core.model_spec import ModelSpec
from edge.core.protocols import Engine

MATCH_IOU = 0.5
MIN_SCORE = 0.02
INFERENCE_BATCH_SIZE = 32


def predict_flaws(engine: Engine, samples: Sequence[Sample], spec: ModelSpec) -> list[Boxes]:
    """Return each image's flaw detections down to MIN_SCORE, after the runtime's NMS."""
    detections: list[Boxes] = []
    for start in range(0, len(samples), INFERENCE_BATCH_SIZE):
        images = [sample.image for sample in samples[start : start + INFERENCE_BATCH_SIZE]]
        detections += detect_with_engine(engine, images, spec, MIN_SCORE)
    return [boxes[boxes.label < len(spec.flaws)] for boxes in detections]


@dataclass(frozen=True)
class GroundTruthMatches:
    """Parallel arrays over all labelled flaws, with the detection that matched each."""

    image_index: Ints
    corners: Floats
    label: Ints
    strength: Floats
    score: Floats  # 0 where no detection matched
    detected_label: Ints
    detected_corners: Floats


@dataclass(frozen=True)
class FalsePositives:
    image_index: Ints
    score: Floats
    label: Ints


@dataclass(frozen=True)
class Rates:
    flaws: int
    precision: float | None
    recall: float | None
    f1: float | None


def _drop_ignored(detections: Boxes, sample: Sample) -> Boxes:
    """Drop detections that lie mostly within an ignored region and match no ground-truth box."""
    if not len(sample.ignored_regions):
        return detections
    corners, ignored = detections.corners[:, None], sample.ignored_regions[None]
    overlap_sides = np.minimum(corners[..., 2:], ignored[..., 2:]) - np.maximum(
        corners[..., :2], ignored[..., :2]
    )
    is_ignored = overlap_sides.clip(0).prod(2).max(1) >= MATCH_IOU * (
        corners[:, 0, 2:] - corners[:, 0, :2]
    ).prod(1)
    return detections[
        ~is_ignored | (compute_iou(detections.corners, sample.boxes.corners) >= MATCH_IOU).any(1)
    ]


def _match_detections(detections: Boxes, truth: Boxes, min_iou: float) -> tuple[Boxes, Boxes]:
    """Match greedily, in the order of `detections`.

    Return the detection for each ground-truth box, with score 0 where there is none, and the
    unmatched detections.
    """
    matched = Boxes(np.zeros((len(truth), 4)), np.zeros(len(truth)), np.zeros(len(truth), int))
    is_unmatched = np.ones(len(detections), bool)
    for index, ious in enumerate(compute_iou(detections.corners, truth.corners)):
        available_iou = np.where(matched.score == 0, ious, 0)
        if available_iou.max(initial=0) >= min_iou:
            best = available_iou.argmax()
            matched.corners[best] = detections.corners[index]
            matched.score[best], matched.label[best] = (
                detections.score[index],
                detections.label[index],
            )
            is_unmatched[index] = False
    return matched, detections[is_unmatched]


def _concatenate_boxes(boxes_by_image: Sequence[Boxes]) -> tuple[Ints, Boxes]:
    """Return the image index of every box, and all boxes concatenated."""
    image_index = np.repeat(
        np.arange(len(boxes_by_image)), [len(boxes) for boxes in boxes_by_image]
    )
    return image_index, Boxes.concatenate(boxes_by_image)


class DetectionScores:
    """Metrics in which each ground-truth flaw matches at most one detection, of any class."""

    def __init__(
        self,
        samples: Sequence[Sample],
        detections: Sequence[Boxes],
        spec: ModelSpec,
        min_iou: float = MATCH_IOU,
    ) -> None:
        self.detections = detections  # including those in ignored regions
        detections = [_drop_ignored(*pair) for pair in zip(detections, samples, strict=True)]
        self.samples, self.scored_detections, self.spec = samples, detections, spec
        truths, strengths, matches, unmatched_by_image = [], [], [], []
        for sample, boxes in zip(samples, detections, strict=True):
            is_flaw = sample.boxes.label < len(spec.flaws)
            matched, unmatched = _match_detections(boxes, sample.boxes[is_flaw], min_iou)
            truths.append(sample.boxes[is_flaw])
            strengths.append(sample.strength[is_flaw])
            matches.append(matched)
            unmatched_by_image.append(unmatched)
        (image_index, truth), (_, matched) = _concatenate_boxes(truths), _concatenate_boxes(matches)
        self.ground_truth = GroundTruthMatches(
            image_index=image_index,
            corners=truth.corners,
            label=truth.label,
            strength=np.concatenate(strengths, dtype=float),
            score=matched.score,
            detected_label=matched.label,
            detected_corners=matched.corners,
        )
        image_index, unmatched = _concatenate_boxes(unmatched_by_image)
        self.false_positives = FalsePositives(image_index, unmatched.score, unmatched.label)

    def get_hit_mask(self, threshold: float) -> Flags:
        """Return which flaws are detected at `threshold` and classified correctly."""
        hit: Flags = (self.ground_truth.score >= threshold) & (
            self.ground_truth.detected_label == self.ground_truth.label
        )
        return hit

    def count_false_alarms(self, threshold: float) -> int:
        return int((self.false_positives.score >= threshold).sum())

    def compute_confusion_matrix(self, threshold: float) -> Ints:
        """Rows are true classes, columns predicted ones. The last of each is the background."""
        background, ground_truth = len(self.spec.flaws), self.ground_truth
        matrix = np.zeros((background + 1, background + 1), int)
        np.add.at(
            matrix,
            (
                ground_truth.label,
                np.where(ground_truth.score >= threshold, ground_truth.detected_label, background),
            ),
            1,
        )
        np.add.at(
            matrix[background],
            self.false_positives.label[self.false_positives.score >= threshold],
            1,
        )
        return matrix

    def compute_rates(self, threshold: float, classes: slice = slice(-1)) -> Rates:
        matrix = self.compute_confusion_matrix(threshold)
        correct_count, true_count, predicted_count = (
            counts[classes].sum() for counts in (matrix.diagonal(), matrix.sum(1), matrix.sum(0))
        )
        return Rates(
            int(true_count),
            compute_ratio(correct_count, predicted_count),
            compute_ratio(correct_count, true_count),
            compute_ratio(2 * correct_count, true_count + predicted_count),
        )

    @cached_property
    def mean_average_precision(self) -> tuple[float | None, float | None]:
        """Return mAP50 and mAP50-95 from the COCO evaluator, which the export extra installs."""
        if not (len(self.ground_truth.label) and importlib.util.find_spec("faster_coco_eval")):
            return None, None
        from faster_coco_eval import COCO, COCOeval_faster

        def create_annotation(image_index: int, label: int, corners: Floats) -> dict[str, Any]:
            left, top, right, bottom = map(float, corners)
            width, height = right - left, bottom - top
            return {
                "image_id": int(image_index),
                "category_id": int(label),
                "bbox": [left, top, width, height],
                "area": width * height,
            }

        annotations = map(
            create_annotation,
            self.ground_truth.image_index,
            self.ground_truth.label,
            self.ground_truth.corners,
        )
        predictions = [
            create_annotation(index, label, corners) | {"score": float(score)}
            for index, boxes in enumerate(self.scored_detections)
            for corners, score, label in zip(boxes.corners, boxes.score, boxes.label, strict=True)
        ]
        if not predictions or not len(self.ground_truth.label):
            return 0.0, 0.0
        truth = COCO(
            {
                "images": [{"id": index} for index in range(len(self.samples))],
                "categories": [{"id": label} for label in range(len(self.spec.flaws))],
                "annotations": [
                    annotation | {"id": annotation_id, "iscrowd": 0}
                    for annotation_id, annotation in enumerate(annotations, 1)
                ],
            }
        )
        evaluator = COCOeval_faster(
            truth, truth.loadRes(predictions), "bbox", print_function=lambda *_: None
        )
        evaluator.run()
        map50_95, map50, *_ = evaluator.stats
        return round(float(map50), 4), round(float(map50_95), 4)

    def compute_accuracy(self, threshold: float) -> Accuracy:
        rates, (map50, map50_95) = self.compute_rates(threshold), self.mean_average_precision
        return Accuracy(
            pictures=len(self.samples),
            flaws=len(self.ground_truth.label),
            recall=rates.recall,
            precision=rates.precision,
            map50=map50,
            map50_95=map50_95,
        )
