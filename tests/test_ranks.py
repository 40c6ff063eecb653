"""Two gloo ranks under torchrun against one process. The ranks run this file as a script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import blobs, quick
from torch import nn

import phaseguard as pg
from phaseguard.training import loop

METHODS = ("auto", "n-fgsm", "pgd", "trades", "free", "elle-a", "awp", "te", "rebat", "rebat-kd")


class Interrupts(pg.Part):
    def after_step(self, batch):
        if self.run.clock.step == 8 and os.environ.pop("INTERRUPT", None):
            raise KeyboardInterrupt


def train(method, out, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
    # Under L2 a rounding error stays one. Under L∞ it can flip a sign, and so a whole step.
    settings = {"norm": "l2", "eps": 0.5, "epochs": 4, "max_gradient_norm": 1, "lr": 0.03}
    parts = [Interrupts()] if method in ("auto", "free") else []
    x, y = blobs(30, seed=1)
    harder = x, torch.cat([y[:20], (y[20:] + 1) % 3])  # a gap for `auto` to answer
    return quick(model, blobs(), val=harder, method=method, out=out, parts=parts, **settings)


def as_rank(folder):
    rank, loop._MAX_SHARE_OF_TIME_SAVING = int(os.environ["RANK"]), float("inf")
    results = {}
    for method in METHODS:
        out = folder / (method if rank == 0 else "never written")
        os.environ["INTERRUPT"] = "once"
        try:
            run = train(method, out, seed=rank)
        except KeyboardInterrupt:
            run = train(method, out, seed=rank)
        results[method] = run.final_model.state_dict(), run.passes, run.interventions
    with pytest.raises(pg.InputError, match="does not divide among 2 ranks"):
        quick(batch_size=15)
    torch.save(results, folder / f"rank-{rank}.pt")


def test_two_ranks_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*torchrun, __file__, tmp_path], check=True, env=os.environ | loopback)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    assert not (tmp_path / "never written").exists() and first["auto"][2]
    for method in METHODS:
        alone, (weights, passes, interventions) = train(method, None), first[method]
        torch.testing.assert_close(weights, alone.final_model.cpu().state_dict(), atol=1e-5, rtol=0)
        torch.testing.assert_close(weights, second[method][0], atol=0, rtol=0)
        assert (passes, interventions) == second[method][1:] == (alone.passes, alone.interventions)


if __name__ == "__main__":
    as_rank(Path(sys.argv[1]))
