"""The network base class, and the configuration from which a network is rebuilt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from edge.core.boxes import Boxes
from edge.core.model_spec import ModelSpec
from edge.core.toml_config import StrictModel

MAX_CANDIDATES = 128

Architecture = Literal["compact", "ut-yolo", "faster-rcnn", "torchvision", "torchvision-v2"]
Backbone = Literal["resnet50", "resnet18"]


class NetworkConfig(StrictModel):
    architecture: Architecture
    spec: ModelSpec = Field(validation_alias="subject", serialization_alias="subject")
    backbone: Backbone = "resnet50"
    anchor_sides: tuple[float, ...] = (8, 10, 15, 17, 23)
    anchor_ratios: tuple[float, ...] = (0.5, 1.8, 2.5)
    # A compact model initialised from the wheel model keeps its narrow widths.
    narrow: bool = False

    @property
    def is_narrow(self) -> bool:
        return self.narrow or self.spec.rendering == "wheel-1"


class Network(nn.Module):
    """A detector. `forward` maps uint8 [n, height, width, planes] to float [n, k, 6].

    The last axis holds the four corner coordinates, the score and the label.
    """

    def compute_loss(self, images: Tensor, truths: Sequence[Boxes]) -> Tensor:
        raise NotImplementedError

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    @staticmethod
    def normalise_images(images: Tensor) -> Tensor:
        return images.to(torch.float32).mul_(1 / 255).permute(0, 3, 1, 2)
