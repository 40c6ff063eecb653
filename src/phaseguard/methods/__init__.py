"""Perturbations, loss terms, weight hooks, schedules, and the recipes made of them."""

from phaseguard.methods.adaptive import AdaptiveAttack
from phaseguard.methods.averaging import Averaging, CalibratedAveraging, Swa
from phaseguard.methods.cutmix import CutMix
from phaseguard.methods.guidance import Gat, Nuat, TemporalEnsemble
from phaseguard.methods.linearity import Cure, Elle, GradAlign, Llr
from phaseguard.methods.losses import Aaer, Consistency, CrossEntropy, Mart, Trades
from phaseguard.methods.method import Method
from phaseguard.methods.parts import Batch, Context, LossTerm, Part, Perturbation
from phaseguard.methods.perturbations import Free, NoAttack, SignedGradient, Switch
from phaseguard.methods.progress import TrainingProgress
from phaseguard.methods.recipes import RECIPES, Task, build_recipe, under_protocol
from phaseguard.methods.schedules import (
    Constant,
    Cosine,
    Cyclic,
    Linear,
    Piecewise,
    Schedule,
    TorchSchedule,
)
from phaseguard.methods.teachers import Boat, Distillation
from phaseguard.methods.weight_shifts import Awp, Mlcat

__all__ = [
    "RECIPES",
    "Aaer",
    "AdaptiveAttack",
    "Averaging",
    "Awp",
    "Batch",
    "Boat",
    "CalibratedAveraging",
    "Consistency",
    "Constant",
    "Context",
    "Cosine",
    "CrossEntropy",
    "Cure",
    "CutMix",
    "Cyclic",
    "Distillation",
    "Elle",
    "Free",
    "Gat",
    "GradAlign",
    "Linear",
    "Llr",
    "LossTerm",
    "Mart",
    "Method",
    "Mlcat",
    "NoAttack",
    "Nuat",
    "Part",
    "Perturbation",
    "Piecewise",
    "Schedule",
    "SignedGradient",
    "Swa",
    "Switch",
    "Task",
    "TemporalEnsemble",
    "TorchSchedule",
    "Trades",
    "TrainingProgress",
    "build_recipe",
    "under_protocol",
]
