"""Proposition C.1 and Corollary C.2: scaling the data scales the budget, and nothing else."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel import Net
from phaseguard.analysis import attack
from phaseguard.analysis.attacked import in_batches
from phaseguard.attacks import cross_entropy, is_correct
from phaseguard.data.arrays import check_labels, check_pixels, to_pixels
from phaseguard.errors import InputError
from phaseguard.models import check_output, copy_model
from phaseguard.models.layers import Normalise
from phaseguard.threat import UNIT, Bounds, Threat

_AFFINE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, Normalise)


def rescaled(model: nn.Module, alpha: float, sample: Tensor) -> nn.Module:
    """A float64 copy that answers α·x as the model answers x, by its first layer's weights alone.

    `sample` is a few inputs, on which that is checked.
    """
    if not (math.isfinite(alpha) and alpha):
        raise InputError("alpha must be finite and not zero.")
    model, sample, called = copy_model(model).cpu().double().eval(), sample.cpu().double(), []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _: called.append(layer))
        for layer in model.modules()
        if isinstance(layer, _AFFINE)
    ]
    expected = check_output(model, sample)
    for hook in hooks:
        hook.remove()
    with torch.no_grad():
        for first in called[:1]:
            if isinstance(first, Normalise):
                first.mean *= alpha
                first.std *= alpha
            else:
                first.get_parameter("weight").div_(alpha)
    slack = 1e-9 * expected.abs().max().item()
    if not torch.allclose(check_output(model, alpha * sample), expected, rtol=0, atol=slack):
        raise InputError("Proposition C.1 needs a model whose input goes through one affine layer.")
    return model


@dataclass(frozen=True)
class Equivalence:
    """Each pair is for the model on x with budget ε, and its rescaled twin on α·x with |α|·ε."""

    eps: tuple[float, float]
    fgsm_loss: tuple[float, float]
    pgd_loss: tuple[float, float]
    fgsm_accuracy: tuple[float, float]
    pgd_accuracy: tuple[float, float]


def check_rescaling(
    model: nn.Module,
    x: Any,
    y: Any,
    eps: float | str,
    alpha: float,
    *,
    norm: str = "linf",
    bounds: Bounds | None = UNIT,
) -> Equivalence:
    """Attack both with FGSM and PGD-10 from zero. Equal accuracies mean an equal collapse.

    The pixel bounds are rescaled with the data.
    """
    threat = Threat.parse(eps, norm, bounds)
    images = to_pixels(check_pixels(x, threat.bounds), threat.bounds).cpu().double()
    labels, sides = check_labels(y, len(images)), []

    def figures(net: Net, batch: Tensor, rows: slice) -> Tensor:
        logits = net.logits(batch)
        return torch.stack(
            [cross_entropy(logits, labels[rows]), is_correct(logits, labels[rows])], 1
        )

    for scale in (1, alpha):
        twin = rescaled(model, scale, images[:8])
        low, high = sorted(scale * bound for bound in threat.bounds)
        how: dict[str, Any] = {"norm": norm, "bounds": (low, high), "start_radius": 0}
        budget, means = abs(scale) * threat.eps, []
        for steps, size in ((1, 1.0), (10, 0.25)):
            end = attack(twin, scale * images, labels, budget, steps=steps, step_size=size, **how)
            means.append(in_batches(twin, end, (low, high), figures).mean(0).tolist())
        (fgsm_loss, fgsm_accuracy), (pgd_loss, pgd_accuracy) = means
        sides.append((budget, fgsm_loss, pgd_loss, fgsm_accuracy, pgd_accuracy))
    return Equivalence(*zip(*sides, strict=True))
