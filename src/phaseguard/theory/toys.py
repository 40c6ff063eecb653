"""The one-parameter models of section 3 and appendix A.2, and their phase transitions.

The data are the points ±π/2. Both models are odd in x, so the point π/2 stands for both, and a
loss is softplus of minus the logit. Methods take NumPy arrays of θ.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic
from scipy.optimize import bisect, minimize_scalar

from phaseguard.validated import NonNegative, Positive, validated

POINT = math.pi / 2
"""Also the largest budget at which the two points' balls stay apart."""
_SCAN_STEPS, _LEAST_JUMP = 200, 1e-3
_PAPER_THETAS, _PAPER_OFFSETS = 10_000, 100


def loss_of(logit: Any) -> Any:
    return np.logaddexp(0, -logit)


class Optimum(NamedTuple):
    theta: float
    loss: float


@validated
class Toy:
    theta_max: Annotated[float, pydantic.Field(gt=0, le=10_000)] = 10.0

    def logit(self, theta: Any, x: Any) -> Any:
        raise NotImplementedError

    def slope(self, theta: Any) -> Any:
        """The logit's, at the point."""
        raise NotImplementedError

    def least_logit(self, theta: Any, eps: float) -> Any:
        """Over the whole ball, exactly."""
        raise NotImplementedError

    def _flips(self) -> np.ndarray:
        """The θ at which the slope changes sign."""
        raise NotImplementedError

    def _inner_peaks(self, lower: np.ndarray, x: np.ndarray) -> np.ndarray:
        """For each stretch of θ, the first one from `lower` at which the logit at x peaks."""
        return np.full_like(lower, np.inf)

    def fgsm_point(self, theta: Any, eps: float) -> Any:
        return POINT - eps * np.sign(self.slope(theta))

    def fgsm_loss(self, theta: Any, eps: float) -> Any:
        """Eq. 3."""
        return loss_of(self.logit(theta, self.fgsm_point(theta, eps)))

    def adversarial_loss(self, theta: Any, eps: float) -> Any:
        return loss_of(self.least_logit(theta, eps))

    def fgsm_optimum(self, eps: float) -> Optimum:
        """Exact, and the least θ where several tie.

        Between two flips the attack's direction is fixed, so the best θ is at an end or a peak.
        At a flip the attack does not move at all; like any grid, this takes the one-sided limits.
        """
        flips = self._flips()
        ends = np.concatenate([[0], flips[flips < self.theta_max], [self.theta_max]])
        lower, upper = ends[:-1], ends[1:]
        x = self.fgsm_point((lower + upper) / 2, eps)
        thetas = np.stack([lower, np.minimum(self._inner_peaks(lower, x), upper), upper], 1)
        logits = self.logit(thetas, x[:, None]).ravel()
        best = np.argmax(logits >= logits.max() - 1e-15)
        return Optimum(float(thetas.ravel()[best]), float(loss_of(logits[best])))

    def adversarial_optimum(self, eps: float) -> Optimum:
        thetas = np.linspace(0, self.theta_max, round(100 * self.theta_max) + _PAPER_THETAS + 1)
        losses = self.adversarial_loss(thetas, eps)
        best = int(np.argmax(losses <= losses.min() + 1e-15))
        around = thetas[max(0, best - 1)], thetas[min(best + 1, len(thetas) - 1)]
        found = minimize_scalar(
            self.adversarial_loss, bounds=around, args=(eps,), options={"xatol": 1e-12}
        )
        refined = Optimum(float(found.x), float(found.fun))
        return min(Optimum(float(thetas[best]), float(losses[best])), refined, key=lambda o: o.loss)

    def transitions(self) -> list[float]:
        """The budgets below π/2 at which FGSM's optimum jumps, for as long as it is unique."""
        step = min(POINT, 2 * math.pi / self.theta_max) / _SCAN_STEPS
        found: list[float] = []
        eps, last = 1e-12, POINT - 1e-9
        while eps < last:
            theta, ahead = self.fgsm_optimum(eps).theta, min(eps + step, last)

            def moved(eps: float, theta: float = theta) -> float:
                return 1 if abs(self.fgsm_optimum(eps).theta - theta) > 1e-9 else -1

            if moved(ahead) < 0:
                eps = ahead
                continue
            root = bisect(moved, eps, ahead, xtol=1e-15)
            eps = root + 1e-13
            if abs(self.fgsm_optimum(eps).theta - theta) < _LEAST_JUMP:
                break  # it slides along a peak: the loss is at its floor, where many θ tie
            found.append(root)
        return found

    def on_paper_grid(self, eps: float) -> tuple[Optimum, float]:
        """Section 6.1's way: FGSM's optimum among 10,000 θ, and the worst of 100 offsets there."""
        thetas = np.linspace(0, self.theta_max, _PAPER_THETAS)
        losses = self.fgsm_loss(thetas, eps)
        best = Optimum(float(thetas[losses.argmin()]), float(losses.min()))
        offsets = np.linspace(-eps, eps, _PAPER_OFFSETS)
        return best, float(loss_of(self.logit(best.theta, POINT + offsets)).max())

    def transitions_on_paper_grid(self) -> list[float | None]:
        """Where that grid's optimum jumps, near each exact transition. None if it does not."""

        def near(exact: float) -> float | None:
            low, high = 0.98 * exact, 1.02 * exact
            halfway = sum(self.fgsm_optimum(exact + side).theta for side in (-1e-9, 1e-9)) / 2

            def side(eps: float) -> float:
                return self.on_paper_grid(eps)[0].theta - halfway

            return bisect(side, low, high, xtol=1e-10) if side(low) * side(high) < 0 else None

        return [near(exact) for exact in self.transitions()]


@validated
class SineToy(Toy):
    """f(x) = sin(θx), Eq. 2."""

    def logit(self, theta: Any, x: Any) -> Any:
        return np.sin(theta * x)

    def slope(self, theta: Any) -> Any:
        # Exactly zero at the odd θ, where the cosine would leave a rounding error.
        return theta * np.cos(theta * POINT) * (np.asarray(theta) % 2 != 1)

    def least_logit(self, theta: Any, eps: float) -> Any:
        first, last = theta * (POINT - eps), theta * (POINT + eps)
        trough = -POINT + 2 * np.pi * np.ceil((first + POINT) / (2 * np.pi))
        return np.where(trough <= last, -1.0, np.minimum(np.sin(first), np.sin(last)))

    def _flips(self) -> np.ndarray:
        return np.arange(1, self.theta_max, 2, dtype=float)

    def _inner_peaks(self, lower: np.ndarray, x: np.ndarray) -> np.ndarray:
        # For a negative x, which needs a budget above π/2, the peaks lie at the troughs of |x|.
        phase, size = np.where(x < 0, -POINT, POINT), np.maximum(abs(x), 1e-300)
        return (phase + 2 * np.pi * np.ceil((lower * size - phase) / (2 * np.pi))) / size

    def curvature(self, theta: Any) -> Any:
        """H(θ) of Eq. 4, which is half the loss's second derivative in x."""
        sin, cos = np.sin(theta * POINT), np.cos(theta * POINT)
        return theta**2 * (sin + np.exp(sin) * (sin + cos**2)) / (2 * (1 + np.exp(sin)) ** 2)

    def taylor_loss(self, theta: Any, eps: float) -> Any:
        """Eq. 14: the FGSM loss to second order in the budget."""
        logit, slope = self.logit(theta, POINT), self.slope(theta)
        first = abs(slope) / (1 + np.exp(logit))
        return loss_of(logit) + eps * first + eps**2 * np.sign(slope) ** 2 * self.curvature(theta)


@validated
class ReluToy(Toy):
    """f(x) = x + θ·g(x), Eq. 16."""

    beta: NonNegative = 5.0
    delta: Positive = 1e-10

    def non_robust(self, x: Any) -> Any:
        """g, Eq. 17."""
        kink = POINT + self.delta
        return -x + self.beta * (np.maximum(x - kink, 0) - np.maximum(-x - kink, 0))

    def logit(self, theta: Any, x: Any) -> Any:
        return x + theta * self.non_robust(x)

    def slope(self, theta: Any) -> Any:
        return 1 - theta

    def least_logit(self, theta: Any, eps: float) -> Any:
        kink = POINT + self.delta
        corners = np.clip([-np.inf, -kink, kink, np.inf], POINT - eps, POINT + eps)
        return np.min([self.logit(theta, x) for x in corners], axis=0)

    def _flips(self) -> np.ndarray:
        return np.ones(1)
