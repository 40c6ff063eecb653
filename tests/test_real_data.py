"""These need the real sets under $PHASEGUARD_DATA, and skip without them."""

import pytest
from checkpoints import THREATS, load_checkpoint

import phaseguard as pg
from phaseguard.accel import tuned_process
from phaseguard.data import load_source, load_split
from phaseguard.training.config import TrainConfig
from phaseguard.training.plan import make_plan
from phaseguard.training.session import make_trainer

FOLDERS = {"mnist": "MNIST", "cifar10": "cifar-10-batches-py", "tiny-imagenet": "tiny-imagenet-200"}


@pytest.mark.parametrize(
    ("name", "shape", "classes", "first_label"),
    [
        ("mnist", (1, 28, 28), 10, 7),
        ("cifar10", (3, 32, 32), 10, 3),
        ("tiny-imagenet", (3, 64, 64), 200, None),
    ],
)
def test_named_sets(real_data, name, shape, classes, first_label):
    source = load_source(name, root=real_data(FOLDERS[name]))
    assert source.train.image_shape == source.test.image_shape == shape
    assert len(source.train.labels.unique()) == len(source.test.labels.unique()) == classes
    assert first_label in (None, source.test.labels[0])


def test_preactresnet18_learns_cifar10(real_data):
    root = real_data(FOLDERS["cifar10"])
    config = TrainConfig(
        eps="8/255",
        method="n-fgsm",
        batch_size=32,
        train_size=36 * 32,
        epochs=1,
        lr=0.02,
        data_root=root,
    )
    plan = make_plan("preactresnet18", "cifar10", None, None, config)
    losses = []
    with tuned_process(plan.device):
        trainer = make_trainer(plan)
        for _ in range(3):
            for _ in range(12):
                trainer.train_step()
            losses.append(trainer.totals[1].item() / 12)
            trainer.totals.zero_()
    assert losses[2] < losses[0] - 0.1


@pytest.mark.parametrize(
    ("name", "clean", "autoattack"),
    [
        ("mnist-fgsm", 493, 399),
        ("mnist-certified", 491, 478),
        ("cifar10-certified", 166, 123),
        ("cifar10-l2", 269, 184),
    ],
)
def test_third_party_checkpoints_match_autoattack(real_data, checkpoints, name, clean, autoattack):
    data, eps, norm = THREATS[name]
    test = load_split(data, "test", root=real_data(FOLDERS[data]))[:500]
    model = load_checkpoint(checkpoints, name)
    result = pg.evaluate(model, test.images, test.labels, eps, norm=norm, progress=False)
    assert result.correct.sum() == clean
    assert result.robust.sum() <= autoattack + 1
    if name != "mnist-fgsm":
        assert result.reliable and result.passes <= 100 * 500
