"""Named sets and users' files, turned into batches on the device."""

from phaseguard.data.augment import AUGMENTATIONS, Augmentation
from phaseguard.data.batches import Batches
from phaseguard.data.sources import load_source, load_split
from phaseguard.data.splits import Source, Split, Splits, make_splits

__all__ = [
    "AUGMENTATIONS",
    "Augmentation",
    "Batches",
    "Source",
    "Split",
    "Splits",
    "load_source",
    "load_split",
    "make_splits",
]
