"""Learning-rate schedules, as factors on the method's rate over the share of the run done."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from torch.optim import Optimizer

from phaseguard.errors import InputError
from phaseguard.methods.progress import TrainingProgress
from phaseguard.plugins import call_offering, import_callable
from phaseguard.validated import Positive, Share, validated

SetRates = Callable[[], None]


class Schedule:
    """Override `factor` for a schedule of your own."""

    def factor(self, progress: float) -> float:
        raise NotImplementedError

    def bind(self, optimizer: Optimizer, clock: TrainingProgress) -> SetRates:
        """A function that readies the optimiser for the clock's step, wherever that is."""
        base_rates = [float(group["lr"]) for group in optimizer.param_groups]

        def set_rates() -> None:
            for group, rate in zip(optimizer.param_groups, base_rates, strict=True):
                group["lr"] = rate * self.factor(clock.progress)

        return set_rates


@validated
class Constant(Schedule):
    def factor(self, progress: float) -> float:
        return 1.0


@validated
class Cyclic(Schedule):
    """A triangle from zero to the full rate at `peak`, and back to zero."""

    peak: Share = 0.4
    momentum_dip: Share = 0.0
    """How far SGD's momentum falls while the rate rises."""

    def factor(self, progress: float) -> float:
        if progress <= self.peak:
            return progress / self.peak
        return (1 - progress) / (1 - self.peak)

    def bind(self, optimizer: Optimizer, clock: TrainingProgress) -> SetRates:
        set_rates = super().bind(optimizer, clock)
        momenta = [group.get("momentum", 0) for group in optimizer.param_groups]

        def set_rates_and_momenta() -> None:
            set_rates()
            for group, momentum in zip(optimizer.param_groups, momenta, strict=True):
                if momentum > self.momentum_dip:
                    group["momentum"] = momentum - self.momentum_dip * self.factor(clock.progress)

        return set_rates_and_momenta


@validated
class Piecewise(Schedule):
    """Divides the rate by `decay` at each milestone."""

    milestones: tuple[Share, ...] = (0.5, 0.75)
    decay: Positive = 10.0

    def factor(self, progress: float) -> float:
        return self.decay ** -sum(progress >= milestone for milestone in self.milestones)


@validated
class Cosine(Schedule):
    """Half a cosine down to zero, after a linear warm-up over the share `warmup`."""

    warmup: Share = 0.0

    def factor(self, progress: float) -> float:
        if progress <= self.warmup:
            return progress / self.warmup
        return (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2


@validated
class Linear(Schedule):
    """Holds the rate until the first milestone, then glides down by `decay` to each later one."""

    milestones: tuple[Share, ...] = (1 / 3, 2 / 3, 1.0)
    decay: Positive = 10.0
    glide: Literal["line", "cosine"] = "line"

    def __post_init__(self) -> None:
        if not self.milestones or sorted(set(self.milestones)) != list(self.milestones):
            raise InputError(f"milestones must rise, unlike {self.milestones}.")

    def factor(self, progress: float) -> float:
        position = float(np.interp(progress, self.milestones, range(len(self.milestones))))
        stage, share = divmod(position, 1)
        if self.glide == "cosine":
            share = (1 - math.cos(math.pi * share)) / 2
        return self.decay**-stage * (1 - share + share / self.decay)


@validated
class TorchSchedule(Schedule):
    """Any scheduler with a `step()`, built by `factory(optimizer)`.

    The factory may also ask for `total_steps`, `steps_per_epoch` or `epochs`.
    """

    factory: Callable[..., Any] | str
    """Or its name, as `package.module:factory`."""
    every: Literal["step", "epoch"] = "step"

    def __post_init__(self) -> None:
        if isinstance(self.factory, str):
            self.factory = import_callable(self.factory)

    def bind(self, optimizer: Optimizer, clock: TrainingProgress) -> SetRates:
        assert callable(self.factory)
        scheduler = call_offering(
            self.factory,
            optimizer,
            total_steps=clock.total_steps,
            steps_per_epoch=clock.steps_per_epoch,
            epochs=clock.epochs,
        )
        try:
            inspect.signature(scheduler.step).bind()
        except (AttributeError, TypeError):
            raise InputError(
                f"A scheduler needs a step() method without arguments; got {scheduler!r}."
            ) from None
        stepped = 0

        def catch_up() -> None:
            # A resumed run replays the steps, so no scheduler's state has to be stored.
            nonlocal stepped
            step = round(clock.get_progress(clock.step) * clock.planned_steps)
            with warnings.catch_warnings(action="ignore"):  # of stepping before the optimiser
                while stepped < (step if self.every == "step" else step // clock.steps_per_epoch):
                    scheduler.step()
                    stepped += 1

        return catch_up
