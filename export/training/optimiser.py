"""The optimiser and learning rate schedule of each architecture."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from export.models.checkpoint import CheckpointHeader
from export.models.torch_engine import has_native_bf16
from export.training.muon import Muon

WARM_UP_STEPS = 60


class Optimiser:
    """Faster R-CNN uses the rail paper's SGD, or AdamW. UT-YOLO uses Muon on its hidden layers."""

    def __init__(self, model: nn.Module, header: CheckpointHeader) -> None:
        is_two_stage = header.config.architecture not in ("compact", "ut-yolo")
        self._model, self._uses_step_decay = model, is_two_stage and not header.adamw
        self._matrices: list[tuple[Tensor, Tensor]] = []
        self._optimisers: list[torch.optim.Optimizer]
        if self._uses_step_decay:
            self._optimisers = [
                torch.optim.SGD(model.parameters(), 0.005, 0.9, weight_decay=0.0005)
            ]
        elif is_two_stage:
            self._optimisers = [torch.optim.AdamW(model.parameters(), 0.0002, fused=True)]
        else:
            other_weights = []
            for name, weight in model.named_parameters():
                if weight.dim() == 4 and name.startswith("body"):
                    self._matrices.append((weight, self._flatten_kernel(weight.detach())))
                else:
                    other_weights.append(weight)
            matrices = [matrix for _, matrix in self._matrices]
            self._optimisers = [
                Muon(matrices, 0.004, 0.05, torch.bfloat16 if has_native_bf16() else torch.float32),
                torch.optim.AdamW(other_weights, 0.004, weight_decay=0, fused=True),
            ]
        self._first_step = 0
        self._peak_rates = [
            optimiser.param_groups[0]["lr"] * header.pace for optimiser in self._optimisers
        ]

    @staticmethod
    def _flatten_kernel(kernel: Tensor) -> Tensor:
        """Reshape a kernel to a matrix. Muon updates a channels-last kernel through this view."""
        return kernel.permute(0, 2, 3, 1).flatten(1)

    def step(self, step: int, step_count: int) -> None:
        # The paper multiplies the learning rate by 0.33 after every 3 of its 30 epochs.
        decay = (
            0.33 ** (10 * step // step_count)
            if self._uses_step_decay
            else min(1, 1.5 * (1 - step / step_count))
        )
        rate_scale = decay * min(
            1, (step - self._first_step + 1) / min(WARM_UP_STEPS, step_count / 20 + 1)
        )
        nn.utils.clip_grad_norm_(self._model.parameters(), 10)
        for weight, matrix in self._matrices:
            assert weight.grad is not None
            matrix.grad = self._flatten_kernel(weight.grad)
        for optimiser, peak_rate in zip(self._optimisers, self._peak_rates, strict=True):
            optimiser.param_groups[0]["lr"] = peak_rate * rate_scale
            optimiser.step()
        self._model.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"{optimiser_index}/{index}/{name}": tensor
            for optimiser_index, optimiser in enumerate(self._optimisers)
            for index, state in optimiser.state_dict()["state"].items()
            for name, tensor in state.items()
        }

    def restore_state(self, tensors: Mapping[str, Tensor], step: int) -> None:
        """Load saved state. If `tensors` is empty, restart the warm-up at `step`."""
        self._first_step = 0 if tensors else step
        states = [optimiser.state_dict() for optimiser in self._optimisers]
        for key, tensor in tensors.items():
            optimiser_index, index, name = key.split("/")
            states[int(optimiser_index)]["state"].setdefault(int(index), {})[name] = tensor
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict(state)
