"""A run's position in its schedules."""

import math
from dataclasses import dataclass, field


@dataclass
class TrainingProgress:
    """Parts read it as `self.run.clock`. It counts steps, and never reads the time."""

    total_steps: int
    """It need not be a whole number of epochs."""
    steps_per_epoch: int
    step: int = 0
    """Weight updates made so far."""
    planned_steps: int = field(init=False)
    """`total_steps` before any rescaling."""
    _anchor_step: int = field(default=0, init=False)
    _anchor_progress: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        self.planned_steps = self.total_steps

    @property
    def epochs(self) -> int:
        """The epoch count, a final partial epoch included."""
        return math.ceil(self.total_steps / self.steps_per_epoch)

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self.epochs if self.step == self.total_steps else self.step // self.steps_per_epoch

    @property
    def is_epoch_end(self) -> bool:
        return self.step % self.steps_per_epoch == 0 or self.step == self.total_steps

    @property
    def progress(self) -> float:
        """The fraction of the run that is complete after this step. Schedules read this."""
        return self.get_progress(self.step + 1)

    def get_progress(self, step: int) -> float:
        """The fraction of the run that is complete after `step` updates."""
        fraction = (step - self._anchor_step) / (self.total_steps - self._anchor_step)
        return self._anchor_progress + (1 - self._anchor_progress) * fraction

    def reached(self, run_fraction: float) -> bool:
        """Whether the fraction `run_fraction` of the run was complete before this step."""
        fraction = (run_fraction - self._anchor_progress) / (1 - self._anchor_progress)
        step_count = self.total_steps - self._anchor_step
        return self.step - self._anchor_step >= round(fraction * step_count)

    def scale_remaining_steps(self, factor: float) -> None:
        """Change the number of remaining steps. `progress` stays continuous and still ends at 1."""
        if self.step < self.total_steps:
            self._anchor_progress, self._anchor_step = self.get_progress(self.step), self.step
            self.total_steps = self.step + max(1, round(factor * (self.total_steps - self.step)))

    def state_dict(self) -> dict[str, float]:
        return {
            "total_steps": self.total_steps,
            "anchor_step": self._anchor_step,
            "anchor_progress": self._anchor_progress,
        }

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.total_steps, self._anchor_step = int(state["total_steps"]), int(state["anchor_step"])
        self._anchor_progress = state["anchor_progress"]
