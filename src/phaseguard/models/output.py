"""What a model's output must look like."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.errors import InputError, first_line
from phaseguard.memory import is_out_of_memory


def scores_of(output: Any) -> Any:
    """Out of a Hugging Face output, which is an object, a dict or a tuple of one."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(output, tuple) and len(output) == 1:
        return output[0]
    return getattr(output, "logits", output)


def logits_of(output: Any) -> Tensor:
    """One logit a class, in at least fp32. A single logit z stands for the pair (0, z)."""
    logits: Tensor = scores_of(output)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    if logits.ndim == 1 or logits.shape[1] == 1:
        logits = logits.reshape(-1, 1)
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return logits


def _plain_copy(x: Tensor) -> Tensor:
    """A model may change its input in place, or flatten with .view, which needs this layout."""
    return x.clone(memory_format=torch.contiguous_format)


def check_output(model: nn.Module, x: Tensor) -> Tensor:
    """The raw output for a batch, once it is known to hold a score for each class."""
    try:
        with torch.no_grad():
            output = model(_plain_copy(x))
    except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model cannot take images of shape {tuple(x.shape[1:])} ({first_line(error)})."
        ) from error
    output = scores_of(output)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"The model must return a tensor of logits, not {kind}.")
    if output.ndim not in (1, 2) or len(output) != len(x):
        raise InputError(
            f"For {len(x)} images the model must return logits of shape ({len(x)}, classes), "
            f"not {tuple(output.shape)}."
        )
    return output


def gradient_fault(model: nn.Module, x: Tensor) -> str | None:
    """Why the model's output cannot be differentiated with respect to its input, if it cannot."""
    x = x.clone().requires_grad_()
    try:
        with torch.enable_grad():
            torch.autograd.grad(logits_of(model(_plain_copy(x))).sum(), x)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    return None


def are_probabilities(output: Tensor) -> bool:
    """Whether every row of several scores is non-negative and sums to one."""
    if output.ndim == 1 or output.shape[1] == 1:
        return False
    rounding = max(1e-4, 2 * torch.finfo(output.dtype).eps)
    return bool((output >= 0).all() and ((output.float().sum(1) - 1).abs() < rounding).all())
