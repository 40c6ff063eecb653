"""The ReBAT appendix's account of robust overfitting: sections A, B.1, B.2 and B.5."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from phaseguard import analysis
from phaseguard.experiments.declaring import (
    Claim,
    Declared,
    Experiment,
    Findings,
    Lab,
    Trained,
    exceeds,
)
from phaseguard.experiments.setups import epoch, rebat_run, recipe
from phaseguard.methods import Constant, Cosine, Linear, Piecewise
from phaseguard.report.plots import lines, matrices
from phaseguard.sweeps.tables import Row, grouped

_EPS, _MINING_EPS = 8 / 255, 16 / 255
_EARLY, _DECAY = 60, 100
_LATE = (110, 130, 150, 170, 200)
_SCHEDULES = {"piecewise": Piecewise(), "cosine": Cosine(), "linear": Linear()}
_EPOCH = ("epoch", "Epoch")


def baselines(schedules: Sequence[str], paper: bool) -> list[Declared]:
    """PGD-AT, with a checkpoint for every 10 of the paper's epochs."""
    return [
        Declared(
            {"schedule": name},
            rebat_run(paper, "pgd", schedule=_SCHEDULES[name], keep_every=epoch(paper, 10)),
        )
        for name in schedules
    ]


_piecewise, _smooth = partial(baselines, ["piecewise"]), partial(baselines, ["cosine", "linear"])


def _curves(run: Trained) -> list[Row]:
    names = {"train_accuracy": "train", "val_pgd_accuracy": "validation"}
    return [
        run.labels | {"epoch": row["epoch"]} | {new: row[old] for old, new in names.items()}
        for row in run.record.metrics
    ]


def _draw_curves(rows: list[Row], series: str) -> Figure:
    axes = ("train", "Training accuracy under attack"), ("validation", "Robust validation accuracy")
    return lines(rows, _EPOCH, *axes, series=[series])


def _loss_to_the_end(run: Trained) -> float:
    return run.figure("best", "robust") - run.figure("final", "robust")


def _overfits(run: Trained, paper: str) -> Claim:
    best, final, kind = (
        run.figure("best", "robust"),
        run.figure("final", "robust"),
        run.result["verdict"]["kind"],
    )
    return Claim(
        paper,
        f"Robust accuracy {best:.1%} at its best and {final:.1%} at the end; {kind}.",
        kind == "robust-overfitting",
    )


def _long_runs(paper: bool) -> list[Declared]:
    length: dict[str, Any] = {"epochs": epoch(paper, 1000), "keep_epochs": [epoch(paper, _EARLY)]}
    schedules = {"with decay": Piecewise(milestones=(0.1, 0.15)), "without decay": Constant()}
    return [
        Declared({"schedule": n}, rebat_run(paper, "pgd", schedule=s, **length))
        for n, s in schedules.items()
    ]


def _long(lab: Lab, runs: list[Declared]) -> Findings:
    decayed, constant = lab.train(runs)
    rows = _curves(decayed) + _curves(constant)
    figure = _draw_curves(rows, "schedule")
    fits = [run.record.metrics[-1]["train_accuracy"] for run in (decayed, constant)]
    losses = [_loss_to_the_end(run) for run in (decayed, constant)]
    return Findings(
        rows,
        figure,
        [
            _overfits(decayed, "After the learning rate decays, PGD-AT overfits."),
            Claim(
                "Training accuracy under attack then reaches 94.67%.",
                f"{fits[0]:.1%}, and {fits[1]:.1%} without decay.",
                abs(fits[0] - 0.9467) < 0.05,
            ),
            Claim(
                "Without decay it overfits less.",
                f"It loses {100 * losses[1]:.1f} points, against {100 * losses[0]:.1f}.",
                exceeds(
                    losses[0], losses[1], decayed.test_images, decayed.figure("best", "robust")
                ),
            ),
        ],
    )


def _relabelled_runs(paper: bool) -> list[Declared]:
    method = recipe("standard", "cifar10").replace(lr=0.1, schedule=Piecewise(milestones=(2 / 3,)))
    run = rebat_run(paper, method, epochs=30 if paper else 15, classes=10)
    follow_ups = [
        Declared({"checkpoint": when, "labels": labels}, run)
        for when in ("before decay", "at the end")
        for labels in ("as misclassified", "random")
    ]
    return [_long_runs(paper)[0], *follow_ups]


def _from(
    source: Trained, which: str | int, data: tuple[Tensor, Tensor], run: Declared
) -> Declared:
    """`run`, going on from a checkpoint on other training data."""
    held_out = {role: source.pair(role) for role in ("val", "test")}
    return Declared(
        run.labels, run.settings | held_out | {"model": source.model(which), "data": data}
    )


def _relabelled(lab: Lab, runs: list[Declared]) -> Findings:
    (source,) = lab.train(runs[:1])
    checkpoints: dict[str, str | int] = {
        "before decay": epoch(lab.paper, _EARLY),
        "at the end": "final",
    }
    sets = {
        (when, labels): analysis.non_robust_dataset(
            source.model(which),
            *source.pair("train"),
            _MINING_EPS,
            random_labels=labels == "random",
        )
        for when, which in checkpoints.items()
        for labels in ("as misclassified", "random")
    }
    size = min(len(y) for _, y in sets.values())
    trained = lab.train(
        _from(source, checkpoints[when], (x[:size], y[:size]), run)
        for run, ((when, _), (x, y)) in zip(runs[1:], sets.items(), strict=True)
    )
    rows = [
        run.labels | {"epoch": row["epoch"], "clean": row["val_clean_accuracy"]}
        for run in trained
        for row in run.record.metrics
    ]
    real, control = (
        [run.figure("final", "clean") for run in trained[first::2]] for first in (0, 1)
    )
    ours = (
        f"{real[0]:.1%} and {real[1]:.1%} from {size:,} images; {control[0]:.1%} and "
        f"{control[1]:.1%} with random labels."
    )
    return Findings(
        rows,
        lines(
            rows, _EPOCH, ("clean", "Clean validation accuracy"), series=["checkpoint", "labels"]
        ),
        [
            Claim(
                "Standard training on relabelled adversarial images gives over 55% clean "
                "accuracy from either checkpoint.",
                ours,
                min(real) > 0.55,
            ),
            Claim(
                "Random labels give about 10%, well below that.",
                ours,
                max(control) < 0.15 and min(real) > max(control) + 0.05,
            ),
        ],
    )


def _confusion(run: Trained, at: int, role: str = "test") -> Tensor:
    return analysis.adversarial_confusion(
        run.model(at), *run.pair(role), _EPS, classes=run.plan.shape.classes
    )


def _symmetry(epochs: Sequence[int], lab: Lab, runs: list[Declared]) -> Findings:
    rows, drawn, claims = [], {}, []
    for run in lab.train(runs):
        sizes = []
        for at in (epoch(lab.paper, each) for each in epochs):
            matrix = _confusion(run, at)
            sizes.append(analysis.asymmetry(matrix))
            drawn[f"{run.labels['schedule']}, epoch {at}\n‖A − Aᵀ‖₂ = {sizes[-1]:.0f}"] = matrix
            rows.append(run.labels | {"epoch": at, "asymmetry": sizes[-1]})
        before = [size for size, at in zip(sizes, epochs, strict=True) if at <= _DECAY]
        paper = f"With {run.labels['schedule']} decay the test confusion matrix becomes symmetric"
        paper += ": ‖A − Aᵀ‖₂ falls by over half (piecewise: from 350 or more to 150 or less)."
        claims.append(
            Claim(
                paper,
                f"From {min(before):.0f} or more to {sizes[-1]:.0f}.",
                sizes[-1] < 150 / 350 * min(before),
            )
        )
    return Findings(rows, matrices(drawn), claims)


def _same_preferences(lab: Lab, runs: list[Declared]) -> Findings:
    (run,) = lab.train(runs)
    both = {role: _confusion(run, epoch(lab.paper, _EARLY), role) for role in ("train", "test")}
    wrong = ~torch.eye(len(both["test"]), dtype=torch.bool)
    rho = torch.corrcoef(torch.stack([each[wrong] for each in both.values()]).double())[0, 1].item()
    rows = [
        {"true": i, "predicted": j} | {role: int(each[i, j]) for role, each in both.items()}
        for i, j in wrong.nonzero().tolist()
    ]
    claim = Claim(
        "Before overfitting, attacks confuse the same classes in training and test images.",
        f"Their counts correlate with ρ = {rho:.2f}.",
        rho > 0.8,
    )
    return Findings(
        rows, matrices({f"{role} images": each for role, each in both.items()}), [claim]
    )


def _verifications(run: Trained, paper: bool) -> list[Row]:
    """II and III, at each late checkpoint."""
    early = epoch(paper, _EARLY)
    reference, before = (
        run.model(early),
        [_confusion(run, early, role) for role in ("train", "test")],
    )
    return [
        run.labels
        | {"epoch": at, "validation": run.record.metrics[at - 1]["val_pgd_accuracy"]}
        | {
            "information": analysis.target_class_information(
                run.model(at), reference, *run.pair("test"), _EPS
            )
        }
        | {"correlation": analysis.bilateral_correlation(*before, _confusion(run, at))}  # type: ignore[call-arg]
        for at in (epoch(paper, each) for each in _LATE)
    ]


_VERIFIED = {
    "information": (
        "Early model agrees on the wrong class",
        "test adversarial images hold less and less of the class that they are taken for",
        -1,
        0.04,
    ),
    "correlation": (
        "Bilateral correlation ρ",
        "training mistakes i → j correlate more and more with new test mistakes j → i",
        1,
        0.1,
    ),
}


def _trend(first: float, last: float, least: float) -> bool | None:
    """`least` is about a standard error: of a share of some 300 images, or of ρ on 90 pairs."""
    return last > first if abs(last - first) > least else None


def _verify(columns: Sequence[str], lab: Lab, runs: list[Declared]) -> Findings:
    trained = lab.train(runs)
    rows = [row for run in trained for row in _verifications(run, lab.paper)]
    claims, axes = [], [(column, _VERIFIED[column][0]) for column in columns]
    if len(trained) > 1:
        claims += [
            _overfits(run, f"With {run.labels['schedule']} decay, PGD-AT still overfits.")
            for run in trained
        ]
        axes.insert(0, ("validation", "Robust validation accuracy"))
    for (schedule,), (first, *_, last) in grouped(rows, ["schedule"]).items():
        for column in columns:
            _, said, sign, least = _VERIFIED[column]
            ours = (
                f"{first[column]:.2f} at epoch {first['epoch']} and {last[column]:.2f} at "
                f"{last['epoch']}."
            )
            claims.append(
                Claim(
                    f"With {schedule} decay, {said}.",
                    ours,
                    _trend(sign * first[column], sign * last[column], least),
                )
            )
    return Findings(rows, lines(rows, _EPOCH, *axes, series=["schedule"], percent=False), claims)


def _memorisation(lab: Lab, runs: list[Declared]) -> Findings:
    (run,) = lab.train(runs)
    early = run.model(epoch(lab.paper, _EARLY))
    rows: list[Row] = [
        {
            "images": role,
            "epoch": at,
            "right": analysis.memorisation(early, run.model(at), *run.pair(role), _MINING_EPS),
        }
        for role in ("train", "test")
        for at in (epoch(lab.paper, each) for each in (_DECAY, 150, 200))
    ]
    train, test = ([row["right"] for row in same] for same in grouped(rows, ["images"]).values())
    claim = Claim(
        "After the decay the model memorises the training images that fooled an early "
        "checkpoint, and this does not carry over to test images.",
        f"It gets {train[0]:.0%} and then {train[-1]:.0%} of them right; on test images "
        f"{test[0]:.0%} and {test[-1]:.0%}.",
        train[-1] - train[0] > max(0, test[-1] - test[0]) + 0.05,
    )
    return Findings(
        rows,
        lines(rows, _EPOCH, ("right", "Early mistakes that are now right"), series=["images"]),
        [claim],
    )


def _injection_runs(paper: bool) -> list[Declared]:
    run = rebat_run(paper, "pgd", epochs=10 if paper else 2, lr=0.01, schedule=Constant())
    levels = (0, 1, 2, 3, 4) if paper else (0, 2, 4)
    follow_ups = [
        Declared({"added": kind, "eps_255": level}, run)
        for kind in ("non-robust features", "uniform noise")
        for level in levels
    ]
    return [*_piecewise(paper), *follow_ups]


def _injection(lab: Lab, runs: list[Declared]) -> Findings:
    (source,) = lab.train(runs[:1])
    at, (x, y) = epoch(lab.paper, _DECAY), source.pair("train")

    def changed(added: str, eps_255: float) -> tuple[Tensor, Tensor]:
        if added == "uniform noise":
            return analysis.add_uniform_noise(x, eps_255 / 255), y
        return analysis.inject_features(source.model(at), x, y, eps_255 / 255), y

    trained = lab.train(_from(source, at, changed(**run.labels), run) for run in runs[1:])
    rows = [run.labels | {"robust": run.figure("final", "robust")} for run in trained]
    features, noise = (
        fmean(r["robust"] for r in same if r["eps_255"])
        for same in grouped(rows, ["added"]).values()
    )
    claim = Claim(
        "Injected non-robust features cost more test robustness than noise of the same size.",
        f"Mean robust accuracy {features:.1%} with features and {noise:.1%} with noise.",
        exceeds(noise, features, source.test_images),
    )
    return Findings(
        rows,
        lines(
            rows,
            ("eps_255", "Size of the change, in 255ths"),
            ("robust", "Robust test accuracy"),
            series=["added"],
        ),
        [claim],
    )


def _gap_runs(paper: bool) -> list[Declared]:
    return [
        Declared({"method": "PGD-AT"}, _piecewise(paper)[0].settings),
        Declared({"method": "ReBAT"}, rebat_run(paper, "rebat")),
    ]


def _gap(lab: Lab, runs: list[Declared]) -> Findings:
    trained = lab.train(runs)
    rows: list[dict[str, Any]] = [row for run in trained for row in _curves(run)]
    usual, rebat = (
        analysis.robust_gap(run.model(), run.pair("train"), run.pair("test"), _EPS)
        for run in trained
    )
    figure = _draw_curves(rows, "method")
    return Findings(
        rows,
        figure,
        [
            Claim(
                "ReBAT holds training robust accuracy down (65% against over 80%).",
                f"{rebat.train:.0%} against {usual.train:.0%}.",
                exceeds(usual.train, rebat.train, trained[0].test_images),
            ),
            Claim(
                "It narrows the robust generalisation gap (9 points against about 35).",
                f"From {100 * usual.gap:.0f} to {100 * rebat.gap:.0f}.",
                exceeds(usual.gap, rebat.gap, trained[0].test_images, usual.test),
            ),
        ],
    )


EXPERIMENTS = {
    "rebat-1000-epochs": Experiment(
        "PGD-AT for 1,000 epochs, with and without decay", _long, _long_runs
    ),
    "rebat-memorisation": Experiment(
        "Memorising earlier adversarial examples", _memorisation, _piecewise
    ),
    "rebat-verification1": Experiment(
        "Injected non-robust features against uniform noise", _injection, _injection_runs
    ),
    "rebat-verification2": Experiment(
        "Target-class information over time", partial(_verify, ["information"]), _piecewise
    ),
    "rebat-verification3": Experiment(
        "The bilateral class correlation", partial(_verify, ["correlation"]), _piecewise
    ),
    "rebat-fig8": Experiment(
        "Training on relabelled adversarial examples", _relabelled, _relabelled_runs
    ),
    "rebat-fig9": Experiment(
        "Test confusion matrices before and after the decay",
        partial(_symmetry, (30, 60, 80, 100, 110, 130, 150, 200)),
        _piecewise,
    ),
    "rebat-fig10": Experiment(
        "Training and test confusion before overfitting", _same_preferences, _piecewise
    ),
    "rebat-fig11": Experiment(
        "Verifications II and III with cosine and linear decay",
        partial(_verify, list(_VERIFIED)),
        _smooth,
    ),
    "rebat-fig12": Experiment(
        "Test confusion matrices with cosine and linear decay",
        partial(_symmetry, (60, 100, 150, 200)),
        _smooth,
    ),
    "rebat-fig13": Experiment(
        "Training robust accuracy and the generalisation gap", _gap, _gap_runs
    ),
}
