"""Lower the score of a flaw that has few echoes."""

from __future__ import annotations

from dataclasses import replace

from edge.core.postprocessing import Postprocessing
from edge.rail.bscan.windows import Window
from edge.rail.candidates import Candidate


def compute_odds(score: float) -> float:
    return score / max(1 - score, 1e-6)


def adjust_score(flaw: Candidate, window: Window, postprocessing: Postprocessing) -> Candidate:
    """Scale a flaw's odds by the square of its weighted echo count, below `full_score_echo_count`.

    Surface noise and spikes give a few echoes far more often than flaws do. Such a detection needs
    a higher network score, or it remains an indication.
    """
    amplitude_db = window.internal_points.amplitude_db[flaw.mask_points(window.internal_points)]
    weights = 1 - amplitude_db / postprocessing.echo_zero_weight_db
    echo_count = float(weights.clip(0, postprocessing.echo_max_weight).sum())
    if echo_count >= postprocessing.full_score_echo_count:
        return flaw
    odds = (
        compute_odds(flaw.score) * (max(echo_count, 1) / postprocessing.full_score_echo_count) ** 2
    )
    return replace(flaw, score=odds / (1 + odds))
