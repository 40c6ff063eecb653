import json
import math
import random

import numpy as np
import pytest
import torch
from helpers import Lambda, assert_same_weights, blobs, quick, tiny_cnn
from torch import nn

import phaseguard as pg
from phaseguard import methods as m
from phaseguard.training.history import History


def test_a_run_learns_and_reports():
    run = quick(epochs=4)
    assert (run.verdict.kind, run.best.robust_accuracy, run.final.epoch) == ("healthy", 1, 4)
    assert not any(layer.training for layer in run.model.modules())
    assert [row["lr"] for row in run.metrics] == pytest.approx([0.025, 0.05, 0.025, 0])
    assert run.passes == 4 * 96 * 5 + run.monitor["passes"] > 4 * (96 * 5 + 12 * 3)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_the_seed_alone_decides_the_weights(device):
    first = quick("small-cnn", seed=3, device=device).final_model
    torch.manual_seed(99)
    repeated, other = (quick("small-cnn", seed=s, device=device).final_model for s in (3, 4))
    if device == "cpu":
        assert_same_weights(first, repeated)
    # CUDA kernels sum in no fixed order, so repeated runs there differ by rounding.
    distances = [first.network[0].weight.dist(run.network[0].weight) for run in (repeated, other)]
    assert distances[0] < 0.05 * distances[1]


def test_validation_and_test_images_do_not_touch_the_weights():
    runs = [
        quick(tiny_cnn(dropout=0.3), val=blobs(size, seed=size), test=blobs(size, seed=size + 1))
        for size in (6, 50)
    ]
    assert_same_weights(*(run.final_model for run in runs))


def test_the_caller_s_model_method_and_random_state_are_unchanged():
    model, method = tiny_cnn(), m.Method(perturbation=m.Free(replays=2))
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    with torch.no_grad():
        run = quick(model, method=method)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert_same_weights(model, tiny_cnn())
    assert model.training and type(model[0]) is type(run.model[0]) is nn.Conv2d
    assert not hasattr(method.perturbation, "delta")


def test_the_best_checkpoint_is_the_first_real_classifier_to_lead_on_validation():
    model = nn.Linear(1, 1, bias=False)
    history = History.starting_from(model)
    for epoch, robust in enumerate([0.9, 0.5, 0.5, 0.1], 1):
        nn.init.constant_(model.weight, epoch)
        row = {"epoch": epoch, "val_pgd_accuracy": robust, "val_clean_accuracy": 0.9}
        history.record(row | {"val_constant": epoch == 1}, model, "robust")
    assert history.epochs == {"best": 2, "final": 4}
    assert [history.weights[which]["weight"].item() for which in ("best", "final")] == [2, 4]


class NanFrom(pg.LossTerm):
    def __init__(self, step):
        self.step = step

    def loss(self, batch):
        return batch.logits.sum() * (math.nan if self.run.clock.step >= self.step else 0)


@pytest.mark.parametrize("method", ["rs-fgsm", "nuat"])
def test_a_nan_ends_the_run_and_spares_the_best(method, tmp_path):
    run = quick(method=method, parts=[NanFrom(20)], epochs=5, out=tmp_path)
    assert (run.verdict.kind, run.final.epoch) == ("diverged", 3)
    assert "step 21" in run.verdict.evidence
    assert run.best.clean_accuracy == 1
    assert_same_weights(pg.load(tmp_path, model=tiny_cnn()), run.model)


def test_divergence_on_the_first_step_keeps_the_initial_weights():
    run = quick(parts=[NanFrom(0)])
    assert (run.verdict.kind, run.best.epoch) == ("diverged", 0)
    assert_same_weights(run.model, tiny_cnn())
    json.dumps(run.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (tiny_cnn(1), blobs(classes=2), {}),
        ("small-cnn", blobs(30, channels=5, side=9), {"batch_size": 128, "epochs": 30}),
        ("small-cnn", blobs(), {"norm": "l2", "eps": 0.3, "method": "pgd"}),
        (tiny_cnn(), (blobs()[0] * 4 - 2, blobs()[1]), {"bounds": (-2, 2), "lr": 0.01}),
        (tiny_cnn(5), blobs(), {"classes": 5, "optimizer": "adamw", "lr": 0.01}),
        (nn.Sequential(nn.Flatten(), nn.LazyLinear(3)), blobs(), {}),
    ],
    ids=["one logit", "under a batch", "l2", "other range", "spare classes", "lazy"],
)
def test_other_shapes_of_problem(model, data, settings):
    assert quick(model, data, **{"epochs": 8} | settings).final.robust_accuracy > 0.9


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": 128, "norm": "l2"}, "128/255"),
        ({"norm": "l1"}, "Unknown norm"),
        ({"method": "rsfgsm"}, "Did you mean 'rs-fgsm'"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs = 0"),
        ({"lr": math.nan}, "lr = nan"),
        ({"schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"schedule": lambda optimizer: 3}, "step\\(\\) method"),
        ({"parts": [{"kind": "elle", "wieght": 1}]}, "Did you mean 'weight'"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau}, "without arguments"),
        ({"method": "mart", "parts": ["cutmix"]}, "CutMix"),
        ({"model": nn.Sequential(Lambda(lambda x: x * 255 // 16), tiny_cnn())}, "gradient"),
        ({"parts": ["boat"]}, "needs a"),
        ({"method": "standard", "steps": 3}, "does not apply"),
        ({"optimizer": "adamw", "momentum": 0.5}, "no use for it"),
        ({"augmentation": "crop-flop"}, "Did you mean 'crop-flip'"),
        ({"device": "cuda:99"}, "Cannot use the device"),
        ({"val_size": 500}, "Cannot hold out"),
        ({"val": blobs(side=9)}, "validation images have shape"),
        ({"test": blobs(classes=4)}, "Label 3 is out of range"),
        ({"data": (blobs()[0] * 255, blobs()[1])}, "outside the declared range"),
        ({"data": blobs(side=12)}, "cannot take images of shape"),
        ({"model": tiny_cnn(2)}, "labels go up to 2"),
        ({"model": tiny_cnn(1000)}, "classes=1000"),
        ({"model": nn.Conv2d(1, 3, 1)}, "must return logits of shape"),
        ({"model": nn.Sequential(tiny_cnn(), nn.Softmax(1))}, "softmax"),
        ({"model": nn.Sequential(tiny_cnn(), Lambda(lambda z: (z, z)))}, "not tuple"),
        ({"model": nn.Sequential(Lambda(torch.detach), tiny_cnn())}, "gradient"),
        ({"model": tiny_cnn().requires_grad_(False)}, "no trainable"),
    ],
)
def test_mistakes_are_named_and_leave_no_run_behind(mistake, message, tmp_path):
    with pytest.raises(pg.InputError, match=message):
        quick(out=tmp_path, **mistake)
    assert not list(tmp_path.glob("*.json"))


class Shrinking(pg.Perturbation):
    """A user's attack with state of its own, built on the fast primitives."""

    def setup(self):
        self.sizes = [1.0]

    def perturb(self, batch):
        self.sizes.append(self.sizes[-1] * 0.9)
        gradient, _ = self.run.net.input_gradient(batch.images, lambda z: z.logsumexp(1))
        return self.run.threat.clip(batch.images + self.sizes[-1] * self.run.eps * gradient.sign())


class CleanLoss(pg.LossTerm):
    def loss(self, batch):
        return nn.functional.cross_entropy(batch.clean_logits, batch.labels)


def test_a_user_s_parts_have_their_passes_counted():
    method = pg.Method(perturbation=Shrinking(), losses=[m.CrossEntropy(), CleanLoss()])
    run = quick(method=method, optimizer=torch.optim.RMSprop, lr=1e-3)
    assert run.passes == 2 * 96 * (2 + 3 + 3) + run.monitor["passes"]
