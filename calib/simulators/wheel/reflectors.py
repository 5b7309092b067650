"""The reflectors in a simulated wheel: flaws and plate holes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from calib.simulators.wheel.probe import compute_gaussian
from edge.core.array_types import Floats
from edge.wheel.bscan.rendering import PLATE_HOLE, RIM_CRACK, SURFACE

MIN_DETECTABLE_SNR_DB = 6.0
DEPTH_RANGES_MM = {
    SURFACE: (5, 7.5),
    "near_surface": (9.5, 17),
    "internal": (21, 58),
    RIM_CRACK: (63, 280),
}
SHORT_FLAW_HALF_LENGTH_RANGE_MM = (3.0, 22.0)
# The first is a fraction of all flaws, and the second of the long flaws.
LONG_FLAW_FRACTION, FULL_REVOLUTION_FRACTION = 0.25, 0.2
BOTTOM_CLEARANCE_MM = 9.0


@dataclass(frozen=True)
class Reflector:
    name: str
    position_mm: float  # The circumferential distance from step 0.
    depth_mm: float
    channel: float
    snr_db: float  # The peak signal-to-noise ratio.
    half_length_mm: float = 4  # Each half size is measured from the centre to the -6 dB point.
    half_thickness_mm: float = 0.8
    half_width_channels: float = 1.5
    slope: float = 0  # The depth change per mm of circumference.
    curvature: float = 0.01  # This models the tails of the echo's hyperbola.
    edge_falloff_mm: float = 5  # The distance in which the echo halves at each end.
    undulation_mm: float = 0  # The amplitude of a long flaw's depth variation.

    def get_channel_snr_db(self, channel: int) -> float:
        return self.snr_db - 6 * ((channel - self.channel) / self.half_width_channels) ** 2

    @property
    def echo_radius_mm(self) -> float:
        return self.half_length_mm + 2 * min(self.edge_falloff_mm, self.half_length_mm)

    def compute_envelope(self, offset_mm: Floats) -> Floats:
        edge_mm = min(self.edge_falloff_mm, self.half_length_mm)
        return compute_gaussian(
            np.maximum(abs(offset_mm) - self.half_length_mm + edge_mm, 0), edge_mm
        )

    def compute_ridge_depth_mm(self, offset_mm: Floats, circumference_mm: float) -> Floats:
        undulation_mm = self.undulation_mm * np.sin(offset_mm / circumference_mm * 6 * np.pi)
        ridge_mm: Floats = (
            self.depth_mm + self.slope * offset_mm + self.curvature * offset_mm**2 + undulation_mm
        )
        return ridge_mm

    def compute_max_depth_mm(self, circumference_mm: float) -> float:
        """Return the maximum depth of the -6 dB contour."""
        offset_mm = np.linspace(-1, 1, 401) * min(self.half_length_mm, circumference_mm / 2)
        below_mm = self.half_thickness_mm * np.sqrt(
            np.log2(2 * self.compute_envelope(offset_mm)).clip(0)
        )
        return float((self.compute_ridge_depth_mm(offset_mm, circumference_mm) + below_mm).max())


def create_plate_holes(
    count: int,
    depth_mm: float,
    channel_count: int,
    circumference_mm: float,
    rng: np.random.Generator,
) -> tuple[Reflector, ...]:
    half_length_mm = rng.uniform(13, 22)
    hole = Reflector(
        PLATE_HOLE,
        position_mm=rng.uniform(0, circumference_mm),
        depth_mm=depth_mm,
        channel=(channel_count - 1) * rng.uniform(0.4, 0.6),
        snr_db=rng.uniform(10, 20),
        half_length_mm=half_length_mm,
        half_thickness_mm=1.4,
        half_width_channels=max(1, channel_count / 10),
        curvature=0.012,
        edge_falloff_mm=half_length_mm,
    )
    return tuple(
        replace(
            hole,
            position_mm=(hole.position_mm + circumference_mm * index / count + rng.normal(0, 2))
            % circumference_mm,
            depth_mm=hole.depth_mm + rng.normal(0, 0.4),
            snr_db=hole.snr_db + rng.normal(0, 1),
        )
        for index in range(count)
    )


def create_random_flaw(
    channel_count: int,
    circumference_mm: float,
    bottom_mm: float,
    rng: np.random.Generator,
    long_flaw_fraction: float,
) -> Reflector:
    """Return a random flaw above `bottom_mm`. 20% of flaws are at the detection floor."""
    max_depth_mm = bottom_mm - BOTTOM_CLEARANCE_MM
    name = str(
        rng.choice([name for name, (top_mm, _) in DEPTH_RANGES_MM.items() if top_mm < max_depth_mm])
    )
    top_mm, range_end_mm = DEPTH_RANGES_MM[name]
    is_rim_crack = name == RIM_CRACK
    flaw = Reflector(
        name,
        position_mm=rng.uniform(0, circumference_mm),
        depth_mm=rng.uniform(top_mm, min(range_end_mm, max_depth_mm)),
        channel=int(rng.integers(channel_count)),
        snr_db=MIN_DETECTABLE_SNR_DB
        if rng.random() < 0.2
        else rng.uniform(MIN_DETECTABLE_SNR_DB, 26),
        half_length_mm=float(
            np.exp(
                rng.uniform(
                    *np.log(
                        (SHORT_FLAW_HALF_LENGTH_RANGE_MM[0], 14)
                        if is_rim_crack
                        else SHORT_FLAW_HALF_LENGTH_RANGE_MM
                    )
                )
            )
        ),
        half_thickness_mm=rng.uniform(0.5, 1.1 if name == SURFACE else 1.8),
        half_width_channels=rng.uniform(0.8, rng.choice([4, 4, 4, 15])),
        slope=0 if name == SURFACE else rng.normal(0, 0.3 if is_rim_crack else 0.04),
        curvature=rng.uniform(0, 0.004),
        edge_falloff_mm=rng.uniform(3, 10),
    )
    if rng.random() >= long_flaw_fraction:
        return flaw
    half_length_mm = math.exp(
        rng.uniform(math.log(SHORT_FLAW_HALF_LENGTH_RANGE_MM[1]), math.log(circumference_mm / 2))
    )
    undulation_mm = rng.uniform(0, 0.3 if name == SURFACE else 2)
    if rng.random() < FULL_REVOLUTION_FRACTION:
        half_length_mm = circumference_mm
    return replace(
        flaw, half_length_mm=half_length_mm, slope=0, curvature=0, undulation_mm=undulation_mm
    )
