"""What a trained model's loss and mistakes look like. Models are copied, never changed."""

from phaseguard.analysis.attacked import attack, predict
from phaseguard.analysis.confusion import (
    adversarial_confusion,
    asymmetry,
    bilateral_correlation,
    confusion_matrix,
)
from phaseguard.analysis.features import (
    add_uniform_noise,
    inject_features,
    memorisation,
    misclassified,
    non_robust_dataset,
    robust_gap,
    target_class_information,
)
from phaseguard.analysis.surface import Surface, loss_surface

__all__ = [
    "Surface",
    "add_uniform_noise",
    "adversarial_confusion",
    "asymmetry",
    "attack",
    "bilateral_correlation",
    "confusion_matrix",
    "inject_features",
    "loss_surface",
    "memorisation",
    "misclassified",
    "non_robust_dataset",
    "predict",
    "robust_gap",
    "target_class_information",
]
