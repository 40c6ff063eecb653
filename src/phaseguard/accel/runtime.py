"""The device, and process-wide settings that hold while we work and are put back afterwards."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from phaseguard.errors import InputError, first_line
from phaseguard.ranks import local_rank

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def pick_device(wanted: str | torch.device | None) -> torch.device:
    if wanted is None or wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    if wanted == "cuda" and local_rank() is not None:
        wanted = f"cuda:{local_rank()}"
    try:
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {wanted!r} ({first_line(error)}).") from None


@functools.cache
def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def tuned_process(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Fast settings for `device`, free of any no-grad or autocast block that the caller is in."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if threads not in (None, torch.get_num_threads()):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_setting(torch.backends.cudnn, "benchmark", True))
        elif platform.libc_ver()[0] == "glibc":
            stack.enter_context(_keeping_freed_memory())
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """True fp32: by default CUDA convolutions round to TF32, and cuDNN times every new shape."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        stack.enter_context(_setting(cudnn, "benchmark", False))
        # torch has two sets of switches, and raises when one is read after the other was set.
        try:
            matmul, _ = torch.get_float32_matmul_precision(), cudnn.allow_tf32
        except RuntimeError:
            for owner in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
                stack.enter_context(_setting(owner, "fp32_precision", "ieee"))
        else:
            stack.enter_context(_setting(cudnn, "allow_tf32", False))
            if matmul != "highest":
                stack.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


_keepers = 0


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc returns large blocks to the system, so every pass would page-fault its tensors in."""
    global _keepers
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _keepers += 1
    try:
        yield
    finally:
        _keepers -= 1
        if not _keepers:
            # glibc cannot go back to adapting its thresholds; these are where they level off.
            libc.mallopt(_M_MMAP_MAX, 65536)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            libc.malloc_trim(0)
