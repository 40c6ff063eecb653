import json

import numpy as np
import pytest
from scipy.special import expit, ndtr
from test_monitor import Collapsible, two_pixels

import phaseguard as pg
from phaseguard.sweeps.search import finding, search


def simulate(chance, seed=0, void_from=np.inf, **options):
    generator = np.random.default_rng(seed)

    def trial(budgets, done):
        return [
            None if eps > void_from else bool(generator.random() < chance(eps)) for eps in budgets
        ]

    return search(trial, 0.05, 0.4, **{"tolerance": 0.35 / 7, "max_runs": 24} | options)


def test_the_interval_covers_the_truth_nine_times_in_ten():
    generator, covered = np.random.default_rng(1), []
    for seed in range(500):
        middle, width = generator.uniform(0.08, 0.37), 0.002 * 15 ** generator.random()
        link = (expit, lambda z: ndtr(z / 1.7))[seed % 2]
        found = simulate(lambda eps: link((eps - middle) / width), seed, at_once=1 + seed % 3)  # noqa: B023
        low, high = found.interval()
        covered.append(found.is_bracketed() and low <= middle <= high)
    assert 0.85 <= np.mean(covered) <= 0.95


@pytest.mark.parametrize(
    ("chance", "void_from", "said"),
    [
        (0, np.inf, "No run collapsed, up to ε = 0.4."),
        (1, np.inf, "Every run collapsed, down to ε = 0.05."),
        (0, 0.2, "No run collapsed, up to ε = 0.1"),
        (0, 0, "Every run diverged or failed to learn"),
    ],
)
def test_no_number_without_a_transition(chance, void_from, said):
    found = simulate(lambda eps: chance, void_from=void_from)
    assert not found.is_bracketed() and finding(found, 0.04).startswith(said)
    assert len(found.outcomes) < 16


def test_void_runs_do_not_pass_for_safe_ones():
    found = simulate(lambda eps: eps > 0.12, void_from=0.2)
    low, high = found.interval()
    assert found.budgets_with(None) and low < 0.12 < high < 0.17


class CollapsesAbove(pg.Part):
    """With S steps, from a budget of 0.08 + 0.01 S."""

    def after_step(self, batch):
        steps = self.run.find(pg.Perturbation, self).steps
        self.run.net.model.dip.fill_(0.6 * (self.run.threat.eps > 0.08 + 0.01 * steps))


def test_a_search_end_to_end(tmp_path):
    settings = {"val": two_pixels(), "test": two_pixels(), "parts": [CollapsesAbove()], "lr": 1e-4}
    settings |= {"low": 0.085, "high": 0.115, "epochs": 4, "workers": 1, "progress": False}
    one, two = pg.critical_eps(Collapsible(), two_pixels(), steps=[1, 2], **settings)
    assert one.interval[0] < 0.09 < one.interval[1] and two.interval[0] < 0.1 < two.interval[1]
    assert two.setup["low"] == one.eps and two.setup["attack"]["step_size"] == 0.5
    assert len({each["seed"] for each in one.trials}) == one.runs < 16
    assert all((each["final_epoch"] < 4) == each["collapsed"] for each in one.trials)
    assert one.passes == sum(each["passes"] for each in one.trials) and len(one.plot().axes) == 2


def test_from_the_command_line(cli, tmp_path):
    command = "critical-eps --data set.npz --model small-cnn --low 0.01 --high 4/255 --epochs 3"
    command += " --batch-size 16 --lr 0.05 --workers 1 --max-runs 2 --out found"
    found = cli(f"{command} --json")
    assert (found["eps"], found["interval"], found["runs"]) == (None, None, 2)
    assert json.loads((tmp_path / "found/search.json").read_text()) == {"searches": [found]}
    assert "No run collapsed" in cli(command) and (tmp_path / "found/phase-diagram.png").exists()
    assert "low must be below high" in cli(f"{command} --low 0.3", 2)
    assert "whole numbers" in cli(f"{command} --steps 1,a", 2)
    assert "must rise" in cli(f"{command} --steps 2,1", 2)
