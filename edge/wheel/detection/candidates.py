"""Flaw candidates: echoes with a class from their depth, and an amplitude in decibels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edge.core.events import Severity
from edge.core.model_spec import ModelSpec
from edge.wheel.bscan.rendering import RIM_CRACK
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.sizing import Echo
from edge.wheel.detection.tiled_inference import RevolutionBoxes
from edge.wheel.parameters import DEFAULT_PARAMETERS, SeverityParameters


@dataclass(frozen=True, kw_only=True)
class Candidate:
    class_name: str
    source: Literal["network", "rule"]
    score: float
    amplitude_db: float
    echo: Echo
    is_detected_as_hole: bool = False  # by the network
    parameters: SeverityParameters = DEFAULT_PARAMETERS.severity

    @property
    def severity(self) -> Severity:
        if self.class_name == RIM_CRACK or self.amplitude_db >= self.parameters.min_high_db:
            return "high"
        return "medium" if self.amplitude_db >= self.parameters.min_medium_db else "low"


def create_candidate(
    echo: Echo,
    amplitude_db: float,
    revolution: Revolution,
    detections: RevolutionBoxes,
    spec: ModelSpec,
    threshold: float,
) -> Candidate:
    """Create a candidate, whose source is the network if a flaw box reaches `threshold`."""
    boxes = detections.select_containing(
        echo.column, sum(echo.rows) / 2, echo.channels, revolution
    ).boxes
    is_flaw_box = boxes.label < len(spec.flaws)
    score, zone = (
        float(boxes.score[is_flaw_box].max(initial=0)),
        revolution.recipe.get_zone(echo.depth_mm),
    )
    return Candidate(
        class_name=RIM_CRACK if zone == "plate" else zone,
        source="network" if score >= threshold else "rule",
        score=score if score >= threshold else 1,
        amplitude_db=round(amplitude_db, 1),
        echo=echo,
        is_detected_as_hole=not is_flaw_box.all(),
        parameters=revolution.parameters.severity,
    )


def compute_gap_mm(first: Echo, second: Echo, circumference_mm: float) -> float:
    """Return the shorter gap along the tread between two echoes, negative if they overlap."""
    distance_mm = abs(
        (first.centre_mm - second.centre_mm + circumference_mm / 2) % circumference_mm
        - circumference_mm / 2
    )
    return distance_mm - (first.length_mm + second.length_mm) / 2


def compute_channel_gap(first: Echo, second: Echo) -> int:
    return max(
        first.channels.start - second.channels.stop, second.channels.start - first.channels.stop
    )
