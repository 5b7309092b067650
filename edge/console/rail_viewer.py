"""Data for the rail B-scan viewer, and findings created from a manually drawn box."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from edge.console.recorded_rail import RecordedRun
from edge.console.request_models import MissedRequest
from edge.core.array_types import Floats
from edge.core.errors import InputError
from edge.core.events import (
    DetectionImage,
    Finding,
    Indication,
    Landmark,
    RailFinding,
    RunStarted,
    Stretch,
)
from edge.core.messages import Echoes
from edge.core.rail_classes import FLAWS, HEAD_FLAWS, PENDING_MARK
from edge.core.run_config import RunConfig
from edge.journal.reader import JournalReader
from edge.journal.runs import compute_run_coverage
from edge.link.profile import HEAD_DEPTH_MM, RailProfile
from edge.rail.bscan import projection
from edge.rail.bscan.back_wall_tracker import mask_base_echoes
from edge.rail.bscan.projection import Points, Projector
from edge.rail.bscan.spike_filter import remove_spikes
from edge.rail.bscan.windows import BEAM_RANGE_MM
from edge.rail.candidates import classify_severity
from edge.rail.position.chainage import Chainage

MAX_VIEW_LENGTH_MM = 60_000.0
VIEW_COLUMN_COUNT, DEPTH_STEP_MM = 1500, 1.0  # only the strongest echo in each cell is sent
MAX_BOX_LENGTH_MM = projection.WINDOW_MM / 2
BOX_MARGIN_PX = 4  # around the marked echoes
_LOCATION_KEYS = ("id", "class", "rail", "stretch", "position_mm")
_OUTLINE_KEYS = (*_LOCATION_KEYS, "event", "depth_mm", "extent_mm", "text", "by")


def _read_span_echoes(
    run: RecordedRun, profile: RailProfile, stretch: int, rail: int, span_mm: tuple[float, float]
) -> Echoes | None:
    rear_mm, front_mm = profile.offset_range_mm
    echoes = run.read_echoes(
        stretch, rail, span_mm[0] - front_mm - BEAM_RANGE_MM, span_mm[1] - rear_mm + BEAM_RANGE_MM
    )
    matches_profile = echoes and echoes.channel.max(initial=0) < len(profile.channels)
    return echoes if matches_profile else None


def _compute_true_depth_mm(points: Points, profile: RailProfile) -> Floats:
    """Return each echo's depth, with the reflections of head beams folded back into the head."""
    in_head = np.array([channel.role.startswith("head") for channel in profile.channels])[
        points.channel
    ]
    folded_mm = HEAD_DEPTH_MM - abs(points.depth_mm % (2 * HEAD_DEPTH_MM) - HEAD_DEPTH_MM)
    return np.where(in_head, folded_mm, points.depth_mm)


def read_echoes_between(
    run: RecordedRun, stretch: int, rail: int, from_mm: float, to_mm: float
) -> dict[str, Any]:
    if not 0 < to_mm - from_mm <= MAX_VIEW_LENGTH_MM:
        raise InputError(
            f"to_mm - from_mm is {to_mm - from_mm:g}; "
            f"expected more than 0 and at most {MAX_VIEW_LENGTH_MM:g}"
        )
    if not isinstance(profile := run.profile, RailProfile):
        return {"recorded": False}
    body: dict[str, Any] = {"recorded": True, "x_mm": [], "depth_mm": [], "db": [], "probe": []}
    if (echoes := _read_span_echoes(run, profile, stretch, rail, (from_mm, to_mm))) is None:
        return body
    points = Projector(profile)(echoes)
    points = points[(points.x_mm >= from_mm) & (points.x_mm <= to_mm)]
    points = points[np.argsort(-points.amplitude_db, kind="stable")]
    depth_mm = _compute_true_depth_mm(points, profile)
    column = ((points.x_mm - from_mm) / (to_mm - from_mm) * VIEW_COLUMN_COUNT).astype(np.int64)
    cell_keys = (column * 4096 + (depth_mm / DEPTH_STEP_MM).astype(np.int64)) * 64 + points.channel
    retained_indices = np.sort(np.unique(cell_keys, return_index=True)[1])[
        ::-1
    ]  # the strongest is drawn last
    columns = {
        "x_mm": points.x_mm,
        "depth_mm": depth_mm,
        "db": points.amplitude_db,
        "probe": points.channel,
    }
    return body | {
        name: values[retained_indices].round().astype(int).tolist()
        for name, values in columns.items()
    }


def create_run_outline(journal: JournalReader, run_started: RunStarted) -> dict[str, Any]:
    """Return a run's landmarks, findings, coverage and chainage anchors, without its echoes."""
    run = run_started.run
    events: list[Landmark | Finding] = [
        *journal.get_run_events(run, Landmark),
        *journal.get_run_findings(run),
    ]
    promoted_ids = {getattr(event, "raises", None) for event in events}
    event_dicts = [
        event.to_dict()
        for event in events
        if event.id not in promoted_ids and event.class_ != PENDING_MARK
    ]
    anchors = [*journal.get_run_events(run, Stretch), *journal.get_km_posts(run)]
    return {
        "things": [
            {key: event_dict[key] for key in _OUTLINE_KEYS if key in event_dict}
            for event_dict in event_dicts
        ],
        "coverage": compute_run_coverage(journal, run_started).to_dicts(),
        "anchors": [event.to_dict() for event in anchors],
        "classes": FLAWS,
    }


def _select_longest_pass(echoes: Echoes, step_mm: float) -> Echoes:
    """Return the longest pass in units of 100 mm, or the latest of equally long passes.

    Echoes accumulate in the detector's input image, so each position must be counted only once.
    """
    half_steps = np.round(echoes.position_mm / step_mm * 2)
    reversals = np.flatnonzero(np.diff(np.sign(deltas := np.diff(half_steps))[deltas != 0]))
    if not len(reversals):
        return echoes
    boundaries = [0, *(np.flatnonzero(deltas)[reversals + 1]), len(half_steps)]
    passes = [echoes.slice_steps(start, stop) for start, stop in pairwise(boundaries)]
    return max(reversed(passes), key=lambda single_pass: np.ptp(single_pass.position_mm) // 100)


def create_manual_finding(
    journal: JournalReader, run_started: RunStarted, run: RecordedRun, request_body: MissedRequest
) -> RailFinding:
    """Create a finding with the detector's input image and a box around the marked echoes."""
    (from_mm, to_mm), (top_mm, bottom_mm) = (
        sorted(request_body.along),
        sorted(request_body.depth_mm),
    )
    if request_body.class_ not in FLAWS or to_mm - from_mm > MAX_BOX_LENGTH_MM:
        raise InputError(
            f"choose a class of flaw, and box {MAX_BOX_LENGTH_MM:g} mm of rail at most"
        )
    profile, left_mm = run.profile, (from_mm + to_mm - projection.WINDOW_MM) / 2
    if not isinstance(profile, RailProfile):
        raise InputError("this run's recording is gone")
    echoes = _read_span_echoes(
        run,
        profile,
        request_body.stretch,
        request_body.rail,
        (left_mm, left_mm + projection.WINDOW_MM),
    )
    if echoes is None:
        raise InputError("nothing was recorded there")
    echoes = _select_longest_pass(echoes, profile.step_mm)
    points = Projector(profile)(echoes)
    back_wall_mask = mask_base_echoes(points, profile.normal_channel_index, profile.rail_height_mm)
    points = remove_spikes(points, back_wall_mask, np.sort(echoes.position_mm)).points
    depth_mm, in_head = _compute_true_depth_mm(points, profile), points.row < projection.HEAD_ROWS
    in_box = (points.x_mm >= from_mm) & (points.x_mm <= to_mm) & (points.row >= 0)
    in_box &= (depth_mm >= top_mm) & (depth_mm <= bottom_mm)
    in_box &= ~mask_base_echoes(points, profile.normal_channel_index, profile.rail_height_mm)
    in_class_strip = in_box & (in_head == (request_body.class_ in HEAD_FLAWS))
    if not len(box_points := points[in_class_strip if in_class_strip.any() else in_box]):
        raise InputError("no echo lies in that box")
    columns = projection.compute_columns(box_points.x_mm, left_mm)
    box = np.add(
        (columns.min(), box_points.row.min(), columns.max() + 1, box_points.row.max() + 1),
        np.repeat((-BOX_MARGIN_PX, BOX_MARGIN_PX), 2),
    )
    finding = Indication(
        run=run_started.run,
        class_=request_body.class_,
        score=1,
        severity=classify_severity(
            request_body.class_, int(np.count_nonzero(box_points.amplitude_db >= 0))
        ),
        depth_mm=round(float(np.median(_compute_true_depth_mm(box_points, profile))), 1),
        by="person",
        bundle=run_started.bundle,
        amplitude_db=float(box_points.amplitude_db.max()) if profile.graded else None,
        extent_mm=round(float(box[2] - box[0]) * projection.COLUMN_MM),
        rail=request_body.rail,
        position_mm=round(float(box_points.x_mm.min() + box_points.x_mm.max()) / 2, 1),
        evidence=DetectionImage(projection.render_b_scan(points, left_mm), tuple(box.tolist())),
    )
    chainage = Chainage(RunConfig.from_run_metadata(run_started.about))
    for event in (*run.stretches, *journal.get_km_posts(run_started.run)):
        chainage.add_event(event)
    stretch = min(request_body.stretch, max(len(run.stretches), 1))
    return chainage.locate_point(finding, stretch)
