"""Penalties on how far the loss is from linear around an image."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from phaseguard.attacks import cross_entropy
from phaseguard.methods.parts import Batch, Context, LossTerm
from phaseguard.threat import per_example
from phaseguard.validated import NonNegative, validated


def _nearby(run: Context, batch: Batch, purpose: str) -> Tensor:
    """A random point of each image's ball, not clipped to the pixel bounds."""
    return run.threat.sample(batch.images, run.eps, run.noise, purpose).add_(batch.images)


def _clean_gradient(run: Context, batch: Batch) -> Tensor:
    """The detached gradient at the clean images, which a zero-start attack has computed."""
    if batch.start is batch.images and batch.start_gradient is not None:
        return batch.start_gradient
    objective = partial(cross_entropy, targets=batch.targets)
    return run.net.input_gradient(batch.images, objective, train=True).gradient


@validated
class GradAlign(LossTerm):
    """One minus the cosine between the input gradients at an image and at a point nearby."""

    capturable = True

    weight: NonNegative = 0.2

    def cost(self) -> float:
        return 6

    def loss(self, batch: Batch) -> Tensor:
        objective = partial(cross_entropy, targets=batch.targets)
        point = _nearby(self.run, batch, "gradalign")
        pair = (
            _clean_gradient(self.run, batch).flatten(1),
            self.run.net.differentiable_gradient(point, objective).gradient.flatten(1),
        )
        # The cosine ignores scale, so rescale tiny gradients before their squares underflow.
        sizes = [gradient.detach().abs().amax(1, keepdim=True) for gradient in pair]
        usable = torch.minimum(*sizes) > 1e-30
        clean, nearby = (
            gradient / torch.where(usable, size, 1)
            for gradient, size in zip(pair, sizes, strict=True)
        )
        misalignment = (1 - functional.cosine_similarity(clean, nearby)) * usable[:, 0]
        return self.weight * misalignment.sum() / usable.sum().clamp_min(1)


@validated
class _Penalty(LossTerm):
    """A measure of non-linearity times a weight, which may follow ELLE-A's rule.

    That rule sets the weight to its full value when the measure exceeds the run's mean by two
    deviations, and otherwise lets it decay.
    """

    weight: NonNegative
    adaptive: bool = False

    def measure(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def setup(self) -> None:
        self.current_weight = self.run.scalar(0 if self.adaptive else self.weight)
        self.latest, self.mean, self.squared_deviations = (self.run.scalar() for _ in range(3))
        self.count = 0

    def loss(self, batch: Batch) -> Tensor:
        measure = self.measure(batch)
        self.latest.copy_(measure.detach())
        return self.current_weight * measure

    def after_step(self, batch: Batch) -> None:
        if not self.adaptive:
            return
        self.run.ranks.average([self.latest])
        surprise = self.latest - self.mean
        if self.count > 2:
            spiked = surprise > 2 * (self.squared_deviations / self.count).sqrt()
            self.current_weight.copy_(torch.where(spiked, self.weight, 0.99 * self.current_weight))
        self.count += 1
        self.mean += surprise / self.count
        self.squared_deviations += surprise * (self.latest - self.mean)


@validated
class Elle(_Penalty):
    """The squared gap between the loss at a point and the chord through two points around it."""

    capturable = True

    weight: NonNegative = 1000.0

    def cost(self) -> float:
        return 9

    def measure(self, batch: Batch) -> Tensor:
        first, second = (_nearby(self.run, batch, "elle") for _ in range(2))
        mix = self.run.noise.uniform("elle", (len(first),)).to(first)
        points = torch.cat([first, second, first.lerp(second, per_example(mix, first))])
        losses = cross_entropy(self.run.net.forward(points), torch.cat([batch.targets] * 3))
        at_first, at_second, between = losses.chunk(3)
        return (between - at_first.lerp(at_second, mix)).square().mean()


@validated
class Llr(_Penalty):
    """The squared error of the loss's first-order expansion from one nearby point to another."""

    capturable = True

    weight: NonNegative = 100.0

    def cost(self) -> float:
        return 9

    def measure(self, batch: Batch) -> Tensor:
        objective = partial(cross_entropy, targets=batch.targets)
        first, second = (_nearby(self.run, batch, "llr") for _ in range(2))
        # The compiled forward goes first: its BatchNorm update would void the eager one's graph.
        actual = objective(self.run.net.forward(second))
        gradient, logits = self.run.net.differentiable_gradient(first, objective)
        predicted = objective(logits) + ((second - first) * gradient).flatten(1).sum(1)
        return (actual - predicted).square().mean()


@validated
class Cure(_Penalty):
    """The squared change of the input gradient between an image and its adversarial version."""

    capturable = True

    weight: NonNegative = 1000 / 128**2

    def cost(self) -> float:
        return 6

    def measure(self, batch: Batch) -> Tensor:
        objective = partial(cross_entropy, targets=batch.targets)
        attacked = self.run.net.differentiable_gradient(batch.adversarial, objective).gradient
        return (_clean_gradient(self.run, batch) - attacked).square().flatten(1).sum(1).mean()
