"""Recipes on long schedules: PGD training, and the cures for its robust overfitting."""

from dataclasses import replace
from typing import Literal

from phaseguard.methods.averaging import Averaging, Swa
from phaseguard.methods.cutmix import CutMix
from phaseguard.methods.guidance import TemporalEnsemble
from phaseguard.methods.losses import CrossEntropy, Mart, Trades
from phaseguard.methods.method import Method
from phaseguard.methods.perturbations import SignedGradient, Switch
from phaseguard.methods.recipes.task import Task
from phaseguard.methods.schedules import Constant, Linear, Piecewise
from phaseguard.methods.teachers import Boat, Distillation
from phaseguard.methods.weight_shifts import Awp, Mlcat


def _pgd_10() -> SignedGradient:
    return SignedGradient(steps=10, step_size=0.25, start_radius=1)


def _decays(task: Task) -> tuple[float, float]:
    return (0.5, 0.8) if task.data == "tiny-imagenet" else (0.5, 0.75)


def pgd(task: Task) -> Method:
    method = Method(
        perturbation=_pgd_10(),
        epochs=200,
        lr=0.1,
        schedule=Piecewise(milestones=_decays(task)),
        normalise=True,
    )
    if task.data == "tiny-imagenet":
        return method.replace(epochs=100)
    return method.replace(augmentation=task.augmentation.replace("crop", "reflect-crop"))


def pgd_no_decay(task: Task) -> Method:
    return pgd(task).replace(schedule=Constant())


def _trades_attack(objective: Literal["cross-entropy", "kl"]) -> SignedGradient:
    """Published as steps of 0.007 from noise of 0.001, within a budget of 0.031."""
    return SignedGradient(
        steps=10,
        step_size=7 / 31,
        start_radius=1 / 31,
        start_shape="normal",
        mode="eval",
        objective=objective,
    )


def trades(task: Task) -> Method:
    return Method(
        perturbation=_trades_attack("kl"),
        losses=(CrossEntropy(on="clean"), Trades()),
        epochs=76,
        lr=0.1,
        weight_decay=2e-4,
        schedule=Piecewise(milestones=(75 / 76,)),
    )


def mart(task: Task) -> Method:
    return Method(
        perturbation=_trades_attack("cross-entropy"),
        losses=(CrossEntropy(), Mart()),
        epochs=120,
        lr=0.01,
        weight_decay=3.5e-3,
        schedule=Piecewise(milestones=(75 / 120, 90 / 120, 100 / 120)),
    )


def awp(task: Task) -> Method:
    return pgd(task).adding(Awp())


def mlcat(task: Task) -> Method:
    return pgd(task).adding(Mlcat())


def te(task: Task) -> Method:
    return pgd(task).adding(replace(_pgd_10(), mode="eval"), TemporalEnsemble())


def kd_swa(task: Task) -> Method:
    losses = (
        CrossEntropy(weight=0.3),
        Distillation(weight=0.1, temperature=2, teacher_method="standard"),
        Distillation(weight=0.6, temperature=2, teacher_method="pgd"),
    )
    method = pgd(task).replace(losses=losses, augmentation=None)
    if task.data == "tiny-imagenet":
        return method.adding(Swa(start=0.55))
    return method.adding(Swa()).replace(
        schedule=Piecewise(milestones=(0.25, 0.75)),
        augmentation="crop-flip-rotate" if task.data == "cifar100" else None,
        val_size=5000,
    )


def wa(task: Task) -> Method:
    return pgd(task).adding(Averaging(start=0.55) if task.data == "tiny-imagenet" else Averaging())


def wa_cutmix(task: Task) -> Method:
    return wa(task).adding(CutMix())


def _rebat(task: Task, decay: float, weight: float) -> Method:
    boat = Boat(weight=weight)
    if task.data == "tiny-imagenet":
        decay, boat = 4, Boat(weight=(2, 10), milestones=(0.8,))
    return wa(task).adding(boat).replace(schedule=Piecewise(milestones=_decays(task), decay=decay))


def rebat(task: Task) -> Method:
    return _rebat(task, 1.3, 0.5) if task.is_wide_resnet else _rebat(task, 1.5, 1)


def rebat_strong(task: Task) -> Method:
    method = rebat(task) if task.is_wide_resnet else _rebat(task, 1.7, 1)
    stronger = replace(_pgd_10(), steps=12, start_radius=10 / 8, radius=10 / 8)
    return method.adding(Switch(before=_pgd_10(), after=stronger))


def rebat_cutmix(task: Task) -> Method:
    return _rebat(task, 4, 2).adding(CutMix())


def rebat_kd(task: Task) -> Method:
    method, share = rebat(task), 0.5
    boat = method.losses[1]
    assert isinstance(boat, Boat)
    scaled = replace(boat, weight=tuple((1 - share) * weight for weight in boat.weights))
    return method.replace(
        losses=(CrossEntropy(weight=1 - share), scaled, Distillation(weight=share))
    )


def rebat_gliding(task: Task, glide: Literal["line", "cosine"]) -> Method:
    """Appendix C.5: the rate glides down tenfold twice, and the BoAT weight rises as it does."""
    schedule = Linear(milestones=(*_decays(task), 1), glide=glide)
    return wa(task).adding(Boat(rising=True)).replace(schedule=schedule)
