"""The attack cascade and its sanity checks."""

from phaseguard.evaluation.result import Evaluation
from phaseguard.evaluation.run import evaluate

__all__ = ["Evaluation", "evaluate"]
