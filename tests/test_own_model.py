"""Trained weights, normalisation outside the model, other libraries' models, and export."""

import argparse
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from helpers import Lambda, assert_same_weights, blobs, quick, tiny_cnn
from safetensors.torch import save_file
from torch import nn

import phaseguard as pg
from phaseguard import InputError
from phaseguard.models import Shape, build_model, given_model, load_weights, logits_of
from phaseguard.runs import RunFolder, read_weights
from phaseguard.threat import UNIT
from phaseguard.training.plan import plan_of

PRETRAINED = "timm/resnet18.a1_in1k"
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def trained():
    return quick(method="standard", epochs=3).model.cpu()


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        lambda weights: prefixed("module.", weights),
        lambda weights: prefixed("_orig_mod.module.", weights),
        lambda weights: {"state_dict": prefixed("module.", weights), "epoch": 3, "optimizer": {}},
        lambda weights: {"model_state_dict": weights, "loss": 0.1},
    ],
)
def test_weights_load_however_they_were_wrapped(wrap, trained, tmp_path):
    torch.save(wrap(trained.state_dict()), tmp_path / "w.pth")
    assert_same_weights(load_weights(tiny_cnn(), read_weights(tmp_path / "w.pth")), trained)


def test_a_layer_that_is_called_module_keeps_its_name(trained):
    model = load_weights(nn.DataParallel(tiny_cnn()), prefixed("module.", trained.state_dict()))
    assert_same_weights(model.module, trained)


def test_a_mismatch_names_the_keys(trained):
    weights = prefixed("module.", trained.state_dict())
    weights["module.extra"] = weights.pop("module.0.bias")
    message = (
        r"Missing: 0\.bias\. Not in the model: extra\. .*6\.weight is \(3, 96\), not \(5, 96\)"
    )
    with pytest.raises(InputError, match=message):
        load_weights(tiny_cnn(5), weights)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_object_in_a_checkpoint_is_built(trained, tmp_path):
    for extra in (Payload(tmp_path / "ran"), argparse.Namespace()):
        torch.save({"state_dict": trained.state_dict(), "args": extra}, tmp_path / "w.pt")
        with pytest.raises(InputError, match="plain state dict"):
            quick(weights=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_fine_tuning_shows_the_figures_before_and_after(cli, trained):
    save_file(prefixed("module.", trained.state_dict()), "w.safetensors")
    given = "--model helpers:tiny_cnn --weights w.safetensors --data set.npz --eps 0.2"
    run = cli(f"train {given} --batch-size 8 --lr 0.01 --out run --json")
    assert run["initial"]["epoch"] == 0 and run["final"]["epoch"] == 10
    assert run["initial"]["clean_accuracy"] == 1
    assert run["initial"]["robust_accuracy"] < 0.5 < run["best"]["robust_accuracy"]
    assert RunFolder("run").read_config()["identity"]["method"]["optimizer"] == "adamw"
    assert_same_weights(pg.load("run", "initial", model=tiny_cnn()), trained)
    assert (
        "initial" in cli("diagnose run") and "initial, epoch 0" in Path(run["report"]).read_text()
    )
    assert quick(trained, fine_tune=True).initial.clean_accuracy == 1
    assert quick(trained).initial is None


def test_a_declared_normalisation_moves_inside(cli, tmp_path):
    x, _ = blobs()
    run = quick("helpers:tiny_cnn", "set.npz", mean=0.2, std=[0.25], out="run")
    loaded = pg.load("run", model=tiny_cnn())
    assert torch.equal(loaded(x), loaded.network((x - 0.2) / 0.25))
    assert_same_weights(loaded, pg.load("run", model=run.model))
    assert torch.equal(pg.normalised(loaded.network, 0.2, 0.25)(x), loaded(x))
    torch.save(loaded.network.state_dict(), "bare.pt")
    evaluate = "evaluate --model helpers:tiny_cnn --data set.npz --eps 0.3 --json --weights"
    declared = cli(f"{evaluate} bare.pt --mean 0.2 --std 0.25")["per_class"]
    assert declared == cli(f"{evaluate} run/best.safetensors")["per_class"]
    assert declared != cli(f"{evaluate} bare.pt")["per_class"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": 0.5}, "both mean and std"),
        ({"mean": "0.5,0.5,0.5", "std": 1}, "3 values, but the images have 1"),
        ({"mean": 0.5, "std": 0}, "above 0"),
        ({"model": "small-cnn", "mean": 0.5, "std": 1, "normalise": True}, "fresh weights"),
        ({"model": "timm/resnet18.a9"}, "Choices: .*resnet18.a1_in1k"),
    ],
)
def test_a_wrong_declaration_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        quick(**settings)


def test_data_in_another_range_gives_the_same_run_once_declared():
    x, y = blobs()
    settings = {"model": "small-cnn", "method": "auto", "normalise": False}
    usual = quick(data=(x, y), **settings)
    scaled = quick(data=(256 * x, y), bounds=(0, 256), eps=12.8, mean=0, std=256, **settings)
    assert_same_weights(scaled.model.network, usual.model.network, rtol=1e-4, atol=1e-5)
    assert scaled.best.robust_accuracy == usual.best.robust_accuracy


def test_a_pretrained_name_sets_the_size_and_the_normalisation():
    weights = timm.create_model("resnet18").state_dict()
    x, y = blobs(30, channels=3)
    plan = plan_of({"model": PRETRAINED, "weights": weights, "data": (x, y), "eps": 0.01})
    assert plan.splits.train.image_shape == (3, 224, 224) and plan.record()["image_size"] == 224
    assert torch.equal(plan.model.normalise.mean.flatten(), MEAN)
    assert torch.equal(plan.model.normalise.std.flatten(), STD)
    assert (plan.method.optimizer, plan.method.epochs, plan.method.lr) == ("adamw", 10, 5e-3)
    assert plan.has_new_head and plan.model.network.fc.weight.shape == (3, 512)
    assert torch.equal(plan.model.network.conv1.weight, weights["conv1.weight"])


def test_a_protocol_wins_over_the_fine_tuning_schedule():
    settings = {"model": tiny_cnn(), "data": blobs(), "eps": 0.1, "protocol": "cyclic"}
    settings |= {"method": "n-fgsm"}
    assert plan_of(settings | {"fine_tune": True}).method == plan_of(settings).method


@pytest.fixture(scope="module")
def reference():
    try:
        return timm.create_model(PRETRAINED.removeprefix("timm/"), pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"needs {PRETRAINED} from the Hugging Face hub ({type(error).__name__})")


def test_a_pretrained_model_gives_timm_s_logits_on_raw_pixels(reference):
    model, x = given_model(PRETRAINED, Shape(3, 224, 224, 1000), UNIT), torch.rand(2, 3, 224, 224)
    expected = reference((x - MEAN[:, None, None]) / STD[:, None, None])
    torch.testing.assert_close(model.eval()(x), expected)


def test_a_pretrained_model_is_fine_tuned(reference, tmp_path, monkeypatch):
    x, y = blobs(40, channels=3)
    x[torch.arange(40), y] = 1  # a colour for each class
    settings = {"image_size": 32, "epochs": 2, "batch_size": 16, "test_size": 6, "progress": False}
    run = pg.train(PRETRAINED, (x, y), 0, out=tmp_path, **settings)
    assert run.initial.clean_accuracy == 1  # the new last layer was fitted
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # loading needs no hub
    assert torch.equal(pg.load(tmp_path, "initial").network.conv1.weight, reference.conv1.weight)
    assert not torch.equal(run.final_model.network.conv1.weight, reference.conv1.weight)


def hugging_face():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(num_channels=1, num_labels=3, **sizes))


@pytest.mark.parametrize("wrap", [lambda z: {"logits": z, "features": None}, lambda z: (z,)])
def test_other_forms_of_output_train_the_same(wrap):
    wrapped = quick(nn.Sequential(tiny_cnn(), Lambda(wrap))).model
    assert_same_weights(wrapped[0], quick().model)


PLAIN_PYTORCH = """
import sys, torch
sys.modules["phaseguard"] = sys.modules["timm"] = sys.modules["transformers"] = None
for name in sys.argv[1:]:
    x, expected = torch.load(name + ".check")
    logits = torch.export.load(name).module()(x.requires_grad_())
    torch.testing.assert_close(logits, expected)
    assert torch.autograd.grad(logits[:, 0].sum(), x)[0].any()
"""


def test_an_exported_model_runs_in_plain_pytorch(cli):
    x, _ = blobs(7)
    ours = quick("small-cnn", "set.npz", out="run").model
    theirs = quick(hugging_face(), mean=0.2, std=0.3, epochs=4, out="theirs")
    assert theirs.best.clean_accuracy == pg.evaluate(theirs.model, *blobs(), 0).clean_accuracy == 1
    assert cli("export run --out a.pt2 --json") == {"model": "a.pt2"}
    pg.export("theirs", "b.pt2", model=hugging_face())
    vit = build_model("timm:test_vit", Shape(1, 16, 16, 3)).eval()
    pg.export(vit, "c.pt2", image_shape=(1, 16, 16))
    cases = {"a.pt2": (ours, x), "b.pt2": (theirs.model, x), "c.pt2": (vit, x.repeat(1, 1, 2, 2))}
    for name, (model, images) in cases.items():
        torch.save((images, logits_of(model(images)).detach()), f"{name}.check")
    subprocess.run([sys.executable, "-c", PLAIN_PYTORCH, *cases], check=True)
    names = {"class_names.json": ""}
    torch.export.load("a.pt2", extra_files=names)
    assert json.loads(names["class_names.json"]) == ["0", "1", "2"]
    with zipfile.ZipFile("a.pt2") as archive:
        assert not any(b"site-packages" in archive.read(name) for name in archive.namelist())


def test_a_model_that_cannot_be_exported_leaves_no_file(tmp_path):
    model = nn.Sequential(Lambda(lambda x: x if x.sum() > 0 else -x), tiny_cnn())
    with pytest.raises(InputError, match="cannot export"):
        pg.export(model, tmp_path / "a.pt2", image_shape=(1, 8, 8))
    with pytest.raises(InputError, match=r"\.pt2"):
        pg.export(model, tmp_path / "best.safetensors", image_shape=(1, 8, 8))
    assert not list(tmp_path.iterdir())
