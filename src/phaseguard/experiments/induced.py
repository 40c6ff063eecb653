"""The CO paper's loss surfaces (Table 2), and its section 2.4's two ways to induce a collapse."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.fft import idctn
from torch import Tensor

from phaseguard.analysis import loss_surface
from phaseguard.data import Split
from phaseguard.experiments.declaring import Claim, Declared, Experiment, Findings, Lab, Trained
from phaseguard.experiments.setups import DATA, co_run
from phaseguard.report.plots import lines, surface_table
from phaseguard.studies.runner import Settings
from phaseguard.sweeps.tables import Row, grouped

# In 255ths: a budget that FGSM survives, and the largest that the paper trains at.
_BUDGETS = {"cifar10": (4, 16), "mnist": (28, 70)}


def _sets(paper: bool) -> Sequence[str]:
    return ["cifar10"] if paper else ["cifar10", "mnist"]


def _surface_runs(paper: bool) -> list[Declared]:
    return [
        Declared(
            {"data": DATA[data].title, "steps": steps, "eps_255": level},
            co_run(paper, data, level / 255, steps=steps),
        )
        for data in _sets(paper)
        for steps, level in zip((1, 1, 3), (*_BUDGETS[data], _BUDGETS[data][1]), strict=True)
    ]


def _surfaces(lab: Lab, runs: list[Declared]) -> Findings:
    drawn, rows, claims = {}, [], []
    for run in lab.train(runs):
        x, y = run.pair("train")
        surfaces = loss_surface(run.model(), x[:4], y[:4], run.plan.threat.eps)
        drawn["{data}\nS = {steps}, ε = {eps_255}/255".format(**run.labels)] = [
            s.to_dict() for s in surfaces
        ]
        for number, surface in enumerate(surfaces):
            ray = surface.loss[len(surface.offsets) // 2 :, len(surface.offsets) // 2]
            shape = {
                "loss_clean": ray[0].item(),
                "loss_fgsm": ray[-1].item(),
                "loss_peak": ray.max().item(),
            }
            rows.append(
                run.labels
                | {
                    "image": number,
                    "collapsed": run.collapsed,
                    **shape,
                    "distorted": bool(ray.max() > 1.05 * ray[-1]),
                }
            )
    for (data,), members in grouped(rows, ["data"]).items():
        small, large, several = (
            sum(row["distorted"] for row in same)
            for same in grouped(members, ["steps", "eps_255"]).values()
        )
        paper = (
            f"{data}: only FGSM at the large budget has a loss that peaks before the FGSM point."
        )
        ours = (
            f"Of 4 images, {large} there, {small} at the small budget and {several} with 3 steps."
        )
        claims.append(Claim(paper, ours, large > 2 > max(small, several)))
    return Findings(rows, surface_table(drawn), claims)


def label_masks(classes: int, shape: Sequence[int]) -> Tensor:
    """A pattern of ±1 for each class: the signs of the lowest cosine frequencies but the first."""
    channels, height, width = shape
    frequencies = sorted(((i, j) for i in range(height) for j in range(width)), key=sum)
    spectra = torch.zeros(classes, 1, height, width)
    for label, (i, j) in enumerate(frequencies[1 : classes + 1]):
        spectra[label, 0, i, j] = 1
    return torch.from_numpy(idctn(spectra.numpy(), axes=(2, 3))).sign().expand(-1, channels, -1, -1)


def _mask_runs(paper: bool) -> list[Declared]:
    return [
        Declared(
            {"data": DATA[data].title, "strength": strength, "seed": seed},
            co_run(paper, data, _BUDGETS[data][0] / 255, seed=seed),
        )
        for data in _sets(paper)
        for strength in ((0, 0.25, 0.5, 0.75, 1, 1.5, 2) if paper else (0, 0.5, 1, 2))
        for seed in range(3 if paper else 1)
    ]


def _masked_data(lab: Lab, run: Declared) -> Settings:
    """x + β·v(y) in all three splits, with β a multiple of the budget."""
    if not run.labels["strength"]:
        return {}
    plan = lab.plan(run.settings)
    masks = label_masks(plan.shape.classes, plan.splits.train.image_shape) * run.labels["strength"]

    def marked(split: Split) -> tuple[Tensor, Tensor]:
        return plan.threat.clip(
            split.pixels() + plan.threat.eps * masks[split.labels]
        ), split.labels

    train, val, test = map(marked, plan.splits.by_name().values())
    return {"data": train, "val": val, "test": test}


def _induced(trained: list[Trained], cause: tuple[str, str], paper: str) -> Findings:
    """The least value of the cause is the control."""
    rows: list[Row] = [
        run.labels | {"attack": attack, "accuracy": accuracy, "collapsed": run.collapsed}
        for run in trained
        for attack, accuracy in (
            ("training attack", run.result["weak"]["training"]),
            ("robust", run.figure("final", "robust")),
        )
    ]
    claims = []
    for (data,), members in grouped(rows, ["data"]).items():
        control = min(row[cause[0]] for row in members)
        found = sorted({row[cause[0]] for row in members if row["collapsed"]})
        ours = (
            f"Collapsed at {', '.join(f'{x:g}' for x in found)}; the control is {control:g}."
            if found
            else "Nothing collapsed."
        )
        claims.append(Claim(f"{data}: {paper}", ours, None if control in found else bool(found)))
    return Findings(
        rows,
        lines(rows, cause, ("accuracy", "Final test accuracy"), series=["attack"], panels=["data"]),
        claims,
    )


def _masks(lab: Lab, runs: list[Declared]) -> Findings:
    def key(run: Declared) -> tuple[str, float]:
        return run.labels["data"], run.labels["strength"]

    data = {key(run): _masked_data(lab, run) for run in runs if run.labels["seed"] == 0}
    trained = lab.train(Declared(run.labels, run.settings | data[key(run)]) for run in runs)
    return _induced(
        trained,
        ("strength", "The mask's size β, in budgets"),
        "label masks induce a collapse at a budget that is safe without them.",
    )


def _large_step_runs(paper: bool) -> list[Declared]:
    def run(data: str, size: float, seed: int) -> dict[str, Any]:
        level = 12 if data == "cifar10" else 42
        return co_run(paper, data, level / 255, steps=3, step_size=size, seed=seed)

    return [
        Declared(
            {"data": DATA[data].title, "step_size": round(size, 3), "seed": seed},
            run(data, size, seed),
        )
        for data in _sets(paper)
        for size in (1 / 3, 1, 1.5, 2)
        for seed in range(3 if paper else 1)
    ]


def _large_steps(lab: Lab, runs: list[Declared]) -> Findings:
    return _induced(
        lab.train(runs),
        ("step_size", "Each of 3 steps, in budgets"),
        "multi-step training collapses when its steps are large.",
    )


EXPERIMENTS = {
    "co-table2": Experiment("Loss surfaces with and without a collapse", _surfaces, _surface_runs),
    "co-label-masks": Experiment("Inducing a collapse with label masks", _masks, _mask_runs),
    "co-large-steps": Experiment(
        "Inducing a collapse with large steps", _large_steps, _large_step_runs
    ),
}
