"""Supervises the daemon's threads: reports a crash as a fault, and restarts the thread."""

from __future__ import annotations

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable

from edge.core.faults import Fault, FaultCode

RESTART_DELAY_S = 1.0
FAULT_DURATION_S = 30.0  # how long the fault persists after a thread is restarted
log = logging.getLogger(__name__)


class ThreadSupervisor:
    def __init__(self) -> None:
        # Maps each thread name to the exception type and the time at which its fault expires.
        self._failures: dict[str, tuple[str, float]] = {}
        self._previous_excepthook, threading.excepthook = (
            threading.excepthook,
            self._handle_uncaught_exception,
        )

    def start(self, name: str, target: Callable[[], object]) -> threading.Thread:
        def run_with_restarts() -> None:
            while True:
                try:
                    target()
                    return
                except Exception as error:
                    self._record_failure(name, error, FAULT_DURATION_S)
                    time.sleep(RESTART_DELAY_S)

        thread = threading.Thread(target=run_with_restarts, name=name, daemon=True)
        thread.start()
        return thread

    def _handle_uncaught_exception(self, hook_args: threading.ExceptHookArgs) -> None:
        """Record a permanent fault for a thread that cannot be restarted, such as MQTT's."""
        name = hook_args.thread.name if hook_args.thread else "unknown"
        self._record_failure(name, hook_args.exc_value or hook_args.exc_type(), math.inf)

    def _record_failure(self, name: str, error: BaseException, duration_s: float) -> None:
        """Record a crash without the exception's message, which may contain a URL with a secret."""
        error_name = type(error).__name__
        if self._failures.get(name, ("", 0))[1] < time.monotonic():
            stack_trace = "".join(traceback.format_tb(error.__traceback__))
            log.error("thread %s died of %s:\n%s", name, error_name, stack_trace)
        self._failures[name] = error_name, time.monotonic() + duration_s

    def get_faults(self) -> list[Fault]:
        return [
            Fault(FaultCode.THREAD_DIED, f"{name}, of {error_name}")
            for name, (error_name, expiry_s) in list(self._failures.items())
            if time.monotonic() < expiry_s
        ]

    def close(self) -> None:
        threading.excepthook = self._previous_excepthook
