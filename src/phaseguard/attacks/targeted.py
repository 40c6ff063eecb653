"""Gradient search that closes the gap between an image's class and a target class."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from phaseguard.accel import Net
from phaseguard.attacks.losses import wrong_logits
from phaseguard.attacks.pool import Hunt, Slots, keep_better, run_pool
from phaseguard.attacks.signed import step_along
from phaseguard.attacks.softening import SoftenedRelus
from phaseguard.threat import Threat, per_example

_SOFT_SHARE_OF_STEPS = 0.7


class Gaps(NamedTuple):
    lowest: Tensor
    """For each pair, the least lead of the true class over the target."""
    blind: Tensor
    """For each pair, whether every gradient was zero."""


def close_gaps(
    net: Net,
    hunt: Hunt,
    images: Tensor,
    targets: Tensor,
    threat: Threat,
    *,
    steps: int,
    first_step: float,
    softness: float,
    start: Callable[[Tensor, Tensor], Tensor],
    batch_size: int,
) -> Gaps:
    """Attack each image-target pair, with steps that shrink from `first_step` budgets to zero.

    The loss is a difference of two logits, so neither their scale nor a saturated softmax matters.
    An image's own class as the target stands for whichever wrong class is nearest at each step.
    `start` takes some pairs' positions and their clean images. `softness` fades on the way.
    """
    gaps = Gaps(hunt.margins.new_full((len(images),), math.inf), torch.zeros_like(images).bool())

    def begin(jobs: Tensor) -> Slots:
        x = hunt.pixels(images[jobs])
        return {
            "clean": x,
            "current": threat.projection(x, threat.eps)(start(jobs, x)),
            "point": x.clone(),
            "margin": gaps.lowest[jobs],
            "gap": gaps.lowest[jobs],
            "pair": torch.stack([hunt.labels[images[jobs]], targets[jobs]], 1),
            "step": torch.zeros_like(jobs),
            "blind": torch.ones_like(jobs).bool(),
        }

    def advance(slots: Slots) -> Tensor:
        def closeness(logits: Tensor) -> Tensor:
            labels, targets = slots["pair"].unbind(1)
            rivals = wrong_logits(logits.detach(), labels).argmax(1)
            pairs = torch.stack([labels, targets.where(targets != labels, rivals)], 1)
            return logits.gather(1, pairs).diff()[:, 0]

        current, done = slots["current"], slots["step"] >= steps
        if done.all():
            logits = net.logits(current)
        else:
            fading = (1 - slots["step"] / (_SOFT_SHARE_OF_STEPS * steps)).clamp_min(0)
            with SoftenedRelus(softness * fading) if softness and fading.any() else nullcontext():
                gradient, logits = net.input_gradient(current, closeness)
            largest = gradient.flatten(1).abs().amax(1)
            hunt.saw_nan[slots["image"][largest.isnan()], 1] = True
            slots["blind"] &= largest == 0
            if threat.norm == "l2":  # do not spend the step's length on pixels that cannot move
                low, high = threat.bounds
                gradient = gradient * ~torch.where(gradient > 0, current >= high, current <= low)
            decay = (1 + torch.cos(math.pi * slots["step"] / steps)) / 2
            size = per_example(first_step * threat.eps * decay, current)
            project = threat.projection(slots["clean"], threat.eps)
            slots["current"] = step_along(gradient, current, size, threat, project)
        keep_better(slots, current, hunt.score(slots["image"], logits))
        slots["gap"] = torch.fmin(slots["gap"], -closeness(logits))
        slots["step"] += 1
        return done

    def finish(rows: Tensor, slots: Slots) -> None:
        jobs = slots["job"][rows]
        gaps.lowest[jobs], gaps.blind[jobs] = slots["gap"][rows], slots["blind"][rows]

    run_pool(hunt, images, batch_size, begin, advance, finish)
    return gaps
