import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, blobs, quick, tiny_cnn
from test_training import Shrinking

import phaseguard as pg
from phaseguard.methods import TorchSchedule
from phaseguard.runs import RunFolder, describe
from phaseguard.runs.folder import FORMAT_VERSION
from phaseguard.training import loop
from phaseguard.training.plan import plan_of

FIXTURES = Path(__file__).parent / "fixtures"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_a_finished_folder(tmp_path):
    run = quick("small-cnn", out=tmp_path)
    before = contents(tmp_path)
    assert sorted(before) == [
        "analysis.json",
        "best.safetensors",
        "config.json",
        "final.safetensors",
        "metrics.jsonl",
        "monitor.json",
        "report.html",
        "result.json",
    ]
    config = json.loads(before["config.json"])
    assert config["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert config["identity"]["method"]["perturbation"]["mode"] == "train"
    assert_same_weights(pg.load(tmp_path), run.model)
    assert_same_weights(pg.load(tmp_path, which="final"), run.final_model)
    assert pg.load(tmp_path).normalise.mean.item() == pytest.approx(0.225, abs=0.01)
    assert quick("small-cnn", out=tmp_path).best == run.best
    assert contents(tmp_path) == before


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_format_opens_whole_and_unchanged(version, tmp_path):
    folder, (x, y) = FIXTURES / f"format-{version}", blobs(12, seed=9)
    unfinished, before = FIXTURES / f"format-{version}-unfinished", contents(folder)
    assert RunFolder(folder).read_config()["format_version"] == version
    for which in ("best", "final"):
        assert torch.equal(pg.load(folder, which)(x).argmax(1), y)
    assert [row["epoch"] for row in RunFolder(folder).read_metrics()] == [1, 2, 3, 4, 5, 6]
    diagnosis = pg.diagnose(folder, beta=0.1, eta=0.1)
    assert diagnosis.verdict.kind == "healthy"
    assert diagnosis.figures["final"]["balanced_robust_accuracy"] == 1
    assert "unfinished" in pg.diagnose(unfinished).verdict.evidence
    page = pg.write_report([folder, unfinished], tmp_path / "report.html").read_text()
    assert f"{folder.name}: healthy" in page and f"{unfinished.name}: unfinished" in page
    assert contents(folder) == before


def copy_of(name, folder):
    """Images and initial weights are drawn by torch, which may draw others in another version."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if config["versions"]["torch"].partition("+")[0] != torch.__version__.partition("+")[0]:
        method = config["identity"]["method"]["name"]
        fresh = plan_of({"model": "small-cnn", "data": blobs(), "eps": 0.05, "method": method})
        config["identity"] |= {key: fresh.identity[key] for key in ("model", "data")}
        (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_a_finished_run_of_the_previous_auto_answers_its_call(name, tmp_path, caplog):
    copy_of(name, tmp_path)
    run = quick("small-cnn", method="auto", epochs=6, out=tmp_path)
    assert_same_weights(run.model, pg.load(FIXTURES / name))
    assert "previous revision of the method 'auto'" in caplog.text
    for change in ({"epochs": 7}, {"seed": 1}, {"parts": [Shrinking()], "method": "pgd"}):
        with pytest.raises(pg.InputError, match="holds a different run"):
            quick("small-cnn", **{"method": "auto", "epochs": 6} | change, out=tmp_path)


def test_a_run_of_the_previous_auto_with_imported_code_is_never_returned_stale(tmp_path):
    copy_of("format-3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["settings"]["optimizer"] = "torch.optim:SGD"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(pg.InputError, match="holds a different run"):
        quick("small-cnn", method="auto", epochs=6, optimizer="torch.optim:SGD", out=tmp_path)


def test_an_unfinished_run_of_the_previous_auto_opens_but_does_not_resume(tmp_path):
    copy_of("format-3", tmp_path)
    (tmp_path / "result.json").unlink()
    before = contents(tmp_path)
    with pytest.raises(pg.InputError, match="previous revision of the method 'auto'"):
        quick("small-cnn", method="auto", epochs=6, out=tmp_path)
    assert_same_weights(pg.load(tmp_path), pg.load(FIXTURES / "format-3"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_unfinished_run_of_a_released_format_resumes(version, tmp_path):
    unfinished = FIXTURES / f"format-{version}-unfinished"
    copy_of(unfinished.name, tmp_path)
    run = quick("small-cnn", method="fgsm", epochs=6, out=tmp_path)
    assert run.metrics[:2] == RunFolder(unfinished).read_metrics()
    steps = [each["step"] for each in run.monitor["readings"] if each["routine"]]
    assert steps == list(range(6, 37, 6)) and run.final.robust_accuracy == 1
    assert RunFolder(tmp_path).read_config()["format_version"] == FORMAT_VERSION


def test_epochs_are_kept_on_request(tmp_path):
    run = quick("small-cnn", epochs=5, keep_every=2, keep_epochs=[5], out=tmp_path)
    assert RunFolder(tmp_path).kept_epochs() == [2, 4, 5]
    assert_same_weights(pg.load(tmp_path, 5), run.final_model)
    assert not torch.equal(
        pg.load(tmp_path, 2).network[0].weight, run.final_model.network[0].weight
    )
    with pytest.raises(pg.InputError, match="Choices: 2, 4, 5, best, final"):
        pg.load(tmp_path, 3)
    with pytest.raises(pg.InputError, match="give out="):
        quick(keep_every=1)


def test_metrics_go_to_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = quick(epochs=3, tensorboard=True, out=tmp_path)
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    expected = [(row["step"], pytest.approx(row["train_loss"])) for row in run.metrics]
    assert [(event.step, event.value) for event in logged] == expected


class CountsInItsGroup(torch.optim.SGD):
    def step(self):
        group = self.param_groups[0]
        group["steps"] = group.get("steps", 0) + 1
        group["weight_decay"] = 0.01 * group["steps"]
        super().step()


OWN_PARTS = pg.Method(
    perturbation=Shrinking(),
    optimizer=CountsInItsGroup,
    schedule=TorchSchedule(factory=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)),
)


@pytest.mark.parametrize("method", ["auto", "rebat", "kd-swa", OWN_PARTS])
def test_a_failure_at_any_write_resumes_to_the_same_run(method, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_MID_EPOCH_SAVES", 0)
    monkeypatch.setattr(loop, "_MAX_SHARE_OF_TIME_SAVING", float("inf"))
    settings = {"model": tiny_cnn(dropout=0.2), "method": method, "batch_size": 48, "epochs": 3}
    unbroken, failures = quick(**settings), 0

    def failing_sync(descriptor):
        nonlocal writes_left
        writes_left -= 1
        if writes_left < 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", failing_sync)
    resumed = None
    while resumed is None:
        writes_left = failures % 10
        try:
            resumed = quick(out=tmp_path, **settings)
        except KeyboardInterrupt:
            failures += 1
    assert failures > 4
    assert_same_weights(resumed.model, unbroken.model)
    assert_same_weights(resumed.final_model, unbroken.final_model)
    assert (resumed.metrics, resumed.passes) == (unbroken.metrics, unbroken.passes)
    assert resumed.monitor == unbroken.monitor


def test_a_killed_process_resumes_and_a_second_one_is_refused(tmp_path):
    x, y = blobs(400)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y)
    settings = {"method": "n-fgsm", "epochs": 30, "batch_size": 16, "lr": 0.05, "eps": 0.05}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    out, data = tmp_path / "run", tmp_path / "data.npz"
    command = [sys.executable, "-m", "phaseguard", "train", "--model=small-cnn", *flags]
    with subprocess.Popen([*command, f"--data={data}", f"--out={out}"]) as process:
        try:
            while not (out / "best.safetensors").exists():
                assert process.poll() is None
                time.sleep(0.01)
            with pytest.raises(pg.InputError, match="Another process"):
                quick("small-cnn", data, out=out, **settings)
        finally:
            process.kill()
    assert not (out / "result.json").exists()
    resumed = quick("small-cnn", data, out=out, **settings)
    assert_same_weights(resumed.final_model, quick("small-cnn", data, **settings).final_model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.01}, "method.lr was 0.05 and is now 0.01"),
        ({"seed": 1}, "seed"),
        ({"eps": 0.06}, "threat.eps"),
        ({"data": blobs(seed=1)}, "data.train"),
        ({"model": tiny_cnn(dropout=0.1)}, "model.structure"),
        ({"model": tiny_cnn().apply(lambda m: getattr(m, "reset_parameters", int)())}, "weights"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_lost(change, named, tmp_path):
    quick(out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(pg.InputError, match=named):
        quick(out=tmp_path, **change)
    assert contents(tmp_path) == before


def described(source):
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return describe(namespace["Mine"]())


SOURCE = """
import phaseguard as pg
SCALE = 1
def helper(z): return z.mean() * SCALE
class Mine(pg.LossTerm):
    weight = 2
    def loss(self, batch, power=3): return self.weight * helper(batch.logits) ** power + 4
"""


@pytest.mark.parametrize("edit", [("1", "9"), ("2", "9"), ("3", "9"), ("4", "9"), ("mean", "sum")])
def test_any_edit_to_a_user_s_part_changes_the_identity(edit):
    assert described(SOURCE) == described("# a comment\n" + SOURCE)
    assert described(SOURCE) != described(SOURCE.replace(*edit))


MODEL = """
import torch
SHIFT = 1
class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("std", torch.tensor(2), persistent=False)
        self.weight = torch.nn.Parameter(torch.zeros(()), requires_grad=True)
        self.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 3)
    def forward(self, x): return (x - SHIFT) / self.std + model.weight
model = Mine()
"""


@pytest.mark.parametrize(
    "edit", [("1", "9"), ("2", "9"), ("3", "9"), ("True", "False"), ("/", "*")]
)
def test_any_edit_to_a_user_s_model_changes_the_identity(edit):
    assert described(MODEL) == described(MODEL) != described(MODEL.replace(*edit))


def test_a_folder_of_other_files_is_not_written_to(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(pg.InputError, match="not a run folder"):
        quick(out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_loading_imports_nothing_that_the_folder_names(tmp_path):
    run = quick("helpers:tiny_cnn", out=tmp_path)
    with pytest.raises(pg.InputError, match="model=MyNet"):
        pg.load(tmp_path)
    assert_same_weights(pg.load(tmp_path, model="helpers:tiny_cnn"), run.model)
    with pytest.raises(pg.InputError, match=r"6\.weight"):
        pg.load(tmp_path, model=tiny_cnn(7))


def test_damaged_and_newer_folders_are_named(tmp_path):
    quick("small-cnn", out=tmp_path)
    (tmp_path / "best.safetensors").write_bytes(b"cut short")
    with pytest.raises(pg.InputError, match=r"best\.safetensors"):
        pg.load(tmp_path)
    (tmp_path / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(pg.InputError, match="format version 99"):
        pg.load(tmp_path)
