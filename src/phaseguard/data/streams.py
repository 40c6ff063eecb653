"""Images that are read one by one: into memory if they fit, and otherwise as they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from phaseguard.data.arrays import check_images, check_side
from phaseguard.data.loading import read_ahead
from phaseguard.errors import InputError
from phaseguard.memory import free_bytes
from phaseguard.progress import announce
from phaseguard.threat import Bounds

_SHARE_OF_FREE_MEMORY = 0.5
_CHUNK_VALUES, _CHUNK_IMAGES = 2**23, 1024


class Items(Protocol):
    def __len__(self) -> int: ...

    def read(self, rows: Sequence[int]) -> list[tuple[np.ndarray, Any]]:
        """Each row's (H, W, C) pixels and its label."""

    def name(self, row: int) -> str: ...


@dataclass(frozen=True, eq=False)
class Stream:
    """Stands for an (N, C, H, W) tensor whose images stay where they are."""

    items: Items
    like: np.ndarray
    """An image with the size, channels and depth that all are brought to."""
    bounds: Bounds

    @property
    def shape(self) -> tuple[int, ...]:
        height, width, channels = self.like.shape
        return len(self.items), channels, height, width

    def read(self, rows: Tensor) -> Tensor:
        batch = np.empty((len(rows), *self.like.shape), self.like.dtype)
        for row, (image, _) in zip(batch, self.items.read(rows.tolist()), strict=True):
            row[:] = _at_depth(image, row.dtype)
        return check_images(batch, self.bounds, channels_last=True)


def fits(size: float, device: torch.device | None = None) -> bool:
    return size <= _SHARE_OF_FREE_MEMORY * free_bytes(device)


def chunks(count: int, values_each: int) -> tuple[Tensor, ...]:
    """The rows below `count`, in pieces that take little memory."""
    return torch.arange(count).split(max(1, min(_CHUNK_IMAGES, _CHUNK_VALUES // values_each)))


def collect(items: Items, bounds: Bounds, stream: bool | None) -> tuple[Tensor | Stream, list[Any]]:
    """The images and their labels. Every item is read now, so a bad one cannot end a run later."""
    ((like, _),) = items.read([0])
    check_side(like.shape[:2])
    kept = _room_for(len(items), like, stream)
    labels: list[Any] = []
    pieces = [rows.tolist() for rows in chunks(len(items), like.size)]
    for piece in read_ahead(items.read, pieces, parallel=kept is None):
        for image, label in piece:
            row = len(labels)
            if (image.shape, image.dtype) != (like.shape, like.dtype):
                like = _common(like, image, items.name(0), items.name(row))
                if kept is not None and (kept.shape[1:], kept.dtype) != (like.shape, like.dtype):
                    earlier, kept = kept[:row].copy(), _room_for(len(items), like, stream)
                    if kept is not None:
                        kept[:row] = _at_depth(earlier, kept.dtype)
            if kept is not None:
                kept[row] = _at_depth(image, kept.dtype)
            labels.append(label)
    if kept is None:
        return Stream(items, like, bounds), labels
    return check_images(kept, bounds, channels_last=True), labels


def _room_for(count: int, like: np.ndarray, stream: bool | None) -> np.ndarray | None:
    """None if the images are to be streamed."""
    as_floats = 4 * like.size * (like.dtype == np.uint16)
    if stream is None and not fits(count * (like.nbytes + as_floats)):
        announce(f"{count:,} images do not fit in memory, so they are read as needed.")
        return None
    return None if stream else np.empty((count, *like.shape), like.dtype)


def _common(like: np.ndarray, image: np.ndarray, first: str, name: str) -> np.ndarray:
    """Grey goes with colour, and 8 bits go with 16."""
    if image.shape[:2] != like.shape[:2]:
        raise InputError(
            f"The images differ in size: {first} is {like.shape[:2]} and {name} is "
            f"{image.shape[:2]}. Set image_size (--image-size) to resize them."
        )
    channels = {like.shape[2], image.shape[2]}
    if len(channels - {1}) > 1 or like.dtype.kind != image.dtype.kind:
        raise InputError(
            f"The images differ in kind: {name} has {image.shape[2]} channels of {image.dtype}, "
            f"and those before it have {like.shape[2]} of {like.dtype}."
        )
    return np.empty((*like.shape[:2], max(channels)), np.result_type(like, image))


def _at_depth(pixels: np.ndarray, depth: np.dtype) -> np.ndarray:
    return pixels if pixels.dtype == depth else pixels.astype(depth) * 257
