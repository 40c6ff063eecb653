"""Data as people really keep it gives the result of the clean form, or a message."""

import json
import struct
import unicodedata
import zlib

import cv2
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, blobs, plain_method, quick, tiny_cnn, trainer_for
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data

import phaseguard as pg
from phaseguard import InputError
from phaseguard.data import load_source, loading, make_splits, streams
from phaseguard.data.groups import whole_groups
from phaseguard.data.streams import Stream
from phaseguard.runs import RunFolder, hash_split
from phaseguard.training.history import merit
from phaseguard.training.plan import plan_of

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = COLOUR[:, :, 0]
DEEP = RANDOM.integers(0, 65536, (6, 8, 3), dtype=np.uint16)


def put(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def first_image(folder, **how):
    return load_source(folder, **how).train[:1].pixels()[0].permute(1, 2, 0)


def unit(pixels):
    return torch.tensor(np.atleast_3d(pixels) / np.iinfo(pixels.dtype).max).float()


def make_palette_image(pixels):
    """An exact palette, which `Image.quantize` does not guarantee."""
    colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype(np.uint8))
    image.putpalette(colours.tobytes())
    return image


def turned_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6  # shown after a quarter turn clockwise
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "clean"),
    [
        ("é 1.PNG", COLOUR, {}, COLOUR),
        ("a.TIF", COLOUR, {}, COLOUR),
        ("a.ppm", COLOUR, {}, COLOUR),
        ("a.webp", COLOUR, {"lossless": True}, COLOUR),
        ("a.png", Image.fromarray(COLOUR).convert("RGBA"), {}, COLOUR),
        ("a.png", make_palette_image(COLOUR), {}, COLOUR),
        ("a.gif", make_palette_image(np.dstack([GREY] * 3)), {}, GREY),
        ("a.png", Image.fromarray(GREY).convert("LA"), {}, GREY),
        ("a.png", np.rot90(COLOUR), turned_by_exif(), COLOUR),
        ("a.tif", np.rot90(COLOUR), turned_by_exif(), COLOUR),
        ("a.png", DEEP[:, :, 0], {}, DEEP[:, :, 0]),
        ("a.tif", DEEP[:, :, 0], {}, DEEP[:, :, 0]),
        ("a.pgm", DEEP[:, :, 0], {}, DEEP[:, :, 0]),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_file_of_any_kind_gives_its_pixels(name, image, options, clean, stream, tmp_path):
    put(tmp_path / "cat" / name, image, **options)
    assert torch.equal(first_image(tmp_path, stream=stream), unit(clean))


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_16_bit_colour_keeps_its_precision(suffix, tmp_path):
    (tmp_path / "cat").mkdir()
    cv2.imwrite(str(tmp_path / f"cat/a.{suffix}"), DEEP[:, :, ::-1])
    assert torch.equal(first_image(tmp_path), unit(DEEP))
    assert torch.equal(first_image(tmp_path, image_size=6), unit(DEEP[:, 1:7]))


def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path):
    black = np.zeros((6, 8, 4), np.uint8)
    black[2, :, 3] = 255
    put(tmp_path / "cat/a.png", black)
    assert first_image(tmp_path).mean((1, 2)).tolist() == [1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_grey_colour_and_depths_mix(stream, tmp_path):
    for name, image in zip("abcd", [GREY, COLOUR, DEEP[:, :, 0], GREY], strict=True):
        put(tmp_path / f"cat/{name}.png", image)
    expected = [unit(each).expand(6, 8, 3) for each in (GREY, COLOUR, DEEP[:, :, 0], GREY)]
    pixels = load_source(tmp_path, stream=stream).train.pixels()
    assert torch.equal(pixels.permute(0, 2, 3, 1), torch.stack(expected))


def folders(root, spell=str, suffix="png", count=12, sides=(8,)):
    x, y = blobs(3 * count)
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        name = spell(f"{['écru', 'pale blue', 'red'][label]}/p{number // 6}_é{number}.{suffix}")
        picture = Image.fromarray(image[0].mul(255).byte().numpy())
        put(root / name, picture.resize([sides[number % len(sides)]] * 2))
    return root


def test_a_folder_from_another_system_trains_the_same_model(tmp_path, caplog):
    clean = folders(tmp_path / "clean")
    messy = folders(tmp_path / "my data", lambda name: unicodedata.normalize("NFD", name), "PNG")
    (messy / "__MACOSX").mkdir()
    for name in (".DS_Store", "red/.DS_Store", "red/Thumbs.db", "red/._p0.png", "README.txt"):
        (messy / name).write_text("clutter")
    runs = quick(data=clean), quick(data=messy)
    assert_same_weights(*(run.model for run in runs))
    assert runs[0].class_names == runs[1].class_names == ("pale blue", "red", "écru")
    assert "Leaving out" not in caplog.text
    (messy / "red/photo.HEIC").write_text("")
    load_source(messy)
    assert "photo.HEIC" in caplog.text


def test_the_budget_applies_to_the_resized_images(tmp_path):
    root = folders(tmp_path, sides=(16, 23))
    plan = plan_of({"model": tiny_cnn(), "data": root, "eps": 0.1, "image_size": 8})
    train = plan.splits.train
    batch = trainer_for(plain_method(), data=(train.pixels(), train.labels)).train_step().batch
    assert batch.images.shape[2:] == (8, 8)
    assert (batch.adversarial - batch.images).abs().max().item() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/1.png", "test/Cat/1.png"], "look like one class"),
        (["train/a/1.png", "val/a/1.png", "validation/a/1.png"], "would be the val split"),
        (["train/p1/1.png", "car/p2/1.png"], "could be a split, or a class"),
        (["val/a/1.png", "test/a/1.png"], "none for train"),
        (["train/a/1.png", "test/1.png"], "no images in class folders under .*test"),
        (["1.png"], "no images in class folders"),
    ],
)
def test_an_ambiguous_layout_is_named(names, message, tmp_path):
    for name in names:
        put(tmp_path / name, GREY)
    with pytest.raises(InputError, match=message):
        load_source(tmp_path)


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["train/a/1.png", "train/b/1.png", "unlabelled/1.png", "extra/a/1.png"], ("a", "b")),
        (["valid/p1/1.png", "invalid/p2/1.png"], ("invalid", "valid")),
    ],
)
def test_a_layout_that_can_be_read_in_one_way_only(names, classes, tmp_path):
    for name in names:
        put(tmp_path / name, GREY)
    source = load_source(tmp_path)
    assert (source.class_names, len(source.train)) == (classes, 2)


def png_that_claims(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in (header, b"IDAT")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "damage", [lambda b: b[:60], lambda b: b"", lambda b: png_that_claims(10**5)]
)
def test_an_unreadable_image_is_named_before_training(damage, stream, tmp_path):
    path = next(folders(tmp_path).glob("red/p5*"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"Cannot read the image .*{path.name}"):
        load_source(tmp_path, stream=stream)


def test_grey_test_images_go_with_colour_training_images():
    x, y = blobs(channels=3)
    test = make_splits(load_source((x, y), test=(x[:, :1], y))).test
    assert torch.equal(test.images, x[:, :1].expand(-1, 3, -1, -1))


def test_arrays_in_any_memory_order_give_the_same_run():
    pixels = RANDOM.integers(0, 256, (9, 3, 8, 8), dtype=np.uint8)
    last = pixels.transpose(0, 2, 3, 1)
    forms = [pixels, last, last.copy(), np.asfortranarray(pixels), pixels[::-1].copy()[::-1]]
    hashes = {hash_split(load_source((each, np.arange(9))).train) for each in forms}
    assert len(hashes) == 1
    big_endian = load_source(((pixels * np.uint16(257)).astype(">u2"), np.arange(9)))
    assert torch.equal(big_endian.train.pixels(), torch.tensor(pixels) / 255)


def test_cutting_splits_copies_no_training_image():
    x, y = blobs()
    assert make_splits(load_source((x, y)), train_size=50).train.store.data_ptr() == x.data_ptr()


def test_fewer_images_than_a_batch():
    run = quick(data=blobs(18), batch_size=128, epochs=30, method="auto")
    assert run.metrics[-1]["step"] == 30 and run.final.clean_accuracy == 1


def test_a_dataset_with_several_labels_an_image_is_refused():
    x, _ = blobs(4)
    with pytest.raises(InputError, match="multi-label"):
        load_source(data.TensorDataset(x, torch.tensor([[1, 1, 0]] * 4)))
    with pytest.raises(InputError, match="multi-label"):
        load_source(data.Subset([(x[0], [0]), (x[1], [0, 2])], [0, 1]))


# Groups and imbalance


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=8), st.floats(0.05, 0.5))
def test_a_held_out_part_has_whole_groups_and_leaves_every_class(pairs, share):
    groups, labels = np.array([str(g) for g, _ in pairs]), torch.tensor([y for _, y in pairs])
    try:
        chosen = whole_groups(groups, labels, max(1, int(share * len(pairs)))).numpy()
    except InputError:
        assert all(set(labels[groups != g].tolist()) != set(labels.tolist()) for g in groups)
        return
    assert chosen.any() and not set(groups[chosen]) & set(groups[~chosen])
    assert set(labels[~chosen].tolist()) == set(labels.tolist())


def test_grouped_splits_keep_their_sizes_and_shares():
    patients = np.arange(2000) // 5
    x, y = torch.rand(2000, 1, 2, 2), torch.tensor(patients % 10 == 0).long()
    splits = make_splits(load_source((x, y), groups=patients)).by_name().values()
    assert [each.labels.bincount().tolist() for each in splits] == [[1440, 160], *[[180, 20]] * 2]
    assert sum(len(set(each.groups)) for each in splits) == 400


def test_groups_from_file_names_hold_for_the_stored_run(cli, tmp_path):
    splits = make_splits(load_source(folders(tmp_path / "scans"), groups=r"^(p\d+)_"))
    assert [len(set(each.groups)) for each in splits.by_name().values()] == [4, 1, 1]
    command = "train --data scans --model small-cnn --eps 0.05 --epochs 2 --groups '^[^_]+' --json"
    trained = cli(command)
    assert trained["best"]["samples"] == 6
    assert cli(f"evaluate {trained['out']} --json")["per_class"] == trained["best"]["per_class"]
    assert "matches nothing" in cli(f"{command} --groups patient", 2)


def test_a_group_in_two_given_splits_is_refused(tmp_path):
    x, y = blobs(12)
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y, "who_train": np.arange(12)}
    np.savez(tmp_path / "set.npz", **arrays, who_test=np.arange(11, 23))
    with pytest.raises(InputError, match="'11' is in both the training and the test split"):
        make_splits(load_source(tmp_path / "set.npz", groups="who"))
    with pytest.raises(InputError, match="name an array"):
        load_source(tmp_path / "set.npz", groups="patient")


@pytest.mark.parametrize(
    ("groups", "message"), [([1, 2], "each of the 120"), ([np.nan] * 120, "no group")]
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(InputError, match=message):
        quick(groups=groups)


def test_the_groups_names_stay_out_of_the_folder(tmp_path):
    quick(groups=[f"patient-{number // 4}" for number in range(120)], out=tmp_path)
    assert not any(b"patient-" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_split_that_was_cut_by_a_list_of_groups_is_not_guessed(cli, caplog):
    run = quick("small-cnn", "set.npz", groups=np.arange(120) // 4, val=blobs(9), out="run")
    assert "validation split has no groups" in caplog.text
    assert "phaseguard evaluate" not in run.verdict.next_step
    assert "groups from Python" in cli("evaluate run", 2)


def rare_class(count=1500):
    """One value an image, from two overlapping normals; the rare class is the brighter."""
    y = (torch.arange(count) % 20 == 0).long()
    x = 0.45 + 0.1 * y + 0.07 * torch.randn(count, generator=torch.Generator().manual_seed(0))
    return x.view(-1, 1, 1, 1), y


def test_class_weights_make_the_rare_class_count():
    def run(**settings):
        model = torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 2)
        )
        return quick(model, rare_class(), eps=0.005, batch_size=100, test=rare_class(), **settings)

    plain, weighted = run(epochs=4), run(epochs=4, class_weights="balanced")
    assert plain.final.evaluation["balanced_clean_accuracy"] < 0.6
    assert weighted.best.evaluation["balanced_clean_accuracy"] > 0.72  # the best possible is 0.76
    assert weighted.best.clean_accuracy < 0.95 and weighted.verdict.kind == "healthy"
    recalls = [row["val_balanced_accuracy"] for row in weighted.metrics]
    assert recalls[weighted.best.epoch - 1] == max(recalls)


def test_class_weights_average_one_over_the_images():
    settings = {"model": tiny_cnn(), "data": blobs(), "eps": 0.1}
    assert plan_of(settings | {"class_weights": "2,4,6"}).class_weights().tolist() == [0.5, 1, 1.5]
    with pytest.raises(InputError, match="each of the 3 classes"):
        plan_of(settings | {"class_weights": [1, 2]})


def test_balanced_selection_differs_from_plain_selection():
    columns = ("val_pgd_accuracy", "val_balanced_accuracy", "val_clean_accuracy", "val_constant")
    lazy, fair = (
        dict(zip(columns, row, strict=True)) for row in [(0.9, 0.55, 0.9, 0), (0.7, 0.7, 0.8, 0)]
    )
    assert merit(lazy, "robust") > merit(fair, "robust")
    assert merit(lazy, "balanced") < merit(fair, "balanced")


# Streaming


class Jittered(data.Dataset):
    def __init__(self):
        self.x, self.y = blobs()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + 0.05 * torch.rand(()), int(self.y[index])


@pytest.mark.parametrize(
    ("method", "workers"), [("auto", 0), ("free", 0), ("kd-swa", 0), ("fgsm", 2)]
)
def test_a_streamed_run_equals_one_in_memory(method, workers, monkeypatch):
    monkeypatch.setattr(loading, "_get_worker_count", lambda: workers)
    settings = {"model": tiny_cnn(dropout=0.2), "method": method, "augmentation": "crop-flip"}
    held = quick(data=Jittered(), **settings)
    streamed = quick(data=data.DataLoader(Jittered(), 7, shuffle=True), stream=True, **settings)
    assert_same_weights(streamed.final_model, held.final_model)


def test_data_that_does_not_fit_streams_by_itself_as_the_same_run(tmp_path, monkeypatch, caplog):
    root = folders(tmp_path / "images")
    held = quick(data=root, out=tmp_path / "held")
    monkeypatch.setattr(streams, "free_bytes", lambda device: 1000)
    assert isinstance(load_source(root).train.store, Stream) and "as needed" in caplog.text
    assert_same_weights(quick(data=root, out=tmp_path / "streamed").final_model, held.final_model)
    configs = (RunFolder(tmp_path / name).read_config() for name in ("held", "streamed"))
    assert len({json.dumps(config["identity"]) for config in configs}) == 1


def test_a_loader_that_picks_a_subset_is_not_read_whole():
    loader = data.DataLoader(Jittered(), 8, sampler=data.SubsetRandomSampler(range(50)))
    with pytest.raises(InputError, match="sampler"):
        load_source(loader)


def test_a_sweep_streams_grouped_data(tmp_path):
    settings = {"eps": 0.05, "epochs": 1, "groups": "^[^_]+", "stream": True, "progress": False}
    root = folders(tmp_path / "images")
    done = pg.sweep("small-cnn", root, grid={"seed": [0]}, out=tmp_path / "sweep", **settings)
    assert not done.failed
    assert (
        RunFolder(done.path / "runs" / done.rows[0]["run"]).read_config()["split_sizes"]["val"] == 6
    )


def test_tiny_imagenet_s_lists_as_windows_saves_them(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for name in ("train/n2/images/a.JPEG", "train/n1/images/b.JPEG", "val/images/v.JPEG"):
        put(root / name, COLOUR)
    (root / "wnids.txt").write_text("n2\r\nn1\r\n\r\n", "utf-8-sig")
    (root / "val/val_annotations.txt").write_text("v.JPEG\tn2\t0\t0\t8\t6\r\n", "utf-8-sig")
    source = load_source("tiny-imagenet", root=tmp_path)
    assert (source.class_names, source.test.labels.tolist()) == (("n1", "n2"), [1])
    (root / "val/val_annotations.txt").write_text("")
    with pytest.raises(InputError, match="is empty"):
        load_source("tiny-imagenet", root=tmp_path)
