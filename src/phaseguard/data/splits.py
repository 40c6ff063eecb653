"""Labelled images, and cutting them into training, validation and test splits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from phaseguard.data.arrays import check_images, check_labels, check_pixels, check_side, to_pixels
from phaseguard.data.groups import check_apart, whole_groups
from phaseguard.data.loading import read_ahead
from phaseguard.data.streams import Stream, chunks
from phaseguard.errors import InputError
from phaseguard.memory import if_out_of_memory, require
from phaseguard.progress import announce
from phaseguard.randomness import keyed_generator
from phaseguard.threat import UNIT, Bounds

MAX_CLASSES = 100_000
_MAX_CUT_TEST_IMAGES = 10_000
_BYTES_A_VALUE_IN_EVALUATION = 5


@dataclass(frozen=True, eq=False)
class Split:
    """Indexing one copies no image."""

    store: Tensor | Stream
    labels: Tensor
    bounds: Bounds = UNIT
    groups: np.ndarray | None = None
    rows: Tensor | None = None
    """Its images' places in the store. None is all of them."""

    @classmethod
    def of(cls, images: Any, labels: Any, bounds: Bounds = UNIT) -> Self:
        checked = check_images(images, bounds)
        return cls(checked, check_labels(labels, len(checked)), bounds)

    @classmethod
    def as_given(cls, inputs: Any, labels: Any, bounds: Bounds) -> Self:
        """For a model that is given too, and takes the inputs in whatever shape they have."""
        checked = check_pixels(inputs, bounds).cpu()
        return cls(checked, check_labels(labels, len(checked)), bounds)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Split":
        chosen = torch.arange(len(self))[index]
        groups = None if self.groups is None else self.groups[chosen.numpy()]
        rows = chosen if self.rows is None else self.rows[chosen]
        return Split(self.store, self.labels[chosen], self.bounds, groups, rows)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.store.shape
        return channels, height, width

    @property
    def bytes(self) -> int:
        return len(self) * self.read(torch.arange(1)).nbytes

    def read(self, indices: Tensor) -> Tensor:
        """Some of the images as they are stored, with channels last in memory."""
        store, rows = self.store, indices if self.rows is None else self.rows[indices]
        if isinstance(store, Stream):
            return store.read(rows)
        if store.ndim != 4:
            return store[rows]
        # Selecting along the layout is a plain copy of each image.
        if store.is_contiguous():
            return store.index_select(0, rows).contiguous(memory_format=torch.channels_last)
        return store.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)

    def in_pieces(self) -> Iterator[Tensor]:
        pieces = chunks(len(self), math.prod(self.store.shape[1:]))
        return read_ahead(self.read, pieces, parallel=isinstance(self.store, Stream))

    @property
    def images(self) -> Tensor:
        if isinstance(self.store, Tensor):
            whole = self.rows is None
            return self.store if whole else self.read(torch.arange(len(self)))
        return self.loaded().images

    def loaded(self, device: torch.device | str = "cpu") -> "Split":
        """With a store of its own images alone, on `device`."""
        shape, dtype = (len(self), *self.image_shape), self.read(torch.arange(1)).dtype
        store = torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)
        done = 0
        for piece in self.in_pieces():
            store[done : done + len(piece)] = piece
            done += len(piece)
        return replace(self, store=store, rows=None)

    def with_channels(self, channels: int) -> "Split":
        """Grey images as colour, if that is wanted."""
        if self.image_shape[0] != 1 or channels != 3:
            return self
        return replace(self, store=self.images.expand(-1, channels, -1, -1), rows=None).loaded()

    def pixels(self) -> Tensor:
        return to_pixels(self.images, self.bounds)

    def cut(self, size: int) -> tuple["Split", "Split"]:
        """`size` images in proportion to their classes, and the rest. Always the same cut."""
        order = torch.randperm(len(self), generator=keyed_generator("split"))
        order = order[self.labels[order].argsort(stable=True)]
        # Even spacing through a class-sorted list gives each class its share, to one image.
        positions = (2 * torch.arange(size) + 1) * len(self) // (2 * size)
        chosen = torch.zeros(len(self), dtype=torch.bool).index_fill_(0, order[positions], True)
        return self[chosen], self[~chosen]

    def at_most(self, size: int | None) -> "Split":
        return self if size is None or size >= len(self) else self.cut(size)[0]


@dataclass(frozen=True)
class Source:
    """A data set as it was found: some splits may be missing."""

    train: Split
    val: Split | None = None
    test: Split | None = None
    class_names: tuple[str, ...] | None = None
    augmentation: str = "none"
    """The set's usual augmentation."""
    val_size: int = 1000
    """The most images to hold out when the user names no number."""

    @classmethod
    def of(cls, splits: Mapping[str, Split], **more: Any) -> Self:
        """Without a training split, the first one stands in for it."""
        first, *others = splits.values()
        if not others:
            return cls(first, **more)
        return cls(splits.get("train", first), splits.get("val"), splits.get("test"), **more)

    def splits(self, **sizes: int | None) -> "Splits":
        """`make_splits`, remembered, since a sweep asks for the same ones run after run."""
        if vars(self).get("_cut", (None,))[0] != sizes:
            vars(self)["_cut"] = sizes, make_splits(self, **sizes)
        return vars(self)["_cut"][1]

    def split_for(self, role: str) -> Split:
        """The "val" or "test" split, or else the only one."""
        if self.val is None and self.test is None:
            return self.train
        if (split := getattr(self, role)) is None:
            raise InputError(f"The data has several splits, but none is the {role} split.")
        return split


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split
    test: Split
    class_names: tuple[str, ...]

    def by_name(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val, "test": self.test}


def make_splits(
    source: Source,
    *,
    train_size: int | None = None,
    val_size: int | None = None,
    usual_val_size: int | None = None,
    test_size: int | None = None,
    classes: int | None = None,
) -> Splits:
    """Cut the missing splits from the training data, and limit each to its size."""
    class_names = _class_names(source, classes)
    check_side(source.train.image_shape[1:])
    given = {"training": source.train, "validation": source.val, "test": source.test}
    check_apart({name: s.groups for name, s in given.items() if s and s.groups is not None})
    for name, split in given.items():
        if split and split.groups is None and source.train.groups is not None:
            announce(f"The {name} split has no groups, so it is not checked for shared ones.")
    test, train = cut_test(source, train_size, test_size)
    val = source.val
    if val is None:
        usual = min(_tenth(source, train_size), usual_val_size or source.val_size)
        val, train = _hold_out(train, val_size or usual, "validation")
    test = _in_memory(test, "test", train.image_shape)
    val = _in_memory(val.at_most(val_size), "val", train.image_shape)
    return Splits(train.at_most(train_size), val, test, class_names)


def cut_test(source: Source, train_size: int | None, test_size: int | None) -> tuple[Split, Split]:
    """The test split, and the training images that are left."""
    test, train = source.test, source.train
    if test is None:
        usual = min(_tenth(source, train_size), _MAX_CUT_TEST_IMAGES)
        test, train = _hold_out(train, test_size or usual, "test")
    return test.at_most(test_size), train


def _tenth(source: Source, train_size: int | None) -> int:
    return max(1, min(len(source.train), train_size or len(source.train)) // 10)


def _hold_out(train: Split, size: int, purpose: str) -> tuple[Split, Split]:
    if train.groups is not None:
        chosen = whole_groups(train.groups, train.labels, size)
        size = int(chosen.sum())
    if size > len(train) - 2:
        raise InputError(
            f"Cannot hold out {size} of {len(train)} training images as the {purpose} split: "
            "at least 2 must remain."
        )
    how = "" if train.groups is None else ", in whole groups"
    announce(f"Holding out {size:,} of {len(train):,} training images as the {purpose} split{how}.")
    return train.cut(size) if train.groups is None else (train[chosen], train[~chosen])


def _in_memory(split: Split, name: str, shape: tuple[int, int, int]) -> Split:
    evaluated = _BYTES_A_VALUE_IN_EVALUATION * len(split) * math.prod(shape) * (name == "test")
    spelt = "validation" if name == "val" else name
    cure = f"Set {name}_size (--{name}-size), or lower image_size."
    require(split.bytes + evaluated, f"The {spelt} split", cure)
    split = split.with_channels(shape[0])
    if split.image_shape != shape:
        raise InputError(
            f"The {spelt} images have shape {split.image_shape}, "
            f"but the training images have {shape}."
        )
    with if_out_of_memory(cure):
        return split.loaded()


def _class_names(source: Source, declared: int | None) -> tuple[str, ...]:
    given = [split for split in (source.train, source.val, source.test) if split is not None]
    highest = max(int(split.labels.max()) for split in given)
    known = declared or len(source.class_names or ())
    classes = known or int(source.train.labels.max()) + 1
    present = source.train.labels.unique()
    if highest >= classes or classes > MAX_CLASSES or (not known and 2 * len(present) < classes):
        raise InputError(
            f"Label {highest} is out of range: the training data has {len(present)} classes. "
            f"Number the classes from 0, or declare their count (at most {MAX_CLASSES:,}) "
            "with classes=N."
        )
    if len(present) < 2:
        raise InputError("The training data must hold at least two classes.")
    if len(present) < classes:
        announce(f"{classes - len(present)} of the {classes} classes have no training images.")
    names = source.class_names or ()
    return names[:classes] + tuple(map(str, range(len(names), classes)))
