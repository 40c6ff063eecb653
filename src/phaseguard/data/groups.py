"""Keeping each group, such as one patient's images, within one split."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from phaseguard.errors import InputError
from phaseguard.randomness import keyed_generator


def check_groups(values: Any, count: int) -> np.ndarray:
    """A name for each image."""
    groups = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if groups.shape not in ((count,), (count, 1)):
        raise InputError(
            f"groups needs one entry for each of the {count} images, but has shape {groups.shape}."
        )
    names = groups.reshape(-1).astype(str)
    if len(missing := np.isin(names, ["", "nan", "None", "<NA>"]).nonzero()[0]):
        raise InputError(f"Image {missing[0]} has no group. Give it one of its own.")
    return names


def check_apart(splits: Mapping[str, np.ndarray]) -> None:
    for (first, ours), (second, theirs) in combinations(splits.items(), 2):
        if len(shared := np.intersect1d(ours, theirs)):
            raise InputError(
                f"The group {str(shared[0])!r} is in both the {first} and the {second} split "
                f"({len(shared):,} in all), which would flatter the figures. Move each to one."
            )


def whole_groups(groups: np.ndarray, labels: Tensor, size: int) -> Tensor:
    """A mask of about `size` images, in proportion to their classes. Each class keeps a group."""
    names, members = np.unique(groups, return_inverse=True)
    counts = csr_array((np.ones(len(labels)), (members, labels.numpy())))
    totals = labels.bincount().numpy()
    wanted, taken = totals * size / len(labels), np.zeros(len(totals))
    chosen, costs = np.zeros(len(names), bool), np.full(len(names), np.inf)
    for group in torch.randperm(len(names), generator=keyed_generator("groups")).tolist():
        entries = slice(counts.indptr[group], counts.indptr[group + 1])
        classes, added = counts.indices[entries], counts.data[entries]
        if (taken[classes] + added < totals[classes]).all():
            lacking = wanted[classes] - taken[classes]
            costs[group] = (((lacking - added) ** 2 - lacking**2) / totals[classes]).sum()
            if costs[group] < 0:
                chosen[group] = True
                taken[classes] += added
    if np.isinf(costs).all():
        raise InputError(
            f"None of the {len(names)} groups can be held out without taking a whole class from "
            "the training data. Give val= and test=, or use finer groups."
        )
    chosen[costs.argmin()] = True  # even if every group is larger than what is wanted
    return torch.from_numpy(chosen[members])
