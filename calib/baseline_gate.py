"""A conventional amplitude gate, the baseline for each evaluation metric."""

from __future__ import annotations

import numpy as np

from calib.simulators.wheel.wheel import SimulatedWheel
from edge.core.array_types import Floats, Pixels
from edge.core.boxes import Boxes
from edge.core.image_codec import cv2
from edge.core.messages import Echoes
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import HEAD_ROWS, RED, SECTION_ROW_MM, Projector
from edge.wheel.bscan.rendering import SATURATION_LEVEL
from edge.wheel.bscan.revolution import Revolution

MIN_CONSECUTIVE_STEPS = 3
MAX_BACK_WALL_GAP_MM = 15.0
ALARM_MERGE_DISTANCE_MM = 500.0
MIN_BACK_WALL_DEPTH_MM = 140.0
# The pixel values in a rail image of one echo at 0 dB, and of three.
SINGLE_ECHO_LEVEL, THREE_ECHOES_LEVEL = 64, 112
GATE_TO_NOISE_RATIO, MIN_ECHO_LENGTH_MM, BACK_WALL_MARGIN_MM = 2.0, 6.0, 5.0
# The threshold relative to a row's median, about 4 dB above the peak grain noise.
WHEEL_GATE_TO_MEDIAN_RATIO = 2.6


def find_gate_alarm_positions(echoes: Echoes, profile: RailProfile) -> Floats:
    """Return the positions with 3 consecutive steps at 0 dB, or 15 mm of back-wall loss."""
    points, step_count = Projector(profile)(echoes), len(echoes.position_mm)
    is_back_wall = (points.channel == profile.normal_channel_index) & (
        points.depth_mm > MIN_BACK_WALL_DEPTH_MM
    )
    above_evaluation_level = ~is_back_wall & (points.amplitude_db >= 0)
    is_triggered = np.zeros((step_count + MIN_CONSECUTIVE_STEPS, len(profile.channels)), bool)
    is_triggered[echoes.step[above_evaluation_level], points.channel[above_evaluation_level]] = True
    is_consecutive = above_evaluation_level & np.all(
        [
            is_triggered[echoes.step + step_offset, points.channel]
            for step_offset in range(MIN_CONSECUTIVE_STEPS)
        ],
        0,
    )
    back_wall_positions_mm = points.carriage_mm[is_back_wall]
    gaps_mm = back_wall_positions_mm[:-1][
        np.diff(back_wall_positions_mm) > MAX_BACK_WALL_GAP_MM + profile.step_mm
    ]
    return np.sort(
        np.r_[
            points.x_mm[is_consecutive],
            gaps_mm + profile.channels[profile.normal_channel_index].offset_mm,
        ]
    )


def is_rejected_by_gate(revolution: Revolution, wheel: SimulatedWheel) -> bool:
    """Return whether a gate, set as an inspector would set it, rejects the wheel.

    The gate follows the interface echo, and extends from the dead zone to just above the back wall,
    excluding the depth of the plate holes. Its threshold is 6 dB above the simulator's true peak
    grain noise at each depth and channel. An echo must be at least 6 mm long.
    """
    entry_mm = min(float(wheel.probe.water_path_mm.mean()), 2 * wheel.probe.pulse_half_width_mm)
    depth_mm = (np.arange(revolution.columns.shape[2]) + 0.5) * revolution.row_mm - entry_mm
    in_gate = (depth_mm > wheel.recipe.dead_zone_mm) & (
        depth_mm < wheel.max_depth_mm - BACK_WALL_MARGIN_MM
    )
    length_kernel = np.ones((round(MIN_ECHO_LENGTH_MM / revolution.column_mm), 1), np.uint8)
    for channel in range(wheel.profile.channels):
        noise_level = wheel.get_noise_level(channel, depth_mm - revolution.row_mm / 2)
        above_threshold = in_gate & (
            revolution.columns[:, channel]
            >= np.minimum(GATE_TO_NOISE_RATIO * noise_level, SATURATION_LEVEL)
        )
        for hole in (hole for hole in wheel.holes[:1] if hole.get_channel_snr_db(channel) > -6):
            above_threshold[:, (depth_mm > hole.depth_mm - 5) & (depth_mm < hole.depth_mm + 16)] = (
                False
            )
        if cv2.erode(above_threshold.view(np.uint8), length_kernel).any():
            return True
    return False


def detect_gate_boxes(image: Pixels) -> Boxes:
    """Apply the gate to a rendered image, and return a box for each region above its threshold."""
    if image.shape[2] == 1:
        grey = image[..., 0]
        above_threshold = is_strong = grey > WHEEL_GATE_TO_MEDIAN_RATIO * np.median(
            grey, 1, keepdims=True
        )
    else:
        planes = image.copy()
        planes[HEAD_ROWS + int(MIN_BACK_WALL_DEPTH_MM / SECTION_ROW_MM) :, :, RED] = 0
        energy = np.where(planes >= SINGLE_ECHO_LEVEL, planes, 0).astype(np.float32) ** 2
        above_threshold = (energy > 0).any(2)
        is_strong = (
            cv2.boxFilter(energy, -1, (5, 5), normalize=False).max(2) >= THREE_ECHOES_LEVEL**2
        )
    alarm_mask = cv2.dilate(
        (above_threshold & is_strong).astype(np.uint8), np.ones((11, 11), np.uint8)
    )
    left, top, width, height, _ = cv2.connectedComponentsWithStats(alarm_mask)[2][1:].T
    return Boxes.from_ground_truth(
        np.column_stack([left, top, left + width, top + height]), np.zeros(len(left))
    )
