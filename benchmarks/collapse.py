"""`auto` where FGSM collapses, beside PGD-10 with the same optimiser and three times the time.

The CIFAR-10 network has ReLUs, and neither input normalisation nor augmentation. Finished runs
are not repeated.
"""

import os
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from command import format_accuracies, run_train_command
from reporting import hardware, print_table
from torch import nn

import phaseguard as pg
from phaseguard.methods import SignedGradient, Task, build_recipe
from phaseguard.models.layers import pooled_head
from phaseguard.models.resnets import PreActBlock

CIFAR = {"data": "cifar10", "model": "collapse:build_relu_resnet", "augmentation": "none"}
SETUPS = {
    "cifar10-16": CIFAR | {"eps": "16/255"},
    "cifar10-20": CIFAR | {"eps": "20/255"},
    "cifar10-32": CIFAR | {"eps": "32/255"},
    "mnist": {"data": "mnist", "model": "small-cnn", "eps": "0.3"},
}


def build_relu_resnet(num_classes: int) -> nn.Module:
    blocks = [(32, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)]
    return nn.Sequential(
        nn.Conv2d(3, 32, 4, 2, 1, bias=False),
        *(PreActBlock(*block, nn.ReLU) for block in blocks),
        nn.BatchNorm2d(128),
        nn.ReLU(),
        *pooled_head(128, num_classes),
    )


def build_pgd_method(task: Task) -> pg.Method:
    """`auto` in everything but its attack and its controller."""
    attack = SignedGradient(steps=10, step_size=0.25, start_radius=1)
    return build_recipe("auto", task).replace(perturbation=attack, name="pgd-10")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(SETUPS)}. By default, all.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, default=5, help="For each run of auto.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2, help="Each has one thread.")
    parser.add_argument("--test-size", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-collapse"))
    options = parser.parse_args()
    search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(search_path)}

    def train(name: str, run_name: str, **settings: Any) -> dict[str, Any]:
        settings |= SETUPS[name] | {"device": options.device, "test_size": options.test_size}
        return run_train_command(settings, options.out / f"{name}-{run_name}", None, environment)

    with ThreadPoolExecutor(options.workers) as executor:
        pgd = {"method": "collapse:build_pgd_method", "train_minutes": 3 * options.minutes}
        futures = {
            name: [executor.submit(train, name, "pgd", **pgd)]
            + [
                executor.submit(train, name, str(seed), seed=seed, train_minutes=options.minutes)
                for seed in range(options.seeds)
            ]
            for name in options.names or SETUPS
        }

        def format_row(name: str) -> list[str]:
            peer, *runs = (future.result() for future in futures[name])
            return [
                name,
                ", ".join(map(format_accuracies, runs)),
                ", ".join(run["verdict"] for run in runs),
                f"{format_accuracies(peer)}, {peer['verdict']}",
            ]

        print(f"{hardware(options.device)}\n")
        print_table(["Set-up", "`auto`", "Verdicts", "PGD-10"], map(format_row, futures))


if __name__ == "__main__":
    main()
