"""Building blocks of UT-YOLO."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def build_conv_block(
    input_channels: int,
    output_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    activation: type[nn.Module] = nn.SiLU,
) -> nn.Sequential:
    padding = (kernel_size - stride + 1) // 2
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(output_channels, momentum=0.03),
        activation(),
    )


def upsample_features(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0)


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.layers(features)
        return features + residual


class C3(nn.Module):
    """YOLOv5's cross-stage block: half the channels go through residual bottlenecks."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        bottlenecks = [
            Residual(build_conv_block(half, half), build_conv_block(half, half, 3))
            for _ in range(depth)
        ]
        self.deep = nn.Sequential(build_conv_block(width, half), *bottlenecks)
        self.short = build_conv_block(width, half)
        self.mix = build_conv_block(width, width)

    def forward(self, features: Tensor) -> Tensor:
        mixed: Tensor = self.mix(torch.cat([self.deep(features), self.short(features)], 1))
        return mixed


class PoolPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.mix = (
            build_conv_block(width, width // 2),
            build_conv_block(width * 2, width),
        )

    def forward(self, features: Tensor) -> Tensor:
        levels = [self.narrow(features)]
        for _ in range(3):
            levels.append(functional.max_pool2d(levels[-1], 5, 1, 2))
        mixed: Tensor = self.mix(torch.cat(levels, 1))
        return mixed


class SimAM(nn.Module):
    """Parameter-free attention: a value's weight grows with its distance from the channel mean."""

    def forward(self, features: Tensor) -> Tensor:
        energy = (features - features.mean((2, 3), keepdim=True)).square()
        variance = energy.mean((2, 3), keepdim=True) + 1e-4
        return features * torch.sigmoid(energy / (4 * variance) + 0.5)


class Swin(nn.Module):
    """A Swin Transformer block: attention within square windows, shifted in every second block."""

    allowed: Tensor
    relation: Tensor

    def __init__(self, width: int, rows: int, columns: int, shifted: bool) -> None:
        super().__init__()
        side = max(n for n in range(1, 9) if math.gcd(rows, columns) % n == 0)
        self.grid, self.side, self.width, self.heads = (rows, columns), side, width, width // 32
        self.shift = side // 2 * shifted
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = Residual(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.position = nn.Parameter(torch.zeros(self.heads, (2 * side - 1) ** 2))
        cell = torch.arange(side)
        position_index = (cell[:, None] * (2 * side - 1) + cell).flatten()
        self.register_buffer(
            "relation",
            position_index[:, None] - position_index + position_index[-1],
            persistent=False,
        )
        # Mask attention between cells that are adjacent only because of the cyclic shift.
        wrapped = (torch.arange(rows)[:, None] >= rows - self.shift) * 2
        wrapped = wrapped + (torch.arange(columns) >= columns - self.shift)
        region = self._partition_windows(wrapped[None, :, :, None], 1)
        allowed = torch.where(region == region.transpose(1, 2), 0.0, -100.0)
        self.register_buffer("allowed", allowed[:, None], persistent=False)

    def _partition_windows(self, cells: Tensor, width: int) -> Tensor:
        (rows, columns), side = self.grid, self.side
        tiles = cells.reshape(-1, rows // side, side, columns // side, side, width)
        return tiles.transpose(2, 3).reshape(-1, side * side, width)

    def forward(self, features: Tensor) -> Tensor:
        (rows, columns), side, width = self.grid, self.side, self.width
        area, tiles = side * side, rows * columns // side**2
        cells = features.permute(0, 2, 3, 1)
        hidden = self.norm(cells)
        if self.shift:
            hidden = hidden.roll((-self.shift, -self.shift), (1, 2))
        qkv = self.qkv(self._partition_windows(hidden, width)).reshape(
            -1, tiles, area, 3 * self.heads, 32
        )
        query, key, value = qkv.transpose(2, 3).split(self.heads, 2)
        bias = self.position[:, self.relation] + self.allowed
        weights = (query * 32**-0.5 @ key.transpose(3, 4) + bias).softmax(-1)
        hidden = (weights @ value).transpose(2, 3)
        hidden = hidden.reshape(-1, rows // side, columns // side, side, side, width)
        hidden = self.out(hidden.transpose(2, 3).reshape(-1, rows, columns, width))
        if self.shift:
            hidden = hidden.roll((self.shift, self.shift), (1, 2))
        result: Tensor = self.mlp(cells + hidden)
        return result.permute(0, 3, 1, 2)


class Fusion(nn.Module):
    """A BiFPN node: a learned, normalised weighted sum of its inputs, then C3 and SimAM."""

    def __init__(self, width: int, inputs: int) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.ones(inputs))
        self.refine = nn.Sequential(C3(width, 1), SimAM())

    def forward(self, *inputs: Tensor) -> Tensor:
        weights = self.shares.relu()
        weights = weights / (weights.sum() + 1e-4)
        weighted_sum = inputs[0] * weights[0]
        for index in range(1, len(inputs)):
            weighted_sum = weighted_sum + inputs[index] * weights[index]
        refined: Tensor = self.refine(weighted_sum)
        return refined
