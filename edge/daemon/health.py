"""Tracks the health of the link and of the inspection, on the pipeline thread."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from edge.core.errors import escape_unprintable
from edge.core.events import Alarm, Event, RunEnded, RunStarted, Travel, Verdict
from edge.core.faults import Fault, FaultCode
from edge.core.messages import (
    AScans,
    Echoes,
    FrameLoss,
    ImageFrame,
    Message,
    RecordingHeader,
    Session,
)
from edge.core.status import State
from edge.link.transports import LINK_TIMEOUT_S

STATIONARY_TIMEOUT_S = 0.3
SIGNAL_DURATION_S = 3.0  # how long the heartbeat shows an alarm or untested rail
SPEED_INTERVAL_S = 0.9
KMH_PER_MM_PER_S = 0.0036
log = logging.getLogger(__name__)


class HealthMonitor:
    """Derives faults and state from messages and events. All times are monotonic."""

    def __init__(self, get_lag_s: Callable[[], float]) -> None:
        self._get_lag_s = get_lag_s
        self.counts: Counter[str] = Counter()
        self.rails: dict[int, float] = {}  # time of the last frame for each rail of this run
        self.last_alarm: str | None = None
        self.speed_kmh = 0.0
        self._last_frame_s = self._last_motion_s = self._last_alarm_s = (
            self._last_untested_s
        ) = -math.inf
        self._untested_reason = self._frame_loss_reason = ""
        self._encoder_position_mm: float | None = None
        self._speed_sample_s = time.monotonic()
        self._speed_sample_mm: float | None = None
        self._logged_fault_codes: list[FaultCode] = []

    def record_messages(self, messages: Iterable[Message]) -> None:
        now_s = time.monotonic()
        for message in messages:
            if isinstance(message, FrameLoss):
                self.counts["losses"] += 1
                self._frame_loss_reason = message.reason
            elif not isinstance(message, Session | RecordingHeader):
                self._last_frame_s = now_s
            if isinstance(message, Echoes):
                self.rails[message.rail] = now_s
                if (position_mm := float(message.position_mm[-1])) != self._encoder_position_mm:
                    self._last_motion_s, self._encoder_position_mm = now_s, position_mm
            elif isinstance(message, AScans | ImageFrame):
                self._last_motion_s = now_s

    def record_events(self, events: Sequence[Event]) -> None:
        for event in events:
            self.counts[event.kind] += 1
            if isinstance(event, Alarm):
                self._last_alarm_s, self.last_alarm = time.monotonic(), event.id
                log.info("alarm %s: %s", event.id, escape_unprintable(event.class_))
            elif isinstance(event, RunStarted):
                self._last_untested_s = -math.inf
            elif isinstance(event, RunEnded):
                self.rails.clear()
            elif isinstance(event, Verdict):
                log.info("verdict %s: %s", event.id, event.verdict)
            elif isinstance(event, Travel) and event.reason:
                self._last_untested_s, self._untested_reason = time.monotonic(), event.reason

    @property
    def is_link_silent(self) -> bool:
        """Whether the link has timed out. The time that frames spend queued is excluded."""
        return time.monotonic() - self._get_lag_s() - self._last_frame_s > LINK_TIMEOUT_S

    @property
    def is_stationary(self) -> bool:
        return time.monotonic() - self._last_motion_s > STATIONARY_TIMEOUT_S

    def get_faults(self, link_error: str | None) -> list[Fault]:
        faults = []
        if self.is_link_silent:
            faults.append(
                Fault(FaultCode.NO_FRAMES, link_error or self._frame_loss_reason or "it is silent")
            )
        latest_s = max(self.rails.values(), default=0)
        silent_rails = [
            rail
            for rail, last_frame_s in self.rails.items()
            if latest_s - last_frame_s > LINK_TIMEOUT_S
        ]
        if silent_rails:
            faults.append(Fault(FaultCode.UNTESTED, f"no steps come from rail {silent_rails[0]}"))
        elif time.monotonic() - self._last_untested_s < SIGNAL_DURATION_S:
            faults.append(Fault(FaultCode.UNTESTED, self._untested_reason))
        return faults

    def measure_speed(self, position_mm: float | None) -> None:
        now_s, previous_mm = time.monotonic(), self._speed_sample_mm
        if (elapsed_s := now_s - self._speed_sample_s) > SPEED_INTERVAL_S:
            distance_mm = (
                0 if position_mm is None or previous_mm is None else position_mm - previous_mm
            )
            self.speed_kmh = abs(distance_mm) / elapsed_s * KMH_PER_MM_PER_S
            self._speed_sample_s, self._speed_sample_mm = now_s, position_mm

    def update_state(self, faults: Sequence[Fault]) -> State:
        """Return the state for the heartbeat, and log each change in the fault codes."""
        if (codes := [fault.code for fault in faults]) != self._logged_fault_codes:
            self._logged_fault_codes = codes
            if faults:
                log.error("%s", "; ".join(map(str, faults)))
            else:
                log.info("ready")
        if time.monotonic() - self._last_alarm_s < SIGNAL_DURATION_S:
            return "alarm"
        return "fault" if faults else "ready"
