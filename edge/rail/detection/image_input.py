"""Analyse B-scans that arrive as rendered images, consecutive along the rail."""

from __future__ import annotations

import numpy as np

from edge.core.array_types import Pixels
from edge.core.boxes import Boxes
from edge.core.errors import InputError
from edge.core.events import Event, Travel
from edge.core.image_codec import cv2
from edge.core.model_spec import ModelSpec
from edge.core.protocols import Detector
from edge.link.profile import RailProfile
from edge.rail.bscan import projection
from edge.rail.candidates import Candidate, classify_severity
from edge.rail.detection.decision import Proposals, ReportedFlaws, decide_outcomes
from edge.rail.detection.event_builder import ImageContext, build_events
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, ImageInputParameters, RailParameters


def check_readable(pixels: Pixels, spec: ModelSpec, source: object) -> None:
    if spec.rendering == "rail-1" and pixels.shape[:2] != (projection.HEIGHT, projection.WIDTH):
        raise InputError(
            f"{source}: image is {pixels.shape[1]} x {pixels.shape[0]} pixels; expected "
            f"{projection.WIDTH} x {projection.HEIGHT}, because this bundle was trained on flawd's "
            "own rendering. A vendor's image needs a bundle trained on such images"
        )


def get_image_length_mm(spec: ModelSpec, profile: RailProfile) -> float:
    return projection.WINDOW_MM if spec.rendering == "rail-1" else profile.picture_length_mm


def has_back_wall(
    pixels: Pixels, parameters: ImageInputParameters = DEFAULT_RAIL_PARAMETERS.image_input
) -> bool:
    """Return whether a solid or dotted line crosses most of the lower image, above its border."""
    lower_region = pixels[
        int(parameters.back_wall_min_depth_fraction * len(pixels)) : -parameters.border_px
    ].astype(np.int16)
    if not lower_region.size:
        return False
    background = np.median(lower_region[::4, ::4], (0, 1)).astype(np.int16)
    foreground = (
        (abs(lower_region - background) > parameters.min_contrast_levels).any(2).astype(np.float32)
    )
    width_px, height_px = parameters.line_kernel_px
    fill_fraction = cv2.blur(
        cv2.dilate(foreground, np.ones((height_px, 1), np.uint8)), (width_px, 1)
    )
    return bool(
        (fill_fraction >= parameters.min_line_fill_fraction).any(0).mean()
        >= parameters.min_back_wall_fraction
    )


def _create_candidates(
    boxes: Boxes,
    pixels: Pixels,
    left_mm: float,
    spec: ModelSpec,
    profile: RailProfile,
    parameters: ImageInputParameters,
) -> list[Candidate]:
    row_count, column_count, _ = pixels.shape
    column_mm, candidates = get_image_length_mm(spec, profile) / column_count, []
    for (left, top, right, bottom), score, label in zip(
        boxes.corners.tolist(), boxes.score.tolist(), boxes.label.tolist(), strict=True
    ):
        class_name, row = spec.classes[label], (top + bottom) / 2
        vendor_depth_mm = row / row_count * profile.picture_depth_mm
        candidates.append(
            Candidate(
                class_name=class_name,
                source="network",
                score=score,
                severity=classify_severity(class_name, None),
                from_mm=left_mm + left * column_mm,
                to_mm=left_mm + right * column_mm,
                top_row=top,
                bottom_row=bottom,
                depth_mm=projection.get_row_depth_mm(row)
                if spec.rendering == "rail-1"
                else vendor_depth_mm,
                is_fragment=left < parameters.edge_fraction * column_count,
            )
        )
    return candidates


def analyse_image(
    name: str,
    pixels: Pixels,
    boxes: Boxes,
    travel: Travel,
    detector: Detector,
    profile: RailProfile,
    reported: ReportedFlaws,
    parameters: RailParameters,
) -> list[Event]:
    candidates = _create_candidates(
        boxes, pixels, travel.from_mm, detector.spec, profile, parameters.image_input
    )
    proposals = Proposals(
        pass_=travel.pass_,
        threshold=detector.threshold,
        parameters=parameters.decision,
        flaws=[
            candidate
            for candidate in candidates
            if candidate.class_name not in detector.spec.landmarks
        ],
        landmarks=[
            candidate for candidate in candidates if candidate.class_name in detector.spec.landmarks
        ],
    )
    context = ImageContext(
        rail=0,
        pass_=travel.pass_,
        pixels=pixels,
        left_mm=travel.from_mm,
        column_mm=(travel.to_mm - travel.from_mm) / pixels.shape[1],
        image_name=name,
    )
    return [
        event
        for decision in decide_outcomes(proposals, reported)
        for event in build_events(decision, context, detector)
    ]
