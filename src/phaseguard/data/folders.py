"""Folders of images, with one sub-folder a class."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from phaseguard.data.files import SUFFIXES, Files
from phaseguard.data.splits import MAX_CLASSES, Source, Split
from phaseguard.data.streams import collect
from phaseguard.data.wanted import Wanted
from phaseguard.errors import InputError
from phaseguard.progress import announce

_SPLIT_OF_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_CLUTTER = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}


def read_class_folders(root: Path, wanted: Wanted) -> Source:
    """`root/CLASS/*`, or `root/train/CLASS/*` with `val` and `test` beside it if wished."""
    folders = _split_folders(root)
    if wanted.needs_train and "train" not in folders:
        raise InputError(f"{root} has the folders of {' and '.join(folders)}, but none for train.")
    classes = {split: _folders(folder) for split, folder in folders.items()}
    names = _class_names(classes)
    labels = {name: label for label, name in enumerate(names)}
    files = {
        split: [(file, labels[name]) for name in found for file in files_in(found[name])]
        for split, found in classes.items()
    }
    if others := [file for each in files.values() for file, _ in each if not is_image(file)]:
        announce(f"Leaving out {len(others):,} files of no known image type, such as {others[0]}.")
    files = {split: [each for each in files[split] if is_image(each[0])] for split in files}
    for split, listed in files.items():
        if not listed:
            raise InputError(f"Found no images in class folders under {folders[split]}.")
    groups = {
        split: _groups([file for file, _ in listed], folders[split], wanted.groups)
        for split, listed in files.items()
    }
    splits = {
        name: replace(split, groups=groups[name])
        for name, split in read_splits(files, wanted).items()
    }
    return Source.of(splits, class_names=tuple(names))


def _split_folders(root: Path) -> dict[str, Path]:
    found = _folders(root)
    splits: dict[str, Path] = {}
    for name, path in found.items():
        if (split := _SPLIT_OF_FOLDER.get(name.lower())) in splits:
            raise InputError(f"Both {splits[split]} and {path} would be the {split} split.")
        if split:
            splits[split] = path
    # "train" may also be a class, beside "car" and "bus"; a split has folders inside it.
    if not any(map(_folders, splits.values())):
        return {"train": root}
    others = (path for path in found.values() if path not in splits.values())
    for path in (path for path in others if any(map(is_image, files_in(path)))):
        if "train" not in splits:
            return {"train": root}  # such as the classes "valid" and "invalid"
        inner = _folders(path).keys()
        if len(splits) == 1 and inner and inner.isdisjoint(_folders(splits["train"])):
            raise InputError(
                f"{splits['train']} could be a split, or a class beside {path.name!r}. Pass that "
                "folder itself if it is a split, or move all classes into a new folder 'train'."
            )
        announce(f"Leaving out {path}, which is no split.")
    return dict(sorted(splits.items(), key=lambda pair: pair[0] != "train"))


def _class_names(classes: Mapping[str, Mapping[str, Path]]) -> list[str]:
    """Over all splits, so a class that one split lacks shifts no label."""
    names = sorted({name for found in classes.values() for name in found})
    if len(names) > MAX_CLASSES:
        raise InputError(f"There are {len(names):,} class folders; the limit is {MAX_CLASSES:,}.")
    first, *others = classes.values()
    spellings = {_loosely(name): path for name, path in first.items()}
    for name, path in (pair for found in others for pair in found.items()):
        if name not in first and _loosely(name) in spellings:
            raise InputError(
                f"{path} and {spellings[_loosely(name)]} look like one class. Spell them alike."
            )
    return names


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _composed(name: str) -> str:
    """macOS stores accents decomposed; the same name must mean the same everywhere."""
    return unicodedata.normalize("NFC", name)


def _folders(parent: Path) -> dict[str, Path]:
    with os.scandir(parent) as entries:
        found = [each.name for each in entries if each.is_dir() and not _is_clutter(each.name)]
    return dict(sorted((_composed(name), parent / name) for name in found))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_in(folder: Path) -> list[Path]:
    """At any depth, in order of name, without what operating systems leave behind."""
    with os.scandir(folder) as entries:
        listed = sorted(entries, key=lambda each: _composed(each.name))
    files: list[Path] = []
    for each in listed:
        if not _is_clutter(each.name):
            files += files_in(folder / each.name) if each.is_dir() else [folder / each.name]
    return files


def _groups(files: Sequence[Path], split: Path, pattern: object) -> np.ndarray | None:
    if pattern is None:
        return None
    try:
        search = re.compile(pattern).search  # type: ignore[call-overload]
    except (TypeError, re.error) as error:
        raise InputError(
            f"For class folders, groups must be a regular expression such as '^[^_]+' ({error})."
        ) from None
    groups = []
    for file in files:
        below_class = _composed("/".join(file.parts[len(split.parts) + 1 :]))
        if not (match := search(below_class)):
            raise InputError(f"groups={pattern!r} matches nothing in {below_class!r}, for {file}.")
        groups.append(match[1 if match.re.groups else 0])
    return np.array(groups, str)


def read_splits(
    files: Mapping[str, Sequence[tuple[Path, int]]], wanted: Wanted
) -> dict[str, Split]:
    """Decode every split to one size, channel count and bit depth."""
    everything = Files([each for listed in files.values() for each in listed], wanted.image_size)
    images, labels = collect(everything, wanted.bounds, wanted.stream)
    whole = Split(images, torch.tensor(labels), wanted.bounds)
    pieces = torch.arange(len(whole)).split([len(listed) for listed in files.values()])
    return {name: whole[rows] for name, rows in zip(files, pieces, strict=True)}
