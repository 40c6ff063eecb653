"""The model that a run starts from, and whether it suits the data and the machine."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.data import Split, Splits
from phaseguard.data.arrays import to_pixels
from phaseguard.errors import InputError, look_up
from phaseguard.memory import require
from phaseguard.methods import RECIPES, Distillation
from phaseguard.models import (
    Shape,
    check_output,
    copy_model,
    given_model,
    is_built_in,
    logits_of,
    pretrained_config,
    set_normalisation,
)
from phaseguard.models.output import are_probabilities, gradient_fault
from phaseguard.models.timm_models import blank_head
from phaseguard.runs import RunFolder, load, read_weights
from phaseguard.training.config import TrainConfig

_IMAGES_FOR_STATISTICS = 5000


def may_normalise(model: Any, config: TrainConfig) -> bool:
    """Whether the normalisation is ours to measure from the data."""
    given = config.weights is not None or config.mean is not None or pretrained_config(model)
    ours = is_built_in(model) and not given
    if config.normalise and not ours:
        raise InputError(
            "normalise applies to built-in models with fresh weights. To declare another "
            "model's normalisation, give mean and std."
        )
    return ours


def initial_model(
    model: Any, shape: Shape, splits: Splits, config: TrainConfig, normalise: bool
) -> tuple[nn.Module, bool]:
    """The model, and whether a trained classifier gave way to one for other classes."""
    published = pretrained_config(model)
    weights, new_head = None, bool(published) and published.num_classes != shape.classes
    if config.weights is not None:
        weights = read_weights(config.weights)
        blank = blank_head(model, weights, shape.classes)
        weights, new_head = weights | blank, bool(blank)
    built = given_model(model, shape, splits.train.bounds, weights, config.mean, config.std)
    built = built.cpu().float()
    if normalise:
        set_normalisation(built, *_statistics(splits.train.at_most(_IMAGES_FOR_STATISTICS)))
    return built, new_head


def _statistics(split: Split) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation."""
    channels, height, width = split.image_shape
    sums, count = torch.zeros(2, channels, dtype=torch.float64), len(split) * height * width
    for piece in split.in_pieces():
        values = to_pixels(piece, split.bounds).transpose(0, 1).reshape(channels, -1).double()
        sums += torch.stack([values.sum(1), values.square_().sum(1)])
    mean = sums[0] / count
    std = ((sums[1] - count * mean**2) / (count - 1)).clamp_min(0).sqrt()
    # Rounded, so that the order of summation cannot change a run's initial weights.
    mean, std = mean.round(decimals=4), std.round(decimals=4)
    return mean, torch.where(std > 0, std, 1)


def given_teacher(
    term: Distillation, student: nn.Module, splits: Splits, device: torch.device
) -> nn.Module | None:
    teacher = term.teacher
    if teacher is None:
        look_up("teacher_method", term.teacher_method, RECIPES)
        return None
    if isinstance(teacher, Path):
        own_class = not is_built_in(RunFolder(teacher).read_config()["origins"]["model"])
        teacher = load(teacher, model=student if own_class else None)
    teacher = copy_model(teacher).cpu().float()
    check_fit(teacher, splits, device)
    return teacher


def smaller_batches(batch_size: int) -> str:
    return f"Lower batch_size (--batch-size) from {batch_size:,}, or lower image_size."


def check_memory(model: nn.Module, sample: Tensor, batch_size: int) -> None:
    """On a CPU, a step that takes too much is not refused: the system kills the process."""
    model, seen, total = copy_model(model).eval(), set(), 0

    def count(saved: Tensor) -> Tensor:
        nonlocal total
        # With the weights frozen, only what grows with the batch requires a gradient.
        if saved.requires_grad and saved.data_ptr() not in seen:
            total += saved.nbytes
            seen.add(saved.data_ptr())
        require(total * batch_size / len(sample), "A training step", smaller_batches(batch_size))
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        gradient_fault(model.requires_grad_(False), sample)


def check_fit(model: nn.Module, splits: Splits, device: torch.device) -> None:
    sample, classes = splits.train[:2].pixels(), len(splits.class_names)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        check_output(model.eval(), sample)  # gives lazy layers their weights
    model, sample = copy_model(model).to(device).eval(), sample.to(device)
    output = check_output(model, sample)
    if fault := gradient_fault(model, sample):
        raise InputError(f"The model has no gradient with respect to its input ({fault}).")
    scores = logits_of(output).shape[1]
    if scores != classes:
        cure = (
            f"Declare classes={scores} if the others are merely absent from the data."
            if scores > classes
            else f"Labels must lie in 0 to {scores - 1}, or the model needs more outputs."
        )
        raise InputError(
            f"The model's output has {scores} classes, but the labels go up to {classes - 1}, "
            f"which makes {classes}. {cure}"
        )
    if are_probabilities(output):
        raise InputError("The model returns probabilities. Remove its softmax to return logits.")
