import pytest
import torch
from helpers import Lambda, blobs, linear_problem, tiny_cnn
from torch import nn
from torch.nn import functional

from phaseguard.accel import Net
from phaseguard.attacks import ascend, fgsm, kl_divergence, pgd
from phaseguard.attacks.softening import SoftenedRelus
from phaseguard.evaluation.widening import widen
from phaseguard.randomness import Noise
from phaseguard.threat import Threat


def test_gradients_do_not_accumulate_over_steps():
    """The objective peaks at 0.56, so steps of 0.04 from 0.5 go up, up and down."""
    net, threat, x = (
        Net(Lambda(lambda x: -100 * (x - 0.56) ** 2)),
        Threat(0.2),
        torch.tensor([[0.5]]),
    )
    visited = []

    def gradient_at(point):
        visited.append(point.item())
        return net.input_gradient(point, torch.sum).gradient

    last = ascend(gradient_at, x, [0.04] * 3, threat, threat.projection(x, 0.2))
    assert [*visited, last.item()] == pytest.approx([0.5, 0.54, 0.58, 0.54])


def test_an_attack_leaves_weight_gradients_alone():
    model = tiny_cnn()
    for weight in model.parameters():
        weight.grad = torch.full_like(weight, 7)
    pgd(Net(model), *blobs(4), Threat(0.1), steps=3)
    assert all((weight.grad == 7).all() and weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_exact_answer_on_a_linear_model(norm):
    model, x, y = linear_problem(classes=2)
    slope = (model[1].weight[1 - y] - model[1].weight[y]).detach().view_as(x)
    unit = slope.sign() if norm == "linf" else functional.normalize(slope, dim=(1, 2, 3))
    net, threat = Net(model), Threat(0.1, norm)
    torch.testing.assert_close(fgsm(net, x, y, threat), x + 0.1 * unit)
    found = pgd(net, x, y, threat, steps=60, noise=Noise(0))
    torch.testing.assert_close(found, x + 0.1 * unit, atol=1e-4, rtol=0)


def test_kl_has_the_target_first_and_survives_extreme_logits():
    target, other = torch.tensor([[0.9, 0.1]]), torch.tensor([[0.5, 0.5]])
    assert kl_divergence(target.log(), other.log()).item() == pytest.approx(0.368064, rel=1e-5)
    extreme = torch.tensor([[200.0, 0]])
    assert kl_divergence(extreme, -extreme).item() == pytest.approx(200)


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), torch.relu, torch.Tensor.relu_])
def test_softening_changes_slopes_and_not_values(relu):
    x = torch.tensor([[-1.0, 1.0], [-1.0, 1.0]], requires_grad=True)
    with SoftenedRelus(torch.tensor([1.0, 0.0])):
        output = relu(x.clone())
    assert output.tolist() == [[0, 1], [0, 1]]
    (slopes,) = torch.autograd.grad(output.sum(), x)
    torch.testing.assert_close(slopes, torch.stack([x[0].sigmoid(), torch.tensor([0.0, 1.0])]))


@pytest.mark.parametrize(("gain", "attacked"), [(0.0, 4), (10.2, 19), (500, 100)])
def test_a_search_widens_to_what_it_could_break(gain, attacked):
    distances = torch.arange(1.0, 101)
    outcome = widen(
        distances,
        torch.zeros(100),
        lambda wave: distances[wave] - gain,
        lambda wave: torch.ones_like(wave).bool(),
        first_wave=4,
    )
    assert outcome.attacked[distances < gain].all()
    assert abs(outcome.attacked.sum() - attacked) <= 1
