"""Further inferences around a flaw: test-time augmentation, per-strip detection, look-ahead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

import numpy as np

from edge.core.protocols import Detector
from edge.core.rail_classes import BROKEN_RAIL, JOINT, WELD
from edge.rail.bscan.projection import COLUMN_MM, HEAD_ROWS, WINDOW_MM, render_b_scan
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate, create_candidates
from edge.rail.detection.score_adjustment import adjust_score, compute_odds


def rescore_with_shifts(
    window: Window, candidates: Sequence[Candidate], detector: Detector
) -> list[Candidate]:
    """Rescore marginal flaws by test-time augmentation with shifts along the rail.

    A marginal score depends on the alignment of the pixel grid. The network therefore runs again on
    grids that are anchored at the flaw's peak echo, and the geometric mean of the odds gives the
    new score.
    """
    low_mm, high_mm = window.core_mm
    max_odds = detector.postprocessing.rescoring_max_odds_ratio * compute_odds(detector.threshold)
    rescored = [
        _rescore_flaw(candidate, window, detector)
        if candidate.class_name not in detector.spec.landmarks
        and low_mm <= candidate.centre_mm <= high_mm
        and compute_odds(adjust_score(candidate, window, detector.postprocessing).score) < max_odds
        else candidate
        for candidate in candidates
    ]
    return filter_by_score(rescored, detector)


def _find_peak_position_mm(flaw: Candidate, window: Window) -> float:
    flaw_points = window.internal_points[flaw.mask_points(window.internal_points)]
    return (
        float(flaw_points.x_mm[flaw_points.amplitude_db.argmax()])
        if len(flaw_points)
        else flaw.centre_mm
    )


def _rescore_flaw(flaw: Candidate, window: Window, detector: Detector) -> Candidate:
    parameters = window.parameters.rescoring
    spec, peak_mm = detector.spec, _find_peak_position_mm(flaw, window)
    postprocessing = detector.postprocessing
    period_mm = postprocessing.rescoring_period_columns * COLUMN_MM
    shift_count = postprocessing.rescoring_shift_count
    shifts_mm = postprocessing.rescoring_shift_mm * (np.arange(shift_count) - (shift_count - 1) / 2)
    left_mm = peak_mm - period_mm * round((peak_mm - window.left_mm) / period_mm)
    shifted_windows = [
        replace(window, left_mm=left_mm + shift_mm) for shift_mm in shifts_mm.tolist()
    ]
    results = detector.detect_boxes(
        [shifted.image for shifted in shifted_windows], postprocessing.rescoring_min_score
    )
    scores = [
        max(
            (
                detection.score
                for detection in create_candidates(
                    boxes[boxes.label < len(spec.flaws)], spec, shifted
                )
                if abs(detection.centre_mm - flaw.centre_mm) <= parameters.match_distance_mm
                and detection.top_row < flaw.bottom_row
                and detection.bottom_row > flaw.top_row
            ),
            default=postprocessing.rescoring_min_score,
        )
        for boxes, shifted in zip(results, shifted_windows, strict=True)
    ]
    mean_odds = geometric_mean(map(compute_odds, scores))
    return replace(flaw, score=mean_odds / (1 + mean_odds))


def filter_by_score(candidates: Sequence[Candidate], detector: Detector) -> list[Candidate]:
    """Keep the candidates that reach the minimum score of an indication or a landmark."""
    postprocessing = detector.postprocessing
    min_score = postprocessing.indication_score_fraction * detector.threshold
    return [
        candidate
        for candidate in candidates
        if candidate.score >= min_score
        or (
            candidate.class_name in detector.spec.landmarks
            and candidate.score >= postprocessing.landmark_min_score
        )
    ]


def detect_per_strip(
    window: Window, candidates: Sequence[Candidate], detector: Detector
) -> list[Candidate]:
    """Detect in each strip with the other's echoes masked, and return the flaws if both have one.

    A flaw in the head and a flaw below it lower each other's scores, so this runs wherever both
    strips have echoes near a flaw.

    It does not run near a rail end, a weld or a broken rail, which span both strips.
    """
    parameters = window.parameters.rescoring
    spec, points = detector.spec, window.points
    full_height = [
        candidate
        for candidate in candidates
        if candidate.class_name in (JOINT, WELD)
        or (candidate.class_name == BROKEN_RAIL and candidate.score >= detector.threshold)
    ]
    flaws = [
        flaw
        for flaw in candidates
        if flaw.class_name not in spec.landmarks
        and all(
            flaw.get_gap_mm(candidate.from_mm, candidate.to_mm) > parameters.neighbourhood_mm
            for candidate in full_height
        )
    ]
    if not flaws:
        return []
    is_nearby = np.any(
        [flaw.mask_positions(points.x_mm, parameters.neighbourhood_mm) for flaw in flaws], 0
    )
    in_head = (points.row >= 0) & (points.row < HEAD_ROWS)
    head, section = (
        is_nearby & in_head,
        is_nearby & ~in_head & ~window.back_wall.mask_points(points),
    )
    is_strong = points.amplitude_db >= 0
    if (
        min(np.count_nonzero(strip & is_strong) for strip in (head, section))
        < parameters.min_strip_echo_count
    ):
        return []
    images = [render_b_scan(points[~hidden], window.left_mm) for hidden in (section, head)]
    head_flaws, section_flaws = (
        create_candidates(boxes, spec, window) for boxes in detector.detect_boxes(images)
    )

    def select_nearby_flaws(detections: list[Candidate]) -> list[Candidate]:
        return [
            candidate
            for candidate in detections
            if candidate.class_name not in spec.landmarks
            and any(
                flaw.get_gap_mm(candidate.centre_mm, candidate.centre_mm)
                <= parameters.neighbourhood_mm
                for flaw in flaws
            )
        ]

    head_flaws = [
        candidate
        for candidate in select_nearby_flaws(head_flaws)
        if candidate.bottom_row <= HEAD_ROWS + parameters.head_overlap_rows
    ]
    section_flaws = [
        candidate
        for candidate in select_nearby_flaws(section_flaws)
        if candidate.depth_mm > window.parameters.amplitude_gate.head_depth_mm
    ]
    return head_flaws + section_flaws if head_flaws and section_flaws else []


def find_joints_ahead(window: Window, flaw_mm: float, detector: Detector) -> list[float]:
    """Return the positions of the joints just beyond `flaw_mm`.

    An alarm cannot wait for the next window, but the probes have already crossed part of it.
    """
    parameters = window.parameters.rescoring
    left_mm = flaw_mm + window.sign * parameters.joint_look_ahead_mm - WINDOW_MM / 2
    (boxes,) = detector.detect_boxes([render_b_scan(window.points, left_mm)])
    joints_mm = [
        left_mm + (left + right) / 2 * COLUMN_MM
        for (left, _, right, _), label in zip(boxes.corners.tolist(), boxes.label, strict=True)
        if detector.spec.classes[label] == JOINT
    ]
    # At the edge of this image, a crack next to bolt holes can be mistaken for a rail end.
    return [
        joint_mm
        for joint_mm in joints_mm
        if window.sign * (joint_mm - flaw_mm) > parameters.neighbourhood_mm
    ]
