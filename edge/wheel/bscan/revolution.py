"""One revolution of a wheel, assembled from A-scans as they arrive."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge.core.array_types import Flags, Ints, Pixels
from edge.core.events import WheelAlarm
from edge.core.messages import AScans
from edge.link.profile import WheelProfile
from edge.wheel.bscan import rendering
from edge.wheel.bscan.interface_gate import InterfaceGate
from edge.wheel.parameters import DEFAULT_PARAMETERS, WheelParameters
from edge.wheel.recipe import Recipe

OVERLAP_MM = 100.0  # the start of the first two laps is stored separately for comparison

RevolutionFaultReason = Literal[
    "short_turn", "lost_frames", "coupling", "noise", "encoder", "instrument", "engine", "restart",
    "repeating", "back_wall", "gain",
]  # fmt: skip


@dataclass(frozen=True)
class InvalidScan:
    """A fault that invalidates the entire revolution."""

    reason: RevolutionFaultReason
    detail: str


class Revolution:
    """The B-scans of one revolution, as `columns` [columns, channels, rows].

    Position 0 is the first step received, and row 0 is the start of the entry echo. If the wheel
    rotates further, the second lap fills gaps in the first.
    """

    def __init__(
        self,
        profile: WheelProfile,
        recipe: Recipe,
        keeps_samples: bool = False,
        parameters: WheelParameters = DEFAULT_PARAMETERS,
    ) -> None:
        self.parameters = parameters
        self.profile, self.recipe, self.step_count = profile, recipe, recipe.get_step_count(profile)
        self.steps_per_column, row_count = (
            rendering.get_steps_per_column(profile.step_mm),
            rendering.get_row_count(profile),
        )
        shape = math.ceil(self.step_count / self.steps_per_column), profile.channels, row_count
        self.columns = np.zeros(shape, np.uint8)
        self.column_mm = self.steps_per_column * profile.step_mm
        self.depth_mm = profile.start_mm + profile.range_mm
        self.row_mm = self.depth_mm / row_count
        self.length_mm = round(self.step_count * profile.step_mm, 1)
        self.water_path_mm = np.zeros(shape[:2], np.float32)  # before each column's entry echo
        self.lap_overlaps = np.zeros(
            (2, math.ceil(OVERLAP_MM / self.column_mm), *shape[1:]), np.uint8
        )
        # Raw A-scans [steps, channels, samples], for a model trained on vendor images.
        raw_step_count = self.step_count if keeps_samples else 0
        self.samples = np.zeros((raw_step_count, profile.channels, profile.samples), np.uint8)
        self.received_mask = np.zeros((self.step_count, profile.channels), bool)
        self.uncoupled_mask = np.zeros_like(self.received_mask)
        self.reached_steps = np.zeros(profile.channels, np.int64)  # per channel
        self._origin_step: int | None = None
        self._interface_gate = InterfaceGate(profile, parameters.interface_gate)
        self.datum_deg = 0.0  # the angle of position 0
        self.alarms: list[WheelAlarm] = []  # set when the job finishes
        self.invalid_scan: InvalidScan | None = None

    @property
    def revolution_count(self) -> float:
        """The number of revolutions scanned on the channel that is furthest behind."""
        return float(self.reached_steps.min() / self.step_count)

    @property
    def overrun_mm(self) -> float:
        return float((self.reached_steps.min() - self.step_count) * self.profile.step_mm)

    @property
    def is_complete(self) -> bool:
        return self.revolution_count >= 1 and bool(self.received_mask.all())

    def add_scans(self, scans: AScans) -> None:
        step_count, channel_count, sample_count = scans.samples.shape
        channels = slice(scans.first_channel, scans.first_channel + channel_count)
        if channels.stop > self.profile.channels or sample_count != self.profile.samples:
            description = f"channel {channels.stop - 1} of {sample_count} samples"
            self.invalid_scan = InvalidScan(
                "instrument", f"{description} does not fit the profile {self.profile.name}"
            )
            return
        self._origin_step = scans.first_step if self._origin_step is None else self._origin_step
        if not step_count:
            return
        first_step = scans.first_step - self._origin_step
        reverse_steps = int(self.reached_steps[channels].max()) - first_step
        if (
            reverse_steps > self.parameters.revolution.max_reverse_steps
            or first_step > 2 * self.step_count
            or scans.quality_flag in ("encoder", "overspeed")
        ):
            self.invalid_scan = InvalidScan(
                "encoder", "the encoder went back, jumped or reported a fault"
            )
            return
        self.reached_steps[channels] = np.maximum(
            self.reached_steps[channels], first_step + step_count
        )
        stored_count = 0
        while stored_count < step_count:
            lap, step = divmod(first_step + stored_count, self.step_count)
            samples = scans.samples[stored_count : stored_count + self.step_count - step]
            self._store_samples(samples, lap, step, channels)
            self.received_mask[step : step + len(samples), channels] = True
            self.uncoupled_mask[step : step + len(samples), channels] |= (
                scans.quality_flag == "coupling"
            )
            stored_count += len(samples)

    def _store_samples(self, samples: Pixels, lap: int, step: int, channels: slice) -> None:
        aligned, edges = self._interface_gate(
            rendering.reduce_steps_to_columns(samples, self.steps_per_column, step), channels
        )
        resized, column = (
            rendering.resize_max_pool(aligned, self.columns.shape[2]),
            step // self.steps_per_column,
        )
        self.water_path_mm[column : column + len(edges), channels] = edges * self.profile.sample_mm
        for buffer in (self.columns, *(self.lap_overlaps[lap : lap + 1] if lap >= 0 else ())):
            destination = buffer[column : column + len(resized), channels]
            np.maximum(destination, resized[: len(destination)], out=destination)
        destination = self.samples[step : step + len(samples), channels]
        np.maximum(destination, samples[: len(destination)], out=destination)

    def get_received_mask(self, first_column: int, column_count: int) -> Flags:
        """Return the received mask [steps, channels] for a column range, wrapping at the seam."""
        steps = np.arange(
            first_column * self.steps_per_column - 1,
            (first_column + column_count) * self.steps_per_column + 1,
        )
        return self.received_mask.take(steps, 0, mode="wrap")

    def get_wrapped_columns(self, first_column: int, column_count: int) -> slice | Ints:
        """Return an index for `column_count` columns from `first_column`, wrapping at the seam."""
        if first_column >= 0 and first_column + column_count <= len(self.columns):
            return slice(first_column, first_column + column_count)
        return np.arange(first_column, first_column + column_count) % len(self.columns)

    def render_sector(
        self, first_column: int, top_row: int, channels: slice = slice(None)
    ) -> Pixels:
        """Render images [channels, HEIGHT, WIDTH, 1] from `first_column` and `top_row`."""
        return rendering.crop_tile(
            self.columns[self.get_wrapped_columns(first_column, rendering.WIDTH), channels], top_row
        )
