"""An `Engine` implementation that runs a PyTorch network."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from edge.core.array_types import Floats, Pixels
from export.models.network import Network


class TorchEngine:
    def __init__(self, model: Network) -> None:
        self._model = model.eval()

    def infer_batch(self, images: Sequence[Pixels]) -> Floats:
        model = self._model.to(select_torch_device())
        with torch.inference_mode():
            candidates: Floats = (
                model(torch.from_numpy(np.stack(images)).to(select_torch_device())).cpu().numpy()
            )
        return candidates

    def close(self) -> None:
        self._model.cpu()


def select_torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_native_bf16() -> bool:
    return select_torch_device().type == "cuda" or torch.cpu._is_avx512_bf16_supported()
