"""Rules that complement the network, for flaws that it was not trained on.

A rule finds its hits in a window, reports which of them a known object explains, and creates
candidates from any subset of them. Only `edge.rail.detection.decision` suppresses candidates.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.rail_classes import HOLE
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import HEAD_ROWS, SECTION_ROW_MM, WINDOW_MM
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate
from edge.rail.rules.amplitude_gate import AmplitudeGateRule
from edge.rail.rules.back_wall_loss import BackWallLossRule


class RuleEvidence(Protocol):
    """One rule's hits in one window. Each mask has one value per hit."""

    x_mm: Floats

    def mask_explained_by(self, candidate: Candidate) -> Flags:
        """Return a mask of the hits that this landmark or flaw explains."""

    def mask_noise(self, remaining: Flags, landmarks: Sequence[Candidate]) -> tuple[Flags, str]:
        """Return a mask of the `remaining` hits that flaw-free rail also gives, and the reason."""

    def create_candidates(self, hit_mask: Flags) -> list[Candidate]: ...


def collect_evidence(window: Window, profile: RailProfile) -> list[RuleEvidence]:
    """Return the evidence of each rule that has enough hits to propose a candidate."""
    rules = (
        BackWallLossRule.from_window(window, profile),
        AmplitudeGateRule.from_window(window, profile),
    )
    return [rule for rule in rules if rule]


def find_hole_candidates(window: Window) -> list[Candidate]:
    """Return a hole wherever two of the three section beams meet at the height of a hole's top.

    The network recognises a hole by its 0° arc, which a poorly coupled probe may not give.
    """
    cell_mm = window.parameters.bolt_holes.cell_mm
    min_height_mm, max_height_mm = window.parameters.bolt_holes.top_height_range_mm
    points, cell_count = window.internal_points, int(WINDOW_MM / cell_mm)
    cell = np.floor((points.x_mm - window.left_mm) / cell_mm).astype(np.int64)
    height_mm = window.back_wall.height_mm - points.depth_mm
    at_top = (height_mm > min_height_mm) & (height_mm < max_height_mm)
    at_top &= (points.row >= HEAD_ROWS) & (cell >= 0) & (cell < cell_count)
    occupied = np.zeros((3, cell_count + 1), bool)  # [beams, cells]
    occupied[points.plane[at_top], cell[at_top]] = True
    beam_counts = (occupied[:, :-1] | occupied[:, 1:]).sum(0)
    shallow_mm, deep_mm = (
        window.back_wall.height_mm - limit_mm for limit_mm in (max_height_mm, min_height_mm)
    )
    return [
        Candidate(
            class_name=HOLE,
            source="rule",
            score=1,
            severity="low",
            from_mm=border_mm - cell_mm / 2,
            to_mm=border_mm + cell_mm / 2,
            top_row=HEAD_ROWS + shallow_mm / SECTION_ROW_MM,
            bottom_row=HEAD_ROWS + deep_mm / SECTION_ROW_MM,
            depth_mm=(shallow_mm + deep_mm) / 2,
        )
        for border_mm in (
            window.left_mm + cell_mm * (np.flatnonzero(beam_counts >= 2) + 1)
        ).tolist()
    ]
