"""The rail inspection, which converts instrument messages and operator commands to events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from edge.core.array_types import Pixels
from edge.core.digest import compute_short_digest
from edge.core.errors import InputError
from edge.core.events import Event, ReferenceCheckResult, RunStarted, UntestedReason
from edge.core.faults import Fault
from edge.core.gain_compensation import compensate_gain
from edge.core.messages import (
    AScans,
    Command,
    Echoes,
    End,
    FrameLoss,
    GnssFix,
    ImageFrame,
    InstrumentSettings,
    KeepAlive,
    Mark,
    Message,
    Session,
    Start,
)
from edge.core.protocols import Detector, RunHistoryReader
from edge.core.run_config import RunConfig
from edge.core.status import Progress
from edge.link import instrument_check
from edge.link.profile import RailProfile
from edge.rail.detection.defect_codes import DefectCodes
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, RailParameters
from edge.rail.position.odometry import EncoderReading
from edge.rail.quality import reference_check
from edge.rail.quality.gain_monitor import BackWallLevel
from edge.rail.quality.probe_health import ProbeState
from edge.rail.run.rail_run import RailRun
from edge.rail.run.state import RunState

MAX_PENDING_COUNT = 64  # windows and events that may be queued for inference
BLOCK_STEPS = 16_384
RUN_STATE_KEY = "rail"
UNREADABLE_CHECK = "an unknown number of reflectors: its stored result is unreadable"


def _is_contiguous(echoes: Echoes, buffered: Echoes, max_jump_mm: float) -> bool:
    """Return whether `echoes` continues its rail's last step, or ends level with the other rail."""
    at_mm = echoes.position_mm[0 if echoes.rail == buffered.rail else -1]
    return bool(abs(at_mm - buffered.position_mm[-1]) <= max_jump_mm / 2)


def _coalesce_frames(messages: Iterable[Message], max_jump_mm: float) -> Iterator[Message]:
    """Merge consecutive echo frames of each rail, because a small frame costs as much as a large.

    Frames of the two rails are never reordered across an encoder jump, or while one rail lags.
    """
    buffered: dict[int, list[Echoes]] = {}

    def flush_buffer() -> Iterator[Echoes]:
        for frames in buffered.values():
            yield from Echoes.concatenate(frames).split_into_blocks(BLOCK_STEPS)
        buffered.clear()

    for message in messages:
        if not isinstance(message, Echoes) or message.quality_flag:
            yield from flush_buffer()
            yield message
            continue
        if not all(
            _is_contiguous(message, frames[-1], max_jump_mm) for frames in buffered.values()
        ):
            yield from flush_buffer()
        buffered.setdefault(message.rail, []).append(message)
    yield from flush_buffer()


class RailInspection:
    """Inspects rail, one run at a time. Steps that arrive while no run is open start one."""

    def __init__(
        self,
        profile: RailProfile,
        detector: Detector,
        image_files: bool = False,
        codes: Mapping[str, DefectCodes] | None = None,
        parameters: RailParameters = DEFAULT_RAIL_PARAMETERS,
    ) -> None:
        self._parameters = parameters
        self._profile, self._detector, self._codes = profile, detector, codes
        self._sweep_mm = (0.0, 0.0) if image_files else profile.sweep_mm
        self._profile_digest = compute_short_digest(profile.model_dump_json().encode())
        self._instrument_check = instrument_check.InstrumentCheck(profile)
        self._mismatch_fault: Fault | None = None  # caused by the latest data
        self._run: RailRun | None = None
        self._session: int | None = None
        self._last_reading: EncoderReading | None = None
        self._check = reference_check.LatestCheck()
        self._is_link_up = False
        self._window_count = 0  # of the finished runs

    def process_messages(self, messages: Sequence[Message]) -> list[Event]:
        events: list[Event] = []
        if any(isinstance(message, Echoes) for message in messages):
            self._mismatch_fault = None
        for message in _coalesce_frames(messages, self._parameters.odometry.max_step_jump_mm):
            events += self._handle_message(message)
            if self._run and self._run.pending_count > MAX_PENDING_COUNT:
                events += self._run.process_pending()
        if self._run:
            self._run.report_silent_rails()
            events += self._run.process_pending()
        return events

    def _handle_message(self, message: Message) -> list[Event]:
        self._instrument_check.handle_message(message)
        if isinstance(message, Echoes | KeepAlive):
            self._is_link_up = True
        run = self._run
        match message:
            case Echoes() | ImageFrame() if run is None:
                return self._start_run(RunConfig()) + self._handle_message(message)
            case Echoes() if run:
                self._add_echoes(run, message)
            case ImageFrame() if run:
                run.add_image(message, "reference" if self._has_failed_check(run) else None)
            case InstrumentSettings(gain_db=float() | int() as gain_db):
                self._check.stated_gain_db = gain_db
            case AScans():
                self._mismatch_fault = self._instrument_check.create_mismatch_fault("sends A-scans")
            case GnssFix() if run:
                run.add_gnss_fix(message, self._is_link_up)
            case FrameLoss() if run:
                run.odometry.record_frame_loss("lost_frames")
            case Session():
                if run and self._session not in (None, message.number):
                    run.odometry.record_frame_loss("restart")
                self._session = message.number
            case Start(continued=True):
                # The start chainage refers to a position in an earlier recording.
                run_config = message.plan.model_copy(update={"start_km": None, "reflectors": ()})
                return [] if run else self._start_run(run_config)
            case Start():
                return self.execute_command(message)
            case End() if run:
                return self.execute_command(message)
            case Mark() if run and run.state.head_mm is not None:
                return self._add_instrument_mark(run, message)
        return []

    def _add_echoes(self, run: RailRun, echoes: Echoes) -> None:
        """Add `echoes`. The steps from the first to the last unknown channel are untested."""
        unknown_steps = echoes.step[echoes.channel >= len(self._profile.channels)]
        if not len(unknown_steps):
            self._add_steps(run, echoes, self._instrument_check.get_fault())
            return
        self._mismatch_fault = self._instrument_check.create_mismatch_fault(
            f"sends channel {echoes.channel.max()}"
        )
        first, stop, step_count = (
            int(unknown_steps[0]),
            int(unknown_steps[-1]) + 1,
            len(echoes.position_mm),
        )
        if first:
            self._add_steps(run, echoes.slice_steps(0, first), self._instrument_check.get_fault())
        self._add_steps(run, echoes.slice_steps(first, stop), self._mismatch_fault)
        if stop < step_count:
            self._add_steps(
                run, echoes.slice_steps(stop, step_count), self._instrument_check.get_fault()
            )

    def _add_steps(self, run: RailRun, echoes: Echoes, mismatch_fault: Fault | None) -> None:
        if not run.plan.reflectors:  # a reference check measures the uncompensated gain
            echoes = self._compensate_gain(run, echoes)
        if self._has_failed_check(run):
            echoes = replace(echoes, quality_flag=echoes.quality_flag or "reference")
        run.add_echoes(echoes, self._session, "instrument" if mismatch_fault else None)
        self._last_reading = EncoderReading(self._session, float(echoes.position_mm[-1]))

    def _compensate_gain(self, run: RailRun, echoes: Echoes) -> Echoes:
        if weak_db := self._check.weak_db.get(echoes.rail):
            drop_db = np.array([weak_db.get(channel.name, 0) for channel in self._profile.channels])
            correction_db = drop_db.take(echoes.channel, mode="clip")
            echoes = replace(echoes, amplitude_db=echoes.amplitude_db + correction_db)
        if (gain_db := self._check.stated_gain_db) is None:
            return echoes
        if run.state.gain_db is None:
            run.state.gain_db = gain_db
        drop_db = np.full(len(self._profile.channels), run.state.gain_db - gain_db)
        return compensate_gain(echoes, drop_db, self._profile.graded)

    def _has_failed_check(self, run: RailRun) -> bool:
        return bool(self._check.missed) and not run.plan.reflectors

    @staticmethod
    def _add_instrument_mark(run: RailRun, mark: Mark) -> list[Event]:
        """Add a mark. No operator can confirm an implausible km, so that is stored as text only."""
        try:
            return run.add_mark(mark)
        except InputError:
            return run.add_mark(
                Mark(f"{mark.text} (km {(mark.chainage_m or 0) / 1000:.7g} refused)")
            )

    def validate_command(self, command: Command) -> None:
        if isinstance(command, Start):
            reference_check.validate_probe_names(command.plan.reflectors, self._profile)

    def execute_command(self, command: Command) -> list[Event]:
        run = self._run
        if isinstance(command, Start):
            ended = self.execute_command(End(command.link_down)) if run else []
            return ended + self._start_run(command.plan, command.link_down)
        if run is None:
            raise InputError("no run is open")
        if isinstance(command, Mark):
            return run.add_mark(command)
        events = [
            self._check.record_check(
                event,
                run.plan.reflectors,
                run.probes.get_back_wall_levels_db(),
                self._parameters.gain,
            )
            if isinstance(event, ReferenceCheckResult)
            else event
            for event in run.finish_run(command.link_down)
        ]
        self._check.silent_joints |= {
            rail: state.silent_joints for rail, state in run.state.probes.items()
        }
        self._run, self._window_count = None, self._window_count + run.window_count
        return events

    def _start_run(self, run_config: RunConfig, link_down: bool = False) -> list[Event]:
        state = RunState(interrupted=link_down, profile=self._profile_digest)
        if not run_config.reflectors:
            self._check.record_run(state.id)
            state.gain_db = self._check.gain_db
            for rail, back_wall_db in self._check.wall_db.items():
                state.probes[rail] = ProbeState(wall=BackWallLevel(baseline_db=back_wall_db))
        for rail, silent_counts in self._check.silent_joints.items():
            if silent_counts:
                state.probes.setdefault(rail, ProbeState()).silent_joints = dict(silent_counts)
        self._run = RailRun(
            self._profile,
            self._sweep_mm,
            self._detector,
            self._parameters,
            run_config,
            state,
            (),
            self._last_reading,
            self._codes,
        )
        started = RunStarted(
            run=state.id,
            task="rail",
            instrument=self._profile.name,
            bundle=self._detector.bundle_id,
            about=run_config.model_dump(exclude_defaults=True, mode="json"),
            sweep_mm=self._sweep_mm,
        )
        return [started]

    def handle_pause(self) -> list[Event]:
        return self._run.flush_pending() if self._run else []

    def handle_interruption(self, reason: UntestedReason) -> list[Event]:
        """Interrupt the current passes, and leave the run open."""
        self._is_link_up = False
        if self._run:
            self._run.interrupt_passes(reason)
        return self.handle_pause()

    def _get_instrument_fault(self) -> Fault | None:
        return self._instrument_check.get_fault() or self._mismatch_fault

    def get_progress(self) -> Progress:
        fault = self._get_instrument_fault() or self._check.get_fault()
        idle = Progress(None, self._window_count, fault, self._instrument_check.name)
        if (run := self._run) is None:
            return replace(
                idle, position_mm=self._last_reading.count_mm if self._last_reading else None
            )
        return replace(
            idle,
            run=run.state.id,
            fault=fault or run.probes.get_profile_fault(),
            run_config=run.plan,
            window_count=self._window_count + run.window_count,
            position_mm=run.state.head_mm,
            unsure=run.odometry.location.unsure,
            proofs_m=run.probes.get_unverified_distances_m(),
            probe_faults=run.probes.get_probe_faults(),
            chainage_m=run.odometry.location.chainage_m,
            stretch=run.odometry.stretch or None,
        )

    def get_live_image(self, rail: int) -> Pixels | None:
        run = self._run
        return run.get_live_image(rail) if run else None

    def save_state(self) -> dict[str, str]:
        run = self._run.serialize_state() if self._run else ""
        check = self._check.model_dump_json()
        return {
            RUN_STATE_KEY: run,
            reference_check.REFERENCE_STATE_KEY: check,
        } | self._instrument_check.save_state()

    def restore_state(self, saved: Mapping[str, str], history: RunHistoryReader) -> list[Event]:
        """Resume the open run. The rail after its last result is untested."""
        # If the stored result cannot be parsed, the check counts as failed until one passes.
        self._check = reference_check.LatestCheck(missed=(UNREADABLE_CHECK,))
        self._instrument_check.restore_state(saved.get(instrument_check.STATE_KEY))
        self._check = reference_check.LatestCheck.model_validate_json(
            saved.get(reference_check.REFERENCE_STATE_KEY, "{}")
        )
        if not saved.get(RUN_STATE_KEY):
            return []
        state = RunState.model_validate_json(saved[RUN_STATE_KEY])
        events = history(state.id)
        started = next((event for event in events if isinstance(event, RunStarted)), None)
        if started is None:
            raise ValueError(f"the journal has no RunStarted event for run {state.id}")
        if state.profile not in (None, self._profile_digest) and state.head_mm is not None:
            state.doubt = "the instrument's profile was changed"
        state.profile = self._profile_digest
        run_config = RunConfig.from_run_metadata(started.about)
        run = RailRun(
            self._profile,
            self._sweep_mm,
            self._detector,
            self._parameters,
            run_config,
            state,
            events,
            codes=self._codes,
        )
        run.resume_odometry()
        self._run, self._session = run, state.session
        if state.head_mm is not None:
            self._last_reading = EncoderReading(state.session, state.head_mm - state.shift_mm)
        return run.process_pending()
