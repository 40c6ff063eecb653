"""Adversarial shifts of the weights, at which the loss's gradient is then taken."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from phaseguard.attacks import cross_entropy
from phaseguard.methods.parts import Batch, Part
from phaseguard.validated import Count, NonNegative, Positive, Share, validated

_TINY = 1e-20


@validated
class _WeightShift(Part):
    """Moves the weight tensors of rank 2 and more. BatchNorm's statistics see only the loss."""

    size: NonNegative = 0.01
    """Relative to the weights' own norm."""
    start: Share = 0.0

    def climb(self, batch: Batch) -> None:
        raise NotImplementedError

    def setup(self) -> None:
        self.weights = [weight for weight in self.run.net.weights if weight.ndim >= 2]
        self.originals = [torch.empty_like(weight) for weight in self.weights]

    def advance(self) -> Hashable:
        self.active = self.run.clock.reached(self.start)
        return self.active

    def shift(self, batch: Batch) -> None:
        if not self.active:
            return
        buffers = list(self.run.net.model.buffers())
        statistics = [buffer.clone() for buffer in buffers]
        _copy(self.originals, self.weights)
        self.climb(batch)
        _copy(buffers, statistics)

    def restore(self, batch: Batch) -> None:
        if self.active:
            _copy(self.weights, self.originals)

    def gradients(self, batch: Batch, reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
        losses = cross_entropy(self.run.net.forward(batch.adversarial.detach()), batch.targets)
        gradients = torch.autograd.grad(reduce(losses), self.weights, materialize_grads=True)
        self.run.ranks.average(gradients)
        return list(gradients)

    def state_dict(self) -> dict[str, Any]:
        return {}  # nothing outlives a step


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


@validated
class Awp(_WeightShift):
    """One step up the loss, sized for each weight tensor apart."""

    capturable = True

    def cost(self) -> float:
        return 3

    def climb(self, batch: Batch) -> None:
        gradients = self.gradients(batch, torch.mean)
        with torch.no_grad():
            scales = self.size * _norms(self.originals) / (_norms(gradients) + _TINY)
            for weight, gradient, scale in zip(self.weights, gradients, scales, strict=True):
                weight.addcmul_(gradient, scale)


@validated
class Mlcat(_WeightShift):
    """Several steps up the loss of the examples that are already easy, sized over all weights."""

    capturable = True

    steps: Count = 10
    threshold: Positive | None = None
    """The loss below which an example is easy. By default 1.5 · log10(classes)."""

    def cost(self) -> float:
        return 3 * self.steps

    def climb(self, batch: Batch) -> None:
        threshold = self.threshold or 1.5 * math.log10(self.run.classes)
        length = self.size * _norms(self.originals).norm()
        heading = [torch.zeros_like(weight) for weight in self.originals]
        for _ in range(self.steps):
            gradients = self.gradients(batch, lambda losses: (losses * (losses < threshold)).mean())
            with torch.no_grad():
                torch._foreach_add_(heading, gradients)
                scale = length / (_norms(heading).norm() + _TINY)
                for weight, original, way in zip(
                    self.weights, self.originals, heading, strict=True
                ):
                    torch.addcmul(original, way, scale, out=weight)
