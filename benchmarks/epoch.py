"""The time of a whole epoch of CIFAR-10's size, with augmentation and the monitor.

The methods take turns, after an untimed first epoch. step_time.py has the time to compile.
"""

import logging
import time
from argparse import ArgumentParser, Namespace
from statistics import median

import torch
from reporting import hardware, print_table

from phaseguard.accel import pick_device, tuned_process
from phaseguard.training.history import History
from phaseguard.training.monitor import TrainingMonitor
from phaseguard.training.plan import plan_of
from phaseguard.training.session import make_trainer

METHODS = {
    "n-fgsm, no monitor": {"method": "n-fgsm", "monitor": False},
    "n-fgsm": {"method": "n-fgsm"},
    "auto": {"method": "auto"},
    "pgd": {"method": "pgd", "protocol": "cyclic"},
}


def start(settings: dict, options: Namespace) -> TrainingMonitor:
    shared = {"model": options.model, "data": "cifar10", "eps": "8/255", "device": options.device}
    plan = plan_of(shared | {"epochs": 30, "compile": True} | settings)
    trainer = make_trainer(plan)
    return TrainingMonitor(trainer, History.starting_from(plan.model), plan.splits.val, plan.config)


def one_epoch(monitor: TrainingMonitor) -> float:
    began, trainer = time.perf_counter(), monitor.trainer
    for _ in range(trainer.clock.steps_per_epoch):
        monitor.observe_step(trainer.train_step())
    steps, _, accuracy = trainer.totals.tolist()  # waits for a GPU
    trainer.end_epoch()
    monitor.observe_epoch({"epoch": trainer.clock.epoch, "train_accuracy": accuracy / steps})
    return time.perf_counter() - began


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="preactresnet18")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tuned_process(pick_device(options.device)):
        runs = {name: start(METHODS[name], options) for name in options.methods}
        rounds = [
            {name: one_epoch(run) for name, run in runs.items()} for _ in range(1 + options.rounds)
        ]
    print(f"{hardware(options.device)}; {options.model}\n")
    rows = ([n, f"{median(each[n] for each in rounds[1:]):.2f}"] for n in runs)
    print_table(["Method", "Epoch, s"], rows)


if __name__ == "__main__":
    main()
