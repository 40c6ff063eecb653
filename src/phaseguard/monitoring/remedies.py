"""The next step for a verdict, as a command or a line of Python to paste."""

import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from phaseguard.models import is_built_in
from phaseguard.monitoring.verdict import Verdict
from phaseguard.threat import UNIT, Threat, format_eps, parse_eps

_OF_THE_METHOD = {"parts", "steps", "step_size", "start_radius", "attack_mode", "clip", "monitor"}
_LISTS = ("bounds", "mean", "std", "class_weights")
"""Those that have a flag."""
_WARM_UP = 0.5


@dataclass(frozen=True)
class Setup:
    """How a run was asked for. None stands for what only the user's own code can name."""

    settings: dict[str, Any]
    """Keywords of `train`, with `model` and `data`."""
    resolved: dict[str, Any] = field(default_factory=dict)
    """The method's `name`, `epochs`, `lr` and `eps_warmup`, where they are known."""
    folder: str | None = None

    @classmethod
    def of_threat(
        cls, threat: Threat, model: str | None = None, data: str | None = None
    ) -> "Setup":
        settings: dict[str, Any] = {"model": model, "data": data, "eps": format_eps(threat.eps)}
        settings |= {"norm": threat.norm} if threat.norm != "linf" else {}
        return cls(settings | ({"bounds": threat.bounds} if threat.bounds != UNIT else {}))


def with_next_step(verdict: Verdict, setup: Setup) -> Verdict:
    changes = _changes(verdict, setup)
    if changes is None:
        return replace(verdict, next_step=_confirmation(setup))
    settings = dict(setup.settings)
    if "method" in changes:
        settings = {name: value for name, value in settings.items() if name not in _OF_THE_METHOD}
        settings |= {"epochs": setup.resolved["epochs"]} if "epochs" in setup.resolved else {}
    settings |= changes
    if "train_minutes" in settings:  # it excludes epochs, and scales in their place
        epochs = settings.pop("epochs", None)
        if "epochs" in changes:
            settings["train_minutes"] *= 2 if epochs > setup.resolved["epochs"] else 0.5
    return replace(verdict, next_step=_spelt(settings))


def _changes(verdict: Verdict, setup: Setup) -> dict[str, Any] | None:
    known = setup.resolved
    is_auto = known.get("name") == "auto"
    match verdict.kind:
        case "catastrophic-overfitting":
            return {"method": "pgd", "protocol": "cyclic"} if is_auto else {"method": "auto"}
        case "robust-overfitting":
            return {"epochs": max(1, known["epochs"] // 2)} if is_auto else {"method": "auto"}
        case "constant-predictor" if known.get("eps_warmup", 0) < _WARM_UP:
            return {"eps_warmup": _WARM_UP}
        case "constant-predictor":
            return {"eps": format_eps(parse_eps(setup.settings["eps"]) / 2)}
        case "diverged":
            return {"max_gradient_norm": 1} | ({"lr": known["lr"] / 4} if "lr" in known else {})
        case "undetermined" if verdict.onset is not None and not is_auto:
            return {"method": "auto"}
        case "undetermined" if verdict.advice and verdict.onset is None and "epochs" in known:
            return {"epochs": 2 * known["epochs"]}
    return None


def _confirmation(setup: Setup) -> str:
    """A second opinion on the figure."""
    model = setup.settings["model"]
    named = all(setup.settings.get(name, True) for name in ("data", "test", "groups"))
    if setup.folder and model and named:
        own = [] if is_built_in(model) else ["--model", model]
        return shlex.join(["phaseguard", "evaluate", setup.folder, *own, "--attack", "autoattack"])
    threat = {
        name: setup.settings[name] for name in ("eps", "norm", "bounds") if name in setup.settings
    }
    return f"pg.evaluate(model, x, y, {_keywords(threat | {'attack': 'autoattack'})})"


def _spelt(settings: dict[str, Any]) -> str:
    def has_flag(name: str, value: Any) -> bool:
        return isinstance(value, str | int | float) or (name in _LISTS and value is not None)

    if not all(has_flag(*pair) for pair in settings.items()):
        return f"pg.train({_keywords(settings)})"
    words = ["phaseguard", "train"]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "bounds":
            words += [f"--{flag}", *map(str, value)]
        else:
            listed = isinstance(value, list | tuple)
            words += [f"--{flag}", ",".join(map(str, value)) if listed else str(value)]
    return shlex.join(words)


def _keywords(settings: dict[str, Any]) -> str:
    def spelt(name: str, value: Any) -> str:
        if name == "bounds" and (value is None or float("inf") in value):
            return "None"
        return name if value is None else repr(value)

    return ", ".join(f"{name}={spelt(name, value)}" for name, value in settings.items())
