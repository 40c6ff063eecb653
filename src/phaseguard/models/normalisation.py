"""Normalisation as a model's first layer, so that budgets are in pixel units."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from phaseguard.errors import InputError
from phaseguard.models.layers import Normalise

PerChannel = float | Sequence[float] | Tensor


def behind_normalisation(network: nn.Module, channels: int) -> nn.Sequential:
    """The layer changes nothing until it is set."""
    return nn.Sequential(OrderedDict(normalise=Normalise(channels), network=network))


def has_normalisation(model: nn.Module) -> bool:
    return isinstance(getattr(model, "normalise", None), Normalise)


def set_normalisation(model: nn.Module, mean: PerChannel, std: PerChannel) -> None:
    for name, given in (("mean", mean), ("std", std)):
        buffer, values = model.get_buffer(f"normalise.{name}"), _per_channel(given)
        if len(values) not in (1, len(buffer)):
            raise InputError(
                f"{name} has {len(values)} values, but the images have {len(buffer)} channels."
            )
        if not values.isfinite().all() or (name == "std" and (values <= 0).any()):
            raise InputError(f"mean must be finite and std above 0; {name} is {given}.")
        buffer.copy_(values)


def _per_channel(values: PerChannel) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1)


def normalised(model: nn.Module, mean: PerChannel, std: PerChannel) -> nn.Module:
    """A model that takes raw images, from one that takes `(images - mean) / std`."""
    whole = behind_normalisation(model, max(len(_per_channel(mean)), len(_per_channel(std))))
    set_normalisation(whole, mean, std)
    whole.training = model.training
    whole.get_submodule("normalise").to(next(model.parameters(), torch.empty(0)).device)
    return whole
