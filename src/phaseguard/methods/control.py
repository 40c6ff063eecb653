"""The state of `auto`'s controller, and the settings that its levels stand for."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class AttackLevel(NamedTuple):
    """Sizes are multiples of eps. Where one step fails, a long first step of several fails too."""

    step_count: int
    step_size: float
    radius: float
    """Of the ball that the steps are projected onto."""
    min_linearity: float
    """Below it, the next level takes over."""


ATTACK_LEVELS = (
    AttackLevel(1, 1.0, 2.0, 0.88),
    AttackLevel(2, 0.65, 1.1, 0.84),
    AttackLevel(3, 0.5, 1.0, 0.8),
    AttackLevel(5, 0.4, 1.0, 0.75),
    AttackLevel(10, 0.25, 1.0, -math.inf),
)


class Regularization(NamedTuple):
    eps_scale: float
    """The training eps over the threat's."""
    min_lr_ratio: float
    """The fraction of its peak below which the learning rate does not decay."""
    averaging_scale: float
    """The factor on the time constant of the weight average."""


REGULARIZATIONS = (
    Regularization(1.0, 0.0, 1),
    Regularization(1.125, 0.1, 2),
    Regularization(1.25, 0.2, 3),
    Regularization(1.5, 0.3, 4),
    Regularization(2.0, 0.4, 6),
)


@dataclass
class ControllerState:
    """Only the controller writes it. Parts read it as `self.run.controller_state`.

    Positions are fractions of the run, since a timed run's step count can change.
    """

    attack_level: int = 0
    regularization_level: int = 0
    eps_ramp: tuple[float, float] | None = None
    """The interval over which eps rises from zero for a second time."""

    recent_linearities: list[float] = field(default_factory=list)
    """Of the latest windows at this attack level."""
    cooldown: float = 0.1
    """How long a raised attack level stays at least."""
    cooldown_end: float = 0.0
    regularization_cooldown_end: float = 0.0
    overfitting_count: int = 0
    """Consecutive probes that showed overfitting."""

    @property
    def attack(self) -> AttackLevel:
        return ATTACK_LEVELS[self.attack_level]

    @property
    def regularization(self) -> Regularization:
        return REGULARIZATIONS[self.regularization_level]

    def get_ramp_fraction(self, progress: float) -> float:
        start, end = self.eps_ramp or (-1.0, 0.0)
        return min(1.0, (progress - start) / (end - start))
