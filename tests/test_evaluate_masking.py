"""Models that hide their gradients get the right figure, or `reliable = False` with the cause."""

import math

import pytest
import torch
from helpers import Lambda, linear_problem
from test_evaluate import NORMS, evaluate, known
from torch import nn


def wrapped(model, before=None, after=None):
    return nn.Sequential(Lambda(before or torch.clone), model, Lambda(after or torch.clone))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "after",
    [
        lambda z: z * 1000,
        lambda z: z * 1e-6,
        lambda z: z + 100,
        lambda z: (1000 * z).log_softmax(1),
    ],
    ids=["times 1000", "tiny", "shifted", "log-softmax"],
)
def test_the_scale_of_the_logits_does_not_matter(after, norm):
    model, x, y, eps, truth = known(norm)
    result = evaluate(wrapped(model, after=after), x, y, eps, norm=norm)
    assert torch.equal(result.robust, truth) and result.reliable


def test_scale_does_not_change_the_work_either():
    model, x, y, eps, _ = known()
    scaled = wrapped(model, after=lambda z: z * 1024)
    assert evaluate(scaled, x, y, eps).passes == evaluate(model, x, y, eps).passes


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("offset", [100, -100, 1000])
def test_logit_offset_changes_neither_result_nor_cost(offset, norm):
    model, x, y, eps, expected = known(norm)
    result = evaluate(wrapped(model, after=lambda z: z + offset), x, y, eps, norm=norm)
    assert torch.equal(result.robust, expected) and result.reliable
    assert result.passes == pytest.approx(evaluate(model, x, y, eps, norm=norm).passes, rel=0.01)


@pytest.mark.parametrize("norm", NORMS)
def test_first_gradient_stage_finds_all_adversarial_images_at_offset_100(norm):
    model, x, y, eps, _ = known(norm)
    result = evaluate(wrapped(model, after=lambda z: z + 100), x, y, eps, norm=norm)
    assert {stage.name: stage.broken for stage in result.stages if stage.broken} == {"survey": 40}


@pytest.mark.parametrize("norm", NORMS)
def test_margins_within_the_tolerance_are_not_gradient_misses(norm):
    """At an offset of 1e4, the tolerance exceeds several margins that gradient search reaches."""
    model, x, y, eps, expected = known(norm)
    result = evaluate(wrapped(model, after=lambda z: z + 1e4), x, y, eps, norm=norm)
    assert torch.equal(result.robust, expected) and result.reliable


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    model, x, y, eps, truth = known()
    model.to(dtype)
    for candidate in (model, wrapped(model, before=lambda x: x.to(dtype))):
        assert (evaluate(candidate, x, y, eps).robust != truth).sum() <= 4


class Misleading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


HIDING = {
    "saturated softmax": ({"after": lambda z: (1e4 * z).softmax(1)}, "softmax"),
    "saturated tanh": ({"after": lambda z: (300 * z).tanh()}, "saturate"),
    "quantised input": ({"before": lambda x: (x * 4096).round() / 4096}, "gradient was zero"),
    "detached": ({"before": torch.detach}, "gradient was zero"),
    "through numpy": ({"before": lambda x: torch.tensor(x.numpy())}, "cannot be differentiated"),
    "floor division": ({"before": lambda x: x * 4096 // 1 / 4096}, "cannot be differentiated"),
    "reversed gradient": ({"before": Misleading.apply}, "masks its gradients"),
    "rippled": ({"before": lambda x: x + 1e-5 * (1e6 * x).sin()}, "masks its gradients"),
    "noisy": ({"before": lambda x: x + 0.01 * torch.randn_like(x)}, "random"),
    "batch-dependent": ({"after": lambda z: z - 2 * z.mean(0)}, "rest of the batch"),
}


@pytest.mark.parametrize("name", HIDING)
def test_hidden_gradients_are_named(name):
    model, x, y, eps, _ = known(count=40)
    layers, cause = HIDING[name]
    result = evaluate(wrapped(model, **layers), x, y, eps)
    assert not result.reliable and cause in " ".join(result.reasons)


@pytest.mark.parametrize("name", ["noisy", "batch-dependent", "reversed gradient"])
def test_logit_offset_does_not_hide_an_unreliable_model(name):
    model, x, y, eps, _ = known(count=40)
    layers, cause = HIDING[name]
    result = evaluate(wrapped(wrapped(model, **layers), after=lambda z: z + 1000), x, y, eps)
    assert not result.reliable and cause in " ".join(result.reasons)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["detached", "reversed gradient"])
def test_black_box_search_finds_what_gradients_cannot(name, norm):
    model, x, y, eps, truth = known(norm, count=40, classes=3)
    result = evaluate(wrapped(model, **HIDING[name][0]), x, y, eps, norm=norm)
    assert truth.sum() <= result.robust.sum() <= truth.sum() + 2


def test_a_figure_of_zero_is_right_whatever_was_hidden():
    model, x, y = linear_problem()
    result = evaluate(wrapped(model, **HIDING["saturated softmax"][0]), x, y, 0.25)
    assert result.robust_accuracy == 0 and result.reliable


def test_a_weak_spot_behind_a_relu_that_is_off():
    """The true gradient leads away from it, and random search rarely aligns 100 pixels."""
    pattern = torch.randn(100).sign()

    def logits(x):
        along = ((x - 0.5) * pattern).mean(1)
        trap = torch.stack([along - 0.09, along - 1], 1).relu()[:, 0]
        return torch.stack([2 + 0.01 * along, 1000 * trap], 1)

    x, y = torch.full((5, 100), 0.5), torch.zeros(5)
    assert evaluate(Lambda(logits), x, y, 0.1, attack="pgd-50").robust_accuracy == 1
    assert evaluate(Lambda(logits), x, y, 0.1).robust_accuracy == 0


def test_nan_logits_never_count_as_label_0():
    x, y = torch.rand(6, 4), torch.zeros(6)
    result = evaluate(nn.Sequential(nn.Linear(4, 3), Lambda(lambda z: z * math.nan)), x, y, 0.1)
    assert result.clean_accuracy == result.robust_accuracy == 0
    assert not result.reliable and "NaN for 6 images" in result.reasons[0]


def test_nan_logits_under_attack_count_as_broken():
    model = Lambda(lambda x: torch.cat([1 + (x - 0.45).sqrt(), 0 * x], 1))
    result = evaluate(model, torch.tensor([[0.5], [0.9]]), [0, 0], 0.1)
    assert result.robust.tolist() == [False, True] and "NaN for 1 images" in result.reasons[0]


@pytest.mark.parametrize("norm", NORMS)
def test_one_nan_in_the_gradient_spoils_nothing_else(norm):
    def spoil(x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor([0]), math.nan))
        return x

    model, x, y, eps, truth = known(norm, shape=(200,))
    result = evaluate(wrapped(model, before=spoil), x, y, eps, norm=norm)
    assert result.adversarial.isfinite().all() and (result.robust != truth).sum() <= 1
    assert "gradient held NaN for 80 images" in " ".join(result.reasons)
