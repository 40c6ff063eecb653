"""A training method: its parts and the settings that go with them."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from phaseguard.data import AUGMENTATIONS
from phaseguard.errors import InputError, look_up
from phaseguard.methods.adaptive import AdaptiveAttack
from phaseguard.methods.losses import CrossEntropy
from phaseguard.methods.parts import LossTerm, Part, Perturbation
from phaseguard.methods.progress import TrainingProgress
from phaseguard.methods.schedules import Cyclic, Schedule
from phaseguard.methods.teachers import Distillation
from phaseguard.optim import Muon
from phaseguard.plugins import call_offering, import_callable
from phaseguard.validated import Count, NonNegative, Positive, Share, validated

_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "muon": Muon,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_WEIGHT_GRADIENT_PASSES = 3

Selection = Literal["robust", "balanced", "clean"]


@validated
class Method:
    perturbation: Perturbation
    losses: tuple[LossTerm, ...] = field(default_factory=lambda: (CrossEntropy(),))
    hooks: tuple[Part, ...] = ()
    """Batch transforms, weight shifts and averaging."""

    epochs: Count = 30
    batch_size: Count = 128
    optimizer: str | Callable[..., Optimizer] = "sgd"
    """A name, or a class or function that takes the parameters. It is also given those of
    `lr`, `momentum`, `weight_decay`, `model`, `class_count`, `total_steps` and `epochs` that it
    names."""
    lr: Positive = 0.2
    momentum: Share = 0.9
    weight_decay: NonNegative = 5e-4
    max_gradient_norm: Positive | None = None
    schedule: Schedule = field(default_factory=Cyclic)
    eps_warmup: Share = 0.0
    """The share of the run over which the budget rises from zero."""

    augmentation: str | None = None
    """None is the data set's usual one."""
    normalise: bool = False
    """Whether a built-in model standardises its input."""
    clip: bool = True
    """Whether training attacks stay within the pixel bounds. Evaluation always does."""
    val_size: Count | None = None
    select_by: Selection = "robust"
    name: str = "custom"

    def __post_init__(self) -> None:
        if not self.losses:
            raise InputError("A method needs at least one loss term.")
        for hook in self.hooks:
            if isinstance(hook, LossTerm | Perturbation):
                raise InputError(f"{type(hook).__name__} is not a hook; use Method.adding for it.")
        if self.augmentation is not None:
            look_up("augmentation", self.augmentation, AUGMENTATIONS)
        if isinstance(self.optimizer, str) and ":" in self.optimizer:
            self.optimizer = import_callable(self.optimizer)  # so that its code joins the identity
        self.optimizer_factory()

    @property
    def parts(self) -> tuple[Part, ...]:
        return (*self.hooks, self.perturbation, *self.losses)

    @property
    def has_controller(self) -> bool:
        return isinstance(self.perturbation, AdaptiveAttack)

    def cost(self) -> float:
        """Passes per image and step, with every part at work."""
        return _WEIGHT_GRADIENT_PASSES + sum(part.cost() for part in self.parts)

    def with_teachers(self, find: Callable[[Distillation], Any]) -> Self:
        """A copy in which each distillation term has the teacher that `find` gives it."""
        losses = (
            replace(term, teacher=find(term)) if isinstance(term, Distillation) else term
            for term in self.losses
        )
        return self.replace(losses=tuple(losses))

    def replace(self, **settings: Any) -> Self:
        return replace(self, **settings)

    def adding(self, *parts: Part) -> Self:
        """A copy with more parts. A perturbation takes the place of the present one."""
        method = self
        for part in parts:
            if isinstance(part, Perturbation):
                method = method.replace(perturbation=part)
            elif isinstance(part, LossTerm):
                method = method.replace(losses=(*method.losses, part))
            else:
                method = method.replace(hooks=(*method.hooks, part))
        return method

    def make_optimizer(
        self, model: nn.Module, class_count: int, clock: TrainingProgress
    ) -> Optimizer:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if not weights:
            raise InputError("The model has no trainable parameters.")
        offered: dict[str, Any] = {
            "lr": self.lr,
            "momentum": self.momentum,
            "weight_decay": self.weight_decay,
            "model": model,
            "class_count": class_count,
            "total_steps": clock.total_steps,
            "epochs": clock.total_steps / clock.steps_per_epoch,
        }
        if self.optimizer in tuple(_OPTIMIZERS) and weights[0].device.type in ("cpu", "cuda"):
            offered["fused"] = True
        return call_offering(self.optimizer_factory(), weights, **offered)

    def optimizer_factory(self) -> Callable[..., Optimizer]:
        if not isinstance(self.optimizer, str):
            return self.optimizer
        return look_up("optimizer", self.optimizer, _OPTIMIZERS)
