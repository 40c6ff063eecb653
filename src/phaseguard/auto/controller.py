"""The controller: from the monitor's observations to the state that `auto`'s parts read."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from phaseguard.methods.control import ATTACK_LEVELS, REGULARIZATIONS, ControllerState
from phaseguard.methods.progress import TrainingProgress
from phaseguard.monitoring.observation import Observation
from phaseguard.monitoring.probe import Reading
from phaseguard.monitoring.rules import standard_error
from phaseguard.progress import announce

_RELAXATION_MARGIN, _LINEARITY_DROP_THRESHOLD = 0.06, 0.15
_AVERAGED_WINDOW_COUNT = 3
_MIN_EPS_FRACTION = 0.5
"""Below it, the rounding of bf16 logits is a large part of the attack's gain."""
_SETTLING_STEPS, _SETTLING_FRACTION = 50, 0.1
"""A freshly initialised network is far from linear, and leaves that state by itself."""
_CONSTANT_INTERVAL, _RAMP_LENGTH = (0.15, 0.5), 0.25
_REGULARIZATION_COOLDOWN = 0.025
_MAX_RELATIVE_GAP = 0.1
"""Between training and validation accuracy, as a fraction of the latter."""
_SIGNIFICANT_ERRORS, _CONFIRMING_PROBE_COUNT = 3, 2
_UPDATE_PASSES, _ATTACK_STEP_PASSES = 3, 2


@dataclass
class Controller:
    """Every decision follows from observations and step counts, so a resumed run repeats it."""

    state: ControllerState
    clock: TrainingProgress
    restore_best_weights: Callable[[], None]
    interventions: list[dict[str, Any]]
    is_enabled: bool = True
    """A named method is only monitored."""
    has_time_limit: bool = False
    """If so, a change of the attack's cost rescales the remaining steps."""

    def update_state(self, observation: Observation) -> None:
        if not self.is_enabled:
            return
        probe, best = observation.probe, observation.best_probe
        if probe and (observation.is_collapsed or _is_partial_collapse(probe, best)):
            self._recover_from_collapse(probe, best)
        elif self.clock.step == self.clock.total_steps:
            return
        elif observation.signals and observation.eps_fraction >= _MIN_EPS_FRACTION:
            self._adapt_attack(observation.signals.realised, observation.eps_fraction < 1)
        elif probe and probe.routine and observation.eps_fraction == 1:
            if probe.constant:
                self._restart_eps_warmup()
            else:
                self._adapt_regularization(probe)

    def _adapt_attack(self, linearity: float, is_warming_up: bool) -> None:
        state, level = self.state, self.state.attack_level
        if self.clock.step < min(_SETTLING_STEPS, _SETTLING_FRACTION * self.clock.planned_steps):
            return
        state.recent_linearities = [*state.recent_linearities, linearity][-_AVERAGED_WINDOW_COUNT:]
        if linearity >= state.attack.min_linearity - _LINEARITY_DROP_THRESHOLD:
            if len(state.recent_linearities) < _AVERAGED_WINDOW_COUNT:
                return
            linearity = fmean(state.recent_linearities)
        reason = f"the attack's first step realised {linearity:.0%} of its predicted gain"
        can_relax = level > 0 and not is_warming_up and self.clock.progress >= state.cooldown_end
        if linearity < state.attack.min_linearity:
            self._set_attack_level(level + 1)
            self._record(f"strengthened the attack to {self._format_attack()}", reason)
        elif can_relax and _is_weaker_attack_safe(level, linearity):
            state.cooldown *= 2
            self._set_attack_level(level - 1)
            self._record(f"relaxed the attack to {self._format_attack()}", reason)

    def _recover_from_collapse(self, probe: Reading, best: Reading | None) -> None:
        state, previous_level = self.state, self.state.attack_level
        reason = f"a probe showed a collapse, with {probe.strong:.0%} robust accuracy"
        is_finished = self.clock.step == self.clock.total_steps
        if not is_finished:
            state.cooldown *= 2
            self._set_attack_level(min(max(previous_level + 1, 2), len(ATTACK_LEVELS) - 1))
        if best and best.strong > probe.strong + 2 * _estimate_error(probe.strong, probe.images):
            self.restore_best_weights()
            outcome = "ended there" if is_finished else f"continued with {self._format_attack()}"
            self._record(f"rolled back to step {best.step:,}, and {outcome}", reason)
        elif state.attack_level != previous_level:
            self._record(f"strengthened the attack to {self._format_attack()}", reason)

    def _adapt_regularization(self, probe: Reading) -> None:
        state = self.state
        if probe.train is None or probe.weak is None:
            return
        gap, error = probe.train - probe.weak, _estimate_error(probe.weak, probe.images)
        is_overfitting = gap > max(_MAX_RELATIVE_GAP * probe.weak, _SIGNIFICANT_ERRORS * error)
        state.overfitting_count = state.overfitting_count + 1 if is_overfitting else 0
        change = (state.overfitting_count >= _CONFIRMING_PROBE_COUNT) - (gap < -error)
        level = min(max(state.regularization_level + change, 0), len(REGULARIZATIONS) - 1)
        is_cooling_down = self.clock.progress < state.regularization_cooldown_end
        if level == state.regularization_level or is_cooling_down:
            return
        state.regularization_level = level
        state.regularization_cooldown_end = self.clock.progress + _REGULARIZATION_COOLDOWN
        eps_scale, min_lr_ratio, averaging_scale = state.regularization
        self._record(
            f"{'raised' if change > 0 else 'lowered'} the regularisation to level {level} (up to "
            f"{eps_scale:g} × eps, at least {min_lr_ratio:.0%} of the peak learning rate, "
            f"{averaging_scale:g} × the averaging horizon)",
            f"accuracy under attack was {probe.train:.0%} in training and {probe.weak:.0%} on "
            "validation images",
        )

    def _restart_eps_warmup(self) -> None:
        progress = self.clock.get_progress(self.clock.step)
        if self.state.eps_ramp or not _CONSTANT_INTERVAL[0] <= progress <= _CONSTANT_INTERVAL[1]:
            return
        self.state.eps_ramp = progress, progress + _RAMP_LENGTH
        self._record("restarted the eps warm-up", "the model predicted one class for all images")

    def _set_attack_level(self, level: int) -> None:
        state, previous_passes = self.state, self._count_passes()
        state.attack_level, state.recent_linearities = level, []
        state.cooldown_end = self.clock.progress + state.cooldown
        if self.has_time_limit:
            self.clock.scale_remaining_steps(previous_passes / self._count_passes())

    def _count_passes(self) -> int:
        return _UPDATE_PASSES + _ATTACK_STEP_PASSES * self.state.attack.step_count

    def _format_attack(self) -> str:
        step_count = self.state.attack.step_count
        return "a single step" if step_count == 1 else f"{step_count} steps"

    def _record(self, action: str, reason: str) -> None:
        self.interventions.append(
            {
                "step": self.clock.step,
                "action": action,
                "reason": reason,
                "attack_level": self.state.attack_level,
                "regularization_level": self.state.regularization_level,
            }
        )
        announce(f"Step {self.clock.step:,}: {action}, because {reason}.")


def _estimate_error(accuracy: float, sample_count: int) -> float:
    """Agresti and Coull's standard error, which is not zero at an accuracy of 0 or 1."""
    return standard_error((accuracy * sample_count + 2) / (sample_count + 4), sample_count + 4)


def _is_weaker_attack_safe(level: int, linearity: float) -> bool:
    """The shortfall of a step's gain grows in proportion to its size."""
    weaker = ATTACK_LEVELS[level - 1]
    shortfall = (1 - linearity) * weaker.step_size / ATTACK_LEVELS[level].step_size
    return 1 - shortfall > weaker.min_linearity + _RELAXATION_MARGIN


def _is_partial_collapse(probe: Reading, best: Reading | None) -> bool:
    """Robust accuracy fell significantly from the best checkpoint's, and FGSM accuracy did not."""
    if best is None or best.warming_up or probe.warming_up or not probe.routine:
        return False
    if probe.weak is None or best.weak is None:
        return False
    accuracy_drop = best.strong - probe.strong
    error = max(_estimate_error(result.strong, probe.images) for result in (best, probe))
    is_significant = accuracy_drop > _SIGNIFICANT_ERRORS * error
    return is_significant and best.weak - probe.weak < accuracy_drop / 4
