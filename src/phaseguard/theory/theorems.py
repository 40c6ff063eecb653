"""Each theorem's network under the product's own PGD, with the measured loss beside the bound."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from phaseguard.accel import Net
from phaseguard.attacks import cross_entropy, is_correct, pgd
from phaseguard.data.arrays import check_labels, check_pixels
from phaseguard.errors import InputError
from phaseguard.randomness import keyed_generator
from phaseguard.theory.constructions import AnyDataNet, SineNet, SpikeNet, two_points
from phaseguard.threat import UNBOUNDED, Threat, parse_eps
from phaseguard.validated import Count, Positive, validated

LEAST_SINE_LOSS = math.log(1 + math.e) - 1
_NODES, _BATCH_SIZE = 32, 1024

Steps = Annotated[int, pydantic.Field(ge=1, le=1000)]


@dataclass(frozen=True)
class Measured:
    eps: float
    loss: float
    """Under PGD. For Theorem 4.1, its excess over the least possible loss."""
    bound: float
    pgd_accuracy: float
    witness_accuracy: float
    """At the points within the budget that the corollary names. It bounds the robust accuracy."""
    model: nn.Module = field(repr=False)
    data: tuple[Tensor, Tensor] = field(repr=False)

    def to_dict(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if isinstance(value, float)}


def _accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return is_correct(Net(model).logits(x), y).double().mean().item()


@validated
class _MultiStep:
    steps: Steps = 3
    a: Annotated[float, pydantic.Field(gt=1, allow_inf_nan=False)] = 1000.0
    k: Count = 4


def multi_step_solution(**parameters: Any) -> Measured:
    """Theorem 4.1 and Corollary 4.2: each of the `steps` lands on the sine's next crest."""
    given = _MultiStep(**parameters)
    steps, theta = given.steps, (1 + 4 * given.k) / (1 - 1 / given.a)
    eps, model, (x, y) = 2 * math.pi * steps / theta, SineNet(theta), two_points()
    net = Net(model)
    logits = net.logits(
        pgd(net, x, y, Threat(eps, bounds=UNBOUNDED), steps=steps, step_size=1 / steps)
    )
    witnesses = torch.cat([x - eps / (2 * steps), x + eps / (2 * steps)])
    return Measured(
        eps=eps,
        loss=cross_entropy(logits, y).mean().item() - LEAST_SINE_LOSS,
        bound=math.pi * theta / given.a,
        pgd_accuracy=is_correct(logits, y).double().mean().item(),
        witness_accuracy=_accuracy(model, witnesses, y.repeat(2)),
        model=model,
        data=(x, y),
    )


def least_budget(steps: int, theta_max: float) -> float:
    """Corollary 4.3: with θ bounded, no solution of Theorem 4.1 has a smaller budget."""
    return 2 * math.pi * steps / theta_max


@validated
class _RandomStart:
    steps: Steps = 3
    eps: Any = 1.0
    a: Positive = 0.1
    b: Positive = 4.0
    reach: Literal[1, 2] = 1
    """All steps together, in budgets."""

    def __post_init__(self) -> None:
        self.eps = parse_eps(self.eps)
        if not self.a < self.eps / self.steps:
            raise InputError(f"The theorem needs a below eps / steps = {self.eps / self.steps:g}.")

    @property
    def trapped(self) -> float:
        """The bound on the chance that PGD ends at a high loss."""
        return self.steps * self.a / (2 * self.eps)

    def quadrature(self, depth: float) -> tuple[Tensor, Tensor]:
        """Starts and weights. PGD's end is smooth in its start between these edges, so the mean
        is exact to rounding, where sampling would rarely meet the stretches that matter.

        The logit falls to about -`depth` before its leap, in which it then crosses zero.
        """
        crossing = self.a * (min(1, (depth - self.a) / self.b) - 1)
        strides = np.arange(-self.steps, self.steps + 1) * self.reach * self.eps / self.steps
        edges = np.add.outer(strides, [-self.eps, -self.a, crossing, 0, self.eps]).clip(
            -self.eps, self.eps
        )
        edges = np.unique(edges.round(14))
        nodes, weights = np.polynomial.legendre.leggauss(_NODES)
        lengths = np.diff(edges)[:, None]
        starts = edges[:-1, None] + lengths * (nodes + 1) / 2
        return torch.tensor(starts.ravel()), torch.tensor(
            (lengths * weights).ravel() / 4 / self.eps
        )

    def expectation(self, model: nn.Module, x: Tensor, y: Tensor, seed: int = 0) -> list[float]:
        """Loss and accuracy. Nodes and examples are dealt out until each has been used."""
        mirrored = isinstance(model, SpikeNet)
        (offsets, weights), net = self.quadrature(math.pi / 2 if mirrored else self.eps), Net(model)
        rounds, threat = math.ceil(len(x) / len(offsets)), Threat(self.eps, bounds=UNBOUNDED)
        totals, generator = torch.zeros(2, dtype=torch.float64), keyed_generator(seed, "starts")
        for turns in torch.arange(rounds * len(offsets)).split(_BATCH_SIZE):
            nodes, clean, labels = (
                turns % len(offsets),
                x[turns % len(x)].flatten(1),
                y[turns % len(x)],
            )
            noise = torch.empty_like(clean).uniform_(-self.eps, self.eps, generator=generator)
            noise[:, 0] = offsets[nodes] * (labels * 2 - 1 if mirrored else 1)
            size = self.reach / self.steps
            end = pgd(
                net, clean, labels, threat, steps=self.steps, step_size=size, start=clean + noise
            )
            logits = net.logits(end)
            figures = torch.stack([cross_entropy(logits, labels), is_correct(logits, labels)])
            totals += figures @ weights[nodes] / rounds
        return totals.tolist()


def random_start_solution(**parameters: Any) -> Measured:
    """Theorem 5.1 and Corollary 5.2. Parameters: `steps`, `eps`, `a`, `b` and `reach`."""
    given, (x, y) = _RandomStart(**parameters), two_points()
    if given.eps > math.pi / 2:
        raise InputError("Theorem 5.1 needs a budget of at most π/2.")
    model = SpikeNet(given.a, given.b)
    loss, accuracy = given.expectation(model, x, y)
    bound = math.exp(math.pi / 2) * (math.exp(given.eps - given.b) + given.trapped)
    witnessed = _accuracy(model, x - given.a * x.sign(), y)
    return Measured(given.eps, loss, bound, accuracy, witnessed, model, (x, y))


def any_data_solution(x: Any, y: Any, *, seed: int = 0, **parameters: Any) -> Measured:
    """Theorem 5.3 and Corollary 5.4, for examples that lie at least twice `eps` apart.

    Like the paper, it knows no pixel bounds. 8-bit images are read as [0, 1].
    """
    defaults: dict[str, Any] = {"eps": 0.1, "a": 1e-4, "b": 20.0}
    given = _RandomStart(**defaults | parameters)
    checked = check_pixels(x, UNBOUNDED).cpu()
    points = checked.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    points = points.div_(255) if checked.dtype == torch.uint8 else points
    labels = check_labels(y, len(points))
    classes = max(2, int(labels.max()) + 1)
    model = AnyDataNet(points, labels, given.eps, given.a, given.b, classes)
    loss, accuracy = given.expectation(model, points, labels, seed)
    bound = (classes - 1) * math.exp(2 * given.eps) * (math.exp(-given.b) + given.trapped)
    aside = torch.zeros_like(points[0]).flatten().index_fill_(0, torch.tensor(0), given.a)
    batches = zip(points.flatten(1).split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=True)
    hits = sum(_accuracy(model, batch - aside, truth) * len(truth) for batch, truth in batches)
    return Measured(given.eps, loss, bound, accuracy, hits / len(points), model, (points, labels))
