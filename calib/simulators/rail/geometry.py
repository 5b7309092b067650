"""Scene primitives, independent of the trolley, so that another instrument can scan them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edge.core.array_types import Floats

# A reflector that is smaller than the beam gains 6 to 12 dB when its size doubles.
SIZE_DOUBLING_GAIN_DB = 6.0
MIN_DEPTH_MM = 7.0


@dataclass(frozen=True)
class PointReflectors:
    feature_index: int  # The feature that was under construction when these were added.
    channel: int
    x_mm: Floats
    depth_mm: Floats
    peak_db: Floats
    owner_index: int
    radius_mm: float
    spread: Floats
    probe_range_mm: tuple[float, float]

    def create_mirrored(self, track_length_mm: float) -> PointReflectors:
        first_mm, last_mm = self.probe_range_mm
        return replace(
            self,
            x_mm=track_length_mm - self.x_mm,
            probe_range_mm=(track_length_mm - last_mm, track_length_mm - first_mm),
        )

    def create_doubled(self, root_mm: float, height_mm: float) -> PointReflectors:
        depth_mm = 2 * self.depth_mm - self.depth_mm[:1]
        return replace(
            self,
            x_mm=2 * self.x_mm - root_mm,
            depth_mm=depth_mm.clip(MIN_DEPTH_MM, np.maximum(self.depth_mm, height_mm)),
            peak_db=self.peak_db + SIZE_DOUBLING_GAIN_DB,
        )


@dataclass(frozen=True)
class PlanarReflector:
    """A planar face. It is wider than the beam, so growth adds length but no amplitude."""

    feature_index: int
    channel: int
    x_mm: Floats
    depth_mm: Floats
    amplitude_db: Floats
    owner_index: int

    def create_mirrored(self, track_length_mm: float) -> PlanarReflector:
        x_mm = track_length_mm - self.x_mm[::-1]
        return replace(
            self, x_mm=x_mm, depth_mm=self.depth_mm[::-1], amplitude_db=self.amplitude_db[::-1]
        )

    def create_doubled(self, root_mm: float, height_mm: float) -> PlanarReflector:
        return replace(self, x_mm=2 * self.x_mm - root_mm)


@dataclass(frozen=True)
class BackWallShadow:
    feature_index: int
    x_mm: Floats  # The start and the end.
    loss_db: float

    def create_mirrored(self, track_length_mm: float) -> BackWallShadow:
        return replace(self, x_mm=track_length_mm - self.x_mm[::-1])

    def create_doubled(self, root_mm: float, height_mm: float) -> BackWallShadow:
        return replace(self, x_mm=2 * self.x_mm - root_mm)


ScenePrimitive = PointReflectors | PlanarReflector | BackWallShadow
