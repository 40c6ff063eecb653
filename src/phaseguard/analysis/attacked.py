"""Running a model, or a plain PGD attack on it, over any number of images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel import Net, eager_net, full_precision, tuned_process
from phaseguard.attacks import pgd
from phaseguard.data.arrays import check_labels, check_pixels, to_pixels
from phaseguard.errors import InputError
from phaseguard.memory import in_batches_that_fit, usual_batch_size
from phaseguard.models import check_output
from phaseguard.randomness import Noise, private_randomness
from phaseguard.threat import UNIT, Bounds, Threat


@contextmanager
def working_copy(model: nn.Module, images: Tensor, bounds: Bounds) -> Iterator[tuple[Net, Tensor]]:
    """A copy of the model where it lives, and a tensor with the device and type that it takes."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not {type(model).__name__}.")
    like = next((w.detach() for w in model.parameters()), to_pixels(images[:1], bounds))
    with tuned_process(like.device), full_precision(), private_randomness(like.device, "analysis"):
        sample = to_pixels(images[:2], bounds).to(like)
        net = eager_net(model, sample)
        check_output(net.model.eval(), sample)
        yield net, like


def in_batches(
    model: nn.Module, images: Tensor, bounds: Bounds, work: Callable[[Net, Tensor, slice], Tensor]
) -> Tensor:
    with working_copy(model, images, bounds) as (net, like):

        def attempt(size: int) -> Tensor:
            spans = (slice(first, first + size) for first in range(0, len(images), size))
            return torch.cat(
                [work(net, to_pixels(images[rows], bounds).to(like), rows).cpu() for rows in spans]
            )

        return in_batches_that_fit(attempt, usual_batch_size(images.shape[1:]))


def predict(model: nn.Module, x: Any, *, bounds: Bounds | None = UNIT) -> Tensor:
    """Each image's class in eval mode, or -1 where the logits hold NaN."""
    span = Threat.parse(0, bounds=bounds).bounds
    return in_batches(
        model, check_pixels(x, span), span, lambda net, batch, _: _classes(net, batch)
    )


def _classes(net: Net, batch: Tensor) -> Tensor:
    logits = net.logits(batch)
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def attack(model: nn.Module, x: Any, y: Any, eps: float | str, **how: Any) -> Tensor:
    """PGD's last iterate for each image, as training would see it.

    `how` may hold `steps`, `step_size` and `start_radius` in budgets, `norm`, `bounds`, `seed`,
    and `descend` to lower the loss instead. For a robustness figure, use `evaluate`.
    """
    return _attacked(lambda net, found: found, model, x, y, eps, **how)


def _attacked(
    outcome: Callable[[Net, Tensor], Tensor],
    model: nn.Module,
    x: Any,
    y: Any,
    eps: float | str,
    *,
    steps: int = 10,
    step_size: float | Sequence[float] = 0.25,
    start_radius: float = 1,
    descend: bool = False,
    norm: str = "linf",
    bounds: Bounds | None = UNIT,
    seed: int = 0,
) -> Tensor:
    threat = Threat.parse(eps, norm, bounds)
    images = check_pixels(x, threat.bounds)
    labels = check_labels(y, len(images))
    sizes = [step_size] * steps if isinstance(step_size, int | float) else list(step_size)
    sizes = [-size if descend else size for size in sizes]

    def perturb(net: Net, batch: Tensor, rows: slice) -> Tensor:
        noise = Noise(seed, batch.device)
        noise.start_step(rows.start)
        targets = labels[rows].to(batch.device)
        options: dict[str, Any] = {"noise": noise, "start_radius": start_radius}
        found = pgd(net, batch, targets, threat, steps=len(sizes), step_size=sizes, **options)
        return outcome(net, found)

    return in_batches(model, images, threat.bounds, perturb)


def attacked_predictions(model: nn.Module, x: Any, y: Any, eps: float | str, **how: Any) -> Tensor:
    return _attacked(_classes, model, x, y, eps, **how)


def attacked_accuracy(model: nn.Module, x: Any, y: Any, eps: float | str, **how: Any) -> float:
    """Under that attack alone, whether or not the clean image was right."""
    predictions = attacked_predictions(model, x, y, eps, **how)
    return (predictions == check_labels(y, len(predictions))).double().mean().item()
