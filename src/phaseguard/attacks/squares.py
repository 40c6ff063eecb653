"""Random search over square patches, which needs no gradient (after the Square attack)."""

import math

import torch
from torch import Tensor

from phaseguard.accel import Net
from phaseguard.attacks.pool import Hunt, Slots, keep_better, run_pool
from phaseguard.randomness import Noise
from phaseguard.threat import Threat

# A patch's share of the image's side, at the start and at the end of a search.
_FIRST_SIDE, _LAST_SIDE = 0.6, 0.05


def search_squares(
    net: Net,
    hunt: Hunt,
    images: Tensor,
    threat: Threat,
    *,
    queries: int,
    noise: Noise,
    batch_size: int,
) -> tuple[Tensor, Tensor]:
    """The lowest margin for each image from a start of random stripes, and where it lies."""
    lowest = hunt.margins.new_full((len(images),), math.inf)
    points = hunt.pixels(images)
    shape = points.shape[1:]
    grid = (-1, math.prod(shape[:-2]), *(1, *shape)[-2:])  # any input, seen as (C, H, W)

    def begin(jobs: Tensor) -> Slots:
        x = points[jobs].reshape(grid)
        stripes = (noise.uniform("stripes", (*x.shape[:2], 1, x.shape[3])) - 0.5).sign().to(x)
        point = threat.clip(x + threat.eps * threat.direction(stripes.expand_as(x)))
        return {"clean": x, "point": point, "margin": lowest[jobs], "query": torch.zeros_like(jobs)}

    def advance(slots: Slots) -> Tensor:
        share = slots["query"] / queries
        candidate = _propose(slots["clean"], slots["point"], share, threat, noise)
        logits = net.logits(candidate.reshape(-1, *shape))
        keep_better(slots, candidate, hunt.score(slots["image"], logits))
        slots["query"] += 1
        return slots["query"] >= queries

    def finish(rows: Tensor, slots: Slots) -> None:
        jobs = slots["job"][rows]
        lowest[jobs], points[jobs] = slots["margin"][rows], slots["point"][rows].reshape(-1, *shape)

    run_pool(hunt, images, batch_size, begin, advance, finish)
    return lowest, points


def _propose(x: Tensor, point: Tensor, share: Tensor, threat: Threat, noise: Noise) -> Tensor:
    count, channels, height, width = x.shape
    draws = noise.uniform("squares", (count, 3 + channels))
    side = _FIRST_SIDE * (_LAST_SIDE / _FIRST_SIDE) ** share.sqrt() * (0.6 + 0.8 * draws[:, 2])
    (rows, row), (columns, column) = (
        _span(side, draws[:, 0], height),
        _span(side, draws[:, 1], width),
    )
    patch = rows[:, None, :, None] & columns[:, None, None, :]
    signs = torch.where(draws[:, 3:] < 0.5, -1, 1).to(x.dtype)
    if threat.norm == "linf":
        # A patch that agrees with the point at its centre would often change nothing at all.
        everyone = torch.arange(count, device=x.device)
        centre = x[everyone, :, row, column]
        same = threat.clip(centre + threat.eps * signs) == point[everyone, :, row, column]
        signs = torch.where(same.all(1, keepdim=True), -signs, signs)
        return torch.where(patch, threat.clip(x + threat.eps * signs[:, :, None, None]), point)
    bump = threat.direction(patch * signs[:, :, None, None]) * side.view(-1, 1, 1, 1) * 1.5
    return threat.clip(x + threat.eps * threat.direction(point - x + threat.eps * bump))


def _span(side: Tensor, draw: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Which of `size` positions a patch covers, and its centre. It may hang over the edge."""
    centre = (draw * size).long()
    offsets = torch.arange(size, device=draw.device) - centre[:, None] - 0.25
    return offsets.abs() <= (side * size / 2).clamp_min(0.5)[:, None], centre
