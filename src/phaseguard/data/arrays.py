"""Checking users' arrays and bringing them into one form."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phaseguard.errors import InputError, first_line
from phaseguard.threat import UNBOUNDED, UNIT, Bounds

MAX_SIDE = 4096


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.atleast_1d(values)
        if min(array.strides) < 0 or not array.dtype.isnative:  # torch takes neither
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings(action="ignore"):  # read-only arrays are only read
            return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {what} are not an array of numbers ({first_line(error)}).") from None


def check_pixels(values: Any, bounds: Bounds) -> Tensor:
    """8-bit images as they are, others as floats that lie within `bounds`."""
    x = as_tensor(values, "images")
    if x.ndim < 2 or x.numel() == 0:
        raise InputError(f"Expected a batch of one or more images, got shape {tuple(x.shape)}.")
    if x.dtype == torch.uint8:
        return x
    if x.dtype == torch.uint16:
        return _spread(x.float().div_(65535), bounds)
    x = x if x.dtype == torch.float64 else x.float()
    least, most = x.amin().item(), x.amax().item()
    if not np.isfinite([least, most]).all():
        raise InputError("The images hold NaN or infinite values.")
    low, high = bounds
    # Resizing and float arithmetic leave pixels a rounding error outside.
    slack = 1e-5 * (high - low)
    if least < low - slack or most > high + slack:
        cure = (
            "Divide them by 255, or pass them as uint8"
            if least >= 0 and 16 < most <= 255
            else "If they are normalised, pass the raw images and declare mean and std"
        )
        raise InputError(
            f"The images span [{least:.4g}, {most:.4g}], outside the declared range "
            f"[{low:g}, {high:g}]. {cure}; or declare their range with bounds=(low, high) "
            "(--bounds LOW HIGH) and give eps in the same units."
        )
    return x.clamp(low, high) if least < low or most > high else x


def to_pixels(images: Tensor, bounds: Bounds) -> Tensor:
    """Floats within `bounds`, from what `check_pixels` returned."""
    return _spread(images.float().div_(255), bounds) if images.dtype == torch.uint8 else images


def _spread(unit: Tensor, bounds: Bounds) -> Tensor:
    low, high = bounds
    return unit if bounds in (UNIT, UNBOUNDED) else (unit * (high - low) + low).clamp_(low, high)


def check_side(sides: Sequence[int]) -> None:
    if max(sides) > MAX_SIDE:
        raise InputError(
            f"Images can have at most {MAX_SIDE:,} pixels a side, not {max(sides):,}. "
            "Set a smaller image_size (--image-size)."
        )


def check_images(values: Any, bounds: Bounds, *, channels_last: bool = False) -> Tensor:
    """An (N, C, H, W) batch, uint8 or float32, that shares memory with `values` where it can."""
    x = check_pixels(values, bounds).cpu()
    if x.ndim == 3:
        x = x.unsqueeze(1)
    if x.ndim != 4:
        raise InputError(
            f"Images must be (N, C, H, W), (N, H, W, C) or (N, H, W), not {tuple(x.shape)}."
        )
    if channels_last or x.shape[3] <= 4 < x.shape[1]:
        x = x.permute(0, 3, 1, 2)
    return x.float() if x.is_floating_point() else x


def check_labels(values: Any, count: int) -> Tensor:
    """Class indices, from a vector, a column or one-hot rows."""
    y = as_tensor(values, "labels").cpu().double()
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2:
        if not (((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()):
            raise InputError(
                "Rows of labels must be one-hot: multi-label and soft targets are not supported."
            )
        y = y.argmax(1)
    if y.shape != (count,):
        raise InputError(f"There are {count} images, but the labels have shape {tuple(y.shape)}.")
    invalid = (y < 0) | (y != y.round()) | ~y.isfinite()
    if invalid.any():
        raise InputError(
            f"Labels must be class indices 0, 1, 2, ...; found {y[invalid][0].item():g}."
        )
    return y.long()
