import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import trainer_for

from phaseguard import experiments
from phaseguard.accel import eager_net
from phaseguard.experiments import EXPERIMENTS, budget_curves, setups
from phaseguard.experiments.induced import label_masks
from phaseguard.experiments.running import resolve
from phaseguard.models import build_model

PROMISED = [f"co-fig{number}" for number in range(1, 19)] + ["co-table2"]
PROMISED += [f"rebat-fig{number}" for number in range(8, 15)]
PROMISED += [f"rebat-table{number}" for number in (3, *range(5, 11))]


def test_every_figure_and_table_is_listed_and_documented(cli):
    assert set(PROMISED) <= {each["name"] for each in cli("reproduce --json")["experiments"]}
    page = (Path(__file__).parent.parent / "docs/papers.md").read_text("utf-8")
    assert [name for name in EXPERIMENTS if f"`{name}`" not in page] == []
    assert "Did you mean 'co-fig5'" in cli("reproduce co-fg5", 2)


def test_the_theory_figures(cli):
    outcomes = {
        (each["name"], number): claim["outcome"]
        for each in cli("theory figures --out shown --json")["experiments"]
        for number, claim in enumerate(each["claims"])
    }
    # Figure 3's θ is an erratum.
    assert [key for key, outcome in outcomes.items() if outcome != "held"] == [("co-fig3", 1)]
    assert len(list(Path("shown/small").iterdir())) == 3 * 10


def distinct(paper):
    found = {}
    for experiment in EXPERIMENTS.values():
        for _, settings in experiment.declare(paper):
            config, method, shape = resolve(settings)
            attack = getattr(method.perturbation, "steps", None)
            kinds = tuple(type(part) for part in method.parts)
            key = settings["model"], method.name, kinds, attack, shape.channels, shape.height
            found.setdefault(key, (settings["model"], config, method, shape))
    return list(found.values())


def take_a_step(model, config, method, shape):
    x, y = torch.rand(4, shape.channels, shape.height, shape.width), torch.arange(4)
    y[0], built = shape.classes - 1, build_model(model, shape)
    method = method.with_teachers(lambda term: built)
    trainer = trainer_for(method, net=eager_net(built, x[:2]), data=(x, y), threat=config.threat())
    trainer.clock.step = int(0.8 * trainer.clock.total_steps)  # when every part is at work
    before = trainer.net.weights[-1].clone()
    trainer.train_step()
    assert trainer.totals.isfinite().all() and not torch.equal(before, trainer.net.weights[-1])


def test_every_paper_scale_config_validates():
    runs = distinct(paper=True)
    assert {model for model, *_ in runs} == {
        "preactresnet18",
        "preactresnet18-swish",
        "vit-small",
        "wideresnet-34-10",
        "vgg16",
        "mobilenetv2",
    }
    assert {method.epochs for _, _, method, _ in runs} >= {15, 30, 100, 200}


@pytest.mark.parametrize("paper", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_distinct_model_method_and_shape_takes_a_step(paper):
    for run in distinct(paper):
        take_a_step(*run)


def test_a_dry_run_counts_shared_runs_once(cli):
    def planned(names):
        return cli(f"reproduce {names} --scale paper --dry-run --json")["runs"]

    assert len(planned("rebat-fig9 rebat-fig10 rebat-fig13")) == 2
    assert len(planned("rebat-fig8")) == 5 and not Path("runs").exists()
    (pgd,) = planned("rebat-fig9")
    assert pgd["epochs"] == 200 and pgd["seconds"] > 100


def test_label_masks_are_distinct_signs():
    masks = label_masks(10, (3, 32, 32)).flatten(1)
    assert masks.abs().eq(1).all() and (masks @ masks.T / 3072 - torch.eye(10)).abs().max() < 0.4


def test_the_critical_budget_of_a_grid_needs_half_of_the_seeds():
    shown = {1: [0, 0, 0], 2: [1, 0, 0], 3: [1, 0, 1], 4: [0, 0, 0]}
    rows = [{"eps_255": eps, "collapsed": each} for eps, seeds in shown.items() for each in seeds]
    assert (budget_curves.critical(rows), budget_curves.critical(rows[:6])) == (3, math.inf)


@pytest.mark.parametrize(
    ("name", "runs", "rows"),
    [("rebat-verification1", 5, 6), ("rebat-table6", 2, 2), ("co-fig14", 4, 4)],
)
def test_an_experiment_end_to_end(name, runs, rows, tmp_path, monkeypatch):
    from helpers import blobs

    sizes = {"train_size": 64, "val_size": 10, "test_size": 10}
    monkeypatch.setattr(setups, "_REBAT_SMALL", setups._REBAT_SMALL | sizes | {"epochs": 4})
    monkeypatch.setattr(setups, "_CO_SMALL", setups._CO_SMALL | sizes | {"epochs": 1})
    monkeypatch.setattr(budget_curves, "_SMALL_BUDGETS", 1)
    x, y = blobs(100, classes=10, side=16, channels=3)
    np.savez(path := tmp_path / "set.npz", x_train=x, y_train=y)
    options = {"out": tmp_path, "data": dict.fromkeys(setups.DATA, path), "workers": 1}
    (found,) = experiments.reproduce(name, progress=False, **options)
    assert len(list(csv.DictReader((tmp_path / f"small/{name}.csv").open()))) == rows
    assert len(list((tmp_path / "runs").iterdir())) <= runs + 1
    assert found["claims"][0]["ours"] in Path(found["page"]).read_text("utf-8")
