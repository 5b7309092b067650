"""The Muon optimiser with a configurable precision.

torch.optim.Muon always computes in BF16. On a CPU without native BF16, it takes more than twice as
long as the rest of a training step. The hyperparameters and the saved state are the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315  # Keller Jordan's polynomial
ADAMW_RMS = 0.2  # of a typical AdamW update, so that the two can share a learning rate
MIN_NORM = 1e-7


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Move all singular values close to 1 by Newton-Schulz iteration, keeping the vectors."""
    if len(matrix) > len(matrix.T):
        return orthogonalise_matrix(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=MIN_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        higher_terms = gram.addmm(gram, gram, beta=CUBIC, alpha=QUINTIC)
        matrix = matrix.addmm(higher_terms, matrix, beta=LINEAR)
    return matrix


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: Iterable[Tensor],
        learning_rate: float,
        weight_decay: float,
        precision: torch.dtype,
    ) -> None:
        super().__init__(matrices, {"lr": learning_rate})
        self._weight_decay, self._precision = weight_decay, precision

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            if not (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix)
            momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - MOMENTUM)
            update = matrix.grad.lerp(momentum, MOMENTUM)  # Nesterov momentum
            step_size = group["lr"] * ADAMW_RMS * math.sqrt(max(matrix.shape))
            matrix.mul_(1 - group["lr"] * self._weight_decay)
            matrix.sub_(orthogonalise_matrix(update.to(self._precision)), alpha=step_size)
