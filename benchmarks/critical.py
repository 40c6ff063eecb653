"""The search for the critical budget against a grid of 15 budgets and 3 seeds.

small-cnn on mnist-5k, FGSM, 10 epochs, from 0.05 to 0.4. The grid's interval comes from the same
logistic posterior. Each search has seeds of its own. The command resumes.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from reporting import hardware, print_table

import phaseguard as pg
from phaseguard.runs import Record
from phaseguard.studies.critical import collapsed
from phaseguard.sweeps.posterior import Posterior

LOW, HIGH = 0.05, 0.4


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-critical"))
    parser.add_argument("--searches", type=int, default=3)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    shared = {"model": "small-cnn", "data": "mnist-5k", "method": "fgsm", "epochs": 10}
    shared |= {"workers": options.workers, "progress": False}
    axes = {"eps": np.linspace(LOW, HIGH, 15).round(4), "seed": range(3)}
    grid = pg.sweep(grid=axes, out=options.out / "grid", **shared)
    outcomes = [
        (row["eps"], collapsed(Record.read(grid.path / "runs" / row["run"]))) for row in grid.rows
    ]
    posterior, total = Posterior(LOW, HIGH, outcomes), sum(row["passes"] for row in grid.rows)

    def row(name: str, eps: float, interval: tuple, runs: int, passes: int) -> list[object]:
        low, high = interval
        return [
            name,
            f"{eps:.3f}",
            f"{low:.3f} to {high:.3f}",
            f"{high - low:.3f}",
            runs,
            f"{passes / total:.1%}",
        ]

    rows = [row("grid", posterior.quantiles(0.5)[0], posterior.interval(), len(grid.rows), total)]
    for number in range(1, options.searches + 1):
        out = options.out / f"search-{number}"
        found = pg.critical_eps(low=LOW, high=HIGH, seed=100 * number, out=out, **shared)
        rows.append(row(f"search {number}", found.eps, found.interval, found.runs, found.passes))
    print(f"{hardware()}; the grid took {total:,} passes\n")
    print_table(["Way", "ε_c", "90% interval", "Width", "Runs", "Share of the grid's passes"], rows)


if __name__ == "__main__":
    main()
