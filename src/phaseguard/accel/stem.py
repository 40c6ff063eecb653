"""Special treatment for the convolution that reads the image."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_IMAGE_CHANNELS = 4


class StemConv2d(nn.Conv2d):
    """An `nn.Conv2d` that reads pixels in fp32 and has a fast input gradient on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        if not torch.is_autocast_enabled(kind):
            return self._convolve(x)
        # bf16 spaces bright pixels 1/256 apart, which would round much of a perturbation away.
        with torch.autocast(kind, enabled=False):
            output = self._convolve(x.float())
        return output.to(torch.get_autocast_dtype(kind))

    def _convolve(self, x: Tensor) -> Tensor:
        frozen = not any(parameter.requires_grad for parameter in self.parameters())
        if x.is_cpu and x.ndim == 4 and x.requires_grad and frozen and (way := self._faster_way()):
            return _FrozenConv.apply(
                x, self.weight, self.bias, self.stride[0], self.padding[0], way
            )
        return super().forward(x)

    def _faster_way(self) -> Callable[..., Tensor] | None:
        kernel, stride, padding = self.kernel_size, self.stride, self.padding
        if (
            isinstance(padding, str)
            or self.padding_mode != "zeros"
            or self.dilation != (1, 1)
            or (kernel[0], stride[0], padding[0]) != (kernel[1], stride[1], padding[1])
        ):
            return None
        # Eager code adds up the taps of several channels too slowly.
        if stride[0] < kernel[0] <= 3 and (self.in_channels == 1 or torch.compiler.is_compiling()):
            return _by_taps
        return _by_phases if stride[0] > 1 else None


def specialise_stems(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.groups == 1:  # noqa: SIM102
            if layer.in_channels <= _MAX_IMAGE_CHANNELS:
                layer.__class__ = StemConv2d


class _FrozenConv(torch.autograd.Function):
    """oneDNN vectorises an input gradient over input channels, of which an image has too few."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        padding: int,
        way: Any,
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.way, ctx.geometry = way, (stride, padding, x.shape[2], x.shape[3])
        return functional.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stride, padding, height, width = ctx.geometry
        cells = ctx.way(gradient, ctx.saved_tensors[0], stride)
        padded = cells.flatten(3, 4).flatten(1, 2)
        below, right = padding + height - padded.shape[1], padding + width - padded.shape[2]
        inside = functional.pad(padded, (0, 0, -padding, right, -padding, below))
        return inside.permute(0, 3, 1, 2), None, None, None, None, None


# Both give the padded image's gradient as (N, rows, stride, columns, stride, C).


def _by_taps(gradient: Tensor, weight: Tensor, stride: int) -> Tensor:
    """A 1x1 convolution gives every kernel tap's share, and the shares that overlap are added."""
    filters, channels, kernel, _ = weight.shape
    taps = functional.conv2d(gradient, weight.permute(2, 3, 1, 0).reshape(-1, filters, 1, 1))
    taps = taps.permute(0, 2, 3, 1).unflatten(3, (kernel, kernel, channels))
    more = (kernel - 1) // stride

    def landing_on(row: int, column: int) -> Tensor:
        shifted = [
            functional.pad(taps[:, :, :, i, j], (0, 0, left, more - left, top, more - top))
            for top, i in enumerate(range(row, kernel, stride))
            for left, j in enumerate(range(column, kernel, stride))
        ]
        return sum(shifted[1:], shifted[0])

    offsets = range(stride)
    return torch.stack([torch.stack([landing_on(i, j) for j in offsets], 3) for i in offsets], 2)


def _by_phases(gradient: Tensor, weight: Tensor, stride: int) -> Tensor:
    """One forward convolution, with channels for each place within a stride x stride cell."""
    filters, channels, kernel, _ = weight.shape
    reach = -(-kernel // stride)
    whole = functional.pad(weight, (0, reach * stride - kernel) * 2)
    mirrored = whole.reshape(filters, channels, reach, stride, reach, stride).flip(2, 4)
    kernels = mirrored.permute(3, 5, 1, 2, 4, 0).flatten(0, 2).contiguous().permute(0, 3, 1, 2)
    cells = functional.conv2d(gradient, kernels, padding=reach - 1).permute(0, 2, 3, 1)
    return cells.unflatten(3, (stride, stride, channels)).transpose(2, 3)
