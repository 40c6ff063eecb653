"""One budget's attack on a subject: what has been found, and what each stage cost."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from phaseguard.attacks import is_correct
from phaseguard.attacks.pool import Hunt
from phaseguard.evaluation.result import Stage
from phaseguard.evaluation.subject import Subject
from phaseguard.progress import Report
from phaseguard.randomness import Noise
from phaseguard.threat import Threat


class Campaign:
    def __init__(
        self, subject: Subject, threat: Threat, wanted: Tensor, seed: int, report: Report
    ) -> None:
        """Attack the images that `wanted` marks; the others are known to hold or to be wrong."""
        self.subject, self.threat, self.wanted, self.seed = subject, threat, wanted, seed
        self.noise = Noise(seed, subject.device)
        self.stages: list[Stage] = []
        self.reasons: list[str] = []
        self.done = 0.0
        """A guess at the share of the work that is done, for the progress bar."""
        self._report = report
        self._stage_name = ""
        points = torch.empty(subject.images.shape, dtype=subject.dtype)
        for indices in subject.batches(subject.everyone):
            points[indices.cpu()] = subject.pixels(indices).cpu()
        self.hunt = Hunt(
            pixels=self._pixels,
            labels=subject.labels,
            tolerance=subject.tolerances,
            margins=subject.margins.nan_to_num(),
            points=points,
            saw_nan=torch.stack([subject.predictions < 0, torch.zeros_like(wanted)], 1),
        )

    @property
    def alive(self) -> Tensor:
        return self.wanted & ~self.hunt.broken

    @property
    def standing(self) -> int:
        return int(self.alive.sum())

    def survivors(self) -> Tensor:
        return self.alive.nonzero()[:, 0]

    def _pixels(self, indices: Tensor) -> Tensor:
        self._report(self.done, f"{self._stage_name}, {self.standing:,} standing")
        return self.subject.pixels(indices)

    @contextmanager
    def stage(self, name: str, attacked: Callable[[], int] | None = None) -> Iterator[None]:
        """Book the block's passes, time and broken images under `name`."""
        meter, self._stage_name = self.subject.net.meter, name
        alive, passes, began = self.standing, meter.passes, time.perf_counter()
        yield
        broken, seconds = alive - self.standing, time.perf_counter() - began
        if meter.passes > passes:
            count = attacked() if attacked else alive
            self.stages.append(Stage(name, count, broken, meter.passes - passes, seconds))

    def try_points(self, attack: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Score `attack(indices, clean images)` on the survivors, a batch at a time."""
        for indices in self.subject.batches(self.survivors()):
            points = attack(indices, self.hunt.pixels(indices))
            logits = self.subject.net.logits(points)
            self.hunt.offer(indices, points, self.hunt.score(indices, logits))

    def verify(self) -> tuple[Tensor, Tensor]:
        """Which images are truly broken, and the adversarial images. Every attack ends here."""
        subject, points = self.subject, self.hunt.points
        claimed, broken = self.wanted & self.hunt.broken, torch.zeros_like(self.wanted)
        close = self.wanted & (self.hunt.margins <= self.hunt.tolerance)
        with self.stage("verify", lambda: int(close.sum())):
            for indices in subject.batches(close.nonzero()[:, 0]):
                found = points[indices.cpu()].to(subject.device)
                fooled = ~is_correct(subject.judge.logits(found), subject.labels[indices])
                broken[indices] = fooled & self.threat.allows(subject.pixels(indices), found)
        for indices in subject.batches((self.wanted & ~broken).nonzero()[:, 0]):
            points[indices.cpu()] = subject.pixels(indices).cpu()
        if failed := int((claimed & ~broken).sum()):
            self.reasons.append(
                f"{failed} adversarial images failed their re-check and count as robust."
            )
        return broken, points
