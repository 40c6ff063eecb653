"""The networks of Theorems 4.1, 5.1 and 5.3, which fool PGD and have no robustness."""

import math
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from phaseguard.errors import InputError

_ROUNDING = 1 + 1e-9
_QUERIES_AT_ONCE = 4096


def _double(value: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value, dtype=torch.float64))


def two_points() -> tuple[Tensor, Tensor]:
    return torch.tensor([[-math.pi / 2], [math.pi / 2]], dtype=torch.float64), torch.tensor([0, 1])


class SineNet(nn.Module):
    """Eq. 2, with one logit."""

    def __init__(self, theta: float) -> None:
        super().__init__()
        self.theta = _double(theta)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.theta * x)


class SpikeNet(nn.Module):
    """Eq. 5 and 6: six ReLUs, whose logit leaps by b over the last stretch a before each point."""

    def __init__(self, a: float, b: float) -> None:
        super().__init__()
        steep, point = 1 + b / a, math.pi / 2
        self.first = _double([1, -1, 1, -1, 1, -1])
        self.bias = _double([0, 0, a - point, a - point, -point, -point])
        self.second = _double([-1, 1, steep, -steep, -steep, steep])

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.first + self.bias).relu() @ self.second[:, None]


class _Index:
    """Under L∞ one coordinate is enough to rule a branch out, so a k-d tree works on images."""

    def __init__(self, points: np.ndarray) -> None:
        self.tree = KDTree(points, balanced_tree=False, compact_nodes=False)

    def __deepcopy__(self, _: dict[int, Any]) -> "_Index":
        return self  # it never changes, and attacks copy their model

    def nearest(self, points: np.ndarray, within: float, rank: int = 1) -> tuple[Any, Any]:
        """Distances and rows. Where nothing is within reach, infinity and the number of rows."""
        distances, rows = self.tree.query(points, [rank], p=np.inf, distance_upper_bound=within)
        return distances[:, 0], rows[:, 0]

    def check_separation(self, eps: float) -> None:
        points, closest = self.tree.data, (np.inf, 0, 0)
        for first in range(0, len(points), _QUERIES_AT_ONCE):
            within = min(2 * eps / _ROUNDING, closest[0]) + 1e-300
            distances, rows = self.nearest(points[first : first + _QUERIES_AT_ONCE], within, 2)
            place = int(distances.argmin())
            closest = min(closest, (distances[place], first + place, rows[place]))
        distance, one, other = closest
        if distance == 0:
            raise InputError(f"Example {one} has an exact duplicate. Theorem 5.3 needs them apart.")
        if distance < np.inf:
            raise InputError(
                f"Examples {one} and {other} are {distance:.6g} apart, and Theorem 5.3 needs twice "
                f"the budget. Take eps at most {distance / 2:.6g}."
            )


class AnyDataNet(nn.Module):
    """Eq. 8: the same leap along the first coordinate, inside each example's ball.

    It holds the data once, in float64, and finds an input's ball without comparing it to all.
    """

    labels: Tensor

    def __init__(self, x: Tensor, y: Tensor, eps: float, a: float, b: float, classes: int) -> None:
        super().__init__()
        self.index = _Index(x.flatten(1).double().numpy())
        self.index.check_separation(eps)
        self.register_buffer("labels", y)
        self.eps, self.classes, self.a, self.b = eps, classes, _double(a), _double(b)

    def forward(self, z: Tensor) -> Tensor:
        z, points = z.flatten(1), self.index.tree.data
        distances, rows = self.index.nearest(z.detach().cpu().numpy(), self.eps * _ROUNDING)
        inside, rows = z.new_tensor(distances < np.inf), rows % len(points)
        offset = z[:, 0] - z.new_tensor(points[rows, 0])
        leap = (1 + self.b / self.a) * ((offset + self.a).relu() - offset.relu())
        height = inside * (leap - (offset + self.eps).relu())
        return nn.functional.one_hot(self.labels[rows], self.classes) * height[:, None]
