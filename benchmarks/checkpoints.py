"""The third-party checkpoints that the evaluator is checked on."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from phaseguard.models.layers import Normalise

THREATS = {  # data set, budget, norm
    "mnist-fgsm": ("mnist", 0.3, "linf"),
    "mnist-certified": ("mnist", 0.1, "linf"),
    "cifar10-certified": ("cifar10", 8 / 255, "linf"),
    "cifar10-l2": ("cifar10", 0.5, "l2"),
}


def load_checkpoint(folder: Path, name: str) -> nn.Module:
    channels, side = (1, 7) if name.startswith("mnist") else (3, 8)
    network = nn.Sequential(
        nn.Conv2d(channels, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * side * side, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )
    network.load_state_dict(load_file(folder / f"{name}.safetensors"))
    if channels == 1:
        return network.eval()
    normalise = Normalise(3)
    normalise.mean.copy_(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
    normalise.std.fill_(0.225)
    return nn.Sequential(normalise, network).eval()
