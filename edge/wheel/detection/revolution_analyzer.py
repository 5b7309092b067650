"""Analysis of a finished revolution: signal checks, amplitude gate, sizing and decisions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.events import Untested, VerdictReason
from edge.core.protocols import Detector
from edge.wheel.bscan.rendering import BLOCK_COLUMNS
from edge.wheel.bscan.revolution import Revolution, RevolutionFaultReason
from edge.wheel.detection import interference_filter
from edge.wheel.detection.amplitude_gate import find_clusters
from edge.wheel.detection.candidates import create_candidate
from edge.wheel.detection.decision import Decision, decide_outcomes
from edge.wheel.detection.plate_holes import HolePattern, find_hole_pattern
from edge.wheel.detection.sizing import Echo, measure_echoes
from edge.wheel.detection.tiled_inference import RevolutionBoxes
from edge.wheel.parameters import GainParameters
from edge.wheel.quality import back_wall_monitor, signal_checks
from edge.wheel.quality.gain_calibration import Calibration, convert_fsh_to_db
from edge.wheel.quality.noise_floor import NoiseFloor, estimate_noise_floor, find_saturated_channels


@dataclass(frozen=True)
class RevolutionAnalysis:
    decisions: list[Decision]
    untested: list[tuple[RevolutionFaultReason, Untested]]
    inconclusive_reasons: list[VerdictReason]  # in addition to `untested`
    noise_floor: NoiseFloor
    hole_pattern: HolePattern
    burst_column_count: int
    inspected_depth_mm: float


def _compute_shadow_mask(revolution: Revolution, echoes: list[Echo]) -> Flags:
    """Return the [columns, channels] where these echoes may shadow the back wall."""
    shadow_mask = np.zeros(revolution.columns.shape[:2], bool)
    margin_mm = revolution.parameters.back_wall.shadow_margin_mm
    for echo in echoes:
        first_column = round((echo.from_mm - margin_mm) / revolution.column_mm)
        column_count = round((echo.length_mm + 2 * margin_mm) / revolution.column_mm)
        margin_channels = 1 + len(echo.channels) // 2
        channels = slice(
            max(0, echo.channels.start - margin_channels), echo.channels.stop + margin_channels
        )
        shadow_mask[revolution.get_wrapped_columns(first_column, column_count), channels] = True
    return shadow_mask


def _check_depth_range(revolution: Revolution, max_depth_mm: float) -> list[VerdictReason]:
    """Return a reason if the A-scans do not cover the required depth.

    The required depth is the recipe's `depth_mm`. It defaults to the rim's depth, limited to the
    part of the range that is certain to lie in steel.
    """
    recipe, profile = revolution.recipe, revolution.profile
    if profile.start_mm > recipe.dead_zone_mm:
        return [
            VerdictReason(
                "instrument", f"its A-scans begin {profile.start_mm:.0f} mm under the surface"
            )
        ]
    range_mm = profile.range_mm * min(map(profile.get_vertical_component, range(profile.channels)))
    in_steel_mm = revolution.parameters.revolution.min_steel_range_fraction * range_mm
    default_depth_mm = min(recipe.back_wall_mm or recipe.zones_mm[-1], in_steel_mm)
    if 0 < max_depth_mm < (required_depth_mm := recipe.depth_mm or default_depth_mm):
        return [
            VerdictReason(
                "instrument",
                f"its A-scans end {max_depth_mm:.0f} mm deep, short of {required_depth_mm:.0f}",
            )
        ]
    return []


def _detect_gain_drop(drop_db: Floats, usable_mask: Flags, parameters: GainParameters) -> Flags:
    """Return the [blocks, channels] whose gain drop exceeds its limit."""
    common_db = np.median(drop_db * usable_mask, 1, keepdims=True)
    exceeds_limit: Flags = (common_db >= parameters.max_common_drop_db) | (
        drop_db - common_db.clip(0) >= parameters.max_channel_drop_db
    )
    return exceeds_limit


def _check_diameter_and_holes(
    revolution: Revolution, hole_pattern: HolePattern
) -> list[VerdictReason]:
    parameters = revolution.parameters.revolution
    if not revolution.is_complete:
        return []
    recipe = revolution.recipe
    wear_fraction = min(parameters.max_wear_fraction, 0.5 / max(recipe.plate_holes, 1))
    min_length_mm = revolution.length_mm * (1 - wear_fraction)
    max_length_mm = revolution.length_mm + parameters.max_unscanned_mm
    if (
        hole_pattern.circumference_mm
        and not min_length_mm <= hole_pattern.circumference_mm <= max_length_mm
    ):
        measurement = f"its holes show {hole_pattern.circumference_mm / np.pi:.0f} mm"
        return [VerdictReason("diameter", f"{measurement}, and not {recipe.diameter_mm:g}")]
    if not hole_pattern.circumference_mm and not signal_checks.is_revolution_closed(revolution):
        return [
            VerdictReason(
                "diameter", f"it turned on past {recipe.diameter_mm:g} mm, over new steel"
            )
        ]
    if recipe.expects_holes and len(hole_pattern.holes) < recipe.plate_holes:
        return [
            VerdictReason(
                "holes", f"{len(hole_pattern.holes)} of {recipe.plate_holes} plate holes were seen"
            )
        ]
    return []


def analyse_revolution(
    revolution: Revolution,
    detections: RevolutionBoxes,
    detector: Detector,
    calibration: Calibration | None,
    stated_gain_db: float | None,
) -> RevolutionAnalysis:
    signal_quality = signal_checks.check_signal_quality(revolution)
    noise_floor = estimate_noise_floor(
        revolution, signal_quality.usable_mask, calibration.median_levels if calibration else None
    )
    bursts = interference_filter.remove_interference(revolution, noise_floor)
    drop_db = calibration.estimate_gain_drop_db(revolution, stated_gain_db) if calibration else None

    def compute_amplitude_db(echo: Echo) -> float:
        if calibration is None or drop_db is None:
            return convert_fsh_to_db(echo.peak_level, revolution.recipe.reference_percent)
        block_drop_db = drop_db[echo.column % len(revolution.columns) // BLOCK_COLUMNS]
        compensation_db = block_drop_db * (
            block_drop_db >= revolution.parameters.gain.min_compensated_drop_db
        )
        return max(
            calibration.compute_amplitude_db(level, echo.depth_mm, channel)
            + float(compensation_db[channel])
            for channel, level in zip(echo.channels, echo.channel_peak_levels, strict=True)
        )

    clusters = find_clusters(
        revolution, noise_floor, detections, detector.threshold, signal_quality.usable_mask
    )
    candidates = [
        create_candidate(
            echo,
            compute_amplitude_db(echo),
            revolution,
            detections,
            detector.spec,
            detector.threshold,
        )
        for cluster in clusters
        for echo in measure_echoes(cluster, revolution, noise_floor)
    ]
    candidates.sort(key=lambda candidate: -candidate.amplitude_db)
    max_depth_mm = noise_floor.compute_max_depth_mm(revolution)
    inconclusive_reasons = _check_depth_range(revolution, max_depth_mm)
    max_count = revolution.parameters.amplitude_gate.max_cluster_count
    if max(len(clusters), len(candidates)) > max_count:
        inconclusive_reasons.append(VerdictReason("noise", f"it has more than {max_count} echoes"))
    candidates = candidates[:max_count]
    hole_pattern = find_hole_pattern(
        candidates, revolution, noise_floor.ceiling_levels, bool(signal_quality.usable_mask.all())
    )

    rejectable = [
        candidate
        for candidate in candidates
        if revolution.recipe.should_reject(candidate.amplitude_db)
    ]
    shadow_mask = _compute_shadow_mask(
        revolution, [candidate.echo for candidate in (*hole_pattern.holes, *rejectable)]
    )
    extra_faults: dict[RevolutionFaultReason, Flags] = {
        "noise": find_saturated_channels(revolution, noise_floor)[None],
        "back_wall": back_wall_monitor.detect_back_wall_loss(
            revolution, noise_floor.back_wall_echoes, shadow_mask
        ),
    }
    if calibration and drop_db is not None:
        extra_faults["noise"] = extra_faults["noise"] | calibration.find_noisy_channels(
            revolution, noise_floor
        )
        extra_faults["gain"] = _detect_gain_drop(
            drop_db, signal_quality.usable_mask, revolution.parameters.gain
        )
    extra_faults = {
        reason: blocks & signal_quality.usable_mask for reason, blocks in extra_faults.items()
    }
    return RevolutionAnalysis(
        decisions=decide_outcomes(
            candidates,
            hole_pattern,
            revolution.length_mm,
            bursts.is_residual_echo,
            revolution.parameters.merging,
        ),
        untested=signal_checks.find_untested_intervals(revolution, signal_quality, extra_faults),
        inconclusive_reasons=inconclusive_reasons
        + _check_diameter_and_holes(revolution, hole_pattern),
        noise_floor=noise_floor,
        hole_pattern=hole_pattern,
        burst_column_count=bursts.column_count,
        inspected_depth_mm=min(max_depth_mm, revolution.recipe.back_wall_mm or max_depth_mm),
    )
