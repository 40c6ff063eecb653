"""Following a run's free signals, and paying for a probe when they turn."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from phaseguard.accel import Net
from phaseguard.data import Split
from phaseguard.monitoring.probe import Prober, Reading, most_passes
from phaseguard.monitoring.rules import CollapseRule
from phaseguard.monitoring.signals import AttackStep, Signals, measure, turn
from phaseguard.monitoring.verdict import Course
from phaseguard.ranks import ALONE, Ranks

SINGLE_STEP_PASSES = 5
SHARE_OF_PASSES = 0.05
ROUTINE_SHARE = 0.8
"""Of the passes for monitoring. The rest is a purse for checks after an alarm."""
LEAST_ROUTINE_IMAGES = 256
_CHECK_IMAGES = 64


class Watch:
    def __init__(
        self, split: Split, prober: Prober, images: int, rule: CollapseRule, ranks: Ranks = ALONE
    ) -> None:
        self.prober, self.rule, self.ranks = prober, rule, ranks
        self.probed, self.spare = split.cut(min(images, len(split)))
        self.chance = int(self.probed.labels.bincount().max()) / len(self.probed)
        self.readings: list[Reading] = []
        self.windows: list[Signals] = []
        self.turns: list[dict[str, Any]] = []
        self.sums: Tensor | None = None
        self.purse = 0.0
        """Passes that may still go to probes beyond the routine ones."""
        self.passes = 0

    @property
    def routine_passes(self) -> int:
        """The most that a routine reading can cost."""
        return len(self.probed) * most_passes()

    def observe(self, step: AttackStep) -> None:
        self.add_signal_terms(measure(step))

    def add_signal_terms(self, terms: Tensor) -> None:
        terms = terms.clone()  # a CUDA graph overwrites its outputs
        self.ranks.average([terms])
        self.sums = terms if self.sums is None else self.sums.to(terms.device) + terms

    def close_window(self, step: int, net: Callable[[], Net], warming_up: bool = False) -> bool:
        """Read the signals since the last call, and check a turn. True if there were any."""
        signals = None if self.sums is None else Signals.from_sums(step, self.sums)
        self.sums = None
        if signals is None:
            return False
        self.windows.append(signals)
        if not warming_up and (reason := turn(self.windows)):
            self.turns.append({"step": step, "reason": reason})
            few = self.probed.at_most(_CHECK_IMAGES)
            if self.purse >= len(few) * most_passes() and not self.course().collapse():
                self.readings.append(replace(self.read(net(), few, step), routine=False))
        return True

    def take_reading(self, net: Net, step: int, **context: Any) -> Reading:
        self.purse += self.routine_passes  # what it does not spend is left for checks
        self.readings.append(replace(self.read(net, self.probed, step), **context))
        return self.readings[-1]

    def read(self, net: Net, split: Split, step: int) -> Reading:
        """The first rank reads for all, since their BatchNorm statistics differ."""
        before = net.meter.passes
        reading, net.meter.passes = self.ranks.from_leader(
            lambda: (self.prober.read(net, split, step), net.meter.passes)
        )
        self.purse -= net.meter.passes - before
        self.passes += net.meter.passes - before
        return reading

    def course(self, **more: Any) -> Course:
        turns = [each["step"] for each in self.turns]
        return Course(self.readings, self.chance, turns, rule=self.rule, **more)

    def record(self) -> dict[str, Any]:
        return {
            "chance": self.chance,
            "passes": self.passes,
            "readings": [asdict(reading) for reading in self.readings],
            "signals": [asdict(window) for window in self.windows],
            "turns": self.turns,
        }

    def state_dict(self) -> dict[str, Any]:
        return self.record() | {"sums": self.sums, "purse": self.purse}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.readings = [Reading(**each) for each in state["readings"]]
        self.windows = [Signals(**each) for each in state["signals"]]
        self.turns, self.purse, self.passes = list(state["turns"]), state["purse"], state["passes"]
        self.sums = None if state["sums"] is None else torch.as_tensor(state["sums"]).clone()
