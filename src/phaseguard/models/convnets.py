"""The small CNN, and VGG and MobileNetV2 in their forms for small images."""

from torch import Tensor, nn

from phaseguard.models.layers import AveragePoolTo, conv, pooled_head, with_norm_relu


def small_cnn(channels: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        layers += with_norm_relu(conv(inputs, outputs, stride=2))
    return nn.Sequential(*layers, *pooled_head(64, classes, size=2))


def vgg16(channels: int, classes: int) -> nn.Module:
    """The network that ReBAT calls VGG-16, which has ten convolutions."""
    layers: list[nn.Module] = []
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3)):
        for _ in range(depth):
            layers += with_norm_relu(conv(channels, width, bias=True))
            channels = width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    layers += [nn.MaxPool2d(2, ceil_mode=True), AveragePoolTo(1), nn.Flatten()]
    for _ in range(2):
        layers += [nn.Linear(512, 512), nn.BatchNorm1d(512), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(512, classes))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.body = nn.Sequential(
            *with_norm_relu(conv(inputs, hidden, 1)),
            *with_norm_relu(conv(hidden, hidden, stride=stride, groups=hidden)),
            conv(hidden, outputs, 1),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut: nn.Module | None = None
        if stride == 1 and inputs == outputs:
            self.shortcut = nn.Identity()
        elif stride == 1:
            self.shortcut = nn.Sequential(conv(inputs, outputs, 1), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) if self.shortcut is None else self.body(x) + self.shortcut(x)


_MOBILENET_STAGES = (  # expansion, width, blocks, stride
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(channels: int, classes: int) -> nn.Module:
    layers = with_norm_relu(conv(channels, 32))
    inputs = 32
    for expansion, width, blocks, stride in _MOBILENET_STAGES:
        for block in range(blocks):
            layers.append(InvertedResidual(inputs, width, expansion, 1 if block else stride))
            inputs = width
    layers += with_norm_relu(conv(inputs, 1280, 1))
    return nn.Sequential(*layers, *pooled_head(1280, classes))
