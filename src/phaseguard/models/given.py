"""A model as the user describes it: a name or a module, its weights and its normalisation."""

from collections.abc import Mapping
from statistics import fmean

from torch import Tensor, nn

from phaseguard.errors import InputError
from phaseguard.models.normalisation import (
    PerChannel,
    behind_normalisation,
    has_normalisation,
    set_normalisation,
)
from phaseguard.models.resolve import build_model, is_built_in
from phaseguard.models.shape import Shape
from phaseguard.models.timm_models import pretrained_config
from phaseguard.models.weights import load_weights
from phaseguard.progress import announce
from phaseguard.threat import UNBOUNDED, UNIT, Bounds


def given_model(
    model: str | nn.Module,
    shape: Shape,
    bounds: Bounds,
    weights: Mapping[str, Tensor] | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """`mean` and `std` win over those in the weights, and those over a pretrained model's."""
    if (mean is None) != (std is None):
        raise InputError("Give both mean and std, or neither.")
    published = pretrained_config(model)
    built = build_model(model, shape, download=bool(published) and weights is None)
    if published:
        low, high = UNIT if bounds == UNBOUNDED else bounds
        centres, spreads = (
            each if len(each) == shape.channels else [fmean(each)]
            for each in (published.mean, published.std)
        )
        span = high - low
        set_normalisation(built, [low + span * c for c in centres], [span * s for s in spreads])
    if weights is not None:
        built = load_weights(built, weights)
        declared = published or mean is not None or any("normalise." in key for key in weights)
        if is_built_in(model) and not declared:
            announce("The weights hold no normalisation. If they need one, give mean and std.")
    if mean is not None and std is not None:
        built = built if has_normalisation(built) else behind_normalisation(built, shape.channels)
        set_normalisation(built, mean, std)
    return built
