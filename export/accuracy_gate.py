"""The accuracy gate: a graph against the float model, at the alarm threshold."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from edge.bundle.manifest import GroundTruth
from export.evaluation.scoring import DetectionScores

MAX_LOSS = 0.005  # of recall, and of mAP50
MAX_SUBSET_LOSS = 0.02  # of one class's recall, or of the weakest fifth's; one flaw is allowed
WEAKEST_FRACTION = 0.2
MAX_FALSE_ALARM_RATIO = 1.25
SPARE_FALSE_ALARMS = 2  # in addition, so that chance does not fail a small test set
MAX_DISAGREEMENT = 0.02  # of the float model's detections: those with another class, and new ones
MAX_BOX_DRIFT_PX = 1.0
MAX_SCORE_DRIFT = 0.05


def _check_recall(
    reference: DetectionScores, trial: DetectionScores, threshold: float, ground_truth: GroundTruth
) -> Iterator[str]:
    truth = reference.ground_truth
    before, after = (
        scores.get_hit_mask(threshold)
        if ground_truth == "labels"
        else scores.ground_truth.score >= threshold
        for scores in (reference, trial)
    )
    if before.mean() - after.mean() > MAX_LOSS:
        yield f"recall falls from {before.mean():.3f} to {after.mean():.3f}"
    subsets = {name: truth.label == label for label, name in enumerate(reference.spec.flaws)}
    subsets["the weakest flaws"] = truth.strength <= np.quantile(truth.strength, WEAKEST_FRACTION)
    for name, subset in subsets.items():
        if before[subset].sum() - after[subset].sum() > max(1, MAX_SUBSET_LOSS * subset.sum()):
            old, new = before[subset].mean(), after[subset].mean()
            yield f"recall of {name} falls from {old:.3f} to {new:.3f}"


def _check_labelled(
    reference: DetectionScores, trial: DetectionScores, threshold: float
) -> Iterator[str]:
    before, after = reference.count_false_alarms(threshold), trial.count_false_alarms(threshold)
    if after > before * MAX_FALSE_ALARM_RATIO + SPARE_FALSE_ALARMS:
        yield f"false alarms rise from {before} to {after}"
    map_before, map_after = (scores.mean_average_precision[0] or 0 for scores in (reference, trial))
    if map_before - map_after > MAX_LOSS:
        yield f"mAP50 falls from {map_before:.3f} to {map_after:.3f}"


def _check_agreement(trial: DetectionScores, threshold: float) -> Iterator[str]:
    """Against the float model every change is an error; against labels, gains offset losses."""
    count = len(trial.ground_truth.label)
    changed_count = ((trial.ground_truth.score >= threshold) & ~trial.get_hit_mask(threshold)).sum()
    if changed_count > max(1, MAX_DISAGREEMENT * count):
        yield f"{changed_count} of {count} detections change their class"
    new_count = trial.count_false_alarms(threshold)
    if new_count > max(SPARE_FALSE_ALARMS, MAX_DISAGREEMENT * count):
        yield f"{new_count} new detections appear beside the float model's {count}"


def find_regressions(
    reference: DetectionScores, trial: DetectionScores, threshold: float, ground_truth: GroundTruth
) -> Iterator[str]:
    """Describe each limit that `trial` exceeds. Both were scored on the same samples."""
    yield from _check_recall(reference, trial, threshold, ground_truth)
    if ground_truth == "labels":
        yield from _check_labelled(reference, trial, threshold)
    else:
        yield from _check_agreement(trial, threshold)
    if (both := reference.get_hit_mask(threshold) & trial.get_hit_mask(threshold)).any():
        box_drift_px = abs(
            reference.ground_truth.detected_corners - trial.ground_truth.detected_corners
        )[both].mean()
        if box_drift_px > MAX_BOX_DRIFT_PX:
            yield f"boxes move by {box_drift_px:.1f} px"
        score_drift = abs(reference.ground_truth.score - trial.ground_truth.score)[both].mean()
        if score_drift > MAX_SCORE_DRIFT:
            yield f"scores drift by {score_drift:.2f}"
