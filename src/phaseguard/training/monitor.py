"""The monitor as the training loop uses it: signals, probes and checkpoint selection."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from phaseguard.accel import Net
from phaseguard.data import Split
from phaseguard.memory import usual_batch_size
from phaseguard.methods import NoAttack
from phaseguard.monitoring import CollapseRule, Course, Reading
from phaseguard.monitoring import watch as budget
from phaseguard.monitoring.observation import Observation
from phaseguard.monitoring.probe import Prober, most_passes
from phaseguard.monitoring.rules import standard_error
from phaseguard.monitoring.verdict import collapse_verdict
from phaseguard.monitoring.watch import Watch
from phaseguard.progress import announce
from phaseguard.training.config import TrainConfig
from phaseguard.training.history import MERITS, History, merit, row_of
from phaseguard.training.step import StepOutput, Trainer

_WINDOWS_IN_A_RUN, _WINDOW_STEPS = 100, (4, 16)


class TrainingMonitor:
    def __init__(self, trainer: Trainer, history: History, val: Split, config: TrainConfig) -> None:
        self.trainer, self.history, self.config = trainer, history, config
        run, clock = trainer.run, trainer.clock
        self._min_eps_fraction = 1.0
        """Over this epoch's steps."""
        self.window = min(
            max(clock.total_steps // _WINDOWS_IN_A_RUN, _WINDOW_STEPS[0]), _WINDOW_STEPS[1]
        )
        single_step_epoch = (
            budget.SINGLE_STEP_PASSES * run.batches.whole_size * run.batches.per_epoch
        )
        allowance = budget.SHARE_OF_PASSES * single_step_epoch
        affordable = int(budget.ROUTINE_SHARE * allowance / most_passes())
        usual = max(affordable, budget.LEAST_ROUTINE_IMAGES)
        # A subset would hold few images of a rare class, or none.
        images = config.probe_size or (
            len(val) if trainer.method.select_by == "balanced" else usual
        )
        size = run.batches.whole_size
        size = min(2 * size, max(size, usual_batch_size(val.image_shape)))
        prober = Prober(config.threat(), config.seed, size)
        self.watch = watch = Watch(val, prober, images, CollapseRule(), run.ranks)
        allowance = max(allowance, watch.routine_passes / budget.ROUTINE_SHARE)
        # The play-off is paid for first, from at most half of the purse.
        purse = (allowance - watch.routine_passes) * clock.epochs
        self.play_off_images = min(len(watch.spare), int(purse / 4 / most_passes()))
        watch.purse = purse - 2 * self.play_off_images * most_passes()

    def course(self) -> Course:
        attacked = not isinstance(self.trainer.method.perturbation, NoAttack)
        return self.watch.course(attacked=attacked, diverged_at=self.history.diverged_at)

    def observe_step(self, output: StepOutput) -> Observation:
        """Add the step's signals on the device, and read them at the end of a window."""
        trainer, watch, step = self.trainer, self.watch, self.trainer.clock.step
        eps_fraction = trainer.run.eps_fraction
        self._min_eps_fraction = min(self._min_eps_fraction, eps_fraction)
        if output.signal_terms is not None:
            watch.add_signal_terms(output.signal_terms)
        probe_count = len(watch.readings)
        if step % self.window or not watch.close_window(
            step, lambda: _eager(trainer.net), eps_fraction < 1
        ):
            return Observation()
        has_probe = len(watch.readings) > probe_count
        observation = self._assess_latest_probe() if has_probe else Observation()
        return replace(observation, signals=watch.windows[-1], eps_fraction=eps_fraction)

    def observe_epoch(self, row: dict[str, Any]) -> Observation:
        """Probe the reported weights, and add `row` to the history with the results."""
        trainer, clock, reading = self.trainer, self.trainer.clock, None
        if self.config.monitor:
            context = {"train": row["train_accuracy"], "warming_up": trainer.run.eps_fraction < 1}
            reading = self.watch.take_reading(_eager(trainer.run.reported), clock.step, **context)
        first = (clock.epoch - 1) * clock.steps_per_epoch
        windows = [vars(window) for window in self.watch.windows if window.step > first]
        for name in ("realised", "abnormal", "agreement"):
            values = [window[name] for window in windows if window[name] is not None]
            row[name] = fmean(values) if values else None
        row |= row_of(reading) | {"passes": trainer.net.meter.passes}
        self.history.record(row, trainer.run.reported.model, trainer.method.select_by)
        eps_fraction, self._min_eps_fraction = self._min_eps_fraction, 1.0
        if reading is None:
            return Observation()
        return replace(self._assess_latest_probe(), eps_fraction=eps_fraction)

    def restore_best_weights(self) -> None:
        self.trainer.restart_from(self.history.weights["best"])
        self.history.ends_on_best = self.history.epochs["final"] == self.trainer.clock.epochs

    def _assess_latest_probe(self) -> Observation:
        course, history = self.course(), self.history
        is_collapsed = course.flags()[-1]
        clock = self.trainer.clock
        is_running = clock.step < clock.total_steps
        if is_collapsed and is_running and not self.trainer.method.has_controller:
            collapse = course.collapse()
            if len(collapse) == 1:
                evidence = collapse_verdict(course, collapse[0], "FGSM", course.chance).evidence
                announce(f"Catastrophic overfitting at step {collapse[0].step:,}. {evidence}")
            if self.config.stop_on_collapse and _is_past_recovery(collapse):
                history.stopped_at = clock.step
        best_step = history.best_row.get("step")
        best_probe = next((probe for probe in course.series if probe.step == best_step), None)
        return Observation(None, course.readings[-1], is_collapsed, best_probe)

    def select_checkpoint(self) -> None:
        """The best of many noisy readings is flattered, so it meets the last on fresh images."""
        history, watch = self.history, self.watch
        if history.ends_on_best or history.epochs["best"] == history.epochs["final"]:
            return
        select_by = self.trainer.method.select_by
        if self.trainer.method.has_controller and self._is_final_within_noise(MERITS[select_by]):
            history.prefer_final()
            return
        if not self.play_off_images:
            return
        fresh, rows = watch.spare.at_most(self.play_off_images), {}
        for which in ("best", "final"):
            net = self._net_with(which)
            row = history.best_row if which == "best" else history.rows[-1]
            again = row_of(watch.read(net, fresh, 0))
            rows[which] = row | {
                name: row[name] * len(watch.probed) + again[name] * len(fresh)
                for name in (MERITS[select_by], "val_clean_accuracy")
            }
        if merit(rows["final"], select_by) > merit(rows["best"], select_by):
            history.prefer_final()

    def _is_final_within_noise(self, column: str) -> bool:
        """Under a controller the last weights are the best as a rule, so a tie goes to them."""
        best, final = self.history.best_row, self.history.rows[-1]
        error = standard_error(best[column], len(self.watch.probed))
        return not final["val_constant"] and best[column] - final[column] <= error

    def _net_with(self, which: str) -> Net:
        net = _eager(self.trainer.run.reported.adopt(self.trainer.net.model))
        net.model.load_state_dict(self.history.weights[which])
        return net

    def measure_best_again(self) -> None:
        """For a best checkpoint that an earlier format chose by another attack."""
        if self.history.rows:
            reading = self.watch.read(self._net_with("best"), self.watch.probed, 0)
            self.history.best_row = row_of(reading)

    def record(self) -> dict[str, Any]:
        return self.watch.record() | {"interventions": self.history.interventions}

    def state_dict(self) -> dict[str, Any]:
        return {"watch": self.watch.state_dict(), "min_eps_fraction": self._min_eps_fraction}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.load_state_dict(state["watch"])
        self._min_eps_fraction = state.get("min_eps_fraction", 1.0)


def _eager(net: Net) -> Net:
    """A probe is too little work to repay compiling for eval mode."""
    return replace(net, compiled=False)


def _is_past_recovery(collapse: list[Reading]) -> bool:
    """Two epochs in a row with next to no robustness left. Milder collapses often heal."""
    routine = [reading for reading in collapse if reading.routine][-2:]
    return len(routine) == 2 and all(each.strong < (each.weak or 0) / 8 for each in routine)
