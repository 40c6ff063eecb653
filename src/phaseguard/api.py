"""`train`: training, the closing evaluation, the verdict and the report in turn."""

import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from phaseguard.closing import close_run, update_examples
from phaseguard.errors import InputError
from phaseguard.methods import Distillation
from phaseguard.monitoring import Verdict
from phaseguard.progress import announce
from phaseguard.runs import CHECKPOINTS, INITIAL, Record, RunFolder
from phaseguard.training.config import TrainConfig
from phaseguard.training.plan import Plan, make_plan
from phaseguard.training.session import train_in
from phaseguard.training.stored_plan import accept_previous_revision, apply_stored_choices
from phaseguard.training.timing import fit_to_time_limit

_NEED_A_FOLDER = {"keep_epochs", "keep_every", "tensorboard"}


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint's figures on the test split."""

    epoch: int
    clean_accuracy: float
    robust_accuracy: float
    reliable: bool
    evaluation: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Run:
    model: nn.Module = field(repr=False)
    """The best weights, in eval mode, on the training device."""
    final_model: nn.Module = field(repr=False)
    verdict: Verdict
    best: Checkpoint
    final: Checkpoint
    initial: Checkpoint | None
    """The figures before fine-tuning."""
    passes: int
    seconds: float
    training_seconds: float | None
    """From the start of the call that finished training to its final evaluation."""
    metrics: list[dict[str, Any]] = field(repr=False)
    monitor: dict[str, Any] = field(repr=False)
    """Its readings, signals, turns and passes, and the interventions."""
    class_names: tuple[str, ...] = field(repr=False)
    path: Path | None

    @property
    def interventions(self) -> list[dict[str, Any]]:
        """What `auto` did, at which step and why."""
        return self.monitor["interventions"]

    @property
    def report(self) -> Path | None:
        page = self.path and RunFolder(self.path).report
        return page if page and page.exists() else None

    def to_dict(self) -> dict[str, Any]:
        checkpoints = {INITIAL: self.initial, "best": self.best, "final": self.final}
        return {
            **self.verdict.to_dict(),
            **{name: {"epoch": c.epoch, **c.evaluation} for name, c in checkpoints.items() if c},
            "interventions": self.interventions,
            "class_names": list(self.class_names),
            "passes": self.passes,
            "seconds": self.seconds,
            "training_seconds": self.training_seconds,
            "out": self.path and str(self.path),
            "report": self.report and str(self.report),
        }


def train(
    model: str | nn.Module,
    data: Any,
    eps: float | str,
    *,
    val: Any = None,
    test: Any = None,
    out: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a robust classifier, evaluate it and say what happened.

    `model` is a name, a module, or "auto" for a residual network that suits the data and the time.
    `settings` are the fields of `TrainConfig`: method, epochs or train_minutes, seed, norm, device
    and more. With `out`, the run is kept in that folder, and the same call resumes it or returns
    its result. A module that is passed in is copied, never changed.
    """
    began = time.perf_counter()
    plan = make_plan(model, data, val, test, TrainConfig(eps=eps, **settings))
    if out is None and (needs_folder := _NEED_A_FOLDER & plan.config.given().keys()):
        raise InputError(f"{min(needs_folder)} writes to the run folder, so give out= as well.")
    if out is not None:
        return run_plan(plan, Path(out), progress=progress, began=began)
    with tempfile.TemporaryDirectory(prefix="phaseguard-") as scratch:
        run = run_plan(plan, Path(scratch), progress=progress, began=began, report=False)
        return replace(run, path=None)


def run_plan(plan: Plan, out: Path, *, progress: bool, began: float, report: bool = True) -> Run:
    """Under torchrun only the first rank touches the folder, and it tells the others."""
    folder, ranks = RunFolder(out), plan.ranks

    def read_config() -> dict[str, Any] | None:
        return ranks.from_leader(lambda: folder.read_config() if folder.started else None)

    if config := read_config():
        plan = accept_previous_revision(plan, config, ranks.from_leader(lambda: folder.finished))
    with folder.claim(plan.identity) if ranks.leads else nullcontext():
        if config := read_config():
            plan = apply_stored_choices(plan, config)
        elif plan.config.train_minutes:
            plan = fit_to_time_limit(plan, began)
        if not ranks.from_leader(lambda: folder.finished):
            _train_and_close(folder, plan, progress, report, began)
        if report and ranks.leads:
            _write_report(folder, plan)
        record = ranks.from_leader(lambda: Record.read(folder.path))
        models = [
            plan.with_weights(ranks.from_leader(partial(folder.read_weights, which)))
            for which in CHECKPOINTS
        ]
    assert record.result
    checkpoints = {which: _checkpoint(each) for which, each in record.checkpoints().items()}
    return Run(
        model=models[0],
        final_model=models[1],
        verdict=Verdict(**record.result["verdict"]),
        best=checkpoints["best"],
        final=checkpoints["final"],
        initial=checkpoints.get(INITIAL),
        passes=record.result["passes"],
        seconds=time.perf_counter() - began,
        training_seconds=record.result.get("training_seconds"),
        metrics=record.metrics,
        monitor=record.monitor,
        class_names=plan.splits.class_names,
        path=folder.path,
    )


def _write_report(folder: RunFolder, plan: Plan) -> None:
    update_examples(folder, plan)
    if not folder.report.exists():
        from phaseguard.report.runs import write_report  # Matplotlib is slow to import

        write_report([folder.path], folder.report, include_images=plan.config.include_images)


def _train_and_close(
    folder: RunFolder, plan: Plan, progress: bool, report: bool, began: float
) -> None:
    teachers: dict[str, Run] = {}

    def teacher(term: Distillation) -> Any:
        name = term.teacher_method
        if term.teacher is None and name not in teachers:
            announce(f"No teacher was given, so one is trained first, with the method {name}.")
            teachers[name] = run_plan(
                plan.for_teacher(name),
                folder.teachers / name,
                progress=progress,
                began=time.perf_counter(),
                report=False,
            )
        return teachers[name].model if term.teacher is None else term.teacher

    method = plan.method.with_teachers(teacher)
    warnings = [
        f"The {name} teacher ended as {run.verdict.kind}, so it may have taught nothing."
        for name, run in teachers.items()
        if run.verdict.kind in ("diverged", "constant-predictor")
    ]
    for warning in warnings:
        announce(warning)
    monitor = train_in(folder, plan, method, progress=progress)
    training_seconds = time.perf_counter() - began
    if not plan.ranks.leads:
        return
    result = close_run(folder, plan, monitor, progress=progress, analyse=report)
    result["verdict"]["evidence"] = " ".join([result["verdict"]["evidence"], *warnings])
    result["passes"] += sum(run.passes for run in teachers.values())
    seconds = time.perf_counter() - began
    folder.finish(result | {"seconds": seconds, "training_seconds": training_seconds})


def _checkpoint(stored: dict[str, Any]) -> Checkpoint:
    figures = {name: value for name, value in stored.items() if name != "epoch"}
    headline = {name: figures[name] for name in ("clean_accuracy", "robust_accuracy", "reliable")}
    return Checkpoint(epoch=stored["epoch"], evaluation=figures, **headline)
