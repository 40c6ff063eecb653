"""The cost of a robustness curve in one call, against a call for each budget."""

import logging

from reporting import hardware, print_table

import phaseguard as pg
from phaseguard.data import load_split

BUDGETS = [0.025 * step for step in range(1, 11)]


def main() -> None:
    logging.disable(logging.WARNING)
    settings = {"method": "pgd", "protocol": "cyclic", "epochs": 5, "progress": False}
    model = pg.train("small-cnn", "mnist-5k", 0.2, **settings).model
    test = load_split("mnist-5k", "test")
    arguments = model, test.images, test.labels
    ways = {
        "one call": pg.evaluate(*arguments, BUDGETS, progress=False),
        "separate calls": [pg.evaluate(*arguments, eps, progress=False) for eps in BUDGETS],
    }
    print(f"{hardware()}; ten budgets from {BUDGETS[0]} to {BUDGETS[-1]}\n")
    rows = (
        [
            way,
            f"{sum(result.passes for result in results) / len(test):,.0f}",
            f"{sum(stage.seconds for result in results for stage in result.stages):.1f}",
            ", ".join(str(int(result.robust.sum())) for result in results),
        ]
        for way, results in ways.items()
    )
    print_table(["Way", "Passes an image", "Seconds", "Robust of 500"], rows)


if __name__ == "__main__":
    main()
