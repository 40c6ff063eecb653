import math

import pytest
import torch
from helpers import (
    assert_same_weights,
    blobs,
    distance_to_boundary,
    linear_problem,
    splitting_budget,
    tiny_cnn,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import phaseguard as pg
from phaseguard import analysis


@pytest.fixture
def half_broken():
    """Two classes and a linear model, so PGD is exact: it breaks 40 of the 80 images."""
    model, x, y = linear_problem(classes=2)
    return model, x, y, splitting_budget(distance_to_boundary(model, x, y, "linf"))


def negated(model):
    from helpers import Lambda

    return nn.Sequential(model, Lambda(torch.neg))


def test_a_linear_model_s_surface(half_broken):
    model, x, y, eps = half_broken
    surfaces = analysis.loss_surface(model, x, y, eps, points=5)
    slope = model[1].weight.diff(dim=0).abs().sum().item()
    for surface, distance in zip(surfaces, distance_to_boundary(model, x, y, "linf"), strict=True):
        leads = slope * (distance.float() - eps * surface.offsets)
        torch.testing.assert_close(surface.loss[:, 2], nn.functional.softplus(-leads))
        assert torch.equal(surface.correct[:, 2], leads > 0)
        assert surface.loss[2, 0] != surface.loss[2, 4]


def test_confusion_and_its_asymmetry(half_broken):
    counts = analysis.confusion_matrix(
        torch.tensor([0, 0, 0, 1, 2]), torch.tensor([1, 1, 0, 2, -1])
    )
    assert counts.tolist() == [[1, 2, 0], [0, 0, 1], [0, 0, 0]]
    assert analysis.asymmetry(counts) == pytest.approx(math.sqrt(5))
    assert analysis.adversarial_confusion(*half_broken).trace() == 40


@given(st.integers(0, 1000))
def test_a_rise_that_mirrors_the_training_mistakes_correlates_fully(seed):
    mistakes = torch.randint(
        20, (4, 4), generator=torch.Generator().manual_seed(seed)
    ).fill_diagonal_(0)

    def with_rows_of_100(wrong):
        return wrong + torch.diag(100 - wrong.sum(1))

    train, before, after = map(with_rows_of_100, (mistakes, 0 * mistakes, mistakes.T))
    assert analysis.bilateral_correlation(train, before, after) == pytest.approx(1)
    assert analysis.asymmetry(mistakes + mistakes.T) == 0


def test_the_relabelled_set_and_its_control(half_broken):
    model = half_broken[0]
    images, labels = analysis.non_robust_dataset(*half_broken)
    assert len(labels) == 40 and torch.equal(model(images).argmax(1), labels)
    same, random = analysis.non_robust_dataset(*half_broken, size=30, random_labels=True)
    assert torch.equal(same, images[:30]) and 5 < (random == labels[:30]).sum() < 25
    with pytest.raises(pg.InputError, match="only 40 images"):
        analysis.non_robust_dataset(*half_broken, size=41)


def test_memorisation_and_target_class_information(half_broken):
    model, *problem = half_broken
    for other, right in ((model, 0), (negated(model), 1)):
        assert analysis.memorisation(model, other, *problem) == right
        assert analysis.target_class_information(model, other, *problem) == 1 - right


def test_injected_features_widen_every_margin_by_the_budget(half_broken):
    model, x, y, eps = half_broken
    before = distance_to_boundary(model, x, y, "linf")
    after = distance_to_boundary(model, analysis.inject_features(model, x, y, eps), y, "linf")
    torch.testing.assert_close(after, before + eps, atol=1e-5, rtol=0)
    noise = analysis.add_uniform_noise(x, eps) - x
    assert noise.abs().max() <= eps + 1e-7 and noise.std() == pytest.approx(
        eps / math.sqrt(3), 0.05
    )


def test_the_robust_gap(half_broken):
    model, x, y, eps = half_broken
    assert analysis.robust_gap(model, (x, y), (x, 1 - y), eps) == (0.5, 0, 0.5)


def test_the_model_is_left_alone():
    model, (x, y) = tiny_cnn(dropout=0.5), blobs(200)
    first = analysis.attack(model, (255 * x).byte(), y, "8/255")
    assert torch.equal(first, analysis.attack(model, (255 * x).byte(), y, "8/255"))
    assert model.training and model[0].weight.grad is None
    assert_same_weights(model, tiny_cnn())
