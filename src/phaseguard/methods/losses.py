"""Loss terms on the predictions for adversarial and clean images."""

from collections.abc import Hashable
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from phaseguard.attacks import cross_entropy, kl_divergence
from phaseguard.errors import InputError
from phaseguard.methods.parts import Batch, LossTerm
from phaseguard.validated import NonNegative, Positive, Share, validated


@validated
class CrossEntropy(LossTerm):
    capturable = True

    weight: NonNegative = 1.0
    on: Literal["adversarial", "clean"] = "adversarial"
    label_smoothing: Share = 0.0

    def loss(self, batch: Batch) -> Tensor:
        logits = batch.logits if self.on == "adversarial" else batch.clean_logits
        smoothed = partial(functional.cross_entropy, label_smoothing=self.label_smoothing)
        if (weights := self.run.class_weights) is None:
            return self.weight * smoothed(logits, batch.targets)
        # torch's mean would divide by the batch's own weights, and so undo a rare class's.
        total = smoothed(logits, batch.targets, weights.to(logits.dtype), reduction="sum")
        return self.weight * total / len(logits)


@validated
class Consistency(LossTerm):
    """KL(attack's start ‖ adversarial). The attack supplies the target, so it costs no pass."""

    capturable = True

    weight: NonNegative = 3.0
    ramp: Positive = 0.5
    """The fraction of the run over which the weight rises from zero."""

    def setup(self) -> None:
        self.current_weight = self.run.scalar()

    def advance(self) -> Hashable:
        self.current_weight.fill_(self.weight * min(1, self.run.clock.progress / self.ramp))
        return None

    def loss(self, batch: Batch) -> Tensor:
        if batch.start_logits is None:
            raise InputError("Consistency needs an attack that sets batch.start_logits.")
        return self.current_weight * kl_divergence(batch.start_logits, batch.logits).mean()


@validated
class Trades(LossTerm):
    """KL(clean ‖ adversarial), with gradients through both. Goes with clean cross-entropy."""

    capturable = True

    weight: NonNegative = 6.0

    def cost(self) -> float:
        return 3

    def loss(self, batch: Batch) -> Tensor:
        return self.weight * kl_divergence(batch.clean_logits, batch.logits).mean()


@validated
class Mart(LossTerm):
    """What MART adds to cross-entropy: a margin term, and a KL that stresses unsure images."""

    capturable = True

    weight: NonNegative = 5.0

    def cost(self) -> float:
        return 3

    def loss(self, batch: Batch) -> Tensor:
        if batch.targets.ndim > 1:
            raise InputError("MART needs one true class an image, so it cannot follow CutMix.")
        labels = batch.labels[:, None]
        sure = batch.clean_logits.softmax(1).gather(1, labels)[:, 0]
        rival = batch.logits.softmax(1).scatter(1, labels, 0).amax(1)
        divergence = kl_divergence(batch.clean_logits, batch.logits)
        return (self.weight * (1 - sure) * divergence - torch.log(1.0001 - rival)).mean()


@validated
class Aaer(LossTerm):
    """Penalises abnormal examples: those whose loss the attack's step lowered."""

    capturable = True

    loss_weight: NonNegative = 2.5
    logit_weight: NonNegative = 1.5

    def loss(self, batch: Batch) -> Tensor:
        if batch.start_logits is None:
            raise InputError("AAER needs an attack that records its start, as SignedGradient does.")
        before, after = batch.start_logits, batch.logits
        fall = cross_entropy(before, batch.targets) - cross_entropy(after, batch.targets)
        shift = (after - before).square().sum(1)
        abnormal = fall > 0

        def mean_over(values: Tensor, chosen: Tensor) -> Tensor:
            return (values * chosen).sum() / chosen.sum().clamp_min(1)

        # The normal examples set the bar, and must not be rewarded for raising it.
        excess = (mean_over(shift, abnormal) - mean_over(shift, ~abnormal).detach()).relu()
        penalty = self.loss_weight * mean_over(fall, abnormal) + self.logit_weight * excess
        return abnormal.to(penalty).mean() * ~abnormal.all() * penalty
