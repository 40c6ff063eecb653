"""`evaluate`: from a model and images to a verified robustness figure."""

import time
from collections.abc import Sequence, Sized
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor, nn

from phaseguard.accel import full_precision, pick_device, tuned_process
from phaseguard.data.arrays import check_labels, check_pixels
from phaseguard.errors import InputError
from phaseguard.evaluation.campaign import Campaign
from phaseguard.evaluation.cascade import cascade
from phaseguard.evaluation.protocols import Protocol, find_protocol
from phaseguard.evaluation.result import Evaluation, Stage
from phaseguard.evaluation.shards import in_shards
from phaseguard.evaluation.subject import Subject
from phaseguard.memory import if_out_of_memory, in_batches_that_fit, usual_batch_size
from phaseguard.progress import progress_bar
from phaseguard.randomness import private_randomness
from phaseguard.threat import UNIT, Bounds, Threat
from phaseguard.validated import Count, Positive, validated

_LEAST_IMAGES_IN_A_SHARD = 500


@validated
class _Options:
    norm: Any = "linf"
    bounds: Bounds | None = UNIT
    attack: str = "cascade"
    step_size: Positive | None = None
    seed: int = 0
    batch_size: Count | None = None
    device: Any = None
    progress: bool = True


@overload
def evaluate(model: nn.Module, x: Any, y: Any, eps: float | str, **options: Any) -> Evaluation: ...


@overload
def evaluate(
    model: nn.Module, x: Any, y: Any, eps: list[Any] | tuple[Any, ...], **options: Any
) -> list[Evaluation]: ...


def evaluate(
    model: nn.Module, x: Any, y: Any, eps: Any, **options: Any
) -> Evaluation | list[Evaluation]:
    """Clean and robust accuracy of `model`, which is left as it was.

    `x` holds images as the model takes them, as floats within `bounds` or as uint8. A list of
    budgets gives a list of results. Options:

    norm: "linf" or "l2".
    bounds: the pixel range, (0, 1) by default; None if there is none.
    attack: "cascade", "autoattack", "fgsm", "pgd-STEPS" or "pgd-STEPS-RESTARTS".
    step_size: PGD's step, as a multiple of the budget.
    seed, batch_size, progress.
    device: by default, where the model is. A list shares the images out, and "auto" takes
        every local GPU.
    """
    settings = _Options(**options)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not {type(model).__name__}.")
    is_curve = isinstance(eps, list | tuple) or np.ndim(eps) == 1
    threats = [
        Threat.parse(e, settings.norm, settings.bounds) for e in (eps if is_curve else [eps])
    ]
    if not threats:
        raise InputError("The list of budgets is empty.")
    protocol = find_protocol(settings.attack.lower(), settings.step_size)
    if len(devices := _devices(settings.device, x)) > 1:
        images = check_pixels(x, threats[0].bounds)
        shared = options | {"eps": [threat.eps for threat in threats]}
        results = in_shards(evaluate, model, images, check_labels(y, len(images)), devices, shared)
        return results if is_curve else results[0]
    home = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    device = (
        devices[0] if devices else home or pick_device(x.device if torch.is_tensor(x) else "cpu")
    )
    with (
        if_out_of_memory("Lower batch_size (--batch-size), or take fewer images (--test-size)."),
        tuned_process(device),
        full_precision(),
        private_randomness(device, settings.seed),
    ):
        images = check_pixels(x, threats[0].bounds)
        labels = check_labels(y, len(images))
        for threat in threats:
            threat.check_budget(images.shape[1:])

        def attempt(batch_size: int) -> list[Evaluation]:
            began = time.perf_counter()
            subject = Subject(model, images, labels, threats[0].bounds, device, batch_size)
            wrong, seconds = int((~subject.correct).sum()), time.perf_counter() - began
            clean = Stage("clean", len(images), wrong, subject.net.meter.passes, seconds)
            return _curve(subject, threats, protocol, settings, clean)

        if settings.batch_size:
            results = attempt(settings.batch_size)
        else:
            results = in_batches_that_fit(attempt, usual_batch_size(images.shape[1:]))
    return results if is_curve else results[0]


def _devices(wanted: Any, x: Any) -> list[torch.device]:
    """No more than have images to work on. Starting a worker takes a few seconds."""
    images = len(x) if isinstance(x, Sized) else 1
    if isinstance(wanted, list | tuple):
        return [pick_device(each) for each in wanted][: max(1, images)]
    if wanted == "auto" and torch.cuda.device_count() > 1:
        count = min(torch.cuda.device_count(), max(1, images // _LEAST_IMAGES_IN_A_SHARD))
        return [torch.device("cuda", index) for index in range(count)]
    return [] if wanted is None else [pick_device(wanted)]


def _curve(
    subject: Subject,
    threats: Sequence[Threat],
    protocol: Protocol,
    settings: _Options,
    clean: Stage,
) -> list[Evaluation]:
    """Largest budget first: an image that withstands the cascade there is not attacked again.

    Other attacks start afresh, since FGSM can fail at a large budget and work at a small one.
    """
    results: dict[Threat, Evaluation] = {}
    larger: Evaluation | None = None
    descending = sorted(set(threats), key=lambda threat: -threat.eps)
    with progress_bar("Evaluating", len(descending), show=settings.progress) as report:
        for number, threat in enumerate(descending):
            larger = larger if protocol is cascade else None
            held = larger.robust.to(subject.device) if larger else torch.zeros_like(subject.correct)
            campaign = Campaign(
                subject,
                threat,
                subject.correct & ~held,
                settings.seed,
                lambda done, status: report(len(results) + done, status),
            )
            if threat.eps > 0 and campaign.alive.any():
                if larger:
                    _shrink(campaign, larger.adversarial)
                if campaign.alive.any():
                    protocol(campaign)
            broken, adversarial = campaign.verify()
            robust = subject.correct & ~broken
            doubts = [*subject.reasons, *campaign.reasons]
            if larger and held.any():
                doubts += larger.reasons
            larger = results[threat] = Evaluation(
                threat=threat,
                attack=settings.attack,
                labels=subject.labels.cpu(),
                predictions=subject.predictions.cpu(),
                robust=robust.cpu(),
                adversarial=adversarial.to(subject.images.device),
                stages=(*([] if number else [clean]), *campaign.stages),
                reasons=_reasons(campaign, doubts, robust),
                notes=tuple(subject.notes),
            )
        report(len(descending), "")
    return [results[threat] for threat in threats]


def _shrink(campaign: Campaign, found_earlier: Tensor) -> None:
    def projected(indices: Tensor, x: Tensor) -> Tensor:
        points = found_earlier[indices.to(found_earlier.device)].to(x)
        return campaign.threat.projection(x, campaign.threat.eps)(points)

    with campaign.stage("reuse"):
        campaign.try_points(projected)


def _reasons(campaign: Campaign, doubts: list[str], robust: Tensor) -> tuple[str, ...]:
    # Attacks can only err on the high side, so zero is right whatever the model hides.
    reasons = list(dict.fromkeys(doubts)) if robust.any() else []
    if affected := int(campaign.hunt.saw_nan[:, 0].sum()):
        reasons.append(f"The logits held NaN for {affected} images, which count as wrong.")
    return tuple(reasons)
