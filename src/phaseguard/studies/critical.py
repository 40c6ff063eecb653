"""`critical_eps`: the budget at which half of the runs end in catastrophic overfitting."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from phaseguard.errors import InputError
from phaseguard.monitoring.rules import tells_classes_apart
from phaseguard.progress import announce
from phaseguard.report.studies import phase_diagram, write_search_page
from phaseguard.report.style import encode
from phaseguard.runs import Record
from phaseguard.runs.storage import write_atomically, write_json
from phaseguard.studies.runner import Runner, Settings, prepare_folder, split_resources
from phaseguard.sweeps.grid import MAX_RUNS, label
from phaseguard.sweeps.search import LEAST_ROUNDS, finding, search
from phaseguard.sweeps.tables import Row
from phaseguard.threat import parse_eps

_FILES = ("search.json", "phase-diagram.png", "report.html")
_TOLERANCE = 1 / 7
"""Of the range."""


@dataclass(frozen=True)
class CriticalBudget:
    eps: float | None
    """None if the range holds no such budget. `finding` then says what it does hold."""
    interval: tuple[float, float] | None
    """90%."""
    finding: str
    runs: int
    passes: int
    steps: int | None
    setup: dict[str, Any] = field(repr=False)
    """What the figure holds for."""
    trials: list[Row] = field(repr=False)
    curve: dict[str, list[float]] = field(repr=False)
    """The chance of collapse along the range."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def plot(self) -> Figure:
        """The phase diagram."""
        return phase_diagram([self.to_dict()])


def critical_eps(
    model: Any,
    data: Any,
    *,
    low: float | str,
    high: float | str,
    method: Any = "fgsm",
    steps: int | Sequence[int] | None = None,
    tolerance: float | str | None = None,
    max_runs: int = 24,
    out: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """A `CriticalBudget` between `low` and `high`, or a list of them for a list of `steps`.

    The search ends when the interval is no wider than `tolerance`, by default a seventh of the
    range. `settings` are those of `sweep`. With `out`, the same call resumes.
    """
    start, end = parse_eps(low), parse_eps(high)
    width = _TOLERANCE * (end - start) if tolerance is None else parse_eps(tolerance)
    counts = list(steps) if isinstance(steps, Sequence) else [steps]
    if not start < end:
        raise InputError(f"low must be below high, unlike {low} and {high}.")
    if not (isinstance(max_runs, int) and 2 <= max_runs <= MAX_RUNS):
        raise InputError(f"max_runs must be from 2 to {MAX_RUNS:,}, not {max_runs!r}.")
    if "eps" in settings:
        raise InputError("The search chooses eps. Give low and high instead.")
    if steps is not None and not all(isinstance(each, int) and each > 0 for each in counts):
        raise InputError(f"Step counts must be whole numbers from 1, unlike {steps}.")
    if not counts or counts != sorted(set(counts)):  # type: ignore[type-var]
        raise InputError(f"Step counts must rise, unlike {steps}.")
    resources, shared = split_resources(
        {"model": model, "data": data, "method": method, **settings}
    )
    shared = {"stop_on_collapse": True} | shared
    with ExitStack() as stack:
        home = Path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="phaseguard-")))
        runner = stack.enter_context(
            Runner(home / "runs", resources, progress=False, reports=bool(out))
        )
        for count in counts:  # every mistake shows before the first run
            runner.plan(_with_steps(shared, count) | {"eps": end})
        folder, found = prepare_folder(home, "critical-eps", _FILES), []
        for count in counts:
            asked = _with_steps(shared, count)
            found.append(_search(runner, asked, (start, end), width, max_runs, progress))
            # More steps hold at least as far, so the next search starts here, as the paper's does.
            start = min(found[-1].eps or start, end - min(width, end - start))
    if out:
        _write(folder, [each.to_dict() for each in found])
    return found if isinstance(steps, Sequence) else found[0]


def _with_steps(settings: Settings, steps: int | None) -> Settings:
    if steps is None:
        return settings
    algorithm_1 = {"step_size": 1 / steps} if settings["method"] == "fgsm" else {}
    return algorithm_1 | settings | {"steps": steps}


def collapsed(record: Record) -> bool | None:
    """None for a run that diverged or learnt no more than a constant."""
    assert record.result
    kind, final = record.result["verdict"]["kind"], record.result["final"]["evaluation"]
    if kind == "catastrophic-overfitting":
        return True
    learnt = final["clean_interval"][0] > final["majority_baseline"] or tells_classes_apart(final)
    return None if not learnt or kind in ("diverged", "constant-predictor") else False


def _search(
    runner: Runner,
    settings: Settings,
    span: tuple[float, float],
    tolerance: float,
    max_runs: int,
    progress: bool,
) -> CriticalBudget:
    trials: list[Row] = []
    setup = {name: label(value) for name, value in settings.items() if name != "seed"}

    def trial(budgets: Sequence[float], done: int) -> list[bool | None]:
        seeds = enumerate(budgets, settings.get("seed", 0) + done)
        points = [{"eps": eps, "seed": seed} for seed, eps in seeds]
        outcomes = runner.run([runner.plan(settings | point) for point in points], max_runs // 2)
        for point, outcome in zip(points, outcomes, strict=True):
            if outcome.error:
                raise InputError(f"The run at ε = {point['eps']:g} failed: {outcome.error}")
            record = outcome.record()
            trials.append(point | outcome.row() | {"collapsed": collapsed(record)})
            setup.update(_resolved(record))
            if progress:
                announce(f"Run {len(trials)}: ε = {point['eps']:g}, {trials[-1]['verdict']}.")
        return [each["collapsed"] for each in trials[done:]]

    at_once = runner.place(settings.get("device"), max(1, max_runs // LEAST_ROUNDS)).size
    posterior = search(trial, *span, tolerance=tolerance, max_runs=max_runs, at_once=at_once)
    bracketed = posterior.is_bracketed()
    return CriticalBudget(
        eps=posterior.quantiles(0.5)[0] if bracketed else None,
        interval=posterior.interval() if bracketed else None,
        finding=finding(posterior, tolerance),
        runs=len(trials),
        passes=sum(each["passes"] for each in trials),
        steps=settings.get("steps"),
        setup=setup | {"low": span[0], "high": span[1]},
        trials=trials,
        curve={"eps": posterior.candidates.tolist(), "chance": posterior.mean_curve().tolist()},
    )


def _resolved(record: Record) -> dict[str, Any]:
    method = record.method
    names = ("epochs", "batch_size", "optimizer", "lr", "weight_decay", "schedule", "augmentation")
    return {name: method[name] for name in names} | {
        "attack": method["perturbation"],
        "norm": record.config["identity"]["threat"]["norm"],
        "train_size": record.config["split_sizes"]["train"],
    }


def _write(folder: Path, searches: list[dict[str, Any]]) -> None:
    write_json(folder / "search.json", {"searches": searches})
    write_atomically(folder / "phase-diagram.png", encode(phase_diagram(searches), "png"))
    write_search_page(folder / "report.html", searches)
