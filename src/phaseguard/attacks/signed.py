"""The inner loop of Algorithm 1, and the attacks that are nothing more than that loop."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from phaseguard.accel import Net
from phaseguard.attacks.losses import cross_entropy
from phaseguard.randomness import Noise
from phaseguard.threat import Projection, Radius, Threat


def step_along(
    gradient: Tensor, point: Tensor, size: Radius, threat: Threat, project: Projection
) -> Tensor:
    return project(threat.direction(gradient).mul_(size).add_(point))


def ascend(
    gradient_at: Callable[[Tensor], Tensor],
    start: Tensor,
    step_sizes: Iterable[Radius],
    threat: Threat,
    project: Projection,
) -> Tensor:
    """Take one projected step of steepest ascent for each step size."""
    point = start
    for step_size in step_sizes:
        point = step_along(gradient_at(point), point, step_size, threat, project)
    return point


def pgd(
    net: Net,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int,
    step_size: float | Sequence[float] = 0.25,
    noise: Noise | None = None,
    start_radius: float = 1,
    start: Tensor | None = None,
) -> Tensor:
    """The last iterate of PGD on cross-entropy, from `start`, or from noise if that is given.

    Sizes are multiples of the budget: one for all steps, or one for each.
    """
    project, radius = threat.projection(x, threat.eps), start_radius * threat.eps
    if start is None:
        start = x if noise is None else project(x + threat.sample(x, radius, noise, "pgd"))

    def gradient_at(point: Tensor) -> Tensor:
        return net.input_gradient(point, lambda logits: cross_entropy(logits, y)).gradient

    sizes = step_size if isinstance(step_size, Sequence) else [step_size] * steps
    return ascend(gradient_at, start, [size * threat.eps for size in sizes], threat, project)


def fgsm(net: Net, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    return pgd(net, x, y, threat, steps=1, step_size=1)
