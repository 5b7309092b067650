"""Track a run's position, passes and chainage.

Wherever the position is uncertain a new stretch begins, which is unsure until the next post.
Findings are never merged, and coverage gaps never filled, across stretches.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from edge.core.errors import InputError
from edge.core.events import Event, Landmark, Stretch, Travel, UntestedReason
from edge.core.messages import Echoes, Mark
from edge.core.persistent_state import PersistentState
from edge.core.rail_classes import MARK, PENDING_MARK
from edge.link.profile import RailProfile
from edge.rail.parameters import OdometryParameters
from edge.rail.position.chainage import Chainage, TrackLocation
from edge.rail.position.image_sequence import ImageSlot
from edge.rail.position.km_posts import check_post
from edge.rail.position.passes import Move, PassTracker


@dataclass(frozen=True)
class EncoderReading:
    """An encoder count, which is comparable only within one power cycle of the instrument."""

    session: int | None
    count_mm: float


class OdometryState(PersistentState):
    """The state that the journal stores at each commit. Stretches and posts are events."""

    origin_mm: float | None = None  # of the run's first step
    head_mm: float | None = None  # of its latest step
    session: int | None = None
    shift_mm: float = 0  # added to the encoder's count to give the position
    passes: dict[int, int] = Field(default_factory=dict)  # by rail
    doubt: str | None = None  # the next step begins a new stretch, for this reason
    interrupted: bool = False  # frames were lost since the latest step, or since the run's start
    post_unwatched: bool = False  # a post was marked with the link down since the latest step
    waiting_marks: list[Mark] = Field(default_factory=list)  # located at the next step
    slipping: set[int] = Field(default_factory=set)  # rails whose frames flag an encoder fault
    post: tuple[float, float] | None = None  # from flawd 0.1: position in mm, chainage in m


def estimate_restart_move_mm(
    previous_mm: float,
    current_mm: float,
    zero_mm: float,
    wrap_mm: float | None,
    sign: int,
    parameters: OdometryParameters,
) -> float:
    """Estimate the trolley's signed move between two counts on either side of a restart.

    The encoder either kept its count, or restarted at `zero_mm` where the trolley stood. The
    shorter forward move is the more likely.
    """
    moves_mm = [current_mm - previous_mm, current_mm - zero_mm]
    if wrap_mm:
        reverse_mm = parameters.max_unobserved_reverse_mm
        moves_mm = [
            sign * ((sign * move_mm + reverse_mm) % wrap_mm - reverse_mm) for move_mm in moves_mm
        ]

    def compute_cost(move_mm: float) -> tuple[float, float]:
        forward_mm = sign * move_mm
        if forward_mm < -parameters.max_unobserved_reverse_mm:
            return math.inf, -forward_mm
        return max(forward_mm, -parameters.forward_odds * forward_mm), 0

    return min(moves_mm, key=compute_cost)


def _split_at_jumps(echoes: Echoes, parameters: OdometryParameters) -> list[Echoes]:
    jumps = np.flatnonzero(abs(np.diff(echoes.position_mm)) > parameters.max_step_jump_mm) + 1
    if not len(jumps):
        return [echoes]
    starts, stops = (0, *jumps), (*jumps, len(echoes.position_mm))
    return [echoes.slice_steps(start, stop) for start, stop in zip(starts, stops, strict=True)]


class Odometry:
    def __init__(
        self,
        profile: RailProfile,
        sweep_mm: tuple[float, float],
        chainage: Chainage,
        state: OdometryState,
        parameters: OdometryParameters,
        previous_reading: EncoderReading | None = None,
    ) -> None:
        """Start tracking. `previous_reading` is the last reading before this run, if any."""
        self._profile, self._sweep_mm, self._previous_reading = profile, sweep_mm, previous_reading
        self.chainage, self.state, self._parameters = chainage, state, parameters
        self._trackers: dict[int, PassTracker] = {}
        self._session = state.session  # of the steps being processed

    @property
    def stretch(self) -> int:
        return len(self.chainage.stretches)

    @property
    def first_pass(self) -> int:
        """The number of the current stretch's first pass."""
        return self.chainage.stretches[-1].pass_ or 1

    @property
    def location(self) -> TrackLocation:
        """The track location of the latest step."""
        head_mm = self.state.head_mm
        return (
            TrackLocation(None, False)
            if head_mm is None
            else self.chainage.locate_position(self.stretch, head_mm)
        )

    def resume_tracking(self, analysed_mm: dict[int, float]) -> list[Stretch]:
        """Resume each rail from its last analysed position, after a restart of the device."""
        state, stretches = self.state, []
        self.record_frame_loss("restart")
        if state.head_mm is not None and not self.stretch:  # the run began under flawd 0.1
            at_mm, chainage_m = state.post or (state.origin_mm or 0, None)
            stretches.append(self._begin_stretch(1, at_mm, chainage_m, None))
        for rail, at_mm in analysed_mm.items():
            tracker = self._get_tracker(rail)
            tracker.position_mm, tracker.loss_reason = at_mm, "restart"
            tracker.number = state.passes[rail]
            if tracker.number < self.first_pass:
                tracker.next_stretch_pass = self.first_pass
        return stretches

    def track_steps(
        self, echoes: Echoes, session: int | None, skip_reason: UntestedReason | None
    ) -> list[Move | Event]:
        """Convert steps in encoder counts to moves in the run's coordinates."""
        state, self._session = self.state, session
        moves: list[Move | Event] = []
        self._update_slip_state(echoes)
        for segment in _split_at_jumps(echoes, self._parameters):
            moves += self._resolve_position(
                segment.rail, EncoderReading(session, float(segment.position_mm[0]))
            )
            segment = replace(segment, position_mm=segment.position_mm + state.shift_mm)
            moves += self._locate_pending_marks(float(segment.position_mm[0]))
            tracker = self._get_tracker(segment.rail)
            moves += (
                tracker.skip_steps(segment, skip_reason)
                if skip_reason
                else tracker.track_steps(segment)
            )
            state.head_mm, state.passes[segment.rail] = tracker.position_mm, tracker.number
            state.session, state.doubt = session, None
            state.interrupted = state.post_unwatched = False
        return moves

    def _update_slip_state(self, echoes: Echoes) -> None:
        """Mark the position as uncertain at the start and at the end of an encoder fault."""
        if (echoes.quality_flag == "encoder") != (echoes.rail in self.state.slipping):
            self.state.slipping ^= {echoes.rail}
            self.state.doubt = "the instrument reported trouble with its encoder"

    def _resolve_position(self, rail: int, reading: EncoderReading) -> list[Move | Stretch]:
        """Continue from the last step, or begin a new stretch if `reading` is discontinuous."""
        state = self.state
        if state.head_mm is None:
            return [self._handle_first_step(rail, reading)]
        if reading.session != state.session:
            state.shift_mm = state.head_mm + self._estimate_move_mm(reading) - reading.count_mm
            detail = "the instrument or its link restarted"
            return self._begin_stretch_on_all_rails(
                reading.count_mm + state.shift_mm, "restart", detail
            )
        at_mm = reading.count_mm + state.shift_mm
        if state.doubt:
            return self._begin_stretch_on_all_rails(at_mm, "encoder", state.doubt)
        if state.post_unwatched and abs(at_mm - state.head_mm) > self._parameters.min_reversal_mm:
            return self._begin_stretch_on_all_rails(
                at_mm, "lost_frames", "a post was marked with the link down"
            )
        tracker = self._get_tracker(rail)
        if (
            tracker.position_mm is None
            or abs(at_mm - tracker.position_mm) <= self._parameters.max_step_jump_mm
        ):
            return []
        if tracker.next_stretch_pass is not None:  # the other rail has made this jump already
            return [*self._enter_stretch(tracker, tracker.position_mm, at_mm, "encoder")]
        if self._is_frame_gap(tracker, at_mm):
            return [*tracker.interrupt_pass(tracker.loss_reason or "lost_frames")]
        stretch = self.begin_uncertain_stretch(at_mm, "the encoder jumped")
        return [stretch, *self._enter_stretch(tracker, tracker.position_mm, at_mm, "encoder")]

    def _is_frame_gap(self, tracker: PassTracker, at_mm: float) -> bool:
        """Return whether a lagging rail has caught up, or frames were lost while moving forward."""
        head_mm = self.state.head_mm
        assert head_mm is not None
        assert tracker.position_mm is not None
        low_mm, high_mm = sorted((tracker.position_mm, head_mm))
        max_jump_mm = self._parameters.max_step_jump_mm
        if low_mm - max_jump_mm <= at_mm <= high_mm + max_jump_mm:
            return True
        return tracker.loss_reason is not None and self._get_direction() * (at_mm - head_mm) > 0

    def _get_direction(self) -> int:
        """Return the sign of the run's net displacement."""
        displacement_mm = (self.state.head_mm or 0) - (self.state.origin_mm or 0)
        return -1 if displacement_mm < -self._parameters.min_reversal_mm else 1

    def _estimate_move_mm(self, reading: EncoderReading) -> float:
        state, layout = self.state, self._profile.frame
        assert state.head_mm is not None
        zero_mm, wrap_mm = (layout.position_mm.add, layout.wrap_mm) if layout else (0, None)
        previous_mm = state.head_mm - state.shift_mm
        return estimate_restart_move_mm(
            previous_mm, reading.count_mm, zero_mm, wrap_mm, self._get_direction(), self._parameters
        )

    def _handle_first_step(self, rail: int, reading: EncoderReading) -> Stretch:
        """Begin the first stretch, which is unsure if the trolley may have moved since the start.

        The start chainage applies at the first step.
        """
        parameters = self._parameters
        at_mm, previous_reading = reading.count_mm, self._previous_reading
        if not self.state.interrupted:
            return self.begin_first_stretch(at_mm)
        if previous_reading and previous_reading.session == reading.session:
            moved_mm = abs(at_mm - previous_reading.count_mm)
            if moved_mm <= parameters.min_reversal_mm:
                return self.begin_first_stretch(at_mm)
            missed_from_mm = (
                previous_reading.count_mm if moved_mm <= parameters.max_missed_start_mm else at_mm
            )
        else:  # a new power cycle, which may have counted from zero
            moved_mm, missed_from_mm = abs(at_mm), at_mm
        if moved_mm > parameters.min_reversal_mm:
            tracker = self._get_tracker(rail)
            tracker.position_mm, tracker.loss_reason = missed_from_mm, "lost_frames"
        return self.begin_first_stretch(at_mm, "the link was down when the run was started")

    def begin_first_stretch(self, at_mm: float, detail: str | None = None) -> Stretch:
        start_km = self.chainage.plan.start_km
        self.state.origin_mm = self.state.head_mm = at_mm
        return self._begin_stretch(1, at_mm, None if start_km is None else start_km * 1000, detail)

    def begin_uncertain_stretch(self, at_mm: float, detail: str) -> Stretch:
        """Begin an unsure stretch, whose chainage is extrapolated from the previous one."""
        first_pass = max(self.first_pass, *self.state.passes.values(), 1) + 1
        for tracker in self._trackers.values():
            tracker.next_stretch_pass = tracker.next_stretch_pass or first_pass
        chainage_m = self.chainage.locate_position(self.stretch, at_mm).chainage_m
        return self._begin_stretch(first_pass, at_mm, chainage_m, detail)

    def _begin_stretch(
        self, first_pass: int, at_mm: float, chainage_m: float | None, detail: str | None
    ) -> Stretch:
        stretch = Stretch(
            pass_=first_pass,
            position_mm=at_mm,
            chainage_m=chainage_m,
            unsure=True if detail else None,
            detail=detail,
            sweep_mm=self._sweep_mm,
            session=self._session,
            shift_mm=round(self.state.shift_mm, 3) or None,
        )
        self.chainage.add_event(
            stretch := self.chainage.add_track_fields(stretch, self.stretch + 1)
        )
        return stretch

    def _begin_stretch_on_all_rails(
        self, at_mm: float, reason: UntestedReason, detail: str
    ) -> list[Move | Stretch]:
        head_mm = self.state.head_mm
        assert head_mm is not None
        moves: list[Move | Stretch] = [self.begin_uncertain_stretch(at_mm, detail)]
        for tracker in self._trackers.values():
            moves += self._enter_stretch(tracker, head_mm, at_mm, reason)
        return moves

    def _enter_stretch(
        self, tracker: PassTracker, exit_mm: float, at_mm: float, reason: UntestedReason
    ) -> list[Move]:
        """Move `tracker` into the current stretch.

        The old stretch is untested from its last result to `exit_mm`, where the trolley left it.
        The new one is untested from there to its first step at `at_mm`, if that lies ahead.
        """
        moves = tracker.interrupt_pass(reason)
        if tracker.position_mm is not None:
            moves.append(tracker.create_travel(tracker.position_mm, exit_mm, tracker.loss_reason))
        is_ahead = self._get_direction() * (at_mm - exit_mm) > 0
        tracker.position_mm = exit_mm if is_ahead else at_mm
        tracker.number = self.state.passes[tracker.rail] = self.first_pass
        tracker.next_stretch_pass = None
        return moves

    def _get_tracker(self, rail: int) -> PassTracker:
        if rail not in self._trackers:
            first_pass = self.first_pass if self.stretch else 1
            self._trackers[rail] = PassTracker(
                rail, self._profile.step_mm, first_pass, self._parameters
            )
        return self._trackers[rail]

    def get_positions_mm(self) -> dict[int, float]:
        """Return the position of each rail's latest step."""
        trackers = self._trackers.values()
        return {
            tracker.rail: tracker.position_mm
            for tracker in trackers
            if tracker.position_mm is not None
        }

    def find_silent_rails(self) -> list[Travel]:
        """Return the travel since the last step of each rail that has stopped sending frames."""
        head_mm = self.state.head_mm or 0
        return [
            tracker.create_travel(tracker.position_mm, head_mm, "lost_frames")
            for tracker in self._trackers.values()
            if tracker.position_mm is not None
            and abs(head_mm - tracker.position_mm) > self._parameters.max_rail_lag_mm
        ]

    def record_frame_loss(self, reason: UntestedReason) -> None:
        """Record that frames are missing. The next frames may still be contiguous."""
        state = self.state
        state.interrupted = True
        state.waiting_marks = [replace(mark, link_down=True) for mark in state.waiting_marks]
        for tracker in self._trackers.values():
            tracker.record_frame_loss(reason)

    def interrupt_passes(self, reason: UntestedReason) -> list[Move]:
        self.record_frame_loss(reason)
        return [
            move for tracker in self._trackers.values() for move in tracker.interrupt_pass(reason)
        ]

    def record_unknown_travel(self, reason: UntestedReason) -> list[Move]:
        """Record that the trolley has moved an unknown distance since the latest step."""
        moves = self.interrupt_passes(reason)
        for tracker in self._trackers.values():
            if tracker.position_mm is not None and self.state.head_mm is not None:
                moves.append(tracker.create_travel(tracker.position_mm, self.state.head_mm, reason))
        return moves

    def add_mark(self, mark: Mark) -> Landmark:
        """Add `mark` at `mark.at_mm`, or at the latest step if that is None.

        Raise InputError, without changing any state, if the mark is invalid.
        """
        state, at_mm = self.state, self.state.head_mm
        if at_mm is None:
            raise InputError("the run has no step yet")
        if mark.at_mm is not None and mark.stretch != self.stretch:
            raise InputError(
                f"the position was lost after Mark was touched (stretch {mark.stretch}, "
                f"now {self.stretch}): touch it again"
            )
        at_mm = at_mm if mark.at_mm is None else mark.at_mm
        if mark.chainage_m is not None and not mark.force:
            check_post(self.chainage, self.stretch, at_mm, mark.chainage_m)
        if mark.at_mm is not None:
            return self._locate_mark(mark, at_mm, unsure=False)
        if state.interrupted and not mark.link_down:
            # The trolley may have moved while frames were lost. The next step gives its position.
            state.waiting_marks.append(mark)
            pending_mark = Landmark(
                class_=PENDING_MARK, position_mm=at_mm, text=mark.text, unsure=True
            )
            return self.chainage.add_track_fields(pending_mark, self.stretch)
        if mark.chainage_m is not None:
            state.post_unwatched = mark.link_down
        return self._locate_mark(mark, at_mm, unsure=False)

    def _locate_mark(self, mark: Mark, at_mm: float, unsure: bool) -> Landmark:
        location = TrackLocation(mark.chainage_m, unsure)
        if mark.chainage_m is None:
            location = self.chainage.locate_position(self.stretch, at_mm)
        landmark = Landmark(
            class_=MARK,
            position_mm=at_mm,
            text=mark.text,
            chainage_m=location.chainage_m,
            unsure=location.unsure or None,
            post=None if mark.chainage_m is None else True,
        )
        self.chainage.add_event(landmark := self.chainage.add_track_fields(landmark, self.stretch))
        return landmark

    def _locate_pending_marks(self, at_mm: float) -> list[Landmark]:
        marks, self.state.waiting_marks = self.state.waiting_marks, []
        return [self._locate_mark(mark, at_mm, unsure=mark.link_down) for mark in marks]

    def record_stall(self, detail: str) -> list[Move]:
        """Record that the trolley has moved without an encoder step."""
        self.state.doubt = detail
        return self.record_unknown_travel("encoder")

    def add_image(self, slot: ImageSlot, length_mm: float) -> tuple[list[Event], Travel]:
        """Return the events that precede an image, and the image's travel."""
        state, head_mm = self.state, self.state.head_mm or 0
        events: list[Event] = [] if self.stretch else [self.begin_first_stretch(0)]
        if state.waiting_marks:  # the delayed images lie before the mark
            state.waiting_marks = [replace(mark, link_down=True) for mark in state.waiting_marks]
            events += self._locate_pending_marks(head_mm)
        state.interrupted = False
        if slot.is_uncertain:
            events.append(
                self.begin_uncertain_stretch(head_mm, "the pictures' numbers do not count on")
            )
        travel = Travel(
            rail=0, pass_=self.first_pass, from_mm=slot.left_mm, to_mm=slot.left_mm + length_mm
        )
        if slot.is_revisit:
            state.passes[0] = self.first_pass + 1
            return events, replace(travel, pass_=self.first_pass + 1)
        if slot.left_mm > head_mm:
            events.append(
                replace(travel, from_mm=head_mm, to_mm=slot.left_mm, reason="lost_frames")
            )
        state.head_mm = travel.to_mm
        return events, travel
