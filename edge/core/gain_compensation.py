"""Compensation for a gain reduction that the instrument has reported."""

from __future__ import annotations

from dataclasses import replace

from edge.core.array_types import Floats
from edge.core.messages import Echoes

# After a 6 dB drop, an echo at the evaluation level is still recorded, but its flanks are not.
MAX_GAIN_COMPENSATION_DB = 4.0
MAX_UNGRADED_GAIN_DROP_DB = 1.0  # without amplitudes, no compensation is possible


def compensate_gain(echoes: Echoes, gain_drop_db: Floats, graded: bool) -> Echoes:
    """Return `echoes` scaled to the baseline gain, given each channel's `gain_drop_db`.

    A gain increase is not compensated: the crew raises the gain to offset the transfer loss of a
    rough rail. A drop beyond the limit sets the quality flag "gain".
    """
    if gain_drop_db.max() > (MAX_GAIN_COMPENSATION_DB if graded else MAX_UNGRADED_GAIN_DROP_DB):
        echoes = replace(echoes, quality_flag=echoes.quality_flag or "gain")
    if gain_drop_db.max() > 0:
        compensation_db = gain_drop_db.clip(0, MAX_GAIN_COMPENSATION_DB).take(
            echoes.channel, mode="clip"
        )
        echoes = replace(echoes, amplitude_db=echoes.amplitude_db + compensation_db)
    return echoes
