"""The short attack on held-out images that watches a run and chooses its best checkpoint."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from phaseguard.accel import Net, full_precision
from phaseguard.attacks import cross_entropy, is_correct, margin, step_along
from phaseguard.attacks.softening import SoftenedRelus
from phaseguard.data import Split
from phaseguard.randomness import Noise, private_randomness
from phaseguard.threat import Threat

_STEPS = 4
_SOFTNESS = 0.3
_CONSTANT_SHARE = 0.95


def most_passes() -> int:
    """For one image that withstands everything: FGSM, then the search."""
    return 3 + 2 * _STEPS + 1


@dataclass(frozen=True)
class Reading:
    """Accuracies at one step of a run. A log from another trainer may lack some."""

    step: int
    images: int
    strong: float
    """Right when clean, under FGSM and at every point of the search."""
    weak: float | None = None
    """Under FGSM alone: a collapsed model can do better there than on clean images."""
    clean: float | None = None
    train: float | None = None
    constant: bool = False
    routine: bool = True
    """Whether it is one of the series on the same images, and not a check after an alarm."""
    warming_up: bool = False
    """Whether training was still below the full budget."""
    balanced: float | None = None
    """The mean of `strong` over the classes."""


def is_constant(predictions: Tensor, labels: Tensor) -> bool:
    """One answer for nearly all images, and not because nearly all are of one class."""
    commonest = predictions.mode().values
    share = (predictions == commonest).float().mean()
    recall_of_others = (predictions == labels)[labels != commonest].float().mean()
    return bool(share >= _CONSTANT_SHARE and recall_of_others <= 0.5)


@dataclass(frozen=True)
class Prober:
    """Every call uses the same random starts, so that readings differ by their weights alone."""

    threat: Threat
    seed: int
    batch_size: int

    def read(self, net: Net, split: Split, step: int) -> Reading:
        weight = next(net.model.parameters())
        device = weight.device
        noise = Noise(self.seed, device)
        counts, predictions, standing = torch.zeros(3, dtype=torch.long), [], []
        # cuDNN must not time each of the sizes that a shrinking batch passes through.
        with private_randomness(device, self.seed, "validation"), full_precision():
            for first in range(0, len(split), self.batch_size):
                part = split[first : first + self.batch_size]
                x, y = part.pixels().to(weight), part.labels.to(device)
                logits, weak = self._fgsm(net, x, y)
                clean = is_correct(logits, y)
                standing.append(self._find_survivors(net, x, y, clean & weak, noise).cpu())
                counts += torch.tensor([int(clean.sum()), int(weak.sum()), len(standing[-1])])
                predictions.append(logits.argmax(1).cpu())
        clean_share, weak_share, strong_share = (count / len(split) for count in counts.tolist())
        constant = is_constant(torch.cat(predictions), split.labels)
        totals = split.labels.bincount()
        recalls = torch.cat(standing).bincount(minlength=len(totals)) / totals.double()
        shares = strong_share, weak_share, clean_share
        return Reading(
            step, len(split), *shares, constant=constant, balanced=recalls.nanmean().item()
        )

    def _fgsm(self, net: Net, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The clean logits, which its gradient yields anyway, and who withstands it."""
        gradient, logits = net.input_gradient(x, lambda logits: cross_entropy(logits, y))
        threat = self.threat
        attacked = step_along(gradient, x, threat.eps, threat, threat.clip)
        return logits, is_correct(net.logits(attacked), y)

    def _find_survivors(
        self, net: Net, x: Tensor, y: Tensor, active_mask: Tensor, noise: Noise
    ) -> Tensor:
        """Their labels. Softened slopes and a margin see through a collapse that fools PGD-10."""
        threat = self.threat

        def compact(*tensors: Tensor) -> list[Tensor]:
            # On a GPU, planning kernels for each new batch size costs more than the saved passes.
            return [tensor[active_mask] if tensor.is_cpu else tensor for tensor in tensors]

        x, y, active_mask = compact(x, y, active_mask)
        point = threat.clip(x + threat.sample(x, threat.eps, noise, "probe")) if len(y) else x
        for done in (step / _STEPS for step in range(_STEPS)):
            if not len(y):
                return y
            with SoftenedRelus(x.new_full((len(x),), _SOFTNESS * (1 - done))):
                gradient, logits = net.input_gradient(point, partial(margin, labels=y))
            size = threat.eps * (1 + math.cos(math.pi * done)) / 2
            point = step_along(-gradient, point, size, threat, threat.projection(x, threat.eps))
            active_mask = active_mask & is_correct(logits, y)
            x, y, point, active_mask = compact(x, y, point, active_mask)
        return y[active_mask & is_correct(net.logits(point), y)] if len(y) else y
