"""Writing a run's progress to its folder."""

from types import TracebackType
from typing import Any, Self

from phaseguard.plugins import import_extra
from phaseguard.runs import RunFolder
from phaseguard.training.config import TrainConfig
from phaseguard.training.monitor import TrainingMonitor


class Journal:
    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        self.unsaved_config: dict[str, Any] | None = None
        """Written with the first save, so that a run that fails at once leaves the folder free."""
        self._folder, self._config = folder, config
        self._saved_best = self._logged_rows = 0
        self._board: Any = None
        if config.tensorboard:
            import_extra("tensorboard", "TensorBoard logging")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._board:
            self._board.close()

    def save(self, monitor: TrainingMonitor) -> None:
        folder, history, trainer = self._folder, monitor.history, monitor.trainer
        if self.unsaved_config:
            folder.write_config(self.unsaved_config)
            self.unsaved_config = None
        # Before the state, which would otherwise promise a checkpoint that a kill has lost.
        epoch = history.epochs["final"]
        if epoch and self._config.keeps(epoch) and epoch not in folder.kept_epochs():
            folder.write_weights(epoch, history.weights["final"])
        parts = {"trainer": trainer.state_dict(), "oversight": monitor.state_dict()}
        folder.write_state({**parts, "history": vars(history)})
        folder.write_metrics(history.rows)
        folder.write_optional("monitor", monitor.record())
        if history.epochs["best"] != self._saved_best:
            folder.write_weights("best", history.weights["best"])
            self._saved_best = history.epochs["best"]
        if self._config.tensorboard:
            self._log(history.rows)

    def _log(self, rows: list[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run logs every epoch anew, and `purge_step` hides the earlier copies.
        self._board = self._board or SummaryWriter(self._folder.path / "tensorboard", purge_step=0)
        for row in rows[self._logged_rows :]:
            for name, value in row.items():
                if name != "step" and value is not None:
                    self._board.add_scalar(name, value, row["step"])
        self._board.flush()
        self._logged_rows = len(rows)
