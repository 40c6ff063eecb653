"""Random crops, flips, rotations, colour jitter and erasing of a whole batch at once."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

_GEOMETRY_DRAW_COUNT, _TOTAL_DRAW_COUNT = 4, 11
_ERASED_SIDE_RANGE = (0.2, 0.55)
"""As fractions of the image's side."""
_FULL_STRENGTH_EPOCHS, _ZERO_STRENGTH_EPOCHS = 160, 5


@dataclass(frozen=True)
class Augmentation:
    padding: int = 0
    reflect: bool = False
    flip: bool = False
    degrees: float = 0.0
    color_jitter: float = 0.0
    """The largest relative change of brightness, contrast and saturation."""
    erase_probability: float = 0.0
    scales_with_epochs: bool = False
    """Whether `padding`, `color_jitter` and `erase_probability` are the values for long runs."""

    @property
    def draw_count(self) -> int:
        """Uniform draws for each image."""
        has_extras = self.color_jitter or self.erase_probability
        return _TOTAL_DRAW_COUNT if has_extras else _GEOMETRY_DRAW_COUNT

    def scale_to_epochs(self, epochs: float) -> "Augmentation":
        """Augmentation slows fitting, and helps only once a run sees each image many times."""
        if not self.scales_with_epochs:
            return self
        span = _FULL_STRENGTH_EPOCHS / _ZERO_STRENGTH_EPOCHS
        strength = min(1, max(0, math.log(epochs / _ZERO_STRENGTH_EPOCHS, span)))
        return replace(
            self,
            padding=round(self.padding * strength),
            color_jitter=self.color_jitter * strength,
            erase_probability=self.erase_probability * strength,
            scales_with_epochs=False,
        )

    def move(self, images: Tensor, draws: Tensor) -> Tensor:
        """Crop and flip a batch, given `draw_count` uniform draws an image.

        Padding, cropping and flipping only decide which pixel goes where, so they become one
        look-up in the unpadded images. Zero padding is added by `finish`.
        """
        if not (self.padding or self.flip):
            return images
        count, channels, height, width = images.shape
        rows, columns = self._positions(draws, height, width)
        rows, columns = _reflect(rows, height), _reflect(columns, width)
        rows += torch.arange(count, device=rows.device)[:, None] * height
        sources = (rows * width)[:, :, None] + columns[:, None, :]
        batch = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, sources.flatten())
        return batch.view(-1, height, width, channels).permute(0, 3, 1, 2)

    def finish(self, batch: Tensor, draws: Tensor, bounds: tuple[float, float]) -> Tensor:
        """Blank the padding of a moved batch of floats, and apply the other transformations."""
        height, width = batch.shape[2:]
        black = bounds[0] if math.isfinite(bounds[0]) else 0.0
        if self.padding and not self.reflect:
            rows, columns = self._positions(draws, height, width)
            batch.masked_fill_(((rows < 0) | (rows >= height))[:, None, :, None], black)
            batch.masked_fill_(((columns < 0) | (columns >= width))[:, None, None, :], black)
        if self.degrees:
            angle = (2 * draws[:, 3] - 1) * math.radians(self.degrees)
            cos, sin, zero, aspect = angle.cos(), angle.sin(), 0 * angle, height / width
            matrix = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1)
            grid = functional.affine_grid(matrix.view(-1, 2, 3), list(batch.shape), False)
            batch = functional.grid_sample(batch - black, grid, "nearest", "zeros", False) + black
        if self.color_jitter:
            batch = (self._jitter_colors(batch - black, draws[:, 4:7]) + black).clamp_(*bounds)
        if self.erase_probability:
            gray = sum(bounds) / 2 if math.isfinite(bounds[1] - bounds[0]) else black
            batch.masked_fill_(self._get_erased_mask(draws[:, 7:], height, width), gray)
        return batch

    def _jitter_colors(self, batch: Tensor, draws: Tensor) -> Tensor:
        factors = 1 + self.color_jitter * (2 * draws.to(batch.dtype) - 1)
        brightness, contrast, saturation = factors.T[:, :, None, None, None]
        gray = batch.mean(1, keepdim=True)
        offset = (1 - saturation) * contrast * gray + (1 - contrast) * gray.mean((2, 3), True)
        return torch.addcmul(brightness * offset, batch, brightness * contrast * saturation)

    def _get_erased_mask(self, draws: Tensor, height: int, width: int) -> Tensor:
        row, column, size, erase_draw = draws.T[:, :, None]
        low, high = _ERASED_SIDE_RANGE
        radius = (low + (high - low) * size) / 2 * (erase_draw < self.erase_probability)
        rows, columns = (
            ((torch.arange(side, device=draws.device) + 0.5) / side - center).abs() < radius
            for side, center in ((height, row), (width, column))
        )
        return rows[:, None, :, None] & columns[:, None, None, :]

    def _positions(self, draws: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        shifts = (draws[:, :2] * (2 * self.padding + 1)).long() - self.padding
        rows = torch.arange(height, device=draws.device) + shifts[:, :1]
        columns = torch.arange(width, device=draws.device) + shifts[:, 1:]
        if self.flip:
            columns = torch.where(draws[:, 2:3] < 0.5, columns.flip(1), columns)
        return rows, columns


def _reflect(positions: Tensor, size: int) -> Tensor:
    return (size - 1 - (size - 1 - positions.abs()).abs()).clamp_min_(0)


_SCALED_CROP = Augmentation(
    padding=4, reflect=True, color_jitter=0.4, erase_probability=1.0, scales_with_epochs=True
)

AUGMENTATIONS = {
    "none": Augmentation(),
    "flip": Augmentation(flip=True),
    "crop": Augmentation(padding=4),
    "crop-flip": Augmentation(padding=4, flip=True),
    "reflect-crop": Augmentation(padding=4, reflect=True),
    "reflect-crop-flip": Augmentation(padding=4, reflect=True, flip=True),
    "crop-flip-rotate": Augmentation(padding=4, flip=True, degrees=15),
    "scaled-crop": _SCALED_CROP,
    "scaled-crop-flip": replace(_SCALED_CROP, flip=True),
}
