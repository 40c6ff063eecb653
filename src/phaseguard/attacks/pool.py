"""Running many independent searches in one batch that is kept full."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from phaseguard.attacks.losses import is_correct, margin

Slots = dict[str, Tensor]
"""Per-example state: one row for each search in the batch."""


@dataclass
class Hunt:
    """The images under attack, and the worst point found so far for each."""

    pixels: Callable[[Tensor], Tensor]
    """The clean images with these indices, on the device."""
    labels: Tensor
    tolerance: Tensor
    """A search goes on until the margin is this far below zero, so rounding cannot undo it."""
    margins: Tensor
    points: Tensor
    """Where the lowest margins were found. It stays on the CPU, since it can be large."""
    saw_nan: Tensor
    """For each image, whether its logits (column 0) or its gradient (column 1) held NaN."""

    @property
    def broken(self) -> Tensor:
        return self.margins < -self.tolerance

    def score(self, images: Tensor, logits: Tensor) -> Tensor:
        """The margin, or -inf for a wrong answer that no margin shows: NaN, or a lost tie."""
        labels = self.labels[images]
        margins = margin(logits, labels)
        self.saw_nan[images[margins.isnan()], 0] = True
        # A tie must not replace a point with a negative margin, which survives rounding better.
        is_decisive_tie = (margins == 0) & (self.margins[images] >= 0)
        lost = ~is_correct(logits, labels) & (margins.isnan() | is_decisive_tie)
        return margins.nan_to_num(0, math.inf, -math.inf).masked_fill_(lost, -math.inf)

    def offer(self, images: Tensor, points: Tensor, margins: Tensor) -> None:
        """Keep each image's lowest margin. An image may come several times."""
        before = self.margins[images]
        self.margins.scatter_reduce_(0, images, margins, "amin")
        rows = ((margins < before) & (margins == self.margins[images])).nonzero()[:, 0]
        # Of rows that tie for an image, one must win whole.
        winners = dict(zip(images[rows].tolist(), rows.tolist(), strict=True))
        if winners:
            chosen = points[list(winners.values())].to(self.points)
            self.points[list(winners)] = chosen.reshape(-1, *self.points.shape[1:])


def run_pool(
    hunt: Hunt,
    images: Tensor,
    batch_size: int,
    start: Callable[[Tensor], Slots],
    step: Callable[[Slots], Tensor],
    finish: Callable[[Tensor, Slots], None],
) -> None:
    """Run one search for each entry of `images`, dropping it once its image is broken.

    `start` makes the state for some entries, with a "point" and its "margin" as the best so far.
    `step` advances all slots and says which have used up their budget. `finish` sees the slots
    that are about to be freed.
    """
    waiting = torch.arange(len(images), device=images.device)

    def take(count: int) -> Slots:
        nonlocal waiting
        waiting = waiting[~hunt.broken[images[waiting]]]
        jobs, waiting = waiting[:count], waiting[count:]
        return {"job": jobs, "image": images[jobs], **start(jobs)} if len(jobs) else {}

    slots = take(batch_size)
    while slots:
        done = step(slots) | (slots["margin"] < -hunt.tolerance[slots["image"]])
        if not done.any():
            continue
        hunt.offer(slots["image"][done], slots["point"][done], slots["margin"][done])
        done |= hunt.broken[slots["image"]]
        free = done.nonzero()[:, 0]
        finish(free, slots)
        if fresh := take(len(free)):
            refilled = free[: len(fresh["job"])]
            for name, rows in fresh.items():
                slots[name][refilled] = rows
            done[refilled] = False
        if done.any():
            slots = {} if done.all() else {name: rows[~done] for name, rows in slots.items()}


def keep_better(slots: Slots, points: Tensor, margins: Tensor) -> None:
    better = (margins < slots["margin"]).nonzero()[:, 0]
    slots["point"].index_copy_(0, better, points[better])
    slots["margin"] = torch.minimum(slots["margin"], margins)
