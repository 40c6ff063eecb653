import pytest
import torch
from torch import nn

from phaseguard import InputError
from phaseguard.models import Shape, build_model, copy_model
from phaseguard.models.layers import AveragePoolTo
from phaseguard.models.resolve import ARCHITECTURES


@pytest.mark.parametrize(
    ("name", "channels", "classes", "count"),
    [
        ("preactresnet18", 3, 10, 11_172_170),
        ("preactresnet18", 3, 100, 11_218_340),
        ("preactresnet18", 3, 200, 11_269_640),
        ("preactresnet18", 1, 10, 11_171_018),
        ("preactresnet18-swish", 3, 10, 11_172_170),
        ("wideresnet-34-10", 3, 10, 46_160_474),
        ("vgg16", 3, 10, 8_173_130),
        ("mobilenetv2", 3, 10, 2_296_922),
        ("vit-small", 3, 10, 21_342_346),
    ],
)
def test_published_parameter_counts(name, channels, classes, count):
    model = build_model(name, Shape(channels, 32, 32, classes))
    assert sum(weight.numel() for weight in model.parameters()) == count


@pytest.mark.parametrize(
    "name", sorted({*ARCHITECTURES, "wrn-10-1", "timm:resnet10t"} - {"wideresnet-34-10"})
)
def test_any_shape_and_class_count(name):
    assert build_model(name, Shape(2, 17, 22, 7))(torch.rand(2, 2, 17, 22)).shape == (2, 7)


def test_a_timm_transformer_takes_the_data_s_size():
    model = build_model("timm:vit_tiny_patch16_224", Shape(1, 32, 32, 4))
    assert model(torch.rand(2, 1, 32, 32)).shape == (2, 4)


def test_a_factory_gets_what_it_asks_for():
    assert build_model("helpers:tiny_cnn", Shape(1, 8, 8, 5))[-1].out_features == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("preactresnet-18", "Did you mean 'preactresnet18'"),
        ("timm:resnet81", "Did you mean 'resnet"),
        ("timm:hf-hub:someone/resnet18", "Unknown timm model"),
        ("wideresnet-33-10", "6n \\+ 4"),
        ("no_such_module:net", "Cannot import"),
        ("helpers:blobs", "not an nn.Module"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        build_model(name, Shape(3, 32, 32, 10))


@pytest.mark.parametrize("side", [4, 5, 8])
def test_fast_pooling_equals_adaptive_pooling(side):
    x = torch.rand(2, 3, side, side)
    torch.testing.assert_close(AveragePoolTo(2)(x), nn.AdaptiveAvgPool2d(2)(x))


def test_a_model_that_holds_computed_tensors_can_be_copied():
    model = nn.Linear(2, 2)
    model.last_output = model(torch.ones(2))
    assert torch.equal(copy_model(model).weight, model.weight)
