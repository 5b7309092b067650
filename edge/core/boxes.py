"""Bounding boxes, intersection over union and non-maximum suppression (NMS)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats, Ints
from edge.core.image_codec import cv2

# The columns of the network output, which has one row per candidate.
CORNERS, SCORE, LABEL = slice(4), 4, 5
CANDIDATE_FIELD_COUNT = 6

NMS_IOU_THRESHOLD = 0.3
_LANDMARK_OFFSET_PX = 1e9
_MIN_SIDE_PX = 0.01


@dataclass(frozen=True)
class Boxes:
    corners: Floats  # [n, 4]: left, top, right, bottom in pixels
    score: Floats  # [n]
    label: Ints  # [n], index into the classes

    @staticmethod
    def from_ground_truth(corners: object, label: object) -> Boxes:
        """Create ground-truth boxes, each with a score of 1."""
        labels = np.asarray(label, np.int64)
        return Boxes(np.asarray(corners, np.float32).reshape(-1, 4), np.ones(len(labels)), labels)

    @staticmethod
    def from_rows(rows: Floats) -> Boxes:
        return Boxes(rows[:, CORNERS], rows[:, SCORE], rows[:, LABEL].astype(np.int64))

    @staticmethod
    def concatenate(parts: Sequence[Boxes]) -> Boxes:
        """Concatenate `parts` in double precision. An empty sequence gives no boxes."""
        return Boxes(
            np.concatenate([np.empty((0, 4)), *(part.corners for part in parts)]),
            np.concatenate([np.empty(0), *(part.score for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.label for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, index: Flags | Ints) -> Boxes:
        return Boxes(self.corners[index], self.score[index], self.label[index])


NO_BOXES = Boxes.from_ground_truth([], [])


def compute_iou(first: Floats, second: Floats) -> Floats:
    """Return the [n, m] intersection over union of [n, 4] and [m, 4] corners."""
    a, b = first[:, None], second[None]
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0)
    intersection = sides[..., 0] * sides[..., 1]
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    iou: Floats = intersection / np.maximum(areas - intersection, 1e-9)
    return iou


def compute_score_mask(
    candidates: Floats, threshold: float, flaw_class_count: int, landmark_min_score: float
) -> Flags:
    score = candidates[..., SCORE]
    mask: Flags = score >= threshold
    if threshold > landmark_min_score:
        mask |= (candidates[..., LABEL] >= flaw_class_count) & (score >= landmark_min_score)
    return mask


def apply_nms(rows: Floats, flaw_class_count: int) -> Boxes:
    """Reduce one image's [n, 6] candidates (corners, score, label) to one box per object.

    NMS is class-agnostic among flaws. Landmarks (labels from `flaw_class_count` up) are offset
    horizontally, so that they never suppress a flaw. OpenCV treats any two zero-area boxes as
    identical, so width and height are clamped to a minimum.
    """
    rectangles, scores = [], []
    for left, top, right, bottom, score, label in rows.tolist():
        width, height = right - left, bottom - top
        rectangles.append(
            (
                left + _LANDMARK_OFFSET_PX if label >= flaw_class_count else left,
                top,
                width if width > _MIN_SIDE_PX else _MIN_SIDE_PX,  # max() takes twice as long
                height if height > _MIN_SIDE_PX else _MIN_SIDE_PX,
            )
        )
        scores.append(score)
    return Boxes.from_rows(rows.take(cv2.dnn.NMSBoxes(rectangles, scores, 0, NMS_IOU_THRESHOLD), 0))
