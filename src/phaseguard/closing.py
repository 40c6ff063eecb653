"""The end of a run: the evaluator's figures, the verdict, and what the report draws on."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from phaseguard.analysis.attacked import attacked_accuracy
from phaseguard.analysis.summary import examples, summarise
from phaseguard.data import Split
from phaseguard.data.named import NAMED_SETS
from phaseguard.evaluation import Evaluation, evaluate
from phaseguard.methods import Perturbation, SignedGradient
from phaseguard.monitoring import Closing, judge
from phaseguard.monitoring.remedies import Setup, with_next_step
from phaseguard.runs import CHECKPOINTS, RunFolder
from phaseguard.threat import UNBOUNDED, Bounds, Threat
from phaseguard.training.monitor import TrainingMonitor
from phaseguard.training.plan import Plan

_IMAGES_SEARCHED_FOR_EXAMPLES = 64


def close_run(
    folder: RunFolder, plan: Plan, monitor: TrainingMonitor, *, progress: bool, analyse: bool
) -> dict[str, Any]:
    """Write the checkpoints and the analysis, and return the result."""
    history, test = monitor.history, plan.splits.test
    by_epoch: dict[int, Evaluation] = {}
    for which, epoch in history.epochs.items():
        if which != "best" or not epoch:  # the journal has written it
            folder.write_weights(which, history.weights[which])
        model = plan.with_weights(history.weights[which])
        if epoch not in by_epoch:
            by_epoch[epoch] = _evaluate(model, test, plan, progress)
        if epoch != history.epochs["final"]:  # only the final model's images are used again
            by_epoch[epoch] = replace(by_epoch[epoch], adversarial=torch.empty(0))
    best, final = (by_epoch[history.epochs[which]] for which in CHECKPOINTS)
    attack = plan.method.perturbation
    weak = weak_accuracies(model, test, plan.threat, attack, plan.method.clip)
    # FGSM is the yardstick for a single step from noise, which flatters even a sound model.
    noisy = isinstance(attack, SignedGradient) and attack.steps == 1 and attack.start_radius > 0
    name = "training" if not noisy and weak["training"] > weak["fgsm"] else "fgsm"
    best_step = history.best_row.get("step", 0)
    spelt = {"fgsm": "FGSM", "training": "its training attack"}[name]
    verdict = judge(monitor.course(), Closing(final, weak[name], spelt, best, best_step))
    if history.stopped_at is not None:
        stopped = f"{verdict.evidence} Training was stopped at step {history.stopped_at:,}."
        verdict = replace(verdict, evidence=stopped)
    if analyse:
        analysis = summarise(model, test, final) | {"own_images": _has_own_images(plan)}
        if plan.config.include_images or not analysis["own_images"]:
            analysis["examples"] = examples(model, test, final)
        folder.write_optional("analysis", analysis)
    setup = Setup(
        plan.settings(), vars(plan.method), str(plan.home or folder.path) if analyse else None
    )
    return {
        "verdict": asdict(with_next_step(verdict, setup)),
        **{
            which: {"epoch": epoch, "evaluation": by_epoch[epoch].to_dict()}
            for which, epoch in history.epochs.items()
        },
        "weak": weak,
        "passes": monitor.trainer.net.meter.passes,
    }


def weak_accuracies(
    model: nn.Module, split: Split, threat: Threat, attack: Perturbation, clip: bool = True
) -> dict[str, float]:
    """Under FGSM, and under Algorithm 1 with the training attack's steps where it has any."""

    def under(attack: SignedGradient, bounds: Bounds) -> float:
        how = {name: getattr(attack, name) for name in ("steps", "step_size", "start_radius")}
        # Floats, since 8-bit images would be spread over the other bounds.
        images = split.images if bounds == split.bounds else split.pixels()
        return attacked_accuracy(
            model, images, split.labels, **asdict(replace(threat, bounds=bounds)), **how
        )

    fgsm = under(SignedGradient(), threat.bounds)
    if not isinstance(attack, SignedGradient) or (clip and attack == SignedGradient()):
        return {"fgsm": fgsm, "training": fgsm}
    return {"fgsm": fgsm, "training": under(attack, threat.bounds if clip else UNBOUNDED)}


def update_examples(folder: RunFolder, plan: Plan) -> None:
    """Add or remove a finished run's own images, as is now asked."""
    analysis, wanted = folder.read_optional("analysis"), plan.config.include_images
    if not (analysis and analysis["own_images"]) or ("examples" in analysis) == wanted:
        return
    if wanted:
        model = plan.with_weights(folder.read_weights("final"))
        few = plan.splits.test.at_most(_IMAGES_SEARCHED_FOR_EXAMPLES)
        analysis["examples"] = examples(model, few, _evaluate(model, few, plan, progress=False))
    else:
        del analysis["examples"]
    folder.report.unlink(missing_ok=True)  # first, so that a kill cannot leave a stale page
    folder.write_optional("analysis", analysis)


def _has_own_images(plan: Plan) -> bool:
    return plan.origins.get("test", plan.origins["data"]) not in NAMED_SETS


def _evaluate(model: nn.Module, test: Split, plan: Plan, progress: bool) -> Evaluation:
    options: dict[str, Any] = {"seed": plan.config.seed, "progress": progress}
    if plan.ranks.size > 1 and plan.device.type == "cuda":  # the other ranks' GPUs are idle now
        options["device"] = "auto"
    return evaluate(model, test.images, test.labels, **asdict(plan.threat), **options)
