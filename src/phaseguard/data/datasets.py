"""Reading a torch Dataset, and resizing images that are in memory."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils import data

from phaseguard.data.arrays import as_tensor, check_images, check_labels
from phaseguard.data.files import image_array
from phaseguard.data.splits import Source, Split
from phaseguard.data.streams import Stream, collect
from phaseguard.data.wanted import Wanted
from phaseguard.errors import InputError
from phaseguard.randomness import private_randomness, seed_globals

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _DatasetItems:
    dataset: Any
    wanted: Wanted

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, row: int) -> str:
        return f"item {row}"

    def read(self, rows: Sequence[int]) -> list[tuple[np.ndarray, Any]]:
        with private_randomness(_CPU):
            return [self._item(row) for row in rows]

    def _item(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        seed_globals(_CPU, "dataset", row)  # so that an item is the same whenever it is read
        item, size = self.dataset[row], self.wanted.image_size
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(f"A Dataset must yield (image, label), not {type(item).__name__}.")
        label = as_tensor(item[1], "labels").cpu().flatten().double().numpy()
        if isinstance(item[0], Image.Image):
            return image_array(item[0], size), label
        images = check_images(as_tensor(item[0], "images")[None], self.wanted.bounds)
        return _resized(images, size)[0], label


def read_dataset(dataset: Any, wanted: Wanted) -> Source:
    names = getattr(dataset, "classes", None)
    if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
        if wanted.stream:
            raise InputError("Only a Dataset with a length and an index can be streamed.")
        with private_randomness(_CPU, "dataset"):
            dataset, wanted = list(iter(dataset)), replace(wanted, stream=False)
    if not len(dataset):
        raise InputError("The Dataset is empty.")
    images, labels = collect(_DatasetItems(dataset, wanted), wanted.bounds, wanted.stream)
    if len({len(label) for label in labels}) > 1:
        raise InputError("Items differ in their number of labels: multi-label is not supported.")
    return Source(
        Split(images, check_labels(np.stack(labels), len(labels)), wanted.bounds),
        class_names=tuple(map(str, names)) if isinstance(names, list | tuple) else None,
    )


def dataset_of(loader: data.DataLoader) -> Any:
    """A sampler may pick a subset and a collate function may change images; neither is followed."""
    sampler = loader.sampler
    plain = isinstance(loader.dataset, data.IterableDataset) or (
        type(sampler) in (data.RandomSampler, data.SequentialSampler)
        and getattr(loader.batch_sampler, "sampler", None) is sampler
    )
    if not plain or loader.collate_fn is not data.default_collate:
        raise InputError(
            "This DataLoader has a sampler or a collate_fn of its own. Pass the Dataset or Subset "
            "that it stands for; for a weighted sampler, set class_weights='balanced'."
        )
    return loader.dataset


@dataclass(frozen=True)
class _ResizedItems:
    split: Split
    size: int

    def __len__(self) -> int:
        return len(self.split)

    def name(self, row: int) -> str:
        return f"image {row}"

    def read(self, rows: Sequence[int]) -> list[tuple[np.ndarray, None]]:
        return [(each, None) for each in _resized(self.split.read(torch.tensor(rows)), self.size)]


def at_wanted_size(split: Split, wanted: Wanted) -> Split:
    size = wanted.image_size
    if size is None or split.image_shape[1:] == (size, size):
        return split
    # A subset may be all that is used, so nothing is resized before the splits are cut.
    items = _ResizedItems(split, size)
    return replace(split, store=Stream(items, items.read([0])[0][0], split.bounds), rows=None)


def _resized(images: Tensor, size: int | None) -> np.ndarray:
    """(N, H, W, C) pixels: the central square, brought to `size`."""
    if size is not None:
        height, width = images.shape[2:]
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        images = images[:, :, top : top + side, left : left + side]
        if side != size:
            images = images.contiguous(memory_format=torch.channels_last)
            images = functional.interpolate(images, (size, size), mode="bilinear", antialias=True)
    return images.permute(0, 2, 3, 1).numpy()
