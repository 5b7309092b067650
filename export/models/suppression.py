"""Non-maximum suppression (NMS) with static shapes, which TensorRT builds without a plugin."""

from __future__ import annotations

import torch
from torch import Tensor

from edge.core.boxes import LABEL, SCORE

MIN_ITERATIONS, BOXES_PER_ITERATION = 8, 32
CLASS_OFFSET_PX = 4096


def compute_nms_mask(boxes: Tensor, count: int, iou_threshold: float) -> Tensor:
    """Return 1 for each box that NMS keeps and 0 otherwise. `boxes` is sorted by descending score.

    A box is kept unless a kept box with a higher score overlaps it. Each iteration resolves one
    more link of the longest chain of overlaps, and chains are short in practice.
    """
    sides = boxes[:, 2:] - boxes[:, :2]
    area = sides[:, :1] * sides[:, 1:]
    overlap_sides = (
        torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
        - torch.maximum(boxes[:, None, :2], boxes[:, :2])
    ).relu()
    intersection = overlap_sides[..., 0] * overlap_sides[..., 1]
    has_higher_score = torch.ones(count, count, device=boxes.device).triu(1)
    suppresses = (
        intersection > iou_threshold * (area + area.T - intersection)
    ).float() * has_higher_score
    is_valid = (sides.amin(1) >= 1e-3).float()[None]
    keep_mask = is_valid
    for _ in range(max(MIN_ITERATIONS, count // BOXES_PER_ITERATION)):
        keep_mask = is_valid * (keep_mask @ suppresses < 0.5).float()
    return keep_mask[0]


def apply_class_nms(rows: Tensor, count: int, iou_threshold: float) -> Tensor:
    """Apply per-class NMS to [count, 6] candidates sorted by score. Suppressed ones get score 0."""
    corners, score, label = rows[:, :SCORE], rows[:, SCORE:LABEL], rows[:, LABEL:]
    keep_mask = compute_nms_mask(corners + label * CLASS_OFFSET_PX, count, iou_threshold)
    return torch.cat([corners, score * keep_mask[:, None], label], 1)
