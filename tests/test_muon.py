import copy

import pytest
import torch
from helpers import Lambda
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from phaseguard.optim.muon import Muon, orthogonalize_matrices


def make_muon(model, **settings):
    defaults = {"lr": 0.2, "momentum": 0.8, "weight_decay": 0, "total_steps": 100, "epochs": 1}
    return Muon(model.parameters(), model=model, class_count=3, **defaults | settings)


def make_network():
    return nn.Sequential(nn.Conv2d(2, 6, 3), nn.Flatten(), nn.Linear(6, 9), nn.Linear(9, 3))


def set_tangential_gradient(weight):
    gradient = torch.randn_like(weight)
    weight.grad = gradient - weight.data * (gradient * weight.data).sum() / weight.data.norm() ** 2


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1e-6, 1, 1e6]))
def test_only_the_singular_values_change_and_by_the_polynomial(rows, columns, scale):
    matrices = scale * torch.randn(2, rows, columns, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left @ values.diag_embed() @ right
    torch.testing.assert_close(orthogonalize_matrices(matrices), expected, rtol=0, atol=1e-3)


def test_a_zero_gradient_gives_a_zero_update():
    assert not orthogonalize_matrices(torch.zeros(1, 3, 4)).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_hidden_matrix_moves_in_the_direction_of_torch_s_muon(layout):
    model = make_network().to(memory_format=layout)
    weights = [model[0].weight, model[2].weight]
    references = [weight.detach().flatten(1).clone().requires_grad_() for weight in weights]
    optimizer = make_muon(model, lr=1e-4)
    reference_optimizer = torch.optim.Muon(references, weight_decay=0, momentum=0.8, ns_steps=3)
    for weight in weights:
        weight.data /= 2  # below the norm limit, so that only the update changes it
    for _ in range(3):
        previous = [weight.detach().clone() for weight in (*weights, *references)]
        for weight, reference in zip(weights, references, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.flatten(1).clone()
        optimizer.step(), reference_optimizer.step()
    updates = [(a - b).flatten() for a, b in zip((*weights, *references), previous, strict=True)]
    for update, expected in zip(updates[:2], updates[2:], strict=True):
        assert torch.cosine_similarity(update, expected, dim=0) > 0.999


def test_biases_and_the_classifier_follow_adamw_without_bias_correction():
    model = make_network()
    optimizer, previous = make_muon(model, weight_decay=0.5), copy.deepcopy(model)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    rate = 0.2 * 2.5 / 100**0.5
    for name in ("0.bias", "2.bias", "3.weight", "3.bias"):
        weight, initial = model.get_parameter(name), previous.get_parameter(name)
        expected = initial - rate * (weight.grad.sign() * 0.1 / 0.05**0.5 + 0.5 * initial)
        torch.testing.assert_close(weight, expected, rtol=0, atol=1e-5)


def test_the_step_is_relative_and_shrinks_with_the_root_of_the_step_count():
    def measure_relative_step(scale, total_steps):
        torch.manual_seed(0)
        layer = nn.Linear(20, 8, bias=False)
        layer.weight.data *= scale
        initial = layer.weight.detach().clone()
        set_tangential_gradient(layer.weight)
        make_muon(layer, total_steps=total_steps).step()
        return ((layer.weight - initial).norm() / initial.norm()).item()

    assert measure_relative_step(50, 100) == pytest.approx(measure_relative_step(2, 100), rel=0.02)
    assert measure_relative_step(2, 100) == pytest.approx(3 * measure_relative_step(2, 900), 0.02)


def test_the_norm_stays_bounded_and_a_zero_matrix_grows_to_the_default():
    layer = nn.Linear(20, 12, bias=False)
    optimizer = make_muon(layer)
    nn.init.zeros_(layer.weight)
    layer.weight.grad = torch.randn_like(layer.weight)
    for _ in range(200):
        optimizer.step()
        set_tangential_gradient(layer.weight)
    assert layer.weight.norm().item() == pytest.approx((12 / 3) ** 0.5, rel=0.05)


def test_a_network_without_normalization_can_learn_its_scale():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Lambda(torch.relu))
    optimizer, x = make_muon(model, total_steps=400, lr=0.1), torch.eye(4)
    model[0].weight.data.abs_()
    for _ in range(400):
        optimizer.zero_grad()
        (model(x) - 3).square().mean().backward()
        optimizer.step()
    assert model(x).mean().item() == pytest.approx(3, rel=0.1)
