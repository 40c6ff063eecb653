"""From a model's name, or a user's module, to a module of our own to work on."""

import copy
import re
from collections.abc import Callable

from torch import Tensor, nn

from phaseguard.errors import InputError, first_line, look_up
from phaseguard.models.convnets import mobilenet_v2, small_cnn, vgg16
from phaseguard.models.normalisation import behind_normalisation
from phaseguard.models.resnets import build_staged_resnet, preact_resnet18, wide_resnet
from phaseguard.models.shape import Shape
from phaseguard.models.timm_models import build_timm, timm_name
from phaseguard.plugins import call_offering, import_callable

_WIDE_RESNET = re.compile(r"(?:wideresnet|wrn)-?(\d+)-(\d+)(-swish)?")
_STAGED_RESNET = re.compile(r"resnet-s([1-9]\d?)((?:-[1-9]\d{0,3}x[1-9]\d?){1,6})")


def _vit_small(shape: Shape) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    below, right = -shape.height % 4, -shape.width % 4
    network = VisionTransformer(
        img_size=(shape.height + below, shape.width + right),
        patch_size=4,
        in_chans=shape.channels,
        num_classes=shape.classes,
        embed_dim=384,
        depth=12,
        num_heads=6,
    )
    return nn.Sequential(nn.ZeroPad2d((0, right, 0, below)), network) if below or right else network


ARCHITECTURES: dict[str, Callable[[Shape], nn.Module]] = {
    "small-cnn": lambda s: small_cnn(s.channels, s.classes),
    "preactresnet18": lambda s: preact_resnet18(s.channels, s.classes, nn.ReLU),
    "preactresnet18-swish": lambda s: preact_resnet18(s.channels, s.classes, nn.SiLU),
    "wideresnet-34-10": lambda s: wide_resnet(s.channels, s.classes, 34, 10, nn.ReLU),
    "vgg16": lambda s: vgg16(s.channels, s.classes),
    "mobilenetv2": lambda s: mobilenet_v2(s.channels, s.classes),
    "vit-small": _vit_small,
}


def is_built_in(model: object) -> bool:
    """Whether the model is a name that builds without importing a user's code."""
    return isinstance(model, str) and (model.startswith("timm:") or ":" not in model)


def build_model(model: str | nn.Module, shape: Shape, *, download: bool = False) -> nn.Module:
    """A fresh model for a name, or a copy of a module. `download` fetches a timm tag's weights."""
    if isinstance(model, nn.Module):
        return copy_model(model)
    if not isinstance(model, str):
        raise InputError(f"A model must be a name or an nn.Module, not {model!r}.")
    if not is_built_in(model):
        built = call_offering(
            import_callable(model),
            num_classes=shape.classes,
            in_channels=shape.channels,
            image_size=(shape.height, shape.width),
        )
        if not isinstance(built, nn.Module):
            raise InputError(f"{model} returned {type(built).__name__}, not an nn.Module.")
        return copy_model(built)  # the factory may hand out a module that it keeps
    if (name := timm_name(model)) is not None:
        network = build_timm(name, shape, download)
    elif match := _WIDE_RESNET.fullmatch(model):
        activation = nn.SiLU if match[3] else nn.ReLU
        network = wide_resnet(
            shape.channels, shape.classes, int(match[1]), int(match[2]), activation
        )
    elif match := _STAGED_RESNET.fullmatch(model):
        stages = [(int(a), int(b)) for a, b in re.findall(r"(\d+)x(\d+)", match[2])]
        network = build_staged_resnet(shape.channels, shape.classes, int(match[1]), stages)
    else:
        network = look_up("model", model, ARCHITECTURES)(shape)
    return behind_normalisation(network, shape.channels)


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy without gradients."""
    # deepcopy refuses computed tensors, which weight norm and cached activations leave behind.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        duplicate = copy.deepcopy(model, computed)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"The model must allow copy.deepcopy, so that yours stays unchanged "
            f"({first_line(error)})."
        ) from error
    duplicate.zero_grad(set_to_none=True)
    return duplicate
