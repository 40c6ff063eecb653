"""Training attacks."""

import math
from collections.abc import Hashable
from typing import Any, Literal

import torch
from torch import Tensor

from phaseguard.attacks import ascend, cross_entropy, kl_divergence, step_along
from phaseguard.errors import InputError
from phaseguard.methods.parts import Batch, LossTerm, Perturbation
from phaseguard.threat import per_example
from phaseguard.validated import Count, NonNegative, Positive, Share, validated

Mode = Literal["train", "eval"]


@validated
class NoAttack(Perturbation):
    """Train on the clean images."""

    capturable = True

    def perturb(self, batch: Batch) -> Tensor:
        return batch.images


@validated
class SignedGradient(Perturbation):
    """Algorithm 1's attack. Sizes and radii are multiples of the budget; the defaults are FGSM."""

    capturable = True

    steps: Count = 1
    step_size: Positive | tuple[Positive, ...] = 1.0
    """One size, or one for each step."""
    start_radius: NonNegative = 0.0
    start_shape: Literal["uniform", "corner", "normal"] = "uniform"
    """Under L2, "corner" and "normal" both mean a point on the sphere."""
    radius: Positive | None = 1.0
    """The ball that each step is projected onto. None overshoots the budget on purpose."""
    mode: Mode = "train"
    """BatchNorm's and dropout's mode during the attack."""
    objective: Literal["cross-entropy", "kl"] = "cross-entropy"
    """The KL objective pushes the prediction away from that on the clean image, as TRADES does."""
    zero_below: Share = 0.0
    """ZeroGrad: ignore each example's gradient entries below this quantile of their sizes."""

    def __post_init__(self) -> None:
        if isinstance(self.step_size, tuple) and len(self.step_size) != self.steps:
            raise InputError(f"There are {self.steps} steps but {len(self.step_size)} step sizes.")

    def cost(self) -> float:
        return 2 * self.steps + (self.objective == "kl")

    def perturb(self, batch: Batch) -> Tensor:
        threat, eps, x = self.run.threat, self.run.eps, batch.images
        project = threat.clip if self.radius is None else threat.projection(x, self.radius * eps)
        start = batch.start = self._start(batch.images)
        # Other objectives, or another mode than the training forward's, would garble the signals.
        watched = self.objective == "cross-entropy" and (self.mode == "train" or self.steps > 1)

        def gradient_at(point: Tensor) -> Tensor:
            probe = self.run.net.input_gradient(
                point,
                lambda logits: self._objective(batch, logits),
                train=self.mode == "train",
            )
            if point is start:
                batch.start_gradient, batch.start_logits = probe
            elif watched and batch.first_step is None:
                batch.first_step = point, probe.logits, probe.gradient
            return (
                _zero_small(probe.gradient, self.zero_below) if self.zero_below else probe.gradient
            )

        sizes = self.step_size
        steps = [size * eps for size in sizes] if isinstance(sizes, tuple) else [sizes * eps]
        end = ascend(gradient_at, start, steps * (self.steps // len(steps)), threat, project)
        if watched and self.steps == 1:
            batch.first_step = end, None, None
        return end

    def _start(self, x: Tensor) -> Tensor:
        if not self.start_radius:
            return x
        threat, noise, radius = self.run.threat, self.run.noise, self.start_radius * self.run.eps
        if self.start_shape == "normal" and threat.norm == "linf":
            offset = noise.normal("start", x.shape) * radius
        else:
            offset = threat.sample(x, radius, noise, "start")
            if self.start_shape != "uniform":
                offset = threat.direction(offset) * radius
        return threat.clip(x + offset)

    def _objective(self, batch: Batch, logits: Tensor) -> Tensor:
        if self.objective == "kl":
            own = kl_divergence(batch.reference_logits, logits)
        else:
            own = cross_entropy(logits, batch.targets)
        terms = (part for part in self.run.parts if isinstance(part, LossTerm))
        extras = [term.attack_term(batch, logits) for term in terms]
        return sum((extra for extra in extras if extra is not None), own.sum())


def _zero_small(gradient: Tensor, quantile: float) -> Tensor:
    sizes = gradient.abs()
    rank = math.ceil(quantile * (sizes[0].numel() - 1)) + 1
    least_kept = sizes.flatten(1).kthvalue(rank).values
    return gradient * (sizes >= per_example(least_kept, sizes))


@validated
class Switch(Perturbation):
    """One attack until the share `at` of the run is done, and another from then on."""

    capturable = True

    before: SignedGradient
    after: SignedGradient
    at: Share = 0.5

    def cost(self) -> float:
        return self.after.cost()

    def advance(self) -> Hashable:
        return self.run.clock.reached(self.at)

    def perturb(self, batch: Batch) -> Tensor:
        return (self.after if self.run.clock.reached(self.at) else self.before).perturb(batch)


@validated
class Free(Perturbation):
    """Free adversarial training: the weights' backward pass also moves a lasting perturbation."""

    capturable = True

    replays: Count = 8
    step_size: Positive = 1.0

    def setup(self) -> None:
        batches = self.run.batches
        zeros = self.run.eps.new_zeros(batches.size, *batches.image_shape)
        self.delta = self.whole_delta = zeros.contiguous(memory_format=torch.channels_last)

    def state_dict(self) -> dict[str, Any]:
        return {"delta": self.whole_delta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.whole_delta = state["delta"]
        self.delta.copy_(self.whole_delta.chunk(self.run.ranks.size)[self.run.ranks.rank])

    def perturb(self, batch: Batch) -> Tensor:
        # The perturbation was made for other images whenever the batch has just changed.
        return self.run.threat.clip(batch.images + self.delta).requires_grad_()

    def after_step(self, batch: Batch) -> None:
        gradient, threat, eps = batch.adversarial.grad, self.run.threat, self.run.eps
        if gradient is None:
            raise InputError("Free training needs a loss term on the adversarial images.")
        project = threat.projection(batch.images, eps)
        start = batch.adversarial.detach()
        moved = step_along(gradient, start, self.step_size * eps, threat, project)
        torch.sub(moved, batch.images, out=self.delta)
        self.whole_delta = self.run.ranks.gather(self.delta)
