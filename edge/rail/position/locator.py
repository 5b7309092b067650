"""Locate findings by their distance from the nearest joint or mark, and by GNSS fix."""

from __future__ import annotations

from bisect import bisect, insort
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from edge.core.events import Event, Landmark, LocationUpdated, RailAlarm, RailFinding
from edge.core.messages import GnssFix
from edge.core.rail_classes import JOINT, MARK
from edge.core.run_config import Direction
from edge.rail.position.chainage import Chainage

F = TypeVar("F", RailFinding, Landmark)
SAME_LANDMARK_MM = 150.0
MAX_FIX_DISTANCE_MM = 30_000.0
MAX_FIX_COUNT = 120
MAX_ALARM_COUNT = 50  # recent alarms, which a later and nearer landmark can update


@dataclass(frozen=True)
class PositionedFix:
    stretch: int
    position_mm: float
    fix: GnssFix


class LandmarkLocator:
    """Locates findings relative to landmarks in the same stretch."""

    def __init__(self, direction: Direction) -> None:
        self._direction = direction
        # By stretch, rail (None for a mark) and class, sorted by position.
        self._landmarks: dict[tuple[int, int | None, str], list[Landmark]] = defaultdict(list)
        self._alarms: deque[RailAlarm] = deque(maxlen=MAX_ALARM_COUNT)
        self.fixes: deque[PositionedFix] = deque(maxlen=MAX_FIX_COUNT)

    def restore_event(self, event: Event) -> None:
        """Replay one journalled event of the run after a restart."""
        if isinstance(event, Landmark):
            self.add_landmark(event)
        elif isinstance(event, RailAlarm):
            self._alarms.append(event)
        elif isinstance(event, LocationUpdated):
            for index, alarm in enumerate(list(self._alarms)):
                if alarm.id == event.of:
                    self._alarms[index] = alarm.apply_location_update(event)

    def _find_neighbours(
        self, stretch: int, rail: int | None, class_name: str, at_mm: float
    ) -> list[Landmark]:
        landmarks = self._landmarks[stretch, rail, class_name]
        index = bisect(landmarks, at_mm, key=lambda landmark: landmark.position_mm)
        return landmarks[max(0, index - 1) : index + 1]

    def is_known(self, landmark: Landmark) -> bool:
        """Return whether an overlapping window or an earlier pass has reported `landmark`."""
        at_mm = landmark.position_mm
        nearest = self._find_neighbours(
            landmark.stretch or 1, landmark.rail, landmark.class_, at_mm
        )
        return any(abs(known.position_mm - at_mm) < SAME_LANDMARK_MM for known in nearest)

    def add_landmark(self, landmark: Landmark) -> list[LocationUpdated]:
        """Add `landmark`, and return updates for the recent alarms to which it is the nearest."""
        landmarks = self._landmarks[landmark.stretch or 1, landmark.rail, landmark.class_]
        insort(landmarks, landmark, key=lambda other: other.position_mm)
        if landmark.class_ not in (JOINT, MARK):
            return []
        updates = []
        for index, alarm in enumerate(list(self._alarms)):
            if alarm.stretch != landmark.stretch or landmark.rail not in (None, alarm.rail):
                continue
            update = self._create_update(
                alarm, landmark.text or landmark.class_, landmark.position_mm
            )
            previous_mm = alarm.from_landmark_mm
            if (
                previous_mm is None
                or abs(update.from_landmark_mm) < abs(previous_mm) - SAME_LANDMARK_MM
            ):
                self._alarms[index] = replace(alarm, from_landmark_mm=update.from_landmark_mm)
                updates.append(update)
        return updates

    def update_chainages(self, post: Landmark, chainage: Chainage) -> list[LocationUpdated]:
        """Return updates for the recent alarms whose chainage `post` corrects."""
        updates = []
        for index, alarm in enumerate(list(self._alarms) if post.post else ()):
            relocated = chainage.locate_point(alarm, alarm.stretch or 1)
            if relocated.chainage_m != alarm.chainage_m:
                update = self._create_update(alarm, post.text or post.class_, post.position_mm)
                update = replace(update, chainage_m=relocated.chainage_m, unsure=relocated.unsure)
                self._alarms[index] = alarm.apply_location_update(update)
                updates.append(update)
        return updates

    def _create_update(
        self, finding: RailFinding, name: str, landmark_mm: float
    ) -> LocationUpdated:
        offset_mm = round(finding.position_mm - landmark_mm)
        is_ahead = offset_mm >= 0
        counts_up = is_ahead == (self._direction == "up")
        walk: Direction = "up" if counts_up else "down"
        return LocationUpdated(of=finding.id, landmark=name, from_landmark_mm=offset_mm, walk=walk)

    def add_gnss_fix(self, event: F) -> F:
        at_mm = event.position_mm
        fixes = [fix for fix in self.fixes if fix.stretch == (event.stretch or 1)]
        nearest = min(fixes, key=lambda fix: abs(fix.position_mm - at_mm), default=None)
        if nearest and abs(nearest.position_mm - at_mm) <= MAX_FIX_DISTANCE_MM:
            return replace(event, latitude=nearest.fix.latitude, longitude=nearest.fix.longitude)
        return event

    def locate_finding(
        self, finding: RailFinding, nearby_joints_mm: Sequence[float]
    ) -> RailFinding:
        stretch, at_mm = finding.stretch or 1, finding.position_mm
        landmarks = self._find_neighbours(stretch, finding.rail, JOINT, at_mm)
        landmarks += self._find_neighbours(stretch, None, MARK, at_mm)
        updates = [
            self._create_update(finding, landmark.text or landmark.class_, landmark.position_mm)
            for landmark in landmarks
        ]
        updates += [self._create_update(finding, JOINT, joint_mm) for joint_mm in nearby_joints_mm]
        if updates:
            finding = finding.apply_location_update(
                min(updates, key=lambda update: abs(update.from_landmark_mm))
            )
        finding = self.add_gnss_fix(finding)
        if isinstance(finding, RailAlarm):
            self._alarms.append(replace(finding, evidence=None))
        return finding
