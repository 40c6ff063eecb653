import csv
import os
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, blobs, quick, tiny_cnn
from scipy import stats
from sweep_parts import FailsOnSeed1

import phaseguard as pg
from phaseguard.studies import runner
from phaseguard.sweeps.tables import mean_and_interval

QUICK = {"method": "rs-fgsm", "epochs": 2, "batch_size": 16, "lr": 0.05, "progress": False}
CONFIG = """
data = "set.npz"
model = "small-cnn"
method = "rs-fgsm"
epochs = 3
batch-size = 16
parts = ["sweep_parts:Kills"]
[grid]
eps = [0.25, "70/255"]
seed = [0, 1]
"""
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def read(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_sweep_s_runs_are_ordinary_runs_and_are_never_repeated(tmp_path, monkeypatch):
    data, loads = blobs(), []
    load = runner.load_source
    monkeypatch.setattr(runner, "load_source", lambda *a, **k: loads.append(1) or load(*a, **k))
    settings = {"out": tmp_path, "workers": 1, **QUICK}
    first = pg.sweep(tiny_cnn(), data, grid={"seed": range(2), "eps": [0.2, "51/255"]}, **settings)
    assert [row["seed"] for row in first.rows] == [0, 1] and len(loads) == 1
    folder = tmp_path / "runs" / first.rows[1]["run"]
    assert_same_weights(pg.load(folder, "final", tiny_cnn()), quick(eps=0.2, seed=1).final_model)
    written = (folder / "result.json").stat().st_mtime_ns
    wider = pg.sweep(
        tiny_cnn(), data, grid={"eps": np.array([0.2, 0.1]), "seed": [0, 1]}, **settings
    )
    assert (folder / "result.json").stat().st_mtime_ns == written
    assert [(row["eps"], row["runs"]) for row in wider.means] == [(0.2, 2), (0.1, 2)]
    assert [row["run"] for row in read(tmp_path / "runs.csv")] == [row["run"] for row in wider.rows]


def test_a_failed_run_is_recorded_as_text_and_the_rest_go_on(tmp_path):
    settings = {"eps": 0.1, "parts": [FailsOnSeed1()], "out": tmp_path, "workers": 1, **QUICK}
    result = pg.sweep(tiny_cnn(), blobs(), grid={"seed": [1, 2]}, **settings)
    assert [row["verdict"] for row in result.rows] == ["failed", "healthy"]
    assert read(tmp_path / "runs.csv")[0]["error"] == "'=HYPERLINK(1) <b>"
    assert "&lt;b&gt;" in (tmp_path / "report.html").read_text() and result.means[0]["runs"] == 1


def test_the_interval_is_student_s():
    values = [0.41, 0.45, 0.46, 0.44]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_and_interval(values) == pytest.approx((0.44, *expected))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid eps=0.1,8", "8/255"),
        ("--grid eps=0.1 --grid wieght-decay=0", "Did you mean 'weight_decay'"),
        ("--grid eps", "NAME=VALUE"),
        ("--grid eps=", "no values"),
        ("--grid eps=0.1 --grid eps=0.2", "twice"),
        ("--eps 0.1 --grid compile=true,false", "cannot be swept"),
        ("--eps 0.1 --grid seed=4 --seeds 2", "not both"),
        ("--eps 0.1", "needs a grid"),
        ("--eps 0.1 --seeds 1000000000", "at most 10,000 runs"),
        ("--eps 0.1 --seeds 2 --gpus 1", "requests to Ray"),
    ],
)
def test_mistakes_show_before_any_run(cli, tmp_path, flags, message):
    assert message in cli(f"sweep --data set.npz --model small-cnn {flags}", 2)
    assert not list(tmp_path.glob("runs/sweep/runs/*"))


def test_a_user_s_files_are_not_overwritten(cli, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs.csv").write_text("mine")
    assert "already holds" in cli(
        "sweep --data set.npz --model small-cnn --grid eps=0.1 --out .", 2
    )
    assert (tmp_path / "runs.csv").read_text() == "mine"


def test_a_new_budget_seed_or_decay_does_not_recompile(tmp_path):
    from torch._dynamo.utils import counters

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    settings = QUICK | {"out": tmp_path, "workers": 1, "compile": True, "epochs": 1}
    pg.sweep(model, blobs(), grid={"eps": [0.1]}, **settings)
    graphs = counters["stats"]["unique_graphs"]
    grid = {"eps": [0.05], "weight_decay": [0.01], "seed": [1, 2]}
    assert not pg.sweep(model, blobs(), grid=grid, **settings).failed
    assert counters["stats"]["unique_graphs"] == graphs > 0


@pytest.fixture
def sweep_command(cli, tmp_path):
    (tmp_path / "sweep.toml").write_text(CONFIG)

    def run(out, kill=None, place=("--workers", "2"), environment=os.environ):
        marker = tmp_path / "marker"
        extra = {"KILL_MARKER": str(marker), "PYTHONPATH": str(Path(__file__).parent)}
        command = [sys.executable, "-m", "phaseguard", "sweep", "--config", "sweep.toml", *place]
        with subprocess.Popen([*command, "--out", out], env={**environment, **extra}) as driver:
            if kill:
                marker.write_text(str(driver.pid) if kill == "driver" else kill)
        assert not marker.exists()
        return driver.returncode

    return run


def test_a_killed_worker_takes_no_other_run_with_it(sweep_command):
    assert sweep_command("broken", kill="worker") == 1
    assert [row["verdict"] for row in read("broken/runs.csv")].count("failed") == 1


@pytest.mark.slow
def test_repeating_a_killed_sweep_gives_the_table_of_an_unbroken_one(sweep_command):
    assert sweep_command("broken", kill="driver") == -9
    assert sweep_command("broken") == sweep_command("unbroken") == 0
    assert read("broken/runs.csv") == read("unbroken/runs.csv")


@pytest.fixture
def cluster(tmp_path, tmp_path_factory):
    """Two nodes on the loopback address, which contact nothing else."""
    home = tmp_path_factory.mktemp("r", numbered=False)
    # Without this file a head asks cloud metadata services where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps 127.0.0.1, with no look for a route out
        "KILL_MARKER": str(tmp_path / "marker"),
        "PYTHONPATH": str(Path(__file__).parent),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER], env=environment, cwd=home, **pipes
    ) as nodes:
        address = next(line for line in nodes.stdout if line.startswith("127.0.0.1:")).strip()
        yield {"place": ("--ray", address), "environment": environment}


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")
def test_a_ray_cluster_survives_kills_and_gives_the_same_table(sweep_command, cluster):
    assert sweep_command("unbroken", **cluster) == 0
    assert sweep_command("worker", kill="worker", **cluster) == 0  # Ray tries the run again
    assert sweep_command("driver", kill="driver", **cluster) == -9
    assert sweep_command("driver", **cluster) == 0
    rows = read("unbroken/runs.csv")
    assert read("worker/runs.csv") == read("driver/runs.csv") == rows and len(rows) == 4
    assert pg.load(Path("driver/runs", rows[0]["run"]))(blobs(3)[0]).shape == (3, 3)


def test_an_evaluation_in_shards_keeps_the_images_in_order():
    from helpers import distance_to_boundary, linear_problem, splitting_budget

    model, x, y = linear_problem(count=81)
    distances = distance_to_boundary(model, x, y, "linf")
    eps = splitting_budget(distances)
    result = pg.evaluate(model, x, y, eps, device=["cpu", "cpu"])
    assert torch.equal(result.robust, distances > eps) and torch.equal(result.labels, y)
    assert result.threat.allows(x, result.adversarial).all() and result.stages[0].attacked == 81
