"""What a run folder keeps of its final model, for the report."""

import base64
import io
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from phaseguard.analysis.attacked import predict
from phaseguard.analysis.surface import loss_surface
from phaseguard.data import Split
from phaseguard.evaluation import Evaluation

_SURFACES, _SURFACE_POINTS, _EXAMPLES, _LARGEST_SIDE = 4, 13, 6, 128
_IMAGES_COPIED_AT_ONCE = 2048


def summarise(model: nn.Module, test: Split, evaluation: Evaluation) -> dict[str, Any]:
    """Holds no image. The confusion matrix is kept as rows of (true, predicted, count)."""
    threat = evaluation.threat
    fooled = (evaluation.correct & ~evaluation.robust).nonzero()[:, 0]
    predictions = evaluation.predictions.clone()
    for rows in fooled.split(_IMAGES_COPIED_AT_ONCE) if len(fooled) else ():
        predictions[rows] = predict(model, evaluation.adversarial[rows], bounds=threat.bounds)
    pairs, counts = torch.stack([test.labels, predictions], 1).unique(dim=0, return_counts=True)
    few = test[_one_of_each_class(test.labels, evaluation.correct)[:_SURFACES]]
    options: dict[str, Any] = {"norm": threat.norm, "bounds": threat.bounds}
    surfaces = loss_surface(
        model, few.images, few.labels, threat.eps, points=_SURFACE_POINTS, **options
    )
    return {
        "confusion": torch.cat([pairs, counts[:, None]], 1)[pairs[:, 1] >= 0].tolist(),
        "surfaces": [
            {"label": label, **surface.to_dict()}
            for label, surface in zip(few.labels.tolist(), surfaces, strict=True)
        ],
    }


def examples(model: nn.Module, test: Split, evaluation: Evaluation) -> list[dict[str, Any]]:
    """A few images that the attack broke, clean and attacked, as PNG in base64."""
    fooled = evaluation.correct & ~evaluation.robust
    chosen = _one_of_each_class(test.labels, fooled)
    chosen = chosen[fooled[chosen]][:_EXAMPLES]
    if not len(chosen):
        return []
    clean, attacked = test[chosen].pixels(), evaluation.adversarial[chosen].cpu()
    predictions = predict(model, attacked, bounds=test.bounds).tolist()
    low, high = test.bounds
    if high - low == float("inf"):
        low, high = attacked.min().item(), attacked.max().item()
    return [
        {
            "label": int(test.labels[index]),
            "prediction": prediction,
            "clean": _png((before - low) / (high - low)),
            "adversarial": _png((after - low) / (high - low)),
        }
        for index, prediction, before, after in zip(
            chosen, predictions, clean, attacked, strict=True
        )
    ]


def _one_of_each_class(labels: Tensor, preferred: Tensor) -> Tensor:
    """Preferred images first. Test sets are often sorted by class."""
    first: dict[int, int] = {}
    for index in (~preferred).byte().argsort(stable=True).tolist():
        first.setdefault(int(labels[index]), index)
    return torch.tensor(list(first.values()))


def _png(unit: Tensor) -> str:
    shown = unit if len(unit) == 3 else unit[:1].expand(3, -1, -1)
    image = Image.fromarray(shown.mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    file = io.BytesIO()
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
