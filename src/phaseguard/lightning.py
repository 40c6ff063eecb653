"""The monitor as a Lightning callback."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from phaseguard.errors import InputError
from phaseguard.monitoring import Monitor, Reading, Verdict
from phaseguard.plugins import import_extra
from phaseguard.progress import announce

if TYPE_CHECKING:
    import lightning
else:
    lightning = import_extra("lightning", "The Lightning callback")


class MonitorCallback(lightning.Callback):
    """Takes `Monitor`'s arguments after the model. The module's `forward` must give logits.

    `training_step` may return the attack's tensors, as a dict of `Monitor.step`'s keywords, under
    the key "attack" beside "loss".
    """

    def __init__(self, x_val: Any, y_val: Any, eps: float | str, **options: Any) -> None:
        self._arguments, self._options = (x_val, y_val, eps), options
        self._monitor: Monitor | None = None
        self._global_step = 0

    @property
    def monitor(self) -> Monitor:
        if self._monitor is None:
            raise InputError("The callback has no monitor until Trainer.fit has begun.")
        return self._monitor

    @property
    def verdict(self) -> Verdict:
        return self.monitor.verdict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._monitor is None:
            self._monitor = Monitor(pl_module, *self._arguments, **self._options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._global_step:  # gradients are still being accumulated
            return
        self._global_step = trainer.global_step
        attack = outputs.get("attack", {}) if isinstance(outputs, Mapping) else {}
        if reading := self.monitor.step(**attack):
            self._log(trainer, reading)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        monitor = self.monitor
        if not any(each.routine and each.step == monitor.steps for each in monitor.readings):
            self._log(trainer, monitor.probe())
        if trainer.is_global_zero:
            announce(f"Verdict: {self.verdict.kind}. {self.verdict.evidence}")

    def _log(self, trainer: Any, reading: Reading) -> None:
        figures = {"clean": reading.clean, "fgsm": reading.weak, "robust": reading.strong}
        metrics = {f"phaseguard/{name}": value for name, value in figures.items()}
        for logger in trainer.loggers if reading.routine else ():
            logger.log_metrics(metrics, trainer.global_step)

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.state_dict() if self._monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._monitor and state_dict:
            self._monitor.load_state_dict(state_dict)
