"""Correct the classes broken rail and hole crack where the echo geometry contradicts them."""

from __future__ import annotations

import numpy as np

from edge.core.rail_classes import BASE_CRACK, BROKEN_RAIL, HOLE_CRACKS, WEB_CRACK
from edge.rail.bscan.bolt_holes import find_bolt_holes
from edge.rail.bscan.projection import HEAD_ROWS, SECTION_ROW_MM
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate, measure_candidate


def _has_head_echoes(flaw: Candidate, window: Window) -> bool:
    parameters = window.parameters.reclassification
    flaw_points = window.points[flaw.mask_points(window.points)]
    return (
        len(flaw_points[(flaw_points.row < HEAD_ROWS) & (flaw_points.amplitude_db >= 0)])
        >= parameters.min_head_echo_count
    )


def _is_above_holes(flaw: Candidate, window: Window) -> bool:
    """Return whether the flaw has a line of 0° echoes above the bolt holes.

    The 0° probe detects a hole crack only where it is horizontal, which is below the hole's top.
    """
    parameters = window.parameters.reclassification
    points, normal_channel = window.points, window.back_wall.channel
    holes = find_bolt_holes(
        points, normal_channel, window.back_wall.height_mm, window.parameters.bolt_holes
    )
    if len(holes) < parameters.min_hole_count:
        return False
    flaw_points = points[
        flaw.mask_points(points) & (points.channel == normal_channel) & (points.amplitude_db >= 0)
    ]
    line_mm = flaw_points.x_mm[
        flaw_points.depth_mm < np.median(holes.top_mm) - parameters.min_height_above_holes_mm
    ]
    return (
        len(line_mm) >= parameters.min_line_echo_count
        and float(np.ptp(line_mm)) >= parameters.min_line_length_mm
    )


def reclassify_flaw(flaw: Candidate, window: Window) -> Candidate:
    """Return `flaw` with a corrected class, and the same position and score."""
    parameters = window.parameters.reclassification
    class_name, rows = flaw.class_name, (flaw.top_row, flaw.bottom_row)
    if class_name == BROKEN_RAIL and not _has_head_echoes(flaw, window):
        base_row = HEAD_ROWS + window.back_wall.height_mm / SECTION_ROW_MM
        class_name, rows = (
            BASE_CRACK,
            (base_row - parameters.base_margin_rows, base_row + parameters.base_margin_rows),
        )
    elif class_name in HOLE_CRACKS and _is_above_holes(flaw, window):
        class_name = WEB_CRACK
    else:
        return flaw
    return measure_candidate(
        class_name,
        flaw.source,
        flaw.score,
        (flaw.from_mm, flaw.to_mm),
        rows,
        window.points,
        window.parameters.decision,
    )
