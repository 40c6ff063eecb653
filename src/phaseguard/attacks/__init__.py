"""Attacks, as plain functions on (model, x, y, threat)."""

from phaseguard.attacks.losses import cross_entropy, is_correct, kl_divergence, margin
from phaseguard.attacks.signed import ascend, fgsm, pgd, step_along

__all__ = [
    "ascend",
    "cross_entropy",
    "fgsm",
    "is_correct",
    "kl_divergence",
    "margin",
    "pgd",
    "step_along",
]
