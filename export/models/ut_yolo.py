"""UT-YOLO, at the paper's size and in a compact variant."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edge.core.boxes import Boxes
from edge.core.model_spec import ModelSpec
from export.models.blocks import (
    C3,
    Fusion,
    PoolPyramid,
    Residual,
    Swin,
    build_conv_block,
    upsample_features,
)
from export.models.head import Head
from export.models.network import Network, NetworkConfig


class PaperBody(nn.Module):
    """YOLOv5s with residual and Swin blocks, under a BiFPN with SimAM and a fourth, finer level."""

    widths = (64, 128, 256, 512)
    anchors = (
        (4, ((5, 6), (8, 14), (15, 11))),
        (8, ((10, 13), (16, 30), (33, 23))),
        (16, ((30, 61), (62, 45), (59, 119))),
        (32, ((116, 90), (156, 198), (373, 326))),
    )

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        widths, grid = self.widths, (spec.height // 32, spec.width // 32)
        self.stem = build_conv_block(spec.planes, 32, 6, 2)
        stages = [
            nn.Sequential(build_conv_block(width // 2, width, 3, 2), C3(width, depth))
            for width, depth in zip(widths, (1, 2, 3, 1), strict=True)
        ]
        stages[-1].extend([Swin(512, *grid, False), Swin(512, *grid, True), PoolPyramid(512)])
        self.stages = nn.ModuleList(stages)
        self.narrow = nn.ModuleList(build_conv_block(width * 2, width) for width in widths[:3])
        self.down = nn.ModuleList(Fusion(width, 2) for width in widths[:3])
        self.shrink = nn.ModuleList(
            build_conv_block(width, width * 2, 3, 2) for width in widths[:3]
        )
        self.up = nn.ModuleList(Fusion(width, 2 if width == 512 else 3) for width in widths[1:])

    def forward(self, features: Tensor) -> list[Tensor]:
        features = self.stem(features)
        backbone = [features := stage(features) for stage in self.stages]
        levels = list(backbone)
        for i in (2, 1, 0):
            levels[i] = self.down[i](backbone[i], upsample_features(self.narrow[i](levels[i + 1])))
        for i in (0, 1, 2):
            skip = [backbone[i + 1]] if i < 2 else []
            levels[i + 1] = self.up[i](levels[i + 1], self.shrink[i](levels[i]), *skip)
        return levels


class CompactBody(nn.Module):
    """Residual stages and a top-down path to one level, using only convolutions for INT8 speed.

    A B-scan is mostly zero, so its few echoes cause very large activations. ReLU6 bounds them,
    which leaves enough INT8 levels for low-amplitude echoes.
    """

    anchors = ((8, ((18, 18),)),)

    def __init__(self, spec: ModelSpec, narrow: bool) -> None:
        super().__init__()
        # Distinguishing a rail flaw from a joint needs context; a wheel flaw does not.
        stem, *widths = (16, 16, 32, 48) if narrow else (48, 64, 80, 96)
        self.widths = (widths[0],)

        def build_block(
            input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
        ) -> nn.Module:
            return build_conv_block(input_channels, output_channels, kernel_size, stride, nn.ReLU6)

        self.stem = build_block(spec.planes, stem, 4, 4)
        self.stages = nn.ModuleList(
            nn.Sequential(
                build_block(input_channels, width, 3, 2),
                *(Residual(build_block(width, width)) for _ in range(depth)),
            )
            for input_channels, width, depth in zip(
                (stem, *widths), widths, (1, 1, 2), strict=False
            )
        )
        self.narrow = nn.ModuleList(build_block(widths[i + 1], widths[i], 1) for i in (0, 1))
        self.down = nn.ModuleList(build_block(widths[i], widths[i]) for i in (0, 1))

    def forward(self, features: Tensor) -> list[Tensor]:
        features = self.stem(features)
        backbone = [features := stage(features) for stage in self.stages]
        for i in (1, 0):
            features = self.down[i](backbone[i] + upsample_features(self.narrow[i](features)))
        return [features]


class UTYolo(Network):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        spec = config.spec
        is_compact = config.architecture == "compact"
        self.body = CompactBody(spec, config.is_narrow) if is_compact else PaperBody(spec)
        self.head = Head(spec, self.body.widths, self.body.anchors)

    def forward(self, images: Tensor) -> Tensor:
        return self.head.decode_candidates(self.head(self.body(self.normalise_images(images))))

    def compute_loss(self, images: Tensor, truths: Sequence[Boxes]) -> Tensor:
        raw = self.head(self.body(self.normalise_images(images)))
        with torch.autocast(raw.device.type, enabled=False):
            return self.head.compute_loss(raw.float(), truths)
