"""Set operations on intervals along one axis."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable

Interval = tuple[float, float]  # (start, end)
Intervals = list[Interval]  # sorted and disjoint


def merge_intervals(intervals: Iterable[Interval]) -> Intervals:
    merged: Intervals = []
    for low, high in sorted(intervals):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        elif low < high:
            merged.append((low, high))
    return merged


def subtract_intervals(intervals: Intervals, excluded: Intervals) -> Intervals:
    remaining: Intervals = []
    first_index = 0
    for start, high in intervals:
        low = start
        while first_index < len(excluded) and excluded[first_index][1] <= low:
            first_index += 1
        index = first_index
        while index < len(excluded) and excluded[index][0] < high:
            remaining.append((low, excluded[index][0]))
            low, index = excluded[index][1], index + 1
        remaining.append((low, high))
    return [(low, high) for low, high in remaining if low < high]


def intersect_intervals(intervals: Intervals, others: Intervals) -> Intervals:
    return subtract_intervals(intervals, subtract_intervals(intervals, others))


def find_overlapping_intervals(intervals: Intervals, low: float, high: float) -> Intervals:
    """Return the intervals that overlap the range from `low` to `high`."""
    first_index = bisect(intervals, low, key=lambda interval: interval[1])
    return intervals[
        first_index : bisect(intervals, high, lo=first_index, key=lambda interval: interval[0])
    ]


def contains_interval(intervals: Intervals, low: float, high: float) -> bool:
    return any(
        start <= low and high <= end
        for start, end in find_overlapping_intervals(intervals, low, high)
    )
