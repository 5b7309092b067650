"""Isolates the defect register, which runs before the journal write, from the alarm path."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from edge.core.events import Event, RunStarted
from edge.core.faults import Fault, FaultCode
from edge.core.protocols import EventEnricher

log = logging.getLogger(__name__)


class GuardedRegister:
    """Turns an exception in the register into `fault`, which lasts until the next run begins."""

    def __init__(self, register: EventEnricher) -> None:
        self._register = register
        self.fault: Fault | None = None

    def enrich_events(self, events: Sequence[Event]) -> list[Event]:
        """Return the register's output for `events`, or `events` unchanged if it raises."""
        try:
            enriched_events = self._register(events)
        except Exception as error:
            self._record_failure(error)
            return list(events)
        if any(isinstance(event, RunStarted) for event in events):
            self.fault = None
        return enriched_events

    def resume_run(self, run_id: str) -> None:
        try:
            self._register.resume_run(run_id)
        except Exception as error:
            self._record_failure(error)

    def _record_failure(self, error: Exception) -> None:
        log.error("the register failed; this run is not matched with known defects", exc_info=error)
        self.fault = Fault(FaultCode.REGISTER, type(error).__name__)
