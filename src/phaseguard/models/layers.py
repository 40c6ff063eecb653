"""Layers that several architectures share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Normalise(nn.Module):
    """Per-channel standardisation, stored with the weights so that it travels with them."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        # Eager code on a CPU does not vectorise a broadcast along so short an axis.
        if x.is_cpu and len(self.mean) > 1 and not torch.compiler.is_compiling():
            image = torch.zeros_like(x[:1])
            return (x - (image + self.mean)) / (image + self.std)
        return (x - self.mean) / self.std


class AveragePoolTo(nn.Module):
    """Adaptive average pooling, by the faster fixed-window kernel where the sizes divide."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if self.size == 1 or height % self.size or width % self.size:
            return functional.adaptive_avg_pool2d(x, self.size)
        return functional.avg_pool2d(x, (height // self.size, width // self.size))


def conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1, bias: bool = False
) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias)


def with_norm_relu(layer: nn.Conv2d) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU()]


def pooled_head(features: int, classes: int, size: int = 1) -> list[nn.Module]:
    return [AveragePoolTo(size), nn.Flatten(), nn.Linear(features * size * size, classes)]
