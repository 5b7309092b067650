"""Inference for a torchvision Faster R-CNN with static shapes and without TensorRT plugins."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from edge.core.boxes import SCORE
from export.models.network import MAX_CANDIDATES
from export.models.suppression import apply_class_nms, compute_nms_mask

POOLED_SIZE, SAMPLING_RATIO = 7, 2
SUPPRESSION_PENALTY = 1000  # subtracted from the logit of a proposal that NMS suppresses


def _decode_boxes(
    deltas: Tensor, boxes: Tensor, weights: tuple[float, ...], max_corners: Tensor
) -> Tensor:
    size = boxes[:, 2:] - boxes[:, :2]
    centre = boxes[:, :2] + size * (0.5 + deltas[:, :2] / weights[0])
    half = 0.5 * size * (deltas[:, 2:] / weights[2]).clamp(max=math.log(1000 / 16)).exp()
    return torch.minimum(torch.cat([centre - half, centre + half], 1).relu(), max_corners)


def select_proposals(
    net: Any, logits: list[Tensor], offsets: list[Tensor], max_corners: Tensor
) -> tuple[Tensor, Tensor]:
    """Decode one image's RPN outputs, [1, channels, rows, columns] for each level.

    Returns the best boxes, and 1 for each that has survived NMS.
    """
    boxes, scores, total = [], [], 0
    grids = [(int(level.shape[2]), int(level.shape[3])) for level in logits]
    height, width = (4 * side for side in grids[0])
    cell_anchors = net.rpn.anchor_generator.cell_anchors
    for objectness, deltas, (rows, columns), level_anchors in zip(
        logits, offsets, grids, cell_anchors, strict=True
    ):
        anchors_per_cell = int(level_anchors.shape[0])
        count = min(net.rpn.pre_nms_top_n(), rows * columns * anchors_per_cell)
        score, top_indices = objectness.permute(0, 2, 3, 1).reshape(-1).topk(count)
        cell_index = torch.div(top_indices, anchors_per_cell, rounding_mode="trunc")
        row = torch.div(cell_index, columns, rounding_mode="trunc")
        shift = torch.stack(
            [(cell_index - row * columns) * (width // columns), row * (height // rows)] * 2, 1
        )
        anchors = (
            level_anchors.to(max_corners)[top_indices - cell_index * anchors_per_cell]
            + shift.float()
        )
        decoded = _decode_boxes(
            deltas.permute(0, 2, 3, 1).reshape(-1, 4)[top_indices], anchors, (1.0,) * 4, max_corners
        )
        total += count
        boxes.append(decoded)
        scores.append(
            score - SUPPRESSION_PENALTY * (1 - compute_nms_mask(decoded, count, net.rpn.nms_thresh))
        )
    count = min(total, net.rpn.post_nms_top_n())
    score, top_indices = torch.cat(scores).topk(count)
    return torch.cat(boxes)[top_indices], (score > -SUPPRESSION_PENALTY / 2).float()


def apply_roi_align(levels: list[Tensor], grids: list[tuple[int, int]], boxes: Tensor) -> Tensor:
    """Apply RoIAlign over four pyramid levels, as gathers from one table of all their cells."""
    width = int(levels[0].shape[1])
    table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, width) for level in levels])
    sides = boxes[:, 2:] - boxes[:, :2]
    side = (sides[:, 0] * sides[:, 1]).sqrt()
    level = sum(
        ((side >= 112 * 2**index).float() for index in range(3)), torch.zeros_like(side)
    ).long()
    starts = [sum(rows * columns for rows, columns in grids[:index]) for index in range(4)]
    level_constants = [
        [0.25 / 2**index, grids[index][1] - 1, grids[index][0] - 1, starts[index]]
        for index in range(4)
    ]
    scale, last_cell, start = torch.split(boxes.new_tensor(level_constants)[level], [1, 2, 1], 1)
    fractions = (torch.arange(POOLED_SIZE * SAMPLING_RATIO, device=boxes.device) + 0.5) / (
        POOLED_SIZE * SAMPLING_RATIO
    )
    points = (boxes[:, :2] * scale)[..., None] + (sides * scale).clamp(min=1)[..., None] * fractions
    # A thin box at the edge samples outside the image.
    inside = (points <= last_cell[..., None] + 1).float()
    points = torch.minimum(points, last_cell[..., None])
    low = points.floor()
    high, fraction = torch.minimum(low + 1, last_cell[..., None]), points - low
    neighbours = (low, (1 - fraction) * inside), (high, fraction * inside)
    samples = [
        table[
            (start[..., None] + y[:, 1, :, None] * (last_cell[:, :1, None] + 1) + x[:, :1]).long()
        ]
        * (y_weight[:, 1, :, None] * x_weight[:, :1])[..., None]
        for y, y_weight in neighbours
        for x, x_weight in neighbours
    ]
    interpolated = samples[0] + samples[1] + samples[2] + samples[3]
    return (
        interpolated.reshape(-1, POOLED_SIZE, SAMPLING_RATIO, POOLED_SIZE, SAMPLING_RATIO, width)
        .mean((2, 4))
        .permute(0, 3, 1, 2)
    )


def compute_static_candidates(net: Any, image: Tensor) -> Tensor:
    """Map a [1, 3, height, width] image in the range 0 to 1 to [1, k, 6] candidates."""
    mean, std = (
        image.new_tensor(values)[:, None, None]
        for values in (net.transform.image_mean, net.transform.image_std)
    )
    levels = list(net.backbone((image - mean) / std).values())
    grids = [(int(level.shape[2]), int(level.shape[3])) for level in levels]
    max_corners = image.new_tensor([int(image.shape[3]), int(image.shape[2])] * 2)
    objectness, offsets = net.rpn.head(levels)
    boxes, survived = select_proposals(net, objectness, offsets, max_corners)
    count, heads = int(boxes.shape[0]), net.roi_heads
    logits, deltas = heads.box_predictor(
        heads.box_head(apply_roi_align(levels[:4], grids[:4], boxes))
    )
    class_count = int(logits.shape[1]) - 1  # after the background
    score, top_indices = (logits.softmax(1)[:, 1:] * survived[:, None]).reshape(-1).topk(count)
    proposal = torch.div(top_indices, class_count, rounding_mode="trunc")
    selected_deltas = deltas[:, 4:].reshape(-1, 4)[top_indices]
    decoded = _decode_boxes(selected_deltas, boxes[proposal], heads.box_coder.weights, max_corners)
    rows = torch.cat(
        [decoded, score[:, None], (top_indices - proposal * class_count)[:, None].float()], 1
    )
    rows = apply_class_nms(rows, count, heads.nms_thresh)
    return rows[rows[:, SCORE].topk(MAX_CANDIDATES)[1]][None]
