"""Add track locations to a run's events: stretch, chainage, nearest landmark and GNSS fix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from edge.core.events import Event, Landmark, RailFinding, Sighting, Untested
from edge.core.run_config import RunConfig
from edge.rail.detection.defect_codes import DefectCodes, get_defect_code
from edge.rail.detection.window_analyzer import WindowAnalysis
from edge.rail.position.chainage import Chainage
from edge.rail.position.locator import LandmarkLocator


class EventLocator:
    def __init__(
        self, plan: RunConfig, history: Iterable[Event], codes: Mapping[str, DefectCodes]
    ) -> None:
        """`history` has the run's journalled events, if it is resumed after a restart."""
        self._codes = codes
        self.chainage, self._locator = Chainage(plan), LandmarkLocator(plan.direction)
        self.fixes = self._locator.fixes
        for event in history:
            self.chainage.add_event(event)
            self._locator.restore_event(event)

    def add_location(self, event: Event, analysis: WindowAnalysis) -> list[Event]:
        """Return `event` with its location, and any updates of earlier alarms' locations.

        `analysis` has the joints and welds around a finding, which also decide its defect code.
        A landmark that has been reported already gives no event.
        """
        chainage, locator = self.chainage, self._locator
        match event:
            case Untested():
                return [chainage.locate_span(event, event.stretch or 1)]
            case Landmark(pass_=None):  # a mark, which the odometry has located
                return [
                    event,
                    *locator.add_landmark(event),
                    *locator.update_chainages(event, chainage),
                ]
            case Landmark(pass_=int(pass_)):
                landmark = chainage.locate_point(event, chainage.get_stretch(pass_))
                if locator.is_known(landmark):
                    return []
                return [locator.add_gnss_fix(landmark), *locator.add_landmark(landmark)]
            case Sighting(pass_=int(pass_)):
                return [chainage.locate_point(event, chainage.get_stretch(pass_))]
            case RailFinding(pass_=int(pass_)):
                finding = chainage.locate_point(event, chainage.get_stretch(pass_))
                finding = locator.locate_finding(finding, analysis.joints_mm)
                return [
                    replace(finding, code=get_defect_code(finding, analysis.welds_mm, self._codes))
                ]
        return [event]
