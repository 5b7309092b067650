"""Faster R-CNN's training loss, computed for a whole batch at once.

The terms, IoU thresholds and sampling rates are torchvision's. Its own implementation loops over
the images in Python, which leaves a GPU idle for most of a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from edge.core.boxes import Boxes
from export.models.two_stage import select_proposals

SMOOTH_L1_BETA = 1 / 9


class Targets(NamedTuple):
    """Ground truth, padded to one box count for all images."""

    corners: Tensor  # [images, boxes, 4]
    labels: Tensor  # [images, boxes]; classes count from 1, and padding is 0


class Assignment(NamedTuple):
    """The anchors or proposals that were sampled from each image, as [images, samples] arrays."""

    indices: Tensor
    is_sampled: Tensor  # False where an image has too few candidates to fill its row
    labels: Tensor  # 0 is the background
    corners: Tensor  # [images, samples, 4] of the matched ground-truth box


def pad_targets(truths: Sequence[Boxes], device: torch.device) -> Targets:
    box_count = max(1, *map(len, truths))
    corners = np.zeros((len(truths), box_count, 4), np.float32)
    labels = np.zeros((len(truths), box_count), np.int64)
    for index, truth in enumerate(truths):
        corners[index, : len(truth)], labels[index, : len(truth)] = truth.corners, truth.label + 1
    return Targets(torch.from_numpy(corners).to(device), torch.from_numpy(labels).to(device))


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """[images, rows, ...] and [images, samples] to [images, samples, ...]."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def _sample_mask(mask: Tensor, max_count: int) -> Tensor:
    """Keep at most max_count random True values in each row."""
    keys = torch.rand(mask.shape, device=mask.device) * mask
    indices = keys.topk(min(max_count, mask.shape[1])).indices
    return torch.zeros_like(mask).scatter_(1, indices, True) & mask


def assign_targets(stage: Any, boxes: Tensor, is_valid: Tensor, targets: Targets) -> Assignment:
    """Match [images, n, 4] boxes to the ground truth and sample them, by the stage's settings."""
    matcher, sampler = stage.proposal_matcher, stage.fg_bg_sampler
    overlaps = torch.vmap(box_iou)(targets.corners, boxes).nan_to_num_(0)
    best_overlap, matches = overlaps.max(1)
    is_positive = best_overlap >= matcher.high_threshold
    if matcher.allow_low_quality_matches:
        is_positive |= ((overlaps == overlaps.amax(2, keepdim=True)) & (overlaps > 0)).any(1)
    is_negative = (best_overlap < matcher.low_threshold) & ~is_positive & is_valid
    sample_count = min(sampler.batch_size_per_image, boxes.shape[1])
    is_positive = _sample_mask(
        is_positive & is_valid, int(sample_count * sampler.positive_fraction)
    )
    priority = 2 * is_positive + is_negative * (1 - torch.rand_like(best_overlap))
    priority, indices = priority.topk(sample_count)
    matches = _gather_rows(matches, indices)
    labels = _gather_rows(targets.labels, matches) * _gather_rows(is_positive, indices)
    return Assignment(indices, priority > 0, labels, _gather_rows(targets.corners, matches))


def _compute_stage_loss(
    stage: Any, assignment: Assignment, boxes: Tensor, deltas: Tensor, class_losses: Tensor
) -> Tensor:
    """The mean over the samples of classification loss and, for positives, box regression loss."""
    expected = stage.box_coder.encode_single(assignment.corners.flatten(0, 1), boxes.flatten(0, 1))
    is_positive = assignment.labels > 0
    expected = torch.where(is_positive[..., None], expected.view_as(deltas), 0)
    box_losses = functional.smooth_l1_loss(deltas, expected, reduction="none", beta=SMOOTH_L1_BETA)
    losses = class_losses * assignment.is_sampled + box_losses.sum(2) * is_positive
    return losses.sum() / assignment.is_sampled.sum()


def _flatten_levels(levels: list[Tensor], field_count: int) -> Tensor:
    """RPN outputs to [images, anchors, field_count], in the anchor generator's order."""
    rows = [level.permute(0, 2, 3, 1).reshape(len(level), -1, field_count) for level in levels]
    return torch.cat(rows, 1)


def _compute_rpn_loss(
    rpn: Any, anchors: Tensor, logits: list[Tensor], offsets: list[Tensor], targets: Targets
) -> Tensor:
    anchors = anchors.expand(len(targets.labels), -1, -1)
    is_valid = torch.ones(anchors.shape[:2], dtype=torch.bool, device=anchors.device)
    assignment = assign_targets(rpn, anchors, is_valid, targets)
    boxes, objectness, deltas = (
        _gather_rows(values, assignment.indices).float()
        for values in (anchors, _flatten_levels(logits, 1), _flatten_levels(offsets, 4))
    )
    class_losses = functional.binary_cross_entropy_with_logits(
        objectness[..., 0], (assignment.labels > 0).float(), reduction="none"
    )
    return _compute_stage_loss(rpn, assignment, boxes, deltas, class_losses)


@torch.no_grad()
def _propose_boxes(
    net: Any, logits: list[Tensor], offsets: list[Tensor], limit: Tensor, targets: Targets
) -> tuple[Tensor, Tensor]:
    """The proposals of inference followed by the ground-truth boxes, and which are valid."""
    logits, offsets = ([level.float()[:, None] for level in part] for part in (logits, offsets))
    with torch.autocast(limit.device.type, enabled=False):
        boxes, survived = torch.vmap(select_proposals, (None, 0, 0, None))(
            net, logits, offsets, limit
        )
    return torch.cat([boxes, targets.corners], 1), torch.cat([survived, targets.labels], 1) > 0


def compute_two_stage_loss(net: Any, images: Tensor, truths: Sequence[Boxes]) -> Tensor:
    """net is a torchvision FasterRCNN; images are [n, 3, height, width] from 0 to 1."""
    image_count, _, height, width = images.shape
    targets = pad_targets(truths, images.device)
    features = net.backbone(net.transform.normalize(images))
    levels = list(features.values())
    logits, offsets = net.rpn.head(levels)
    # The generator takes its dtype from the features, and BF16 cannot hold pixel coordinates.
    grids = [level[:1, :1].float() for level in levels]
    (anchors,) = net.rpn.anchor_generator(ImageList(images[:1], [(height, width)]), grids)
    rpn_loss = _compute_rpn_loss(net.rpn, anchors, logits, offsets, targets)

    heads, limit = net.roi_heads, images.new_tensor([width, height] * 2)
    proposals, is_valid = _propose_boxes(net, logits, offsets, limit, targets)
    assignment = assign_targets(heads, proposals, is_valid, targets)
    boxes = _gather_rows(proposals, assignment.indices)
    pooled = heads.box_roi_pool(features, list(boxes), [(height, width)] * image_count)
    class_logits, class_deltas = heads.box_predictor(heads.box_head(pooled))
    labels = assignment.labels.flatten()
    deltas = _gather_rows(class_deltas.float().unflatten(1, (-1, 4)), labels[:, None])
    class_losses = functional.cross_entropy(class_logits.float(), labels, reduction="none")
    return rpn_loss + _compute_stage_loss(
        heads, assignment, boxes, deltas.view_as(boxes), class_losses.view_as(assignment.labels)
    )
