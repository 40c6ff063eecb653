"""The parts of `auto`, and whole runs. test_controller.py has the decisions."""

import pytest
import torch
from helpers import blobs, plain_method, quick, tiny_cnn, trainer_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import phaseguard as pg
from phaseguard import methods as m
from phaseguard.data import AUGMENTATIONS, Augmentation
from phaseguard.methods.control import ATTACK_LEVELS, REGULARIZATIONS
from phaseguard.threat import Threat
from phaseguard.training.plan import plan_of


def make_auto_trainer(eps, **settings):
    threat = Threat(eps)
    method = m.build_recipe("auto", m.Task(threat)).replace(eps_warmup=0, **settings)
    trainer = trainer_for(method, threat=threat)
    return trainer, trainer.run.controller_state


@pytest.mark.parametrize("level", range(len(ATTACK_LEVELS)))
def test_each_attack_level_costs_its_steps(level):
    trainer, state = make_auto_trainer(0.1)
    state.attack_level = level
    trainer.train_step()
    assert trainer.net.meter.passes == 8 * (3 + 2 * ATTACK_LEVELS[level].step_count)


@pytest.mark.parametrize(("eps", "radius"), [(0.01, 0.02), (0.3, 0.38)])
def test_the_single_step_exceeds_eps_by_little_of_the_pixel_range(eps, radius):
    batch = make_auto_trainer(eps)[0].train_step().batch
    assert (batch.adversarial - batch.images).abs().max() == pytest.approx(radius, rel=0.02)


def test_the_regularization_level_sets_eps_the_learning_rate_and_the_average():
    trainer, state = make_auto_trainer(0.02, epochs=50)
    for _ in range(99):
        trainer.train_step()
    state.regularization_level, expected = 2, REGULARIZATIONS[2]
    weight = trainer.net.weights[0].clone()
    trainer.train_step()  # the schedule's own rate is zero in the last step
    assert trainer.run.eps == pytest.approx(0.02 * expected.eps_scale)
    assert trainer.run.parts[0].rate == pytest.approx(1 / (3 * expected.averaging_scale))
    assert trainer.lr == pytest.approx(0.2 * expected.min_lr_ratio)
    assert trainer.optimizer.param_groups[0]["lr"] == 0
    assert not torch.equal(trainer.net.weights[0], weight)


def test_eps_rises_again_along_a_ramp():
    trainer, state = make_auto_trainer(0.1, epochs=4)
    state.eps_ramp, values = (0, 0.5), []
    for _ in range(5):
        trainer.train_step()
        values.append(trainer.run.eps.item())
    assert values == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])


def test_consistency_is_a_ramped_kl_that_costs_no_pass():
    trainer = trainer_for(plain_method().replace(losses=(m.Consistency(weight=3, ramp=0.5),)))
    batch = trainer.train_step().batch
    target, prediction = batch.start_logits.softmax(1), batch.logits.log_softmax(1)
    expected = 3 * 0.25 * functional.kl_div(prediction, target, reduction="batchmean")
    assert trainer.totals[1].item() == pytest.approx(expected.item(), rel=1e-4)
    assert trainer.net.meter.passes == 8 * 5 and not batch.start_logits.requires_grad


def test_calibration_fits_the_statistics_to_the_averaged_weights():
    method = plain_method(m.CalibratedAveraging(start=0, horizon=1))
    trainer = trainer_for(method, threat=Threat(0), batch_size=16)
    trainer.train_step()
    averaged = trainer.run.reported.model
    averaged[0].weight.mul_(0.3)
    trainer.end_epoch()
    features = averaged[0](blobs(16)[0])
    torch.testing.assert_close(averaged[1].running_var, features.var((0, 2, 3)))
    torch.testing.assert_close(averaged[1].running_mean, features.mean((0, 2, 3)))


class FrozenBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def test_calibration_leaves_frozen_statistics_unchanged():
    model = tiny_cnn()
    model[1] = FrozenBatchNorm(6)
    model[1].running_var.fill_(0.01)
    trainer = trainer_for(plain_method(m.CalibratedAveraging()), model, batch_size=16)
    trainer.train_step(), trainer.end_epoch()
    assert torch.equal(trainer.run.reported.model[1].running_var, torch.full((6,), 0.01))


def test_augmentation_grows_with_the_epoch_count():
    short, medium, long = map(AUGMENTATIONS["scaled-crop-flip"].scale_to_epochs, (2, 30, 1000))
    assert short == Augmentation(flip=True, reflect=True)
    assert (medium.padding, medium.erase_probability) == (2, pytest.approx(0.5, abs=0.05))
    assert (long.padding, long.erase_probability) == (4, 1)
    assert AUGMENTATIONS["crop"].scale_to_epochs(2) == AUGMENTATIONS["crop"]


@given(st.lists(st.floats(0, 1), min_size=11, max_size=11))
def test_color_jitter_equals_its_three_operations_in_turn(values):
    images, draws = torch.rand(1, 3, 5, 4), torch.tensor([values])
    brightness, contrast, saturation = 1 + 0.4 * (2 * draws[0, 4:7] - 1)
    expected = torch.lerp(images.mean(1, keepdim=True), images, saturation)
    expected = (brightness * torch.lerp(expected.mean(), expected, contrast)).clamp(0, 1)
    torch.testing.assert_close(
        Augmentation(color_jitter=0.4).finish(images, draws, (0, 1)), expected
    )


@pytest.mark.parametrize(("erase_draw", "side"), [(0.49, 4), (0.51, 0)])
def test_erasing_fills_a_square_with_gray(erase_draw, side):
    draws = torch.tensor([[0.0] * 7 + [0.5, 0.1, 0.0, erase_draw]])
    erased = Augmentation(erase_probability=0.5).finish(torch.zeros(1, 1, 20, 20), draws, (0, 255))
    expected = torch.zeros(1, 1, 20, 20)
    expected[..., 8 : 8 + side, :side] = 127.5
    assert torch.equal(erased, expected)


def test_one_optimizer_serves_every_length_and_transformers():
    settings = {"data": blobs(), "eps": 0.1}
    for model, epochs in (("small-cnn", 1), ("small-cnn", 5000), ("vit-small", 1)):
        assert plan_of(settings | {"model": model, "epochs": epochs}).method.optimizer == "muon"


def test_auto_is_the_default_and_needs_the_monitor():
    run = pg.train(
        "small-cnn", "mnist-5k", 0.1, epochs=1, train_size=256, test_size=20, progress=False
    )
    assert run.verdict.next_step and "--method" not in run.verdict.next_step
    with pytest.raises(pg.InputError, match="'auto' requires monitor=True"):
        pg.train("small-cnn", "mnist-5k", 0.1, monitor=False)
    assert quick(method="auto", norm="l2", bounds=None, epochs=6).best.robust_accuracy == 1


def test_the_eps_warmup_is_not_taken_for_overfitting():
    """Training accuracy is high while eps is small, and validation uses the whole of it."""
    run = quick(method="auto", eps=0.4, eps_warmup=0.8, epochs=10, lr=0.2, val=blobs(300, seed=1))
    gaps = [row["train_accuracy"] - row["val_fgsm_accuracy"] for row in run.metrics]
    assert min(gaps[2:4]) > 0.3
    assert not any(entry["regularization_level"] for entry in run.interventions)


def test_a_tie_on_validation_goes_to_the_last_epoch():
    run = quick(method="auto", epochs=8)
    assert [row["val_pgd_accuracy"] for row in run.metrics[-2:]] == [1, 1]
    assert run.best.epoch == 8


def test_dropout_is_not_taken_for_curvature():
    run = quick(tiny_cnn(dropout=0.5), method="auto", eps=0.01, epochs=6)
    assert all(0.9 < window["realised"] < 1.1 for window in run.monitor["signals"][1:])
    assert not any(entry["attack_level"] for entry in run.interventions)
    assert not quick(tiny_cnn(dropout=0.5), method="fgsm").monitor["signals"]


@pytest.mark.parametrize("settings", [{"steps": 3}, {"parts": [m.SignedGradient()]}])
def test_auto_refuses_another_attack(settings):
    with pytest.raises(pg.InputError, match="pgd"):
        quick(method="auto", **settings)
