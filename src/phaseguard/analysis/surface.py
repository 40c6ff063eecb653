"""The loss around an image, along FGSM's direction and a random one (CO paper, Table 2)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel import Net
from phaseguard.analysis.attacked import working_copy
from phaseguard.attacks import cross_entropy, is_correct
from phaseguard.data.arrays import check_labels, check_pixels, to_pixels
from phaseguard.memory import in_batches_that_fit, usual_batch_size
from phaseguard.randomness import Noise
from phaseguard.threat import UNIT, Bounds, Threat, per_example


@dataclass(frozen=True)
class Surface:
    """Entry [i, j] is at `offsets[i]` budgets along FGSM and `offsets[j]` along the other."""

    offsets: Tensor
    loss: Tensor
    correct: Tensor

    def to_dict(self) -> dict[str, Any]:
        finite = self.loss.double().nan_to_num(0, 1e30)
        return {
            "loss": [[float(f"{value:.4g}") for value in row] for row in finite.tolist()],
            "correct": ["".join(str(int(each)) for each in row) for row in self.correct.tolist()],
        }


def loss_surface(
    model: nn.Module,
    x: Any,
    y: Any,
    eps: float | str,
    *,
    points: int = 21,
    norm: str = "linf",
    bounds: Bounds | None = UNIT,
    seed: int = 0,
) -> list[Surface]:
    """A surface for each image. Both directions are one budget long; points are clipped."""
    threat = Threat.parse(eps, norm, bounds)
    images = check_pixels(x, threat.bounds)
    labels, offsets = check_labels(y, len(images)), torch.linspace(-1, 1, points)
    surfaces = []
    with working_copy(model, images, threat.bounds) as (net, like):
        noise, grid = Noise(seed, like.device), torch.cartesian_prod(offsets, offsets).to(like)
        for stored, label in zip(images.split(1), labels.to(like.device).split(1), strict=True):
            image = to_pixels(stored, threat.bounds).to(like)
            gradient, _ = net.input_gradient(image, partial(cross_entropy, targets=label))
            uphill, aside = (
                threat.eps * threat.direction(towards)
                for towards in (gradient, noise.normal("surface", image.shape).to(like))
            )
            on_plane = partial(_logits_on_plane, net, threat, image, uphill, aside, grid)
            logits = in_batches_that_fit(on_plane, usual_batch_size(images.shape[1:]))
            targets = label.expand(len(logits))
            figures = cross_entropy(logits, targets), is_correct(logits, targets)
            surfaces.append(
                Surface(offsets, *(each.view(points, points).cpu() for each in figures))
            )
    return surfaces


def _logits_on_plane(
    net: Net, threat: Threat, image: Tensor, uphill: Tensor, aside: Tensor, grid: Tensor, size: int
) -> Tensor:
    logits = []
    for part in grid.split(size):
        along, across = (per_example(column.contiguous(), image) for column in part.T)
        logits.append(net.logits(threat.clip(image + along * uphill + across * aside)))
    return torch.cat(logits)
