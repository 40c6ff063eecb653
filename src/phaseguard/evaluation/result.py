"""What an evaluation returns."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from scipy.special import betaincinv
from torch import Tensor

from phaseguard.threat import Threat


def interval(hits: int, samples: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a proportion."""
    low = betaincinv(hits, samples - hits + 1, 0.025) if hits else 0.0
    high = betaincinv(hits + 1, samples - hits, 0.975) if hits < samples else 1.0
    return float(low), float(high)


@dataclass(frozen=True)
class Stage:
    name: str
    attacked: int
    """Images."""
    broken: int
    passes: int
    seconds: float


@dataclass(frozen=True)
class ClassFigures:
    label: int
    samples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    threat: Threat
    attack: str
    labels: Tensor
    predictions: Tensor
    """For the clean images; -1 where the logits hold NaN."""
    robust: Tensor
    """For each image, whether it was right when clean and withstood the attack."""
    adversarial: Tensor
    """A verified adversarial image for each broken one, and the clean image for the rest."""
    stages: tuple[Stage, ...]
    reasons: tuple[str, ...]
    """Why the figure may be too high."""
    notes: tuple[str, ...] = ()

    @property
    def reliable(self) -> bool:
        return not self.reasons

    @property
    def samples(self) -> int:
        return len(self.labels)

    @property
    def correct(self) -> Tensor:
        return self.predictions == self.labels

    @property
    def clean_accuracy(self) -> float:
        return int(self.correct.sum()) / self.samples

    @property
    def robust_accuracy(self) -> float:
        return int(self.robust.sum()) / self.samples

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean over the classes, whatever their sizes."""
        return fmean(figures.clean_accuracy for figures in self.per_class)

    @property
    def balanced_robust_accuracy(self) -> float:
        return fmean(figures.robust_accuracy for figures in self.per_class)

    @property
    def clean_interval(self) -> tuple[float, float]:
        return interval(int(self.correct.sum()), self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        return interval(int(self.robust.sum()), self.samples)

    @property
    def majority_baseline(self) -> float:
        """What always answering the commonest class scores, with or without an attack."""
        return int(self.labels.bincount().max()) / self.samples

    @property
    def passes(self) -> int:
        return sum(stage.passes for stage in self.stages)

    @property
    def per_class(self) -> list[ClassFigures]:
        totals = self.labels.bincount().tolist()
        correct, robust = (
            torch.bincount(self.labels[hits], minlength=len(totals)).tolist()
            for hits in (self.correct, self.robust)
        )
        return [
            ClassFigures(label, total, correct[label] / total, robust[label] / total)
            for label, total in enumerate(totals)
            if total
        ]

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON, without any image."""
        return {
            "attack": self.attack,
            "eps": self.threat.eps,
            "norm": self.threat.norm,
            "samples": self.samples,
            "clean_accuracy": self.clean_accuracy,
            "clean_interval": list(self.clean_interval),
            "robust_accuracy": self.robust_accuracy,
            "robust_interval": list(self.robust_interval),
            "balanced_clean_accuracy": self.balanced_clean_accuracy,
            "balanced_robust_accuracy": self.balanced_robust_accuracy,
            "majority_baseline": self.majority_baseline,
            "reliable": self.reliable,
            "reasons": list(self.reasons),
            "notes": list(self.notes),
            "passes": self.passes,
            "stages": [asdict(stage) for stage in self.stages],
            "per_class": [asdict(figures) for figures in self.per_class],
        }

    def __repr__(self) -> str:
        low, high = self.robust_interval
        worst = min(figures.robust_accuracy for figures in self.per_class)
        doubts = "" if self.reliable else f"; unreliable: {' '.join(self.reasons)}"
        return (
            f"<Evaluation at {self.threat}: clean {self.clean_accuracy:.1%}, robust "
            f"{self.robust_accuracy:.1%} ({low:.1%} to {high:.1%}) of {self.samples:,}; "
            f"majority class {self.majority_baseline:.1%}, worst class {worst:.1%}{doubts}>"
        )
