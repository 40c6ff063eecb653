import pytest
import torch
from helpers import assert_same_weights, blobs, quick, tiny_cnn, trainer_for

import phaseguard as pg
from phaseguard import methods as m
from phaseguard.accel import eager_net
from phaseguard.runs import describe
from phaseguard.runs.storage import pack_tree, read_tree
from phaseguard.threat import Threat
from phaseguard.training.config import TrainConfig

CONTRACT = """auto standard fgsm rs-fgsm n-fgsm pgd free gradalign elle elle-a llr cure aaer
zerograd gat nuat trades mart wa wa-cutmix kd-swa awp te mlcat rebat rebat-strong rebat-cutmix
rebat-kd"""


def recipe(name, data="cifar10", model="preactresnet18", levels=8):
    return m.build_recipe(name, m.Task(Threat(levels / 255), data, model, "crop-flip"))


def test_the_promised_names_exist():
    assert set(CONTRACT.split()) <= m.RECIPES.keys()


def advance_to(trainer, step):
    while trainer.clock.step < step:
        trainer.train_step()
        if trainer.clock.step % trainer.clock.steps_per_epoch == 0:
            trainer.end_epoch()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", m.RECIPES)
def test_every_recipe_resumes_with_its_own_state(name, norm, tmp_path):
    method = recipe(name).with_teachers(lambda term: tiny_cnn()).replace(epochs=5, lr=1e-4)
    if name in ("wa", "rebat"):
        method = method.replace(hooks=[m.Averaging(horizon=0.5)])

    def start():
        net = eager_net(tiny_cnn(dropout=0.2), blobs(2)[0])
        return trainer_for(method, net=net, threat=Threat(0.1, norm))

    unbroken, resumed = start(), start()
    advance_to(unbroken, unbroken.clock.total_steps - 3)
    (tmp_path / "state").write_bytes(pack_tree(unbroken.state_dict()))
    resumed.load_state_dict(read_tree(tmp_path / "state"))
    for trainer in (unbroken, resumed):
        advance_to(trainer, trainer.clock.total_steps)
    assert_same_weights(resumed.net.model, unbroken.net.model)
    assert describe(resumed.state_dict()) == describe(unbroken.state_dict())
    assert not torch.equal(unbroken.run.reported.model[0].weight, tiny_cnn()[0].weight)


@pytest.mark.parametrize("name", m.RECIPES)
def test_every_recipe_trains_end_to_end(name):
    run = quick(method=name, protocol="cyclic", epochs=5, lr=0.02)
    assert run.best.robust_accuracy > 0.9


@pytest.mark.parametrize("name", sorted(m.RECIPES.keys() - {"kd-swa"}))
def test_the_listed_cost_is_the_counted_cost(name):
    method = recipe(name).with_teachers(lambda term: tiny_cnn()).replace(epochs=3, lr=0.01)
    trainer = trainer_for(method)
    trainer.clock.step = 4
    trainer.train_step(), trainer.train_step()
    assert trainer.net.meter.passes == 2 * 8 * method.cost()


def test_rebat_without_boat_and_with_tenfold_decay_is_wa():
    rebat = recipe("rebat").replace(losses=[m.CrossEntropy(), m.Boat(weight=0)])
    same = quick(method=rebat, schedule={"kind": "piecewise", "decay": 10}, epochs=4)
    assert_same_weights(same.final_model, quick(method=recipe("wa"), epochs=4).final_model)
    differs = quick(method=recipe("rebat"), epochs=4)
    assert not torch.equal(differs.final_model[0].weight, same.final_model[0].weight)


def test_pgd_with_one_full_step_from_zero_is_fgsm():
    one_step = quick(method="pgd", protocol="cyclic", steps=1, step_size=1, start_radius=0)
    assert_same_weights(one_step.final_model, quick(method="fgsm").final_model)


def test_published_settings():
    assert (recipe("pgd").epochs, recipe("pgd").augmentation) == (200, "reflect-crop-flip")
    assert recipe("pgd", "tiny-imagenet").schedule.milestones == (0.5, 0.8)
    assert (recipe("fgsm", "svhn").lr, recipe("fgsm", "svhn").eps_warmup) == (0.05, 1 / 3)
    assert [recipe("fgsm-wd", data).weight_decay for data in ("cifar10", "svhn")] == [0.01, 0.0125]
    assert recipe("n-fgsm", "svhn", levels=12).perturbation.start_radius == 3
    assert recipe("zerograd", "cifar100").perturbation.zero_below == 0.45

    def weight(name, levels, data="cifar10"):
        return recipe(name, data, levels=levels).losses[1].weight

    assert [weight("gradalign", levels) for levels in (8, 16)] == pytest.approx([0.2, 2])
    assert [weight("gradalign", n, "svhn") for n in (8, 12)] == pytest.approx([2.5, 3.162], 1e-3)
    assert [weight("elle", levels) for levels in (8, 10, 20, 22)] == [1000, 5000, 5000, 10_000]
    assert [weight("cure", levels) * 128**2 for levels in (8, 16)] == pytest.approx([1000, 50_000])


@pytest.mark.parametrize(
    ("name", "model", "decay", "weight"),
    [
        ("rebat", "preactresnet18", 1.5, 1),
        ("rebat", "wideresnet-34-10", 1.3, 0.5),
        ("rebat-strong", "preactresnet18", 1.7, 1),
        ("rebat-strong", "wideresnet-34-10", 1.3, 0.5),
        ("rebat-cutmix", "preactresnet18", 4, 2),
        ("rebat-cutmix", "wideresnet-34-10", 4, 2),
    ],
)
def test_table_4_of_the_rebat_appendix(name, model, decay, weight):
    method = recipe(name, model=model)
    assert (method.schedule.decay, method.losses[1].weight) == (decay, weight)


@pytest.mark.parametrize("name", m.RECIPES)
def test_a_protocol_imposes_schedule_augmentation_and_split(name):
    task = m.Task(Threat(8 / 255), "cifar100", "preactresnet18", "crop-flip")
    method = TrainConfig(eps=0, method=name, protocol="piecewise").resolve_method(task)
    assert (method.schedule, method.lr, method.epochs) == (m.Piecewise(), 0.1, 200)
    assert (method.augmentation, method.batch_size, method.val_size) == (
        "reflect-crop-flip",
        128,
        None,
    )


def test_teachers_are_trained_kept_and_counted(tmp_path):
    student = quick(method="rebat-kd", out=tmp_path / "a")
    teacher = quick(method="standard")
    kept = tmp_path / "a/teachers/standard"
    assert_same_weights(pg.load(kept, model=tiny_cnn()), teacher.model)
    method = recipe("rebat-kd").replace(augmentation=None).with_teachers(lambda term: kept)
    given = quick(method=method, out=tmp_path / "b")
    assert_same_weights(given.final_model, student.final_model)
    assert student.passes == given.passes + teacher.passes
    assert not (tmp_path / "b/teachers").exists()


def test_a_failed_teacher_is_reported():
    assert "teacher ended as diverged" in quick(method="rebat-kd", lr=1e30).verdict.evidence


def test_rescaled_data_has_rescaled_bounds():
    class Extremes(m.SignedGradient):
        def after_step(self, batch):
            assert batch.images.max() == batch.adversarial.max() == 0.25
            assert (batch.adversarial - batch.images).abs().max() == pytest.approx(0.025)

    x, y = blobs()
    run = quick(data=((x > 0.5).byte() * 255, y), parts=[Extremes()], bounds=(0, 0.25), eps=0.025)
    assert run.final.epoch == 2


def test_transformers_get_adamw():
    assert recipe("rebat", model="vit-small").optimizer == "adamw"
