"""Writes events to the journal first, and then delivers them to the outputs."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from edge.core.errors import InputError, format_error
from edge.core.events import Event, Travel
from edge.core.faults import Fault
from edge.core.protocols import Listener
from edge.core.status import OutputStatus, Status
from edge.daemon.settings import Settings
from edge.daemon.thread_supervisor import ThreadSupervisor
from edge.journal.reader import JournalReader, open_journal
from edge.journal.schema import is_corruption_error
from edge.journal.writer import BacklogTransfer, JournalWriter
from edge.outputs.outbox import Outbox

T = TypeVar("T")
STATE_KEY = "outputs"
ORPHANED_BACKLOG_MESSAGE = "no output has this name now: add it again, or one with a new name"
HEARTBEAT_DIVISOR = 2  # Outputs get every second heartbeat, and every change of state.
FLUSH_TIMEOUT_S = 2.0
log = logging.getLogger(__name__)


def assign_orphaned_backlogs(
    pending_outputs: set[str], previous_types: Mapping[str, str], current_types: Mapping[str, str]
) -> dict[str, BacklogTransfer]:
    """Map each removed output with a backlog to the outputs that take the backlog over.

    `previous_types` and `current_types` map output names to types. The targets are the added
    outputs of the same type, or else all added outputs. If none was added, the backlog remains.
    """
    added_outputs = [name for name in current_types if name not in previous_types]
    transfers = {}
    for former_output in pending_outputs - current_types.keys():
        if same_type_outputs := [
            name
            for name in added_outputs
            if current_types[name] == previous_types.get(former_output)
        ]:
            transfers[former_output] = BacklogTransfer(same_type_outputs, is_rename=True)
        elif added_outputs:
            transfers[former_output] = BacklogTransfer(added_outputs, is_rename=False)
    return transfers


class Publisher:
    """Owns the journal writer and the outboxes. Only the pipeline thread calls it."""

    def __init__(
        self, settings: Settings, listeners: Sequence[Listener], threads: ThreadSupervisor
    ) -> None:
        self._output_types = {output.name: output.type for output in settings.outputs}
        self._listeners = listeners
        self._outboxes = [
            Outbox(output.name, settings.box, output.open(settings.box), self._fetch_message_body)
            for output in settings.outputs
        ]
        self._orphaned_statuses: dict[str, OutputStatus] = {}
        self._live_only_outputs = [
            name for name, output_type in self._output_types.items() if output_type == "serial"
        ]
        self._journal = JournalWriter(
            settings.journal, list(self._output_types), self._live_only_outputs
        )
        self._is_backlog_restored = bool(self.query_journal(self._restore_backlog))
        self._previous_state: str | None = None
        for outbox in self._outboxes:
            threads.start(f"output {outbox.name}", outbox.run)

    def query_journal(self, query: Callable[[JournalReader], T]) -> T | None:
        """Return the result of `query`, or None if the journal is unreadable.

        A corrupt journal is replaced, and the query is retried once.
        """
        for is_last_attempt in (False, True):
            try:
                with open_journal(self._journal.path) as journal:
                    return query(journal)
            except InputError as error:
                log.error("%s", format_error(error))
                if is_last_attempt or not is_corruption_error(error.__cause__):
                    break
                self._journal.mark_corrupted(error.__cause__ or error)
                self._journal.commit({})
        return None

    def _restore_backlog(self, journal: JournalReader) -> bool:
        try:
            previous_types = dict(json.loads(journal.load_state()[STATE_KEY]))
        # By default an output is named after its type.
        except (KeyError, ValueError, TypeError):
            previous_types = {name: name for name in journal.get_output_names(pending_only=False)}
        pending_outputs = journal.get_output_names(pending_only=True)
        transfers = assign_orphaned_backlogs(pending_outputs, previous_types, self._output_types)
        for former_output in pending_outputs - self._output_types.keys() - transfers.keys():
            if pending_count := journal.count_orphaned_deliveries(
                former_output, list(self._output_types)
            ):
                self._orphaned_statuses[former_output] = OutputStatus(
                    pending_count, 0, ORPHANED_BACKLOG_MESSAGE
                )
        for outbox in self._outboxes:
            former_outputs = [
                former_output
                for former_output, transfer in transfers.items()
                if outbox.name in transfer.target_outputs
            ]
            outbox.restore_backlog(journal.get_pending_messages([outbox.name, *former_outputs]))
        self._journal.transfer_backlogs(transfers)
        return True

    def _fetch_message_body(self, seq: int) -> dict[str, Any] | None:
        """Load the body of event `seq`. Called from an outbox thread."""
        previous_fault = self._journal.corruption_fault
        try:
            with open_journal(self._journal.path) as journal:
                return journal.get_pending_message_body(seq)
        except InputError as error:
            if (
                is_corruption_error(error.__cause__)
                and self._journal.corruption_fault is previous_fault
            ):
                self._journal.mark_corrupted(error.__cause__ or error)
            raise

    def publish_events(self, events: Sequence[Event], commit: Callable[[], None]) -> None:
        """Journal and deliver `events`. Travel events alone are committed at the next heartbeat."""
        messages = self._journal.add_events(events)
        if any(event.is_journalled and not isinstance(event, Travel) for event in events):
            commit()
        if messages:
            for outbox in self._outboxes:
                outbox.post_messages(
                    message
                    for message in messages
                    if message.should_deliver(outbox.name in self._live_only_outputs)
                )
        for listener in self._listeners:
            listener.on_events_recorded(events)

    def commit_state(self, state: Mapping[str, str]) -> bool:
        """Commit `state` and all events so far, and return whether they are on disk."""
        for outbox in self._outboxes:
            while outbox.delivered_ids:
                self._journal.mark_delivered(outbox.name, outbox.delivered_ids.popleft())
        output_state = (
            {STATE_KEY: json.dumps(self._output_types)} if self._is_backlog_restored else {}
        )
        self._journal.commit({**state, **output_state})
        if self._journal.fault:
            return False
        if not self._is_backlog_restored:  # The journal was unreadable at startup.
            self._is_backlog_restored = bool(self.query_journal(self._restore_backlog))
        return True

    def publish_heartbeat(self, status: Status) -> None:
        if status.beat % HEARTBEAT_DIVISOR == 0 or status.state != self._previous_state:
            for outbox in self._outboxes:
                outbox.publish_heartbeat(status)
        self._previous_state = status.state
        for listener in self._listeners:
            listener.publish_heartbeat(status)

    def get_faults(self) -> list[Fault]:
        return [fault for fault in (self._journal.fault, self._journal.corruption_fault) if fault]

    def get_output_statuses(self) -> dict[str, OutputStatus]:
        return {
            outbox.name: outbox.get_status() for outbox in self._outboxes
        } | self._orphaned_statuses

    def stop_outputs(self) -> None:
        deadline_s = time.monotonic() + FLUSH_TIMEOUT_S + 0.5
        for outbox in self._outboxes:
            outbox.stop(FLUSH_TIMEOUT_S)
        for outbox in self._outboxes:
            outbox.closed.wait(max(0, deadline_s - time.monotonic()))

    def close(self) -> None:
        self._journal.close()
