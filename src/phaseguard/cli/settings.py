"""A run's settings as flags, for every command that trains."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from phaseguard.cli import options as shared
from phaseguard.errors import InputError, unknown


def _flags(
    data: shared.Data = None,
    model: Annotated[
        str | None,
        Option(help="A name, timm/NAME or package.module:factory. [default for train: auto]"),
    ] = None,
    eps: Annotated[str | None, Option(help="The budget in pixel units, such as 8/255.")] = None,
    method: Annotated[
        str | None, Option(help="A recipe's name, or package.module:factory. [default: auto]")
    ] = None,
    epochs: Annotated[int | None, Option(help="[default: the method's]")] = None,
    train_minutes: Annotated[
        float | None, Option(help="Instead of --epochs: the time until the final evaluation.")
    ] = None,
    seed: shared.Seed = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings. Flags win.")] = None,
    weights: shared.Weights = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    fine_tune: Annotated[
        bool | None,
        Option("--fine-tune/--no-fine-tune", help="[default: if the weights are trained]"),
    ] = None,
    protocol: Annotated[
        str | None, Option(help="Impose one set-up on the method: cyclic or piecewise.")
    ] = None,
    norm: shared.Norm = None,
    bounds: shared.PixelBounds = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    batch_size: shared.BatchSize = None,
    optimizer: Annotated[
        str | None, Option(help="sgd, muon, adam, adamw or package.module:name.")
    ] = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    max_gradient_norm: float | None = None,
    schedule: Annotated[
        str | None, Option(help="cyclic, piecewise, cosine, linear or constant.")
    ] = None,
    eps_warmup: Annotated[
        float | None, Option(help="The share of the run over which the budget rises.")
    ] = None,
    steps: Annotated[int | None, Option(help="Steps of the training attack.")] = None,
    step_size: Annotated[float | None, Option(help="As a multiple of the budget.")] = None,
    start_radius: Annotated[float | None, Option(help="As a multiple of the budget.")] = None,
    attack_mode: Annotated[
        str | None, Option(help="BatchNorm's mode in the training attack: train or eval.")
    ] = None,
    clip: Annotated[
        bool | None, Option("--clip/--no-clip", help="Keep training attacks in the pixel range.")
    ] = None,
    augmentation: Annotated[str | None, Option(help="none, flip, crop, crop-flip, ...")] = None,
    normalise: Annotated[
        bool | None, Option("--normalise/--no-normalise", help="Standardise a named model's input.")
    ] = None,
    select_by: Annotated[str | None, Option(help="robust, balanced or clean.")] = None,
    class_weights: Annotated[
        str | None, Option(help="balanced, or one for each class, such as 1,5.")
    ] = None,
    monitor: Annotated[
        bool | None, Option("--monitor/--no-monitor", help="Watch the run. [default: on]")
    ] = None,
    probe_size: Annotated[int | None, Option(help="Validation images probed each epoch.")] = None,
    stop_on_collapse: Annotated[
        bool | None, Option("--stop-on-collapse", help="End a run that has clearly collapsed.")
    ] = None,
    keep_every: Annotated[int | None, Option(help="Keep the weights of every Nth epoch.")] = None,
    include_images: shared.IncludeImages = None,
    tensorboard: Annotated[
        bool | None, Option("--tensorboard", help="Also log to OUT/tensorboard.")
    ] = None,
    val: Annotated[str | None, Option(help="Validation data. [default: held out]")] = None,
    test: Annotated[str | None, Option(help="Test data. [default: the set's own]")] = None,
    groups: Annotated[
        str | None,
        Option(help="Keep groups in one split: a pattern in file names, or an .npz array's name."),
    ] = None,
    stream: Annotated[
        bool | None, Option("--stream/--no-stream", help="[default: if the images do not fit]")
    ] = None,
    train_size: Annotated[int | None, Option(help="Train on this many images.")] = None,
    val_size: Annotated[int | None, Option(help="Validate on this many images.")] = None,
    test_size: shared.TestSize = None,
    image_size: shared.ImageSize = None,
    classes: Annotated[int | None, Option(help="[default: from the labels]")] = None,
    data_root: shared.DataRoot = None,
    device: shared.Device = None,
    precision: Annotated[str | None, Option(help="auto, fp32 or bf16.")] = None,
    compile: Annotated[
        bool | None, Option("--compile/--no-compile", help="[default: if the run repays it]")
    ] = None,
    cuda_graphs: Annotated[bool | None, Option("--cuda-graphs/--no-cuda-graphs")] = None,
) -> None:
    """Only its signature is used."""


def takes_settings(*without: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags above. It gets one dict: the config file under all its flags."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *own = inspect.signature(command).parameters.values()
        taken = {*without, *(each.name for each in own)}
        common = [p for p in inspect.signature(_flags).parameters.values() if p.name not in taken]

        @functools.wraps(command)
        def merged(config: Path | None, as_json: bool, **flags: Any) -> None:
            settings = shared.read_config(config) if config else {}
            command(settings | shared.given(flags), as_json=as_json)

        parameters = [*common[:2], *own, *common[2:]]
        merged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        merged.__annotations__ = {each.name: each.annotation for each in parameters}
        return merged

    return decorate


def check_names(settings: dict[str, Any], required: tuple[str, ...], also: tuple[str, ...]) -> None:
    from phaseguard.training.config import TrainConfig
    from phaseguard.training.plan import INPUTS

    known = {*INPUTS, *TrainConfig.__annotations__, *required, *also}
    for name in sorted(settings.keys() - known):
        raise unknown("setting", name, known)
    for name in required:
        if name not in settings:
            raise InputError(f"Give --{name}, or set {name} in a config file.")
