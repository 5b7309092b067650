"""The rule for a missing back wall: one long gap, or many short ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edge.core.array_types import Flags, Floats, Ints
from edge.core.rail_classes import BACK_WALL_LOSS, HOLE, JOINT, WELD
from edge.link.profile import RailProfile
from edge.rail.bscan.back_wall_tracker import BackWall
from edge.rail.bscan.projection import HEAD_ROWS, SECTION_ROW_MM
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate


def has_gap(back_wall: BackWall) -> bool:
    """Return whether the back wall is missing at two consecutive steps."""
    return (
        back_wall.missing_step_count > 1
        and not (back_wall.detected[1:] | back_wall.detected[:-1]).all()
    )


class BackWallLossRule:
    """A rule whose hits are the steps at which the 0° probe received no back wall echo."""

    def __init__(self, window: Window, profile: RailProfile) -> None:
        self._window, self._profile = window, profile
        self._parameters = window.parameters.back_wall_loss
        self._steps = np.flatnonzero(~window.back_wall.detected)
        self.x_mm: Floats = window.back_wall.x_mm[self._steps]
        points = window.points
        is_internal = (
            points.depth_mm < window.back_wall.height_mm - window.back_wall.foot_thickness_mm
        )
        self._echoes_x_mm = points.x_mm[is_internal]

    @staticmethod
    def from_window(window: Window, profile: RailProfile) -> BackWallLossRule | None:
        parameters = window.parameters.back_wall_loss
        missing_mm = window.back_wall.missing_step_count * profile.step_mm
        return BackWallLossRule(window, profile) if missing_mm >= parameters.long_gap_mm else None

    def mask_explained_by(self, candidate: Candidate) -> Flags:
        if not self._has_echoes(candidate):
            return np.zeros(len(self.x_mm), bool)
        shadows_mm = {
            HOLE: self._parameters.hole_shadow_mm,
            JOINT: self._parameters.joint_shadow_mm,
            WELD: self._parameters.weld_shadow_mm,
        }
        return candidate.mask_positions(
            self.x_mm, shadows_mm.get(candidate.class_name, self._parameters.flaw_shadow_mm)
        )

    def _has_echoes(self, candidate: Candidate) -> bool:
        """Return whether `candidate` has echoes. A gap alone can resemble a hole's shadow."""
        return bool(
            candidate.mask_positions(self._echoes_x_mm, self._parameters.echo_margin_mm).any()
        )

    def mask_noise(self, remaining: Flags, landmarks: Sequence[Candidate]) -> tuple[Flags, str]:
        is_at_joint = any(
            landmark.class_name in (JOINT, HOLE) and self._has_echoes(landmark)
            for landmark in landmarks
        )
        is_tolerated = is_at_joint and not len(
            self._find_gaps(remaining, self._parameters.joint_gap_factor)[0]
        )
        return remaining & is_tolerated, "a probe rocks at a joint"

    def _find_gaps(self, hit_mask: Flags, length_factor: float) -> tuple[Ints, Ints]:
        """Return the first and last step indices of the significant gaps."""
        parameters = self._parameters
        missing = np.zeros(1 + len(self._window.back_wall.detected) + 1, bool)
        missing[1 + self._steps[hit_mask]] = True
        edges = (missing[1:] != missing[:-1]).nonzero()[0]
        first, stop = edges[::2], edges[1::2]
        length_mm = (stop - first) * self._profile.step_mm
        is_significant = (length_mm >= parameters.min_gap_mm) & (stop - first > 1)
        if length_mm[is_significant].sum() < parameters.total_gap_mm * length_factor:
            is_significant = length_mm >= parameters.long_gap_mm * length_factor
        return first[is_significant], stop[is_significant] - 1

    def create_candidates(self, hit_mask: Flags) -> list[Candidate]:
        """Return at most one candidate, clipped to the window's core."""
        window, height_mm = self._window, self._window.back_wall.height_mm
        from_mm, to_mm = (window.back_wall.x_mm[steps] for steps in self._find_gaps(hit_mask, 1))
        low_mm, high_mm = window.core_mm
        in_core = (to_mm >= low_mm) & (from_mm <= high_mm)
        if low_mm >= high_mm or not in_core.any():
            return []
        row = HEAD_ROWS + height_mm / SECTION_ROW_MM
        loss = Candidate(
            class_name=BACK_WALL_LOSS,
            source="rule",
            score=1.0,
            severity="medium",
            from_mm=max(float(from_mm[in_core][0]), low_mm),
            to_mm=min(float(to_mm[in_core][-1]), high_mm),
            top_row=row - self._parameters.box_margin_rows,
            bottom_row=row + self._parameters.box_margin_rows,
            depth_mm=height_mm,
            is_fragment=True,
        )
        return [loss]
