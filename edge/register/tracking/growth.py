"""Decides whether a flaw has grown between two observations.

Gain varies by a few decibels from day to day, and a strong echo saturates the amplitude scale. Each
kind of flaw is therefore judged by the measures that show its growth most reliably. About one
unchanged simulated flaw in twenty exceeds the thresholds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from edge.core.rail_classes import (
    BACK_WALL_LOSS,
    BASE_CRACK,
    BROKEN_RAIL,
    LONG_CRACKS,
    get_flaw_kind,
)
from edge.register.observations import Observation

# Either is sufficient: 1.7 times the length, or twice the amplitude.
LENGTH_GROWTH_THRESHOLD_DB, AMPLITUDE_GROWTH_THRESHOLD_DB = 4.5, 6.0


class FlawSize(NamedTuple):
    class_name: str
    extent_mm: float
    peak_db: float | None
    energy_db: float | None

    @staticmethod
    def from_observations(observations: Sequence[Observation]) -> FlawSize:
        """Return the combined size of a flaw's fragments in one run."""
        findings = [observation.primary_finding for observation in observations]
        extent_mm = max(observation.to_mm for observation in observations) - min(
            observation.from_mm for observation in observations
        )
        return FlawSize(
            BROKEN_RAIL
            if any(finding.class_ == BROKEN_RAIL for finding in findings)
            else findings[0].class_,
            max(extent_mm, 1),
            max(
                (finding.amplitude_db for finding in findings if finding.amplitude_db is not None),
                default=None,
            ),
            max(
                (finding.energy_db for finding in findings if finding.energy_db is not None),
                default=None,
            ),
        )


class _GrowthRule(NamedTuple):
    """Weights of the peak and extent gains, which are added to the energy gain in dB."""

    peak_weight: float
    extent_weight: float
    limit_db: float


_RULES_BY_KIND = {
    "hole crack": _GrowthRule(0, 4, 11),
    BASE_CRACK: _GrowthRule(0, 0, 5.5),
    **dict.fromkeys(LONG_CRACKS, _GrowthRule(0, 2, 5.5)),
}
_DEFAULT_RULE = _GrowthRule(0.5, 0, 7)


def has_grown(baseline: FlawSize, current: FlawSize) -> bool:
    if BROKEN_RAIL in (baseline.class_name, current.class_name):
        return baseline.class_name != BROKEN_RAIL
    extent_db = 20 * math.log10(current.extent_mm / baseline.extent_mm)
    if extent_db > LENGTH_GROWTH_THRESHOLD_DB or baseline.class_name == BACK_WALL_LOSS:
        return extent_db > LENGTH_GROWTH_THRESHOLD_DB
    peak_db = 0.0
    if baseline.peak_db is not None and current.peak_db is not None:
        peak_db = current.peak_db - baseline.peak_db
    if peak_db >= AMPLITUDE_GROWTH_THRESHOLD_DB:
        return True
    energy_db, is_same_scale = peak_db, (baseline.peak_db is None) == (current.peak_db is None)
    if baseline.energy_db is not None and current.energy_db is not None and is_same_scale:
        energy_db = current.energy_db - baseline.energy_db
    rule = _RULES_BY_KIND.get(get_flaw_kind(baseline.class_name), _DEFAULT_RULE)
    return energy_db + rule.peak_weight * peak_db + rule.extent_weight * extent_db > rule.limit_db


def compute_growth_baselines(sizes: Sequence[FlawSize]) -> list[FlawSize]:
    """Return the baseline after each run: the size when the flaw was last new or grown.

    Comparing with this baseline lets slow growth accumulate.
    """
    baselines = [sizes[0]]
    for size in sizes[1:]:
        baselines.append(size if has_grown(baselines[-1], size) else baselines[-1])
    return baselines
