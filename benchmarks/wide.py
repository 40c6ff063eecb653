"""Time each feature as a command and as a Python call, and see how training grows with the data.

A command's time includes starting Python and importing torch. The calls share one process.
"""

import logging
import os
import shlex
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image
from reporting import hardware, print_table
from torch import nn

import phaseguard as pg
from phaseguard.data import load_split


def own_model(num_classes: int) -> nn.Module:
    layers = [nn.Conv2d(3, 12, 5), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(12, 24, 5), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(96, num_classes))


def make_images(count: int, side: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """A coarse pattern for each class, under noise."""
    random, labels = np.random.default_rng(0), np.arange(count) % classes
    patterns = random.integers(0, 128, (classes, 4, 4, 3), np.uint8)
    images = patterns.repeat(side // 4, 1).repeat(side // 4, 2)[labels]
    return images + random.integers(0, 128, images.shape, np.uint8), labels


def write_data() -> None:
    sets = {"small": (2000, 32, 10), "hundred": (4000, 32, 100), "large": (600, 128, 5)}
    for name, sizes in (sets | {"1x": (20_000, 32, 10), "10x": (200_000, 32, 10)}).items():
        images, labels = make_images(*sizes)
        np.savez(name, x_train=images, y_train=labels)
    for number, (image, label) in enumerate(zip(*make_images(4000, 64, 10), strict=True)):
        Path(f"folders/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"folders/{label}/{number}.jpg")


USUAL = {"model": "small-cnn", "data": "small.npz", "eps": "8/255", "epochs": 2, "test_size": 200}
TRAININGS = {
    "2,000 images": {},
    "the same, finished": {},
    "100 classes": {"data": "hundred.npz"},
    "128 pixels": {"data": "large.npz", "test_size": 60},
    "ViT": {"model": "timm:test_vit"},
    "own module": {"model": "wide:own_model"},
    "4,000 files": {"data": "folders"},
    "the same, streamed": {"data": "folders", "stream": True},
}


def command(line: str) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    began = time.perf_counter()
    words = [sys.executable, "-m", "phaseguard", *shlex.split(line)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # A child's peak starts at its parent's, so a small process goes between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", measure, *words], env=environment, capture_output=True
    )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - began, int(done.stdout) / 1024


def flags(settings: dict) -> str:
    spelt = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in spelt.items())


def cases() -> dict[str, tuple[str | None, Callable[[], object] | None]]:
    found: dict = {"`--help`": ("--help", None)}
    for number, (name, changes) in enumerate(TRAININGS.items()):
        settings, out = USUAL | changes, 0 if "finished" in name else number
        found[f"train, {name}"] = (
            f"train {flags(settings)} --out cli-{out}",
            lambda settings=settings, out=out: pg.train(
                **settings, out=f"py-{out}", progress=False
            ),
        )
    test = load_split("small.npz", "test")

    def subject() -> tuple:
        return pg.load("py-0"), test.images, test.labels, "8/255"

    return found | {
        "evaluate, 2,000 images": (
            "evaluate cli-0 --data small.npz",
            lambda: pg.evaluate(*subject(), progress=False),
        ),
        "confusion under PGD-10": (None, lambda: pg.analysis.adversarial_confusion(*subject())),
        "diagnose": ("diagnose cli-0", lambda: pg.diagnose("py-0")),
        "report, 3 runs": (
            "report cli-0 cli-2 cli-3",
            lambda: pg.write_report(["py-0", "py-2", "py-3"], "report.html"),
        ),
        "export": ("export cli-0", lambda: pg.export("py-0", "model.pt2")),
    }


def row(name: str, line: str | None, call: Callable[[], object] | None) -> list[str]:
    as_command = f"{command(line)[0]:.2f}" if line else ""
    began = time.perf_counter()
    if call:
        call()
    return [name, as_command, f"{time.perf_counter() - began:.2f}" if call else ""]


def growth(name: str) -> list[str]:
    settings = USUAL | {"data": f"{name}.npz", "epochs": 1, "out": name}
    seconds, megabytes = command(f"train {flags(settings)} --no-compile")
    stored = Path(settings["data"]).stat().st_size / 2**20
    return [name, f"{stored:,.0f}", f"{seconds:.1f}", f"{megabytes:,.0f}"]


def main() -> None:
    ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_data()
        pg.train(**USUAL, train_size=200, out="warm", progress=False)  # imports all that is lazy
        rows = (row(name, *ways) for name, ways in cases().items())
        print_table(["Feature", "Command, s", "Python, s"], rows)
        print()
        print_table(["Data", "Images, MB", "One epoch, s", "Peak MB"], map(growth, ("1x", "10x")))


if __name__ == "__main__":
    main()
