"""A process for each local core or GPU."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import loky
import torch

from phaseguard.accel.runtime import pick_device
from phaseguard.processes import initialize_worker


def local_devices(wanted: Any = None, workers: int | None = None) -> list[torch.device]:
    """A device for each worker: by default every GPU once, or else the CPU once for each core."""
    device = pick_device(wanted)
    devices = [device]
    if device.type == "cuda" and wanted in (None, "auto", "cuda"):
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    count = workers or (loky.cpu_count() if device.type == "cpu" else len(devices))
    return [devices[number % len(devices)] for number in range(count)]


class Workers:
    """Runs `function(device, *arguments)`. Each worker is a pool of its own, so one that dies
    takes no other's work with it. loky needs no `__main__` guard and sends a notebook's classes."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.size = len(devices)
        self._threads_each = max(1, loky.cpu_count() // self.size)
        self._queue = ThreadPoolExecutor(self.size)
        self._pools: list[Any] = [None] * self.size
        self._devices = devices
        self._idle: SimpleQueue[int] = SimpleQueue()
        for number in range(self.size):
            self._idle.put(number)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._queue.submit(self._call, function, arguments)

    def _call[T](self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        number = self._idle.get()
        try:
            if self._pools[number] is None:
                start = os.getpid(), self._threads_each
                self._pools[number] = loky.ProcessPoolExecutor(
                    1, initializer=initialize_worker, initargs=start
                )
            return self._pools[number].submit(function, self._devices[number], *arguments).result()
        except loky.BrokenProcessPool:
            self._pools[number] = None
            raise
        finally:
            self._idle.put(number)

    def close(self) -> None:
        self._queue.shutdown(wait=False, cancel_futures=True)
        for pool in filter(None, self._pools):
            pool.shutdown(kill_workers=True)
