import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, tiny_cnn
from safetensors.torch import save_file

TRAIN = (
    "train --data set.npz --model small-cnn --eps 12/255 --method n-fgsm --epochs 4 --batch-size 16"
)
CONFIG = """\
data = "set.npz"
model = "small-cnn"
eps = "12/255"
method = "n-fgsm"
epochs = 9
batch-size = 16
"""


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "phaseguard", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "scipy", "pydantic"}


def test_train_then_evaluate_gives_the_same_figures(cli):
    trained = cli(f"{TRAIN} --json")
    assert {"verdict", "best", "final", "passes", "seconds"} <= trained.keys()
    assert trained["final"]["epoch"] == 4
    for which in ("best", "final"):
        again = cli(f"evaluate {trained['out']} --which {which} --json")
        assert again["per_class"] == trained[which]["per_class"]
    assert f"Verdict: {trained['verdict']}." in cli(TRAIN)
    assert "worst class" in cli(f"evaluate {trained['out']}")
    curve = cli(f"evaluate {trained['out']} --eps 0 --eps 0.9 --json")["curve"]
    assert [each["robust_accuracy"] for each in curve] == [trained["best"]["clean_accuracy"], 0]


def test_changed_data_is_not_passed_off_as_the_run_s_test_split(cli):
    cli(f"{TRAIN} --out run")
    x, y = blobs(seed=1)
    np.savez("set.npz", x_train=x, y_train=y)
    assert "no longer" in cli("evaluate run", 2)


@pytest.mark.parametrize(
    "encode", [str.encode, lambda s: s.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_config_file_equals_its_flags_and_flags_win(cli, tmp_path, encode):
    (tmp_path / "run.toml").write_bytes(encode(CONFIG))
    assert cli("train --config run.toml --epochs 4 --json")["out"] == cli(f"{TRAIN} --json")["out"]


def test_users_code_is_found_in_the_working_folder_and_may_print(cli, tmp_path):
    (tmp_path / "my_chatty_parts.py").write_text(
        "import phaseguard as pg\n"
        "print('hello')\n"
        "class Decay(pg.LossTerm):\n"
        "    def __init__(self, weight): self.weight = weight\n"
        "    def loss(self, batch): return self.weight * batch.clean_logits.square().mean()\n"
    )
    parts = '[[parts]]\nkind = "my_chatty_parts:Decay"\nweight = 0.1\n[[parts]]\nkind = "averaging"'
    (tmp_path / "run.toml").write_text(CONFIG + parts)
    assert cli("train --config run.toml --no-monitor --json")["passes"] == 9 * 96 * 8


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_evaluate_bare_weights(cli, name):
    model, (x, y) = tiny_cnn().eval(), blobs()
    (save_file if name.endswith("safetensors") else torch.save)(model.state_dict(), name)
    result = cli(
        f"evaluate --model helpers:tiny_cnn --weights {name} --data set.npz --eps 0 --json"
    )
    assert result["robust_accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean())


def test_pickled_objects_are_not_loaded(cli):
    torch.save(tiny_cnn(), "w.pt")
    command = "evaluate --model helpers:tiny_cnn --weights w.pt --data set.npz --eps 0"
    assert "plain state dict" in cli(command, 2)


@pytest.mark.parametrize(
    ("command", "config", "message"),
    [
        (f"{TRAIN} --eps 8", "", "8/255"),
        (f"{TRAIN} --model smallcnn", "", "Did you mean 'small-cnn'"),
        (f"{TRAIN} --out set.npz", "", "Cannot write"),
        ("train --model small-cnn --eps 0.1", "", "--data"),
        ("train --config run.toml", CONFIG + "sed = 1", "Did you mean 'seed'"),
        ("train --config run.toml", "eps = 8/255", 'eps = "8/255"'),
        ("train --config missing.toml", "", "missing.toml"),
        ("evaluate", "", "Give a run folder"),
        ("evaluate nowhere", "", "not a run folder"),
    ],
)
def test_mistakes_exit_with_one_message(cli, tmp_path, command, config, message):
    (tmp_path / "run.toml").write_text(config)
    error = cli(command, 2)
    assert message in error and "Traceback" not in error


def test_class_names_stay_text(cli, tmp_path):
    from PIL import Image

    for label, name in enumerate(["[red]a", "[red]b\x1b[2J"]):
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(10):
            Image.new("L", (8, 8), 200 * label).save(tmp_path / "images" / name / f"{number}.png")
    cli("train --data images --model small-cnn --eps 0.1 --epochs 1 --out run")
    shutil.rmtree(tmp_path / "images/[red]a")
    assert r"% ([red]b\x1b[2J)" in cli("evaluate run --data images")


def test_methods_lists_costs_and_sources(cli):
    listed = {row["name"]: row for row in cli("methods --json")["methods"]}
    assert [listed[name]["passes"] for name in ("fgsm", "elle", "pgd")] == [5, 14, 23]
    assert "PKU-ML/ReBAT" in cli("methods")


def test_the_demo_shows_a_collapse_beside_a_run_that_holds(cli):
    demo = cli("demo --out shown --json")
    collapsed, held = demo["runs"].values()
    assert demo["report"] == "shown/report.html" and held["verdict"] != collapsed["verdict"]
    assert "fgsm: catastrophic-overfitting" in Path(demo["report"]).read_text()
    assert held["interventions"] and not collapsed["interventions"]
    assert cli("diagnose shown/fgsm --json")["onset"] == collapsed["onset"] < 310
    assert cli("diagnose shown/fgsm --beta 0 --eta 0 --json")["verdict"] == "undetermined"
    assert cli("diagnose shown/fgsm --beta 0.3 --eta 0.1 --json")["verdict"] == collapsed["verdict"]
    bare = "--model small-cnn --weights shown/fgsm/final.safetensors --data mnist-5k --eps 0.3"
    undated = cli(f"diagnose {bare} --test-size 100 --json")
    assert (undated["verdict"], undated["onset"]) == (collapsed["verdict"], None)
    assert undated["next_step"].endswith(
        "--model small-cnn --data mnist-5k --eps 0.3 --method auto"
    )
    assert collapsed["fgsm"] > 0.75 and collapsed["pgd-50"] < 0.1
    assert collapsed["verdict"] == "catastrophic-overfitting"
    assert held["pgd-50"] > 0.6 and held["best"]["robust_accuracy"] > 0.55
