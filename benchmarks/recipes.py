"""Train every recipe under one protocol: small-cnn on mnist-5k, ε = 0.2, 10 epochs, three seeds.

Runs are kept in --out, so the command resumes.
"""

import logging
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean, stdev

from reporting import hardware, print_table

import phaseguard as pg
from phaseguard.methods import RECIPES
from phaseguard.runs import RunFolder

SEEDS = (0, 1, 2)


def row(name: str, out: Path) -> list[str]:
    settings = {"method": name, "protocol": "cyclic", "epochs": 10, "progress": False}
    runs = [
        pg.train("small-cnn", "mnist-5k", 0.2, seed=seed, out=out / f"{name}-{seed}", **settings)
        for seed in SEEDS
    ]

    def spread(shares: list[float]) -> str:
        return f"{100 * mean(shares):.1f} ± {100 * stdev(shares):.1f}"

    return [
        f"`{name}`",
        spread([run.final.clean_accuracy for run in runs]),
        spread([run.final.robust_accuracy for run in runs]),
        spread([run.best.robust_accuracy for run in runs]),
        f"{mean(run.passes for run in runs) / 1e6:.2f}",
        f"{mean(RunFolder(run.path).read_result()['seconds'] for run in runs):.0f}",
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(RECIPES), choices=RECIPES)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-recipes"))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"{hardware()}; test accuracy in %, mean ± standard deviation\n")
    header = ["Method", "Clean, final", "Robust, final", "Robust, best"]
    header += ["Million passes", "Seconds"]
    print_table(header, (row(name, options.out) for name in options.methods))


if __name__ == "__main__":
    main()
