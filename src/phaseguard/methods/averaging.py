"""Averages of the weights. The average is what gets validated, kept and reported."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from phaseguard.attacks import cross_entropy, step_along
from phaseguard.errors import InputError
from phaseguard.methods.parts import Batch, Part
from phaseguard.validated import Positive, Share, validated

_CALIBRATION_SAMPLE_COUNT, _MAX_CALIBRATION_FRACTION = 1024, 0.03


class _Average(Part):
    def setup(self) -> None:
        if self.run.reported is not self.run.net:
            raise InputError(
                "A method can keep only one average of its weights, and auto has its own."
            )
        self.net = self.run.reported = self.run.net.adopt(self.run.net.model)
        self.net.model.requires_grad_(False)

    def move_towards_live(self, share: float) -> None:
        """BatchNorm's statistics follow the same rule as the weights, and counters are copied."""
        pairs = list(zip(_tensors(self.net.model), _tensors(self.run.net.model), strict=True))
        blended = [pair for pair in pairs if pair[0].is_floating_point()]
        with torch.no_grad():
            torch._foreach_lerp_(
                [ours for ours, _ in blended], [live for _, live in blended], share
            )
            for ours, live in pairs:
                if not ours.is_floating_point():
                    ours.copy_(live)

    def measure_batch_statistics(self, batch_count: int, eps: Tensor | None = None) -> None:
        """Set BatchNorm's statistics from the epoch's first batches, under FGSM given `eps`."""
        batch_norm = nn.modules.batchnorm._BatchNorm
        # A model may keep a layer in eval mode, and that layer's statistics are constants.
        layers = self.net.model.train().modules()
        norms = [layer for layer in layers if isinstance(layer, batch_norm) and layer.training]
        if not norms:
            return
        run, net = self.run, replace(self.net, compiled=False, reseed=None)

        def get_images(batch_index: int) -> Tensor:
            images, labels, _ = run.batches.get(run.clock.epoch - 1, batch_index)
            if eps is None:
                return images
            probe = net.input_gradient(images, partial(cross_entropy, targets=labels), train=True)
            return step_along(probe.gradient, images, eps, run.threat, run.threat.clip)

        batches: Iterable[Tensor] = map(get_images, range(batch_count))
        if eps is not None:
            batches = list(batches)  # the attack's passes must not enter the statistics
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None  # an equal-weight mean; this copy is otherwise only evaluated
        for images in batches:
            net.logits(images, train=True)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@validated
class Averaging(_Average):
    """An exponential moving average, updated after every step. Before `start` it is a copy."""

    capturable = True
    after_step_capturable = True

    start: Share = 105 / 200
    horizon: Positive = 1000 / 76_400
    """1 / (1 - decay) as a share of the run: a decay of 0.999 over 200 epochs of CIFAR."""
    decay: Share | None = None
    """A fixed decay, in place of the horizon."""

    def advance(self) -> Hashable:
        clock, scale = self.run.clock, self.run.controller_state.regularization.averaging_scale
        rate = min(1, 1 / (scale * self.horizon * clock.total_steps))
        if self.decay is not None:
            rate = 1 - self.decay
        self.rate = rate if clock.reached(self.start) else 1
        return self.rate  # a CUDA graph holds it as a constant

    def after_step(self, batch: Batch) -> None:
        self.move_towards_live(self.rate)


@validated
class CalibratedAveraging(Averaging):
    """Averaging that measures BatchNorm's statistics again before each validation.

    At a high learning rate the average has a smaller norm than the weights that it averages,
    so the averaged statistics do not fit it.
    """

    capturable = True
    after_step_capturable = True

    def after_epoch(self) -> None:
        run, batches = self.run, self.run.batches
        max_count = math.ceil(_CALIBRATION_SAMPLE_COUNT / batches.whole_size)
        batch_count = min(max_count, math.ceil(_MAX_CALIBRATION_FRACTION * batches.per_epoch))
        self.measure_batch_statistics(batch_count, eps=run.eps)


@validated
class Swa(_Average):
    """The mean of the weights at each epoch's end, with BatchNorm's statistics measured anew."""

    capturable = True

    start: Share = 55 / 200

    def cost(self) -> float:
        return 1

    def setup(self) -> None:
        super().setup()
        self.count = 0

    def after_epoch(self) -> None:
        clock = self.run.clock
        self.count += clock.epoch > round(self.start * clock.epochs)
        self.move_towards_live(1 / max(1, self.count))
        if self.count:
            self.measure_batch_statistics(self.run.batches.per_epoch)
