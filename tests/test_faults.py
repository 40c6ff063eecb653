"""Kills, signals, full disks, damaged files, too little memory, and input past the limits."""

import errno
import importlib
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import Lambda, assert_same_weights, blobs, quick, tiny_cnn
from torch import nn

import phaseguard as pg
from phaseguard import InputError, plugins
from phaseguard.data import loading
from phaseguard.runs import RunFolder
from phaseguard.training import loop
from phaseguard.training.step import Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's limits")

RUN = {"model": "small-cnn", "method": "auto", "epochs": 12}


@pytest.fixture(scope="module")
def server():
    """Forks children that have imported everything and have not started a thread."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["phaseguard.api", "phaseguard.report.runs", "torch._dynamo"])
    return context


@pytest.fixture(scope="module")
def unbroken():
    return quick(**RUN)


def saved_step(out):
    state = RunFolder(out).read_state()
    return state["trainer"]["step"] if state else 0


def at_step(step, action):
    """Returns a stand-in for `Trainer.train_step`."""
    usual = Trainer.train_step

    def stand_in(self):
        if self.clock.step == step:
            action()
        return usual(self)

    return stand_in


def train_and_die(out, threads, step, number, delay):
    torch.set_num_threads(threads)
    loop._MAX_SHARE_OF_TIME_SAVING = float("inf")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), number))
    Trainer.train_step = at_step(step, lambda: signal.setitimer(signal.ITIMER_REAL, delay))
    quick(out=out, **RUN)
    time.sleep(60)


def die(server, out, step, number, delay=1e-6):
    child = server.Process(
        target=train_and_die, args=(out, torch.get_num_threads(), step, number, delay)
    )
    child.start()
    child.join()
    return child.exitcode


def test_twenty_kills_lose_only_the_work_since_the_last_save(server, unbroken, tmp_path):
    chance, saved = random.Random(0), 0
    for _ in range(20):
        step = min(saved + chance.randrange(6), 71)
        assert die(server, tmp_path, step, signal.SIGKILL, chance.uniform(1e-4, 0.03)) == -9
        assert saved_step(tmp_path) >= max(saved, step - step % 6)  # an epoch has six steps
        saved = min(saved_step(tmp_path), 71)
        if saved > 6:
            pg.load(tmp_path)
        if saved == 71:  # on to the closing evaluation and the report, with a fresh run
            tmp_path, saved = tmp_path / ".again", 0
            assert_same_weights(quick(out=tmp_path.parent, **RUN).model, unbroken.model)
    resumed = quick(out=tmp_path, **RUN)
    assert_same_weights(resumed.final_model, unbroken.final_model)
    assert resumed.metrics == unbroken.metrics


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, 1)])
def test_a_signal_saves_the_step_and_then_acts(number, status, server, unbroken, tmp_path):
    assert die(server, tmp_path, 8, number) == status
    assert saved_step(tmp_path) == 9
    assert_same_weights(quick(out=tmp_path, **RUN).final_model, unbroken.final_model)


def stream_until_the_job_is_ended(out):
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    loading._get_worker_count = lambda: 2
    end_job = [sys.executable, "-c", f"import os; os.killpg({os.getpid()}, 15)"]
    Trainer.train_step = at_step(8, lambda: subprocess.run(end_job, start_new_session=True))
    quick(out=out, stream=True, **RUN)


def test_a_signal_to_the_loader_s_workers_too_still_saves(server, tmp_path):
    child = server.Process(target=stream_until_the_job_is_ended, args=(tmp_path,))
    child.start()
    child.join()
    assert (child.exitcode, saved_step(tmp_path)) == (-15, 9)


def test_ctrl_c_ends_the_command_quietly_and_a_second_one_does_not_wait(cli, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = "train --data set.npz --model small-cnn --eps 0.1 --batch-size 16 --out run"
    twice = at_step(4, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    monkeypatch.setattr(
        Trainer, "train_step", at_step(2, lambda: signal.raise_signal(signal.SIGINT))
    )
    assert "Traceback" not in cli(command, 130) and saved_step("run") == 3
    monkeypatch.setattr(Trainer, "train_step", twice)
    cli(command, 130)
    assert saved_step("run") == 4
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_full_disk_is_named_and_spoils_nothing(cli, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill():
        kept.update({path: path.read_bytes() for path in (tmp_path / "run").glob("[!.]*")})
        patch.setattr(os, "fsync", full)

    command = "train --data set.npz --model small-cnn --eps 0.1 --batch-size 16 --epochs 4 --json"
    with monkeypatch.context() as patch:
        kept = {}
        patch.setattr(Trainer, "train_step", at_step(14, fill))
        assert "state.safetensors: No space left on device" in cli(f"{command} --out run", 1)
    assert kept == {path: path.read_bytes() for path in (tmp_path / "run").glob("[!.]*")}
    cli(f"{command} --out run"), cli(f"{command} --out whole")
    assert_same_weights(pg.load("run", "final"), pg.load("whole", "final"))


def stopped_at(step, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop, "_MAX_SHARE_OF_TIME_SAVING", float("inf"))
        patch.setattr(Trainer, "train_step", at_step(step, sys.exit))
        quick(out=out, **RUN)


@pytest.mark.parametrize("step", [2, 20])
@pytest.mark.parametrize("name", ["state.safetensors", "best.safetensors", "metrics.jsonl"])
def test_a_truncated_file_of_an_unfinished_run_is_made_good(
    name, step, unbroken, tmp_path, monkeypatch
):
    stopped_at(step, tmp_path, monkeypatch)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-9] if path.exists() else b"")
    resumed = quick(out=tmp_path, **RUN)
    assert_same_weights(resumed.model, unbroken.model)
    assert resumed.metrics == unbroken.metrics


def test_with_no_sound_save_the_best_weights_are_left_alone(tmp_path, monkeypatch):
    stopped_at(20, tmp_path, monkeypatch)
    best = pg.load(tmp_path)
    for path in tmp_path.glob("state*"):
        os.truncate(path, 100)
    with pytest.raises(InputError, match=r"Cannot read .*state.*another folder"):
        quick(out=tmp_path, **RUN)
    assert_same_weights(pg.load(tmp_path), best)


def greedy(x):
    if len(x) > 16:
        torch.empty(2**60, dtype=torch.uint8)
    return x


def test_running_out_of_memory_names_the_setting(tmp_path):
    model = nn.Sequential(Lambda(greedy), tiny_cnn())
    with pytest.raises(InputError, match=r"Out of memory\. Lower batch_size .* from 32"):
        quick(model, batch_size=32, out=tmp_path)
    assert quick(model, batch_size=8, out=tmp_path).final.epoch == 2
    with pytest.raises(torch.OutOfMemoryError, match="Lower batch_size"):
        pg.evaluate(model, *blobs(), 0.1, batch_size=64)
    assert pg.evaluate(model, *blobs(), 0.1).samples == 120


def under_caps(call, settings, pipe):
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**30] * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    try:
        getattr(pg, call)(**{"model": "small-cnn", "data": blobs(), "eps": 0.1} | settings)
    except InputError as error:
        pipe.send(str(error))


WIDE = np.zeros((4, 1, 8, 5000), np.uint8), [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("call", "settings", "message"),
    [
        ("train", {"image_size": 100_000}, "at most 4,096 pixels a side"),
        ("train", {"data": WIDE}, "at most 4,096 pixels a side"),
        ("train", {"classes": 10**9}, "at most 100,000"),
        ("train", {"data": (blobs(4)[0], [0, 1, 2, 10**12])}, "at most 100,000"),
        ("train", {"model": "wrn-16-10000"}, "smaller model"),
        ("train", {"image_size": 4096, "test": blobs(30_000)}, "test_size"),
        ("sweep", {"grid": {"seed": range(10**12)}, "out": "never"}, "at most 10,000 runs"),
    ],
)
def test_input_past_a_limit_is_refused_with_little_time_and_memory(call, settings, message, server):
    ours, theirs = server.Pipe()
    child = server.Process(target=under_caps, args=(call, settings, theirs))
    child.start()
    theirs.close()
    assert message in ours.recv()
    child.join()


def test_a_step_that_the_system_would_kill_is_refused(monkeypatch):
    small = psutil.virtual_memory()._replace(total=200_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: small)
    assert quick("small-cnn", batch_size=16).final.epoch == 2
    with pytest.raises(InputError, match=r"A training step would take.*batch_size"):
        quick("small-cnn", batch_size=96)


def test_computed_weights_are_not_taken_for_activations(monkeypatch):
    small = psutil.virtual_memory()._replace(total=500_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: small)
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(64, 200))
    assert quick(nn.Sequential(nn.Flatten(), layer, nn.Linear(200, 3)), batch_size=96).final.epoch


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("pyautoattack", lambda: pg.evaluate(quick().model, *blobs(), 0.01, attack="autoattack")),
        ("tensorboard", lambda: quick(tensorboard=True, out="run")),
        ("lightning", lambda: importlib.import_module("phaseguard.lightning")),
    ],
)
def test_a_missing_extra_gives_its_install_command(package, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "phaseguard.lightning", raising=False)
    with pytest.raises(InputError, match=f"pip install {package}$"):
        call()


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ((3, 14, 0), "pip install ray$"),
        ((3, 15, 0), r"no build for Python 3\.15.*Use Python 3\.14"),
    ],
)
def test_missing_ray_is_explained_for_the_python_version(version, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(plugins, "sys", SimpleNamespace(version_info=version))
    with pytest.raises(InputError, match=message):
        pg.sweep("small-cnn", blobs(), grid={"eps": [0.1]}, out=tmp_path / "sweep", ray="auto")
