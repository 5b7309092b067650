"""The deviations of a trolley from its profile on a given day."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge.core.array_types import Floats
from edge.link.profile import RailProfile

# The limit of the gain error common to all probes, and the standard deviation per probe.
MAX_GAIN_ERROR_DB, PROBE_GAIN_STD_DB = 2.0, 0.7
MAX_OFFSET_ERROR_MM, OFFSET_ERROR_FRACTION = 15.0, 0.25
SPIKE_RATES_PER_STEP, SPIKE_NOISE_FRACTION = (0.01, 0.03, 0.1, 0.3), 0.12
SINGLE_ECHO_FRACTION = {True: 0.05, False: 0.5}  # The key is `profile.graded`.


@dataclass(frozen=True)
class TrolleyErrors:
    gain_error_db: Floats  # [channels], relative to the nominal gain.
    offset_error_mm: Floats  # [channels], in addition to the small errors of any measured profile.
    spikes_per_step: float = 0
    echo_selection: Literal["all", "first", "loudest"] = "all"  # This applies per pulse.

    @staticmethod
    def create_nominal(profile: RailProfile) -> TrolleyErrors:
        return TrolleyErrors(*np.zeros((2, len(profile.channels))))

    @staticmethod
    def create_random(
        profile: RailProfile, rng: np.random.Generator, gain_offset_db: float = 0
    ) -> TrolleyErrors:
        channel_count = len(profile.channels)
        gain_db = gain_offset_db + rng.uniform(-MAX_GAIN_ERROR_DB, MAX_GAIN_ERROR_DB)
        probabilities = (
            OFFSET_ERROR_FRACTION,
            SPIKE_NOISE_FRACTION,
            SINGLE_ECHO_FRACTION[profile.graded],
            0.5,
        )
        has_offset_error, has_spikes, is_single_echo, selects_first_echo = (
            rng.random(4) < probabilities
        )
        return TrolleyErrors(
            gain_error_db=rng.normal(gain_db, PROBE_GAIN_STD_DB, channel_count),
            offset_error_mm=rng.uniform(-MAX_OFFSET_ERROR_MM, MAX_OFFSET_ERROR_MM, channel_count)
            * has_offset_error,
            spikes_per_step=rng.choice(SPIKE_RATES_PER_STEP) * has_spikes,
            echo_selection=("first" if selects_first_echo else "loudest")
            if is_single_echo
            else "all",
        )
