"""Named methods, with their published settings for each data set and architecture."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from phaseguard.errors import look_up
from phaseguard.methods.method import Method
from phaseguard.methods.recipes import automatic, multi_step, single_step
from phaseguard.methods.recipes.task import Task
from phaseguard.methods.schedules import Cosine


class Recipe(NamedTuple):
    build: Callable[[Task], Method]
    source: str


RECIPES = {
    "auto": Recipe(automatic.auto, "Phaseguard"),
    "standard": Recipe(single_step.standard, "no attack"),
    "fgsm": Recipe(single_step.fgsm, "tml-epfl/understanding-fast-adv-training"),
    "rs-fgsm": Recipe(single_step.rs_fgsm, "locuslab/fast_adversarial"),
    "n-fgsm": Recipe(single_step.n_fgsm, "pdejorge/N-FGSM"),
    "free": Recipe(single_step.free, "locuslab/fast_adversarial"),
    "gradalign": Recipe(single_step.gradalign, "tml-epfl/understanding-fast-adv-training"),
    "fgsm-wd": Recipe(single_step.fgsm_weight_decay, "CO paper, section 6.3"),
    "elle": Recipe(single_step.elle, "LIONS-EPFL/ELLE"),
    "elle-a": Recipe(single_step.elle_a, "LIONS-EPFL/ELLE"),
    "llr": Recipe(single_step.llr, "LIONS-EPFL/ELLE"),
    "cure": Recipe(single_step.cure, "LIONS-EPFL/ELLE"),
    "aaer": Recipe(single_step.aaer, "tmllab/2023_NeurIPS_AAER"),
    "n-aaer": Recipe(single_step.n_aaer, "tmllab/2023_NeurIPS_AAER"),
    "zerograd": Recipe(single_step.zerograd, "rohban-lab/catastrophic_overfitting"),
    "gat": Recipe(single_step.gat, "val-iisc/GAMA-GAT"),
    "nuat": Recipe(single_step.nuat, "val-iisc/NuAT"),
    "pgd": Recipe(multi_step.pgd, "locuslab/robust_overfitting"),
    "pgd-no-decay": Recipe(multi_step.pgd_no_decay, "ReBAT, appendix B.1"),
    "trades": Recipe(multi_step.trades, "yaodongyu/TRADES"),
    "mart": Recipe(multi_step.mart, "YisenWang/MART"),
    "wa": Recipe(multi_step.wa, "PKU-ML/ReBAT"),
    "wa-cutmix": Recipe(multi_step.wa_cutmix, "PKU-ML/ReBAT"),
    "kd-swa": Recipe(multi_step.kd_swa, "VITA-Group/Alleviate-Robust-Overfitting"),
    "awp": Recipe(multi_step.awp, "csdongxian/AWP"),
    "te": Recipe(multi_step.te, "dongyp13/memorization-AT"),
    "mlcat": Recipe(multi_step.mlcat, "ChaojianYu/Understanding-Robust-Overfitting"),
    "rebat": Recipe(multi_step.rebat, "PKU-ML/ReBAT"),
    "rebat-strong": Recipe(multi_step.rebat_strong, "PKU-ML/ReBAT"),
    "rebat-cutmix": Recipe(multi_step.rebat_cutmix, "PKU-ML/ReBAT"),
    "rebat-kd": Recipe(multi_step.rebat_kd, "ReBAT, appendix C.4"),
    "rebat-cosine": Recipe(
        partial(multi_step.rebat_gliding, glide="cosine"), "ReBAT, appendix C.5"
    ),
    "rebat-linear": Recipe(partial(multi_step.rebat_gliding, glide="line"), "ReBAT, appendix C.5"),
}

PROTOCOLS = {"cyclic": "fgsm", "piecewise": "pgd"}
"""The two papers' set-ups, each with the recipe that defines it."""
_PROTOCOL_SETTINGS = (
    "epochs",
    "batch_size",
    "optimizer",
    "lr",
    "momentum",
    "max_gradient_norm",
    "schedule",
    "eps_warmup",
    "augmentation",
    "normalise",
    "val_size",
)
_FINE_TUNING = {
    "epochs": 10,
    "batch_size": 64,
    "optimizer": "adamw",
    "max_gradient_norm": 1,
    "schedule": Cosine(warmup=0.1),
    "eps_warmup": 0.5,
}


def build_recipe(name: str, task: Task) -> Method:
    method = look_up("method", name, RECIPES).build(task).replace(name=name)
    if task.fine_tunes:
        # Robust features lie far from standard ones, and BatchNorm lets large steps get there.
        return method.replace(**_FINE_TUNING, lr=5e-3 if task.batch_norm else 5e-4)
    if task.is_transformer and method.optimizer == "sgd":
        # The usual 5e-4 of SGD becomes AdamW's usual 0.05.
        decay = 100 * method.weight_decay
        return method.replace(optimizer="adamw", lr=5e-4, weight_decay=decay, max_gradient_norm=1)
    return method


def under_protocol(method: Method, protocol: str | Method, task: Task) -> Method:
    """`method` with another's schedule, optimiser, augmentation and split."""
    if not isinstance(protocol, Method):
        protocol = build_recipe(
            look_up("protocol", protocol, PROTOCOLS), replace(task, fine_tunes=False)
        )
    return method.replace(**{name: getattr(protocol, name) for name in _PROTOCOL_SETTINGS})
