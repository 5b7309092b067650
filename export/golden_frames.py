"""The choice of a bundle's golden frames: images whose detections each engine must reproduce."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from calib.samples import Sample
from edge.bundle.detector import matches_golden_boxes
from edge.core.array_types import Pixels
from edge.core.boxes import NO_BOXES
from edge.core.errors import EngineError, InputError
from edge.core.protocols import Engine
from export.evaluation.scoring import DetectionScores, predict_flaws

MAX_FLAWED_FRAMES, MAX_CLEAN_FRAMES = 8, 2
# A score is borderline from this fraction of the threshold, to this fraction of the way up to 1.
BORDERLINE_BELOW, BORDERLINE_ABOVE = 0.6, 0.3


class GoldenFrame(NamedTuple):
    image: Pixels
    rows: list[list[float]]  # corners, score and label of each flaw


def _create_blank_frame(
    engine: Engine, reference: DetectionScores, threshold: float
) -> GoldenFrame:
    """For a set with a flaw in each image: a uniform image in which the model detects nothing."""
    example = reference.samples[0].image
    levels = (np.median(example, (0, 1)), 0, 255)
    for blank in (
        Sample.from_boxes(np.full_like(example, level), NO_BOXES, "blank") for level in levels
    ):
        with suppress(EngineError, InputError):  # a min-max normalisation gives NaN on it
            (boxes,) = predict_flaws(engine, [blank], reference.spec)
            if not (boxes.score > threshold * BORDERLINE_BELOW).any():
                return GoldenFrame(blank.image, [])
    raise InputError(
        f"at a threshold of {threshold:g}, the model detects or nearly detects a flaw in each "
        "image, and fails on a blank one too: add flaw-free B-scans, or raise the threshold"
    )


def select_golden_frames(
    engine: Engine,
    reference: DetectionScores,
    graph_scores: Sequence[DetectionScores],
    threshold: float,
) -> list[GoldenFrame]:
    """Choose one test image per class and some without flaws, on which all graphs agree.

    `reference` holds the detections of the float model, which is `engine`.
    """
    low, high = threshold * BORDERLINE_BELOW, threshold + (1 - threshold) * BORDERLINE_ABOVE
    correct_indices = set(
        reference.ground_truth.image_index[reference.get_hit_mask(threshold)].tolist()
    )
    flawed_indices = set(reference.ground_truth.image_index.tolist())
    by_class: dict[int, GoldenFrame] = {}
    borderline, clean = [], []
    for index, (sample, boxes) in enumerate(
        zip(reference.samples, reference.detections, strict=True)
    ):
        alarms = boxes[boxes.score >= threshold]
        rows = np.column_stack([alarms.corners, alarms.score, alarms.label]).round(3)
        others = (scores.detections[index] for scores in graph_scores)
        if not all(matches_golden_boxes(rows, other[other.score >= threshold]) for other in others):
            continue
        frame = GoldenFrame(sample.image, rows.tolist())
        is_borderline = ((boxes.score > low) & (boxes.score < high)).any()
        if index in correct_indices and is_borderline:
            borderline.append((abs(boxes.score - threshold).min(), frame))
        elif index in correct_indices:
            by_class.setdefault(int(alarms.label[0]), frame)
        elif not (len(alarms) or is_borderline or index in flawed_indices):
            clean.append(frame)
    if not (by_class or borderline):
        raise InputError(
            "no test image has a flaw that all graphs detect alike, for a golden frame"
        )
    flawed = list(by_class.values()) or [max(borderline, key=lambda entry: entry[0])[1]]
    clean = clean or [_create_blank_frame(engine, reference, threshold)]
    return flawed[:MAX_FLAWED_FRAMES] + clean[:MAX_CLEAN_FRAMES]
