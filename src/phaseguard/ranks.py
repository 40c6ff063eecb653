"""The processes of one data-parallel run, as torchrun starts them."""

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

_LONGEST_WAIT = timedelta(hours=24)
"""The others wait while the first rank evaluates."""
_control: list[Any] = []
"""The group on the CPU that carries Python objects."""


@dataclass(frozen=True)
class Ranks:
    """Alone, every operation does nothing."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one exchange."""
        if self.size == 1 or not tensors:
            return
        with torch.no_grad():
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            pieces = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
            for tensor, piece in zip(tensors, pieces, strict=True):
                tensor.copy_(piece.view(tensor.shape))

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in the order of the ranks."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        pieces = [torch.empty_like(tensor) for _ in range(self.size)]
        distributed.all_gather(pieces, tensor)
        return torch.cat(pieces)

    def from_leader[T](self, compute: Callable[[], T]) -> T:
        """What the first rank computes, on every rank."""
        box: list[Any] = [compute() if self.leads else None]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0, group=_control[0])
        return box[0]


ALONE = Ranks()


def local_rank() -> int | None:
    """This process's place on its machine, if torchrun started it as one of several."""
    several = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ["LOCAL_RANK"]) if several else None


@functools.cache
def join_ranks(device: torch.device) -> Ranks:
    if local_rank() is None:
        return ALONE
    if not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    _control.append(distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT))
    # A group that outlives the interpreter aborts the process from one of its threads.
    atexit.register(_control.clear)
    return Ranks(distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
