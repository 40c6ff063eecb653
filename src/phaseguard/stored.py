"""Opening weights that lie on disk, in a run folder or a file of their own, with test images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from phaseguard.data import Split, load_source, load_split
from phaseguard.data.splits import cut_test
from phaseguard.errors import InputError
from phaseguard.evaluation import Evaluation, evaluate
from phaseguard.models import Shape, given_model, pretrained_config
from phaseguard.progress import silence
from phaseguard.runs import RunFolder, hash_split, load, read_weights
from phaseguard.threat import UNIT, Bounds, Threat
from phaseguard.validated import Numbers, validated

Evaluated = tuple[list[Evaluation], tuple[str, ...]]
"""A result for each budget, and the class names."""


class Opened(NamedTuple):
    model: nn.Module
    test: Split
    class_names: tuple[str, ...]


@validated
class _Weights:
    model: str
    weights: Path
    data: str
    mean: Numbers | None = None
    std: Numbers | None = None
    bounds: Bounds = UNIT
    test_size: int | None = None
    image_size: int | None = None
    data_root: Path | None = None


def take_source(options: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the options that say which weights and images to open."""
    return {name: options.pop(name) for name in _Weights.__annotations__ if name in options}


def open_weights(**settings: Any) -> Opened:
    given = _Weights(**settings)
    bounds, published = Threat.parse(0, bounds=given.bounds).bounds, pretrained_config(given.model)
    source = load_source(
        given.data,
        needs_train=False,
        root=given.data_root,
        bounds=bounds,
        image_size=given.image_size or (published and published.input_size[-1]),
    )
    split, names = source.split_for("test"), source.class_names or ()
    classes = len(names) or max(int(each.labels.max()) for each in (source.train, split)) + 1
    shape, weights = Shape(*split.image_shape, classes), read_weights(given.weights)
    network = given_model(given.model, shape, bounds, weights, given.mean, given.std)
    return Opened(network, split.at_most(given.test_size), names)


def open_run(
    run: Path,
    which: str | int = "best",
    *,
    model: str | None = None,
    data: str | None = None,
    bounds: Bounds | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    data_root: Path | None = None,
) -> Opened:
    """The run supplies whatever is not given."""
    config = RunFolder(run).read_config()
    names = tuple(config["class_names"])
    reading: dict[str, Any] = {
        "root": data_root,
        "bounds": Threat.parse(0, bounds=bounds or config["identity"]["threat"]["bounds"]).bounds,
        "image_size": image_size or config["image_size"],
    }
    network = load(run, which, model)
    if data is None:
        split = _own_test_split(config, reading)
    else:
        split = load_split(data, "test", class_names=names, **reading)
    split = split.at_most(test_size).with_channels(config["shape"]["channels"])
    return Opened(network, split, names)


def evaluate_run(
    run: Path,
    which: str = "best",
    eps: Sequence[str | float] = (),
    norm: str | None = None,
    **options: Any,
) -> Evaluated:
    for name in options.keys() & {"weights", "mean", "std"}:
        raise InputError(f"A run folder has its own weights and normalisation. Leave out --{name}.")
    trained = RunFolder(run).read_config()["identity"]["threat"]
    if norm not in (None, trained["norm"]) and not eps:
        raise InputError(f"The run's budget is for {trained['norm']}. Give --eps with --norm.")
    opened = open_run(run, which, **take_source(options))
    return _evaluate(opened, eps or [trained["eps"]], norm=norm or trained["norm"], **options)


def evaluate_weights(**options: Any) -> Evaluated:
    if "which" in options or not {"model", "weights", "data", "eps"} <= options.keys():
        raise InputError(
            "Give a run folder (and --which), or all of --model, --weights, --data and --eps."
        )
    return _evaluate(open_weights(**take_source(options)), **options)


def _evaluate(opened: Opened, eps: Sequence[str | float], **options: Any) -> Evaluated:
    model, test, names = opened
    options = {"device": "auto", "bounds": test.bounds} | options
    return evaluate(model, test.images, test.labels, list(eps), **options), names


def _own_test_split(config: dict[str, Any], reading: dict[str, Any]) -> Split:
    """The very images that the run was tested on, which it may have cut from its training data."""
    origins, size = config["origins"], config["split_sizes"]["test"]
    origin = origins.get("test", origins["data"])
    if origin is None:
        raise InputError("The run's test images were passed from Python. Give them with --data.")
    if "test" in origins:
        split = load_split(origin, "test", class_names=tuple(config["class_names"]), **reading)
    else:
        settings = config.get("settings", {})
        source = load_source(origin, groups=settings.get("groups"), **reading)
        if settings.get("groups", True) is None and source.test is None:
            raise InputError(
                "The run's test images were cut by groups from Python, which are not stored. "
                "Give other images with --data, or train with groups named in the data."
            )
        # Whole groups seldom make up the size that was asked for.
        asked = settings.get("test_size") if "groups" in settings else size
        with silence():
            split, _ = cut_test(source, settings.get("train_size"), asked)
    split = split.at_most(size).with_channels(config["shape"]["channels"])
    if hash_split(split) != config["identity"]["data"]["test"]:
        raise InputError(
            f"The test images in {origin} are no longer those of the run. "
            "Give --data with images that it was not trained on."
        )
    return split
