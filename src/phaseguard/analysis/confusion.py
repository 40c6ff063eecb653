"""Which classes an attack turns into which (ReBAT appendix B.2, verifications III and IV)."""

from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.analysis.attacked import attacked_predictions
from phaseguard.data.arrays import check_labels


def confusion_matrix(labels: Tensor, predictions: Tensor, classes: int | None = None) -> Tensor:
    """Counts, with a row for each true class. An image whose logits held NaN is left out."""
    classes = classes or int(max(labels.max(), predictions.max())) + 1
    pairs = (labels * classes + predictions)[predictions >= 0]
    return pairs.bincount(minlength=classes**2).view(classes, classes)


def adversarial_confusion(
    model: nn.Module, x: Any, y: Any, eps: float | str, *, classes: int | None = None, **how: Any
) -> Tensor:
    """The matrix under PGD-10, or under the `attack` that `how` describes."""
    predictions = attacked_predictions(model, x, y, eps, **how)
    return confusion_matrix(check_labels(y, len(predictions)), predictions, classes)


def asymmetry(matrix: Tensor) -> float:
    """The spectral norm of A - Aᵀ."""
    return torch.linalg.matrix_norm((matrix - matrix.T).double(), ord=2).item()


def bilateral_pairs(train_before: Tensor, test_before: Tensor, test_after: Tensor) -> Tensor:
    """For each i ≠ j: the training rate of i → j before, and the rise in the test rate of j → i."""

    def rates(counts: Tensor) -> Tensor:
        return counts.double() / counts.sum(1, keepdim=True).clamp_min(1)

    mistakes = ~torch.eye(len(train_before), dtype=torch.bool)
    rise = rates(test_after) - rates(test_before)
    return torch.stack([rates(train_before)[mistakes], rise.T[mistakes]])


def bilateral_correlation(train_before: Tensor, test_before: Tensor, test_after: Tensor) -> float:
    """Pearson's ρ over those pairs, from three confusion matrices. NaN if nothing changed."""
    return torch.corrcoef(bilateral_pairs(train_before, test_before, test_after))[0, 1].item()
