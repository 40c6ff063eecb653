"""Architectures, and resolving a model's name."""

from phaseguard.models.given import given_model
from phaseguard.models.normalisation import normalised, set_normalisation
from phaseguard.models.output import check_output, logits_of
from phaseguard.models.resolve import build_model, copy_model, is_built_in
from phaseguard.models.shape import Shape
from phaseguard.models.timm_models import pretrained_config
from phaseguard.models.weights import load_weights

__all__ = [
    "Shape",
    "build_model",
    "check_output",
    "copy_model",
    "given_model",
    "is_built_in",
    "load_weights",
    "logits_of",
    "normalised",
    "pretrained_config",
    "set_normalisation",
]
