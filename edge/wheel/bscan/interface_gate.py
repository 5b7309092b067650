"""The interface gate: aligns each A-scan to its entry echo, which moves with the water path."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge.core.array_types import Ints, Pixels
from edge.link.profile import WheelProfile
from edge.wheel.parameters import DEFAULT_PARAMETERS, InterfaceGateParameters


def has_water_path(
    scans: Pixels,
    sample_mm: float,
    parameters: InterfaceGateParameters = DEFAULT_PARAMETERS.interface_gate,
) -> bool:
    """Return whether the signal before the first strong echo is too low to come from steel."""
    mean_scan = np.median(scans[:: max(1, len(scans) // 16)], 0).mean(0)
    edge_index = int((mean_scan >= parameters.max_edge_level).argmax())
    water_offset_mm, steel_offset_mm = parameters.water_and_steel_offsets_mm
    water_samples = mean_scan[: max(0, edge_index - round(water_offset_mm / sample_mm))]
    steel_samples = mean_scan[edge_index + round(steel_offset_mm / sample_mm) :]
    return bool(
        len(water_samples)
        and len(steel_samples)
        and np.median(water_samples)
        < parameters.max_water_to_grass_ratio * np.median(steel_samples)
    )


class InterfaceGate:
    """Aligns A-scans to their entry echo.

    An A-scan that starts below the surface has no entry echo, and is padded to the profile's
    `start_mm` instead.
    """

    def __init__(
        self,
        profile: WheelProfile,
        parameters: InterfaceGateParameters = DEFAULT_PARAMETERS.interface_gate,
    ) -> None:
        self._profile, self._sample_mm = profile, profile.sample_mm
        self._parameters = parameters
        self._recent_edges = np.full((parameters.history_columns, profile.channels), -1)

    def __call__(self, scans: Pixels, channels: slice) -> tuple[Pixels, Ints]:
        """Return `scans` [columns, channels, samples] shifted to start at their entry echoes.

        The second result is the shift in samples, as [columns, channels].
        """
        if padding_samples := round(self._profile.start_mm / self._sample_mm):
            return np.pad(scans, ((0, 0), (0, 0), (padding_samples, 0))), np.zeros(
                scans.shape[:2], int
            )
        edges = self._find_entry_edges(scans, channels)
        sample_count = scans.shape[2]
        padded = np.zeros((*edges.shape, sample_count + edges.max()), np.uint8)
        padded[..., :sample_count] = scans
        column, channel = np.arange(len(edges))[:, None], np.arange(edges.shape[1])
        return sliding_window_view(padded, sample_count, 2)[column, channel, edges], edges

    def _find_entry_edges(self, scans: Pixels, channels: slice) -> Ints:
        """Return each entry echo's first sample, as [columns, channels].

        A running median predicts the edge. An earlier edge is treated as interference if an echo is
        still present at the predicted position.
        """
        parameters = self._parameters
        first_sample = min(round(self._profile.entry_from_mm / self._sample_mm), scans.shape[2] - 1)
        min_levels = parameters.edge_fraction * scans[..., first_sample:].max(2) + 1
        min_levels = min_levels.clip(max=parameters.max_edge_level).astype(np.uint8)
        edges = first_sample + (scans[..., first_sample:] >= min_levels[..., None]).argmax(2)
        previous_edges = self._recent_edges[:, channels]
        edge_history = np.concatenate(
            [np.where(previous_edges < 0, edges[:1], previous_edges), edges]
        )
        history_count = parameters.history_columns
        self._recent_edges[:, channels] = edge_history[-history_count:]
        predicted_edges = np.sort(sliding_window_view(edge_history, history_count + 1, 0))
        predicted_edges = predicted_edges[..., history_count // 2]
        rise_samples = round(parameters.edge_to_peak_mm / self._sample_mm)
        peak_indices = np.minimum(predicted_edges + rise_samples, scans.shape[2] - 1)
        has_predicted_echo = (
            np.take_along_axis(scans, peak_indices[..., None], 2)[..., 0] >= min_levels
        )
        is_early = edges < predicted_edges - parameters.max_early_edge_mm / self._sample_mm
        return np.where(has_predicted_echo & is_early, predicted_edges, edges)
