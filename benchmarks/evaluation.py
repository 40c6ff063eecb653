"""Compare `pg.evaluate` with standard AutoAttack on 500 test images: counts, passes and time.

The models are the third-party checkpoints in --checkpoints, and six that are trained here and had
no part in designing the cascade. Results are kept in --out, so the command resumes.
"""

import json
import logging
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import geometric_mean, mean

import torch
from checkpoints import THREATS, load_checkpoint
from pyautoattack import AutoAttack
from reporting import hardware, print_table
from torch import Tensor, nn

import phaseguard as pg
from phaseguard.data import load_split
from phaseguard.methods import CrossEntropy, Method, SignedGradient

IMAGES, SEEDS = 500, (0, 1, 2)
SMOOTHED = Method(
    perturbation=SignedGradient(step_size=1.25, start_radius=1),
    losses=(CrossEntropy(label_smoothing=0.6),),
)
TRAINED = {  # data set, budget, norm, settings
    "collapsed": ("mnist", 0.25, "linf", {"method": "fgsm"}),
    "nearly collapsed": ("mnist", 0.18, "linf", {"method": "fgsm"}),
    "label-smoothed": ("mnist", 0.2, "linf", {"method": SMOOTHED}),
    "pgd-trained": ("mnist", 0.3, "linf", {"method": "pgd", "protocol": "cyclic"}),
    "pgd-trained, cifar10": ("cifar10", 8 / 255, "linf", {"method": "pgd", "protocol": "cyclic"}),
    "trades, l2": ("mnist", 1.5, "l2", {"method": "trades", "protocol": "cyclic"}),
}


def model_for(name: str, options: Namespace) -> nn.Module:
    if name in THREATS:
        return load_checkpoint(options.checkpoints, name)
    data, eps, norm, settings = TRAINED[name]
    sizes = {"epochs": 10, "train_size": 5000, "val_size": 200, "test_size": 100}
    return pg.train(
        "small-cnn", data, eps, norm=norm, seed=7, progress=False, **sizes, **settings
    ).final_model


def autoattack(model: nn.Module, x: Tensor, y: Tensor, eps: float, norm: str) -> dict:
    """pyautoattack as it comes. A backward pass is counted when one really happens."""
    passes = 0

    def count(images: int) -> None:
        nonlocal passes
        passes += images

    def count_passes(_: nn.Module, __: tuple, logits: Tensor) -> None:
        count(len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: count(len(gradient)))

    attack = AutoAttack(model, eps=eps, norm=norm.capitalize(), seed=0, device=x.device)
    with model.register_forward_hook(count_passes):
        began = time.perf_counter()
        adversarial, _ = attack.run_standard_evaluation(x, y)
        seconds = time.perf_counter() - began
    robust = int((model(adversarial).argmax(1) == y).sum())
    return {"robust": robust, "passes": passes / len(x), "seconds": seconds}


def cascade(model: nn.Module, x: Tensor, y: Tensor, eps: float, norm: str, seed: int) -> dict:
    began = time.perf_counter()
    result = pg.evaluate(model, x, y, eps, norm=norm, seed=seed, progress=False)
    return {
        "robust": int(result.robust.sum()),
        "passes": result.passes / len(x),
        "seconds": time.perf_counter() - began,
        "reliable": result.reliable,
    }


def measure(name: str, options: Namespace) -> dict:
    kept = options.out / f"{name}.json"
    if not kept.exists():
        data, eps, norm = (THREATS.get(name) or TRAINED[name])[:3]
        test = load_split(data, "test")[:IMAGES]
        model = model_for(name, options).to(options.device)
        x, y = test.pixels().contiguous().to(options.device), test.labels.to(options.device)
        pgd = pg.evaluate(model, x, y, eps, norm=norm, attack="pgd-20", progress=False)
        figures = {
            "clean": int(pgd.correct.sum()),
            "pgd": int(pgd.robust.sum()),
            "theirs": autoattack(model, x, y, eps, norm),
            "ours": [cascade(model, x, y, eps, norm, seed) for seed in SEEDS],
        }
        kept.write_text(json.dumps(figures))
    return json.loads(kept.read_text())


def speed_up(figures: dict) -> float:
    return figures["theirs"]["seconds"] / mean(run["seconds"] for run in figures["ours"])


def row(name: str, figures: dict) -> list[object]:
    theirs, ours = figures["theirs"], figures["ours"]
    return [
        name,
        figures["clean"],
        figures["pgd"],
        theirs["robust"],
        ", ".join(f"{run['robust']}{'' if run['reliable'] else '*'}" for run in ours),
        f"{theirs['passes']:,.0f} / {mean(run['passes'] for run in ours):,.0f}",
        f"{theirs['seconds']:.0f} / {mean(run['seconds'] for run in ours):.1f}",
        f"{speed_up(figures):.0f}x",
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, help="the folder of third-party checkpoints")
    parser.add_argument("--models", nargs="+", choices=[*THREATS, *TRAINED])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-evaluation"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    names = options.models or [*(THREATS if options.checkpoints else ()), *TRAINED]
    print(f"{hardware(options.device)}; * marks a result flagged as unreliable\n")
    header = ["Model", "Clean", "PGD-20", "AutoAttack", "Cascade, 3 seeds"]
    header += ["Passes an image, theirs / ours", "Seconds, theirs / ours", "Speed-up"]
    print_table(header, (row(name, measure(name, options)) for name in names))
    if sound := [name for name in names if name in THREATS and name != "mnist-fgsm"]:
        overall = geometric_mean(speed_up(measure(name, options)) for name in sound)
        print(f"\nGeometric mean over {', '.join(sound)}: {overall:.0f}x")


if __name__ == "__main__":
    main()
