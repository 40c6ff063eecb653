"""The CO paper's closed-form models, in float64."""

from phaseguard.theory.constructions import AnyDataNet, SineNet, SpikeNet
from phaseguard.theory.rescaling import Equivalence, check_rescaling, rescaled
from phaseguard.theory.theorems import (
    Measured,
    any_data_solution,
    least_budget,
    multi_step_solution,
    random_start_solution,
)
from phaseguard.theory.toys import ReluToy, SineToy, Toy

__all__ = [
    "AnyDataNet",
    "Equivalence",
    "Measured",
    "ReluToy",
    "SineNet",
    "SineToy",
    "SpikeNet",
    "Toy",
    "any_data_solution",
    "check_rescaling",
    "least_budget",
    "multi_step_solution",
    "random_start_solution",
    "rescaled",
]
