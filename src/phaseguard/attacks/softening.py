"""Gradients that see what a ReLU would do if its input moved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phaseguard.threat import per_example

_IN_PLACE = (torch.relu_, Tensor.relu_)
_RELUS = (functional.relu, torch.relu, Tensor.relu, *_IN_PLACE)


class SoftenedRelus(TorchFunctionMode):
    """Within this block ReLUs compute what they always do, but their slope is a sigmoid.

    Adversarial training teaches a model to keep its weak spots behind units that are just off,
    where no true gradient points. `softness` holds each example's width of the sigmoid, relative
    to the size of the layer's inputs.
    """

    def __init__(self, softness: Tensor) -> None:
        super().__init__()
        self._softness = softness

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        x = args[0] if args else None
        is_batch = isinstance(x, Tensor) and x.ndim > 1 and len(x) == len(self._softness)
        if not (func in _RELUS and is_batch and args[0].requires_grad):
            return func(*args, **kwargs)
        output = _SoftSlope.apply(x, self._softness)
        return args[0].copy_(output) if func in _IN_PLACE or kwargs.get("inplace") else output


class _SoftSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, softness: Tensor) -> Tensor:
        size = x.square().mean(tuple(range(1, x.ndim))).sqrt()
        width = (size * softness.to(x.dtype)).clamp_min(torch.finfo(x.dtype).tiny)
        ctx.save_for_backward((x / per_example(width, x)).sigmoid_())
        return x.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None
