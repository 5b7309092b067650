"""The amplitude gate rule, which detects clusters of strong echoes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge.core.array_types import Flags, Floats, Ints
from edge.core.rail_classes import (
    BROKEN_RAIL,
    HOLE,
    HOLE_CRACKS,
    JOINT,
    UNEXPLAINED_ECHO,
    WELD,
)
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import HEAD_ROWS, HEIGHT, WIDTH, WINDOW_MM, Points, compute_columns
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate, measure_candidate


class AmplitudeGateRule:
    """A rule whose hits are the strong echoes from inside the rail."""

    def __init__(self, window: Window, profile: RailProfile, min_count: float) -> None:
        self._window, self._profile, self._min_count = window, profile, min_count
        self._parameters = window.parameters.amplitude_gate
        self._cell_count = int(WINDOW_MM / self._parameters.cell_mm)
        points = window.internal_points
        in_image = (points.x_mm >= window.left_mm) & (points.x_mm < window.left_mm + WINDOW_MM)
        is_visible, is_strong = (
            points.row >= 0,
            points.amplitude_db >= self._parameters.min_amplitude_db,
        )
        self._visible = points[is_visible]  # a noise band can extend beyond the image
        self._strong = strong = points[is_visible & is_strong & in_image]
        self._is_normal = strong.channel == profile.normal_channel_index
        self._is_above_noise = strong.amplitude_db > self._parameters.max_noise_db
        self.x_mm: Floats = strong.x_mm

    @staticmethod
    def from_window(window: Window, profile: RailProfile) -> AmplitudeGateRule | None:
        parameters = window.parameters.amplitude_gate
        points, min_db = window.internal_points, parameters.min_amplitude_db
        min_count = max(parameters.min_echo_count, parameters.min_echo_travel_mm / profile.step_mm)
        if not profile.graded:
            min_count *= parameters.ungraded_count_factor
        if len(points) < min_count or np.count_nonzero(points.amplitude_db >= min_db) < min_count:
            return None
        return AmplitudeGateRule(window, profile, min_count)

    def _compute_cells(self, x_mm: Floats, margin_cells: int = 0) -> Ints:
        """Return cell indices, counted from `margin_cells` before the image's left edge."""
        cell_mm = self._parameters.cell_mm
        cell = np.floor((x_mm - self._window.left_mm) / cell_mm).astype(np.int64) + margin_cells
        return np.minimum(np.maximum(cell, 0), self._cell_count + 2 * margin_cells - 1)

    def mask_explained_by(self, candidate: Candidate) -> Flags:
        parameters = self._parameters
        if candidate.class_name == HOLE or candidate.class_name in HOLE_CRACKS:
            mask, margin_mm = self._mask_hole_height(), parameters.hole_margin_mm
        elif candidate.class_name == JOINT:
            # A rail end reflects every angle beam, but never the 0° beam.
            mask, margin_mm = (
                ~self._is_normal | self._mask_hole_height(),
                parameters.rail_end_margin_mm,
            )
        elif candidate.class_name == WELD:  # the same holds for a weld's collar
            mask, margin_mm = ~self._is_normal, parameters.weld_margin_mm
        elif candidate.class_name == BROKEN_RAIL:
            mask, margin_mm = np.ones(len(self.x_mm), bool), parameters.rail_end_margin_mm
        else:
            mask, margin_mm = self._mask_flaw_depth(candidate), parameters.flaw_margin_mm
        return mask & candidate.mask_positions(self.x_mm, margin_mm)

    def _mask_hole_height(self) -> Flags:
        height_mm = self._window.back_wall.height_mm - self._strong.depth_mm
        in_section = self._strong.row >= HEAD_ROWS
        min_mm, max_mm = self._parameters.hole_height_range_mm
        return in_section & (height_mm > min_mm) & (height_mm < max_mm)

    def _mask_flaw_depth(self, candidate: Candidate) -> Flags:
        parameters = self._parameters
        row, depth_mm = self._strong.row, self._strong.depth_mm
        margin_rows = parameters.flaw_margin_rows
        mask = (row >= candidate.top_row - margin_rows) & (
            row <= candidate.bottom_row + margin_rows
        )
        # A head beam reaches a flaw both directly and after a bounce.
        if candidate.depth_mm < parameters.head_depth_mm:
            mask |= (row < HEAD_ROWS) | (depth_mm < parameters.head_depth_mm)
        # A horizontal reflector repeats on the 0° probe at each multiple of its depth.
        if (is_horizontal := candidate.mask_points(self._strong) & self._is_normal).any():
            first_mm = max(float(depth_mm[is_horizontal].min()), parameters.multiple_tolerance_mm)
            error_mm = abs(depth_mm - first_mm * np.round(depth_mm / first_mm))
            mask |= (
                self._is_normal
                & (depth_mm > first_mm)
                & (error_mm <= parameters.multiple_tolerance_mm)
            )
        return mask

    def mask_noise(self, remaining: Flags, landmarks: Sequence[Candidate]) -> tuple[Flags, str]:
        is_noise = remaining & self._noise_band_mask if remaining.any() else remaining.copy()
        if (undecided := remaining & ~is_noise & ~self._is_normal).any():
            is_noise[undecided] = self._mask_ringing(self._strong[undecided])
        return is_noise, "a band of noise at a steady range"

    @cached_property
    def _same_range_counts(self) -> Ints:
        return self._count_at_same_range(self._visible)

    @cached_property
    def _steady_range_mask(self) -> Flags:
        band_cells = (
            self._parameters.max_flaw_cells
            if self._profile.graded
            else self._parameters.ungraded_max_flaw_cells
        )
        steady: Flags = np.count_nonzero(self._same_range_counts, axis=1) > band_cells
        return steady

    @cached_property
    def _noise_band_mask(self) -> Flags:
        parameters = self._parameters
        echo_counts = self._same_range_counts
        strong_counts = self._count_at_same_range(
            self._visible[self._visible.amplitude_db >= parameters.min_amplitude_db]
        )
        is_mostly_strong = strong_counts.sum(
            1
        ) >= parameters.horizontal_crack_strong_fraction * echo_counts.sum(1)
        is_horizontal_crack = self._is_normal & (
            is_mostly_strong | (self._strong.amplitude_db >= parameters.horizontal_crack_min_db)
        )
        in_noise_band: Flags = (
            self._steady_range_mask & ~is_horizontal_crack & ~self._is_above_noise
        )
        return in_noise_band

    def _mask_ringing(self, strong: Points) -> Flags:
        """Return a mask of the angle beam hits in `strong` that are probe ringing."""
        parameters = self._parameters
        visible, left_mm = self._visible, self._window.left_mm
        radius, rows = parameters.ringing_radius_columns, np.arange(-3, 4)
        column = compute_columns(visible.x_mm, left_mm) + radius
        in_range = (column >= 0) & (column < WIDTH + 2 * radius)
        occupied = np.zeros(
            (len(self._profile.channels), HEIGHT + len(rows), WIDTH + 2 * radius), bool
        )
        occupied[visible.channel[in_range], visible.row[in_range] + rows[-1], column[in_range]] = (
            True
        )
        all_patches = sliding_window_view(occupied, (len(rows), 2 * radius + 1), (1, 2))
        column = compute_columns(strong.x_mm, left_mm).clip(0, WIDTH - 1)
        patches = all_patches[strong.channel, strong.row, column]  # [hits, rows, columns]
        line_fill, adjacent_fill = (
            patches[:, part].any(1).mean(1) for part in (abs(rows) < 2, abs(rows) > 1)
        )
        ringing: Flags = line_fill >= parameters.min_ringing_fill_fraction
        ringing &= adjacent_fill <= parameters.max_ringing_adjacent_fraction
        return ringing

    def _count_at_same_range(self, echoes: Points) -> Ints:
        """Count `echoes` on each hit's channel and near its range, with shape [hits, cells]."""
        parameters = self._parameters
        shape = (
            len(self._profile.channels),
            HEIGHT // parameters.band_rows + 2,
            self._cell_count + 2 * parameters.band_margin_cells,
        )
        band = echoes.channel * shape[1] + echoes.row // parameters.band_rows + 1
        cell = band * shape[2] + self._compute_cells(echoes.x_mm, parameters.band_margin_cells)
        counts = np.bincount(cell, minlength=math.prod(shape)).reshape(-1, shape[2])
        hit_band = self._strong.channel * shape[1] + self._strong.row // parameters.band_rows + 1
        hit_counts: Ints = counts[hit_band - 1] + counts[hit_band] + counts[hit_band + 1]
        return hit_counts

    def create_candidates(self, hit_mask: Flags) -> list[Candidate]:
        parameters = self._parameters
        cell = self._compute_cells(self.x_mm)
        weight = np.ones(len(cell))
        if self._is_above_noise.any():
            weight[self._is_above_noise & self._steady_range_mask] = parameters.above_noise_weight
        counts = np.bincount(cell[hit_mask], weight[hit_mask], self._cell_count)
        dense_cells = np.flatnonzero(counts[:-1] + counts[1:] >= self._min_count)
        if not len(dense_cells):
            return []
        candidates = []
        split_indices = np.flatnonzero(np.diff(dense_cells) > parameters.max_gap_cells) + 1
        for cells in np.split(dense_cells, split_indices):
            cluster = self._strong[hit_mask & (cell >= cells[0]) & (cell <= cells[-1] + 1)]
            low_mm, high_mm = float(cluster.x_mm.min()), float(cluster.x_mm.max())
            if high_mm - low_mm > parameters.max_unclipped_length_mm:
                core_mm = self._window.core_mm
                low_mm, high_mm = max(low_mm, core_mm[0]), min(high_mm, core_mm[1])
            if low_mm <= high_mm:
                rows = (
                    float(cluster.row.min() - parameters.box_margin_rows),
                    float(cluster.row.max() + parameters.box_margin_rows),
                )
                candidate = measure_candidate(
                    UNEXPLAINED_ECHO,
                    "rule",
                    1.0,
                    (low_mm, high_mm),
                    rows,
                    cluster,
                    self._window.parameters.decision,
                )
                # On the 0° probe, the deeper echoes are multiples of the first.
                if np.mean(cluster.channel == self._profile.normal_channel_index) > 0.5:
                    candidate = replace(
                        candidate,
                        depth_mm=float(
                            np.quantile(cluster.depth_mm, parameters.first_echo_quantile)
                        ),
                    )
                candidates.append(candidate)
        return candidates
