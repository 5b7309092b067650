"""Probability of detection (POD) against flaw strength, by hit/miss logistic regression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edge.core.array_types import Flags, Floats

Z_ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class PodCurve:
    strength: Floats
    probability: Floats
    lower_bound: Floats  # one-sided 95% Wald confidence bound

    def find_strength_at_probability(self, curve: Floats, probability: float = 0.9) -> float | None:
        """Return the lowest strength above which `curve` stays at or above `probability`."""
        below = np.flatnonzero(curve < probability)
        index = below[-1] + 1 if len(below) else 0
        return round(float(self.strength[index]), 2) if index < len(curve) else None


def fit_pod_curve(strength: Floats, hit: Flags, logarithmic: bool) -> PodCurve | None:
    """Fit by damped Newton steps. Return None without hits, misses or a range of strengths."""
    if hit.all() or not hit.any() or not np.ptp(strength):
        return None
    x = np.log(strength) if logarithmic else strength
    grid = np.linspace(x.min(), x.max(), 2000)
    design, grid_design = (
        np.column_stack([np.ones(len(values)), (values - x.mean()) / x.std()])
        for values in (x, grid)
    )
    # Ridge regularisation keeps the weights finite when hits and misses are separable.
    weights, ridge = np.zeros(2), 1e-3 * np.eye(2)
    for _ in range(100):
        probability = _apply_sigmoid(design @ weights)
        information = design.T * (probability * (1 - probability)) @ design + ridge
        weights += 0.5 * np.linalg.solve(
            information, design.T @ (hit - probability) - ridge @ weights
        )
    standard_error = np.sqrt((grid_design @ np.linalg.inv(information) * grid_design).sum(1))
    logits = grid_design @ weights
    return PodCurve(
        np.exp(grid) if logarithmic else grid,
        _apply_sigmoid(logits),
        _apply_sigmoid(logits - Z_ONE_SIDED_95 * standard_error),
    )


def _apply_sigmoid(values: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(values / 2)
