"""Loss terms that pull the model's adversarial predictions towards another model's."""

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from phaseguard.accel import eager_net
from phaseguard.attacks import kl_divergence
from phaseguard.errors import InputError
from phaseguard.methods.averaging import Averaging
from phaseguard.methods.parts import Batch, LossTerm
from phaseguard.validated import NonNegative, Positive, Share, validated

_LARGEST_SOUND_KL = 1e10
_LEAST_LR_FACTOR = 0.01


@validated
class Boat(LossTerm):
    """ReBAT's term: KL(averaged model ‖ live model), from when averaging starts."""

    capturable = True

    weight: NonNegative | tuple[NonNegative, ...] = 1.0
    """One weight, or one for each stage between `milestones`."""
    milestones: tuple[Share, ...] = ()
    rising: bool = False
    """Scale the weight by (initial rate / present rate - 1) / 2, up to a hundredfold decay."""

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.milestones) + 1:
            raise InputError("BoAT needs one weight more than it has milestones.")

    @property
    def weights(self) -> tuple[float, ...]:
        return self.weight if isinstance(self.weight, tuple) else (self.weight,)

    def cost(self) -> float:
        return 1 if any(self.weights) else 0

    def setup(self) -> None:
        self.start = self.run.find(Averaging, needed_by=self).start
        self.current_weight = self.run.scalar()

    def advance(self) -> Hashable:
        weight = self.weights[bisect_right(sorted(self.milestones), self.run.clock.progress)]
        if self.rising:
            weight *= max(0, 1 / max(self.run.lr_factor, _LEAST_LR_FACTOR) - 1) / 2
        self.current_weight.fill_(weight)
        self.active = weight > 0 and self.run.clock.reached(self.start)
        return self.active

    def loss(self, batch: Batch) -> Tensor:
        if not self.active:
            return self.run.scalar()
        target = self.run.reported.logits(batch.adversarial)
        divergence = kl_divergence(target.nan_to_num(0, 0, 0), batch.logits).mean()
        sound = target.isfinite().all() & (divergence < _LARGEST_SOUND_KL)
        return self.current_weight * divergence.where(sound, 0)


@validated
class Distillation(LossTerm):
    """T² · KL(teacher ‖ model) at temperature T, from a frozen teacher in eval mode."""

    capturable = True

    weight: NonNegative = 0.5
    temperature: Positive = 1.0
    teacher: nn.Module | Path | None = None
    """A module or a run folder. If there is none, one is trained first with `teacher_method`."""
    teacher_method: str = "standard"

    def cost(self) -> float:
        return 1

    def setup(self) -> None:
        assert isinstance(self.teacher, nn.Module)
        student, (images, _, _) = self.run.net, self.run.batches.get(0, 0)
        net = eager_net(self.teacher, images[:2])
        self.net = replace(net, bf16=student.bf16, compiled=student.compiled, meter=student.meter)

    def loss(self, batch: Batch) -> Tensor:
        pair = self.net.logits(batch.adversarial), batch.logits
        divergence = kl_divergence(*(logits / self.temperature for logits in pair))
        return self.weight * self.temperature**2 * divergence.mean()

    def state_dict(self) -> dict[str, Any]:
        return {}  # the teacher never changes
