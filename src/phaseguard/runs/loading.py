"""From a run folder back to a model."""

from pathlib import Path

import torch
from torch import nn

from phaseguard.errors import InputError
from phaseguard.models import Shape, build_model, is_built_in, load_weights
from phaseguard.randomness import private_randomness
from phaseguard.runs.folder import RunFolder


def load(
    run: str | Path, which: str | int = "best", model: str | nn.Module | None = None
) -> nn.Module:
    """A run's "best" or "final" weights, or a kept epoch's, on the CPU and in eval mode.

    Nothing that the folder names is imported, so for a class of your own pass an instance or
    its factory as `model`. It is copied, not changed.
    """
    folder = RunFolder(run)
    config = folder.read_config()
    weights = folder.read_weights(which)
    if model is None:
        model = config["origins"]["model"]
        if not is_built_in(model):
            raise InputError(
                f"{folder.path} was trained with your own model, and loading imports no code. "
                "Pass it as model=MyNet() or as --model package.module:factory."
            )
    with private_randomness(torch.device("cpu")):
        return load_weights(build_model(model, Shape(**config["shape"])), weights).cpu().eval()
