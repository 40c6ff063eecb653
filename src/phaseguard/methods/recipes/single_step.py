"""Recipes on the short cyclic schedule: single-step training and its regularisers."""

from phaseguard.methods.guidance import Gat, Nuat
from phaseguard.methods.linearity import Cure, Elle, GradAlign, Llr
from phaseguard.methods.losses import Aaer, CrossEntropy
from phaseguard.methods.method import Method
from phaseguard.methods.parts import LossTerm
from phaseguard.methods.perturbations import Free, NoAttack, SignedGradient
from phaseguard.methods.recipes.task import Task
from phaseguard.methods.schedules import Cyclic, Piecewise, Schedule


def fgsm(task: Task) -> Method:
    method = Method(perturbation=SignedGradient(), epochs=15 if task.is_mnist else 30)
    if task.data == "svhn":
        return method.replace(epochs=15, lr=0.05, eps_warmup=5 / 15)
    return method


def standard(task: Task) -> Method:
    return fgsm(task).replace(perturbation=NoAttack(), eps_warmup=0, select_by="clean")


def rs_fgsm(task: Task) -> Method:
    return fgsm(task).replace(
        perturbation=SignedGradient(step_size=1.25, start_radius=1),
        epochs=15,
        schedule=Cyclic(peak=0.5, momentum_dip=0.1),
        normalise=True,
    )


def n_fgsm(task: Task) -> Method:
    noise = 2
    if task.data == "svhn" and task.levels >= 12:
        noise = 3
    elif task.data == "cifar10" and task.is_wide_resnet and task.levels >= 16:
        noise = 4
    return _n_fgsm_schedule(task).replace(
        perturbation=SignedGradient(start_radius=noise, radius=None), normalise=True
    )


def _n_fgsm_schedule(task: Task) -> Method:
    method = fgsm(task).replace(schedule=Cyclic(peak=0.5, momentum_dip=0.1))
    if task.data == "svhn":
        schedule = Cyclic(peak=0.4, momentum_dip=0.1)
        return method.replace(epochs=30, eps_warmup=5 / 30, schedule=schedule)
    return method


def free(task: Task) -> Method:
    method = rs_fgsm(task).replace(perturbation=Free(), epochs=10, lr=0.04)
    return method.replace(epochs=6, lr=0.01) if task.data == "svhn" else method


def gradalign(task: Task) -> Method:
    levels = min(task.levels, 16)
    if task.data == "svhn":
        return fgsm(task).adding(GradAlign(weight=1.5625 * 1.6 ** (levels / 8)))
    return fgsm(task).replace(lr=0.3).adding(GradAlign(weight=0.02 * 10 ** (levels / 8)))


def fgsm_weight_decay(task: Task) -> Method:
    return fgsm(task).replace(weight_decay=0.0125 if task.data == "svhn" else 0.01, clip=False)


def _linearity_recipe(task: Task, penalty: LossTerm) -> Method:
    augmentation = "none" if task.data == "svhn" else None
    method = _n_fgsm_schedule(task).replace(clip=False, val_size=1024, augmentation=augmentation)
    return method.adding(penalty)


def elle(task: Task) -> Method:
    weight = 1000 if task.levels < 9 or task.is_mnist else 5000 if task.levels < 21 else 10_000
    return _linearity_recipe(task, Elle(weight=weight))


def elle_a(task: Task) -> Method:
    return _linearity_recipe(task, Elle(weight=4000, adaptive=True))


def llr(task: Task) -> Method:
    return _linearity_recipe(task, Llr(adaptive=True))


def cure(task: Task) -> Method:
    # The published weights go with gradients of the mean loss of 128 images; ours are per image.
    weight = task.between(1000, 50_000) / 128**2
    return _linearity_recipe(task, Cure(weight=weight, adaptive=True))


def aaer(task: Task) -> Method:
    method = rs_fgsm(task).replace(epochs=fgsm(task).epochs)
    return method.adding(Aaer(logit_weight=task.between(1.5, 3.25)))


def n_aaer(task: Task) -> Method:
    return n_fgsm(task).adding(Aaer(loss_weight=1.5, logit_weight=task.between(0.15, 1.5)))


def zerograd(task: Task) -> Method:
    quantile = {"cifar100": 0.45, "svhn": 0.7}.get(task.data or "", 0.35)
    attack = SignedGradient(step_size=2, start_radius=1, zero_below=quantile)
    return rs_fgsm(task).replace(perturbation=attack)


def _guided_recipe(term: LossTerm, schedule: Schedule) -> Method:
    return Method(
        perturbation=SignedGradient(start_radius=0.5, start_shape="corner", mode="eval"),
        losses=(CrossEntropy(on="clean"), term),
        epochs=100,
        batch_size=64,
        lr=0.1,
        schedule=schedule,
    )


def gat(task: Task) -> Method:
    return _guided_recipe(Gat(), Piecewise(milestones=(0.7, 0.85)))


def nuat(task: Task) -> Method:
    return _guided_recipe(Nuat(), Cyclic(peak=0.5))
