import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phaseguard import InputError
from phaseguard.randomness import Noise
from phaseguard.threat import Threat, format_eps, parse_eps


@pytest.mark.parametrize(
    ("typed", "value"),
    [("8/255", 8 / 255), (" 8 / 255 ", 8 / 255), ("6.5/255", 6.5 / 255), ("0.3", 0.3), (0, 0)],
)
def test_budgets_as_people_type_them(typed, value):
    assert parse_eps(typed) == pytest.approx(value, rel=1e-15)


@pytest.mark.parametrize("typed", ["", "8/0", "eight", "0,3", -0.1, "nan", float("inf"), None])
def test_bad_budgets(typed):
    with pytest.raises(InputError):
        parse_eps(typed)


def test_budgets_print_as_they_are_usually_typed():
    assert [format_eps(eps) for eps in (8 / 255, 0.3, 0.2, 6.5 / 255)] == [
        "8/255",
        "0.3",
        "0.2",
        "6.5/255",
    ]


def test_a_budget_that_covers_the_range_is_refused():
    with pytest.raises(InputError, match="8/255"):
        Threat.parse(8)
    with pytest.raises(InputError, match="128/255"):
        Threat.parse(128, "l2").check_budget((3, 32, 32))
    assert Threat.parse(8, bounds=(0, 255)).eps == 8


@given(st.sampled_from(["linf", "l2"]), st.floats(0, 0.9), st.floats(0, 30), st.integers(0, 99))
def test_projection_lands_inside_and_leaves_inner_points(norm, eps, spread, seed):
    torch.manual_seed(seed)
    threat, x = Threat(eps, norm), torch.rand(5, 2, 4, 3)
    project = threat.projection(x, eps)
    point = project(x + spread * torch.randn_like(x))
    assert threat.allows(x, point).all()
    torch.testing.assert_close(project(point), point)
    sampled = threat.clip(x + threat.sample(x, eps, Noise(seed), "test"))
    assert threat.allows(x, sampled).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_allows_notices_each_violation(norm):
    x = torch.tensor([[0.5, 0.5], [0.95, 0.5], [0.5, 0.5], [0.5, 0.5]])
    moved = x + torch.tensor([[0.1001, 0], [0.08, 0], [torch.nan, 0], [0.1, 0]])
    assert Threat(0.1, norm).allows(x, moved).tolist() == [False, False, False, True]


def test_l2_direction_survives_nan_zero_and_tiny_gradients():
    gradient = torch.tensor([[3, torch.nan, 4], [0, 0, 0], [3e-30, 0, -4e-30]])
    expected = torch.tensor([[0.6, 0, 0.8], [0, 0, 0], [0.6, 0, -0.8]])
    torch.testing.assert_close(Threat(1, "l2").direction(gradient), expected)
    assert Threat(0.1).direction(gradient)[0].tolist() == [1, 0, 1]


def test_noise_depends_on_seed_step_purpose_and_call_alone():
    def draw(seed=0, step=0, purpose="a", earlier=()):
        noise = Noise(seed)
        noise.start_step(step)
        for other in earlier:
            noise.uniform(other, (3,))
        return tuple(noise.uniform(purpose, (3,)).tolist())

    assert draw() == draw(earlier=["b"])
    assert len({draw(), draw(seed=1), draw(step=1), draw(purpose="b"), draw(earlier="a")}) == 5
