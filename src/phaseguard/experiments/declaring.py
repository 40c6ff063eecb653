"""What an experiment is made of."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from torch import Tensor, nn

from phaseguard.analysis.attacked import attacked_accuracy
from phaseguard.data import Split
from phaseguard.errors import InputError
from phaseguard.progress import silence
from phaseguard.runs import Record, RunFolder
from phaseguard.studies.runner import Runner, Settings
from phaseguard.sweeps.tables import Row
from phaseguard.training.plan import Plan, plan_of


class Claim(NamedTuple):
    paper: str
    ours: str
    held: bool | None
    """None if what the claim is about did not occur, or if the difference is within noise."""

    @property
    def outcome(self) -> str:
        return "inconclusive" if self.held is None else "held" if self.held else "did not hold"


def exceeds(first: float, second: float, images: int, around: float | None = None) -> bool | None:
    """None within a standard error of the difference between two accuracies near `around`."""
    level = (first + second) / 2 if around is None else around
    noise = math.sqrt(2 * max(level * (1 - level), 1 / images) / images)
    return None if abs(first - second) <= noise else first > second


class Findings(NamedTuple):
    rows: list[Row]
    figure: Figure
    claims: list[Claim]


class Declared(NamedTuple):
    """A run that an experiment needs. `labels` begin its rows in the results."""

    labels: Row
    settings: Settings


@lru_cache(2)
def _recent_plan(make: Callable[[], Plan]) -> Plan:
    """A plan holds a model, and an experiment can have a thousand runs."""
    return make()


@dataclass
class Trained:
    labels: Row
    record: Record
    make_plan: Callable[[], Plan]

    @property
    def plan(self) -> Plan:
        return _recent_plan(self.make_plan)

    @property
    def result(self) -> dict[str, Any]:
        assert self.record.result
        return self.record.result

    @property
    def collapsed(self) -> bool:
        return self.result["verdict"]["kind"] == "catastrophic-overfitting"

    @property
    def test_images(self) -> int:
        return self.record.config["split_sizes"]["test"]

    def model(self, which: str | int = "final") -> nn.Module:
        return self.plan.with_weights(RunFolder(self.record.path).read_weights(which))

    def pair(self, role: str) -> tuple[Tensor, Tensor]:
        split: Split = getattr(self.plan.splits, role)
        return split.images, split.labels

    def figure(self, which: str, kind: str) -> float:
        return self.result[which]["evaluation"][f"{kind}_accuracy"]

    def pgd_20(self, which: str = "final") -> float:
        """The papers' own measure, with steps of a quarter of the budget."""
        threat = vars(self.plan.threat)
        return attacked_accuracy(self.model(which), *self.pair("test"), steps=20, **threat)


@dataclass
class Lab:
    """Trains declared runs, or finds them finished."""

    runner: Runner
    paper: bool
    files: dict[str, str] = field(default_factory=dict)
    """Stand-ins for named sets."""
    shared: Settings = field(default_factory=dict)

    def train(self, runs: Iterable[Declared]) -> list[Trained]:
        runs = list(runs)
        asked = [self._located(run.settings) for run in runs]
        # Enough to keep every worker busy, however few runs the first call has.
        outcomes = self.runner.run(self.runner.plan_all(asked), expected=1024, shared_by=1)
        for run, outcome in zip(runs, outcomes, strict=True):
            if outcome.error:
                raise InputError(f"The run {run.labels} failed: {outcome.error}")
        return [
            Trained(run.labels, outcome.record(), partial(self.plan, each))
            for run, outcome, each in zip(runs, outcomes, asked, strict=True)
        ]

    def plan(self, settings: Settings) -> Plan:
        with silence():
            return plan_of(self._located(settings), self.runner.read)

    def _located(self, settings: Settings) -> Settings:
        data = settings["data"]
        return (
            settings
            | self.shared
            | {"data": self.files.get(data, data) if isinstance(data, str) else data}
        )


@dataclass(frozen=True)
class Experiment:
    title: str
    perform: Callable[[Lab, list[Declared]], Findings]
    declare: Callable[[bool], list[Declared]] = lambda paper: []
    """Every run that it may need, at the paper's scale or the small one. One that starts from
    another's results is declared with the original model and data in their place."""
