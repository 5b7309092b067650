"""Data for the wheel viewer, and indications created from a manually drawn box."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from edge.console.request_models import MissedRequest
from edge.core.errors import InputError
from edge.core.events import DetectionImage, RunStarted, WheelIndication
from edge.core.messages import AScans
from edge.files.reader import read_chunks
from edge.link.profile import WheelProfile
from edge.link.protocol import decode_stream
from edge.wheel.bscan.polar_map import HUB_RADIUS_FRACTION
from edge.wheel.bscan.rendering import FLAW_CLASSES, HEIGHT, WIDTH, get_tile_top_rows
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.recipe import Recipe

NEIGHBOUR_CHANNEL_COUNT = 2  # on each side
SECTOR_COLUMNS = 160


def rebuild_revolution(
    run_started: RunStarted, profile: WheelProfile, files: Sequence[Path]
) -> Revolution:
    """Rebuild a job's revolution from its recordings."""
    recipe_fields = {
        key: run_started.about[key]
        for key in ("diameter_mm", "back_wall_mm")
        if key in run_started.about
    }
    revolution = Revolution(profile, Recipe.model_validate(recipe_fields))
    revolution.datum_deg = run_started.about.get("datum_deg", 0)
    for message in decode_stream(chain.from_iterable(map(read_chunks, files))):
        if isinstance(message, AScans):
            revolution.add_scans(message)
        if revolution.is_complete or revolution.invalid_scan:
            break
    return revolution


def describe_scales(revolution: Revolution) -> dict[str, Any]:
    return {
        "recorded": True,
        "depth_mm": revolution.depth_mm,
        "channels": revolution.profile.channels,
        "hub_share": HUB_RADIUS_FRACTION,
        "turned": round(min(revolution.revolution_count, 1), 2),
        "classes": FLAW_CLASSES,
    }


def _convert_angle_to_column(revolution: Revolution, angle_deg: float) -> float:
    return (
        (angle_deg - revolution.datum_deg) % 360 / 360 * revolution.length_mm / revolution.column_mm
    )


def _convert_column_to_angle(revolution: Revolution, column: float) -> float:
    return column * revolution.column_mm / revolution.length_mm * 360 + revolution.datum_deg


def extract_sector(revolution: Revolution, angle_deg: float, channel: int) -> dict[str, Any]:
    """Return the A-scans of `channel` and its neighbours around `angle_deg`.

    `heights` is a base64 array of shape [channel, column, sample], with one A-scan per column.
    """
    channel_count = min(2 * NEIGHBOUR_CHANNEL_COUNT + 1, revolution.profile.channels)
    first_channel = int(
        np.clip(channel - NEIGHBOUR_CHANNEL_COUNT, 0, revolution.profile.channels - channel_count)
    )
    first_column = round(_convert_angle_to_column(revolution, angle_deg)) - SECTOR_COLUMNS // 2
    columns = revolution.columns[
        revolution.get_wrapped_columns(first_column, SECTOR_COLUMNS),
        first_channel : first_channel + channel_count,
    ]
    return {
        "first_channel": first_channel,
        "shape": [channel_count, SECTOR_COLUMNS, columns.shape[2]],
        "from_deg": _convert_column_to_angle(revolution, first_column),
        "to_deg": _convert_column_to_angle(revolution, first_column + SECTOR_COLUMNS),
        "depth_mm": revolution.depth_mm,
        "heights": base64.b64encode(columns.transpose(1, 0, 2).tobytes()).decode(),
    }


def create_manual_indication(
    run_started: RunStarted, revolution: Revolution, request_body: MissedRequest
) -> WheelIndication:
    (from_deg, to_deg), (top_mm, bottom_mm) = (
        sorted(request_body.along),
        sorted(request_body.depth_mm),
    )
    width_px = (to_deg - from_deg) / 360 * revolution.length_mm / revolution.column_mm
    is_valid_box = 0 < width_px <= WIDTH and 0 <= top_mm < min(bottom_mm, revolution.depth_mm)
    if (
        request_body.class_ not in FLAW_CLASSES
        or request_body.channel >= revolution.profile.channels
        or not is_valid_box
    ):
        raise InputError("choose a class of flaw, and draw a box within one channel's image")
    centre_deg, rows = (
        (from_deg + to_deg) / 2 % 360,
        np.divide((top_mm, bottom_mm), revolution.row_mm),
    )
    top_row = min(
        get_tile_top_rows(revolution.columns.shape[2]),
        key=lambda row: abs(row + HEIGHT / 2 - rows.mean()),
    )
    first_column = round(_convert_angle_to_column(revolution, centre_deg)) - WIDTH // 2
    box = np.array(
        [(WIDTH - width_px) / 2, rows[0] - top_row, (WIDTH + width_px) / 2, rows[1] - top_row]
    )
    image = revolution.render_sector(
        first_column, top_row, slice(request_body.channel, request_body.channel + 1)
    )[0]
    return WheelIndication(
        run=run_started.run,
        class_=request_body.class_,
        score=1,
        severity="medium",
        depth_mm=round((top_mm + bottom_mm) / 2, 1),
        by="person",
        bundle=run_started.bundle,
        extent_mm=round(width_px * revolution.column_mm),
        angle_deg=round(centre_deg, 1),
        channels=(request_body.channel,),
        wheel=run_started.about.get("wheel"),
        evidence=DetectionImage(image, tuple(box.clip(0, (WIDTH, HEIGHT) * 2).tolist())),
    )
