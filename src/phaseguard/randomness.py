"""Random numbers that depend on a seed, a purpose and a step, and on nothing else."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from phaseguard.ranks import ALONE, Ranks

Distribution = Literal["uniform", "normal"]
_Draw = tuple[str, int, Distribution, tuple[int, ...]]


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "big")


def keyed_generator(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*key))


def seed_globals(device: torch.device, *key: object) -> None:
    """Seed the generators that dropout and users' code draw from."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def private_randomness(device: torch.device, *key: object) -> Iterator[None]:
    """Seed the global generators for a block, and put their states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            seed_globals(device, *key)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Noise:
    """Fresh noise on every call, the same whenever seed, step, purpose and call order are."""

    def __init__(self, seed: int, device: torch.device | str = "cpu", ranks: Ranks = ALONE) -> None:
        self.seed, self.ranks = seed, ranks
        self.device = torch.device(device)
        self._step = 0
        self._calls: Counter[str] = Counter()
        self._recorded: dict[_Draw, Tensor] = {}
        self._mode: Literal["draw", "record", "reuse"] = "draw"

    def start_step(self, step: int) -> None:
        self._step = step
        self._calls.clear()

    def uniform(self, purpose: str, shape: Sequence[int]) -> Tensor:
        """Uniform on [0, 1)."""
        return self._draw(purpose, "uniform", shape)

    def normal(self, purpose: str, shape: Sequence[int]) -> Tensor:
        return self._draw(purpose, "normal", shape)

    # A CUDA graph cannot reseed, so it reads noise from tensors that are refilled outside it.

    @contextmanager
    def recording(self, *, reuse: bool) -> Iterator[None]:
        """Keep the tensors drawn in this block, or with `reuse` hand out the kept ones."""
        self._mode = "reuse" if reuse else "record"
        try:
            yield
        finally:
            self._mode = "draw"

    def refill_recorded(self) -> None:
        for draw, tensor in self._recorded.items():
            self._fill(tensor, draw)

    def _draw(self, purpose: str, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        self._calls[purpose] += 1
        draw = (purpose, self._calls[purpose], distribution, tuple(shape))
        if self._mode == "reuse":
            return self._recorded[draw]
        tensor = torch.empty(draw[3], dtype=torch.float32, device=self.device)
        if self._mode == "record":
            tensor = self._recorded.setdefault(draw, tensor)
        return self._fill(tensor, draw)

    def _fill(self, tensor: Tensor, draw: _Draw) -> Tensor:
        generator = keyed_generator(self.seed, self._step, *draw[:2], device=self.device)
        # Each rank takes its rows of what a single process would draw for the whole batch.
        whole = tensor if self.ranks.size == 1 else tensor.new_empty(self.ranks.size, *tensor.shape)
        (whole.uniform_ if draw[2] == "uniform" else whole.normal_)(generator=generator)
        return tensor if whole is tensor else tensor.copy_(whole[self.ranks.rank])
