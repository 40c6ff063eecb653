"""Where runs execute: in this process, in local workers, or on a Ray cluster."""

import functools
import logging
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import torch

from phaseguard.accel import pick_device
from phaseguard.accel.workers import Workers, local_devices
from phaseguard.errors import InputError, first_line
from phaseguard.plugins import import_extra
from phaseguard.progress import announce
from phaseguard.runs import RunFolder
from phaseguard.validated import Count, NonNegative, validated

Work = Callable[[torch.device, Path], None]
"""Trains one run, on that device and in that folder."""

_RETRIES = 3


@validated
class Resources:
    workers: Count | None = None
    """How many runs go at once. By default one for each local GPU, or else each core."""
    ray: str | None = None
    """A running cluster's address."""
    cpus: Count = 1
    gpus: NonNegative | None = None
    """What a run asks of Ray. By default one GPU, if the cluster has any."""


class Place(Protocol):
    size: int

    def share(self, value: Any) -> Callable[[], Any]:
        """A small stand-in to send with each run. A worker fetches the value only once."""

    def submit(self, work: Work, folder: Path) -> Future[Any]: ...

    def collect(self, future: Future[Any], folder: Path) -> None:
        """Raise what the run raised, or see that its files are in `folder`."""

    def close(self) -> None: ...


def open_place(resources: Resources, device: Any, runs: int) -> Place:
    """`runs` is the most that could go at once. Fewer workers than cores get more threads each."""
    if resources.ray is not None:
        return _Ray(resources, device)
    if resources.gpus is not None or resources.cpus != 1:
        raise InputError("cpus and gpus are requests to Ray. Locally, set workers and device.")
    devices = local_devices(device, resources.workers)[:runs]
    return _Local(devices) if len(devices) > 1 else _Here(devices[0])


class _Here:
    size = 1

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def share(self, value: Any) -> Callable[[], Any]:
        return lambda: value

    def submit(self, work: Work, folder: Path) -> Future[Any]:
        """The run happens when it is collected, so that progress shows in between."""
        future: Future[Any] = Future()
        future.set_result(work)
        return future

    def collect(self, future: Future[Any], folder: Path) -> None:
        future.result()(self._device, folder)

    def close(self) -> None:
        pass


@functools.lru_cache(1)
def _from_file(path: Path) -> Any:
    # Written a moment ago by this very program. Mapped, so that all workers share one copy.
    return torch.load(path, mmap=True, weights_only=False)


class _Local:
    def __init__(self, devices: list[torch.device]) -> None:
        self._workers, self.size = Workers(devices), len(devices)
        self._scratch = tempfile.TemporaryDirectory(prefix="phaseguard-")
        self._shared = 0

    def share(self, value: Any) -> Callable[[], Any]:
        self._shared += 1
        path = Path(self._scratch.name) / f"{self._shared}.pt"
        torch.save(value, path, cloudpickle)  # a streamed Dataset may be of a notebook's class
        return functools.partial(_from_file, path)

    def submit(self, work: Work, folder: Path) -> Future[Any]:
        return self._workers.submit(work, folder)

    def collect(self, future: Future[Any], folder: Path) -> None:
        future.result()

    def close(self) -> None:
        self._workers.close()
        self._scratch.cleanup()


@functools.lru_cache(1)
def _from_object_store(reference: Any) -> Any:
    return import_extra("ray", "Ray").get(reference)


def _away(work: Work, name: str, device: Any, threads: int) -> dict[str, bytes]:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory(prefix="phaseguard-") as scratch:
        work(pick_device(device), Path(scratch, name))
        return RunFolder(Path(scratch, name)).pack()


class _Ray:
    def __init__(self, resources: Resources, device: Any) -> None:
        self._ray = ray = import_extra("ray", "Running on a Ray cluster")
        self._connected = not ray.is_initialized()
        if resources.ray in ("", "local"):
            raise InputError("ray takes the address of a running cluster, or auto.")
        if resources.workers:
            raise InputError("On Ray, cpus and gpus decide how many runs go at once, not workers.")
        try:
            if self._connected:
                ray.init(resources.ray, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot reach Ray at {resources.ray} ({first_line(error)})."
            ) from None
        offered = ray.cluster_resources()
        gpus = resources.gpus
        if gpus is None:
            gpus = float("GPU" in offered if device in (None, "auto") else str(device) != "cpu")
        request = {"CPU": resources.cpus} | ({"GPU": gpus} if gpus else {})
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(min(node.get(k, 0) // n for k, n in request.items()) for node in nodes)
        if not room:  # no error, since a cluster may grow on demand
            announce(f"No node of the cluster offers {request}. The runs wait until one does.")
        self.size = max(1, int(room))
        # Ray would start a fresh process for each GPU task, and lose the compiled code.
        self._task = ray.remote(
            num_cpus=resources.cpus, num_gpus=gpus, max_retries=_RETRIES, max_calls=0
        )(_away)
        self._arguments = "cuda" if gpus else "cpu", resources.cpus
        self._pending: dict[Future[Any], Any] = {}

    def share(self, value: Any) -> Callable[[], Any]:
        return functools.partial(_from_object_store, self._ray.put(value))

    def submit(self, work: Work, folder: Path) -> Future[Any]:
        reference = self._task.remote(work, folder.name, *self._arguments)
        self._pending[future := reference.future()] = reference
        return future

    def collect(self, future: Future[Any], folder: Path) -> None:
        del self._pending[future]
        try:
            RunFolder(folder).unpack(future.result())
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def close(self) -> None:
        for reference in self._pending.values():
            self._ray.cancel(reference, force=True)
        if self._connected:
            self._ray.shutdown()
