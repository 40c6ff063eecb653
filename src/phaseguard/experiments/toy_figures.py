"""The CO paper's figures of its closed-form models. They need no training."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from phaseguard.accel import Net
from phaseguard.attacks import pgd
from phaseguard.experiments.declaring import Claim, Experiment, Findings
from phaseguard.report.plots import lines
from phaseguard.report.style import line_style, new_figure
from phaseguard.theory import (
    Measured,
    ReluToy,
    SineToy,
    Toy,
    multi_step_solution,
    random_start_solution,
)
from phaseguard.theory.toys import POINT, loss_of
from phaseguard.threat import UNBOUNDED, Threat

_BUDGETS = (0.1, 0.3, 1.0)


def _plain(number: int) -> dict[str, Any]:
    return line_style(number) | {"marker": ""}


def _shade_balls(panel: Any, eps: float) -> None:
    for centre in (-POINT, POINT):
        panel.axvspan(centre - eps, centre + eps, color="0.9", zorder=0)
        panel.axvline(centre, color="grey", linewidth=0.8, linestyle=":")
    panel.axhline(0, color="grey", linewidth=0.5)


def _landscapes(toy: Toy, expected: tuple[Any, ...], paper: str, *_: Any) -> Findings:
    """`expected` holds FGSM's optimum at each budget; None for any but the robust one."""
    figure, panels = new_figure(2, 3, size=(3.6, 2.7))
    thetas, x, rows = np.linspace(0, toy.theta_max, 2000), np.linspace(-3, 3, 600), []
    for eps, top, bottom in zip(_BUDGETS, panels, panels[3:], strict=False):
        fast, true = toy.fgsm_optimum(eps), toy.adversarial_optimum(eps)
        curves = (("FGSM", toy.fgsm_loss, fast), ("true adversarial", toy.adversarial_loss, true))
        for number, (name, loss, best) in enumerate(curves):
            style = line_style(number)
            top.plot(thetas, loss(thetas, eps), label=name if eps == 1 else None, **_plain(number))
            top.plot(
                *best, **style | {"markersize": 12 - 5 * number, "clip_on": False, "zorder": 4}
            )
            bottom.plot(x, toy.logit(best.theta, x), **_plain(number))
        _shade_balls(bottom, eps)
        top.set(xlabel="θ", ylabel="Loss, and its optima", title=f"ε = {eps:g}")
        bottom.set(xlabel="x (the balls are shaded)", ylabel="Logit of each optimum")
        exposed = float(toy.adversarial_loss(fast.theta, eps))
        rows.append(
            {
                "eps": eps,
                "fgsm_theta": fast.theta,
                "robust_theta": true.theta,
                "fgsm_loss": fast.loss,
                "true_loss_there": exposed,
            }
        )
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    held = all(
        abs(row["fgsm_theta"] - row["robust_theta"]) > 1
        if theta is None
        else abs(row["fgsm_theta"] - theta) < 1e-6
        for row, theta in zip(rows, expected, strict=True)
    )
    ours = "; ".join(
        f"θ = {r['fgsm_theta']:.4g} against the robust {r['robust_theta']:.4g} at ε = {r['eps']:g}"
        for r in rows
    )
    return Findings(rows, figure, [Claim(paper, f"{ours}.", held)])


def _transition(toy: Toy, published: tuple[float, ...], slack: float, *_: Any) -> Findings:
    rows, found = [], toy.transitions()
    beside = [eps + side for eps in found for side in (-1e-9, 1e-9)]
    for eps in sorted([*np.linspace(0.005, 1, 200).tolist(), *beside]):
        theta, loss = toy.fgsm_optimum(eps)
        for name, value in (
            ("FGSM", loss),
            ("true adversarial", float(toy.adversarial_loss(theta, eps))),
        ):
            rows.append({"eps": eps, "theta": theta, "objective": name, "loss": value})
    figure = lines(
        rows,
        ("eps", "Budget ε"),
        ("loss", "Loss at FGSM's optimum"),
        series=["objective"],
        percent=False,
    )
    for eps in found:
        figure.axes[0].axvline(eps, color="grey", linewidth=0.8, linestyle=":")
    grid = ", ".join(f"{eps:.5f}" for eps in toy.transitions_on_paper_grid() if eps)
    claim = Claim(
        f"FGSM's optimum jumps at ε ≈ {' and '.join(f'{eps:.4g}' for eps in published)}.",
        f"At {', '.join(f'{eps:.9f}' for eps in found)}; on the paper's grid, at {grid}.",
        len(found) == len(published) and np.allclose(found, published, rtol=0, atol=slack),
    )
    return Findings(rows, figure, [claim])


def _theta_max(*_: Any) -> Findings:
    bounds = np.arange(2.25, 40.01, 0.25).tolist()
    rows = [
        {"theta_max": bound, "eps": next(iter(SineToy(theta_max=bound).transitions()), None)}
        for bound in bounds
    ]
    figure, (panel,) = new_figure(size=(5, 3.2))
    panel.plot(bounds, [row["eps"] or np.nan for row in rows], label="exact", **_plain(0))
    panel.plot(bounds, [math.pi / bound for bound in bounds], label="π / θ_max", **_plain(1))
    panel.set(xlabel="The bound θ_max", ylabel="Critical budget", yscale="log")
    panel.legend(frameon=False)
    known = [row["eps"] for row in rows if row["eps"]]
    worst = max(
        abs(r["eps"] - math.pi / r["theta_max"])
        for r in rows
        if r["eps"] and r["theta_max"] % 4 == 0
    )
    claim = Claim(
        "Bounding θ helps against collapse (Corollary 4.3). It does not plot this.",
        f"ε_c goes from {known[0]:.3f} to {known[-1]:.4f} as θ_max grows to 40. At multiples of 4 "
        f"it is π/θ_max, to {worst:.0e}.",
        bool((np.diff(known) < 1e-9).all()),
    )
    return Findings(rows, figure, [claim])


def _curvature(*_: Any) -> Findings:
    toy, thetas = SineToy(), np.linspace(0, 10, 1001)
    table = zip(
        thetas.tolist(),
        toy.fgsm_loss(thetas, 0).tolist(),
        toy.curvature(thetas).tolist(),
        strict=True,
    )
    rows = [dict(zip(("theta", "loss", "curvature"), row, strict=True)) for row in table]
    figure = lines(
        rows, ("theta", "θ"), ("loss", "Loss at ε = 0"), ("curvature", "H(θ)"), percent=False
    )
    errors = [
        abs(toy.taylor_loss(thetas, eps) - toy.fgsm_loss(thetas, eps)).max()
        for eps in (0.002, 0.001)
    ]
    expansion = Claim(
        "Eq. 14 gives the FGSM loss to second order.",
        f"Halving ε from 0.002 divides its largest error, {errors[0]:.1e}, by "
        f"{errors[0] / errors[1]:.2f}.",
        bool(abs(errors[0] / errors[1] - 8) < 0.5),
    )
    minima = np.array([1.0, 5, 9])
    losses, scaled = toy.fgsm_loss(minima, 0), toy.curvature(minima) / minima**2
    claim = Claim(
        "The minima θ = 1, 5, 9 have equal loss, and their curvature grows as θ².",
        f"Losses {', '.join(f'{x:.6f}' for x in losses)}; H/θ² "
        f"{', '.join(f'{x:.6f}' for x in scaled)}.",
        bool(np.ptp(losses) < 1e-12 and np.ptp(scaled) < 1e-12),
    )
    return Findings(rows, figure, [claim, expansion])


def _components(*_: Any) -> Findings:
    toy, x = ReluToy(beta=2, delta=0.2), np.linspace(-5, 5, 501)
    rows = [
        {
            "part": name,
            "x": at,
            "logit": logit,
            "loss": float(loss_of(math.copysign(1, at) * logit)),
        }
        for name, logits in (("robust, x", x), ("non-robust, g(x)", toy.non_robust(x)))
        for at, logit in zip(x.tolist(), logits.tolist(), strict=True)
    ]
    figure = lines(
        rows,
        ("x", "x"),
        ("logit", "Logit"),
        ("loss", "Loss for the nearer label"),
        series=["part"],
        percent=False,
    )
    for panel in figure.axes:
        _shade_balls(panel, 0)
    at_point, outside = toy.non_robust(POINT), toy.non_robust(5.0)
    claim = Claim(
        "g is wrong at the points, and right far outside them.",
        f"g(π/2) = {at_point:.3f} and g(5) = {outside:.3f}.",
        bool(at_point < 0 < outside),
    )
    return Findings(rows, figure, [claim])


def _path(found: Measured, steps: int, start: float) -> list[float]:
    """PGD's iterates from π/2 + start."""
    x, y = (each[1:] for each in found.data)
    threat, net = Threat(found.eps, bounds=UNBOUNDED), Net(found.model)
    return [
        pgd(net, x, y, threat, steps=n, step_size=1 / steps, start=x + start).item()
        for n in range(steps + 1)
    ]


def _draw_attack(found: Measured, starts: tuple[float, ...], paper: str) -> Findings:
    def logit(x: Any) -> np.ndarray:
        return found.model(torch.as_tensor(x, dtype=torch.float64)[:, None])[:, 0].detach().numpy()

    figure, (left, right) = new_figure(1, 2)
    whole, ball = np.linspace(-3, 3, 3001), POINT + np.linspace(-found.eps, found.eps, 2001)
    left.plot(whole, logit(whole), color="black", linewidth=1)
    _shade_balls(left, found.eps)
    right.plot(ball - POINT, loss_of(logit(ball)), color="black", linewidth=1)
    rows = []
    for number, start in enumerate(starts):
        path = np.array(_path(found, 3, start))
        points = list(zip((path - POINT).tolist(), loss_of(logit(path)).tolist(), strict=True))
        style = line_style(number) | {"markersize": 7, "linewidth": 0.8}
        right.plot(*zip(*points, strict=True), label=f"PGD from {start:g}", **style)
        rows += [
            {"start": start, "step": n, "offset": at, "loss": loss}
            for n, (at, loss) in enumerate(points)
        ]
    left.set(xlabel="x (the balls are shaded)", ylabel="Logit")
    right.set(xlabel="Offset from π/2", ylabel="Loss")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    ours = (
        f"At ε = {found.eps:.6g} the loss is {found.loss:.4g}, under a bound of "
        f"{found.bound:.4g}. Accuracy is "
        f"{found.pgd_accuracy:.2%} under PGD and {found.witness_accuracy:.0%} at the named points."
    )
    held = found.loss <= found.bound and found.witness_accuracy == 0 and found.pgd_accuracy > 0.5
    return Findings(rows, figure, [Claim(paper, ours, held)])


def _multi_step(*_: Any) -> Findings:
    found = multi_step_solution()
    paper = (
        "Theorem 4.1 (S = 3, a = 1000, k = 4): PGD's loss is within the bound of the least, "
        "though no point is robust."
    )
    findings, theta = _draw_attack(found, (0,), paper), found.model.get_parameter("theta").item()
    ours = f"θ = {theta:.6f}. The figure multiplies by 1 - 1/a where the theorem divides."
    findings.claims.append(Claim("Its θ is 16.98301.", ours, abs(theta - 16.98301) < 1e-4))
    return findings


def _random_start(*_: Any) -> Findings:
    paper = (
        "Theorem 5.1 (S = 3, a = 0.1, b = 4): PGD's expected loss is under the bound, though no "
        "point is robust."
    )
    return _draw_attack(random_start_solution(), (-0.6, -0.38), paper)


def _trapped_starts(*_: Any) -> Findings:
    found, steps, a, count = random_start_solution(), 3, 0.1, 600
    starts = (torch.arange(count, dtype=torch.float64)[:, None] + 0.5) * 2 / count - 1
    x, y, net = torch.full_like(starts, POINT), torch.ones(count).long(), Net(found.model)
    ends = pgd(
        net, x, y, Threat(1, bounds=UNBOUNDED), steps=steps, step_size=1 / steps, start=x + starts
    )
    before, after = (
        loss_of(net.logits(points)[:, 1].numpy()).tolist() for points in (x + starts, ends)
    )
    table = zip(starts[:, 0].tolist(), before, after, (ends[:, 0] < POINT).tolist(), strict=True)
    rows = [
        dict(zip(("start", "loss_at_start", "loss_at_end", "trapped"), row, strict=True))
        for row in table
    ]
    figure, (panel,) = new_figure(size=(6, 3.2))
    trapped = [row["trapped"] for row in rows]
    panel.fill_between(
        starts[:, 0],
        0,
        max(before),
        trapped,
        color="0.92",
        hatch="//",
        edgecolor="0.6",
        label="trapped starts",
    )
    panel.plot(starts, before, label="at the start", **_plain(0))
    panel.plot(starts, after, label="where PGD ends", **_plain(1))
    panel.set(xlabel="PGD's start, as an offset from π/2", ylabel="Loss")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    share, published = sum(trapped) / count, steps * a / 2
    claim = Claim(
        f"PGD ends left of the point with probability S·a/2ε = {published:g}.",
        f"For {share:.3f} of {count} even starts.",
        abs(share - published) < 0.005,
    )
    return Findings(rows, figure, [claim])


EXPERIMENTS = {
    "co-fig1": Experiment(
        "The sine model's loss landscapes and optima",
        partial(
            _landscapes,
            SineToy(),
            (1, 1, None),
            "FGSM's optimum is the robust θ = 1 at ε = 0.1 and 0.3, and another at 1.",
        ),
    ),
    "co-fig2": Experiment(
        "The sine model's phase transition", partial(_transition, SineToy(), (math.pi / 8,), 1e-9)
    ),
    "co-fig3": Experiment("Theorem 4.1: collapse with several steps", _multi_step),
    "co-fig4": Experiment("Theorem 5.1: collapse despite a random start", _random_start),
    "co-fig7": Experiment("The sine model's clean loss and curvature", _curvature),
    "co-fig8": Experiment("The ReLU model's robust and non-robust parts", _components),
    # The paper reads these off a scan in steps of 0.01.
    "co-fig9": Experiment(
        "The ReLU model's two transitions", partial(_transition, ReluToy(), (0.25, 0.39), 0.02)
    ),
    "co-fig10": Experiment(
        "The ReLU model's loss landscapes and optima",
        partial(
            _landscapes,
            ReluToy(),
            (0, 1, 10),
            "FGSM's optimum is θ = 0, 1 and 10 at ε = 0.1, 0.3 and 1.",
        ),
    ),
    "co-fig11": Experiment("Which starts trap PGD in Theorem 5.1", _trapped_starts),
    "co-theta-max": Experiment(
        "The sine model's critical budget against its bound on θ", _theta_max
    ),
}
