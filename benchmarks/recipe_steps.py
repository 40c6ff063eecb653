"""Time every recipe's step on the tuned path, against what its passes predict from PGD's step.

Steps are taken from the last quarter of the run, where every part is at work. Each recipe takes
turns with PGD, and the figure is the median over those pairs.
"""

import logging
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from statistics import median

import torch
from reporting import hardware, print_table

from phaseguard.accel import pick_device, tuned_process
from phaseguard.methods import RECIPES, Cure, GradAlign, Llr
from phaseguard.training.config import TrainConfig
from phaseguard.training.plan import make_plan
from phaseguard.training.session import make_trainer
from phaseguard.training.step import Trainer


def late_trainer(name: str, options: Namespace) -> Trainer:
    data = torch.rand(4 * options.batch_size, 3, 32, 32), torch.arange(4 * options.batch_size) % 10
    config = TrainConfig(
        eps="8/255",
        method=name,
        epochs=10_000,
        lr=0.01,
        batch_size=options.batch_size,
        device=options.device,
        compile=True,
    )
    plan = make_plan(options.model, data, data, data, config)
    trainer = make_trainer(replace(plan, method=plan.method.with_teachers(lambda _: plan.model)))
    trainer.clock.step = int(0.8 * trainer.clock.total_steps)
    # Two steps cover methods that alternate; on a GPU, eight get both graphs captured.
    time_steps(trainer, 2 if options.device == "cpu" else 8)
    return trainer


def time_steps(trainer: Trainer, steps: int) -> tuple[float, float]:
    """Seconds a step, and passes an image."""
    passes, began = trainer.net.meter.passes, time.perf_counter()
    for _ in range(steps):
        trainer.train_step()
    trainer.totals.tolist()  # waits for a GPU
    images = steps * trainer.run.batches.size
    return (time.perf_counter() - began) / steps, (trainer.net.meter.passes - passes) / images


def row(name: str, pgd: Trainer, options: Namespace) -> list[str]:
    trainer = late_trainer(name, options)
    rounds = [
        (*time_steps(trainer, options.steps), *time_steps(pgd, options.steps))
        for _ in range(options.rounds)
    ]
    _, passes, _, pgd_passes = rounds[0]
    against_pgd = median(seconds / pgd_seconds for seconds, _, pgd_seconds, _ in rounds)
    path = "compiled" if trainer.net.compiled else "eager"
    if any(isinstance(term, GradAlign | Llr | Cure) for term in trainer.method.losses):
        path += ", double backward eager"
    if options.device != "cpu" and not trainer.cuda_graphs:
        path += ", no CUDA graph"
    return [
        f"`{name}`",
        f"{passes:g}",
        f"{1000 * median(each[0] for each in rounds):,.0f}",
        f"{against_pgd:.2f}",
        f"{against_pgd * pgd_passes / passes - 1:+.0%}",
        path,
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(RECIPES), choices=RECIPES)
    parser.add_argument("--model", default="preactresnet18")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2, help="steps a round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"{hardware(options.device)}; {options.model}, batch {options.batch_size}\n")
    header = ["Method", "Passes", "Step, ms", "Over PGD's", "Against prediction", "Path"]
    with tuned_process(pick_device(options.device)):
        pgd = late_trainer("pgd", options)
        print_table(header, (row(name, pgd, options) for name in options.methods))


if __name__ == "__main__":
    main()
