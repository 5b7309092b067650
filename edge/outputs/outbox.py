"""Delivery of journalled events to one output, with prioritisation and retries."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from edge.core.errors import InputError, format_error
from edge.core.protocols import Output
from edge.core.status import OutputStatus, Status
from edge.journal.outbox_message import CRITICAL_RANK, LAST_LIVE_RANK, OutboxMessage
from edge.outputs.backlog import Backlog

MAX_LIVE_AGE_S = 5.0  # up to this age, an alarm precedes all but the critical backlog
RETRY_INTERVAL_S = 0.5
MAX_RETRY_BACKOFF_COUNT = 256
log = logging.getLogger(__name__)

EventFetcher = Callable[[int], dict[str, Any] | None]  # maps a journal seq to the event's body


class RefusedError(OSError):
    """The receiver is reachable, but rejected this message. It may still accept others."""


class Outbox:
    """The delivery queue of one output. The pipeline posts to it, and its thread calls `run`."""

    def __init__(self, name: str, device_name: str, output: Output, fetch: EventFetcher) -> None:
        self.name = name
        self._device_name = device_name
        self._output = output
        self._fetch_event = fetch
        self._live_queues: list[deque[OutboxMessage]] = [deque() for _ in range(LAST_LIVE_RANK + 1)]
        self._backlog, self._refused = Backlog(), Backlog()
        self._in_flight: OutboxMessage | None = None
        self._status: Status | None = None
        self._condition = threading.Condition()
        self._stop_deadline_s, self._retry_at_s = math.inf, 0.0
        self._is_retrying = False  # the message in flight was refused before
        # Backoff, counted in other events that are sent before the next retry of a refused event.
        self._backoff_count = self._backoff_remaining = 0
        self._fault: str | None = None
        self.delivered_ids: deque[str] = deque()  # for the pipeline to record in the journal
        self.closed = threading.Event()

    def restore_backlog(self, messages: Iterable[OutboxMessage]) -> None:
        """Queue the undelivered messages from before a restart, ahead of the current backlog."""
        earlier = Backlog()
        for message in messages:
            earlier.push(message)
        with self._condition:
            self._backlog.prepend_backlog(earlier)
            self._condition.notify()

    def post_messages(self, messages: Iterable[OutboxMessage]) -> None:
        with self._condition:
            for message in messages:
                if message.rank <= LAST_LIVE_RANK:
                    self._live_queues[message.rank].append(message)
                else:
                    self._backlog.push(message)
            self._move_stale_to_backlog()
            self._condition.notify()

    def publish_heartbeat(self, status: Status) -> None:
        """Queue a heartbeat. Only the pipeline calls this, so heartbeats stop if it stalls."""
        with self._condition:
            self._status = status
            self._condition.notify()

    def _count_queued(self) -> int:
        return sum(map(len, self._live_queues)) + len(self._backlog) + len(self._refused)

    def get_status(self) -> OutputStatus:
        with self._condition:
            in_flight = [self._in_flight] if self._in_flight else []
            creation_times_s = [
                message.created_s
                for message in (*in_flight, *(queue[0] for queue in self._live_queues if queue))
            ]
            creation_times_s += (
                self._backlog.get_head_creation_times_s()
                + self._refused.get_head_creation_times_s()
            )
            waiting_count = self._count_queued() + len(in_flight)
        oldest_s = time.monotonic() - min(creation_times_s) if creation_times_s else 0
        return OutputStatus(waiting_count, round(oldest_s, 1), self._fault)

    def _move_stale_to_backlog(self) -> None:
        for queue in self._live_queues:
            while queue and time.monotonic() - queue[0].created_s > MAX_LIVE_AGE_S:
                self._backlog.push(queue.popleft())

    def _pop_next_message(self) -> OutboxMessage | None:
        self._move_stale_to_backlog()
        may_retry = time.monotonic() >= self._retry_at_s
        self._is_retrying = may_retry and self._should_retry_refused()
        if self._is_retrying:
            return self._refused.pop()
        if self._live_queues[CRITICAL_RANK]:
            return self._live_queues[CRITICAL_RANK].popleft()
        if may_retry and self._backlog.next_rank == CRITICAL_RANK:
            return self._backlog.pop()
        for queue in self._live_queues:
            if queue:
                return queue.popleft()
        return self._backlog.pop() if may_retry else None

    def _should_retry_refused(self) -> bool:
        """Return whether a refused event is next.

        Refused events keep their rank, but alternate with others to avoid head-of-line blocking.
        """
        if not len(self._refused) or self._live_queues[CRITICAL_RANK]:
            return False
        if any(self._live_queues):
            return self._backoff_remaining <= 0 and self._refused.next_rank == CRITICAL_RANK
        if not len(self._backlog):
            return True
        return self._backoff_remaining <= 0 and self._refused.next_rank <= self._backlog.next_rank

    def _update_backoff(self, others_were_delivered: bool) -> None:
        """Increase the backoff only if an event is refused again while others are accepted."""
        if not self._is_retrying:
            self._backoff_count, self._backoff_remaining = 1, 0
        elif others_were_delivered:
            self._backoff_count = self._backoff_remaining = min(
                4 * self._backoff_count, MAX_RETRY_BACKOFF_COUNT
            )
        else:
            self._backoff_remaining = 1

    def _is_done(self) -> bool:
        is_stopping = self._stop_deadline_s < math.inf
        return time.monotonic() > self._stop_deadline_s or (
            is_stopping and bool(self._fault or not self._count_queued())
        )

    def run(self) -> None:
        while not self._is_done():
            with self._condition:
                status, self._status = self._status, None
                self._in_flight = message = self._pop_next_message()
                if not (status or message):
                    self._condition.wait(RETRY_INTERVAL_S / 2)
                    continue
            try:
                if status:
                    self._output.publish_heartbeat(status)
                if message:
                    self._send_message(message)
            except Exception as error:
                self._handle_failure(message, error)
                if not isinstance(error, OSError | InputError):
                    raise
            else:
                self._in_flight = None
                self._backoff_remaining -= message is not None
                if message or not self._count_queued():
                    self._set_fault(None)
        self._output.close()
        self.closed.set()

    def _send_message(self, message: OutboxMessage) -> None:
        body = message.body or self._fetch_event(message.seq or 0)
        if body is None:
            return
        payload = body | {
            "age_s": round(time.monotonic() - message.created_s, 1),
            "box": self._device_name,
        }
        if message.seq is None:
            payload["unrecorded"] = True
        self._output.send(payload)
        self.delivered_ids.append(body["id"])

    def _handle_failure(self, message: OutboxMessage | None, error: Exception) -> None:
        """Requeue `message`: at the front if the link is down, and otherwise as a refused event."""
        # The message of an unexpected exception may contain a secret, so only its type is reported.
        is_expected = isinstance(error, OSError | InputError)
        others_were_delivered = self._fault is None
        self._set_fault(format_error(error) if is_expected else type(error).__name__)
        is_link_down = isinstance(error, OSError) and not isinstance(error, RefusedError)
        with self._condition:
            now_s = time.monotonic()
            if message and is_link_down:
                self._backlog.push_front(message)
            elif message:
                self._refused.push(message)
                self._update_backoff(others_were_delivered)
            self._in_flight, self._retry_at_s = None, now_s + RETRY_INTERVAL_S

    def _set_fault(self, fault: str | None) -> None:
        if bool(fault) != bool(self._fault):
            log.warning("output %s: %s", self.name, fault or "delivering again")
        self._fault = fault

    def stop(self, timeout_s: float) -> None:
        """Deliver the remaining events for at most `timeout_s`, or until the output fails."""
        with self._condition:
            self._stop_deadline_s = time.monotonic() + timeout_s
            self._condition.notify()
