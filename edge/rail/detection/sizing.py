"""Measure a flaw's size, and list the probes that detected it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Floats
from edge.link.profile import RailProfile
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate

_DIRECTION_NAMES = {1: "forward", -1: "backward", 0: "down"}


@dataclass(frozen=True)
class Sizing:
    probes: tuple[str, ...]
    looking: tuple[str, ...]  # their beam directions, relative to the trolley's travel
    peaks_db: tuple[float, ...] | None  # one for each probe
    length_mm: int
    height_mm: int
    energy_db: float  # echo power times travel, relative to 1 mm at the evaluation level


def _compute_extent_mm(values_mm: Floats) -> int:
    return round(float(np.ptp(values_mm)))


def measure_size(flaw: Candidate, window: Window, profile: RailProfile) -> Sizing | None:
    """Size a flaw on its strongest probe only, because slightly misaligned beams do not overlap."""
    parameters = window.parameters.sizing
    points = window.internal_points
    flaw_points = points[flaw.mask_points(points) & (points.amplitude_db >= 0)]
    if not len(flaw_points):
        return None
    echo_counts = np.bincount(flaw_points.channel)
    channels = np.flatnonzero(
        echo_counts >= min(parameters.min_probe_echo_count, echo_counts.max())
    )
    probes = [profile.channels[index] for index in channels]
    peaks_db = (
        float(flaw_points.amplitude_db[flaw_points.channel == index].max()) for index in channels
    )
    strongest = flaw_points[
        flaw_points.channel
        == np.bincount(flaw_points.channel, 10 ** (flaw_points.amplitude_db / 20)).argmax()
    ]
    body = strongest[strongest.amplitude_db >= strongest.amplitude_db.max() - parameters.drop_db]
    return Sizing(
        probes=tuple(probe.name for probe in probes),
        looking=tuple(dict.fromkeys(_DIRECTION_NAMES[probe.direction] for probe in probes)),
        peaks_db=tuple(peaks_db) if profile.graded else None,
        length_mm=_compute_extent_mm(body.x_mm),
        height_mm=_compute_extent_mm(body.depth_mm),
        energy_db=round(
            10 * math.log10(profile.step_mm * np.sum(10 ** (strongest.amplitude_db / 10))), 1
        ),
    )
