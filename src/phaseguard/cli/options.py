"""Options that several commands share, and config files."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from phaseguard.errors import InputError

Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Data = Annotated[
    str | None, Option(help="A name such as mnist-5k or cifar10, class folders, or an .npz file.")
]
Model = Annotated[
    str | None,
    Option(help="A name such as small-cnn or preactresnet18, timm/NAME or package.module:factory."),
]
Weights = Annotated[Path | None, Option(help="A safetensors file or a state dict.")]
Mean = Annotated[
    str | None, Option(help="The model expects (image - mean) / std. Such as 0.485,0.456,0.406.")
]
Std = Annotated[str | None, Option(help="Such as 0.229,0.224,0.225.")]
Norm = Annotated[str | None, Option(help="linf or l2.")]
PixelBounds = Annotated[
    tuple[float, float] | None, Option(metavar="LOW HIGH", help="The pixel range. [default: 0 1]")
]
Seed = Annotated[int | None, Option(help="[default: 0]")]
BatchSize = Annotated[int | None, Option(help="Images a batch.")]
TestSize = Annotated[int | None, Option(min=1, help="Evaluate on this many test images.")]
ImageSize = Annotated[int | None, Option(min=1, help="Resize and centre-crop to this side.")]
DataRoot = Annotated[Path | None, Option(help="Where named sets live. [env: PHASEGUARD_DATA]")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... [default: a GPU if any]")]
IncludeImages = Annotated[
    bool | None, Option("--include-images", help="Show your own images in the report.")
]
PapersFolder = Annotated[Path, Option(help="Where the runs and the results go.")]
Workers = Annotated[int | None, Option(help="Runs at once. [default: each GPU, or each core]")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Ray cluster.")]
Cpus = Annotated[int | None, Option(help="A run's request to Ray. [default: 1]")]
Gpus = Annotated[float | None, Option(help="A run's request to Ray. [default: 1 if any]")]


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def pair(text: str, flag: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{flag} takes NAME=VALUE, not {text!r}.")
    return name.strip().replace("-", "_"), value


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file's settings. Keys may be spelt like flags, with hyphens."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, as TOML requires.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write each line like eps = "8/255" or epochs = 30.'
        ) from None
    return _with_underscores(settings)


def _with_underscores(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_underscores(item) for item in value]
    if not isinstance(value, dict):
        return value
    table = {key.replace("-", "_"): _with_underscores(item) for key, item in value.items()}
    if len(table) < len(value):
        raise InputError(f"A setting is given twice, with - and with _, among {list(value)}.")
    return table
