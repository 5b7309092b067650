"""Recognition of a detector's output layout, and its conversion to flawd's candidate rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from edge.core.array_types import Floats
from edge.core.boxes import CANDIDATE_FIELD_COUNT, CORNERS, LABEL, SCORE
from edge.core.errors import InputError

Layout = Literal["yolov5", "yolov8", "rows", "corners_scores", "scores_corners"]
ACCEPTED_LAYOUTS = (
    "YOLOv5 rows [N, K, 5 + classes], YOLOv8 rows [N, 4 + classes, K], rows [N, K, 6] of corners, "
    "score and label, or corners [N, K, 4] with scores [N, K, classes]"
)
MAX_CANDIDATES = 384  # before NMS, an object has about ten
MAX_NORMALISED_COORDINATE = 2  # boxes that all lie below this are in fractions of the image
SCORE_TOLERANCE = 1e-4
MIN_DETECTION_SCORE = 0.1  # the boxes and labels of lower scores may be arbitrary


def _is_probability(values: Floats) -> bool:
    """-1 is a common padding for unused rows."""
    return bool(((abs(values - 0.5) <= 0.5 + SCORE_TOLERANCE) | (values == -1)).all())


def _has_label_column(rows: Floats) -> bool:
    """Tell [N, K, 6] rows of corners from the rows of a YOLOv5 with one class, by their values.

    YOLOv5's last column is a probability. Where that is always 0 or 1, its boxes are still centre
    and size, so the second pair of columns does not lie beyond the first.
    """
    labels = rows[..., LABEL]
    is_ordered = (rows[..., 2:4] >= rows[..., :2]).all(2).mean() > 0.9
    return bool((labels == labels.round()).all() and (is_ordered or not labels.any()))


def detect_layout(outputs: Sequence[Floats], class_count: int) -> Layout | None:
    """outputs are the detector's for a few images, concatenated along the first axis."""
    if any(output.ndim != 3 or not output.size for output in outputs):
        return None
    shapes = [output.shape[1:] for output in outputs]
    if len(shapes) == 2:
        corners_scores = [(shapes[0][0], 4), (shapes[0][0], class_count)]
        if shapes == corners_scores and (class_count != 4 or not _is_probability(outputs[0])):
            return "corners_scores"
        return "scores_corners" if shapes == corners_scores[::-1] else None
    if len(shapes) != 1:
        return None
    row_count, column_count = shapes[0]
    if column_count == CANDIDATE_FIELD_COUNT and _has_label_column(outputs[0]):
        return "rows"
    if column_count == 5 + class_count:
        return "yolov5"
    return "yolov8" if row_count == 4 + class_count else None


def split_outputs(layout: Layout, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return corners [N, K, 4], scores [N, K, 1] and integer labels [N, K, 1]."""
    if layout == "rows":
        rows = outputs[0]
        return rows[..., CORNERS], rows[..., SCORE:LABEL], rows[..., LABEL:].long()
    if layout in ("yolov5", "yolov8"):
        rows = outputs[0] if layout == "yolov5" else outputs[0].transpose(1, 2)
        centres, half_sizes = rows[..., :2], rows[..., 2:4] * 0.5
        corners = torch.cat([centres - half_sizes, centres + half_sizes], 2)
        class_scores = rows[..., 5:] * rows[..., 4:5] if layout == "yolov5" else rows[..., 4:]
    else:
        corners, class_scores = outputs if layout == "corners_scores" else outputs[::-1]
    scores, labels = class_scores.max(2, keepdim=True)
    return corners, scores, labels


def check_output_values(
    source: str, layout: Layout, outputs: Sequence[Floats], class_count: int
) -> None:
    """Refuse outputs that have a known shape but other units, which would give wrong boxes."""
    prefix = f"{source}: read in the {layout} layout,"
    if not all(np.isfinite(output).all() for output in outputs):
        raise InputError(f"{prefix} its output holds NaN or infinity")
    tensors = split_outputs(layout, [torch.from_numpy(output) for output in outputs])
    corners, scores, labels = (tensor.numpy() for tensor in tensors)
    objectness = outputs[0][..., 4] if layout == "yolov5" else scores
    if not (_is_probability(scores) and _is_probability(objectness)):
        raise InputError(
            f"{prefix} its scores range from {scores.min():.3g} to {scores.max():.3g}; expected "
            "0 to 1. Apply a sigmoid or softmax to logits"
        )
    if 0 < corners.max() <= MAX_NORMALISED_COORDINATE:
        raise InputError(
            f"{prefix} its largest box coordinate is {corners.max():.3g}; expected pixels. "
            "Multiply normalised boxes by the input size"
        )
    sizes = corners[..., 2:] - corners[..., :2]
    is_larger_than_centre = sizes > corners[..., :2] + sizes / 2
    if layout.startswith("yolo") and sizes.shape[1] > 16 and is_larger_than_centre.mean() > 0.99:
        raise InputError(
            f"{prefix} each box's width and height exceed its centre's coordinates, as with "
            "corners; expected centre and size. Return corners and scores as two tensors"
        )
    is_detection = scores[..., 0] >= max(scores.max() / 2, MIN_DETECTION_SCORE)
    corners, labels = corners[is_detection], labels[is_detection]
    if len(labels) and not 0 <= labels.min() <= labels.max() < class_count:
        raise InputError(
            f"{prefix} its labels range from {labels.min()} to {labels.max()}; expected 0 to "
            f"{class_count - 1}, one for each class name"
        )
    if 4 * (corners[:, 2:] < corners[:, :2]).any(1).sum() > len(corners):
        raise InputError(
            f"{prefix} its boxes have negative sizes; expected corners as left, top, right and "
            "bottom, or in YOLO rows the centre and size"
        )


class CandidateDecoder(nn.Module):
    """A detector's outputs to its best candidates, [N, k, 6]. The host applies NMS."""

    def __init__(self, layout: Layout, label_map: Sequence[int]) -> None:
        """label_map gives flawd's label for each of the detector's classes."""
        super().__init__()
        self.layout, self.class_count = layout, len(label_map)
        # A label outside the classes stays invalid, so the host refuses it if its score passes.
        invalid_label = len(label_map)
        self.label_map = torch.tensor([invalid_label, *label_map, invalid_label]).float()

    def forward(self, *outputs: Tensor) -> Tensor:
        corners, scores, labels = split_outputs(self.layout, outputs)
        labels = self.label_map[labels.clamp(-1, self.class_count) + 1]
        _, indices = scores.topk(min(int(scores.shape[1]), MAX_CANDIDATES), 1)
        rows = torch.cat([corners, scores, labels], 2)
        return rows.gather(1, indices.expand(-1, -1, CANDIDATE_FIELD_COUNT))
