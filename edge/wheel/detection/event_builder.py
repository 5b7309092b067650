"""Conversion of a revolution's decisions to events."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from edge.core.events import DetectionImage, Event, Explained, Merged, WheelAlarm, generate_id
from edge.core.run_config import Side
from edge.wheel.bscan.rendering import (
    FULL_SCALE_LEVEL,
    HEIGHT,
    PLATE_HOLE,
    WIDTH,
    get_tile_top_rows,
)
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.decision import FlawGroup
from edge.wheel.detection.revolution_analyzer import RevolutionAnalysis
from edge.wheel.parameters import DEFAULT_PARAMETERS, WheelParameters
from edge.wheel.quality.gain_calibration import Calibration
from edge.wheel.recipe import Recipe

BOX_PADDING_COLUMNS, BOX_PADDING_ROWS = 3, 3  # padding around an echo in its detection image


@dataclass(frozen=True)
class WheelJob:
    recipe: Recipe
    number: int | None = None
    wheel: str | None = None
    reference: bool = False
    id: str = field(default_factory=generate_id)
    calibration: Calibration | None = None
    wheelset: str | None = None
    side: Side | None = None
    datum_deg: float | None = None  # from the wheel's datum mark to its first A-scan
    parameters: WheelParameters = DEFAULT_PARAMETERS

    def compute_angle_deg(self, position_mm: float, revolution: Revolution) -> float:
        return (
            round((position_mm / revolution.length_mm * 360 + (self.datum_deg or 0)) % 360, 1) % 360
        )


def _compute_span_mm(flaw: FlawGroup, circumference_mm: float) -> tuple[float, float]:
    """Return the start and end of a flaw's segments, each of which touches an earlier one."""
    start_mm, end_mm = flaw.segments[0].echo.from_mm, flaw.segments[0].echo.to_mm
    for echo in (segment.echo for segment in flaw.segments[1:]):
        unwrap_offset_mm = (
            round(((start_mm + end_mm) / 2 - echo.centre_mm) / circumference_mm) * circumference_mm
        )
        start_mm, end_mm = (
            min(start_mm, echo.from_mm + unwrap_offset_mm),
            max(end_mm, echo.to_mm + unwrap_offset_mm),
        )
    return start_mm, min(end_mm, start_mm + circumference_mm)


def _render_detection_image(flaw: FlawGroup, revolution: Revolution) -> DetectionImage:
    echo = flaw.segments[0].echo
    left, right = echo.from_mm / revolution.column_mm, echo.to_mm / revolution.column_mm
    first_column = (
        round((left + right - WIDTH) / 2) if right - left < WIDTH else echo.column - WIDTH // 2
    )
    top_row = min(
        get_tile_top_rows(revolution.columns.shape[2]),
        key=lambda row: abs(row + HEIGHT / 2 - echo.rows[0]),
    )
    corners = np.array(
        [left - first_column, echo.rows[0] - top_row, right - first_column, echo.rows[1] - top_row]
    )
    box = (corners + np.outer((-1, 1), (BOX_PADDING_COLUMNS, BOX_PADDING_ROWS)).ravel()).clip(
        0, (WIDTH, HEIGHT) * 2
    )
    image = revolution.render_sector(first_column, top_row, slice(echo.channel, echo.channel + 1))[
        0
    ]
    return DetectionImage(image, tuple(box.tolist()))


def create_alarm(
    flaw: FlawGroup, revolution: Revolution, job: WheelJob, bundle: str, trained_on: str
) -> WheelAlarm:
    strongest, echoes = flaw.segments[0], [segment.echo for segment in flaw.segments]
    start_mm, end_mm = _compute_span_mm(flaw, revolution.length_mm)
    channels = sorted({channel for echo in echoes for channel in echo.channels})
    lateral_positions_mm = [
        revolution.profile.compute_across_mm(channel, strongest.echo.depth_mm)
        for channel in channels
    ]
    return WheelAlarm(
        id=flaw.event_id,
        run=job.id,
        escalates=flaw.escalated_event_id,
        class_=strongest.class_name,
        score=round(strongest.score, 3),
        severity=flaw.severity,
        depth_mm=round(strongest.echo.depth_mm, 1),
        by=strongest.source,
        bundle=bundle,
        trained_on=trained_on,
        amplitude_db=flaw.amplitude_db,
        extent_mm=round(end_mm - start_mm),
        angle_deg=job.compute_angle_deg((start_mm + end_mm) / 2, revolution),
        zone=revolution.recipe.get_zone(strongest.echo.depth_mm),
        channels=tuple(channels),
        wheel=job.wheel,
        length_mm=round(end_mm - start_mm),
        shallowest_mm=round(min(echo.shallowest_mm for echo in echoes), 1),
        deepest_mm=round(max(echo.deepest_mm for echo in echoes), 1),
        across_mm=round((min(lateral_positions_mm) + max(lateral_positions_mm)) / 2, 1),
        width_mm=round(max(lateral_positions_mm) - min(lateral_positions_mm), 1),
        screen_percent=round(100 * strongest.echo.peak_level / FULL_SCALE_LEVEL),
        evidence=_render_detection_image(flaw, revolution),
    )


def create_suppression_events(
    analysis: RevolutionAnalysis, revolution: Revolution, job: WheelJob
) -> list[Event]:
    events: list[Event] = [
        (Merged if decision.outcome == "merged" else Explained)(
            run=job.id,
            class_=decision.candidate.class_name if decision.outcome == "merged" else PLATE_HOLE,
            reason=decision.reason,
            score=round(decision.candidate.score, 3),
            depth_mm=round(decision.candidate.echo.depth_mm, 1),
            angle_deg=job.compute_angle_deg(decision.candidate.echo.centre_mm, revolution),
        )
        for decision in analysis.decisions
        if decision.outcome in ("merged", "explained")
    ]
    revolution_wide_echoes = {
        "back_wall": (job.recipe.back_wall_mm, "the recipe's back wall, and all behind it"),
        "burst": (
            0 if analysis.burst_column_count else None,
            f"interference in {analysis.burst_column_count} columns",
        ),
    }
    return events + [
        Explained(run=job.id, class_=name, reason=reason, score=1, depth_mm=depth_mm, angle_deg=0)
        for name, (depth_mm, reason) in revolution_wide_echoes.items()
        if depth_mm is not None
    ]
