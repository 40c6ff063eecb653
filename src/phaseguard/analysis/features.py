"""The ReBAT appendix's probes of non-robust features. `how` goes to `attack`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phaseguard.analysis.attacked import attack, attacked_accuracy, predict
from phaseguard.data.arrays import check_labels, check_pixels, to_pixels
from phaseguard.errors import InputError
from phaseguard.randomness import Noise, keyed_generator
from phaseguard.threat import UNIT, Bounds, Threat

# Appendices A and B.2 mine features with PGD-20, whose steps of 2/255 are an eighth of 16/255.
_MINING: dict[str, Any] = {"steps": 20, "step_size": 0.125}


class Mistakes(NamedTuple):
    images: Tensor
    labels: Tensor
    predictions: Tensor


def misclassified(model: nn.Module, x: Any, y: Any, eps: float | str, **how: Any) -> Mistakes:
    """The adversarial images that fool the model, with their true and predicted classes."""
    images = attack(model, x, y, eps, **how)
    labels = check_labels(y, len(images))
    predictions = predict(model, images, bounds=how.get("bounds", UNIT))
    fooled = (predictions != labels) & (predictions >= 0)
    return Mistakes(images[fooled], labels[fooled], predictions[fooled])


def non_robust_dataset(
    model: nn.Module,
    x: Any,
    y: Any,
    eps: float | str,
    *,
    size: int | None = None,
    random_labels: bool = False,
    **how: Any,
) -> tuple[Tensor, Tensor]:
    """Appendix A: fooling images labelled as the model saw them, or at random for the control."""
    images, labels, predictions = misclassified(model, x, y, eps, **_MINING | how)
    if len(images) < (size or 1):
        raise InputError(f"The attack fooled the model on only {len(images)} images. Raise eps.")
    generator = keyed_generator(how.get("seed", 0), "non-robust")
    chosen = torch.randperm(len(images), generator=generator)[:size]
    if random_labels:
        classes = int(max(labels.max(), predictions.max())) + 1
        return images[chosen], torch.randint(classes, (len(chosen),), generator=generator)
    return images[chosen], predictions[chosen]


def _share_seen_as(model: nn.Module, images: Tensor, classes: Tensor, how: dict[str, Any]) -> float:
    if not len(images):
        return math.nan
    seen = predict(model, images, bounds=how.get("bounds", UNIT))
    return (seen == classes).double().mean().item()


def memorisation(
    earlier: nn.Module, later: nn.Module, x: Any, y: Any, eps: float | str, **how: Any
) -> float:
    """The share of the images that fooled `earlier` which `later` gets right."""
    images, labels, _ = misclassified(earlier, x, y, eps, **_MINING | how)
    return _share_seen_as(later, images, labels, how)


def target_class_information(
    model: nn.Module, reference: nn.Module, x: Any, y: Any, eps: float | str, **how: Any
) -> float:
    """Verification II: how often `reference` sees the same wrong class in what fools `model`."""
    images, _, predictions = misclassified(model, x, y, eps, **how)
    return _share_seen_as(reference, images, predictions, how)


def inject_features(model: nn.Module, x: Any, y: Any, eps: float | str, **how: Any) -> Tensor:
    """Verification I: the images moved within `eps` so as to lower the model's loss."""
    return attack(model, x, y, eps, descend=True, **how)


def add_uniform_noise(
    x: Any, eps: float | str, *, norm: str = "linf", bounds: Bounds | None = UNIT, seed: int = 0
) -> Tensor:
    """The control for `inject_features`."""
    threat = Threat.parse(eps, norm, bounds)
    images = to_pixels(check_pixels(x, threat.bounds), threat.bounds)
    offsets = threat.sample(images, threat.eps, Noise(seed, images.device), "control")
    return threat.clip(images + offsets)


class Gap(NamedTuple):
    train: float
    test: float
    gap: float


def robust_gap(
    model: nn.Module, train: tuple[Any, Any], test: tuple[Any, Any], eps: float | str, **how: Any
) -> Gap:
    """Appendix B.5: accuracy under PGD-10 on training and on test images."""
    seen, unseen = (attacked_accuracy(model, *pair, eps, **how) for pair in (train, test))
    return Gap(seen, unseen, seen - unseen)
