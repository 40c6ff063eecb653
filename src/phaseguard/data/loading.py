"""Prefetching in worker processes.

Threads would race with training for the global generators that a Dataset draws from, and a fork of
a threaded process can deadlock. loky starts new interpreters without rerunning `__main__`.
"""

import functools
import mmap
import os
import pickle
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, cast

import cloudpickle
import loky
import numpy as np
from torch import Tensor

from phaseguard.errors import first_line
from phaseguard.processes import initialize_worker
from phaseguard.progress import announce

_MAX_WORKERS, _TRAINING_CORES = 8, 2
_PREFETCH_FACTOR = 2
_IDLE_TIMEOUT_SECONDS = 60
_MAX_COPIED_BYTES = 2**28


def read_ahead[T](
    read: Callable[[Any], T], pieces: Iterable[Any], *, parallel: bool, pin: bool = False
) -> Iterator[T]:
    """`read(piece)` for each piece, in order. `pin` puts tensor results in pinned memory."""
    worker_count = _get_worker_count() if parallel else 0
    results = _read_in_workers(read, pieces, worker_count) if worker_count else map(read, pieces)
    for result in results:
        yield cast(T, result.pin_memory()) if pin and isinstance(result, Tensor) else result


def _get_worker_count() -> int:
    return max(0, min(_MAX_WORKERS, loky.cpu_count() - _TRAINING_CORES))


def _read_in_workers[T](
    read: Callable[[Any], T], chunks: Iterable[Any], worker_count: int
) -> Iterator[T]:
    executor = _get_executor(worker_count, (Path.cwd(), *sys.path))
    pending: deque[Future[T]] = deque()
    with tempfile.TemporaryDirectory(prefix="phaseguard-") as directory:
        reader_path = Path(directory, "reader.pickle")
        try:
            if not _send_reader(read, reader_path, executor):
                yield from map(read, chunks)
                return
            for chunk in chunks:
                # Pickling a view would serialise its whole storage.
                indices = chunk.clone() if isinstance(chunk, Tensor) else chunk
                pending.append(executor.submit(_read_chunk, reader_path, indices))
                if len(pending) > _PREFETCH_FACTOR * worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except loky.BrokenProcessPool:
            _get_executor.cache_clear()
            raise
        finally:
            for future in pending:
                future.cancel()


@functools.lru_cache(1)
def _get_executor(worker_count: int, search_paths: tuple[Path | str, ...]) -> Executor:
    """Reused, since workers take seconds to start, until the `search_paths` they inherit change."""
    return loky.ProcessPoolExecutor(
        worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_reader_process,
        initargs=(os.getpid(),),
    )


def _initialize_reader_process(parent_pid: int) -> None:
    # A scheduler signals the whole process group, and the parent needs batches until it has saved.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    initialize_worker(parent_pid, thread_count=1)


def _send_reader(read: Callable[[Any], Any], reader_path: Path, executor: Executor) -> bool:
    """Pickle `read` to `reader_path`, and return whether workers can use it."""
    try:
        with reader_path.open("wb") as file:
            _ReaderPickler(file).dump(read)
        executor.submit(_check_reader, reader_path).result()
    except _ReaderTooLargeError:
        return False
    except loky.BrokenProcessPool:
        raise
    except Exception as error:  # a user's Dataset can raise any type when pickled or imported
        _warn_of_serial_reading(first_line(error))
        return False
    return True


@functools.cache
def _warn_of_serial_reading(reason: str) -> None:
    announce(f"The data cannot be pickled ({reason}), so it is read without worker processes.")


class _ReaderTooLargeError(Exception):
    """The reader holds more than `_MAX_COPIED_BYTES` of arrays, which each worker would copy."""


class _ReaderPickler(cloudpickle.Pickler):
    """Pickles memory maps by file name, and limits the size of other arrays."""

    copied_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            root = value
            while isinstance(root.base, np.ndarray):
                root = root.base
            # A copy-on-write map ("c") can differ from its file.
            is_mapped = isinstance(root.base, mmap.mmap)
            if is_mapped and isinstance(root, np.memmap) and root.filename and root.mode != "c":
                offset = root.offset + value.ctypes.data - root.ctypes.data
                layout = value.shape, value.dtype, offset, value.strides
                return _open_memmap, (root.filename, *layout)
            self.copied_bytes += value.nbytes
        elif isinstance(value, Tensor):
            self.copied_bytes += value.untyped_storage().nbytes()
        if self.copied_bytes > _MAX_COPIED_BYTES:
            raise _ReaderTooLargeError
        return super().reducer_override(value)


def _open_memmap(
    path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


@functools.lru_cache(2)
def _load_reader(reader_path: Path) -> Callable[[Any], Any]:
    return pickle.loads(reader_path.read_bytes())  # written by the parent to a private directory


def _check_reader(reader_path: Path) -> None:
    _load_reader(reader_path)


def _read_chunk(reader_path: Path, indices: Any) -> Any:
    return _load_reader(reader_path)(indices)
