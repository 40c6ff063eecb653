"""Against linear models, whose exact robustness is known image by image."""

import json
import random

import numpy as np
import pytest
import torch
from helpers import (
    Lambda,
    assert_same_weights,
    blobs,
    distance_to_boundary,
    linear_problem,
    splitting_budget,
    tiny_cnn,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import phaseguard as pg
from phaseguard.attacks.pool import Hunt, run_pool
from phaseguard.evaluation import protocols
from phaseguard.evaluation.result import interval

ATTACKS = ["cascade", "fgsm", "pgd-20", "pgd-5-3", "autoattack"]
NORMS = ["linf", "l2"]


def evaluate(*arguments, **options):
    return pg.evaluate(*arguments, progress=False, **options)


def known(norm="linf", **problem):
    model, x, y = linear_problem(**problem)
    distances = distance_to_boundary(model, x, y, norm)
    eps = splitting_budget(distances)
    return model, x, y, eps, distances > eps


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 3, 5, 10, 1000])
def test_the_exact_figure_for_any_class_count(classes, norm):
    model, x, y, eps, truth = known(norm, classes=classes)
    result = evaluate(model, x, y, eps, norm=norm)
    assert torch.equal(result.robust, truth) and result.reliable
    assert any("targets" in note for note in result.notes) == (classes < 10)


@settings(max_examples=12)
@given(
    st.sampled_from([(7,), (4, 5), (3, 5, 2), (1, 1, 9), (2, 2, 3, 3)]),
    st.sampled_from([3, 7, 500]),
    st.sampled_from(NORMS),
    st.integers(0, 99),
)
def test_the_exact_figure_for_any_shape_and_batch_size(shape, batch_size, norm, seed):
    model, x, y, eps, truth = known(norm, shape=shape, count=10, classes=4, seed=seed)
    result = evaluate(model, x, y, eps, norm=norm, batch_size=batch_size, seed=seed)
    assert torch.equal(result.robust, truth)
    assert result.adversarial.shape == x.shape


@pytest.mark.parametrize("squeeze", [False, True])
def test_a_single_logit(squeeze):
    model, x, y, eps, truth = known(classes=2)
    single = nn.Sequential(model, Lambda(lambda z: z.diff()[:, 0] if squeeze else z.diff()))
    result = evaluate(single, x, y, eps)
    assert torch.equal(result.robust, truth) and result.reliable
    squashed = evaluate(nn.Sequential(single, nn.Sigmoid()), x, y, eps)
    assert not squashed.reliable and "sigmoid" in squashed.reasons[0]


def test_one_image_and_one_at_a_time():
    model, x, y, eps, truth = known(count=4, classes=3)
    assert torch.equal(evaluate(model, x, y, eps, batch_size=1).robust, truth)
    assert evaluate(model, x[:1], y[:1], eps).robust.item() == truth[0]


def test_what_the_result_carries():
    model, x, y, eps, truth = known()
    y[:8] = (y[:8] + 1) % 10
    result = evaluate(model, x.numpy(), y.numpy(), eps)
    robust = int(truth[8:].sum())
    assert (result.samples, result.clean_accuracy) == (80, 0.9)
    assert result.robust_accuracy == robust / 80
    assert result.robust_interval == interval(robust, 80)
    assert sum(stage.broken for stage in result.stages) == 80 - robust
    assert sum(c.samples * c.robust_accuracy for c in result.per_class) == pytest.approx(robust)
    assert torch.equal(model(result.adversarial).argmax(1) == y, result.robust)
    assert torch.equal(result.adversarial[result.robust], x[result.robust])
    json.dumps(result.to_dict(), allow_nan=False)


def test_the_passes_are_the_real_ones():
    model, x, y, eps, _ = known()
    counted = []
    model.register_forward_hook(lambda _, __, z: counted.append(len(z) * (1 + z.requires_grad)))
    input_checks = 3 * 16
    assert evaluate(model, x, y, eps).passes == sum(counted) - input_checks


def test_intervals():
    assert interval(50, 100) == pytest.approx((0.39832, 0.60168), abs=1e-5)
    assert interval(0, 10) == pytest.approx((0, 0.30850), abs=1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_a_curve_is_exact_and_cheaper_than_separate_calls(norm):
    model, x, y = linear_problem(count=400)
    distances = distance_to_boundary(model, x, y, norm)
    budgets = [splitting_budget(distances) * share for share in (1, 0, 0.25, 2, 0.5, 1.5)]
    curve = evaluate(model, x, y, budgets, norm=norm)
    for eps, result in zip(budgets, curve, strict=True):
        assert torch.equal(result.robust, distances > eps)
        assert result.threat.allows(x, result.adversarial).all()
    separate = sum(evaluate(model, x, y, eps, norm=norm).passes for eps in budgets)
    assert sum(result.passes for result in curve) < 0.7 * separate


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_stays_inside_and_changes_nothing(attack, norm):
    model, (x, _) = tiny_cnn(5, dropout=0.5), blobs(12)
    x = (x > 0.2).float()
    y = model.eval()(x).argmax(1)
    model.train()[1].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    eps, options = 0.4 if norm == "linf" else 4, {"norm": norm, "attack": attack}
    if "pgd" in attack:
        options["step_size"] = 3
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    result = evaluate(model, x, y, eps, **options)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    moved = (result.adversarial - x).flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)
    assert 0 < moved.max() <= eps * (1 + 1e-5)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    assert model.training and not model[1].training
    assert (model[0].weight.grad == 1).all() and model[0].bias.grad is None
    assert all(weight.requires_grad for weight in model.parameters())
    assert_same_weights(model, tiny_cnn(5))
    in_eval_mode = evaluate(model.eval(), x, y, eps, **options)
    assert torch.equal(in_eval_mode.adversarial, result.adversarial)
    assert torch.equal(model(result.adversarial).argmax(1) == y, result.robust)


def test_nothing_changes_after_an_error_either():
    calls = []

    def fail_late(x):
        calls.append(torch.rand(1))
        if len(calls) > 12:
            raise KeyError("broken")
        return x

    model = nn.Sequential(Lambda(fail_late), tiny_cnn())
    state = torch.get_rng_state()
    with pytest.raises(KeyError):
        evaluate(model, *blobs(12), 0.1)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    assert_same_weights(model[1], tiny_cnn())


@pytest.mark.parametrize("attack", ATTACKS)
def test_no_budget_gives_exactly_clean_accuracy(attack):
    result = evaluate(tiny_cnn(), *blobs(30), 0, attack=attack)
    assert 0 < result.robust_accuracy == result.clean_accuracy < 1


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inside_a_block_without_gradients(context):
    model, x, y, eps, truth = known()
    with context():
        assert torch.equal(evaluate(model, x.clone(), y.clone(), eps).robust, truth)


def test_other_ranges_once_declared():
    model, x, y, eps, truth = known()
    wide = nn.Sequential(Lambda(lambda x: x / 255), model)
    assert torch.equal(evaluate(wide, x * 255, y, eps * 255, bounds=(0, 255)).robust, truth)
    assert torch.equal(evaluate(wide, x * 255, y, eps * 255, bounds=None).robust, truth)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": []}, "empty"),
        ({"x": blobs(6)[0] * 255}, r"span \[.*bounds="),
        ({"x": blobs(6)[0] * 4 - 2}, "normalised.*bounds="),
        ({"y": blobs(6)[1] + 1}, "Label 3 is out of range"),
        ({"attack": "auto-attack"}, "Did you mean 'autoattack'"),
        ({"attack": "n-fgsm"}, "Unknown attack"),
        ({"attack": "autoattack"}, "needs 4 classes"),
        ({"step_size": 0.1}, "applies to PGD"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"model": "small-cnn"}, "nn.Module"),
    ],
)
def test_mistakes_are_named(mistake, message):
    arguments = {"model": tiny_cnn(), "x": blobs(6)[0], "y": blobs(6)[1], "eps": 0.1}
    with pytest.raises(pg.InputError, match=message):
        evaluate(**arguments | mistake)


def test_an_image_must_survive_every_restart(monkeypatch):
    model, x, y = linear_problem(classes=2)
    halves, real = iter([0, 1]), protocols.pgd

    def breaks_half(net, x, y, threat, **options):
        chosen = (y == next(halves)).view(-1, 1, 1, 1)
        return torch.where(chosen, real(net, x, y, threat, **options), x)

    monkeypatch.setattr(protocols, "pgd", breaks_half)
    assert evaluate(model, x, y, 0.25, attack="pgd-20-2").robust_accuracy == 0


def test_more_restarts_never_raise_accuracy_and_pgd_is_not_called_reliable():
    model, x, y, eps, _ = known()
    results = [evaluate(model, x, y, eps, attack=f"pgd-3-{count}") for count in (1, 3, 30)]
    assert results[0].robust_accuracy >= results[1].robust_accuracy > results[2].robust_accuracy
    assert not results[2].reliable


def test_an_attack_that_overshoots_is_caught(monkeypatch):
    model, x, y, eps, _ = known()
    real = protocols.fgsm
    monkeypatch.setattr(protocols, "fgsm", lambda *given: 1.5 * real(*given) - 0.5 * given[1])
    result = evaluate(model, x, y, eps, attack="fgsm")
    assert result.robust_accuracy == 1 and "re-check" in " ".join(result.reasons)


def test_the_pool_drops_broken_images_at_once_and_stays_full():
    """Image i breaks on step i + 1, and each has two searches."""
    hunt = Hunt(None, None, torch.zeros(4), torch.ones(4), torch.zeros(4, 1), None)
    images, batches = torch.tensor([0, 1, 2, 3, 0, 3]), []

    def start(jobs):
        return {"point": torch.ones(len(jobs), 1), "margin": images[jobs] + 0.5}

    def step(slots):
        batches.append(slots["image"].tolist())
        slots["margin"] -= 1
        return torch.zeros(len(slots["image"]), dtype=torch.bool)

    run_pool(hunt, images, 2, start, step, lambda rows, slots: None)
    assert batches == [[0, 1], [2, 1], [2, 3], [2, 3], [3, 3], [3, 3]]
    assert hunt.broken.all()


def test_fgsm_may_do_worse_at_a_larger_budget():
    """It steps over the dip around 0.6 once the budget is large enough."""
    model = Lambda(lambda x: torch.cat([(x - 0.6).abs() - 0.05, 0 * x], 1))
    curve = evaluate(model, torch.tensor([[0.5]]), [0], [0.1, 0.3], attack="fgsm")
    assert [result.robust_accuracy for result in curve] == [0, 1]


def test_a_batch_that_does_not_fit_is_halved():
    def small_memory(x):
        if len(x) > 40:
            raise torch.OutOfMemoryError
        return x

    model, x, y, eps, truth = known()
    assert torch.equal(
        evaluate(nn.Sequential(Lambda(small_memory), model), x, y, eps).robust, truth
    )


def test_torch_s_precision_switches_stay_usable():
    def with_flags(x):
        with torch.backends.cudnn.flags(enabled=True):
            assert torch.get_float32_matmul_precision() == "highest"
        return x

    model, x, y, eps, truth = known()
    torch.set_float32_matmul_precision("high")
    try:
        result = evaluate(nn.Sequential(Lambda(with_flags), model), x, y, eps)
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(result.robust, truth)
