"""CutMix, applied before the attack."""

import torch
from torch import Tensor

from phaseguard.methods.parts import Batch, Part
from phaseguard.validated import validated


@validated
class CutMix(Part):
    """Pastes one box from a partner into each image, and mixes the targets by area."""

    capturable = True

    def transform(self, batch: Batch) -> None:
        images, noise = batch.images, self.run.noise
        kept, row, column = noise.uniform("cutmix", (3,))
        partners = noise.uniform("cutmix", (len(images),)).argsort()
        rows, columns = _span(kept, row, images.shape[2]), _span(kept, column, images.shape[3])
        box = rows[:, None] & columns
        targets = batch.targets
        if targets.ndim == 1:
            targets = images.new_zeros(len(images), self.run.classes).scatter_(
                1, targets[:, None], 1
            )
        batch.images = torch.where(box, images[partners], images)
        batch.targets = targets.lerp(targets[partners], box.to(images).mean())


def _span(kept: Tensor, place: Tensor, size: int) -> Tensor:
    half, centre = (size * (1 - kept).sqrt()).long() // 2, (size * place).long()
    positions = torch.arange(size, device=place.device)
    return (positions >= centre - half) & (positions < centre + half)
