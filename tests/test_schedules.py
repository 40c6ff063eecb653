from functools import partial

import pytest
import torch
from helpers import plain_method, trainer_for
from torch.optim import lr_scheduler

from phaseguard.methods import Cosine, Cyclic, Linear, Piecewise, TorchSchedule

GLIDE = {"milestones": (0.5, 0.75, 1)}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Cyclic(), {0.1: 0.25, 0.4: 1, 0.7: 0.5, 1: 0}),
        (Piecewise(), {0.499: 1, 0.5: 0.1, 0.749: 0.1, 0.75: 0.01}),
        (Piecewise(decay=1.5), {0.6: 1 / 1.5, 0.9: 1 / 2.25}),
        (Cosine(), {1 / 3: 0.75, 0.5: 0.5, 1: 0}),
        (Cosine(warmup=0.2), {0.1: 0.5, 0.2: 1, 0.6: 0.5}),
        (Linear(), {0.2: 1, 0.5: 0.55, 2 / 3: 0.1, 5 / 6: 0.055, 1: 0.01}),
        (Linear(**GLIDE, glide="cosine"), {0.5: 1, 7 / 12: 0.775, 0.75: 0.1, 1: 0.01}),
    ],
)
def test_known_values(schedule, expected):
    assert {at: schedule.factor(at) for at in expected} == pytest.approx(expected)


def settings_used(trainer, name="lr"):
    used = []
    trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: used.append([group[name] for group in optimizer.param_groups])
    )
    while trainer.clock.step < trainer.clock.total_steps:
        trainer.train_step()
    return torch.tensor(used, dtype=torch.float64).T.tolist()


def test_every_milestone_reaches_every_parameter_group():
    def two_groups(weights, lr):
        return torch.optim.SGD([{"params": weights[:2]}, {"params": weights[2:], "lr": lr / 2}], lr)

    schedule = Piecewise(milestones=(0.25, 0.5, 0.75))
    first, second = settings_used(
        trainer_for(plain_method(optimizer=two_groups, schedule=schedule))
    )
    assert first == pytest.approx([0.1, 0.01, 0.01, 1e-3, 1e-3, 1e-4, 1e-4, 1e-4])
    assert second == pytest.approx([rate / 2 for rate in first])


def test_momentum_dips_at_the_peak():
    method = plain_method(momentum=0.9, schedule=Cyclic(peak=0.5, momentum_dip=0.1))
    (momenta,) = settings_used(trainer_for(method), "momentum")
    assert momenta == pytest.approx([0.875, 0.85, 0.825, 0.8, 0.825, 0.85, 0.875, 0.9])


class Halving:
    def __init__(self, optimizer):
        self.group = optimizer.param_groups[0]

    def step(self):
        self.group["lr"] /= 2


@pytest.mark.parametrize(
    ("factory", "every", "expected"),
    [
        (
            partial(lr_scheduler.MultiStepLR, milestones=[1, 3]),
            "epoch",
            [0.1, 0.1, 0.01, 0.01, 0.01, 0.01, 0.001, 0.001],
        ),
        (
            lambda optimizer, total_steps: lr_scheduler.OneCycleLR(
                optimizer, 0.04, total_steps, pct_start=0.5, anneal_strategy="linear", div_factor=4
            ),
            "step",
            [0.01, 0.02, 0.03, 0.04, 0.03, 0.02, 0.01, 0],
        ),
        (Halving, "step", [0.1 / 2**step for step in range(8)]),
    ],
)
@pytest.mark.parametrize("resume_at", [0, 5])
def test_any_scheduler_is_stepped_at_its_rate(factory, every, expected, resume_at):
    trainer = trainer_for(plain_method(schedule=TorchSchedule(factory=factory, every=every)))
    trainer.clock.step = resume_at
    assert settings_used(trainer)[0] == pytest.approx(expected[resume_at:], abs=1e-5)


def test_the_budget_warms_up():
    trainer = trainer_for(plain_method(eps_warmup=0.5))
    batches = [trainer.train_step().batch for _ in range(5)]
    moved = [(batch.adversarial - batch.images).abs().max().item() for batch in batches]
    assert moved == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1], abs=1e-6)
