"""The data sets that have a name."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from phaseguard.data.folders import files_in, is_image, read_splits
from phaseguard.data.splits import Source, Split
from phaseguard.data.wanted import Wanted
from phaseguard.errors import InputError, first_line


def data_root(given: str | Path | None = None) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(given or os.environ.get("PHASEGUARD_DATA") or cache / "phaseguard").expanduser()


def _mnist_5k(wanted: Wanted) -> Source:
    with (files("phaseguard.data") / "bundled/mnist-5k.npz").open("rb") as file:
        arrays = np.load(file)
        train, test = (
            Split.of(arrays[f"x_{split}"], arrays[f"y_{split}"], wanted.bounds)
            for split in ("train", "test")
        )
    return Source(train, test=test)


def _from_torchvision(class_name: str, expected: str, augmentation: str, wanted: Wanted) -> Source:
    from torchvision import datasets

    root = data_root(wanted.root)

    def read(split: str) -> Any:
        which = {"split": split} if class_name == "SVHN" else {"train": split == "train"}
        try:
            # torchvision prints as it downloads, and standard output belongs to the result.
            with redirect_stdout(sys.stderr):
                with suppress(RuntimeError):
                    return getattr(datasets, class_name)(root, **which)
                root.mkdir(parents=True, exist_ok=True)
                with FileLock(root / ".download.lock"):  # the ranks of a run all get here at once
                    return getattr(datasets, class_name)(root, download=True, **which)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{class_name} is not under {root} and could not be downloaded "
                f"({first_line(error)}). Put {expected} there, or point --data-root or "
                "PHASEGUARD_DATA at the folder that holds it."
            ) from None

    sets = read("train"), read("test")
    train, test = (
        Split.of(each.data, each.labels if class_name == "SVHN" else each.targets, wanted.bounds)
        for each in sets
    )
    names = None if class_name in ("MNIST", "SVHN") else tuple(sets[0].classes)
    return Source(train, test=test, class_names=names, augmentation=augmentation)


def _tiny_imagenet(wanted: Wanted) -> Source:
    """The official test images have no labels, so the official validation split is the test."""
    root = data_root(wanted.root)
    folder = root / "tiny-imagenet-200"
    try:
        names = sorted((folder / "wnids.txt").read_text("utf-8-sig").split())
        lines = (folder / "val/val_annotations.txt").read_text("utf-8-sig").splitlines()
        labels = {name: label for label, name in enumerate(names)}
        rows = [line.split() for line in lines if line.strip()]
        test = [(folder / "val/images" / row[0], labels[row[1]]) for row in rows]
        if not test:
            raise LookupError("val_annotations.txt is empty")
        train = [
            (file, labels[name])
            for name in names
            for file in filter(is_image, files_in(folder / "train" / name))
        ]
    except (OSError, LookupError, UnicodeError) as error:
        raise InputError(
            f"Cannot read Tiny-ImageNet under {root} ({first_line(error)}). Unzip "
            "tiny-imagenet-200.zip there, or point --data-root or PHASEGUARD_DATA at the "
            "folder that holds tiny-imagenet-200/."
        ) from None
    splits = read_splits({"train": train, "test": test}, replace(wanted, image_size=None))
    return Source(splits["train"], None, splits["test"], tuple(names), "crop-flip", val_size=2000)


NAMED_SETS: dict[str, Callable[[Wanted], Source]] = {
    "mnist-5k": _mnist_5k,
    "mnist": partial(_from_torchvision, "MNIST", "MNIST/raw/ (the four idx files)", "none"),
    "fashion-mnist": partial(
        _from_torchvision, "FashionMNIST", "FashionMNIST/raw/ (the four idx files)", "none"
    ),
    "svhn": partial(_from_torchvision, "SVHN", "train_32x32.mat and test_32x32.mat", "crop"),
    "cifar10": partial(_from_torchvision, "CIFAR10", "cifar-10-batches-py/", "crop-flip"),
    "cifar100": partial(_from_torchvision, "CIFAR100", "cifar-100-python/", "crop-flip"),
    "tiny-imagenet": _tiny_imagenet,
}
