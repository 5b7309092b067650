"""The values that are fitted to one network. A bundle's manifest stores them."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from edge.core.toml_config import StrictModel

Score = Annotated[float, Field(gt=0, lt=1)]
ThresholdFraction = Annotated[float, Field(gt=0, le=1)]  # of the alarm threshold


class Postprocessing(StrictModel):
    """How a network's scores are used. The defaults apply to bundles without this section."""

    # A landmark raises no alarm, so it need not reach the alarm threshold.
    landmark_min_score: Score = 0.4
    # A wheel box counts only if its echo also exceeds the noise, so the limit is low.
    wheel_min_score_fraction: ThresholdFraction = 0.08
    rail_min_score_fraction: ThresholdFraction = 0.2  # a rail box is rescored from this score up
    indication_score_fraction: ThresholdFraction = 0.65  # and is then kept from this score up

    # Above this multiple of the threshold's odds, no shift brings a score under the threshold.
    rescoring_max_odds_ratio: float = Field(default=20.0, ge=0)
    rescoring_min_score: Score = 0.02  # the score of a shifted image without a matching box
    rescoring_period_columns: int = Field(default=32, ge=1)  # the network's largest stride
    # The shifts sample that period, the strides of 8 and 4 columns, and one column evenly.
    rescoring_shift_mm: float = Field(default=20.5, ge=0)
    rescoring_shift_count: int = Field(default=6, ge=1, le=64)

    # An echo at the evaluation level has weight 1, and one at the recording level 0.25.
    echo_zero_weight_db: float = Field(default=-8.0, lt=0)
    echo_max_weight: float = Field(default=1.5, gt=0)
    full_score_echo_count: float = Field(default=16.0, ge=1)  # fewer echoes lower a flaw's score

    # Inference is skipped within both limits. The network makes an indication of one echo at the
    # evaluation level, and an alarm of six just under it.
    prefilter_amplitude_limit_db: float = -2.0
    prefilter_max_echo_count: int = Field(default=2, ge=0)


DEFAULT_POSTPROCESSING = Postprocessing()
