"""Running experiments by name, and writing each one's figure, table and page."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from phaseguard.accel.tuning import rough_seconds
from phaseguard.accel.workers import local_devices
from phaseguard.errors import look_up
from phaseguard.experiments import budget_curves, comparisons, dynamics, induced, toy_figures
from phaseguard.experiments.declaring import Findings, Lab
from phaseguard.experiments.setups import DATA, DESCRIPTIONS
from phaseguard.methods import Distillation, Method, Task, build_recipe
from phaseguard.models import Shape, build_model
from phaseguard.progress import announce
from phaseguard.report.pages import write_page
from phaseguard.report.style import encode
from phaseguard.runs import describe, digest
from phaseguard.runs.storage import write_atomically
from phaseguard.studies.runner import Runner, Settings, prepare_folder, split_resources
from phaseguard.sweeps.tables import write_csv
from phaseguard.training.config import TrainConfig
from phaseguard.training.plan import INPUTS
from phaseguard.validated import validated

_CO = budget_curves.EXPERIMENTS | induced.EXPERIMENTS
_REBAT = dynamics.EXPERIMENTS | comparisons.EXPERIMENTS


def _in_order(name: str) -> list[Any]:
    return [int(piece) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


EXPERIMENTS = dict(
    sorted((toy_figures.EXPERIMENTS | _CO | _REBAT).items(), key=lambda pair: _in_order(pair[0]))
)
_GROUPS = {
    "theory": toy_figures.EXPERIMENTS,
    "co": toy_figures.EXPERIMENTS | _CO,
    "rebat": _REBAT,
    "all": EXPERIMENTS,
}
_EVALUATION_PASSES = 150
"""For a test image and checkpoint."""


@validated
class _Options:
    scale: Literal["small", "paper"] = "small"
    out: Path = Path("runs/papers")
    data: Mapping[str, str | Path] = field(default_factory=dict)
    data_root: Path | None = None
    device: Any = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name in self.data:
            look_up("data set", name, DATA)


def _expand(names: str | Sequence[str]) -> list[str]:
    choices = _GROUPS | {name: {name: each} for name, each in EXPERIMENTS.items()}
    names = [names] if isinstance(names, str) else names
    return list({each: None for name in names for each in look_up("experiment", name, choices)})


def reproduce(names: str | Sequence[str], **options: Any) -> list[dict[str, Any]]:
    """Run experiments or groups of them, and return each one's claims.

    Options: `scale` ("small" or "paper"), `out`, `data` (files to read for named sets),
    `data_root`, `device`, `progress`, and `workers` or `ray` as for `sweep`.
    """
    chosen, (resources, rest) = _expand(names), split_resources(options)
    given, results = _Options(**rest), []
    paper, home = given.scale == "paper", prepare_folder(given.out, "reproduce", ["small", "paper"])
    shared = {name: value for name in ("data_root", "device") if (value := getattr(given, name))}
    with Runner(home / "runs", resources, progress=given.progress, reports=paper) as runner:
        lab = Lab(runner, paper, {name: str(path) for name, path in given.data.items()}, shared)
        for name in chosen:
            experiment, began = EXPERIMENTS[name], time.perf_counter()
            runs = experiment.declare(paper)
            if runs and given.progress:
                announce(f"{name}: {experiment.title}")
            findings = experiment.perform(lab, runs)
            setup = DESCRIPTIONS[name.partition("-")[0], paper] if runs else "Computed in float64."
            page = _write(home / given.scale / name, experiment.title, setup, findings)
            claims = [
                {"paper": c.paper, "ours": c.ours, "outcome": c.outcome} for c in findings.claims
            ]
            seconds = time.perf_counter() - began
            results.append(
                {
                    "name": name,
                    "title": experiment.title,
                    "claims": claims,
                    "page": str(page),
                    "seconds": seconds,
                }
            )
    return results


def _write(stem: Path, title: str, setup: str, findings: Findings) -> Path:
    def cell(value: Any) -> Any:
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else value

    rows, figure, claims = findings
    page = write_page(
        stem.with_suffix(".html"),
        "experiment.html",
        title=stem.name,
        caption=title,
        setup=setup,
        claims=[(claim.paper, claim.ours, claim.outcome) for claim in claims],
        figure=figure,
        header=list(rows[0]),
        rows=[list(map(cell, row.values())) for row in rows],
    )
    write_csv(stem.with_suffix(".csv"), rows)
    figure.set_layout_engine("none")  # drawing the page has laid it out
    write_atomically(stem.with_suffix(".png"), encode(figure, "png"))
    return page


def resolve(settings: Settings) -> tuple[TrainConfig, Method, Shape]:
    """Check a declared run without reading its data."""
    config = TrainConfig(**{name: value for name, value in settings.items() if name not in INPUTS})
    shape, side = DATA[settings["data"]].shape, config.image_size
    shape = Shape(shape.channels, side, side, shape.classes) if side else shape
    return config, config.resolve_method(Task(config.threat())), shape


@functools.cache
def _seconds_a_pass(model: str, shape: Shape, batch_size: int, device: str) -> float:
    with torch.random.fork_rng([]):
        built: nn.Module = build_model(model, shape)
    sample = torch.zeros(1, shape.channels, shape.height, shape.width)
    return rough_seconds(built, sample, 1, batch_size, device)


def dry_run(names: str | Sequence[str], **options: Any) -> list[dict[str, Any]]:
    """Each distinct run that `reproduce` may train, with a rough guess at its share of the time."""
    resources, rest = split_resources(options)
    given, runs = _Options(**rest), dict[str, dict[str, Any]]()
    devices = local_devices(given.device, resources.workers)
    kind = devices[0].type
    for name in _expand(names):
        for labels, settings in EXPERIMENTS[name].declare(given.scale == "paper"):
            config, method, shape = resolve(settings)
            teachers = [t.teacher_method for t in method.losses if isinstance(t, Distillation)]
            costs = (build_recipe(each, Task(config.threat())).cost() for each in teachers)
            passes = (
                (method.cost() + sum(costs))
                * method.epochs
                * (config.train_size or DATA[settings["data"]].images)
            )
            passes += 2 * _EVALUATION_PASSES * (config.test_size or 10_000)
            seconds = passes * _seconds_a_pass(settings["model"], shape, method.batch_size, kind)
            # Runs that go on from another's results differ by their labels alone.
            same = digest(
                describe(
                    [settings["model"], settings["data"], config.threat(), config.seed, method]
                )
            )
            repeated = same in runs and runs[same]["experiment"] == name
            run: dict[str, Any] = {
                "experiment": name,
                "run": ", ".join(f"{k} {v}" for k, v in labels.items() if v != ""),
            }
            run |= {"model": settings["model"].rpartition(":")[2], "epochs": method.epochs}
            # The rate for a CPU is that of the whole machine.
            share = seconds / (len(devices) if kind != "cpu" else 1)
            runs.setdefault(f"{same} {labels}" if repeated else same, run | {"seconds": share})
    return list(runs.values())
