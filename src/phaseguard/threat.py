"""The threat model: a norm, a budget and pixel bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self

import torch
from torch import Tensor

from phaseguard.errors import InputError, look_up
from phaseguard.randomness import Noise

Norm = Literal["linf", "l2"]
Bounds = tuple[float, float]
Radius = float | Tensor
"""One radius, or one per example shaped by `per_example`."""
Projection = Callable[[Tensor], Tensor]

UNIT: Bounds = (0.0, 1.0)
UNBOUNDED: Bounds = (-math.inf, math.inf)
_NORMS: dict[str, Norm] = {"linf": "linf", "inf": "linf", "l2": "l2", "2": "l2"}


def parse_eps(value: object) -> float:
    """A budget from a number or from text such as `8/255`."""
    try:
        if isinstance(value, str):
            numerator, slash, denominator = value.partition("/")
            eps = float(Fraction(numerator) / Fraction(denominator if slash else 1))
        else:
            eps = float(value)  # type: ignore[arg-type]
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise InputError(f"eps {value!r} is not a number or a fraction such as 8/255.") from None
    if not 0 <= eps < math.inf:
        raise InputError(f"eps must be finite and at least 0, not {value!r}.")
    return eps


def format_eps(eps: float) -> str:
    levels = eps * 255
    in_levels = abs(levels - round(levels, 1)) < 1e-9 and round(eps, 4) != eps
    return f"{levels:g}/255" if in_levels else f"{eps:g}"


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per example so that it broadcasts over `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def _norm_per_example(x: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(x, order, dim=tuple(range(1, x.ndim)), keepdim=True)


@dataclass(frozen=True)
class Threat:
    eps: float
    norm: Norm = "linf"
    bounds: Bounds = UNIT

    @classmethod
    def parse(cls, eps: object, norm: object = "linf", bounds: Bounds | None = UNIT) -> Self:
        """A threat as a user types it. `bounds=None` declares unbounded inputs."""
        try:
            low, high = map(float, UNBOUNDED if bounds is None else bounds)
        except (TypeError, ValueError):
            raise InputError(f"bounds must be a pair (low, high), not {bounds!r}.") from None
        if not low < high:
            raise InputError(f"bounds must be (low, high) with low < high, not {bounds!r}.")
        threat = cls(parse_eps(eps), look_up("norm", str(norm).lower(), _NORMS), (low, high))
        if threat.norm == "linf":
            threat.check_budget(())
        return threat

    def check_budget(self, image_shape: Sequence[int]) -> None:
        """Refuse a budget that can turn any image into any other."""
        low, high = self.bounds
        reach = (high - low) * (math.sqrt(math.prod(image_shape)) if self.norm == "l2" else 1)
        if self.eps >= reach:
            raise InputError(
                f"eps = {self.eps:g} covers the whole pixel range [{low:g}, {high:g}]. "
                f"Did you mean {self.eps:g}/255?"
            )

    def __str__(self) -> str:
        return f"{'L∞' if self.norm == 'linf' else 'L2'} ε = {format_eps(self.eps)}"

    def direction(self, gradient: Tensor) -> Tensor:
        """The unit step of steepest ascent. A zero or NaN gradient entry gives no step."""
        if self.norm == "linf":
            return gradient.sign()
        tiny = torch.finfo(gradient.dtype).tiny
        gradient = gradient.nan_to_num(nan=0.0)
        # Squares of a confident model's gradient underflow, so bring it to unit size first.
        gradient = gradient / _norm_per_example(gradient, math.inf).clamp_min(tiny)
        return gradient / _norm_per_example(gradient, 2).clamp_min(tiny)

    def sample(self, x: Tensor, radius: Radius, noise: Noise, purpose: str) -> Tensor:
        """An offset for each image: uniform in the L∞ ball, or of uniform L2 length."""
        # Drawn channels last, the layout that batches have, because mixing layouts is slow.
        shape = x.movedim(1, -1).shape
        if self.norm == "linf":
            offset = noise.uniform(purpose, shape).to(x.dtype).mul(2).sub_(1)
        else:
            length = per_example(noise.uniform(purpose, (len(x),)), x)
            offset = self.direction(noise.normal(purpose, shape).to(x.dtype)) * length
        return offset.movedim(-1, 1).mul_(radius)

    def clip(self, x: Tensor) -> Tensor:
        return x if self.bounds == UNBOUNDED else x.clamp(*self.bounds)

    def projection(self, x: Tensor, radius: Radius) -> Projection:
        """The map onto the ball around `x`, then into the pixel bounds."""
        if self.norm == "linf":
            lower, upper = self.clip(x - radius), self.clip(x + radius)
            return lambda point: point.clamp(lower, upper)

        def project(point: Tensor) -> Tensor:
            offset = point - x
            length = _norm_per_example(offset, 2).clamp_min(torch.finfo(x.dtype).tiny)
            return self.clip(x + offset * (radius / length).clamp_max(1))

        return project

    def distance(self, x: Tensor, other: Tensor) -> Tensor:
        return _norm_per_example(other - x, math.inf if self.norm == "linf" else 2).flatten()

    def allows(self, x: Tensor, other: Tensor) -> Tensor:
        """Per example: is `other` in the pixel bounds and, to rounding, in the ball around `x`?"""
        x, other = x.flatten(1), other.flatten(1)
        rounding = torch.finfo(x.dtype).eps * (self.distance(x, 0 * x) + 4 * self.eps)
        low, high = self.bounds
        in_bounds = ((other >= low) & (other <= high)).all(1)
        return in_bounds & (self.distance(x, other) <= self.eps + rounding)
