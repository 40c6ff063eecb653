"""`read_ahead` with worker processes."""

import os
import subprocess
import sys
import threading

import loky
import numpy as np
import pytest
import torch

from phaseguard import InputError
from phaseguard.data import loading
from phaseguard.data.loading import read_ahead


@pytest.fixture(autouse=True)
def use_two_workers(monkeypatch):
    monkeypatch.setattr(loading, "_get_worker_count", lambda: 2)


def read_all(read, count=1):
    return list(read_ahead(read, range(count), parallel=True))


def test_workers_return_results_in_order_without_a_fork(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    indices, pids = zip(*read_all(lambda index: (index, os.getpid()), 20), strict=True)
    assert indices == tuple(range(20)) and os.getpid() not in pids


def test_workers_are_reused_across_epochs():
    assert len({pid for _ in range(4) for pid in read_all(lambda _: os.getpid(), 4)}) <= 2


def test_an_input_error_keeps_its_message():
    def raise_input_error(index):
        raise InputError(f"Cannot read image {index}.")

    with pytest.raises(InputError, match=r"^Cannot read image 0\.$"):
        read_all(raise_input_error)


def test_a_memmap_view_is_reopened_and_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_MAX_COPIED_BYTES", 0)
    expected = np.arange(60).reshape(10, 6)
    np.save(tmp_path / "images.npy", expected)
    view = np.load(tmp_path / "images.npy", mmap_mode="r")[7:2:-1, 1::2]
    rows, pids = zip(*read_all(lambda index: (view[index], os.getpid()), 5), strict=True)
    assert np.array_equal(rows, expected[7:2:-1, 1::2]) and os.getpid() not in pids


@pytest.mark.parametrize("array", [np.zeros(100), torch.zeros(100)], ids=["numpy", "torch"])
def test_large_arrays_are_read_in_the_calling_process(array, monkeypatch, caplog):
    monkeypatch.setattr(loading, "_MAX_COPIED_BYTES", 99)
    assert read_all(lambda _: (len(array), os.getpid())) == [(100, os.getpid())]
    assert not caplog.text


def test_an_unpicklable_reader_runs_in_the_calling_process_with_one_warning(caplog):
    lock = threading.Lock()
    for _ in range(2):
        assert read_all(lambda _: (lock.locked(), os.getpid())) == [(False, os.getpid())]
    assert caplog.text.count("cannot be pickled") == 1


def test_a_crashed_worker_fails_only_the_current_iteration():
    with pytest.raises(loky.BrokenProcessPool):
        read_all(lambda _: os._exit(1))
    assert read_all(str, 2) == ["0", "1"]


UNGUARDED_SCRIPT = """
from phaseguard.data import loading
loading._get_worker_count = lambda: 1
def square(index): return index**2
results = loading.read_ahead(square, range(100), parallel=True)
print([next(results) for _ in range(3)])
"""


def test_an_unguarded_script_runs_once_and_exits_with_chunks_pending(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (0, "[0, 1, 4]\n", "")
