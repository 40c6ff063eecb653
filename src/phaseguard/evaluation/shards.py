"""One evaluation spread over several devices."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel.workers import Workers
from phaseguard.evaluation.result import Evaluation, Stage
from phaseguard.models import copy_model

_PER_IMAGE = ("labels", "predictions", "robust", "adversarial")


def in_shards(
    evaluate: Callable[..., list[Evaluation]],
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    devices: Sequence[torch.device],
    options: dict[str, Any],
) -> list[Evaluation]:
    """Each device takes every n-th image, so that a set sorted by class is shared out evenly."""
    model, shards = copy_model(model).cpu(), torch.arange(len(images)) % len(devices)

    def work(device: torch.device, x: Tensor, y: Tensor) -> list[Evaluation]:
        return evaluate(model, x, y, **options | {"device": device, "progress": False})

    with closing(Workers(devices)) as workers:
        chosen = (shards == number for number in range(len(devices)))
        futures = [workers.submit(work, images[rows].cpu(), labels[rows]) for rows in chosen]
        curves = [future.result() for future in futures]
    order = shards.argsort(stable=True).argsort()
    return [_merged(parts, order) for parts in zip(*curves, strict=True)]


def _merged(parts: Sequence[Evaluation], order: Tensor) -> Evaluation:
    totals: dict[str, list[Any]] = {}
    for name, *figures in (astuple(stage) for part in parts for stage in part.stages):
        totals[name] = [sum(pair) for pair in zip(totals.get(name, [0] * 4), figures, strict=True)]
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts])[order] for name in _PER_IMAGE
    }
    for name in ("reasons", "notes"):
        joined[name] = tuple(dict.fromkeys(each for part in parts for each in getattr(part, name)))
    stages = tuple(Stage(name, *figures) for name, figures in totals.items())
    return replace(parts[0], stages=stages, **joined)
