import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs
from hypothesis import settings

from phaseguard.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _folder(variable, needed):
    folder = Path(os.environ.get(variable, "/nonexistent"))
    if not (folder / needed).exists():
        pytest.skip(f"needs {needed} under ${variable}")
    return folder


@pytest.fixture
def real_data():
    return lambda needed: _folder("PHASEGUARD_DATA", needed)


@pytest.fixture
def checkpoints():
    return _folder("PHASEGUARD_CHECKPOINTS", "mnist-fgsm.safetensors")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    x, y = blobs()
    np.savez("set.npz", x_train=x, y_train=y)

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["phaseguard", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else json.loads(out) if "--json" in command else out

    return run
