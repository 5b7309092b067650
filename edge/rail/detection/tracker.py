"""Track the flaws reported on one rail, and associate new detections with them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from edge.core.events import Severity
from edge.core.rail_matching import (
    MAX_BACK_WALL_GAP_MM,
    FlawRegion,
    is_repeat_detection,
    is_same_kind,
)

MAX_OBSERVATION_COUNT = 16
BUCKET_MM = 2000.0


@dataclass(eq=False)
class TrackedFlaw:
    event_id: str  # the id of the alarm or indication that reported it last
    severity: Severity
    pass_: int  # the latest pass that detected it
    from_mm: float
    to_mm: float
    observations: list[FlawRegion] = field(default_factory=list)

    @property
    def class_name(self) -> str:
        return self.observations[0].class_name

    def is_same_flaw(self, region: FlawRegion) -> bool:
        return is_repeat_detection(region, self.observations, (self.from_mm, self.to_mm))

    def is_adjacent_to(self, region: FlawRegion, max_gap_mm: float) -> bool:
        return max(region.from_mm - self.to_mm, self.from_mm - region.to_mm) <= max_gap_mm


def _get_bucket_range(from_mm: float, to_mm: float) -> range:
    return range(int(from_mm // BUCKET_MM), int(to_mm // BUCKET_MM) + 1)


class FlawTracker:
    """A spatial index of the flaws on one rail in one stretch. Flaws are never removed."""

    def __init__(self) -> None:
        self._by_bucket: dict[int, list[TrackedFlaw]] = defaultdict(list)

    def find_nearby(self, region: FlawRegion) -> list[TrackedFlaw]:
        buckets = _get_bucket_range(
            region.from_mm - MAX_BACK_WALL_GAP_MM, region.to_mm + MAX_BACK_WALL_GAP_MM
        )
        flaws = (flaw for bucket in buckets for flaw in self._by_bucket.get(bucket, ()))
        return list(dict.fromkeys(flaws))

    def add_flaw(
        self, event_id: str, severity: Severity, region: FlawRegion, pass_: int
    ) -> TrackedFlaw:
        flaw = TrackedFlaw(event_id, severity, pass_, region.from_mm, region.to_mm)
        self.merge_observation(flaw, region, pass_)
        return flaw

    def merge_observation(self, flaw: TrackedFlaw, region: FlawRegion, pass_: int) -> None:
        flaw.pass_ = pass_
        flaw.from_mm = min(flaw.from_mm, region.from_mm)
        flaw.to_mm = max(flaw.to_mm, region.to_mm)
        has_same_kind = not flaw.observations or is_same_kind(region, flaw.observations[0])
        if has_same_kind and len(flaw.observations) < MAX_OBSERVATION_COUNT:
            flaw.observations.append(region)
        for bucket in _get_bucket_range(region.from_mm, region.to_mm):
            if flaw not in self._by_bucket[bucket]:
                self._by_bucket[bucket].append(flaw)
