"""The training loop."""

import math
import time
from collections.abc import Callable

import torch

from phaseguard.auto import Controller
from phaseguard.progress import announce, progress_bar
from phaseguard.training.history import History
from phaseguard.training.interrupts import Interrupts
from phaseguard.training.monitor import TrainingMonitor
from phaseguard.training.step import Trainer

_STEPS_BETWEEN_GPU_READS = 32
_SECONDS_BETWEEN_MID_EPOCH_SAVES = 30
_MAX_SHARE_OF_TIME_SAVING = 0.02


def fit(
    monitor: TrainingMonitor, controller: Controller, *, save: Callable[[], None], progress: bool
) -> None:
    """Train from the trainer's step to the end, or until the loss stops being finite."""
    trainer, history = monitor.trainer, monitor.history
    clock, saver = trainer.clock, _Saver(save)
    read_every = 1 if trainer.totals.is_cpu else _STEPS_BETWEEN_GPU_READS
    with (
        # Ranks would stop at different steps, and wait for each other.
        Interrupts(enabled=trainer.run.ranks.size == 1) as interrupts,
        progress_bar("Training", clock.planned_steps, show=progress, done=clock.step) as report,
    ):
        while clock.step < clock.total_steps and not history.ended_early:
            if interrupts.pending:
                save()
                announce(f"Interrupted after step {clock.step:,}.")
                interrupts.deliver()
            output = trainer.train_step()
            observation = monitor.observe_step(output)
            controller.update_state(observation)
            epoch_ended = clock.is_epoch_end
            if clock.step % read_every and not epoch_ended:
                continue
            steps, loss, accuracy = trainer.totals.tolist()
            if not math.isfinite(loss) or (epoch_ended and not _weights_are_finite(trainer)):
                history.diverged_at = clock.step
                break
            if epoch_ended:
                trainer.end_epoch()
                row = {
                    "epoch": clock.epoch,
                    "step": clock.step,
                    "lr": trainer.lr,
                    "eps": trainer.run.eps.item(),
                    "train_loss": loss / steps,
                    "train_accuracy": accuracy / steps,
                }
                controller.update_state(monitor.observe_epoch(row))
                if clock.step == clock.total_steps:
                    monitor.select_checkpoint()
            completed = round(clock.get_progress(clock.step) * clock.planned_steps)
            report(completed, _status(trainer, history, accuracy / steps))
            saver.save_if_due(epoch_ended, must=epoch_ended and monitor.config.keeps(clock.epoch))
        save()


def _weights_are_finite(trainer: Trainer) -> bool:
    return bool(torch.stack([weight.isfinite().all() for weight in trainer.net.weights]).all())


def _status(trainer: Trainer, history: History, train_accuracy: float) -> str:
    clock = trainer.clock
    epoch = math.ceil(clock.step / clock.steps_per_epoch)
    status = f"epoch {epoch}/{clock.epochs}, train {train_accuracy:.0%}"
    for row in history.rows[-1:]:
        if row["val_clean_accuracy"] is not None:
            status += f", val {row['val_clean_accuracy']:.0%}, robust {row['val_pgd_accuracy']:.0%}"
    return status


class _Saver:
    """The clock decides only when to save, which has no effect on the weights."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._saved_at = -math.inf
        self._seconds_to_save = 0.0

    def save_if_due(self, epoch_ended: bool, must: bool) -> None:
        now = time.monotonic()
        least = 0.0 if epoch_ended else _SECONDS_BETWEEN_MID_EPOCH_SAVES
        least = max(least, self._seconds_to_save / _MAX_SHARE_OF_TIME_SAVING)
        if must or now - self._saved_at >= least:
            self._save()
            self._saved_at = time.monotonic()
            self._seconds_to_save = self._saved_at - now
