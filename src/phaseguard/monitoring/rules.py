"""When figures amount to catastrophic or robust overfitting."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from phaseguard.errors import InputError
from phaseguard.evaluation.result import interval
from phaseguard.monitoring.probe import Reading
from phaseguard.validated import Share, validated

LEAST_DECAY = 0.01
_LEAST_READINGS_TO_SMOOTH = 6
_CLEAR_GAP = 0.1
# FGSM overrates sound models too, by up to 25 points on MNIST and by nearly half at 16/255 on
# CIFAR-10. A short attack finds less of a gap than the evaluator, so its bar is lower.
_WIDE_GAP = {"evaluation": 0.3, "probe": 0.22}
_MOST_SURVIVING = {"evaluation": 0.5, "probe": 0.55}
_SLACK_FOR_NOISE = 1.4


def standard_error(accuracy: float, images: int) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / images)


def share_interval(share: float, images: float) -> tuple[float, float]:
    return interval(round(share * round(images)), round(images))


def tells_classes_apart(evaluation: Mapping[str, Any]) -> bool:
    """On imbalanced data, a model that attends to the rare classes can score below a constant."""
    classes = evaluation["per_class"]
    return sum(share_interval(each["clean_accuracy"], each["samples"])[0] for each in classes) > 1


@validated
class CollapseRule:
    """With `beta` and `eta`, Definition 2.1 of the CO paper; without, a rule for real runs."""

    beta: Share | None = None
    eta: Share | None = None

    def __post_init__(self) -> None:
        if (self.beta is None) != (self.eta is None):
            raise InputError("Give both beta and eta, or neither.")

    @property
    def is_definition(self) -> bool:
        return self.beta is not None

    def weak_accuracy(self, now: Reading, chance: float) -> float | None:
        """A model can learn to beat its attack only in train mode, through BatchNorm, and then
        fail FGSM in eval mode. With no robustness left, training accuracy gives that away."""
        if self.is_definition or now.weak is None or now.train is None or now.clean is None:
            return now.weak
        beaten = now.strong < chance / 10 and now.train > now.clean / 2 > now.weak
        return now.train if beaten else now.weak

    def holds(self, now: Reading, chance: float, peak: float = 0, by: str = "probe") -> bool:
        """`peak` is the run's highest robust accuracy so far; `by` says what measured `strong`."""
        weak, strong = self.weak_accuracy(now, chance), now.strong
        if weak is None or now.constant:
            return False
        if self.beta is not None and self.eta is not None:
            return weak >= 1 - self.beta - 1e-12 and strong <= self.eta
        if weak <= strong:
            return False
        # Each figure must pass its bar, and its interval a slightly lower one.
        least_gap = share_interval(weak - strong, now.images)[0]
        if weak - strong >= _WIDE_GAP[by] and least_gap > _WIDE_GAP[by] / _SLACK_FOR_NOISE:
            return True
        most = _MOST_SURVIVING[by]
        surviving = share_interval(strong / weak, max(1, weak * now.images))[1]
        if strong / weak > most or surviving > most * _SLACK_FOR_NOISE:
            return False
        fell = peak > chance and share_interval(strong, now.images)[1] < peak / 2 < weak
        # Early on, a model that has yet to learn any robustness also has a gap.
        learnt = by == "evaluation" or now.clean is None or weak > now.clean / 2
        beats_chance = share_interval(weak, now.images)[0] > chance
        return fell or (learnt and beats_chance and least_gap > _CLEAR_GAP)

    def flags(self, readings: Sequence[Reading], chance: float) -> list[bool]:
        """For each reading, whether it shows a collapse."""
        peak, found = 0.0, []
        for reading in readings:
            found.append(not reading.warming_up and self.holds(reading, chance, peak))
            if reading.routine and not reading.constant:
                peak = max(peak, reading.strong)
        return found


class Decay(NamedTuple):
    top: Reading
    peak: float
    last: float
    error: float
    """The standard error of `peak - last`."""


def decay(series: Sequence[Reading]) -> Decay | None:
    """A fall of smoothed robust accuracy from its peak that the curve's noise does not explain."""
    if not series:
        return None
    values, few = [reading.strong for reading in series], len(series) < _LEAST_READINGS_TO_SMOOTH
    width = 1 if few else max(2, round(len(values) / 20))
    means = [fmean(values[first : first + width]) for first in range(len(values) - width + 1)]
    first = means.index(max(means))
    # Second differences cancel the trend; of normal noise their median size is 1.65 deviations.
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    sampling = standard_error(means[first], series[-1].images)
    # Readings share their images, so much of the sampling noise is common to both ends.
    error = sampling if few else max(median(bends) / 1.65 * math.sqrt(2 / width), sampling / 2)
    if means[first] - means[-1] <= max(LEAST_DECAY, 4 * error):
        return None
    top = max(series[first : first + width], key=lambda reading: reading.strong)
    return Decay(top, means[first], means[-1], error)
