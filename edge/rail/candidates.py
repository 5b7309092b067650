"""Candidates: the measured detections that the network or a rule proposes."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.boxes import Boxes
from edge.core.events import Severity
from edge.core.model_spec import ModelSpec
from edge.core.rail_classes import BASE_CRACK, BROKEN_RAIL, LONG_CRACKS, SPLIT_HEAD
from edge.core.rail_matching import FlawRegion
from edge.rail.bscan.projection import COLUMN_MM, HEIGHT, WIDTH, Points, get_row_depth_mm
from edge.rail.bscan.windows import Window
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, DecisionParameters


@dataclass(frozen=True, kw_only=True)
class Candidate:
    class_name: str
    source: Literal["network", "rule"]
    score: float
    severity: Severity
    from_mm: float
    to_mm: float
    top_row: float  # in image rows
    bottom_row: float
    depth_mm: float
    amplitude_db: float | None = None
    is_fragment: bool = False  # it may be one part of a longer flaw

    @property
    def centre_mm(self) -> float:
        return (self.from_mm + self.to_mm) / 2

    @property
    def length_mm(self) -> float:
        return self.to_mm - self.from_mm

    @property
    def region(self) -> FlawRegion:
        return FlawRegion(
            self.class_name, self.from_mm, self.to_mm, self.depth_mm, self.is_fragment
        )

    def mask_positions(self, x_mm: Floats, margin_mm: float) -> Flags:
        return (x_mm >= self.from_mm - margin_mm) & (x_mm <= self.to_mm + margin_mm)

    def mask_points(self, points: Points) -> Flags:
        return (
            self.mask_positions(points.x_mm, 0)
            & (points.row >= self.top_row)
            & (points.row <= self.bottom_row)
        )

    def get_gap_mm(self, from_mm: float, to_mm: float) -> float:
        """Return the distance along the rail to an interval, which is negative if they overlap."""
        return max(self.from_mm - to_mm, from_mm - self.to_mm)


def classify_severity(
    class_name: str,
    echo_count: int | None,
    parameters: DecisionParameters = DEFAULT_RAIL_PARAMETERS.decision,
) -> Severity:
    """Return a flaw's severity. `echo_count` is None for a vendor's image, which has no echoes."""
    if class_name == BROKEN_RAIL:
        return "critical"
    if class_name in (SPLIT_HEAD, BASE_CRACK):
        return "high"
    if echo_count is None:
        return "medium"
    if echo_count >= parameters.high_severity_echo_count:
        return "high"
    return "medium" if echo_count >= parameters.medium_severity_echo_count else "low"


def measure_candidate(
    class_name: str,
    source: Literal["network", "rule"],
    score: float,
    span_mm: tuple[float, float],
    rows: tuple[float, float],
    points: Points,
    parameters: DecisionParameters,
) -> Candidate:
    """Create a candidate with the depth, amplitude and severity of the echoes in its box."""
    in_box = (points.x_mm >= span_mm[0]) & (points.x_mm <= span_mm[1])
    in_box &= (points.row >= rows[0]) & (points.row <= rows[1])
    amplitude_db = points.amplitude_db[in_box]
    has_echoes = len(amplitude_db) > 0
    row = median(points.row[in_box].tolist()) + 0.5 if has_echoes else sum(rows) / 2
    return Candidate(
        class_name=class_name,
        source=source,
        score=score,
        severity=classify_severity(
            class_name, int(np.count_nonzero(amplitude_db >= 0)), parameters
        ),
        from_mm=span_mm[0],
        to_mm=span_mm[1],
        top_row=rows[0],
        bottom_row=rows[1],
        depth_mm=get_row_depth_mm(row),
        amplitude_db=float(amplitude_db.max()) if has_echoes else None,
        is_fragment=source == "rule" or class_name in LONG_CRACKS,
    )


def create_candidates(boxes: Boxes, spec: ModelSpec, window: Window) -> list[Candidate]:
    if not len(boxes):
        return []
    corners = boxes.corners.astype(np.float64).clip(0, (WIDTH, HEIGHT) * 2).tolist()
    candidates = []
    for (left, top, right, bottom), score, label in zip(
        corners, boxes.score.tolist(), boxes.label.tolist(), strict=True
    ):
        span_mm = window.left_mm + left * COLUMN_MM, window.left_mm + right * COLUMN_MM
        candidates.append(
            measure_candidate(
                spec.classes[label],
                "network",
                score,
                span_mm,
                (top, bottom),
                window.points,
                window.parameters.decision,
            )
        )
    return candidates
