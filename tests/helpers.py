"""Tiny data, models and runs."""

import torch
from torch import nn

import phaseguard as pg
from phaseguard.accel import Net
from phaseguard.data import Augmentation, Batches, Split
from phaseguard.methods import Constant, Method, SignedGradient
from phaseguard.threat import Threat
from phaseguard.training.step import Trainer


def blobs(count=120, classes=3, side=8, channels=1, seed=0):
    """Images whose class is the one bright row."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(count) % classes
    x = 0.3 * torch.rand(count, channels, side, side, generator=generator)
    x[torch.arange(count), :, y % side] += 0.6
    return x, y


def tiny_cnn(num_classes=3, dropout=0.0):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Conv2d(1, 6, 3, 2, 1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3, 1, 1),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(96, num_classes),
    )


def quick(model=None, data=None, **settings):
    defaults = {"eps": 0.05, "method": "rs-fgsm", "epochs": 2, "batch_size": 16, "lr": 0.05}
    model = tiny_cnn() if model is None else model
    return pg.train(model, blobs() if data is None else data, progress=False, **defaults | settings)


def plain_method(*parts, **settings):
    """FGSM under bare gradient descent."""
    bare = {"lr": 0.1, "momentum": 0, "weight_decay": 0, "schedule": Constant(), "epochs": 4}
    return Method(**{"perturbation": SignedGradient()} | bare | settings).adding(*parts)


def trainer_for(method, model=None, *, threat=None, data=None, batch_size=8, net=None, **options):
    x, y = blobs(16) if data is None else data
    net = net or Net(tiny_cnn() if model is None else model)
    weight = net.weights[0]
    augmentation = options.pop("augmentation", Augmentation())
    batches = Batches(Split(x.to(weight.dtype), y), batch_size, augmentation, 0, weight.device)
    threat = threat or Threat(0.1)
    return Trainer(net, method, batches, threat, classes=int(y.max()) + 1, seed=0, **options)


def assert_same_weights(first, second, **tolerance):
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerance or exact)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear_problem(classes=10, shape=(1, 6, 6), count=80, seed=0):
    """A linear model, images that it gets right, and their labels."""
    torch.manual_seed(seed)
    x = 0.3 + 0.4 * torch.rand(count, *shape)
    layer = nn.Linear(x[0].numel(), classes)
    with torch.no_grad():
        layer.bias.copy_(-layer.weight.sum(1) / 2)
    model = nn.Sequential(nn.Flatten(), layer).eval()
    return model, x, model(x).argmax(1)


def distance_to_boundary(model, x, y, norm):
    """Exact for a linear model while the pixel bounds are not reached."""
    weight, logits = model[1].weight.detach().double(), model(x).detach().double()
    slopes = (weight[y][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    distances = (logits.gather(1, y[:, None]) - logits) / slopes
    return distances.scatter(1, y[:, None], torch.inf).amin(1)


def splitting_budget(distances):
    """A budget that breaks half of the images, and is no image's own distance."""
    ranked = distances.sort().values
    return ranked[len(ranked) // 2 - 1 : len(ranked) // 2 + 1].mean().item()
