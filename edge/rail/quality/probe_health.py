"""Check that the probes of one rail are able to detect a flaw."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from edge.core.events import Travel, UntestedReason
from edge.core.persistent_state import PersistentState
from edge.core.rail_classes import JOINT, WELD
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import HEAD_ROWS, HEIGHT, WIDTH, Points
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate
from edge.rail.parameters import ProbeHealthParameters, RailParameters
from edge.rail.position.travel_history import START_POSITION, PassPosition, TravelHistory
from edge.rail.quality.gain_monitor import BackWallLevel
from edge.rail.quality.joint_monitor import JointMonitor, JointState


def is_too_noisy(window: Window) -> bool:
    """Return whether the noise in `window` could hide a flaw."""
    parameters = window.parameters.probe_health
    if window.spikes_per_step > parameters.max_spikes_per_step:
        return True
    if len(window.points) < parameters.max_noise_fraction * HEAD_ROWS * WIDTH:
        return False
    head, section = window.image[:HEAD_ROWS], window.image[HEAD_ROWS:]
    planes = [strip[..., plane] for strip in (head, section) for plane in range(3)]
    return any(
        np.count_nonzero(plane) > parameters.max_noise_fraction * plane.size for plane in planes
    )


def find_responding_channels(
    points: Points, profile: RailProfile, parameters: ProbeHealthParameters
) -> set[int]:
    """Return the channels that have an echo trace in `points`. A dead probe gives only spikes."""
    if len(points) < parameters.min_trace_echo_count:
        return set()
    # NumPy sorts 16-bit integers faster.
    layer = (points.channel * HEIGHT + points.row // parameters.trace_rows).astype(np.int16)
    order = layer.argsort(kind="stable")  # each layer stays sorted by carriage position
    layer, carriage_mm, lag = (
        layer[order],
        points.carriage_mm[order],
        parameters.min_trace_echo_count - 1,
    )
    moved_mm = carriage_mm[lag:] - carriage_mm[:-lag]
    is_trace = (layer[lag:] == layer[:-lag]) & (
        moved_mm <= parameters.max_trace_steps * profile.step_mm
    )
    channels = points.channel[order[lag:][is_trace & (moved_mm > 0)]]
    return set(np.bincount(channels).nonzero()[0].tolist())


def find_verified_probes(x_mm: float, window: Window, profile: RailProfile) -> tuple[str, ...]:
    """Return the names of the probes that respond to the joint or weld at `x_mm`."""
    parameters = window.parameters.probe_health
    nearby = window.points[abs(window.points.x_mm - x_mm) <= parameters.function_check_radius_mm]
    return tuple(
        profile.channels[index].name
        for index in sorted(find_responding_channels(nearby, profile, parameters))
    )


class ProbeState(PersistentState):
    """One rail's probe state, which the journal stores at each commit."""

    trail: TravelHistory = Field(default_factory=TravelHistory)
    proofs: dict[str, PassPosition] = Field(default_factory=dict)  # last function check, by probe
    silent_joints: dict[str, int] = Field(default_factory=dict)  # consecutive, by probe
    answered: set[int] = Field(default_factory=set)  # channels that responded in this run
    angle_probes_heard: PassPosition = START_POSITION  # the last echo trace on any angle probe
    wall: BackWallLevel = Field(default_factory=BackWallLevel)
    joints: JointState = Field(default_factory=JointState)
    # For each active reason, the position up to which travel has been invalidated.
    reported: dict[UntestedReason, PassPosition] = Field(default_factory=dict)


class ProbeHealth:
    """Monitors one rail's probes. It takes each window, followed by the travel that it covers."""

    def __init__(self, profile: RailProfile, state: ProbeState, parameters: RailParameters) -> None:
        self._parameters, self._joint_parameters = parameters.probe_health, parameters.joint_monitor
        self._profile, self._state, self._sign = profile, state, 1
        self._joints = JointMonitor(profile, state.joints, parameters)
        self._recent_responses: deque[set[int]] = deque(maxlen=self._parameters.joint_window_count)
        self._normal_channel = profile.normal_channel_index
        self._angle_channels = {
            index for index, channel in enumerate(profile.channels) if channel.role != "normal"
        }
        self._max_silent_joints = {
            channel.name: self._parameters.max_silent_web_joint_count
            if channel.role == "web"
            else self._parameters.max_silent_joint_count
            for channel in profile.channels
        }

    def process_window(self, window: Window, landmarks: Sequence[Candidate]) -> None:
        """Update the probes' state from `window` and the network's `landmarks`."""
        state, position, self._sign = self._state, self._state.trail.here, window.sign
        responding = find_responding_channels(
            window.internal_points, self._profile, self._parameters
        ) - {self._normal_channel}
        if (
            len(window.back_wall.detected) - window.back_wall.missing_step_count
            > self._parameters.min_trace_echo_count
        ):
            responding.add(self._normal_channel)
        self._recent_responses.append(responding)
        state.answered.update(responding)
        if responding & self._angle_channels:
            state.angle_probes_heard = position
        if self._profile.graded and window.back_wall.mean_amplitude_db is not None:
            state.wall.update_level(
                window.back_wall.mean_amplitude_db, position, window.parameters.gain
            )
        if landmarks:
            self._record_function_checks(landmarks, window)
        if state.silent_joints:
            for channel in responding:
                state.silent_joints.pop(self._profile.channels[channel].name, None)
        if self._joints.process_window(window, position):
            for channel, name in enumerate(self._max_silent_joints):
                if not any(channel in responding for responding in self._recent_responses):
                    state.silent_joints[name] = state.silent_joints.get(name, 0) + 1

    def _record_function_checks(self, landmarks: Sequence[Candidate], window: Window) -> None:
        state, (low_mm, high_mm) = self._state, window.core_mm
        in_core = [landmark for landmark in landmarks if low_mm <= landmark.centre_mm < high_mm]
        for landmark in in_core:
            if landmark.class_name in (JOINT, WELD):
                verified = find_verified_probes(landmark.centre_mm, window, self._profile)
                state.proofs.update(dict.fromkeys(verified, state.trail.here))
                check_positions = (
                    self._get_last_check_position(name) for name in self._max_silent_joints
                )
                state.trail.discard_before(
                    min(
                        *check_positions,
                        state.wall.good_at,
                        *state.joints.get_last_valid_positions(),
                    )
                )

    def _get_last_check_position(self, name: str) -> PassPosition:
        return self._state.proofs.get(name, START_POSITION)

    def _find_fault_onsets(self) -> dict[UntestedReason, PassPosition]:
        state = self._state
        onsets: dict[UntestedReason, PassPosition] = {}
        silence_onsets = [
            self._get_last_check_position(name)
            for name, joint_count in state.silent_joints.items()
            if joint_count > self._max_silent_joints.get(name, joint_count)
        ]
        if (
            state.trail.get_distance_since_mm(state.angle_probes_heard)
            >= self._parameters.max_silence_mm
        ):
            silence_onsets.append(state.angle_probes_heard)
        if silence_onsets:
            onsets["silent_channel"] = max(silence_onsets, key=state.trail.get_distance_since_mm)
        gain_onsets = [state.wall.good_at] if state.wall.fallen else []
        gain_onsets += [
            level.good_at
            for level in state.joints.levels.values()
            if level.has_gain_dropped(self._joint_parameters)
        ]
        if gain_onsets:
            onsets["gain"] = max(gain_onsets, key=state.trail.get_distance_since_mm)
        if state.joints.out_by_mm:
            onsets["instrument"] = state.joints.fitted_at
        return onsets

    def process_travel(self, travel: Travel) -> list[Travel]:
        """Add `travel`, and return the current and earlier travel that a fault invalidates."""
        state = self._state
        state.trail.add_travel(travel, self._sign)
        onsets, invalidated = self._find_fault_onsets(), []
        for reason, onset in onsets.items():
            for pass_, low_mm, high_mm in state.trail.get_intervals_since(
                state.reported.get(reason, onset)
            ):
                invalidated.append(
                    replace(travel, pass_=pass_, from_mm=low_mm, to_mm=high_mm, reason=reason)
                )
        if onsets or state.reported:
            state.reported = dict.fromkeys(onsets, state.trail.here)
        return invalidated

    def get_faults(self) -> dict[str, str]:
        """Return a short description of the fault of each faulty probe."""
        state = self._state
        faults = {
            name: f"silent at {joint_count} joints"
            if joint_count > 1
            else "silent at the last joint"
            for name, joint_count in state.silent_joints.items()
            if joint_count > self._max_silent_joints.get(name, joint_count)
        }
        faults |= {
            name: "gain has fallen"
            for name, level in state.joints.levels.items()
            if level.has_gain_dropped(self._joint_parameters)
        }
        faults |= {
            name: f"{abs(error_mm)} mm out of place"
            for name, error_mm in state.joints.out_by_mm.items()
        }
        if state.wall.fallen:
            faults[self._profile.channels[self._profile.normal_channel_index].name] = (
                "gain has fallen"
            )
        return faults

    def get_unverified_distances_m(self) -> dict[str, float | None]:
        """Return each probe's travel since its last function check, or None if it has had none."""
        state = self._state
        return {
            name: round(state.trail.get_distance_since_mm(state.proofs[name]) / 1000, 1)
            if name in state.proofs
            else None
            for name in self._max_silent_joints
        }
