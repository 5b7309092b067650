"""Merging of adjacent Travel events."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from edge.core.events import Travel

MERGE_LOOKBACK_ROWS = 8  # two rails, each with a few simultaneous reasons


def append_compacted_travels(travels: list[Travel], new_travels: Iterable[Travel]) -> None:
    """Append `new_travels` to `travels`, merging each into a recent row that it continues."""
    for travel in new_travels:
        for index in reversed(range(max(0, len(travels) - MERGE_LOOKBACK_ROWS), len(travels))):
            previous = travels[index]
            key = (previous.run, previous.rail, previous.pass_, previous.reason)
            is_adjacent = previous.from_mm <= travel.to_mm and travel.from_mm <= previous.to_mm
            if is_adjacent and key == (travel.run, travel.rail, travel.pass_, travel.reason):
                bounds_mm = min(previous.from_mm, travel.from_mm), max(previous.to_mm, travel.to_mm)
                travels[index] = replace(previous, from_mm=bounds_mm[0], to_mm=bounds_mm[1])
                break
        else:
            travels.append(travel)
