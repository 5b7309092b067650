"""Check the web probes' offsets and gain on the bolt holes of each joint."""

from __future__ import annotations

from statistics import median

import numpy as np
from pydantic import Field

from edge.core.array_types import Floats
from edge.core.persistent_state import PersistentState
from edge.link.profile import Channel, RailProfile
from edge.rail.bscan.bolt_holes import (
    BoltHoles,
    compute_match_scores,
    estimate_hole_centres,
    find_best_shift,
    find_bolt_holes,
)
from edge.rail.bscan.projection import Points
from edge.rail.bscan.windows import CORE_MM, MARGIN_MM, Window
from edge.rail.parameters import BoltHoleParameters, JointMonitorParameters, RailParameters
from edge.rail.position.travel_history import START_POSITION, PassPosition


class HoleLevels(PersistentState):
    """One probe's peak echo amplitude from bolt holes, at each joint."""

    usual_db: list[float] = Field(default_factory=list)  # the baseline is their median
    low_db: list[float] = Field(default_factory=list)  # the latest consecutive low joints
    good_at: PassPosition = START_POSITION  # the last position with a normal level

    def update_level(
        self, level_db: float, position: PassPosition, parameters: JointMonitorParameters
    ) -> None:
        has_baseline = len(self.usual_db) >= parameters.low_joint_count
        if has_baseline and level_db <= median(self.usual_db) - parameters.max_drop_db:
            self.low_db = [*self.low_db, level_db][-parameters.low_joint_count :]
        else:
            self.usual_db = [*self.usual_db, *self.low_db, level_db][
                -parameters.baseline_joint_count :
            ]
            self.low_db, self.good_at = [], position

    def has_gain_dropped(self, parameters: JointMonitorParameters) -> bool:
        return len(self.low_db) >= parameters.low_joint_count


class JointState(PersistentState):
    out_by_mm: dict[str, int] = Field(default_factory=dict)  # offset errors at the last joint
    fitted_at: PassPosition = START_POSITION  # the last joint that matched the profile
    levels: dict[str, HoleLevels] = Field(default_factory=dict)  # by probe

    def get_last_valid_positions(self) -> list[PassPosition]:
        return [self.fitted_at, *(level.good_at for level in self.levels.values())]


def _filter_by_shadow(holes: BoltHoles, window: Window) -> BoltHoles:
    """Keep the holes that have a back wall gap under them, which a noise burst does not have."""
    gaps_mm = window.back_wall.x_mm[~window.back_wall.detected]
    has_shadow = (abs(holes.x_mm[:, None] - gaps_mm) <= window.parameters.bolt_holes.radius_mm).any(
        1
    )
    return BoltHoles(holes.x_mm[has_shadow], holes.top_mm[has_shadow])


def _measure_peaks_db(
    channel_points: Points,
    channel: Channel,
    holes: BoltHoles,
    shift_mm: int,
    parameters: BoltHoleParameters,
) -> list[float]:
    peaks_db = []
    for x_mm, top_mm in zip(holes.x_mm, holes.top_mm, strict=True):
        centres_mm, amplitude_db = estimate_hole_centres(
            channel_points, channel, top_mm, parameters
        )
        if (
            is_match := abs(centres_mm + shift_mm - x_mm) <= 2 * parameters.match_tolerance_mm
        ).any():
            peaks_db.append(float(amplitude_db[is_match].max()))
    return peaks_db


class JointMonitor:
    """Finds joints without the network, which may miss one rendered with a wrong profile."""

    def __init__(self, profile: RailProfile, state: JointState, parameters: RailParameters) -> None:
        self._parameters, self._hole_parameters = parameters.joint_monitor, parameters.bolt_holes
        self._profile, self._state = profile, state
        self._web_channels = {
            index: channel
            for index, channel in enumerate(profile.channels)
            if channel.role == "web"
        }
        self._joint_parts: list[tuple[BoltHoles, Points]] = []  # the current joint, by window
        self._is_complete = True

    def process_window(self, window: Window, position: PassPosition) -> bool:
        """Process `window`, and return whether all probes have now crossed a joint."""
        left_mm = window.left_mm + MARGIN_MM
        holes = find_bolt_holes(
            window.internal_points,
            self._profile.normal_channel_index,
            window.back_wall.height_mm,
            self._hole_parameters,
        )
        if not (len(holes) or self._joint_parts):
            return False
        holes_ahead = holes.select_between(
            *sorted(left_mm + CORE_MM * (0.5 + window.sign * np.array([0.5, 1])))
        )
        holes = holes.select_between(left_mm, left_mm + CORE_MM)
        if len(holes):
            holes = _filter_by_shadow(holes, window)
        if len(holes):
            self._joint_parts.append((holes, window.points))
            self._is_complete &= window.is_complete
        if not self._joint_parts or len(holes_ahead):
            return False
        is_joint = (
            sum(len(holes) for holes, _ in self._joint_parts) >= self._parameters.min_hole_count
        )
        is_crossed = is_joint and self._is_complete
        if is_joint:
            self._evaluate_joint(position)
        if is_joint or not len(holes):
            self._joint_parts, self._is_complete = [], True
        return is_crossed

    def _evaluate_joint(self, position: PassPosition) -> None:
        parameters = self._parameters
        state, has_fit = self._state, False
        search_mm, max_error_mm = parameters.offset_search_mm, parameters.max_offset_error_mm
        for index, channel in self._web_channels.items():
            parts = [
                (points[points.channel == index], holes) for holes, points in self._joint_parts
            ]
            match_scores: Floats = np.vstack(
                [
                    compute_match_scores(
                        channel_points, channel, holes, search_mm, self._hole_parameters
                    )
                    for channel_points, holes in parts
                ]
            ).sum(0)
            shift_mm, best_score, _ = find_best_shift(match_scores, self._hole_parameters)
            nominal_score = match_scores[
                search_mm - max_error_mm : search_mm + max_error_mm + 1
            ].max()
            if best_score < parameters.min_hole_count - 0.5:
                continue  # too few echoes; the function check handles a silent probe
            if best_score - nominal_score >= parameters.misfit_margin_holes:
                state.out_by_mm[channel.name] = shift_mm
            elif abs(shift_mm) <= max_error_mm:
                state.out_by_mm.pop(channel.name, None)
                has_fit = True
                if self._profile.graded:
                    peaks_db = [
                        peak_db
                        for part in parts
                        for peak_db in _measure_peaks_db(
                            part[0], channel, part[1], shift_mm, self._hole_parameters
                        )
                    ]
                    state.levels.setdefault(channel.name, HoleLevels()).update_level(
                        median(peaks_db), position, self._parameters
                    )
        if has_fit and not state.out_by_mm:
            state.fitted_at = position
