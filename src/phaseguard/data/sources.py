"""Whatever a user passes as data, read into a `Source`."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from phaseguard.data.datasets import at_wanted_size, dataset_of, read_dataset
from phaseguard.data.folders import read_class_folders
from phaseguard.data.groups import check_groups
from phaseguard.data.named import NAMED_SETS
from phaseguard.data.splits import Source, Split
from phaseguard.data.wanted import Wanted
from phaseguard.errors import InputError, first_line, unknown
from phaseguard.memory import if_out_of_memory

_ROLES = ("train", "val", "test")


def load_source(data: Any, *, val: Any = None, test: Any = None, **how: Any) -> Source:
    """Read a name, a path, an (x, y) pair or a Dataset; `val` and `test` replace its splits.

    `how` holds the fields of `Wanted`.
    """
    wanted = Wanted(**how)
    source = _read(data, wanted)
    if wanted.groups is not None and source.train.groups is None:
        if isinstance(wanted.groups, str):
            raise InputError(
                f"groups={wanted.groups!r} must be a pattern for class folders, or name an array "
                "of an .npz file. For other data, give a list with each image's group."
            )
        groups = check_groups(wanted.groups, len(source.train))
        source = replace(source, train=replace(source.train, groups=groups))
    # A list of groups speaks of the training images alone.
    how["groups"] = wanted.groups if isinstance(wanted.groups, str) else None
    given: dict[str, Any] = {
        role: load_split(each, role, class_names=source.class_names, **how)
        for role, each in (("val", val), ("test", test))
        if each is not None
    }
    return replace(source, **given)


def load_split(
    data: Any, role: str, *, class_names: tuple[str, ...] | None = None, **how: Any
) -> Split:
    """The split of `data` for `role`, labelled to match `class_names`."""
    source = _read(data, replace(Wanted(**how), needs_train=False))
    split = source.split_for(role)
    if not (class_names and source.class_names) or class_names == source.class_names:
        return split
    if class_names == tuple(map(str, range(len(class_names)))) and not any(
        name in class_names for name in source.class_names
    ):
        return split  # the model's classes have numbers only, so there are no names to match
    numbers = {name: label for label, name in enumerate(class_names)}
    for name in source.class_names:
        if name not in numbers:
            raise unknown(f"class in the {role} data:", name, class_names)
    labels = torch.tensor([numbers[name] for name in source.class_names])
    return replace(split, labels=labels[split.labels])


def _read(data: Any, wanted: Wanted) -> Source:
    with if_out_of_memory("Lower image_size, or stream class folders or a Dataset (--stream)."):
        source = _as_found(data, wanted)
    splits = {role: getattr(source, role) for role in _ROLES}
    resized: dict[str, Any] = {r: at_wanted_size(s, wanted) for r, s in splits.items() if s}
    return replace(source, **resized)


def _as_found(data: Any, wanted: Wanted) -> Source:
    if isinstance(data, str) and data in NAMED_SETS:
        return NAMED_SETS[data](wanted)
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        if path.is_dir():
            return read_class_folders(path.absolute(), wanted)
        if path.exists():
            return _read_npz(path, wanted)
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"The data {path} does not exist.")
        raise unknown("data set", str(data), NAMED_SETS)
    if isinstance(data, tuple | list) and len(data) == 2:
        return Source(Split.of(data[0], data[1], wanted.bounds))
    if isinstance(data, Dataset | DataLoader):
        return read_dataset(dataset_of(data) if isinstance(data, DataLoader) else data, wanted)
    raise InputError(
        f"Data must be a name, a path, an (x, y) pair or a Dataset, not {type(data).__name__}."
    )


def _read_npz(path: Path, wanted: Wanted) -> Source:
    group = wanted.groups.lower() if isinstance(wanted.groups, str) else ""
    used = {group, *(f"{kind}_{role}" for kind in ("x", "y", group) for role in _ROLES)}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {key.lower(): archive[key] for key in archive if key.lower() in used}
            held = ", ".join(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an .npz file ({first_line(error)}).") from None
    names = [name for name in _ROLES if {f"x_{name}", f"y_{name}"} & set(arrays)]
    for name in ["train", *names] if wanted.needs_train or not names else names:
        for key in (f"x_{name}", f"y_{name}"):
            if key not in arrays:
                raise InputError(f"{path} has no array {key!r}; it holds: {held}.")
    splits = {}
    for name in names:
        split = Split.of(arrays[f"x_{name}"], arrays[f"y_{name}"], wanted.bounds)
        groups = arrays.get(f"{group}_{name}", arrays.get(group) if name == names[0] else None)
        splits[name] = replace(
            split, groups=None if groups is None else check_groups(groups, len(split))
        )
    return Source.of(splits)
