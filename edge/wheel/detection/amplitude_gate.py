"""The amplitude gate, which runs in parallel with the network: a strong echo needs no box.

Both the gate and the network's boxes mark pixels of the revolution. Connected marks form a cluster,
which is then sized. `ceiling` is the noise ceiling, as [channels, rows].
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats, Ints, Pixels
from edge.core.image_codec import cv2
from edge.wheel.bscan.rendering import (
    BLOCK_COLUMNS,
    FULL_SCALE_LEVEL,
    SATURATION_LEVEL,
    compute_block_means,
)
from edge.wheel.bscan.revolution import Revolution
from edge.wheel.detection.tiled_inference import RevolutionBoxes
from edge.wheel.parameters import AmplitudeGateParameters
from edge.wheel.quality.noise_floor import NoiseFloor
from edge.wheel.quality.signal_checks import get_grass_rows

_NEIGHBOUR_OFFSETS = np.arange(-1, 2)


@dataclass(frozen=True)
class Cluster:
    first_column: int  # the cluster may wrap around the seam
    column_count: int
    channels: slice
    rows: slice
    mask: Flags  # [column_count, rows]


def apply_binomial_filter(values: Floats | Pixels, axis: int = 0) -> Floats:
    """Smooth with the kernel [1, 2, 1] / 4 along `axis`, which shrinks by two."""
    rows = values.swapaxes(0, axis).astype(np.float32)
    return (rows[:-2] / 4 + rows[1:-1] / 2 + rows[2:] / 4).swapaxes(0, axis)


def _find_nonzero(marks: Flags) -> tuple[Ints, ...]:
    """Return the same as np.nonzero, which is ten times slower on three axes."""
    return np.unravel_index(np.flatnonzero(marks), marks.shape)


def _get_neighbour_channels(channel: Ints, channel_count: int) -> Ints:
    """Return each channel between its two neighbours as [..., 3], reflected at the ends."""
    neighbours = abs(channel[..., None] + _NEIGHBOUR_OFFSETS)
    return np.where(neighbours >= channel_count, max(channel_count - 2, 0), neighbours)


def _detect_strong_echoes(revolution: Revolution, ceiling: Floats) -> Flags:
    """Return a mask of strong echoes that span a beam width or an adjacent channel.

    A noise spike does neither.
    """
    parameters = revolution.parameters.amplitude_gate
    has_headroom = parameters.neighbour_ratio * ceiling < SATURATION_LEVEL
    limit = np.minimum(parameters.strong_echo_ratio * ceiling, SATURATION_LEVEL)
    threshold_levels = np.where(has_headroom, limit, np.inf).clip(max=256) - 1
    marks: Flags = revolution.columns > threshold_levels.astype(np.uint8)
    column, channel, row = _find_nonzero(marks)
    rows = (row[:, None] + np.arange(-1, 2)).clip(0, marks.shape[2] - 1)

    def has_neighbour_echo(column_offset: int, channel_offset: int) -> Flags:
        other_channel = channel + channel_offset
        is_valid_channel = (other_channel >= 0) & (other_channel < marks.shape[1])
        other_channel = other_channel.clip(0, marks.shape[1] - 1)[:, None]
        neighbour_levels = revolution.columns[
            (column[:, None] + column_offset) % len(marks), other_channel, rows
        ]
        has_echo: Flags = is_valid_channel & (
            neighbour_levels > parameters.neighbour_ratio * ceiling[other_channel, rows]
        ).any(1)
        return has_echo

    has_previous, has_next = has_neighbour_echo(-1, 0), has_neighbour_echo(1, 0)
    marks[column, channel, row] = (has_previous & has_next) | (
        (has_previous | has_next) & (has_neighbour_echo(0, -1) | has_neighbour_echo(0, 1))
    )
    return marks


def _mark_long_echoes(
    marks: Flags, revolution: Revolution, ceiling: Floats, usable_mask: Flags
) -> None:
    limit = revolution.parameters.amplitude_gate.long_echo_ratio * ceiling
    block, channel, row = _find_nonzero(
        (compute_block_means(revolution.columns) >= limit) & usable_mask[..., None]
    )
    columns = np.minimum(block * BLOCK_COLUMNS, len(marks) - BLOCK_COLUMNS)[:, None] + np.arange(
        BLOCK_COLUMNS
    )
    index = columns, channel[:, None], row[:, None]
    above_limit = revolution.columns[index] >= limit[channel, row][:, None]
    marks[index] |= above_limit & (above_limit.sum(1, keepdims=True) >= BLOCK_COLUMNS / 2)


def _compute_smoothed_ratios(
    revolution: Revolution, ceiling: Floats, column: Ints, channel: Ints, row: Ints
) -> Floats:
    """Return these pixels' ratio to the noise ceiling, smoothed over columns and channels."""
    neighbours = _get_neighbour_channels(channel, revolution.profile.channels)
    columns = (column[:, None, None] + _NEIGHBOUR_OFFSETS[:, None]) % len(revolution.columns)
    levels = revolution.columns[columns, neighbours[:, None], row[:, None, None]]
    return apply_binomial_filter(
        apply_binomial_filter(levels, 1)[:, 0] / ceiling[neighbours, row[:, None]], 1
    )[:, 0]


def _mark_wide_echoes(
    marks: Flags, revolution: Revolution, ceiling: Floats, usable_mask: Flags
) -> None:
    """Mark weak echoes that span several channels.

    The threshold is measured on this wheel, because overlapping beams receive correlated grain
    noise.
    """
    parameters = revolution.parameters.amplitude_gate
    rng, rows = np.random.default_rng(0), get_grass_rows(revolution)
    column, channel, row = rng.integers(
        (0, 0, rows.start), (*marks.shape[:2], rows.stop), (parameters.sampled_pixel_count, 3)
    ).T
    is_usable = usable_mask[column // BLOCK_COLUMNS, channel]
    if not is_usable.any():
        return
    median_ratio, high_ratio = np.quantile(
        _compute_smoothed_ratios(
            revolution, ceiling, column[is_usable], channel[is_usable], row[is_usable]
        ),
        (0.5, 0.84),
    )
    min_ratio = max(
        parameters.wide_echo_ratio,
        median_ratio + parameters.wide_echo_spreads * (high_ratio - median_ratio),
    )
    above_limit = revolution.columns > (min_ratio * ceiling).clip(max=FULL_SCALE_LEVEL).astype(
        np.uint8
    )
    column, channel, row = _find_nonzero(
        np.greater(above_limit, marks, out=above_limit)
    )  # excludes marked pixels
    is_echo = usable_mask[column // BLOCK_COLUMNS, channel] & (
        _compute_smoothed_ratios(revolution, ceiling, column, channel, row) >= min_ratio
    )
    marks[column[is_echo], channel[is_echo], row[is_echo]] = True


def _mark_boxed_echoes(
    marks: Flags,
    revolution: Revolution,
    ceiling: Floats,
    detections: RevolutionBoxes,
    threshold: float,
) -> None:
    """Mark echoes inside the network's boxes.

    The threshold is lower across adjacent channels, where a reflector appears and grain does not.
    """
    parameters = revolution.parameters.amplitude_gate
    for box_index, channels in enumerate(
        _get_neighbour_channels(detections.channel, revolution.profile.channels)
    ):
        first_column, column_count, rows = detections.get_pixel_extent(box_index, revolution)
        columns = np.arange(first_column - 1, first_column + column_count + 1) % len(marks)
        levels = apply_binomial_filter(revolution.columns[..., rows][columns[:, None], channels])
        ratios = levels / ceiling[channels, rows]
        threshold_factor = (
            1 if detections.boxes.score[box_index] >= threshold else parameters.low_score_factor
        )
        is_echo = (
            apply_binomial_filter(ratios, 1)[:, 0]
            >= threshold_factor * parameters.boxed_wide_echo_ratio
        )
        is_echo |= ratios[:, 1] >= threshold_factor * parameters.boxed_echo_ratio
        is_echo |= (levels[:, 1] >= SATURATION_LEVEL) & (ratios[:, 1] >= parameters.neighbour_ratio)
        marks[columns[1:-1], channels[1], rows] |= is_echo


def _label_components(marked: Flags, parameters: AmplitudeGateParameters) -> Ints:
    """Return connected-component labels [columns, rows], merged across the seam."""
    radius = parameters.cluster_radius_columns
    kernel = np.ones((2 * radius + 1, 2 * parameters.cluster_radius_rows + 1), np.uint8)
    wrapped = np.pad(marked, ((radius, radius), (0, 0)), "wrap").view(np.uint8)
    dilated = cv2.dilate(wrapped, kernel)[radius:-radius]
    labels = np.asarray(cv2.connectedComponents(dilated)[1], np.int32)
    while len(
        split_rows := np.flatnonzero((labels[0] != labels[-1]) & (dilated[0] & dilated[-1] > 0))
    ):
        labels[labels == labels[-1, split_rows[0]]] = labels[0, split_rows[0]]
    return labels * marked


def _split_at_gaps(indices: Ints, max_gap: int) -> list[Ints]:
    return np.split(indices, np.flatnonzero(np.diff(indices) > max_gap + 1) + 1)


def _split_by_channel(
    column: Ints, channel: Ints, row: Ints, total_columns: int, parameters: AmplitudeGateParameters
) -> Iterator[Cluster]:
    """Split one component of the side view into clusters of adjacent channels."""
    for channels in _split_at_gaps(
        np.flatnonzero(np.bincount(channel)), parameters.max_cluster_gap_channels
    ):
        in_group = (channel >= channels[0]) & (channel <= channels[-1])
        columns, group_rows = np.flatnonzero(np.bincount(column[in_group])), row[in_group]
        first_column = int(columns[np.diff(columns, prepend=columns[-1] - total_columns).argmax()])
        column_offsets = (column[in_group] - first_column) % total_columns
        marks = np.zeros((column_offsets.max() + 1, np.ptp(group_rows) + 1), bool)
        marks[column_offsets, group_rows - group_rows.min()] = True
        rows = slice(int(group_rows.min()), int(group_rows.max()) + 1)
        yield Cluster(
            first_column, len(marks), slice(int(channels[0]), int(channels[-1]) + 1), rows, marks
        )


def find_clusters(
    revolution: Revolution,
    noise_floor: NoiseFloor,
    detections: RevolutionBoxes,
    threshold: float,
    usable_mask: Flags,
) -> list[Cluster]:
    """Return at most max_cluster_count + 1 clusters, the largest first.

    Outside `usable_mask` [blocks, channels] only strong echoes count, because the grain of a
    stalled wheel resembles a weak flaw.
    """
    parameters = revolution.parameters.amplitude_gate
    marks = _detect_strong_echoes(revolution, noise_floor.ceiling_levels)
    _mark_long_echoes(marks, revolution, noise_floor.ceiling_levels, usable_mask)
    _mark_wide_echoes(marks, revolution, noise_floor.ceiling_levels, usable_mask)
    column = detections.boxes.corners[:, ::2].mean(1).astype(int) % len(marks)
    _mark_boxed_echoes(
        marks,
        revolution,
        noise_floor.ceiling_levels,
        detections[usable_mask[column // BLOCK_COLUMNS, detections.channel]],
        threshold,
    )
    column, channel, row = _find_nonzero(marks)
    side_view = np.zeros((len(marks), marks.shape[2]), bool)
    side_view[column, row] = True
    label = _label_components(side_view, parameters)[column, row]
    order = np.argsort(label, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(label[order])) + 1) if len(order) else []
    return [
        cluster
        for group in sorted(groups, key=len, reverse=True)[: parameters.max_cluster_count + 1]
        for cluster in _split_by_channel(
            column[group], channel[group], row[group], len(marks), parameters
        )
    ][: parameters.max_cluster_count + 1]
