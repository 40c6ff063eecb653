"""Parts and schedules by name, as config files give them."""

from collections.abc import Callable, Mapping
from typing import Any

from phaseguard.errors import InputError, look_up, unknown
from phaseguard.methods import (
    adaptive,
    averaging,
    cutmix,
    guidance,
    linearity,
    losses,
    perturbations,
    schedules,
    teachers,
    weight_shifts,
)
from phaseguard.methods.parts import Part
from phaseguard.plugins import call_offering, import_callable, open_parameters

PARTS: dict[str, Callable[..., Part]] = {
    "no-attack": perturbations.NoAttack,
    "signed-gradient": perturbations.SignedGradient,
    "adaptive-attack": adaptive.AdaptiveAttack,
    "free": perturbations.Free,
    "cross-entropy": losses.CrossEntropy,
    "consistency": losses.Consistency,
    "trades": losses.Trades,
    "mart": losses.Mart,
    "aaer": losses.Aaer,
    "gradalign": linearity.GradAlign,
    "elle": linearity.Elle,
    "llr": linearity.Llr,
    "cure": linearity.Cure,
    "gat": guidance.Gat,
    "nuat": guidance.Nuat,
    "temporal-ensemble": guidance.TemporalEnsemble,
    "boat": teachers.Boat,
    "distillation": teachers.Distillation,
    "averaging": averaging.Averaging,
    "calibrated-averaging": averaging.CalibratedAveraging,
    "swa": averaging.Swa,
    "awp": weight_shifts.Awp,
    "mlcat": weight_shifts.Mlcat,
    "cutmix": cutmix.CutMix,
}

SCHEDULES: dict[str, Callable[..., schedules.Schedule]] = {
    "constant": schedules.Constant,
    "cyclic": schedules.Cyclic,
    "piecewise": schedules.Piecewise,
    "cosine": schedules.Cosine,
    "linear": schedules.Linear,
    "torch": schedules.TorchSchedule,
}


def make_part(entry: Any) -> Part:
    return _make(entry, Part, PARTS)


def make_schedule(entry: Any) -> schedules.Schedule:
    if callable(entry):
        return schedules.TorchSchedule(factory=entry)
    return _make(entry, schedules.Schedule, SCHEDULES)


def _make[T](entry: Any, base: type[T], table: Mapping[str, Callable[..., T]]) -> T:
    """From a name, or from a table of `kind` and settings. A kind may be `package.module:name`."""
    what = base.__name__.lower()
    settings = dict(entry) if isinstance(entry, Mapping) else {"kind": entry}
    kind = settings.pop("kind", None)
    if not isinstance(kind, str):
        raise InputError(f"A {what} must be a name or a table with a 'kind', not {entry!r}.")
    if ":" not in kind:
        return look_up(what, kind, table)(**settings)
    factory = import_callable(kind)
    for name in sorted(settings.keys() - open_parameters(factory)):
        raise unknown(f"setting of {kind}:", name, open_parameters(factory))
    built = call_offering(factory, **settings)
    if not isinstance(built, base):
        raise InputError(f"{kind} gave a {type(built).__name__}, not a {base.__name__}.")
    return built
