"""Separation of a cluster into echoes, and sizing of each by the 6 dB drop method."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats
from edge.core.image_codec import cv2
from edge.wheel.bscan.rendering import SATURATION_LEVEL
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.amplitude_gate import Cluster, apply_binomial_filter
from edge.wheel.quality.noise_floor import NoiseFloor

HALF_AMPLITUDE = 0.5


@dataclass(frozen=True, kw_only=True)
class Echo:
    """A sized echo. Positions count from step 0, and may exceed the revolution at the seam."""

    from_mm: float
    to_mm: float
    depth_mm: float  # at its peak
    shallowest_mm: float
    deepest_mm: float
    max_depth_mm: float  # includes weaker peaks that are connected to it
    peak_level: float  # in screen levels
    is_weak: bool
    channel: int  # of its peak
    channels: range
    channel_peak_levels: tuple[float, ...]  # one per element of `channels`
    column: int  # of its peak
    rows: tuple[int, int]

    @property
    def centre_mm(self) -> float:
        return (self.from_mm + self.to_mm) / 2

    @property
    def length_mm(self) -> float:
        return self.to_mm - self.from_mm


def _find_connected_region(image: Floats, peak: tuple[int, int], min_level: float) -> Flags:
    """Return the connected region around `peak` whose levels are at least `min_level`."""
    labels = cv2.connectedComponents((image >= min_level).view(np.uint8))[1]
    region: Flags = labels == labels[peak]
    return region


def _interpolate_crossing(inner: Floats, outer: Floats, edge_level: float) -> Floats:
    """Return where the level crosses `edge_level`, as a fraction from `inner` to `outer`."""
    fraction: Floats = np.clip((inner - edge_level) / np.maximum(inner - outer, 1e-3), 0, 1)
    return fraction


class _Patch:
    """A cluster with padding. `image` [columns, rows] has only the levels above the noise."""

    def __init__(self, cluster: Cluster, revolution: Revolution, noise_floor: NoiseFloor) -> None:
        parameters = revolution.parameters.sizing
        self._turn, self._surface_mm, total_columns = (
            revolution,
            noise_floor.surface_mm,
            len(revolution.columns),
        )
        column_count = min(cluster.column_count + 2 * parameters.padding_columns, total_columns)
        column_offset = (column_count - cluster.column_count) // 2
        self._first_column, self._channels = cluster.first_column - column_offset, cluster.channels
        self._top_row = max(0, cluster.rows.start - parameters.padding_rows)
        rows = slice(self._top_row, cluster.rows.stop + parameters.padding_rows)
        raw_levels = revolution.columns[:, cluster.channels, rows][
            revolution.get_wrapped_columns(self._first_column - 1, column_count + 2)
        ]
        self._raw_levels, self._ceiling = (
            raw_levels[1:-1],
            noise_floor.ceiling_levels[cluster.channels, rows],
        )
        self._smoothed_levels = apply_binomial_filter(raw_levels)
        self._echo_levels = self._smoothed_levels * (self._smoothed_levels > self._ceiling)
        self.image: Floats = self._echo_levels.max(1)
        self.marks = np.zeros(self.image.shape, bool)
        row_offset = cluster.rows.start - self._top_row
        self.marks[
            column_offset : column_offset + cluster.column_count,
            row_offset : row_offset + cluster.mask.shape[1],
        ] = cluster.mask

    def compute_ceiling_ratio(self, pixel: tuple[int, int]) -> float:
        return float(
            (self._smoothed_levels[pixel[0], :, pixel[1]] / self._ceiling[:, pixel[1]]).max()
        )

    def compute_depth_mm(self, row: float, channel: int) -> float:
        path_mm = (self._top_row + row) * self._turn.row_mm - self._surface_mm
        return max(0, path_mm * self._turn.profile.get_vertical_component(channel))

    def _select_sizing_image(self, region: Flags, peak: tuple[int, int]) -> tuple[Floats, Flags]:
        """Return the image and region to size.

        A saturated echo has no measurable 6 dB drop, so an unsaturated outer channel is used.
        """
        channel_levels = self._echo_levels.transpose(0, 2, 1)[region].max(0)
        is_measurable = (channel_levels < SATURATION_LEVEL) & (
            channel_levels
            >= self._turn.parameters.sizing.min_sizing_channel_ratio * self._ceiling[:, peak[1]]
        )
        if self.image[peak] < SATURATION_LEVEL or not is_measurable.any():
            return self.image, region
        image = self._echo_levels[:, (channel_levels * is_measurable).argmax()]
        sizing_region = region & (image >= HALF_AMPLITUDE * image[region].max())
        return image, sizing_region

    def _measure_edges(
        self, image: Floats, region: Flags, edge_fraction: float = HALF_AMPLITUDE
    ) -> tuple[float, float, Floats, Floats]:
        """Return the echo's start and end in columns, and each column's top and bottom in rows.

        A pixel holds the maximum of its samples, which on a flank is the one nearest to the echo.
        """
        edge_level, columns = edge_fraction * image[region].max(), np.flatnonzero(region.any(1))
        first_rows = region[columns].argmax(1)
        last_rows = region.shape[1] - 1 - region[columns, ::-1].argmax(1)
        padded = np.pad(
            np.where(image > 0, image, self._smoothed_levels.max(1).clip(max=edge_level / 2)), 1
        )
        tops = (
            first_rows
            + 1
            - _interpolate_crossing(
                padded[columns + 1, first_rows + 1], padded[columns + 1, first_rows], edge_level
            )
        )
        bottoms = last_rows + _interpolate_crossing(
            padded[columns + 1, last_rows + 1], padded[columns + 1, last_rows + 2], edge_level
        )
        column_levels = padded[:, 1 + first_rows.min() : 2 + last_rows.max()].max(1)
        first_index, last_index = columns[0] + 1, columns[-1] + 1
        inset = 1 - 0.5 / self._turn.steps_per_column
        start = (
            first_index
            - 1
            + inset
            - float(
                _interpolate_crossing(
                    column_levels[first_index], column_levels[first_index - 1], edge_level
                )
            )
        )
        end = (
            last_index
            - inset
            + float(
                _interpolate_crossing(
                    column_levels[last_index], column_levels[last_index + 1], edge_level
                )
            )
        )
        if len(columns) == len(self._turn.columns):
            start, end = 0, len(columns)
        return (
            start,
            max(end, start + 1),
            np.minimum(tops, last_rows + 0.5),
            np.maximum(bottoms, first_rows + 0.5),
        )

    def measure_echo(self, peak: tuple[int, int], region: Flags, shoulder_rows: list[int]) -> Echo:
        parameters = self._turn.parameters.sizing
        revolution, channel_levels = self._turn, self._echo_levels.transpose(0, 2, 1)[region].max(0)
        image, sizing_region = self._select_sizing_image(region, peak)
        start, end, tops, bottoms = self._measure_edges(image, sizing_region)
        if (
            image is self.image
            and np.count_nonzero(self._echo_levels[peak[0]] >= SATURATION_LEVEL)
            >= parameters.min_saturated_pixels
        ):
            start, end, *_ = self._measure_edges(
                image,
                sizing_region & (image >= parameters.saturated_edge_fraction * image[peak]),
                parameters.saturated_edge_fraction,
            )
        is_weak = (
            self.compute_ceiling_ratio(peak) < parameters.weak_echo_ratio
            and image[peak] < SATURATION_LEVEL
        )
        peak_columns = slice(max(0, peak[0] - 1), peak[0] + 2)
        raw_levels = self._raw_levels[peak_columns, :, peak[1]].max(0)
        echo_channels = self._channels.start + np.flatnonzero(
            channel_levels >= HALF_AMPLITUDE * channel_levels.max()
        )
        peak_channels = np.flatnonzero(channel_levels >= channel_levels.max())
        channel = self._channels.start + int(peak_channels[len(peak_channels) // 2])
        peak_region = sizing_region & (image >= 0.9 * image[sizing_region].max())
        row = float(np.average(np.nonzero(peak_region)[1], weights=image[peak_region])) + 0.5
        rows = np.flatnonzero(region.any(0)) + self._top_row
        return Echo(
            from_mm=(self._first_column + start) * revolution.column_mm,
            to_mm=(self._first_column + end) * revolution.column_mm,
            depth_mm=self.compute_depth_mm(row, channel),
            shallowest_mm=self.compute_depth_mm(min(float(tops.min()), row), channel),
            deepest_mm=self.compute_depth_mm(max(float(bottoms.max()), row), channel),
            max_depth_mm=self.compute_depth_mm(
                max(float(bottoms.max()), row, *shoulder_rows), channel
            )
            + parameters.weak_echo_depth_margin_mm * is_weak,
            peak_level=float(raw_levels[peak_channels].max()),
            channel_peak_levels=tuple(
                raw_levels[
                    echo_channels[0] - self._channels.start : echo_channels[-1]
                    - self._channels.start
                    + 1
                ].tolist()
            ),
            is_weak=bool(is_weak),
            channel=channel,
            channels=range(int(echo_channels[0]), int(echo_channels[-1]) + 1),
            column=self._first_column + peak[0],
            rows=(int(rows[0]), int(rows[-1]) + 1),
        )


def measure_echoes(cluster: Cluster, revolution: Revolution, noise_floor: NoiseFloor) -> list[Echo]:
    """Return the cluster's echoes, the strongest first.

    A peak on the flank of a stronger one is a shoulder of that echo, not a separate echo.
    """
    parameters = revolution.parameters.sizing
    patch = _Patch(cluster, revolution, noise_floor)
    image, kernel = patch.image, np.ones((3, 3), np.uint8)
    remaining_peaks = (image >= cv2.dilate(image, kernel)) & (image > 0)
    remaining_peaks &= cv2.dilate(patch.marks.view(np.uint8), kernel) > 0
    peaks: list[tuple[tuple[int, int], Flags, list[int]]] = []
    for _ in range(parameters.max_peak_count):
        if not remaining_peaks.any():
            break
        column, row = np.unravel_index((image * remaining_peaks).argmax(), image.shape)
        peak = int(column), int(row)
        core = _find_connected_region(image, peak, parameters.valley_fraction * image[peak])
        deepest_row = int(np.flatnonzero((remaining_peaks & core).any(0))[-1])
        remaining_peaks &= ~core
        if parent_peaks := [
            (other, shoulder_rows) for other, _, shoulder_rows in peaks if core[other]
        ]:
            is_within_parent = any(
                _find_connected_region(image, parent, HALF_AMPLITUDE * image[parent])[peak]
                for parent, _ in parent_peaks
            )
            if (
                not is_within_parent
                and patch.compute_ceiling_ratio(peak) >= parameters.min_secondary_peak_ratio
            ):
                parent_peaks[0][1].append(deepest_row + parameters.shoulder_margin_rows)
        elif (
            not peaks
            or patch.compute_ceiling_ratio(peak) >= parameters.min_secondary_peak_ratio
            or image[peak] >= SATURATION_LEVEL
            or np.count_nonzero(core.any(1)) >= parameters.min_secondary_peak_columns
        ):
            peaks.append((peak, core, []))
    echoes = []
    for peak, core, shoulder_rows in peaks:
        region = _find_connected_region(image, peak, HALF_AMPLITUDE * image[peak])
        has_several_peaks = sum(bool(region[other]) for other, *_ in peaks) > 1
        echoes.append(
            patch.measure_echo(peak, core if has_several_peaks else region, shoulder_rows)
        )
    return echoes
