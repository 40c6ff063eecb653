import math

import numpy as np
import pytest
import torch
from helpers import Lambda, blobs, tiny_cnn
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import phaseguard as pg
from phaseguard import theory
from phaseguard.accel import Net
from phaseguard.attacks import cross_entropy, fgsm
from phaseguard.data import load_source
from phaseguard.models import Shape, build_model, set_normalisation
from phaseguard.theory import ReluToy, SineNet, SineToy
from phaseguard.theory.constructions import two_points
from phaseguard.theory.toys import POINT, loss_of
from phaseguard.threat import UNBOUNDED, Threat


def exactly(value):
    return pytest.approx(value, abs=1e-9, rel=0)


def test_the_sine_model_s_transition():
    toy = SineToy()
    assert toy.transitions() == exactly([math.pi / 8])
    before, after = (toy.fgsm_optimum(eps).theta for eps in (0.392, 0.393))
    assert (before, after) == (1, 7)
    assert toy.adversarial_loss(before, 0.392) == exactly(loss_of(math.cos(0.392)))
    assert toy.on_paper_grid(0.392)[1] == pytest.approx(0.3343, abs=5e-5)
    assert toy.adversarial_loss(after, 0.393) == pytest.approx(1.313, abs=5e-4)
    assert toy.transitions_on_paper_grid() == pytest.approx([0.39275], abs=1e-5)
    assert toy.adversarial_optimum(1).theta == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("bound", [4, 8, 12, 16, 20, 40, 1000])
def test_the_transition_falls_with_the_bound(bound):
    assert SineToy(theta_max=bound).transitions() == exactly([math.pi / bound])


def test_the_optimum_can_land_on_the_bound_or_never_move():
    (eps,) = SineToy(theta_max=6).transitions()
    assert (
        eps == pytest.approx(0.673, abs=5e-4)
        and SineToy(theta_max=6).fgsm_optimum(eps + 1e-6).theta == 6
    )
    assert SineToy(theta_max=0.5).transitions() == SineToy(theta_max=2).transitions() == []


def test_the_attack_does_not_move_at_a_crest_and_the_losses_tie_later():
    toy = SineToy()
    assert toy.fgsm_loss(np.array([1.0, 5, 9]), 0.7) == exactly([loss_of(1)] * 3)
    assert toy.fgsm_optimum(0.44).loss > toy.fgsm_optimum(0.45).loss == exactly(loss_of(1))


def test_the_relu_model_s_transitions():
    toy = ReluToy()
    assert toy.transitions() == exactly([math.pi / 12, math.pi / 8])
    assert [toy.fgsm_optimum(eps).theta for eps in (0.1, 0.3, 1)] == [0, 1, 10]


@given(st.floats(0.2, 60), st.floats(1.5, 40))
@example(1e5, 10)
def test_they_follow_beta(beta, bound):
    expected = [POINT / (beta + 1), *([POINT / (beta - 1)] if beta > 2.0001 else [])]
    assert ReluToy(beta=beta, theta_max=bound).transitions() == exactly(expected)


@given(st.sampled_from([SineToy(), ReluToy(delta=0.1)]), st.floats(0.01, 9.99), st.floats(0, 1.5))
def test_exact_extrema_bound_dense_grids(toy, theta, eps):
    sampled = loss_of(toy.logit(theta, POINT + np.linspace(-eps, eps, 20_001))).max()
    assert -1e-12 <= toy.adversarial_loss(theta, eps) - sampled < 1e-2
    assert -1e-12 <= toy.on_paper_grid(eps)[0].loss - toy.fgsm_optimum(eps).loss < 1e-2


@pytest.mark.parametrize("theta", [0.4, 2.3, 6.1, 8.7])
def test_equations_3_4_and_14_against_the_product_s_attack_and_autograd(theta):
    toy, net, (x, y) = SineToy(), Net(SineNet(theta)), two_points()
    attacked = fgsm(net, x, y, Threat(0.3, bounds=UNBOUNDED))
    assert cross_entropy(net.logits(attacked), y).mean() == exactly(toy.fgsm_loss(theta, 0.3))
    second = torch.func.hessian(lambda x: nn.functional.softplus(-(theta * x).sin()))(x[1, 0])
    assert toy.curvature(theta) == exactly(second.item() / 2)
    errors = [abs(toy.taylor_loss(theta, eps) - toy.fgsm_loss(theta, eps)) for eps in (2e-3, 1e-3)]
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.1)


def test_theorem_4_1():
    found = theory.multi_step_solution(steps=3, a=1000, k=4)
    assert (found.model.theta.item(), found.eps) == pytest.approx((17.017017, 1.107689), abs=1e-6)
    assert (found.loss, found.bound) == pytest.approx((9.61e-5, 0.05346), rel=1e-3)
    assert (found.pgd_accuracy, found.witness_accuracy) == (1, 0)
    assert theory.least_budget(3, found.model.theta.item()) == exactly(found.eps)


def test_theorem_5_1():
    found = theory.random_start_solution(steps=3, eps=1, a=0.1, b=4)
    assert (found.loss, found.bound, found.pgd_accuracy) == pytest.approx(
        (0.3164, 0.9611, 0.8816), abs=2e-4
    )
    sharp = theory.random_start_solution(a=0.001, b=20)
    assert (sharp.loss, sharp.bound) == pytest.approx((0.001559, 0.007216), rel=2e-3)


def test_theorem_5_3_on_real_digits():
    train = load_source("mnist-5k").train
    found = theory.any_data_solution(train.images, train.labels, steps=3, eps=0.1, a=1e-4, b=20)
    assert (found.loss, found.bound) == pytest.approx((0.002467, 0.016489), rel=2e-3)
    assert found.pgd_accuracy > 0.998 and found.witness_accuracy == 0


@given(st.integers(1, 8), st.floats(1.01, 1e6), st.integers(1, 50))
def test_the_bound_of_4_1_holds(steps, a, k):
    found = theory.multi_step_solution(steps=steps, a=a, k=k)
    assert -1e-12 <= found.loss <= found.bound
    if a > 2 + 4 * k:
        assert (found.pgd_accuracy, found.witness_accuracy) == (1, 0)


@given(
    st.integers(1, 6),
    st.floats(0.05, 1.5),
    st.floats(1e-4, 0.99),
    st.floats(0.5, 30),
    st.sampled_from([1, 2]),
    st.integers(2, 6),
)
def test_the_bounds_of_5_1_and_5_3_hold(steps, eps, share, b, reach, classes):
    parameters = {"steps": steps, "eps": eps, "a": share * eps / steps, "b": b, "reach": reach}
    x = 3.0 * torch.cartesian_prod(torch.arange(3), torch.arange(2))
    for found in (
        theory.random_start_solution(**parameters),
        theory.any_data_solution(x, torch.arange(6) % classes, **parameters),
    ):
        assert 0 < found.loss <= found.bound


def test_equation_8_against_its_sum_over_all_examples():
    x, y = blobs(20)
    model, points = theory.AnyDataNet(x, y, 0.1, 0.01, 5, 3), x.flatten(1).double()
    z = points + 0.101 * (2 * torch.rand_like(points) - 1)
    offset = z[:, None, 0] - points[:, 0]
    h = 501 * ((offset + 0.01).relu() - offset.relu()) - (offset + 0.1).relu()
    inside = torch.cdist(z, points, p=math.inf) <= 0.1
    assert 0 < inside.sum() < 20
    torch.testing.assert_close(model(z), (h * inside) @ torch.eye(3).double()[y])


@given(st.integers(1, 8), st.integers(1, 40), st.integers(0, 9))
def test_the_evaluator_finds_the_troughs_between_the_crests(steps, k, seed):
    found = theory.multi_step_solution(steps=steps, k=k)
    result = pg.evaluate(
        found.model, *found.data, found.eps, bounds=None, seed=seed, progress=False
    )
    assert result.robust_accuracy == 0


def test_the_evaluator_breaks_every_construction():
    solutions = [
        theory.multi_step_solution(),
        theory.random_start_solution(a=0.001, b=20),
        theory.any_data_solution(*blobs(30), eps=0.08),
    ]
    for found in solutions:
        result = pg.evaluate(found.model, *found.data, found.eps, bounds=None, progress=False)
        assert found.pgd_accuracy > 0.99 and (result.clean_accuracy, result.robust_accuracy) == (
            1,
            0,
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.multi_step_solution(a=1), "a = 1"),
        (lambda: theory.random_start_solution(a=0.5), "below eps / steps"),
        (lambda: theory.random_start_solution(eps=2), "at most π/2"),
        (
            lambda: theory.any_data_solution([[0, 0], [1, 0.0], [0.9, 0.15]], [0, 1, 0]),
            "1 and 2 are 0.15 apart.*0.075",
        ),
        (lambda: theory.any_data_solution([[0.0], [1], [1]], [0, 1, 0]), "duplicate"),
        (lambda: SineToy(theta_max=1e9), "theta_max"),
        (
            lambda: theory.rescaled(nn.Sequential(Lambda(torch.tanh), tiny_cnn()), 2, blobs(4)[0]),
            "affine",
        ),
    ],
)
def test_broken_premises_are_named(call, message):
    with pytest.raises(pg.InputError, match=message):
        call()


@pytest.mark.parametrize("alpha", [0.25, 0.3, 255, -2])
@pytest.mark.parametrize("built_in", [False, True])
def test_rescaling_is_an_exact_equivalence(alpha, built_in):
    (x, y), model = blobs(40), tiny_cnn()
    if built_in:
        set_normalisation(model := build_model("small-cnn", Shape(1, 8, 8, 3)), x.mean(), x.std())
    found = theory.check_rescaling(model, x, y, 0.05, alpha)
    assert found.eps == (0.05, abs(alpha) * 0.05) and found.pgd_loss[0] > found.fgsm_loss[0]
    for name in ("fgsm_loss", "pgd_loss", "fgsm_accuracy", "pgd_accuracy"):
        assert getattr(found, name)[0] == exactly(getattr(found, name)[1])


def test_the_commands(cli):
    assert cli("theory sine --theta-max 16 --json")["transitions"] == exactly([math.pi / 16])
    assert cli("theory relu --beta 9 --json")["transitions"] == exactly(
        [math.pi / 20, math.pi / 16]
    )
    assert "17.017017" in cli("theory multi-step") and "0.961" in cli("theory random-start")
    assert cli("theory any-data --data set.npz --eps 0.05 --json")["examples"] == 120
    cli("train --data set.npz --model small-cnn --eps 0.1 --epochs 1 --out run")
    assert cli("theory rescaling run --json")["eps"] == [0.1, 0.025]
