"""What a run has seen so far, and the weights that it keeps."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from phaseguard.monitoring import Reading
from phaseguard.runs import CHECKPOINTS, INITIAL
from phaseguard.runs.storage import snapshot

_COLUMNS = {
    "val_clean_accuracy": "clean",
    "val_fgsm_accuracy": "weak",
    "val_pgd_accuracy": "strong",
    "val_balanced_accuracy": "balanced",
    "val_constant": "constant",
}
MERITS = {
    "robust": "val_pgd_accuracy",
    "balanced": "val_balanced_accuracy",
    "clean": "val_clean_accuracy",
}


def row_of(reading: Reading | None) -> dict[str, Any]:
    return {column: reading and getattr(reading, name) for column, name in _COLUMNS.items()}


def merit(row: dict[str, Any], select_by: str) -> tuple[float, ...]:
    if row["val_clean_accuracy"] is None:  # with the monitor off, the latest is the best
        return (row["epoch"],)
    # On imbalanced data, always answering one class can be the most robust of all.
    return not row["val_constant"], row[MERITS[select_by]], row["val_clean_accuracy"]


@dataclass
class History:
    weights: dict[str, dict[str, Tensor]]
    """The best weights, and as "final" those of the latest sound epoch."""
    epochs: dict[str, int]
    rows: list[dict[str, Any]] = field(default_factory=list)
    best_row: dict[str, Any] = field(default_factory=dict)
    interventions: list[dict[str, Any]] = field(default_factory=list)
    diverged_at: int | None = None
    stopped_at: int | None = None
    ends_on_best: bool = False
    """Whether the controller rolled back after the last epoch."""

    @classmethod
    def starting_from(cls, model: nn.Module, keep_initial: bool = False) -> "History":
        names = (INITIAL, *CHECKPOINTS) if keep_initial else CHECKPOINTS
        return cls(dict.fromkeys(names, snapshot(model.state_dict())), dict.fromkeys(names, 0))

    @property
    def ended_early(self) -> bool:
        return self.diverged_at is not None or self.stopped_at is not None

    def record(self, row: dict[str, Any], model: nn.Module, select_by: str) -> None:
        """Add an epoch. It becomes the best only by beating every earlier one on validation."""
        self.weights["final"], self.epochs["final"] = snapshot(model.state_dict()), row["epoch"]
        self.rows.append(row)
        if not self.best_row or merit(row, select_by) > merit(self.best_row, select_by):
            self.prefer_final()

    def discard_final(self) -> None:
        self.weights["final"], self.epochs["final"] = self.weights["best"], self.epochs["best"]

    def prefer_final(self) -> None:
        self.weights["best"], self.epochs["best"] = self.weights["final"], self.epochs["final"]
        self.best_row = self.rows[-1]
