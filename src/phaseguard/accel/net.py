"""The primitives that every attack and method is built from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from phaseguard.errors import first_line
from phaseguard.models import copy_model, logits_of
from phaseguard.progress import announce
from phaseguard.randomness import private_randomness

Objective = Callable[[Tensor], Tensor]
"""Logits to a value for each example, or their sum. It runs eagerly, so any closure will do."""

_MAX_COMPILED_VARIANTS = 256


class Probe(NamedTuple):
    gradient: Tensor
    logits: Tensor


@dataclass
class Meter:
    """Work over all images: a forward counts 1, an input gradient 2, a weight gradient 3."""

    passes: int = 0


def _run(model: nn.Module, x: Tensor, bf16: bool) -> Tensor:
    if not bf16:
        return logits_of(model(x))
    # A CUDA graph would keep reading stale copies from autocast's cache of weights.
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        return logits_of(model(x))


@functools.cache
def _compiled_run() -> Callable[[nn.Module, Tensor, bool], Tensor]:
    """One function for all models, so that equal architectures share compiled code."""
    import torch._dynamo

    compiled = torch.compile(_run, fullgraph=True, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VARIANTS)(compiled)


@dataclass
class Net:
    """A model that we own, with the way to run it. `train` picks BatchNorm's and dropout's mode."""

    model: nn.Module
    channels_last: bool = False
    bf16: bool = False
    compiled: bool = False
    meter: Meter = field(default_factory=Meter)
    reseed: Callable[[], None] | None = None
    """Called before each pass in train mode, to give all of a step's passes one dropout mask."""

    def __post_init__(self) -> None:
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.model.train(self.model.training)  # so that the root's flag speaks for every layer

    def logits(self, x: Tensor, *, train: bool = False) -> Tensor:
        """Logits without a gradient."""
        self.meter.passes += len(x)
        with torch.no_grad():
            return self._call(x.detach(), train, self.compiled)

    def input_gradient(self, x: Tensor, objective: Objective, *, train: bool = False) -> Probe:
        """The gradient of the summed objective at `x`. The weights get none."""
        self.meter.passes += 2 * len(x)
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            # A compiled model would compute weight gradients only to throw them away.
            self._set_trainable(False)
            try:
                logits = self._call(x, train, self.compiled)
            finally:
                self._set_trainable(True)
            value = objective(logits).sum()
        if not value.requires_grad:
            return Probe(torch.zeros_like(x), logits)
        return Probe(torch.autograd.grad(value, x, materialize_grads=True)[0], logits.detach())

    def forward(self, x: Tensor, *, train: bool = True) -> Tensor:
        """Logits for a loss, whose backward pass is counted here."""
        self.meter.passes += 3 * len(x)
        return self._call(x, train, self.compiled)

    def differentiable_gradient(
        self, x: Tensor, objective: Objective, *, train: bool = True
    ) -> Probe:
        """An input gradient for a loss. It runs eagerly: compiled code has no double backward."""
        self.meter.passes += 6 * len(x)
        x = x.detach().requires_grad_()
        logits = self._call(x, train, compiled=False)
        (gradient,) = torch.autograd.grad(objective(logits).sum(), x, create_graph=True)
        return Probe(gradient, logits)

    def is_random(self, x: Tensor) -> bool:
        """Whether a pass in train mode draws random numbers, as dropout does."""
        generators = torch.get_device_module(x.device) if x.device.type != "cpu" else torch
        trial = replace(self.adopt(self.model), compiled=False, meter=Meter(), reseed=None)
        with private_randomness(x.device):
            before = generators.get_rng_state()
            trial.logits(torch.cat([x[:1], x[-1:]]), train=True)
            return not torch.equal(before, generators.get_rng_state())

    def adopt(self, model: nn.Module) -> "Net":
        """A copy of `model`, run the same way and counted on the same meter."""
        return replace(self, model=copy_model(model))

    def _set_trainable(self, trainable: bool) -> None:
        for weight in self.weights:
            weight.requires_grad = trainable

    def _call(self, x: Tensor, train: bool, compiled: bool) -> Tensor:
        if train and self.reseed:
            self.reseed()
        if self.model.training != train:
            self.model.train(train)
        # Always a copy, since a model may normalise its input in place. It also gives
        # one-channel images the same strides every time, which compiled code checks.
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x = x.clone(memory_format=layout)
        if compiled:
            try:
                return _compiled_run()(self.model, x, self.bf16)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.stop_compiling(error)
        return _run(self.model, x, self.bf16)

    def stop_compiling(self, error: BaseException) -> None:
        self.compiled = False
        announce(f"Training eagerly, because the model did not compile ({first_line(error)}).")
