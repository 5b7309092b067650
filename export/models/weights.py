"""Load named tensors into a network."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from edge.core.errors import InputError


def load_weights(model: torch.nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{source}: the weights do not fit the model: {cause}") from error
