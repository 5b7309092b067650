"""The definition of when two findings on one wheel are the same flaw."""

from __future__ import annotations

from edge.core.events import WheelAlarm, WheelIndication

WheelFinding = WheelAlarm | WheelIndication
MAX_ANGLE_DIFFERENCE_DEG = 3.0
MAX_OFFSET_MM = 6.0  # in depth, or across the tread
TREAD_MM_PER_DEG = 8.0  # on a typical wheel


def get_angle_difference_deg(first: WheelFinding, second: WheelFinding) -> float:
    return abs((first.angle_deg - second.angle_deg + 180) % 360 - 180)


def is_same_angle(first: WheelFinding, second: WheelFinding) -> bool:
    max_length_mm = max(first.extent_mm or 0, second.extent_mm or 0)
    tolerance_deg = MAX_ANGLE_DIFFERENCE_DEG + max_length_mm / 2 / TREAD_MM_PER_DEG
    return get_angle_difference_deg(first, second) <= tolerance_deg


def is_same_section_position(
    current: WheelFinding, previous: WheelFinding, cut_mm: float = 0
) -> bool:
    """Return whether depth and lateral position agree, after reprofiling by up to `cut_mm`."""
    min_depth_mm = previous.depth_mm - cut_mm - MAX_OFFSET_MM
    if not min_depth_mm <= current.depth_mm <= previous.depth_mm + MAX_OFFSET_MM:
        return False
    return bool(set(current.channels) & set(previous.channels)) or _is_adjacent(current, previous)


def _is_adjacent(first: WheelFinding, second: WheelFinding) -> bool:
    if not (isinstance(first, WheelAlarm) and isinstance(second, WheelAlarm)):
        return False
    if first.across_mm is None or second.across_mm is None:
        return False
    return abs(first.across_mm - second.across_mm) <= MAX_OFFSET_MM


def is_same_flaw(first: WheelFinding, second: WheelFinding) -> bool:
    """Return whether findings from two analyses of one revolution are the same flaw."""
    return is_same_angle(first, second) and is_same_section_position(first, second)
