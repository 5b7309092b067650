"""The daemon's pipeline thread: link, inspection, journal, outputs."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from edge.core.errors import InputError, format_error
from edge.core.events import Alarm, Event, FileProcessed, RunEnded, RunStarted, SystemChanged
from edge.core.faults import Fault, FaultCode
from edge.core.messages import AScans, Command, Echoes, End, Message, RecordingHeader, Start
from edge.core.protocols import EventEnricher, Inspection, Listener, Source
from edge.core.status import Progress, Status
from edge.daemon import spool
from edge.daemon.engine_supervisor import EngineSupervisor
from edge.daemon.guarded_register import GuardedRegister
from edge.daemon.health import HealthMonitor
from edge.daemon.publisher import Publisher
from edge.daemon.receiver import Receiver
from edge.daemon.recordings import RecordingStore
from edge.daemon.settings import Settings
from edge.daemon.spool import Spool, Task
from edge.daemon.systemd import notify_systemd
from edge.daemon.thread_supervisor import ThreadSupervisor
from edge.files.directory_watcher import DirectoryWatcher
from edge.journal.reader import JournalReader
from edge.link.profile import serialize_profile
from edge.link.stream import open_stream

POLL_TIMEOUT_S = 0.05
HEARTBEAT_INTERVAL_S = 0.25
HANG_TIMEOUT_S = 1.5
DRAIN_TIMEOUT_S = 10.0  # At shutdown. The remaining backlog is analysed after the next start.
KMH_PER_M_PER_S = 3.6


class Daemon:
    def __init__(
        self,
        settings: Settings,
        engines: EngineSupervisor,
        inspection: Inspection,
        listeners: Sequence[Listener] = (),
        enricher: EventEnricher | None = None,
    ) -> None:
        self._register = GuardedRegister(enricher) if enricher else None
        self.settings, self.engines, self.inspection = settings, engines, inspection
        self.threads, self._listeners = ThreadSupervisor(), listeners
        self._health = HealthMonitor(lambda: self._spool.lag_s)
        self._publisher = Publisher(settings, listeners, self.threads)
        self._recordings = RecordingStore(
            settings.state / "recordings", settings.storage, self._create_recording_header
        )
        self._heartbeat_count, self._last_heartbeat_s, self._was_link_down = 0, 0.0, False
        self._loop_start_s = math.inf  # The servers start, and serve the status, before the loop.
        self._restore_fault: Fault | None = None
        self._recorded_faults: set[Fault] = set()
        saved_state = self._publisher.query_journal(JournalReader.load_state) or {}
        events = self._publisher.query_journal(self._restore_inspection) or []
        self._spool = Spool(self._recordings, saved_state.get(spool.STATE_KEY, ""))
        self._recordings.run_config = inspection.get_progress().run_config
        self._open_run_id = inspection.get_progress().run
        if self._register and self._open_run_id:
            self._register.resume_run(self._open_run_id)
        self._receiver = Receiver(self._open_source(), self._spool)
        self._publish_events(events)
        self._publish_heartbeat()

    def _restore_inspection(self, journal: JournalReader) -> list[Event]:
        saved_state = journal.load_state()
        try:
            return self.inspection.restore_state(saved_state, journal.get_run_history)
        except (ValueError, LookupError, TypeError) as error:
            message = format_error(error).partition("\\n")[0]
            self._restore_fault = Fault(FaultCode.DAMAGED_FILE, f"the open run is lost ({message})")
            return []

    def _open_source(self) -> Source:
        if directory := self.settings.link.folder:
            processed_files = (
                self._publisher.query_journal(
                    lambda journal: list(journal.get_events_by_type(FileProcessed, local_only=True))
                )
                or []
            )
            return DirectoryWatcher(directory, processed_files, self._spool.can_accept_images)
        return open_stream(self.settings.link, self.settings.instrument)

    def _create_recording_header(self) -> RecordingHeader:
        return RecordingHeader(
            self.inspection.get_progress().instrument, serialize_profile(self.settings.instrument)
        )

    def run(self, stop_event: threading.Event) -> None:
        """Run the pipeline on this thread until `stop_event` is set."""
        self._loop_start_s = time.monotonic()
        receiver_thread = self.threads.start("receiver", lambda: self._receiver.run(stop_event))
        self.threads.start("gpu", lambda: self.engines.retry_gpu(stop_event))
        notify_systemd("READY=1")
        while not stop_event.is_set():
            self._run_iteration()
        notify_systemd("STOPPING=1")
        receiver_thread.join(2)
        self._drain_and_stop()

    def _run_iteration(self) -> None:
        # link -> raw recording; the receiver thread fills the spool
        item = self._spool.dequeue_batch(POLL_TIMEOUT_S)
        # signal checks -> B-scan -> engine + rules -> decision; or another thread's task
        events = item() if callable(item) else self._inspect_messages(item)
        if not self._spool.lag_s:
            events += self._handle_idle_link()
        # journal -> outputs, console
        self._publish_events(events)
        self._swap_engine()
        if time.monotonic() - self._last_heartbeat_s >= HEARTBEAT_INTERVAL_S:
            self._publish_heartbeat()

    def _drain_and_stop(self) -> None:
        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while self._spool.lag_s and time.monotonic() < deadline_s:
            self._run_iteration()
        self._publish_events(self.inspection.handle_interruption("restart"))
        self._publisher.stop_outputs()
        self._recordings.close()
        self._commit_state()

    def _inspect_messages(self, messages: list[Message]) -> list[Event]:
        """Return the inspection's events, and the event that links the run to its recording."""
        self._health.record_messages(messages)
        events = self.inspection.process_messages(messages)
        run_id = next(
            (event.run for event in events if isinstance(event, RunStarted)), self._open_run_id
        )
        if run_id and any(isinstance(message, Echoes | AScans) for message in messages):
            events += self._spool.link_recording(run_id)
        return events

    def _handle_idle_link(self) -> list[Event]:
        was_down, self._was_link_down = self._was_link_down, self._health.is_link_silent
        if self._was_link_down and not was_down:
            return self.inspection.handle_interruption("lost_frames")
        return self.inspection.handle_pause() if self._health.is_stationary else []

    def _swap_engine(self) -> None:
        """Apply the pending engine swaps between two windows or two wheels."""
        while self.engines.swap_requests and not self.inspection.get_progress().is_busy:
            request = self.engines.swap_requests.popleft()
            try:
                self.engines.activate_engine(request.engine)
            except (OSError, InputError) as error:
                request.future.set_exception(error)
                continue
            self._publish_events([])
            self._publish_heartbeat()
            request.future.set_result(None)

    def _publish_events(self, events: Sequence[Event]) -> None:
        events, self.engines.change_events = [*events, *self.engines.change_events], []
        if self._register:
            events = self._register.enrich_events(events)
        for index, event in enumerate(events):
            if isinstance(event, RunStarted):
                self._open_run_id, events[index] = event.run, replace(event, box=self.settings.box)
            elif isinstance(event, RunEnded):
                self._open_run_id = None
        self._health.record_events(events)
        if any(isinstance(event, Alarm) for event in events):
            self._spool.mark_for_retention()
        self._publisher.publish_events(events, self._commit_state)

    def _commit_state(self) -> None:
        """Commit the events and the state that corresponds to them in one transaction."""
        if self._publisher.commit_state(
            self.inspection.save_state() | {spool.STATE_KEY: self._spool.serialize_state()}
        ):
            self._spool.on_committed()

    def _collect_faults(self, progress: Progress) -> list[Fault]:
        lag_s = self._spool.lag_s
        lag_fault = Fault(FaultCode.LAG, f"{lag_s:.0f} s behind")
        faults = [
            *self._health.get_faults(self._receiver.error_message),
            self._receiver.source.get_fault(),
            lag_fault if lag_s > self.settings.max_lag_s else None,
            progress.fault,
            *(listener.get_fault() for listener in self._listeners),
            *self.engines.get_faults(),
            self._recordings.fault,
            *self._publisher.get_faults(),
            self._restore_fault,
            self._register.fault if self._register else None,
            *self.threads.get_faults(),
        ]
        return [fault for fault in faults if fault]

    def _record_corruption_faults(self, faults: Sequence[Fault]) -> None:
        """Journal each corrupt-file fault as an event, because a restart clears the fault."""
        new_faults = {
            fault for fault in faults if fault.code is FaultCode.DAMAGED_FILE
        } - self._recorded_faults
        self._recorded_faults |= new_faults
        self._publish_events(
            [SystemChanged(text=str(fault), bundle=self.engines.bundle_id) for fault in new_faults]
        )

    def _publish_heartbeat(self) -> None:
        self._commit_state()
        health, engines, progress = self._health, self.engines, self.inspection.get_progress()
        faults = self._collect_faults(progress)
        self._record_corruption_faults(faults)
        lag_s = self._spool.lag_s
        health.measure_speed(progress.position_mm)
        self._heartbeat_count, self._last_heartbeat_s = self._heartbeat_count + 1, time.monotonic()
        self._status = Status(
            box=self.settings.box,
            task=self.settings.instrument.task,
            state=health.update_state(faults),
            faults=tuple(faults),
            beat=self._heartbeat_count,
            bundle=engines.bundle_id,
            trained_on=engines.spec.origin,
            engine=engines.detector.name,
            gpu_fallback=engines.is_on_fallback,
            run=progress.run,
            rails=tuple(sorted(health.rails)),
            position_mm=progress.position_mm,
            unsure=progress.unsure,
            speed_kmh=round(health.speed_kmh, 1),
            lag_s=round(lag_s, 2),
            lag_m=round(lag_s * health.speed_kmh / KMH_PER_M_PER_S, 1),
            needs_reference=progress.needs_reference,
            proofs_m=progress.proofs_m,
            probe_faults=progress.probe_faults,
            chainage_m=progress.chainage_m,
            stretch=progress.stretch,
            last_alarm=health.last_alarm,
            counts={
                **health.counts,
                "frames": self._spool.valid_frame_count,
                "windows": progress.window_count,
            },
            outputs=self._publisher.get_output_statuses(),
        )
        self._publisher.publish_heartbeat(self._status)
        notify_systemd(f"WATCHDOG=1\nSTATUS={faults[0] if faults else 'ready'}")

    # The methods below are called from other threads.

    def get_status(self) -> Status:
        """Return the last heartbeat's status, with `hung` added if the next one is overdue."""
        stale_s = time.monotonic() - max(self._last_heartbeat_s, self._loop_start_s)
        status = self._status
        if stale_s <= HANG_TIMEOUT_S:
            return status
        hang_fault = Fault(FaultCode.HUNG, f"{stale_s:.0f} s")
        return replace(status, state="fault", faults=(hang_fault, *status.faults))

    @property
    def is_link_down(self) -> bool:
        return self._health.is_link_silent

    def post_task(self, task: Task, new_recording: bool = False) -> None:
        """Queue `task` for the pipeline thread, after the frames received so far."""
        self._spool.add_task(task, new_recording=new_recording)

    def submit_task(self, task: Task, recorded_as: Command | None = None) -> Future[list[Event]]:
        """Queue `task` like `post_task`, and return a future.

        The future holds the task's events once they are journalled, or its InputError.
        """
        future: Future[list[Event]] = Future()
        future.set_running_or_notify_cancel()

        def run_task() -> list[Event]:
            try:
                events = task()
                self._publish_events(events)
                self._publish_heartbeat()
                future.set_result(events)
            except InputError as error:
                future.set_exception(error)
            return []

        self._spool.add_task(run_task, recorded_as)
        return future

    def submit_command(self, command: Command) -> Future[list[Event]]:
        """Queue an operator command, and record it in sequence with the frames."""
        self.inspection.validate_command(command)
        command = replace(command, link_down=self._health.is_link_silent)
        if isinstance(command, Start):
            end_command = End(command.link_down)
            self._spool.add_task(
                lambda: self.inspection.process_messages([end_command]), end_command
            )
        return self.submit_task(lambda: self.inspection.execute_command(command), command)

    def close(self) -> None:
        self._receiver.source.close()
        self._recordings.close()
        self._publisher.close()
        self.threads.close()
