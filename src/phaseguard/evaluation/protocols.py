"""The attacks that can be asked for by name."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from phaseguard.accel import Net
from phaseguard.attacks import fgsm, pgd
from phaseguard.errors import InputError, unknown
from phaseguard.evaluation.campaign import Campaign
from phaseguard.evaluation.cascade import cascade
from phaseguard.evaluation.subject import MAX_TARGETS
from phaseguard.plugins import import_extra
from phaseguard.threat import UNIT

Protocol = Callable[[Campaign], None]

_NAMES = ("cascade", "autoattack", "fgsm", "pgd", "pgd-20", "pgd-50-10")
_PGD = re.compile(r"pgd(?:-([1-9]\d*))?(?:-([1-9]\d*))?")
_TARGETED_DLR_CLASSES = 4


def find_protocol(name: str, step_size: float | None) -> Protocol:
    if match := _PGD.fullmatch(name):
        steps, restarts = int(match[1] or 20), int(match[2] or 1)
        return partial(_pgd, steps=steps, restarts=restarts, step_size=step_size or 0.25)
    if name not in _NAMES:
        raise unknown("attack", name, _NAMES)
    if step_size is not None:
        raise InputError(f"step_size applies to PGD, not to {name}.")
    return {"cascade": cascade, "autoattack": _autoattack, "fgsm": _fgsm}[name]


def _weak_attack(name: str) -> str:
    return f"{name} alone often overstates robustness. Report the default attack or autoattack."


def _fgsm(campaign: Campaign) -> None:
    net, labels = campaign.subject.net, campaign.subject.labels
    with campaign.stage("fgsm"):
        campaign.try_points(lambda indices, x: fgsm(net, x, labels[indices], campaign.threat))
    campaign.reasons.append(_weak_attack("FGSM"))


def _pgd(campaign: Campaign, steps: int, restarts: int, step_size: float) -> None:
    """An image must withstand every restart."""
    net, labels = campaign.subject.net, campaign.subject.labels

    def attack(indices: Tensor, x: Tensor) -> Tensor:
        threat, noise = campaign.threat, campaign.noise
        return pgd(net, x, labels[indices], threat, steps=steps, step_size=step_size, noise=noise)

    with campaign.stage("pgd"):
        for restart in range(restarts):
            campaign.done = restart / restarts
            campaign.try_points(attack)
    campaign.reasons.append(_weak_attack("PGD"))


class _Metered(nn.Module):
    """Counts the passes of another library's attack."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self.net.logits(x)
        self.net.meter.passes -= len(x)  # it takes an input gradient, not a weight gradient
        return self.net.forward(x, train=False)


def _autoattack(campaign: Campaign) -> None:
    """The standard protocol, run by pyautoattack."""
    subject, threat = campaign.subject, campaign.threat
    library = import_extra("pyautoattack", "AutoAttack")
    if threat.bounds != UNIT or subject.images.ndim != 4 or subject.dtype != torch.float32:
        raise InputError("AutoAttack takes only fp32 models of (N, C, H, W) images in [0, 1].")
    if subject.classes < _TARGETED_DLR_CLASSES:
        raise InputError(
            f"AutoAttack's targeted loss needs {_TARGETED_DLR_CLASSES} classes, and the model has "
            f"{subject.classes}. The default attack has no such limit."
        )
    attack = library.AutoAttack(
        _Metered(subject.judge),
        norm="Linf" if threat.norm == "linf" else "L2",
        eps=threat.eps,
        seed=campaign.seed,
        device=subject.device,
    )
    targets = min(MAX_TARGETS, subject.classes - 1)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = targets
    total, seen = campaign.standing, 0

    def run(indices: Tensor, x: Tensor) -> Tensor:
        nonlocal seen
        labels = subject.labels[indices]
        found, _ = attack.run_standard_evaluation(x.contiguous(), labels, batch_size=len(x))
        seen += len(x)
        campaign.done = seen / total
        return threat.projection(x, threat.eps)(found)  # its L2 steps overshoot by a rounding

    with campaign.stage("autoattack"):
        campaign.try_points(run)
