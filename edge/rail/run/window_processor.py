"""Run the network over a batch of windows, and then analyse each window."""

from __future__ import annotations

from collections.abc import Sequence

from edge.core.boxes import Boxes
from edge.core.errors import EngineError
from edge.core.protocols import Detector
from edge.link.profile import RailProfile
from edge.rail.bscan.windows import Window
from edge.rail.detection.decision import ReportedFlaws
from edge.rail.detection.prefilter import detect_window_boxes
from edge.rail.detection.window_analyzer import WindowAnalyser, WindowAnalysis
from edge.rail.run.probe_monitor import ProbeMonitor


class WindowProcessor:
    """Quiet windows skip inference, except from an engine error until the next success."""

    def __init__(self, profile: RailProfile, detector: Detector, probes: ProbeMonitor) -> None:
        self._profile, self._detector, self._probes = profile, detector, probes
        self._engine_failed = False
        self.window_count = 0

    def detect_boxes(self, windows: Sequence[Window]) -> Sequence[Boxes | None]:
        """Return the boxes of each window, or None for each if the engine fails."""
        self.window_count += len(windows)
        try:
            boxes = detect_window_boxes(windows, self._detector, skip_quiet=not self._engine_failed)
        except EngineError:
            self._engine_failed = True
            return [None] * len(windows)
        if windows:
            self._engine_failed = False
        return boxes

    def analyse_window(
        self, window: Window, boxes: Boxes | None, reported: ReportedFlaws
    ) -> WindowAnalysis:
        health = self._probes.get_health(window.rail)
        analysis = WindowAnalyser(self._profile, self._detector, health)(window, boxes, reported)
        self._engine_failed |= analysis.engine_failed
        return analysis
