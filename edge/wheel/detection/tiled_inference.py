"""Tiled inference over a revolution, with boxes mapped back to its columns and rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from edge.core.array_types import Flags, Floats, Ints
from edge.core.boxes import Boxes
from edge.core.protocols import Detector
from edge.wheel.bscan.rendering import (
    WIDTH,
    convert_columns_to_images,
    fold_b_scan,
    get_tile_top_rows,
    unfold_boxes,
)
from edge.wheel.bscan.revolution import Revolution

MARGIN_COLUMNS = 24  # context on each side of a sector's core
CORE_COLUMNS = WIDTH - 2 * MARGIN_COLUMNS
CORE_OVERLAP_COLUMNS = 6  # between adjacent cores


@dataclass(frozen=True)
class RevolutionBoxes:
    """Boxes in a revolution's columns and rows, with the channel of each."""

    boxes: Boxes
    channel: Ints  # [n]

    @staticmethod
    def concatenate(parts: list[RevolutionBoxes]) -> RevolutionBoxes:
        channels = [np.empty(0, np.int64), *(part.channel for part in parts)]
        return RevolutionBoxes(
            Boxes.concatenate([part.boxes for part in parts]), np.concatenate(channels)
        )

    def __getitem__(self, selection: Ints | Flags) -> RevolutionBoxes:
        return RevolutionBoxes(self.boxes[selection], self.channel[selection])

    def get_pixel_extent(self, index: int, revolution: Revolution) -> tuple[int, int, slice]:
        """Return the first column, the column count and the rows of the box at `index`."""
        left, top, right, bottom = self.boxes.corners[index].tolist()
        first_row = min(max(int(top), 0), revolution.columns.shape[2] - 1)
        column_count = min(max(math.ceil(right - left), 1), len(revolution.columns) - 2)
        return math.floor(left), column_count, slice(first_row, max(int(bottom), first_row) + 1)

    def select_containing(
        self, column: float, row: float, channels: range, revolution: Revolution
    ) -> RevolutionBoxes:
        left, top, right, bottom = self.boxes.corners.T
        contains_point = (
            ((column - left) % len(revolution.columns) <= right - left)
            & (top <= row)
            & (row <= bottom)
        )
        return self[
            contains_point & (self.channel >= channels.start) & (self.channel < channels.stop)
        ]


class TiledInference:
    """Analyses sectors while the wheel rotates, which minimises the latency after it stops.

    A model trained on vendor images instead receives each channel's full B-scan at the end.
    """

    def __init__(self, revolution: Revolution, detector: Detector) -> None:
        self._revolution, self._detector = revolution, detector
        self._pending_core_starts = (
            [] if len(revolution.samples) else list(range(0, len(revolution.columns), CORE_COLUMNS))
        )
        self._detections: list[RevolutionBoxes] = []
        self.image_count = 0

    def analyse_ready_sectors(self) -> None:
        """Analyse the sectors that have been fully received. Raises EngineError."""
        scanned_columns = self._revolution.revolution_count * len(self._revolution.columns)
        for core_start in [
            core_start
            for core_start in self._pending_core_starts
            if core_start > 0 and core_start + CORE_COLUMNS + MARGIN_COLUMNS < scanned_columns
        ]:
            if self._revolution.get_received_mask(core_start - MARGIN_COLUMNS, WIDTH).all():
                self._analyse_sector(core_start)

    def analyse_remaining_sectors(self) -> None:
        """Analyse all pending sectors, including incomplete ones. Raises EngineError."""
        for core_start in list(self._pending_core_starts):
            self._analyse_sector(core_start)
        if len(self._revolution.samples) and self._revolution.received_mask.any():
            self._analyse_full_b_scans()

    @property
    def detections(self) -> RevolutionBoxes:
        return RevolutionBoxes.concatenate(self._detections)

    def _analyse_sector(self, core_start: int) -> None:
        self._pending_core_starts.remove(core_start)
        revolution, first_column = self._revolution, core_start - MARGIN_COLUMNS
        if not revolution.get_received_mask(first_column, WIDTH).any():
            return
        for top_row in get_tile_top_rows(revolution.columns.shape[2]):
            tiles = list(revolution.render_sector(first_column, top_row))
            score_fraction = self._detector.postprocessing.wheel_min_score_fraction
            boxes_by_channel = self._detector.detect_boxes(
                tiles, score_fraction * self._detector.threshold
            )
            self.image_count += len(tiles)
            for channel, boxes in enumerate(boxes_by_channel):
                if len(boxes):
                    left, _, right, _ = boxes.corners.T
                    in_core = abs(left + right - WIDTH) <= CORE_COLUMNS + 2 * CORE_OVERLAP_COLUMNS
                    boxes = boxes[in_core | (right - left > 2 * MARGIN_COLUMNS)]
                    self._add_detections(
                        boxes, channel, boxes.corners + np.array([first_column, top_row] * 2)
                    )

    def _analyse_full_b_scans(self) -> None:
        revolution, spec = self._revolution, self._detector.spec
        b_scans, is_folded = (
            convert_columns_to_images(revolution.samples),
            spec.rendering == "folded",
        )
        boxes_by_channel = self._detector.detect_boxes(
            [fold_b_scan(b_scan, spec.shape) if is_folded else b_scan for b_scan in b_scans]
        )
        self.image_count += len(b_scans)
        for channel, boxes in enumerate(boxes_by_channel):
            corners = (
                unfold_boxes(boxes.corners, b_scans[0], spec.shape) if is_folded else boxes.corners
            )
            corners = corners * (
                (1 / revolution.steps_per_column, revolution.profile.sample_mm / revolution.row_mm)
                * 2
            )
            water_mm = revolution.water_path_mm[
                corners[:, 0].astype(int) % len(revolution.columns), channel
            ]
            corners[:, 1::2] += (
                revolution.profile.start_mm - water_mm[:, None]
            ) / revolution.row_mm
            self._add_detections(boxes, channel, corners)

    def _add_detections(self, boxes: Boxes, channel: int, corners: Floats) -> None:
        self._detections.append(
            RevolutionBoxes(replace(boxes, corners=corners), np.full(len(boxes), channel))
        )
