"""The CO paper's figures of accuracy against the budget: 5, 6 and 12 to 18."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from phaseguard.experiments.declaring import Claim, Declared, Experiment, Findings, Lab, exceeds
from phaseguard.experiments.setups import DATA, co_run
from phaseguard.report.plots import lines
from phaseguard.sweeps.tables import Row, grouped

Variants = Mapping[str, dict[str, Any]]
"""Each curve's name and what it changes. `alpha` rescales the data and the budgets."""
Curves = dict[str, list[Row]]
Judge = Callable[[str, Curves], Iterator[Claim]]

# In 255ths. The paper gives the ranges, and reports critical budgets to half a level.
_LARGEST = {"mnist": 70, "svhn": 12, "cifar10": 16}
_PAPER_SPACING = {"mnist": 2.5, "svhn": 0.5, "cifar10": 0.5}
_SMALL_BUDGETS = 5
_ALL = tuple(_LARGEST)
_ENOUGH_DECAY = {"mnist": 0.01, "svhn": 0.0125, "cifar10": 0.01}
_USUAL_DECAY = 0.0005


def _declare(
    sets: Sequence[str], variants: Callable[[bool, str], Variants], paper: bool
) -> list[Declared]:
    runs = []
    for data in sets if paper or "mnist" in sets else (*sets, "mnist"):
        spacing = _PAPER_SPACING[data] if paper else _LARGEST[data] / _SMALL_BUDGETS
        for curve, changes in variants(paper, data).items():
            changes = dict(changes)
            alpha = changes.pop("alpha", 1)
            for level in (
                (alpha * np.arange(spacing, _LARGEST[data] + 1e-9, spacing)).round(6).tolist()
            ):
                for seed in range(3 if paper else 1):
                    run = co_run(paper, data, level / 255, seed=seed, bounds=(0, alpha), **changes)
                    labels = {
                        "data": DATA[data].title,
                        "curve": curve,
                        "eps_255": level,
                        "seed": seed,
                    }
                    runs.append(Declared(labels, run))
    return runs


def critical(rows: Sequence[Row]) -> float:
    """The first budget at which at least half of the seeds collapsed; infinite if there is none."""
    shares = {
        eps: fmean(row["collapsed"] for row in same)
        for (eps,), same in grouped(rows, ["eps_255"]).items()
    }
    return min((eps for eps, share in shares.items() if share >= 0.5), default=math.inf)


def _measure(lab: Lab, runs: list[Declared]) -> list[Row]:
    """As in the paper, more steps are tried only from the budget at which fewer collapsed."""

    def steps(run: Declared) -> int:
        return run.settings["method"].perturbation.steps

    def family(labels: Row) -> tuple[str, str]:
        return labels["data"], labels["curve"].rpartition("S = ")[0]

    rows: list[Row] = []
    starts: dict[tuple[str, str], float] = {}
    for count in sorted(set(map(steps, runs))):
        due = [
            r
            for r in runs
            if steps(r) == count and r.labels["eps_255"] >= starts.get(family(r.labels), 0)
        ]
        fresh = [
            each.labels
            | {
                "clean": each.figure("final", "clean"),
                "training_attack": each.result["weak"]["training"],
            }
            | {"pgd_20": each.pgd_20(), "robust": each.figure("final", "robust")}
            | {"majority": each.result["final"]["evaluation"]["majority_baseline"]}
            | {"test_images": each.test_images}
            | {"verdict": each.result["verdict"]["kind"], "collapsed": each.collapsed}
            for each in lab.train(due)
        ]
        starts |= {
            family(same[0]): critical(same) for same in grouped(fresh, ["data", "curve"]).values()
        }
        rows += fresh
    return rows


def _learnt(row: Row) -> bool:
    return bool(exceeds(row["clean"], row["majority"], row["test_images"]))


def _perform(judge: Judge, lab: Lab, runs: list[Declared]) -> Findings:
    rows = _measure(lab, runs)
    axes = (
        ("eps_255", "Budget, in 255ths"),
        ("pgd_20", "PGD-20 accuracy"),
        ("robust", "Robust accuracy"),
    )
    claims = []
    for (data,), members in grouped(rows, ["data"]).items():
        learnt = any(map(_learnt, members))
        curves = {name: same for (name,), same in grouped(members, ["curve"]).items()}
        for claim in judge(data, curves):
            found = claim if learnt else Claim("", "No run learnt more than a constant.", None)
            claims.append(found._replace(paper=f"{data}: {claim.paper}"))
    return Findings(rows, lines(rows, *axes, series=["curve"], panels=["data"]), claims)


def _onsets(curves: Curves) -> str:
    found = {name: critical(rows) for name, rows in curves.items()}
    if min(found.values()) == math.inf:
        return "Nothing collapsed."
    spelt = (
        f"{name}: {'none' if eps == math.inf else f'{eps:g}/255'}" for name, eps in found.items()
    )
    return f"First collapse with {'; '.join(spelt)}."


def _later(paper: str, curves: Curves, early: str, *late: str) -> Claim:
    """That the `late` curves collapse at a larger budget than the `early` one, or not at all."""
    first, others = critical(curves[early]), [critical(curves[name]) for name in late]
    for name in late:  # a constant predictor never collapses, and proves nothing by that
        if first < math.inf and not any(_learnt(r) for r in curves[name] if r["eps_255"] >= first):
            return Claim(paper, f"{name} learnt no more than a constant at those budgets.", None)
    shown = {name: curves[name] for name in (early, *late)}
    return Claim(
        paper, _onsets(shown), None if min(first, *others) == math.inf else first < min(others)
    )


def _steps(data: str, curves: Curves) -> Iterator[Claim]:
    first = {"S = 1": curves["S = 1"]}
    yield Claim(
        "FGSM collapses above a critical budget.",
        _onsets(first),
        critical(curves["S = 1"]) < math.inf,
    )
    found = [critical(rows) for rows in curves.values()]
    rising = all(a < b or a == b == math.inf for a, b in pairwise(found))
    yield Claim(
        "each further step moves it up.", _onsets(curves), None if found[0] == math.inf else rising
    )


def _remedies(paper: bool, data: str) -> Variants:
    return {
        "FGSM": {},
        "more weight decay": {"weight_decay": _ENOUGH_DECAY[data]},
        "ELLE-A": {"method": "elle-a"},
    }


def _decay_against_elle(data: str, curves: Curves) -> Iterator[Claim]:
    usual, decayed, elle = curves.values()
    if data == "CIFAR-10":
        yield Claim(
            "FGSM collapses at 6.5/255.", _onsets({"FGSM": usual}), abs(critical(usual) - 6.5) <= 1
        )
    avoided = critical(decayed) == math.inf
    yield Claim(
        "more weight decay avoids the collapse.",
        _onsets(curves),
        None if avoided and critical(usual) == math.inf else avoided,
    )
    ours, theirs = (fmean(row["robust"] for row in rows) for rows in (elle, decayed))
    figures = f"Mean robust accuracy {ours:.1%} with ELLE-A and {theirs:.1%} with weight decay."
    yield Claim(
        "ELLE-A is more robust than weight decay.",
        figures,
        exceeds(ours, theirs, sum(row["test_images"] for row in elle)),
    )


def _decays(paper: bool, data: str) -> Variants:
    tried = {0, _USUAL_DECAY, _ENOUGH_DECAY[data], 0.05} | (
        {0.001, 0.005, 0.01} if paper else set()
    )
    return {f"decay {value:g}": {"weight_decay": value} for value in sorted(tried)}


def _decay_selection(data: str, curves: Curves) -> Iterator[Claim]:
    enough = "decay 0.0125" if data == "SVHN" else "decay 0.01"
    small = [name for name in curves if float(name.split()[1]) < float(enough.split()[1])]
    found = [critical(curves[name]) for name in small]
    held = max(found) < math.inf == critical(curves[enough])
    nothing = min(map(critical, curves.values())) == math.inf
    yield Claim(
        f"smaller values collapse, and {enough} does not.",
        _onsets(curves),
        None if nothing else held,
    )
    constant = fmean(row["verdict"] == "constant-predictor" for row in curves["decay 0.05"])
    yield Claim(
        "decay 0.05 gives a constant predictor.", f"In {constant:.0%} of its runs.", constant >= 0.5
    )


def _without_decay(paper: bool, data: str) -> Variants:
    return {
        f"decay {v:g}, S = {s}": {"weight_decay": v, "steps": s}
        for v in (_USUAL_DECAY, 0)
        for s in (1, 2, 3)
    }


def _later_without_decay(data: str, curves: Curves) -> Iterator[Claim]:
    yield _later(
        "the collapse comes later without weight decay.",
        curves,
        "decay 0.0005, S = 1",
        "decay 0, S = 1",
    )


def _scales(steps: Sequence[int], paper: bool, data: str) -> Variants:
    alphas = (0.25, 0.5, 0.75, 1) if paper else (0.25, 1)
    return {f"α = {a:g}, S = {s}": {"alpha": a, "steps": s} for s in steps for a in alphas}


def _proportional(data: str, curves: Curves) -> Iterator[Claim]:
    """The critical budgets over α must agree to 15%."""
    spreads = []
    for count in {name.rpartition(" ")[2] for name in curves}:
        same = {
            float(n.split()[2].rstrip(",")): rows
            for n, rows in curves.items()
            if n.endswith(f" {count}")
        }
        scaled = [critical(rows) / alpha for alpha, rows in same.items()]
        if min(scaled) < math.inf and len(same) > 1:
            spreads.append(max(scaled) / min(scaled))
    held = max(spreads) <= 1.15 if spreads else None
    yield Claim("the critical budget is proportional to the data's scale α.", _onsets(curves), held)


def _schedules(paper: bool, data: str) -> Variants:
    return {
        "short": {},
        "long": {"epochs": 200 if paper else 24, "schedule": "piecewise", "lr": 0.1},
    }


def _by_schedule(data: str, curves: Curves) -> Iterator[Claim]:
    if data == "CIFAR-10":
        yield _later("the long schedule collapses earlier.", curves, "long", "short")
    else:
        yield _later("the long schedule collapses later.", curves, "short", "long")


def _architectures(paper: bool, data: str) -> Variants:
    return {"ReLU": {}, "Swish": {"model": "preactresnet18-swish"}, "ViT": {"model": "vit-small"}}


def _by_architecture(data: str, curves: Curves) -> Iterator[Claim]:
    for name in ("Swish", "ViT"):
        yield _later(f"{name} collapses later than ReLU.", curves, "ReLU", name)


def _step_counts(paper: bool, data: str) -> Variants:
    return {f"S = {steps}": {"steps": steps} for steps in (1, 2, 3, 4)}


def _experiment(
    title: str, sets: Sequence[str], variants: Callable[[bool, str], Variants], judge: Judge
) -> Experiment:
    return Experiment(title, partial(_perform, judge), partial(_declare, sets, variants))


EXPERIMENTS = {
    "co-fig5": _experiment("The phase transition with 1 to 4 steps", _ALL, _step_counts, _steps),
    "co-fig6": _experiment(
        "Weight decay against ELLE-A on CIFAR-10", ["cifar10"], _remedies, _decay_against_elle
    ),
    "co-fig12": _experiment(
        "Choosing the weight decay", ["cifar10", "svhn"], _decays, _decay_selection
    ),
    "co-fig13": _experiment(
        "Weight decay against ELLE-A on SVHN", ["svhn"], _remedies, _decay_against_elle
    ),
    "co-fig14": _experiment(
        "The transition with and without weight decay",
        ["svhn"],
        _without_decay,
        _later_without_decay,
    ),
    "co-fig15": _experiment(
        "Rescaled data, with one step", _ALL, partial(_scales, [1]), _proportional
    ),
    "co-fig16": _experiment(
        "Rescaled data, with 1 to 3 steps", ["svhn"], partial(_scales, [1, 2, 3]), _proportional
    ),
    "co-fig17": _experiment("Short against long schedules", _ALL, _schedules, _by_schedule),
    "co-fig18": _experiment("ReLU, Swish and ViT", ["cifar10"], _architectures, _by_architecture),
}
