import numpy as np
import pytest
import torch
from helpers import blobs
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional
from torch.utils.data import TensorDataset

from phaseguard import InputError
from phaseguard.data import AUGMENTATIONS, Augmentation, Batches, Split, load_source, make_splits

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3


def test_mnist_5k_is_bundled_and_balanced():
    source = load_source("mnist-5k")
    assert source.train.labels.bincount().tolist() == [450] * 10
    assert source.test.labels.bincount().tolist() == [50] * 10
    assert source.train.image_shape == (1, 28, 28)


@pytest.mark.parametrize(
    "data",
    [
        (PIXELS, LABELS),
        (PIXELS.transpose(0, 3, 1, 2), LABELS[:, None]),
        (PIXELS.astype(np.float32) / 255, np.eye(3)[LABELS]),
        (PIXELS.astype(np.uint16) * 257, LABELS.astype(float).tolist()),
        TensorDataset(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)),
    ],
)
def test_every_form_of_arrays_gives_the_same_images(data):
    source = load_source(data)
    torch.testing.assert_close(
        source.train.pixels(), torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255
    )
    assert source.train.labels.tolist() == LABELS.tolist()
    assert source.augmentation == "none"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((PIXELS.astype(float), LABELS), "Divide them by 255"),
        ((PIXELS / 64 - 2, LABELS), "normalised.*bounds="),
        ((PIXELS * np.nan, LABELS), "NaN"),
        ((PIXELS, LABELS[:5]), "12 images"),
        ((PIXELS, LABELS - 1), "found -1"),
        ((PIXELS, LABELS + 0.5), "found 0.5"),
        ((PIXELS, LABELS.astype(str)), "not an array of numbers"),
        ((PIXELS, np.ones((12, 3))), "multi-label"),
        ((PIXELS, LABELS * 400), "out of range"),
        ((PIXELS, LABELS * 0), "two classes"),
        ((PIXELS[:0], LABELS[:0]), "one or more"),
        ("cifar-10", "Did you mean 'cifar10'"),
        ("nowhere/data.npz", "does not exist"),
        (7, "not int"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        make_splits(load_source(data))


def test_npz_files(tmp_path):
    path = tmp_path / "set.npz"
    np.savez(path, x_train=PIXELS, y_train=LABELS, x_test=PIXELS[:4], y_test=LABELS[:4])
    assert len(make_splits(load_source(path)).test) == 4
    np.savez(path, x_train=PIXELS, labels=LABELS)
    with pytest.raises(InputError, match="no array 'y_train'"):
        load_source(path)
    np.savez(path, x_train=np.array([{}]), y_train=LABELS)
    with pytest.raises(InputError, match="Cannot read"):  # it would have to be unpickled
        load_source(path)


def test_a_missing_set_says_where_to_put_it(tmp_path, monkeypatch):
    def offline(self):
        raise OSError("no network")

    monkeypatch.setattr("torchvision.datasets.CIFAR10.download", offline)
    with pytest.raises(InputError, match=f"{tmp_path}.*cifar-10-batches-py"):
        load_source("cifar10", root=tmp_path)
    with pytest.raises(InputError, match=r"tiny-imagenet-200\.zip"):
        load_source("tiny-imagenet", root=tmp_path)


def test_svhn_files(tmp_path, monkeypatch):
    from scipy.io import savemat

    monkeypatch.setattr("torchvision.datasets.SVHN.download", lambda self: None)
    monkeypatch.setattr("torchvision.datasets.SVHN._check_integrity", lambda self: True)
    for split in ("train", "test"):
        arrays = {"X": PIXELS.transpose(1, 2, 3, 0), "y": LABELS[:, None] + 8}
        savemat(tmp_path / f"{split}_32x32.mat", arrays)
    source = load_source("svhn", root=tmp_path)
    assert source.train.labels[:3].tolist() == [8, 9, 0]
    assert np.array_equal(source.test.images.permute(0, 2, 3, 1), PIXELS)
    assert source.augmentation == "crop"  # a flip would change a digit


def save_images(folder, names, size=(6, 6)):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[number]).resize(size).save(folder / name, "PNG")


def test_class_folders_keep_labels_when_a_split_lacks_a_class(tmp_path):
    save_images(
        tmp_path, ["train/ant/1.png", "train/bee/1.PNG", "train/cat/1.png", "test/cat/1.png"]
    )
    (tmp_path / "train/ant/Thumbs.db").write_text("clutter")
    (tmp_path / "train/ant/._1.png").write_text("clutter")
    source = load_source(tmp_path)
    assert source.class_names == ("ant", "bee", "cat")
    assert (source.train.labels.tolist(), source.test.labels.tolist()) == ([0, 1, 2], [2])
    assert np.array_equal(source.train.images.permute(0, 2, 3, 1), PIXELS[:3])
    apart = load_source(tmp_path / "train", test=tmp_path / "test")
    assert apart.test.labels.tolist() == [2]


def test_class_folders_name_what_is_wrong(tmp_path):
    save_images(tmp_path, ["car/1.png"])
    save_images(tmp_path, ["train/big.png"], size=(9, 7))
    with pytest.raises(InputError, match=r"big\.png.*image_size"):
        load_source(tmp_path)
    assert load_source(tmp_path, image_size=5).train.images.shape == (2, 3, 5, 5)
    (tmp_path / "car/broken.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        load_source(tmp_path, image_size=5)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=200), st.floats(0, 1))
def test_a_cut_is_a_stratified_partition(labels, share):
    labels, size = torch.tensor(labels), max(1, int(share * len(labels)))
    chosen, rest = Split(torch.arange(len(labels)), labels).cut(size)
    assert len(chosen) == size
    assert sorted([*chosen.images.tolist(), *rest.images.tolist()]) == list(range(len(labels)))
    fair = labels.bincount(minlength=5) * size / len(labels)
    assert (chosen.labels.bincount(minlength=5) - fair).abs().max() <= 1


def test_missing_splits_are_cut_apart_and_announced(caplog):
    splits = make_splits(load_source(blobs(200)))
    assert [len(split) for split in splits.by_name().values()] == [160, 20, 20]
    together = torch.cat([split.images for split in splits.by_name().values()])
    assert len(together.unique(dim=0)) == 200
    assert "as the validation split" in caplog.text and "as the test split" in caplog.text


@given(st.booleans(), st.integers(0, 8), st.integers(0, 8), st.booleans())
def test_augmentation_equals_pad_crop_flip(reflect, top, left, flipped):
    images = torch.rand(3, 2, 7, 9)
    draws = torch.tensor([[(top + 0.5) / 9, (left + 0.5) / 9, 0.1 if flipped else 0.9, 0]])
    augmentation = Augmentation(padding=4, reflect=reflect, flip=True)
    got = augmentation.finish(augmentation.move(images[1:2], draws), draws, (0, 1))
    padded = functional.pad(images[1:2], (4,) * 4, "reflect" if reflect else "constant")
    expected = padded[:, :, top : top + 7, left : left + 9]
    assert torch.equal(got, expected.flip(3) if flipped else expected)


def test_rotation_by_a_quarter_turn():
    images, draws = torch.rand(1, 1, 6, 6), torch.tensor([[0, 0, 0, 1.0]])
    turned = Augmentation(degrees=90).finish(images, draws, (0, 1))
    assert torch.equal(turned, images.rot90(1, (2, 3)))


def test_batches_cover_an_epoch_and_come_in_any_order():
    def make():
        return Batches(Split.of(*blobs(35)), 8, AUGMENTATIONS["crop-flip"], 0, torch.device("cpu"))

    batches = make()
    epochs = [[batches.get(epoch, number) for number in range(4)] for epoch in range(2)]
    first, second = (torch.cat([batch[2] for batch in epoch]) for epoch in epochs)
    assert len(first.unique()) == 32 and not torch.equal(first, second)
    assert torch.equal(epochs[0][0][1], epochs[0][0][2] % 3)
    assert torch.equal(make().get(1, 2)[0], epochs[1][2][0])
