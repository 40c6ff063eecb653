"""Pre-activation residual networks."""

from collections.abc import Sequence

from torch import Tensor, nn

from phaseguard.errors import InputError
from phaseguard.models.layers import conv, pooled_head


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, outputs, stride=stride)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs)
        self.activation = activation()
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = conv(inputs, outputs, 1, stride) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.norm1(x))
        residual = self.conv2(self.activation(self.norm2(self.conv1(activated))))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


def _network(
    stem: nn.Conv2d, classes: int, stages: Sequence[tuple[int, int]], activation: type[nn.Module]
) -> nn.Sequential:
    layers: list[nn.Module] = [stem]
    inputs = stem.out_channels
    for stage, (width, block_count) in enumerate(stages):
        for block in range(block_count):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(PreActBlock(inputs, width, stride, activation))
            inputs = width
    layers += [nn.BatchNorm2d(inputs), activation(), *pooled_head(inputs, classes)]
    return nn.Sequential(*layers)


def build_staged_resnet(
    channels: int, classes: int, stem_stride: int, stages: Sequence[tuple[int, int]]
) -> nn.Module:
    """A SiLU network from each stage's width and block count. Later stages halve the resolution."""
    width = stages[0][0]
    stem = (
        conv(channels, width)
        if stem_stride == 1
        else nn.Conv2d(channels, width, 2 * stem_stride, stem_stride, stem_stride // 2, bias=False)
    )
    return _network(stem, classes, stages, nn.SiLU)


def preact_resnet18(channels: int, classes: int, activation: type[nn.Module]) -> nn.Module:
    stages = [(width, 2) for width in (64, 128, 256, 512)]
    return _network(conv(channels, 64), classes, stages, activation)


def wide_resnet(
    channels: int, classes: int, depth: int, width: int, activation: type[nn.Module]
) -> nn.Module:
    if depth < 10 or (depth - 4) % 6 or width < 1:
        raise InputError(
            f"A WideResNet needs a depth of 6n + 4 (10, 16, 22, 28, 34, ...) and a width of at "
            f"least 1, not {depth} and {width}."
        )
    stages = [(base * width, (depth - 4) // 6) for base in (16, 32, 64)]
    network = _network(conv(channels, 16), classes, stages, activation)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.bias)
    return network
