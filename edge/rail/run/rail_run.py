"""One open run: steps or images in, located events out. Each stage has its own module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from edge.core.array_types import Pixels
from edge.core.events import Event, RunEnded, Travel, UntestedReason
from edge.core.messages import Echoes, GnssFix, ImageFrame, Mark
from edge.core.protocols import Detector
from edge.core.run_config import RunConfig
from edge.link.profile import RailProfile
from edge.rail.bscan.windows import Window
from edge.rail.detection.defect_codes import DefectCodes
from edge.rail.detection.event_builder import restore_reported_flaws
from edge.rail.detection.window_analyzer import WindowAnalysis
from edge.rail.parameters import RailParameters
from edge.rail.position.locator import PositionedFix
from edge.rail.position.odometry import EncoderReading, Odometry
from edge.rail.position.stale_data import StallDetector
from edge.rail.quality.coverage_warnings import UntestedWarnings
from edge.rail.run.event_locator import EventLocator
from edge.rail.run.image_processor import ImageProcessor
from edge.rail.run.probe_monitor import ProbeMonitor
from edge.rail.run.reference_run import ReferenceRun
from edge.rail.run.state import RunState
from edge.rail.run.window_processor import WindowProcessor
from edge.rail.run.window_queue import WindowQueue


class RailRun:
    """Input only queues windows and events. `process_pending` analyses them as one batch."""

    def __init__(
        self,
        profile: RailProfile,
        sweep_mm: tuple[float, float],
        detector: Detector,
        parameters: RailParameters,
        plan: RunConfig,
        state: RunState,
        history: Sequence[Event] = (),
        previous_reading: EncoderReading | None = None,
        codes: Mapping[str, DefectCodes] | None = None,
    ) -> None:
        """`history` has the run's journalled events, if it is resumed after a restart.
        `previous_reading` is the encoder's last reading before this run.
        """
        self._detector, self.plan, self.state = detector, plan, state
        self._parameters = parameters.odometry
        self._locator = EventLocator(plan, history, codes or {})
        self._chainage, self._reported = self._locator.chainage, restore_reported_flaws(history)
        self.odometry = Odometry(
            profile, sweep_mm, self._chainage, state, parameters.odometry, previous_reading
        )
        self.probes = ProbeMonitor(profile, state.probes, parameters)
        self._stall_detectors: dict[int, StallDetector] = defaultdict(
            lambda: StallDetector(parameters.stale_data)
        )
        self._queue, self._warnings = WindowQueue(profile, parameters), UntestedWarnings(sweep_mm)
        self._windows = WindowProcessor(profile, detector, self.probes)
        self._images = ImageProcessor(
            profile, detector, state, self.odometry, self._reported, parameters
        )
        self._reference_run: ReferenceRun | None = None
        if plan.reflectors:
            self._reference_run = ReferenceRun(plan.reflectors, profile, self.probes)
            self._reference_run.record_events(history)

    @property
    def pending_count(self) -> int:
        return self._queue.pending_count

    @property
    def window_count(self) -> int:
        return self._windows.window_count + self._images.image_count

    def resume_odometry(self) -> None:
        self._queue.add_items(self.odometry.resume_tracking(self.state.analysed_mm))

    def add_echoes(
        self, echoes: Echoes, session: int | None, skip_reason: UntestedReason | None
    ) -> None:
        """Queue `echoes`. With `skip_reason`, they are not analysed and their rail is untested."""
        for segment, is_stalled in self._stall_detectors[echoes.rail].split_at_stalls(echoes):
            self._queue.add_items(self.odometry.track_steps(segment, session, skip_reason))
            if is_stalled:
                self._report_stall("the echoes changed while the encoder stood")

    def add_image(self, file: ImageFrame, untested_reason: UntestedReason | None) -> None:
        self._queue.add_items(self._images.process_image(file, untested_reason))

    def add_mark(self, mark: Mark) -> list[Event]:
        """Add `mark`. Raise InputError, without changing any state, if it is invalid."""
        self._queue.add_items([self.odometry.add_mark(mark)])
        return self.process_pending()

    def add_gnss_fix(self, fix: GnssFix, is_link_up: bool) -> None:
        """Record `fix`. GNSS movement while frames arrive without steps is an encoder stall."""
        if (position_mm := self.state.head_mm) is None:
            return
        fixes = self._locator.fixes
        if fixes and fixes[-1].position_mm == position_mm:
            distance_m = fixes[-1].fix.compute_distance_m(fix)
            if distance_m < self._parameters.gnss_stall_distance_m or not is_link_up:
                return
            self._report_stall(f"the trolley moved {distance_m:.0f} m by GNSS without a step")
        fixes.append(PositionedFix(self.odometry.stretch, position_mm, fix))

    def _report_stall(self, detail: str) -> None:
        self._queue.add_items(self.odometry.record_stall(detail))

    def report_silent_rails(self) -> None:
        """Warn of each rail that sends no frames. Coverage reports it only at the run's end."""
        for travel in self.odometry.find_silent_rails():
            if warning := self._warnings.create_silence_warning(travel, self.odometry.stretch):
                self._queue.add_items([warning])

    def interrupt_passes(self, reason: UntestedReason) -> None:
        self._queue.add_items(self.odometry.interrupt_passes(reason))

    def flush_pending(self) -> list[Event]:
        """Process partial windows and deferred warnings too, because no steps are arriving."""
        self._queue.add_partial_windows()
        events = self.process_pending()
        self._queue.add_items(self._warnings.flush())
        return events + self.process_pending()

    def finish_run(self, is_link_down: bool) -> list[Event]:
        if is_link_down or self.state.interrupted:
            self._queue.add_items(self.odometry.record_unknown_travel("lost_frames"))
        self.interrupt_passes("lost_frames")
        events = self.flush_pending()
        if self._reference_run:
            origin_mm, bundle_id = self.state.origin_mm or 0, self._detector.bundle_id
            self._queue.add_items([self._reference_run.evaluate_check(origin_mm, bundle_id)])
        self._queue.add_items([RunEnded()])
        return events + self.process_pending()

    def process_pending(self) -> list[Event]:
        """Analyse the queued windows, and return their events in order with the queued ones."""
        items = self._queue.take_pending()
        windows = [item for item in items if isinstance(item, Window)]
        boxes = iter(self._windows.detect_boxes(windows))
        events: list[Event] = []
        for item in items:
            if isinstance(item, Window):
                reported = self._reported[self._chainage.get_stretch(item.pass_), item.rail]
                analysis = self._windows.analyse_window(item, next(boxes), reported)
            else:
                analysis = WindowAnalysis([item, *self._find_invalidated_travel(item)])
            for event in self._add_warnings(analysis.events):
                events += self._locator.add_location(event, analysis)
        events = [replace(event, run=self.state.id) for event in events]
        if self._reference_run:
            self._reference_run.record_events(events)
        return events

    def _find_invalidated_travel(self, event: Event) -> list[Travel]:
        if isinstance(event, Travel) and not event.reason and self._queue.has_steps(event.rail):
            return self.probes.get_health(event.rail).process_travel(event)
        return []

    def _add_warnings(self, events: Iterable[Event]) -> Iterator[Event]:
        """Follow each travel with the Untested events that are due."""
        for event in events:
            yield event
            if isinstance(event, Travel):
                yield from self._warnings.add_travel(event, self._chainage.get_stretch(event.pass_))

    def get_live_image(self, rail: int) -> Pixels | None:
        if self._queue.has_steps(rail):
            return self._queue.get_live_image(rail)
        return self._images.latest_image

    def serialize_state(self) -> str:
        """Return the run's state as JSON. Call this only when `pending_count` is 0."""
        for rail, last_step_mm in self.odometry.get_positions_mm().items():
            self.state.analysed_mm[rail] = self._queue.get_analysed_position_mm(rail, last_step_mm)
        return self.state.model_dump_json()
