"""The two papers' training set-ups, at their own scale and at the small one."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from phaseguard.methods import Method, Perturbation, SignedGradient, Switch, Task, build_recipe
from phaseguard.models import Shape
from phaseguard.studies.runner import Settings
from phaseguard.threat import Threat


class DataSet(NamedTuple):
    title: str
    shape: Shape
    images: int
    augmentation: str


DATA = {
    "mnist": DataSet("MNIST", Shape(1, 28, 28, 10), 60_000, "none"),
    "svhn": DataSet("SVHN", Shape(3, 32, 32, 10), 73_257, "crop"),
    "cifar10": DataSet("CIFAR-10", Shape(3, 32, 32, 10), 50_000, "crop-flip"),
    "cifar100": DataSet("CIFAR-100", Shape(3, 32, 32, 100), 50_000, "crop-flip"),
    "tiny-imagenet": DataSet("Tiny-ImageNet", Shape(3, 64, 64, 200), 100_000, "crop-flip"),
}
RESNET, WIDE_RESNET = "preactresnet18", "wideresnet-34-10"

_NARROW = "phaseguard.experiments.narrow:"
_CO_STAND_INS = {
    RESNET: "small-cnn",
    "preactresnet18-swish": f"{_NARROW}swish_cnn",
    "vit-small": f"{_NARROW}vit",
}
_REBAT_STAND_INS = {
    RESNET: f"{_NARROW}four_layers",
    WIDE_RESNET: f"{_NARROW}four_wide_layers",
    "vgg16": f"{_NARROW}vgg",
    "mobilenetv2": f"{_NARROW}mobilenet",
}
_CO_SMALL = {"epochs": 8, "batch_size": 64, "train_size": 2000, "val_size": 128, "test_size": 200}
_REBAT_SMALL = {
    "epochs": 20,
    "batch_size": 64,
    "train_size": 1024,
    "val_size": 256,
    "test_size": 500,
}
_ALL_OF_THEM = 10_000
_SHARE_OF_STEPS, _SMALL_STEP = 0.3, 0.6

DESCRIPTIONS = {
    ("co", True): "The paper's settings, with three seeds.",
    ("co", False): "Small scale: a three-layer CNN, 2,000 training and 200 test images, 8 epochs, "
    "batch 64, one seed. MNIST joins experiments that lack it, since it alone collapses this soon.",
    ("rebat", True): "The paper's settings, but every run holds out a validation split, on which "
    "the monitor's probe chooses the best checkpoint.",
    ("rebat", False): "Small scale: a four-layer CNN, 1,024 training and 500 test images of 32×32, "
    "no augmentation, batch 64, one seed, a tenth of the epochs and 3 PGD steps for every 10.",
}


def recipe(name: str, data: str, model: str = RESNET, eps: float = 8 / 255) -> Method:
    """With the settings for the paper's data and model, whatever stands in for them."""
    return build_recipe(name, Task(Threat(eps), data, model, DATA[data].augmentation))


def co_run(
    paper: bool,
    data: str,
    eps: float,
    *,
    model: str = RESNET,
    method: str = "fgsm",
    steps: int = 1,
    **changes: Any,
) -> Settings:
    """Algorithm 1 from a zero start, with steps of ε/S and no clipping."""
    built = recipe(method, data, model, eps).replace(clip=False)
    built = built.adding(SignedGradient(steps=steps, step_size=changes.pop("step_size", 1 / steps)))
    run = {"model": model, "data": data, "eps": eps, "method": built}
    run |= {"augmentation": built.augmentation or DATA[data].augmentation}
    return run | ({} if paper else _CO_SMALL | {"model": _CO_STAND_INS[model]}) | changes


def epoch(paper: bool, of_200: int) -> int:
    """The epoch that stands for one of the ReBAT appendix's."""
    return of_200 if paper else max(1, round(of_200 * _REBAT_SMALL["epochs"] / 200))


def rebat_run(
    paper: bool, method: str | Method, data: str = "cifar10", model: str = RESNET, **changes: Any
) -> Settings:
    built = recipe(method, data, model) if isinstance(method, str) else method
    run: Settings = {"model": model, "data": data, "eps": 8 / 255, "method": built}
    if paper:
        augmentation = built.augmentation or DATA[data].augmentation
        return run | {"augmentation": augmentation, "probe_size": _ALL_OF_THEM} | changes
    run |= {
        "model": _REBAT_STAND_INS[model],
        "method": built.adding(_shortened(built.perturbation)),
    }
    if data == "tiny-imagenet":
        run["image_size"] = 32
    return run | _REBAT_SMALL | {"augmentation": "none"} | changes


def _shortened(attack: Any) -> Perturbation:
    if isinstance(attack, Switch):
        return replace(attack, before=_shortened(attack.before), after=_shortened(attack.after))  # type: ignore[arg-type]
    if not isinstance(attack, SignedGradient):
        return attack
    return replace(
        attack, steps=math.ceil(_SHARE_OF_STEPS * attack.steps - 1e-9), step_size=_SMALL_STEP
    )


def stronger_pgd(levels: int) -> SignedGradient:
    """Steps of 2/255 within `levels`/255, as many as Table 3 gives that budget."""
    reach = levels / 8
    return SignedGradient(
        steps=int(1.25 * levels), step_size=0.25, start_radius=reach, radius=reach
    )
