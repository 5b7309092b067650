"""UT-YOLO's detection head: per-anchor predictions, box decoding and the EIoU loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge.core.boxes import Boxes
from edge.core.model_spec import ModelSpec
from export.models.network import MAX_CANDIDATES

Levels = Sequence[tuple[int, Sequence[tuple[int, int]]]]  # (stride, anchor sizes) per level
LANDMARK_STRIDE, LANDMARK_ANCHOR = 8, (24, 24)
MAX_ANCHOR_RATIO = 4
LANDMARK_WEIGHT = 0.25  # landmarks are frequent and easy to detect
OFF_CENTRE_WEIGHT = 0.25
# Column indices of the anchor table, and of the network's output for each anchor.
CENTRE, SIZE, STRIDE, IS_LANDMARK = slice(0, 2), slice(2, 4), 4, 5
OBJECTNESS, SHIFT, LOG_SCALE, CLASSES = 0, slice(1, 3), slice(3, 5), slice(5, None)


def compute_eiou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return [n] EIoU losses for two [n, 4] tensors of box centre and size."""
    min_corners = torch.stack([box[:, CENTRE] - box[:, SIZE] / 2 for box in (predicted, target)])
    max_corners = torch.stack([box[:, CENTRE] + box[:, SIZE] / 2 for box in (predicted, target)])
    intersection = (max_corners.amin(0) - min_corners.amax(0)).clamp(min=0).prod(1)
    iou = intersection / (
        predicted[:, SIZE].prod(1) + target[:, SIZE].prod(1) - intersection + 1e-6
    )
    enclosing_squared = (max_corners.amax(0) - min_corners.amin(0)).square() + 1e-6
    error = (predicted - target).square()
    return (
        1
        - iou
        + error[:, CENTRE].sum(1) / enclosing_squared.sum(1)
        + (error[:, SIZE] / enclosing_squared).sum(1)
    )


class Head(nn.Module):
    """Predicts objectness, a box and class logits for each anchor.

    The score is the objectness alone, so that uncertainty between two classes cannot hide a flaw.
    Landmarks have a separate anchor, so that a bolt hole cannot displace its crack.
    """

    anchors: Tensor  # [n, 6]: centre, size, stride, and 1 for a landmark anchor

    def __init__(self, spec: ModelSpec, widths: Sequence[int], levels: Levels) -> None:
        super().__init__()
        self.flaws, self.fields = len(spec.flaws), CLASSES.start + len(spec.classes)
        self.outputs = nn.ModuleList()
        self.counts, rows = [], []
        for width, (stride, sizes) in zip(widths, levels, strict=True):
            anchor_types = [(*size, stride, 0) for size in sizes]
            if spec.landmarks and stride == LANDMARK_STRIDE:
                anchor_types.append((*LANDMARK_ANCHOR, stride, 1))
            output = nn.Conv2d(width, len(anchor_types) * self.fields, 1)
            assert output.bias is not None
            output.bias.data[:: self.fields] = -6
            self.outputs.append(output)
            level = [
                (x + stride / 2, y + stride / 2, *anchor_type)
                for y in range(0, spec.height, stride)
                for x in range(0, spec.width, stride)
                for anchor_type in anchor_types
            ]
            self.counts.append(len(level))
            rows += level
        self.register_buffer("anchors", torch.tensor(rows), persistent=False)

    def copy_weights_from(self, old: Head) -> None:
        """Copy the weights of a head that has fewer landmark classes."""
        for output, old_output in zip(self.outputs, old.outputs, strict=True):
            for parameter, old_parameter in zip(
                output.parameters(), old_output.parameters(), strict=True
            ):
                by_anchor = torch.unflatten(parameter.data, 0, (-1, self.fields))
                by_anchor[:, : old.fields] = torch.unflatten(
                    old_parameter.data, 0, (-1, old.fields)
                )

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Return raw predictions of shape [batch, anchors, fields]."""
        raw = [
            output(level).permute(0, 2, 3, 1).reshape(-1, count, self.fields)
            for output, level, count in zip(self.outputs, levels, self.counts, strict=True)
        ]
        return torch.cat(raw, 1) if len(raw) > 1 else raw[0]

    def _decode_boxes(self, raw: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return box centres, box sizes and class logits."""
        centre = anchors[..., CENTRE] + raw[..., SHIFT] * anchors[..., STRIDE : STRIDE + 1]
        size = anchors[..., SIZE] * raw[..., LOG_SCALE].clamp(max=4).exp()
        is_landmark_class = (
            torch.arange(self.fields - CLASSES.start, device=raw.device) >= self.flaws
        )
        is_other_kind = (anchors[..., IS_LANDMARK:] - is_landmark_class.float()).abs()
        return centre, size, raw[..., CLASSES] - is_other_kind * 1000

    def decode_candidates(self, raw: Tensor) -> Tensor:
        objectness, best_indices = raw[..., OBJECTNESS].topk(
            min(MAX_CANDIDATES, sum(self.counts)), 1
        )
        selected = raw.gather(1, best_indices[..., None].expand(-1, -1, self.fields))
        centre, size, logits = self._decode_boxes(selected, self.anchors[best_indices])
        label = logits.argmax(-1, keepdim=True).float()
        half = size * 0.5
        return torch.cat([centre - half, centre + half, objectness.sigmoid()[..., None], label], -1)

    def compute_loss(self, raw: Tensor, truths: Sequence[Boxes]) -> Tensor:
        """Return the objectness, EIoU and classification loss per image.

        The four anchors around a box centre are positives. Other anchors inside the box learn its
        position and class, but are ignored by the objectness loss.
        """
        anchors, device, boxes = self.anchors, raw.device, Boxes.concatenate(truths)
        corners = torch.from_numpy(boxes.corners).float().to(device)
        label = torch.from_numpy(boxes.label).to(device)
        counts = torch.tensor([len(truth) for truth in truths])
        image_index = torch.repeat_interleave(counts).to(device)
        target = torch.cat([corners[:, :2] + corners[:, 2:], corners[:, 2:] - corners[:, :2]], 1)
        target = target * target.new_tensor([0.5, 0.5, 1, 1])

        distance = (anchors[:, CENTRE] - target[:, None, CENTRE]).abs_()
        distance_cells = torch.maximum(distance[..., 0], distance[..., 1]) / anchors[:, STRIDE]
        same_kind = (label >= self.flaws)[:, None] == (anchors[:, IS_LANDMARK] > 0)
        box, anchor = torch.nonzero((distance_cells < 2) & same_kind, as_tuple=True)
        size_ratio = (
            (target[box, SIZE].clamp(min=1) / anchors[anchor, SIZE]).log().abs().amax(1).exp()
        )
        min_ratio = size_ratio.new_full((len(target),), torch.inf).scatter_reduce(
            0, box, size_ratio, "amin"
        )
        is_central = distance_cells[box, anchor] <= 1
        is_inside = (distance[box, anchor] < target[box, SIZE] / 2).all(1)
        is_assigned = (size_ratio <= min_ratio[box].clamp(min=MAX_ANCHOR_RATIO)) & (
            is_central | is_inside
        )
        box, anchor, is_central = box[is_assigned], anchor[is_assigned], is_central[is_assigned]

        objectness_target, weight = (
            torch.zeros_like(raw[..., OBJECTNESS]),
            torch.ones_like(raw[..., OBJECTNESS]),
        )
        box_weight = torch.where(label[box] >= self.flaws, LANDMARK_WEIGHT, 1.0)
        weight[image_index[box], anchor] = 0
        weight[image_index[box][is_central], anchor[is_central]] = 1
        objectness_target[image_index[box][is_central], anchor[is_central]] = 1
        weight *= torch.where(anchors[:, IS_LANDMARK] > 0, LANDMARK_WEIGHT, 1.0)
        objectness_loss = functional.binary_cross_entropy_with_logits(
            raw[..., OBJECTNESS], objectness_target, weight, reduction="sum"
        )
        centre, size, logits = self._decode_boxes(raw[image_index[box], anchor], anchors[anchor])
        box_loss = compute_eiou_loss(torch.cat([centre, size], 1), target[box])
        class_loss = functional.cross_entropy(logits, label[box], reduction="none")
        box_weight = box_weight * torch.where(is_central, 1.0, OFF_CENTRE_WEIGHT)
        return (objectness_loss + (box_weight * (box_loss + 0.5 * class_loss)).sum()) / len(truths)
