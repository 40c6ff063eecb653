"""Training batches, made on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from phaseguard.data.arrays import to_pixels
from phaseguard.data.augment import Augmentation
from phaseguard.data.loading import read_ahead
from phaseguard.data.splits import Split
from phaseguard.data.streams import Stream, fits
from phaseguard.errors import InputError
from phaseguard.progress import announce
from phaseguard.randomness import keyed_generator
from phaseguard.ranks import ALONE, Ranks


class Batches:
    """Any batch of any epoch on demand, so a run can resume at any step.

    All batches have one size. The images left over differ from epoch to epoch.
    """

    def __init__(
        self,
        split: Split,
        size: int,
        augmentation: Augmentation,
        seed: int,
        device: torch.device,
        ranks: Ranks = ALONE,
        stream: bool | None = None,
    ) -> None:
        """`stream` leaves the images where they are; None does so if they do not fit the device."""
        self.ranks, self.whole_size = ranks, min(size, len(split))
        if self.whole_size % ranks.size:
            raise InputError(
                f"The batch_size, {self.whole_size}, does not divide among {ranks.size} ranks."
            )
        self.size = self.whole_size // ranks.size
        """This rank's share."""
        self.per_epoch = len(split) // self.whole_size
        self.examples = len(split)
        self.image_shape = split.image_shape
        self._labels = split.labels.to(device)
        at_hand = device.type == "cpu" and not isinstance(split.store, Stream)
        if stream is None and not at_hand and not fits(split.bytes, device):
            announce(f"The training images do not fit on {device}, so they are streamed.")
            stream = True
        self._split = split if stream or at_hand else split.loaded(device)
        self._streams = bool(stream)
        self._ahead: Iterator[Tensor] = iter(())
        self._next: tuple[int, int] | None = None
        self._augmentation = augmentation
        self._seed = seed
        self._shuffle(0)

    def get(self, epoch: int, number: int) -> tuple[Tensor, Tensor, Tensor]:
        """Images, labels and the examples' indices in the split."""
        return self.assemble_batch(*self.select_inputs(epoch, number))

    def select_inputs(self, epoch: int, batch_index: int) -> tuple[Tensor, ...]:
        """The host's part of `get`: the arguments of `assemble_batch`."""
        if epoch != self._epoch:
            self._shuffle(epoch)
        inputs = self._order[batch_index], self._draws[batch_index]
        return (*inputs, self._streamed(epoch, batch_index)) if self._streams else inputs

    def assemble_batch(
        self, indices: Tensor, draws: Tensor, streamed_images: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The device's part of `get`, which a CUDA graph can capture."""
        images = self._split.read(indices) if streamed_images is None else streamed_images
        bounds = self._split.bounds
        images = to_pixels(self._augmentation.move(images, draws), bounds)
        return self._augmentation.finish(images, draws, bounds), self._labels[indices], indices

    def _streamed(self, epoch: int, number: int) -> Tensor:
        """The rest of the epoch is read ahead. A batch that is replayed is read once."""
        if self._next != (epoch, number + 1):
            if self._next != (epoch, number):
                rest, pin = self._order[number:].cpu(), self._labels.is_cuda
                parallel = isinstance(self._split.store, Stream)
                self._ahead = read_ahead(self._split.read, rest, parallel=parallel, pin=pin)
            self._latest, self._next = next(self._ahead), (epoch, number + 1)
        return self._latest.to(self._labels.device, non_blocking=True, copy=True)

    def _shuffle(self, epoch: int) -> None:
        device = self._labels.device
        generator = keyed_generator(self._seed, "batches", epoch, device=device)
        self._epoch = epoch
        order = torch.randperm(self.examples, generator=generator, device=device)
        draw_count = self._augmentation.draw_count
        draws = torch.rand(self.examples, draw_count, generator=generator, device=device)
        used, shares = self.per_epoch * self.whole_size, (-1, self.ranks.size, self.size)
        self._order, self._draws = (
            each[:used].unflatten(0, shares)[:, self.ranks.rank] for each in (order, draws)
        )
