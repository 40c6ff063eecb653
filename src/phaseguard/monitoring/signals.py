"""What the first step of a training attack reveals, at no further pass through the model."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from phaseguard.attacks import cross_entropy

_WINDOWS_COMPARED = 5
_SHARP_FALL, _SHARP_RISE = 0.25, 0.1


class AttackStep(NamedTuple):
    """One step of an attack on cross-entropy, from `start` to `end`."""

    targets: Tensor
    start: Tensor
    start_logits: Tensor
    start_gradient: Tensor
    """Of the summed loss."""
    end: Tensor
    end_logits: Tensor
    end_gradient: Tensor | None = None
    """At any scale."""


@dataclass(frozen=True)
class Signals:
    """Means over the steps of one window, which ends at `step`."""

    step: int
    realised: float
    """The share of the predicted gain that the step achieved: 1 for a linear model."""
    abnormal: float
    """The share of examples whose loss fell."""
    agreement: float | None
    """The cosine between the gradients at the step's two ends."""

    @classmethod
    def from_sums(cls, step: int, sums: Tensor) -> "Signals | None":
        steps, realised, predicted, abnormal, compared, agreement = sums.tolist()
        if not (predicted > 0 and sums.isfinite().all()):
            return None
        cosine = agreement / compared if compared else None
        return cls(step, realised / predicted, abnormal / steps, cosine)


@torch.no_grad()
def measure(step: AttackStep) -> Tensor:
    """Terms for `Signals.from_sums`, left on the device."""
    before, after, targets = step.start_logits.float(), step.end_logits.float(), step.targets
    if targets.ndim == 1:
        targets = torch.zeros_like(before).scatter_(1, targets[:, None], 1)
    # The gain is taken along the loss's slope in the logits. The loss itself is convex in them,
    # which would hide curvature of the model behind a gain above the prediction.
    realised = ((before.softmax(1) - targets) * (after - before)).sum()
    predicted = (step.end - step.start).mul_(step.start_gradient).sum().float()
    fell = (cross_entropy(after, targets) < cross_entropy(before, targets)).float().mean()
    one = torch.ones_like(fell)
    if step.end_gradient is None:
        return torch.stack([one, realised, predicted, fell, 0 * one, 0 * one])
    first, second = step.start_gradient, step.end_gradient
    sizes = [
        torch.linalg.vector_norm(each, dim=tuple(range(1, each.ndim))) for each in (first, second)
    ]
    products = (first * second).sum(tuple(range(1, first.ndim)))
    cosine = (products / sizes[0] / sizes[1]).nan_to_num(0, 0, 0).mean().float()
    return torch.stack([one, realised, predicted, fell, one, cosine])


def turn(windows: list[Signals]) -> str | None:
    """How the latest window broke with those before it, if it did."""
    *earlier, now = windows[-_WINDOWS_COMPARED - 1 :]
    if len(earlier) < 2:
        return None
    usual = median(each.realised for each in earlier)
    if usual - now.realised > _SHARP_FALL * abs(usual):
        return f"the attack's realised gain fell from {usual:.0%} to {now.realised:.0%}"
    usual = median(each.abnormal for each in earlier)
    if now.abnormal - usual > _SHARP_RISE:
        return f"the loss fell under attack for {now.abnormal:.0%} of examples, up from {usual:.0%}"
    cosines = [each.agreement for each in earlier if each.agreement is not None]
    if cosines and now.agreement is not None:
        usual = median(cosines)
        if usual - now.agreement > _SHARP_FALL * max(usual, 0.5):
            return f"gradient agreement fell from {usual:.2f} to {now.agreement:.2f}"
    return None
