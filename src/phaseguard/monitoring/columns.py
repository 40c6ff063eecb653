"""From the rows of a log to readings: which column is what, and in which unit."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from phaseguard.errors import InputError, unknown
from phaseguard.monitoring.logs import Rows, groups_thousands, number
from phaseguard.monitoring.probe import Reading
from phaseguard.monitoring.rules import CollapseRule
from phaseguard.monitoring.verdict import Course

ROLES = ("step", "strong", "weak", "clean", "train", "loss")
Scale = Literal["percent", "fraction", "mixed"]

_STEP = {"step", "steps", "iter", "iteration", "iterations"}
_STRONG = {"pgd", "robust", "rob", "adv", "adversarial", "aa", "autoattack", "apgd", "cw", "strong"}
_WEAK = {"fgsm", "weak"}
_CLEAN = {"clean", "natural", "nat", "std", "standard"}
_ACCURACY = {"acc", "accuracy", "err", "error", "top"}
_TRAIN = {"train", "training", "tr"}
_OTHER = {
    "time",
    "lr",
    "rate",
    "eps",
    "epsilon",
    "alpha",
    "norm",
    "size",
    "best",
    "gap",
    "constant",
}
_MEANING = {"strong": "accuracy under a strong attack", "weak": "accuracy under the weak attack"}


def _words(column: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", column).lower()))


def names_an_attack(column: str) -> bool:
    return bool(_words(column) & (_STRONG | _WEAK))


def _role(column: str) -> str | None:
    words = _words(column)
    if words & _OTHER:
        return None
    if "loss" in words:
        return "loss" if words & _TRAIN or words <= {"loss", "step", "epoch"} else None
    if not words & _ACCURACY and words & _STEP and words & (_STRONG | _WEAK):
        return None  # the attack's steps
    if words & _TRAIN:
        return "train" if words & (_ACCURACY | _STRONG | _WEAK) and not words & _CLEAN else None
    for role, marks in (("weak", _WEAK), ("strong", _STRONG), ("clean", _CLEAN | _ACCURACY)):
        if words & marks:
            return role
    return (
        "step"
        if words & (_STEP | {"epoch"}) and words <= {*_STEP, "epoch", "global", "trainer"}
        else None
    )


def choose_columns(names: list[str], given: Mapping[str, str]) -> dict[str, str]:
    chosen = {}
    for role in ROLES:
        if role in given:
            same = [name for name in names if name.casefold() == given[role].strip().casefold()]
            if not same:
                raise unknown("column", given[role], names)
            chosen[role] = given[role] if given[role] in same else same[0]
    for role in (role for role in ROLES if role not in given):
        found = [name for name in names if _role(name) == role and name not in chosen.values()]
        if role == "step":  # several measurements may share an epoch
            found = [name for name in found if _words(name) & _STEP] or found
        if len(found) > 1 and role in ("step", "strong", "weak"):
            raise InputError(
                f"Any of the columns {', '.join(map(repr, found))} could be the "
                f"{_MEANING.get(role, role)}. Choose with --column {role}=NAME."
            )
        if len(found) == 1:  # the others only add detail, so they are left out when in doubt
            chosen[role] = found[0]
    if "strong" not in chosen:
        raise InputError(
            f"None of the columns {', '.join(map(repr, names[:30]))} looks like "
            f"{_MEANING['strong']} on held-out data. Name it with --column strong=NAME."
        )
    return chosen


def course_of(
    rows: Rows,
    given: Mapping[str, str],
    *,
    scale: Scale | None,
    images: int,
    chance: float,
    rule: CollapseRule,
) -> tuple[Course, dict[str, str]]:
    """The course of the run, and the column that was read for each role."""
    columns = choose_columns(list(dict.fromkeys(name for _, row in rows for name in row)), given)
    by_step, diverged_at = _by_step(rows, columns)
    accuracies = [role for role in columns if role not in ("step", "loss")]
    divisors = _divisors(rows, {role: columns[role] for role in accuracies}, by_step, scale)
    readings, train = [], None
    for step, values in sorted(by_step.items()):
        shares: dict[str, Any] = {}
        for role in set(accuracies) & set(values):
            share = values[role] / divisors[role]
            if not 0 <= share <= 1:
                raise InputError(
                    f"{values[role]:g} in the column {columns[role]!r} is no accuracy."
                )
            shares[role] = 1 - share if _words(columns[role]) & {"err", "error"} else share
        train = shares.pop("train", train)
        if "strong" in shares:
            readings.append(
                Reading(round(step), images, train=train, constant=_is_flat(shares), **shares)
            )
    if not readings and diverged_at is None:
        raise InputError(f"The column {columns['strong']!r} holds no numbers.")
    unit = (
        "row" if "step" not in columns else "step" if _words(columns["step"]) & _STEP else "epoch"
    )
    return Course(readings, chance, diverged_at=diverged_at, rule=rule, unit=unit), columns


def _is_flat(shares: dict[str, float]) -> bool:
    """A log has no predictions, but only a constant scores the same low figure under attack."""
    clean = shares.get("clean")
    return clean is not None and 0 < clean <= 0.6 and abs(clean - shares["strong"]) <= clean / 100


def _by_step(
    rows: Rows, columns: dict[str, str]
) -> tuple[dict[float, dict[str, float]], int | None]:
    """Loggers such as Lightning's spread one step over several rows."""
    merged: dict[float, dict[str, float]] = {}
    finite: dict[str, dict[float, bool]] = {"loss": {}, "strong": {}}
    grouped = groups_thousands(row.get(columns.get("step", "")) for _, row in rows)
    for place, (line, row) in enumerate(rows, 1):
        values = {
            role: value
            for role, name in columns.items()
            if (value := number(row.get(name), line, name, grouped=grouped and role == "step"))
            is not None
        }
        step = values.pop("step", None if "step" in columns else place)
        if step is None or not math.isfinite(step):
            if any(map(math.isfinite, values.values())):
                raise InputError(f"Line {line} has figures but nothing under {columns['step']!r}.")
            continue
        for role in finite.keys() & values.keys():
            finite[role][step] = math.isfinite(values[role])
        values.pop("loss", None)
        known = merged.setdefault(step, {})
        for role, value in values.items():
            if math.isfinite(value) and known.setdefault(role, value) != value and role != "train":
                raise InputError(
                    f"Line {line} gives {columns[role]!r} a second value for {columns['step']} "
                    f"{step:g}. If the log holds several runs or a restart, keep one."
                )
    lost = [step for step in map(_lost_from, finite.values()) if step is not None]
    return merged, min(lost, default=None)


def _lost_from(finite: dict[float, bool]) -> int | None:
    """Where a column turns to NaN for good. If a number follows a NaN, NaN means a blank."""
    sound, lost = ([step for step in finite if finite[step] == wanted] for wanted in (True, False))
    return round(min(lost)) if sound and lost and min(lost) > max(sound) else None


def _divisors(
    rows: Rows, columns: dict[str, str], by_step: dict[float, dict[str, float]], scale: Scale | None
) -> dict[str, int]:
    if scale in ("percent", "fraction"):
        return dict.fromkeys(columns, 100 if scale == "percent" else 1)
    percent, small = set(), set()
    for role, name in columns.items():
        marks = {
            str(row[name]).strip().endswith("%")
            for line, row in rows
            if number(row.get(name), line, name)
        }
        if len(marks) > 1:
            raise InputError(f"Only some cells of the column {name!r} end in %. Give --scale.")
        most = max((values.get(role, 0) for values in by_step.values()), default=0)
        if most > 1 or marks == {True} or "%" in name:
            percent.add(role)
        elif most > 0:
            small.add(role)
    if percent and small and scale is None:
        raise InputError(
            f"The column {columns[min(percent)]!r} is in percent, but {columns[min(small)]!r} "
            "never exceeds 1. Give --scale percent if it is in percent too, or else --scale mixed."
        )
    return {role: 100 if role in percent else 1 for role in columns}
