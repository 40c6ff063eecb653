"""The ReBAT appendix's tables, its Figure 14, and ReBAT against its baselines."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from phaseguard.experiments import dynamics
from phaseguard.experiments.declaring import (
    Claim,
    Declared,
    Experiment,
    Findings,
    Lab,
    Trained,
    exceeds,
)
from phaseguard.experiments.published import PUBLISHED, SECONDS_AN_EPOCH
from phaseguard.experiments.setups import DATA, RESNET, WIDE_RESNET, rebat_run, recipe, stronger_pgd
from phaseguard.methods import Boat, CrossEntropy, Distillation, Method, Piecewise, Switch
from phaseguard.report.plots import dots
from phaseguard.runs import CHECKPOINTS
from phaseguard.sweeps.tables import Row, grouped

Table = dict[str, Row]
"""The rows of one setting, by name."""
Judge = Callable[[Table], Iterator[Claim]]

_KINDS = ("clean", "pgd_20", "robust")
_BASELINES = {
    "PGD-AT": "pgd",
    "WA": "wa",
    "KD+SWA": "kd-swa",
    "PGD-AT+TE": "te",
    "AWP": "awp",
    "MLCAT": "mlcat",
    "ReBAT": "rebat",
    "ReBAT[strong]": "rebat-strong",
    "WA+CutMix": "wa-cutmix",
    "ReBAT+CutMix": "rebat-cutmix",
}


def _run(
    paper: bool,
    name: str,
    method: str | Method,
    data: str = "cifar10",
    model: str = RESNET,
    setting: str = "",
) -> Declared:
    labels = {"setting": setting, "name": name}
    if (method, data, model) == ("pgd", "cifar10", RESNET):  # the run that the analyses use
        return Declared(labels, dynamics.baselines(["piecewise"], paper)[0].settings)
    return Declared(labels, rebat_run(paper, method, data, model))


def _row(run: Trained, published: dict[str, tuple[Any, ...]]) -> Row:
    row = dict(run.labels)
    theirs = iter(published.get(f"{row['setting']} {row['name']}".strip(), [None] * 6))
    for kind in _KINDS:
        for which in CHECKPOINTS:
            row[f"{kind}_{which}"] = (
                run.pgd_20(which) if kind == "pgd_20" else run.figure(which, kind)
            )
            row[f"paper_{kind}_{which}"] = (figure := next(theirs)) and figure / 100
    return row | {"decay": row["robust_best"] - row["robust_final"], "test_images": run.test_images}


def _perform(name: str, judge: Judge, lab: Lab, runs: list[Declared]) -> Findings:
    rows = [_row(run, PUBLISHED.get(name, {})) for run in lab.train(runs)]
    claims = [
        claim._replace(paper=f"{setting}: {claim.paper}" if setting else claim.paper)
        for (setting,), members in grouped(rows, ["setting"]).items()
        for claim in judge({row["name"]: row for row in members})
    ]
    shown = {
        "robust_best": "robust, best",
        "robust_final": "robust, final",
        "clean_final": "clean, final",
    }
    if name not in PUBLISHED:
        rows = [
            {key: value for key, value in row.items() if not key.startswith("paper_")}
            for row in rows
        ]
    return Findings(rows, dots(rows, "name", shown, "Test accuracy", ["setting"]), claims)


def _beats(
    paper: str, table: Table, column: str, winner: str, loser: str, lower: bool = False
) -> Claim:
    first, second = table[winner][column], table[loser][column]
    ours = f"{100 * first:.1f} for {winner} and {100 * second:.1f} for {loser}."
    around = table[loser]["robust_best"] if column == "decay" else None
    high, low = (second, first) if lower else (first, second)
    return Claim(paper, ours, exceeds(high, low, table[winner]["test_images"], around))


def _rebat(decay: float, *weights: float) -> Method:
    boat = (
        Boat(weight=weights[0]) if len(weights) == 1 else Boat(weight=weights, milestones=(0.75,))
    )
    return recipe("rebat", "cifar10").replace(
        losses=(CrossEntropy(), boat), schedule=Piecewise(decay=decay)
    )


def _attack_runs(paper: bool) -> list[Declared]:
    return [
        _run(paper, f"ε = {n}/255", recipe("wa", "cifar10").adding(stronger_pgd(n)))
        for n in (8, 10, 12, 14, 16)
    ]


def _table_3(table: Table) -> Iterator[Claim]:
    usual, strongest = "ε = 8/255", "ε = 16/255"
    yield _beats(
        "A stronger training attack lessens the decay of robustness (1.05 points against 6.06).",
        table,
        "decay",
        strongest,
        usual,
        lower=True,
    )
    yield _beats(
        "It costs clean accuracy (73.11 against 84.94).",
        table,
        "clean_final",
        strongest,
        usual,
        lower=True,
    )
    yield _beats(
        "A moderately stronger one raises the best robustness (50.99 against 49.89).",
        table,
        "robust_best",
        "ε = 12/255",
        usual,
    )


def _boat_runs(paper: bool) -> list[Declared]:
    return [_run(paper, "WA", "wa"), _run(paper, "BoAT", _rebat(10, 10, 60))]


def _better_than(baseline: str, cure: str, table: Table) -> Iterator[Claim]:
    yield _beats(
        f"{cure} has a higher best robustness than {baseline}.",
        table,
        "robust_best",
        cure,
        baseline,
    )
    yield _beats(f"{cure} loses less of it by the end.", table, "decay", cure, baseline, lower=True)


def _decay_runs(paper: bool) -> list[Declared]:
    return [
        _run(paper, f"d = {d:g}, λ = {w}", _rebat(d, w)) for d in (1.3, 1.5, 4) for w in (0, 1, 4)
    ]


def _table_7(table: Table) -> Iterator[Claim]:
    yield _beats(
        "A milder decay overfits less (0.23 points against 3.43).",
        table,
        "decay",
        "d = 1.5, λ = 0",
        "d = 4, λ = 0",
        lower=True,
    )
    yield _beats(
        "With a strong decay, BoAT raises the final robustness (49.02 against 46.95).",
        table,
        "robust_final",
        "d = 4, λ = 4",
        "d = 4, λ = 0",
    )
    yield _beats(
        "With a very mild one it lowers it (50.30 against 50.75).",
        table,
        "robust_final",
        "d = 1.3, λ = 4",
        "d = 1.3, λ = 0",
        lower=True,
    )


def _distillation_runs(paper: bool) -> list[Declared]:
    def method(share: float) -> Method:
        losses = CrossEntropy(weight=1 - share), Boat(weight=1 - share), Distillation(weight=share)
        return recipe("rebat-kd", "cifar10").replace(losses=losses)

    return [_run(paper, f"λ_ST = {s:g}", method(s) if s else "rebat") for s in (0, 0.4, 0.5, 0.6)]


def _table_8(table: Table) -> Iterator[Claim]:
    yield _beats(
        "A standard teacher raises clean accuracy (84.72 against 81.91).",
        table,
        "clean_final",
        "λ_ST = 0.6",
        "λ_ST = 0",
    )
    yield _beats(
        "It costs some robustness (50.37 against 51.22).",
        table,
        "robust_final",
        "λ_ST = 0.6",
        "λ_ST = 0",
        lower=True,
    )


def _gliding_runs(paper: bool) -> list[Declared]:
    runs = []
    for glide in ("cosine", "linear"):
        rebat = recipe(f"rebat-{glide}", "cifar10")
        averaged = recipe("wa", "cifar10").replace(schedule=rebat.schedule)
        runs += [
            _run(paper, "WA", averaged, setting=glide),
            _run(paper, "ReBAT", rebat, setting=glide),
        ]
    return runs


def _architecture_runs(paper: bool) -> list[Declared]:
    return [
        _run(paper, name, _BASELINES[name], model=model, setting=model)
        for model in ("vgg16", "mobilenetv2")
        for name in ("PGD-AT", "ReBAT")
    ]


def _late_attack_runs(paper: bool) -> list[Declared]:
    rebat = recipe("rebat", "cifar10")
    switch = Switch(before=stronger_pgd(8), after=stronger_pgd(8))
    return [
        _run(
            paper,
            f"ε = {n}/255",
            rebat.adding(replace(switch, after=stronger_pgd(n))) if n > 8 else rebat,
        )
        for n in (8, 9, 10, 12)
    ]


def _figure_14(table: Table) -> Iterator[Claim]:
    yield _beats(
        "A slightly stronger attack adds a little robustness to ReBAT.",
        table,
        "robust_final",
        "ε = 9/255",
        "ε = 8/255",
    )
    yield _beats(
        "A much stronger one costs clean accuracy.",
        table,
        "clean_final",
        "ε = 12/255",
        "ε = 8/255",
        lower=True,
    )


def _baseline_runs(data: str, model: str, paper: bool) -> list[Declared]:
    names = _BASELINES if paper or model == RESNET else ("PGD-AT", "WA", "AWP", "ReBAT")
    return [_run(paper, name, _BASELINES[name], data, model) for name in names]


def _against_baselines(table: Table) -> Iterator[Claim]:
    yield from _better_than("PGD-AT", "ReBAT", table)
    rival = max(
        (name for name in table if "ReBAT" not in name and "CutMix" not in name),
        key=lambda name: table[name]["robust_final"],
    )
    yield _beats(
        "ReBAT ends more robust than every baseline without CutMix.",
        table,
        "robust_final",
        "ReBAT",
        rival,
    )


def _timed_runs(paper: bool) -> list[Declared]:
    return [_run(paper, name, _BASELINES[name]) for name in SECONDS_AN_EPOCH]


def _cost(lab: Lab, runs: list[Declared]) -> Findings:
    """In passes, since runs that share a machine disturb each other's time."""
    passes = {
        run.labels["name"]: run.result["passes"] / len(run.record.metrics)
        for run in lab.train(runs)
    }
    rows = [
        {"name": name, "passes_an_epoch": passes[name], "relative": passes[name] / passes["PGD-AT"]}
        | {"paper_seconds": seconds, "paper_relative": seconds / SECONDS_AN_EPOCH["PGD-AT"]}
        for name, seconds in SECONDS_AN_EPOCH.items()
    ]
    rebat, distilled = (passes[name] / passes["PGD-AT"] for name in ("ReBAT", "KD+SWA"))
    shown = {"relative": "passes, here", "paper_relative": "time, in the paper"}
    return Findings(
        rows,
        dots(rows, "name", shown, "An epoch's cost over PGD-AT's", percent=False),
        [
            Claim(
                "ReBAT costs hardly more than PGD-AT (1.03 times).",
                f"{rebat:.2f} times the passes.",
                rebat < 1.1,
            ),
            Claim(
                "KD+SWA costs over twice as much, with its teachers.",
                f"{distilled:.2f} times the passes.",
                distilled > 2,
            ),
        ],
    )


_COMPARISONS: dict[str, tuple[str, Callable[[bool], list[Declared]], Judge]] = {
    "rebat-fig14": ("ReBAT with a stronger attack after the decay", _late_attack_runs, _figure_14),
    "rebat-table3": ("Weight averaging with stronger training attacks", _attack_runs, _table_3),
    "rebat-table6": (
        "The BoAT loss under a tenfold decay",
        _boat_runs,
        partial(_better_than, "WA", "BoAT"),
    ),
    "rebat-table7": ("The decay factor against BoAT's weight", _decay_runs, _table_7),
    "rebat-table8": ("ReBAT with distillation", _distillation_runs, _table_8),
    "rebat-table9": (
        "ReBAT with cosine and linear decay",
        _gliding_runs,
        partial(_better_than, "WA", "ReBAT"),
    ),
    "rebat-table10": (
        "ReBAT on VGG-16 and MobileNetV2",
        _architecture_runs,
        partial(_better_than, "PGD-AT", "ReBAT"),
    ),
}
_COMPARISONS |= {
    f"rebat-{data}{'-wide' * (model == WIDE_RESNET)}": (
        f"ReBAT against its baselines: {DATA[data].title}, {model}",
        partial(_baseline_runs, data, model),
        _against_baselines,
    )
    for data in ("cifar10", "cifar100", "tiny-imagenet")
    # Table 4 has no WideResNet for Tiny-ImageNet.
    for model in ([RESNET] if data == "tiny-imagenet" else [RESNET, WIDE_RESNET])
}
EXPERIMENTS = {"rebat-table5": Experiment("The cost of an epoch", _cost, _timed_runs)} | {
    name: Experiment(title, partial(_perform, name, judge), declare)
    for name, (title, declare, judge) in _COMPARISONS.items()
}
