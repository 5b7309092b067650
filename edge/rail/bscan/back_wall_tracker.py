"""Track the rail's height from its back wall echo."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.link.profile import RailProfile
from edge.rail.bscan.projection import Points
from edge.rail.parameters import DEFAULT_RAIL_PARAMETERS, BackWallParameters


def mask_base_echoes(
    points: Points,
    normal_channel: int,
    height_mm: float,
    foot_thickness_mm: float = DEFAULT_RAIL_PARAMETERS.back_wall.foot_thickness_mm,
) -> Flags:
    """Return a mask of the 0° echoes from the base or beyond it, not from inside the rail."""
    at_base: Flags = (points.depth_mm >= height_mm - foot_thickness_mm) & (
        points.channel == normal_channel
    )
    return at_base


@dataclass(frozen=True)
class BackWall:
    channel: int
    height_mm: float
    x_mm: Floats  # [steps]: positions of the 0° probe
    detected: Flags  # [steps]
    missing_step_count: int  # steps without a back wall echo
    mean_amplitude_db: float | None
    foot_thickness_mm: float

    def mask_points(self, points: Points) -> Flags:
        return mask_base_echoes(points, self.channel, self.height_mm, self.foot_thickness_mm)


class BackWallTracker:
    """Tracks gradual changes of the rail's height.

    After a sudden step the back wall counts as missing, which is a finding, until a full window has
    shown the new height.
    """

    def __init__(self, profile: RailProfile, parameters: BackWallParameters) -> None:
        self._parameters = parameters
        self._normal_channel, self._height_mm = profile.normal_channel_index, profile.rail_height_mm
        self._offset_mm = profile.channels[profile.normal_channel_index].offset_mm

    def track_back_wall(
        self, points: Points, steps_mm: Floats, span_mm: tuple[float, float]
    ) -> BackWall:
        """Return the back wall within `span_mm`, from carriage positions and their echoes."""
        parameters = self._parameters
        normal_indices = (points.channel == self._normal_channel).nonzero()[0]
        depth_mm = points.depth_mm[normal_indices]
        at_base = abs(depth_mm - self._height_mm) <= parameters.height_tolerance_mm
        base_echo_count = np.count_nonzero(at_base)
        if base_echo_count < parameters.reacquisition_fraction * len(steps_mm):
            self._reacquire_height(
                depth_mm[points.amplitude_db[normal_indices] >= 0], len(steps_mm)
            )
            at_base = abs(depth_mm - self._height_mm) <= parameters.height_tolerance_mm
        elif 0 < base_echo_count < len(normal_indices):
            # A line at the edge of the tolerance lies only partly within it.
            at_base |= abs(depth_mm - depth_mm[at_base].mean()) <= 2 * parameters.line_tolerance_mm
        back_wall_indices = normal_indices[at_base]
        detected = np.zeros(len(steps_mm), bool)
        detected[steps_mm.searchsorted(points.carriage_mm[back_wall_indices])] = True
        mean_db = None
        if len(back_wall_indices) > parameters.min_tracking_fraction * len(steps_mm):
            self._height_mm = float(depth_mm[at_base].sum()) / len(back_wall_indices)
            mean_db = float(points.amplitude_db[back_wall_indices].sum()) / len(back_wall_indices)
        x_mm = steps_mm + self._offset_mm
        first, last = x_mm.searchsorted(span_mm).tolist()
        x_mm, detected = x_mm[first:last], detected[first:last]
        missing_count = len(detected) - int(np.count_nonzero(detected))
        return BackWall(
            self._normal_channel,
            self._height_mm,
            x_mm,
            detected,
            missing_count,
            mean_db,
            parameters.foot_thickness_mm,
        )

    def _reacquire_height(self, depth_mm: Floats, step_count: int) -> None:
        """Take the deepest line: a horizontal flaw can lie above the back wall, not below it."""
        parameters = self._parameters
        (min_mm, max_mm), line_mm = parameters.height_range_mm, parameters.line_tolerance_mm
        depth_mm = np.sort(depth_mm[(depth_mm >= min_mm) & (depth_mm <= max_mm)])
        neighbour_counts = depth_mm.searchsorted(depth_mm + line_mm) - depth_mm.searchsorted(
            depth_mm - line_mm
        )
        if len(
            line_depths_mm := depth_mm[
                neighbour_counts > parameters.min_tracking_fraction * step_count
            ]
        ):
            self._height_mm = float(line_depths_mm[-1])
