"""What the runs so far say of the collapse curve, and which budget would teach the most."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import entr, expit

# The curve is logistic in the budget. Sizes are shares of the range that is searched.
_BEYOND, _MIDPOINTS = 0.25, 301
_WIDTHS = np.geomspace(1 / 200, 1 / 10, 10)
_CANDIDATES = 71
_LAPSE = 0.01
"""The chance of an outcome that the curve does not explain, so that one fluke cannot mislead."""
_MOST_JOINT_CHOICES = 6
_SURE, _DOUBT_AFTER_A_VOID_RUN, _VOID_RUNS_TO_GIVE_UP = 0.9, 0.25, 3


def _entropy(chance: np.ndarray) -> np.ndarray:
    return entr(chance) + entr(1 - chance)


@dataclass
class Posterior:
    low: float
    high: float
    outcomes: list[tuple[float, bool | None]] = field(default_factory=list)
    """Each run's budget, and whether it collapsed. None if it was neither safe nor collapsed."""

    def __post_init__(self) -> None:
        self.midpoints = np.linspace(-_BEYOND, 1 + _BEYOND, _MIDPOINTS) * self.span + self.low
        self.candidates = np.linspace(self.low, self.high, _CANDIDATES)
        self._chances = self.chance_of_collapse(self.candidates)

    @property
    def span(self) -> float:
        return self.high - self.low

    def chance_of_collapse(self, budgets: np.ndarray) -> np.ndarray:
        """For each midpoint, width and budget."""
        distance = budgets - self.midpoints[:, None, None]
        return _LAPSE + (1 - 2 * _LAPSE) * expit(distance / (_WIDTHS[:, None] * self.span))

    def weights(self) -> np.ndarray:
        """Over midpoints and widths."""
        known = [(eps, collapsed) for eps, collapsed in self.outcomes if collapsed is not None]
        chances = self.chance_of_collapse(np.array([eps for eps, _ in known]))
        logs = np.log(np.where([collapsed for _, collapsed in known], chances, 1 - chances)).sum(2)
        weights = np.exp(logs - logs.max())
        return weights / weights.sum()

    def quantiles(self, *levels: float) -> list[float]:
        marginal = self.weights().sum(1)
        return np.interp(levels, marginal.cumsum() - marginal / 2, self.midpoints).tolist()

    def interval(self) -> tuple[float, float]:
        low, high = self.quantiles(0.05, 0.95)
        return max(0.0, low), high

    def mean_curve(self) -> np.ndarray:
        """The chance of collapse at each candidate."""
        return np.einsum("mw,mwc->c", self.weights(), self._chances)

    def budgets_with(self, outcome: bool | None) -> list[float]:
        return [eps for eps, collapsed in self.outcomes if collapsed is outcome]

    def next_budgets(self, count: int) -> list[float]:
        """Each adds the most information on the midpoint, whatever the earlier ones will show."""
        chosen: list[float] = []
        futures = self.weights()[None]
        for _ in range(min(count, _MOST_JOINT_CHOICES)):
            mass = futures.sum(2)[:, :, None] + 1e-300
            collapsing = np.einsum("fmw,mwc->fmc", futures, self._chances)
            before = mass.sum(1) * _entropy(collapsing.sum(1) / mass.sum(1))
            gain = (before - (mass * _entropy(collapsing / mass)).sum(1)).sum(0)
            best = int((gain * self._usefulness()).argmax())
            chosen.append(float(self.candidates[best]))
            chance = self._chances[:, :, best]
            futures = np.concatenate([futures * chance, futures * (1 - chance)])
        return [chosen[number % len(chosen)] for number in range(count)]

    def _usefulness(self) -> np.ndarray:
        """Runs fail to learn at large budgets, so a void one counts against those above it too."""
        proven = max(self.budgets_with(True) + self.budgets_with(False), default=-np.inf)
        usefulness = np.ones(_CANDIDATES)
        for eps in self.budgets_with(None):
            near = abs(self.candidates - eps) <= self.span / 10
            usefulness[near | ((self.candidates > eps) & (eps > proven))] *= _DOUBT_AFTER_A_VOID_RUN
        return usefulness

    def is_bracketed(self) -> bool:
        """Whether both outcomes were seen, and the midpoint seems to lie in the range."""
        both = bool(self.budgets_with(True) and self.budgets_with(False))
        return both and self.low <= self.quantiles(0.5)[0] <= self.high

    def is_settled(self, tolerance: float) -> bool:
        low, high = self.interval()
        if self.is_bracketed():
            return high - low <= tolerance
        safe, void = self.budgets_with(False), self.budgets_with(None)
        if not self.budgets_with(True) and len(void) >= _VOID_RUNS_TO_GIVE_UP:
            return min(void) - max(safe, default=self.low) <= tolerance
        doubtful_low, doubtful_high = self.quantiles(1 - _SURE, _SURE)
        return doubtful_low > self.high or doubtful_high < self.low
