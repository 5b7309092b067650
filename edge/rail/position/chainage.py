"""Map a run's encoder positions to chainages on the line."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TypeVar

from edge.core.events import Event, Landmark, PointEvent, Stretch, TrackEvent, Untested
from edge.core.run_config import RunConfig

T = TypeVar("T", bound=TrackEvent)
P = TypeVar("P", bound=PointEvent)
POST_MARGIN_MM = 2000.0  # rail this far behind a post is still being analysed when it is marked


@dataclass(frozen=True)
class TrackLocation:
    chainage_m: float | None
    unsure: bool


class Chainage:
    """A position map built only from a run's events, so that the live run and its report agree.

    Chainage is counted from the start of a stretch, and after each post from that post.
    """

    def __init__(self, plan: RunConfig) -> None:
        self.plan = plan
        self.stretches: list[Stretch] = []
        self._posts: dict[int, list[Landmark]] = defaultdict(list)

    def add_event(self, event: Event) -> None:
        if isinstance(event, Stretch):
            self.stretches.append(event)
        elif isinstance(event, Landmark) and event.post:
            self._posts[event.stretch or 1].append(event)

    def get_stretch(self, pass_: int) -> int:
        """Return the stretch of `pass_`, which is always 1 in a run of flawd 0.1."""
        return max(1, bisect(self.stretches, pass_, key=lambda stretch: stretch.pass_ or 1))

    def get_anchors(self, stretch: int, position_mm: float) -> list[PointEvent]:
        """Return the stretch's start and the posts up to `position_mm`, in order of entry."""
        if not self.stretches:
            return []
        start = self.stretches[stretch - 1]
        low_mm, high_mm = sorted((start.position_mm, position_mm))
        low_mm, high_mm = low_mm - POST_MARGIN_MM, high_mm + POST_MARGIN_MM
        return [
            start,
            *(post for post in self._posts[stretch] if low_mm <= post.position_mm <= high_mm),
        ]

    def locate_from_anchor(self, anchor: PointEvent, position_mm: float) -> TrackLocation:
        if anchor.chainage_m is None:
            return TrackLocation(None, bool(anchor.unsure))
        distance_m = (position_mm - anchor.position_mm) / 1000
        if self.plan.direction == "down":
            distance_m = -distance_m
        return TrackLocation(round(anchor.chainage_m + distance_m, 3), bool(anchor.unsure))

    def locate_position(self, stretch: int, position_mm: float) -> TrackLocation:
        anchors = self.get_anchors(stretch, position_mm)
        return (
            self.locate_from_anchor(anchors[-1], position_mm)
            if anchors
            else TrackLocation(None, False)
        )

    def add_track_fields(self, event: T, stretch: int) -> T:
        plan = self.plan
        side = plan.get_rail_side(event.rail)
        return replace(event, line=plan.line, track=plan.track, side=side, stretch=stretch)

    def locate_point(self, event: P, stretch: int) -> P:
        location = self.locate_position(stretch, event.position_mm)
        event = replace(event, chainage_m=location.chainage_m, unsure=location.unsure or None)
        return self.add_track_fields(event, stretch)

    def locate_span(self, event: Untested, stretch: int) -> Untested:
        start, end = (
            self.locate_position(stretch, event.from_mm),
            self.locate_position(stretch, event.to_mm),
        )
        event = replace(
            event,
            from_chainage_m=start.chainage_m,
            to_chainage_m=end.chainage_m,
            unsure=start.unsure or end.unsure or None,
        )
        return self.add_track_fields(event, stretch)
