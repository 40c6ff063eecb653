"""The monitor for a training loop of one's own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel import Net, eager_net
from phaseguard.data import Split
from phaseguard.errors import InputError
from phaseguard.models import check_output, copy_model, logits_of
from phaseguard.monitoring import watch as budget
from phaseguard.monitoring.probe import Prober, Reading
from phaseguard.monitoring.remedies import Setup, with_next_step
from phaseguard.monitoring.rules import CollapseRule
from phaseguard.monitoring.signals import AttackStep
from phaseguard.monitoring.verdict import Verdict, judge
from phaseguard.monitoring.watch import Watch
from phaseguard.randomness import private_randomness
from phaseguard.threat import UNIT, Bounds, Threat
from phaseguard.validated import Count, validated

_WINDOW_STEPS = 8


@validated
class _Options:
    norm: Any = "linf"
    bounds: Bounds | None = UNIT
    batch_size: Count = 128
    probe_size: Count = budget.LEAST_ROUTINE_IMAGES
    every: Count | None = None
    beta: Any = None
    eta: Any = None
    seed: int = 0


class Monitor:
    """Call `step()` after each optimiser step, and read `verdict` at any time.

    Probes run on a copy, so the model, its gradients and the random state stay as they are.
    Options:

    norm, bounds: as for `evaluate`.
    batch_size: your loop's. Probes cost at most 5% of single-step training at that size.
    probe_size: how many of the validation images a probe attacks.
    every: a fixed number of steps between probes, whatever that costs.
    beta, eta: judge collapse by Definition 2.1 of the CO paper.
    seed.
    """

    def __init__(
        self, model: nn.Module, x_val: Any, y_val: Any, eps: float | str, **options: Any
    ) -> None:
        settings = _Options(**options)
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be an nn.Module, not {type(model).__name__}.")
        threat = Threat.parse(eps, settings.norm, settings.bounds)
        split = Split.as_given(x_val, y_val, threat.bounds)
        threat.check_budget(split.store.shape[1:])
        prober = Prober(threat, settings.seed, settings.batch_size)
        rule = CollapseRule(beta=settings.beta, eta=settings.eta)
        self._model, self._watch = model, Watch(split, prober, settings.probe_size, rule)
        allowance = budget.SHARE_OF_PASSES * budget.SINGLE_STEP_PASSES * settings.batch_size
        routine = budget.ROUTINE_SHARE * allowance
        self._every = settings.every or math.ceil(self._watch.routine_passes / routine)
        self._for_checks = allowance - routine
        self._diverged_at: int | None = None
        self.steps = 0
        net = self._net()  # a model that does not fit the images is refused now
        # Under dropout, the change of the logits from one pass to the next is mostly noise.
        self._has_signals = not net.is_random(split[:2].pixels().to(next(net.model.parameters())))

    def step(
        self,
        *,
        labels: Tensor | None = None,
        start: Tensor | None = None,
        start_logits: Tensor | None = None,
        start_gradient: Tensor | None = None,
        adversarial: Tensor | None = None,
        logits: Tensor | None = None,
    ) -> Reading | None:
        """Count a step, and probe if it is time. Returns the reading, if one was taken.

        Given the tensors of a single-step attack, it also probes as soon as their signals turn.
        `start_gradient` is that of the mean cross-entropy at `start`.
        """
        given = [labels, start, start_logits, start_gradient, adversarial, logits]
        tensors = [tensor for tensor in given if tensor is not None]
        if 0 < len(tensors) < len(given):
            raise InputError("Give Monitor.step all six of the attack's tensors, or none.")
        if tensors and self._has_signals:
            y, x, before, gradient, end, after = tensors
            at_end = end.grad if end.is_leaf else None
            before, after = logits_of(before), logits_of(after)
            self._watch.observe(AttackStep(y, x, before, gradient * len(y), end, after, at_end))
        self.steps += 1
        self._watch.purse += self._for_checks
        readings = len(self.readings)
        if self.steps % _WINDOW_STEPS == 0:
            self._watch.close_window(self.steps, self._net)
        if self.steps % self._every == 0:
            self.probe()
        return self.readings[-1] if len(self.readings) > readings else None

    def probe(self) -> Reading:
        """Take a reading now, for instance after the last step."""
        finite = all(weight.isfinite().all() for weight in self._model.parameters())
        self._diverged_at = None if finite else self._diverged_at or self.steps
        return self._watch.take_reading(self._net(), self.steps)

    @property
    def readings(self) -> list[Reading]:
        return self._watch.readings

    @property
    def passes(self) -> int:
        return self._watch.passes

    @property
    def verdict(self) -> Verdict:
        """As of the latest reading."""
        verdict = judge(self._watch.course(diverged_at=self._diverged_at))
        return with_next_step(verdict, Setup.of_threat(self._watch.prober.threat))

    def state_dict(self) -> dict[str, Any]:
        return self._watch.state_dict() | {"steps": self.steps, "diverged_at": self._diverged_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch.load_state_dict(state)
        self.steps, self._diverged_at = state["steps"], state["diverged_at"]

    def _net(self) -> Net:
        weight = next(self._model.parameters(), None)
        if weight is None:
            raise InputError("The model has no parameters.")
        with torch.inference_mode(False), private_randomness(weight.device):
            model = copy_model(self._model).eval()
            model = model if weight.dtype == torch.float64 else model.float()
            sample = self._watch.probed[:2].pixels().to(next(model.parameters()))
            classes = logits_of(check_output(model, sample)).shape[1]
            if (highest := int(self._watch.probed.labels.max())) >= classes:
                raise InputError(
                    f"Label {highest} is out of range: the model has {classes} classes."
                )
            return eager_net(model, sample)
