"""Loss terms that also guide the attack: the attack raises what the update lowers."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from phaseguard.methods.parts import Batch, LossTerm
from phaseguard.validated import NonNegative, Positive, Share, validated


class _Smoothness(LossTerm):
    """A distance between clean and adversarial outputs. It guides every second attack."""

    def distance(self, clean: Tensor, adversarial: Tensor) -> Tensor:
        """Summed over the batch."""
        raise NotImplementedError

    def weight_now(self) -> float:
        raise NotImplementedError

    def cost(self) -> float:
        return 3.5

    def setup(self) -> None:
        self.current_weight = self.run.scalar()

    def advance(self) -> Hashable:
        self.current_weight.fill_(self.weight_now())
        self.guiding = self.run.clock.step % 2 == 0
        return self.guiding

    def attack_term(self, batch: Batch, logits: Tensor) -> Tensor | None:
        if not self.guiding:
            return None
        return self.current_weight * self.distance(batch.reference_logits, logits)

    def loss(self, batch: Batch) -> Tensor:
        distance = self.distance(batch.clean_logits, batch.logits)
        return self.current_weight * distance / len(batch.images)


@validated
class Gat(_Smoothness):
    """The squared distance between the probabilities."""

    capturable = True

    weight: NonNegative = 10.0
    boost: Positive = 4.0
    boost_from: Share = 0.85

    def weight_now(self) -> float:
        return self.weight * (self.boost if self.run.clock.reached(self.boost_from) else 1)

    def distance(self, clean: Tensor, adversarial: Tensor) -> Tensor:
        return (adversarial.softmax(1) - clean.softmax(1)).square().sum()


@validated
class Nuat(_Smoothness):
    """The nuclear norm of the change in logits. Its SVD waits for the GPU, so no CUDA graph."""

    weight: NonNegative = 4.5
    ramp: Positive = 0.9
    """The share of the run over which the weight rises from zero."""

    def weight_now(self) -> float:
        return self.weight * min(1, self.run.clock.progress / self.ramp)

    def distance(self, clean: Tensor, adversarial: Tensor) -> Tensor:
        change = adversarial - clean
        # The SVD raises on NaN. Passing it on beside the SVD ends the run as diverged instead.
        return torch.linalg.svdvals(change.nan_to_num(0, 0, 0)).sum() + 0 * change.sum()


@validated
class TemporalEnsemble(LossTerm):
    """Pulls each example's prediction towards the running mean of its clean predictions."""

    capturable = True

    weight: NonNegative = 300.0
    momentum: Share = 0.9
    start: Share = 89 / 200
    ramp: Positive = 60 / 200

    def cost(self) -> float:
        return 1

    def setup(self) -> None:
        self.table = self.run.eps.new_zeros(self.run.batches.examples, self.run.classes)
        self.current_weight = self.run.scalar()

    def advance(self) -> Hashable:
        clock = self.run.clock
        risen = min(1, max(0, clock.epoch / clock.epochs - self.start) / self.ramp)
        self.current_weight.fill_(self.weight * math.exp(-5 * (1 - risen) ** 2))
        self.active = clock.reached(self.start)
        return self.active

    def transform(self, batch: Batch) -> None:
        if self.active:
            rows = self.table[batch.indices].lerp(
                batch.reference_logits.softmax(1), 1 - self.momentum
            )
            self.table.index_copy_(0, batch.indices, rows)

    def after_step(self, batch: Batch) -> None:
        if self.active and self.run.ranks.size > 1:
            gather = self.run.ranks.gather
            self.table.index_copy_(0, gather(batch.indices), gather(self.table[batch.indices]))

    def attack_term(self, batch: Batch, logits: Tensor) -> Tensor | None:
        return self._penalties(batch, logits).sum() if self.active else None

    def loss(self, batch: Batch) -> Tensor:
        return self._penalties(batch, batch.logits).mean() if self.active else self.run.scalar()

    def _penalties(self, batch: Batch, logits: Tensor) -> Tensor:
        targets = torch.nn.functional.normalize(self.table[batch.indices], p=1)
        return self.current_weight * (logits.softmax(1) - targets).square().mean(1)
