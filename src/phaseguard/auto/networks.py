"""The residual networks that `model="auto"` chooses from."""

import math
from collections.abc import Callable
from typing import NamedTuple

from phaseguard.models import Shape


class Candidate(NamedTuple):
    stages: str
    max_side: int
    """The stem's stride brings the feature maps to at most about this size."""
    min_sample_count: float
    """Training examples that the run must process for this network to beat the previous one."""

    def get_name(self, shape: Shape) -> str:
        ratio = math.sqrt(shape.height * shape.width) / self.max_side
        stride = 2 ** max(0, round(math.log2(ratio)))
        return f"resnet-s{min(stride, shape.height, shape.width)}-{self.stages}"


_CPU_CANDIDATES = (
    Candidate("32x1-64x1-128x1", 16, 0),
    Candidate("32x2-64x2-128x2", 16, 1.2e5),
    Candidate("64x1-128x1-256x1", 16, 3.5e5),
    Candidate("64x2-128x2-256x2", 16, 7e5),
    Candidate("64x2-128x2-256x2-512x2", 32, 1.5e6),
)
_GPU_CANDIDATES = (
    Candidate("64x2-128x2-256x2", 16, 0),
    Candidate("64x2-128x2-256x2-512x2", 32, 6e5),
    Candidate("128x2-256x2-512x2", 32, 3e6),
)


def get_default_network(shape: Shape, device_type: str) -> str:
    """For a run without a time limit, and as the reference for measuring the device's speed."""
    return _get_candidates(device_type)[1].get_name(shape)


def choose_network(
    shape: Shape, device_type: str, estimate_sample_count: Callable[[str], float]
) -> str:
    """The largest network that processes enough examples in the time available."""
    chosen, *larger = _get_candidates(device_type)
    for candidate in larger:
        if estimate_sample_count(candidate.get_name(shape)) < candidate.min_sample_count:
            break
        chosen = candidate
    return chosen.get_name(shape)


def _get_candidates(device_type: str) -> tuple[Candidate, ...]:
    return _CPU_CANDIDATES if device_type == "cpu" else _GPU_CANDIDATES
