"""The small scale's stand-ins for the papers' architectures."""

from torch import nn

from phaseguard.models.convnets import InvertedResidual, small_cnn
from phaseguard.models.layers import conv, pooled_head, with_norm_relu


def _strided(in_channels: int, num_classes: int, widths: tuple[int, ...]) -> nn.Module:
    pairs = zip((in_channels, *widths), widths, strict=False)
    layers = [layer for pair in pairs for layer in with_norm_relu(conv(*pair, stride=2))]
    return nn.Sequential(*layers, *pooled_head(widths[-1], num_classes))


def four_layers(in_channels: int = 3, num_classes: int = 10) -> nn.Module:
    """Large enough to memorise a few thousand images."""
    return _strided(in_channels, num_classes, (16, 48, 96, 192))


def four_wide_layers(in_channels: int, num_classes: int) -> nn.Module:
    return _strided(in_channels, num_classes, (16, 64, 128, 320))


def swish_cnn(in_channels: int, num_classes: int) -> nn.Module:
    layers = small_cnn(in_channels, num_classes).children()
    return nn.Sequential(*(nn.SiLU() if isinstance(each, nn.ReLU) else each for each in layers))


def vgg(in_channels: int, num_classes: int) -> nn.Module:
    layers = with_norm_relu(conv(in_channels, 16, stride=2))
    for pair in ((16, 32), (32, 64), (64, 128)):
        layers += [nn.MaxPool2d(2), *with_norm_relu(conv(*pair))]
    return nn.Sequential(*layers, *pooled_head(128, num_classes))


def mobilenet(in_channels: int, num_classes: int) -> nn.Module:
    blocks = (InvertedResidual(*pair, 2, 2) for pair in ((8, 24), (24, 48), (48, 96)))
    stem = with_norm_relu(conv(in_channels, 8, stride=2))
    return nn.Sequential(*stem, *blocks, *pooled_head(96, num_classes))


def vit(in_channels: int, num_classes: int, image_size: tuple[int, int]) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    shape = {"in_chans": in_channels, "num_classes": num_classes, "embed_dim": 48}
    return VisionTransformer(image_size, image_size[0] // 4, depth=2, num_heads=2, **shape)  # type: ignore[arg-type]
