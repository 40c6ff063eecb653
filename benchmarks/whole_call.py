"""A whole `pg.train` call of `auto` beside a plain single-step loop, on equal epochs of CIFAR-10.

Each side has a new process and an empty compile cache, and is timed from before it reads the data
to before any final evaluation. The sides take turns.
"""

import logging
import multiprocessing
import os
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch
from reporting import hardware, print_table
from step_worker import plain_attack
from torch.nn import functional

import phaseguard as pg
from phaseguard.data import load_source
from phaseguard.models import Shape, build_model

EPS, BATCH_SIZE = 8 / 255, 128


def time_phaseguard(options: Namespace) -> float:
    logging.disable(logging.WARNING)
    settings = {name: getattr(options, name) for name in ("epochs", "train_size", "device")}
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        run = pg.train(options.model, "cifar10", EPS, test_size=10, progress=False, **settings)
    return run.training_seconds


def time_plain_loop(options: Namespace) -> float:
    """It has its data on the device, and no augmentation, validation or saving."""
    start_time = time.perf_counter()
    split = load_source("cifar10").train[: options.train_size]
    x, y = split.pixels().contiguous().to(options.device), split.labels.to(options.device)
    model = build_model(options.model, Shape(3, 32, 32, 10)).to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4)
    for _ in range(options.epochs):
        for indices in torch.randperm(len(y)).split(BATCH_SIZE)[: len(y) // BATCH_SIZE]:
            adversarial = plain_attack(model, x[indices], y[indices], EPS, 1, step_size=1.25)
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(adversarial), y[indices])
            loss.backward()
            optimizer.step()
    loss.item()  # waits for a GPU
    return time.perf_counter() - start_time


def run_in_new_process(function: Callable[[Namespace], float], options: Namespace) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, options).result()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="resnet-s2-32x2-64x2-128x2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--train-size", type=int, default=49_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [
        [run_in_new_process(side, options) for side in (time_phaseguard, time_plain_loop)]
        for _ in range(options.rounds)
    ]
    ours, plain = map(median, zip(*rounds, strict=True))
    print(f"{hardware(options.device)}\n")
    row = [options.model, f"{ours:.0f}", f"{plain:.0f}", f"{plain / ours:.2f}x"]
    print_table(["Model", "`pg.train`, s", "Plain loop, s", "Speed-up"], [row])


if __name__ == "__main__":
    main()
