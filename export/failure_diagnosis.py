"""Check that a model's recall is high enough for export, and diagnose why if it is not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from calib.rail_evaluation import compute_wilson_interval
from calib.samples import Sample
from edge.core.protocols import Engine
from export.evaluation.scoring import DetectionScores, predict_flaws

CLASS_RECALL_FRACTION = 0.75  # fraction of the minimum recall that each class needs
PROBE_IMAGE_COUNT = 200  # images that are run again to find a cause
MIN_RECALL_GAIN = 0.15  # recall that a cause must account for
MIN_MISS_FRACTION = 0.4  # or the fraction of the misses that it must explain
MIN_SHIFT_FRACTION = 0.2  # offset that counts as a shift, relative to box size
LOOSE_MATCH_IOU, MIN_WEAK_SCORE = 0.05, 0.1


def find_recall_failures(scores: DetectionScores, threshold: float, min_recall: float) -> list[str]:
    """Describe each recall requirement that the model fails.

    A class fails if none of its flaws is detected, or if the upper bound of its recall's Wilson
    interval is below the per-class minimum.
    """
    hits, failures = scores.get_hit_mask(threshold), []
    if hits.mean() < min_recall:
        failures.append(f"{hits.mean():.1%} of the test flaws, under --min-recall {min_recall:g}")
    min_class_recall = CLASS_RECALL_FRACTION * min_recall
    for label, name in enumerate(scores.spec.flaws):
        class_hits = hits[scores.ground_truth.label == label]
        if (
            len(class_hits)
            and min_class_recall
            and (
                not class_hits.any()
                or compute_wilson_interval(class_hits.sum(), len(class_hits))[1] < min_class_recall
            )
        ):
            failures.append(
                f"{class_hits.sum()} of {len(class_hits)} {name}, "
                f"below the per-class minimum recall {min_class_recall:.2g}"
            )
    return failures


def _measure_recall(
    engine: Engine, samples: Sequence[Sample], reference: DetectionScores, threshold: float
) -> float:
    hits = DetectionScores(
        samples, predict_flaws(engine, samples, reference.spec), reference.spec
    ).get_hit_mask(threshold)
    return float(hits.mean()) if len(hits) else 0


def _classify_misses(scores: DetectionScores, threshold: float) -> Iterator[tuple[float, str]]:
    """Yield (fraction of the misses, description) for each failure mode that occurs."""
    ground_truth, class_names = scores.ground_truth, scores.spec.flaws
    missed = ~scores.get_hit_mask(threshold)
    if (misclassified := missed & (ground_truth.score >= threshold)).any():
        confusions = scores.compute_confusion_matrix(threshold)[:-1, :-1] * (
            1 - np.eye(len(class_names), dtype=int)
        )
        true_label, predicted_label = np.unravel_index(confusions.argmax(), confusions.shape)
        cause = (
            f"{class_names[true_label]} is classified as {class_names[predicted_label]}; "
            "check the class order"
        )
        yield misclassified.sum() / missed.sum(), cause
    loose_matches = DetectionScores(
        scores.samples, scores.scored_detections, scores.spec, LOOSE_MATCH_IOU
    ).ground_truth
    misplaced = missed & (ground_truth.score < threshold) & (loose_matches.score >= threshold)
    if misplaced.any():
        offsets_px = np.median(
            (loose_matches.detected_corners - loose_matches.corners)[misplaced], 0
        )
        right_px, down_px = (offsets_px[:2] + offsets_px[2:]) / 2
        wider_px, taller_px = offsets_px[2:] - offsets_px[:2]
        cause = (
            f"the boxes lie {right_px:.0f} px right of the labels and {down_px:.0f} px below, "
            f"and are {wider_px:.0f} px wider and {taller_px:.0f} px taller; "
            "inspect `flawd dataset --sheet`"
        )
        side_px = np.median(
            ground_truth.corners[misplaced, 2:] - ground_truth.corners[misplaced, :2]
        )
        # A smaller offset means imprecise boxes, not shifted labels.
        if abs(offsets_px).max() >= MIN_SHIFT_FRACTION * side_px:
            yield misplaced.sum() / missed.sum(), cause
    low_scoring = (ground_truth.score >= MIN_WEAK_SCORE) & (ground_truth.score < threshold)
    if low_scoring.any():
        cause = (
            f"{low_scoring.sum()} of the missed flaws score below the threshold; train longer "
            "or lower --threshold"
        )
        yield low_scoring.sum() / missed.sum(), cause


def diagnose_failure(
    engine: Engine, scores: DetectionScores, threshold: float, training_samples: Sequence[Sample]
) -> str:
    samples = scores.samples[:PROBE_IMAGE_COUNT]
    recall = _measure_recall(engine, samples, scores, threshold)
    if scores.spec.planes == 3:
        swapped = [replace(sample, image=sample.image[..., ::-1].copy()) for sample in samples]
        swapped_recall = _measure_recall(engine, swapped, scores, threshold)
        if swapped_recall > recall + MIN_RECALL_GAIN:
            return f"the colour order (--bgr): recall is {swapped_recall:.0%} with R and B swapped"
    miss_fraction, cause = max(_classify_misses(scores, threshold), default=(0, ""))
    if miss_fraction >= MIN_MISS_FRACTION:
        return cause
    training_recall = _measure_recall(
        engine, training_samples[:PROBE_IMAGE_COUNT], scores, threshold
    )
    if training_recall > recall + MIN_RECALL_GAIN:
        return f"recall is {training_recall:.0%} on the training split; add images from more runs"
    return (
        f"recall is only {training_recall:.0%} on the training split too; the model was "
        "trained too briefly, or on images of another kind or --size"
    )
