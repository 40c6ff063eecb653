"""Fast adversarial training, with a robustness figure that can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from phaseguard.errors import InputError

if TYPE_CHECKING:
    from phaseguard import analysis, experiments, methods, theory
    from phaseguard.api import Run, train
    from phaseguard.diagnosis import Diagnosis, diagnose
    from phaseguard.evaluation import Evaluation, evaluate
    from phaseguard.exporting import export
    from phaseguard.methods import Batch, LossTerm, Method, Part, Perturbation, Schedule
    from phaseguard.models import normalised
    from phaseguard.monitoring import Monitor, Verdict
    from phaseguard.report.runs import write_report
    from phaseguard.runs import load
    from phaseguard.studies import CriticalBudget, Sweep, critical_eps, sweep

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "analysis": (),
    "api": ("Run", "train"),
    "diagnosis": ("Diagnosis", "diagnose"),
    "evaluation": ("Evaluation", "evaluate"),
    "experiments": (),
    "exporting": ("export",),
    "models": ("normalised",),
    "methods": ("Batch", "LossTerm", "Method", "Part", "Perturbation", "Schedule"),
    "monitoring": ("Monitor", "Verdict"),
    "report.runs": ("write_report",),
    "runs": ("load",),
    "theory": (),
    "studies": ("CriticalBudget", "Sweep", "critical_eps", "sweep"),
}

__all__ = [
    "Batch",
    "CriticalBudget",
    "Diagnosis",
    "Evaluation",
    "InputError",
    "LossTerm",
    "Method",
    "Monitor",
    "Part",
    "Perturbation",
    "Run",
    "Schedule",
    "Sweep",
    "Verdict",
    "analysis",
    "critical_eps",
    "diagnose",
    "evaluate",
    "experiments",
    "export",
    "load",
    "methods",
    "normalised",
    "sweep",
    "theory",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name == home or name in names:
            module = import_module(f"phaseguard.{home}")
            return module if name == home else getattr(module, name)
    raise AttributeError(f"module 'phaseguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
