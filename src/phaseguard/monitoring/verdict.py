"""What happened in a run: from its readings alone, or with its closing evaluation."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from phaseguard.evaluation import Evaluation
from phaseguard.monitoring.probe import Reading, is_constant
from phaseguard.monitoring.rules import (
    LEAST_DECAY,
    CollapseRule,
    Decay,
    decay,
    share_interval,
    tells_classes_apart,
)

Kind = Literal[
    "healthy",
    "catastrophic-overfitting",
    "robust-overfitting",
    "constant-predictor",
    "diverged",
    "undetermined",
]

_Z_95 = 1.96
_USE_BEST = "Use the best checkpoint."
_NEITHER = "Neither catastrophic nor robust overfitting was seen."


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    evidence: str
    advice: str = ""
    onset: int | None = None
    """The step at which it began, if that is known."""
    next_step: str = ""
    """A command or a line of Python to paste."""

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"verdict": fields.pop("kind"), **fields}


@dataclass(frozen=True)
class Course:
    """What was seen while a model trained."""

    readings: Sequence[Reading] = ()
    chance: float = 0.0
    """What always answering the commonest class scores."""
    turns: Sequence[int] = ()
    """The steps at which the free signals turned."""
    diverged_at: int | None = None
    attacked: bool = True
    """Whether training used an attack at all."""
    rule: CollapseRule = field(default_factory=CollapseRule)
    unit: str = "step"
    weak_attack: str = "FGSM"

    @classmethod
    def from_record(cls, stored: dict[str, Any], **more: Any) -> Self:
        """From what a run folder keeps of its monitor."""
        readings = [Reading(**each) for each in stored["readings"]]
        return cls(readings, stored["chance"], [each["step"] for each in stored["turns"]], **more)

    @property
    def series(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.routine]

    def flags(self) -> list[bool]:
        return [self.attacked and flag for flag in self.rule.flags(self.readings, self.chance)]

    def collapse(self) -> list[Reading]:
        """The readings that show the collapse that the run is in, if it is in one."""
        found: list[Reading] = []
        for reading, collapsed in zip(self.readings, self.flags(), strict=True):
            if collapsed:
                found.append(reading)
            elif reading.routine:  # a check on few images can confirm, but cannot clear
                found = []
        return found

    def onset(self) -> int | None:
        """The first sign of that collapse after the last sound reading."""
        if not (collapse := self.collapse()):
            return None
        seen = collapse[0].step
        sound = max((each.step for each in self.series if each.step < seen), default=-1)
        return min([seen, *(step for step in self.turns if sound < step < seen)])


@dataclass(frozen=True)
class Closing:
    """The evaluator's figures, which have the last word."""

    final: Evaluation
    weak: float
    """The final model's accuracy under the weak attack, on the same images."""
    weak_attack: str = "FGSM"
    best: Evaluation | None = None
    best_step: int = 0

    def reading(self, course: Course) -> Reading:
        final = self.final
        constant = is_constant(final.predictions, final.labels)
        train = course.series[-1].train if course.series else None
        figures = final.robust_accuracy, self.weak, final.clean_accuracy
        return Reading(0, final.samples, *figures, train=train, constant=constant)


def judge(course: Course, closing: Closing | None = None) -> Verdict:
    if course.diverged_at is not None:
        return Verdict(
            "diverged",
            f"The loss or the weights were no longer finite at {course.unit} "
            f"{course.diverged_at:,}.",
            "Lower the learning rate, or set max_gradient_norm.",
            course.diverged_at,
        )
    if closing is None and not course.series:
        return Verdict("undetermined", "Nothing has been measured yet.")
    now = closing.reading(course) if closing else course.series[-1]
    verdict = (
        _constant(course, now)
        or (_collapsed_at_close(course, now, closing) if closing else _collapsed(course))
        or (_decayed_at_close(course, closing) if closing else _decayed(course))
        or _undetermined(course, now, closing)
    )
    return verdict or Verdict("healthy", _NEITHER + _passing_collapse(course))


def _constant(course: Course, now: Reading) -> Verdict | None:
    if not now.constant:
        return None
    onset = None
    for reading in course.series:
        onset = (reading.step if onset is None else onset) if reading.constant else None
    return Verdict(
        "constant-predictor",
        f"The model gives the same answer for nearly every image, which scores {now.strong:.0%} "
        "with or without an attack.",
        "Warm the budget up, or lower it.",
        onset,
    )


def collapse_verdict(
    course: Course, now: Reading, attack: str, chance: float, more: str = ""
) -> Verdict:
    weak = course.rule.weak_accuracy(now, chance)
    attack = attack if weak == now.weak else "attack in training"
    return Verdict(
        "catastrophic-overfitting",
        f"The model scores {weak:.0%} under {attack}, but its robust accuracy is "
        f"{now.strong:.0%}.{more}",
        "It has learnt to beat the weak attack alone. Train against a stronger one.",
        course.onset(),
    )


def _collapsed(course: Course) -> Verdict | None:
    collapse = course.collapse()
    return (
        collapse_verdict(course, collapse[-1], course.weak_attack, course.chance)
        if collapse
        else None
    )


def _collapsed_at_close(course: Course, now: Reading, closing: Closing) -> Verdict | None:
    peak = closing.best.robust_accuracy if closing.best else 0
    chance = closing.final.majority_baseline
    if not (course.attacked and course.rule.holds(now, chance, peak, by="evaluation")):
        return None
    missed = course.readings and not course.collapse()
    more = " The short probes during training did not show it." if missed else ""
    return collapse_verdict(course, now, closing.weak_attack, chance, more)


def _decayed(course: Course) -> Verdict | None:
    found = decay([reading for reading in course.series if not reading.warming_up])
    return found and _explain_decay(course, found)


def _decayed_at_close(course: Course, closing: Closing) -> Verdict | None:
    best, final = closing.best, closing.final
    top = next((each for each in course.series if each.step == closing.best_step), None)
    if best is None or top is None:
        return None
    # Both checkpoints saw the same images, so only those on which they differ carry noise.
    error = math.sqrt(int((best.robust ^ final.robust).sum())) / final.samples
    found = Decay(top, best.robust_accuracy, final.robust_accuracy, error)
    real = found.peak - found.last > max(2.5 * error, LEAST_DECAY)
    return _explain_decay(course, found) if real else None


def _explain_decay(course: Course, found: Decay) -> Verdict | None:
    if not course.attacked:
        return None
    then, now, fall = found.top, course.series[-1], found.peak - found.last
    low, high = (100 * (fall + sign * _Z_95 * found.error) for sign in (-1, 1))
    evidence = (
        f"Robust accuracy fell from {found.peak:.1%} at {course.unit} {then.step:,} to "
        f"{found.last:.1%}, by {100 * fall:.1f} points (95% interval {low:.1f} to {high:.1f})"
    )
    doubt = None
    if then.weak is None or now.weak is None:
        if found.last < found.peak / 2:
            doubt = "; only the accuracy under the training attack can tell a collapse from that"
    elif then.weak - now.weak < fall / 4:  # robust overfitting costs under weak attacks too
        doubt = ", while FGSM accuracy held, which may be the start of a collapse"
    if doubt is None and then.train is not None and now.train is not None:
        if now.train <= then.train:
            doubt = ", and training accuracy did not rise, so the run may be unstable"
        else:
            evidence += f", while training accuracy rose from {then.train:.0%} to {now.train:.0%}"
    verdict = Verdict("robust-overfitting", f"{evidence}{doubt or ''}.", _USE_BEST, then.step)
    return replace(verdict, kind="undetermined") if doubt else verdict


def _undetermined(course: Course, now: Reading, closing: Closing | None) -> Verdict | None:
    if closing and not closing.final.reliable:
        return Verdict("undetermined", " ".join(closing.final.reasons))
    chance = closing.final.majority_baseline if closing else course.chance
    learnt = closing is not None and tells_classes_apart(closing.final.to_dict())
    if not learnt and now.clean is not None and share_interval(now.clean, now.images)[0] <= chance:
        return Verdict(
            "undetermined",
            f"Clean accuracy, {now.clean:.0%} of {now.images:,} images, is not clearly above the "
            f"{chance:.0%} of always answering one class.",
            "Train for longer, or test on more images.",
        )
    if course.attacked and now.strong < chance / 4:
        return Verdict(
            "undetermined",
            f"The model has next to no robustness: {now.strong:.1%}, where always answering one "
            f"class scores {chance:.0%}. It does not beat the weak attack either.",
            "If it was trained with an attack, train for longer or lower the budget.",
        )
    return None


def _passing_collapse(course: Course) -> str:
    seen = [each.step for each, flag in zip(course.readings, course.flags(), strict=True) if flag]
    if not seen:
        return ""
    return f" A probe showed a collapse at {course.unit} {seen[0]:,}, but the final model does not."
