"""One `phaseguard sweep` of twelve runs against twelve `phaseguard train` commands in turn."""

import json
import subprocess
import sys
import tempfile
import time

from reporting import hardware, print_table

BUDGETS, SEEDS = ("0.05", "0.1", "0.15", "0.2"), 3
SHARED = "--data mnist-5k --model small-cnn --method pgd --protocol cyclic --epochs 10 --json"


def timed(arguments: str, folder: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "phaseguard", *arguments.split(), *SHARED.split()]
    json.loads(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)
    return time.perf_counter() - began


def main() -> None:
    singles = [f"train --eps {eps} --seed {seed}" for eps in BUDGETS for seed in range(SEEDS)]
    with tempfile.TemporaryDirectory() as folder:
        # The sweep goes in the middle, so that a drift in the machine's speed hits both alike.
        times = [timed(each, folder) for each in singles[::2]]
        swept = timed(f"sweep --grid eps={','.join(BUDGETS)} --seeds {SEEDS}", folder)
        times += [timed(each, folder) for each in singles[1::2]]
    print(f"{hardware()}; single commands took {min(times):.0f} to {max(times):.0f} s\n")
    print_table(
        ["In turn, s", "Sweep, s", "Speed-up"],
        [[f"{sum(times):.0f}", f"{swept:.0f}", f"{sum(times) / swept:.2f}x"]],
    )


if __name__ == "__main__":
    main()
