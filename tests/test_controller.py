from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from phaseguard.auto import Controller
from phaseguard.methods import TrainingProgress
from phaseguard.methods.control import ATTACK_LEVELS, ControllerState
from phaseguard.monitoring import Reading
from phaseguard.monitoring.observation import Observation
from phaseguard.monitoring.signals import Signals

HEALTHY = Reading(step=10, images=800, strong=0.4, weak=0.5, clean=0.8, train=0.48)


def run_controller(observations, **options):
    """The controller, and a copy of its state after each observation."""
    clock = TrainingProgress(len(observations) + 1, 1)
    controller, states = Controller(ControllerState(), clock, Mock(), [], **options), []
    for observation in observations:
        clock.step += 1
        controller.update_state(observation)
        states.append(replace(controller.state))
    return controller, states


def get_attack_levels(linearities, eps_fraction=1.0):
    observations = [
        Observation(Signals(0, linearity, 0, None), eps_fraction=eps_fraction)
        for linearity in linearities
    ]
    return [state.attack_level for state in run_controller(observations)[1]]


def get_regularization_levels(train_accuracies, eps_fraction=1.0):
    observations = [
        Observation(probe=replace(HEALTHY, train=accuracy), eps_fraction=eps_fraction)
        for accuracy in train_accuracies
    ]
    return [state.regularization_level for state in run_controller(observations)[1]]


def test_the_attack_is_strengthened_and_relaxed_again():
    levels = get_attack_levels([0.97] * 30 + [0.85] * 20 + [0.97] * 50)
    assert set(levels[:30]) == {0} and set(levels[33:50]) == {1} and set(levels[55:]) == {0}


def test_a_slow_decline_is_answered_before_the_collapse():
    """Measured under single-step training at 32/255. The collapse followed the last value."""
    linearities = [0.95, 0.93, 0.91, 0.89, 0.88, 0.88, 0.89, 0.87, 0.86, 0.85, 0.84, 0.74, 0.64]
    assert get_attack_levels(linearities).index(1) <= linearities.index(0.85)


def test_a_sharp_fall_is_answered_within_one_window():
    assert get_attack_levels([0.97, 0.97, 0.97, 0.6]) == [0, 0, 0, 1]


def test_attack_cooldown_doubles_after_relaxation():
    levels = "".join(map(str, get_attack_levels(([0.97] * 30 + [0.86] * 3) * 3 + [0.97])))
    first, second, *_ = (len(interval) for interval in levels.split("0") if interval)
    assert second == pytest.approx(2 * first, abs=2)


def test_the_attack_level_has_a_maximum():
    assert get_attack_levels([0.0] * 20)[-1] == len(ATTACK_LEVELS) - 1


def test_nothing_fires_early_in_the_eps_warmup():
    assert not any(get_attack_levels([0.3] * 10, eps_fraction=0.2))
    assert not any(get_regularization_levels([0.9] * 10, eps_fraction=0.99))


def test_nothing_fires_on_noise():
    assert not any(get_attack_levels((0.95 + 0.03 * torch.randn(300)).tolist()))
    standard_error = (0.5 * 0.5 / HEALTHY.images) ** 0.5
    assert not any(get_regularization_levels((0.5 + standard_error * torch.randn(300)).tolist()))


def test_regularization_follows_a_confirmed_gap():
    levels = get_regularization_levels([0.5, 0.7, 0.5, 0.7, 0.7, 0.7, 0.52, 0.4, 0.4, 0.4])
    assert levels == [0, 0, 0, 0, 1, 2, 2, 1, 0, 0]


@pytest.mark.parametrize(("best_accuracy", "rollback_count"), [(0.4, 1), (0.05, 0)])
def test_a_rollback_needs_a_better_checkpoint(best_accuracy, rollback_count):
    collapsed, best = replace(HEALTHY, strong=0.05), replace(HEALTHY, strong=best_accuracy)
    controller, _ = run_controller([Observation(None, collapsed, True, best)])
    assert controller.restore_best_weights.call_count == rollback_count
    assert controller.state.attack_level == 2


@pytest.mark.parametrize(
    ("strong", "weak", "is_collapse"),
    [(0.32, 0.53, True), (0.32, 0.42, False), (0.37, 0.53, False)],
)
def test_a_partial_collapse_is_a_significant_fall_that_fgsm_misses(strong, weak, is_collapse):
    probe = replace(HEALTHY, strong=strong, weak=weak)
    controller, _ = run_controller([Observation(probe=probe, best_probe=HEALTHY)])
    assert controller.restore_best_weights.called == is_collapse


def test_one_image_is_no_partial_collapse_even_from_full_accuracy():
    best = replace(HEALTHY, images=256, strong=1.0, weak=1.0, train=1.0)
    probe = replace(best, strong=255 / 256)
    assert not run_controller([Observation(probe=probe, best_probe=best)])[0].interventions


def test_a_fresh_network_s_low_linearity_is_ignored():
    assert not any(get_attack_levels([0.5] * 9 + [0.97] * 91))


def test_the_attack_is_not_relaxed_during_a_warmup():
    assert get_attack_levels([0.97] * 20 + [0.6] + [0.99] * 79, eps_fraction=0.7)[-1] == 1


def test_a_constant_predictor_gets_one_more_warmup():
    controller, _ = run_controller([Observation(probe=replace(HEALTHY, constant=True))] * 9)
    assert controller.state.eps_ramp == pytest.approx((0.2, 0.45))
    assert len(controller.interventions) == 1


def test_a_disabled_controller_changes_nothing():
    controller, _ = run_controller([Observation(None, HEALTHY, True)], is_enabled=False)
    assert controller.state == ControllerState() and not controller.interventions
