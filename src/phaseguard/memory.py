"""How much memory there is, and what to say when it runs out."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch

from phaseguard.errors import InputError, first_line
from phaseguard.progress import announce

_BATCH_IMAGES, _BATCH_VALUES, _LEAST_BATCH = 256, 256 * 3 * 64 * 64, 8


class OutOfMemory(InputError, torch.OutOfMemoryError):
    """It names the setting to change."""


def free_bytes(device: torch.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def require(size: float, what: str, cure: str) -> None:
    """Refuse at once what the system would answer by killing the process."""
    if size > (total := psutil.virtual_memory().total):
        raise OutOfMemory(
            f"{what} would take {size / 2**30:,.0f} GiB, and this machine has "
            f"{total / 2**30:,.0f} GiB of memory. {cure}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    signs = ("DefaultCPUAllocator", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def if_out_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, OutOfMemory) or not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"Out of memory. {cure} ({first_line(error)})") from None


def usual_batch_size(image_shape: Sequence[int]) -> int:
    """For work whose batches the user has not sized."""
    return max(_LEAST_BATCH, min(_BATCH_IMAGES, _BATCH_VALUES // math.prod(image_shape)))


def in_batches_that_fit[T](work: Callable[[int], T], batch_size: int) -> T:
    """`work(batch_size)`, and again at half the size while memory runs out."""
    while True:
        try:
            return work(batch_size)
        except (MemoryError, RuntimeError) as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
        batch_size //= 2
        announce(f"Out of memory; trying again with batches of {batch_size}.")
