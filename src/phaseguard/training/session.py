"""Training a plan in a run folder, from the start or from the last save."""

from dataclasses import asdict, replace
from typing import Any

import torch

from phaseguard.accel import Net, is_bf16_profitable, tuned_net, tuned_process
from phaseguard.accel.compile_cache import mark_compile_cached
from phaseguard.accel.tuning import is_compiling_profitable, rough_seconds
from phaseguard.auto import Controller
from phaseguard.data import AUGMENTATIONS, Batches
from phaseguard.memory import if_out_of_memory
from phaseguard.methods import Distillation, Method
from phaseguard.progress import announce
from phaseguard.randomness import private_randomness
from phaseguard.runs import RunFolder, describe_model, digest
from phaseguard.runs.folder import FORMAT_VERSION
from phaseguard.runs.record import monitor_of_format_1
from phaseguard.runs.storage import snapshot
from phaseguard.training.config import TrainConfig
from phaseguard.training.head import with_fitted_head
from phaseguard.training.history import History
from phaseguard.training.journal import Journal
from phaseguard.training.loop import fit
from phaseguard.training.monitor import TrainingMonitor
from phaseguard.training.plan import Plan
from phaseguard.training.start import check_memory, smaller_batches
from phaseguard.training.step import Trainer


def make_trainer(plan: Plan) -> Trainer:
    """A trainer on the fastest path that the model and the config allow."""
    config, method, device = plan.config, plan.method, plan.device
    augmentation = AUGMENTATIONS[method.augmentation or "none"].scale_to_epochs(method.epochs)
    with if_out_of_memory("Stream the training images (--stream), or lower image_size."):
        train, size = plan.splits.train, method.batch_size
        batches = Batches(train, size, augmentation, config.seed, device, plan.ranks, config.stream)
    if device.type == "cpu":
        check_memory(plan.model, plan.sample()[:1], batches.size)

    def trainer_for(net: Net, cuda_graphs: bool = False) -> Trainer:
        return Trainer(
            net,
            method,
            batches,
            plan.threat,
            classes=plan.shape.classes,
            seed=config.seed,
            class_weights=plan.class_weights(),
            cuda_graphs=cuda_graphs,
            total_steps=plan.time_plan.total_steps if plan.time_plan else None,
            measures_signals=config.monitor,
        )

    on_cuda = device.type == "cuda"
    bf16 = should_use_bf16(plan)
    compiled = config.compile
    if compiled == "auto" and plan.time_plan:
        compiled = plan.time_plan.compile
    if compiled == "auto":
        passes = method.cost() * method.perturbation.replays * method.epochs * batches.examples
        passes *= plan.shared_by / plan.ranks.size
        seconds = rough_seconds(plan.model, plan.sample(), passes, batches.size, device.type)
        compiled = is_compiling_profitable(plan.model, device, seconds, is_bf16=bf16)
    net = tuned_net(
        plan.model,
        plan.sample(),
        bf16=bf16,
        compiled=compiled,
        rehearse=lambda trial: trainer_for(trial).train_step(),
    )
    if net.compiled:
        mark_compile_cached(get_compile_key(plan, method.batch_size))
    # A graph would silently freeze any Python logic in a model that has not been traced whole.
    teachers = [term.teacher for term in method.losses if isinstance(term, Distillation)]
    traceable = net.compiled or all(map(_has_only_library_layers, [net.model, *teachers]))
    return trainer_for(net, cuda_graphs=on_cuda and config.cuda_graphs and traceable)


def should_use_bf16(plan: Plan) -> bool:
    if plan.config.precision == "auto":
        return is_bf16_profitable(plan.model, plan.sample())
    return plan.config.precision == "bf16"


def get_compile_key(plan: Plan, batch_size: int) -> str:
    structure = describe_model(plan.model)["structure"]
    settings = batch_size, plan.config.precision, plan.device.type
    return digest([structure, asdict(plan.shape), *settings])


def _has_only_library_layers(model: Any) -> bool:
    homes = {type(layer).__module__.partition(".")[0] for layer in model.modules()}
    return homes <= {"torch", "timm", "phaseguard"}


def train_in(folder: RunFolder, plan: Plan, method: Method, *, progress: bool) -> TrainingMonitor:
    """Train to the end in a claimed folder.

    `method` is the plan's, with the teachers that had to be trained first.
    """
    ranks = plan.ranks
    state = ranks.from_leader(folder.read_state)
    config = ranks.from_leader(folder.read_config) if state else {}
    before = {"ranks": 1, **config["execution"]} if state else {}
    with (
        if_out_of_memory(smaller_batches(method.batch_size)),
        # Sums round differently on another number of threads.
        tuned_process(plan.device, before.get("threads")),
        private_randomness(plan.device, plan.config.seed),
        Journal(folder, plan.config) as journal,
    ):
        resumed_config = _keep_execution(plan, before) if state else plan.config
        trainer = make_trainer(replace(plan, method=method, config=resumed_config))
        execution = _execution(trainer)
        history = History(**state["history"]) if state else _begin(trainer, plan)
        monitor = TrainingMonitor(trainer, history, plan.splits.val, plan.config)
        if state:
            if upgraded := "oversight" not in state:
                _upgrade_format_1(state, config, monitor)
            trainer.load_state_dict(state["trainer"])
            monitor.load_state_dict(state["oversight"])
            if upgraded:
                monitor.measure_best_again()
            announce(f"Resuming at step {trainer.clock.step:,} of {trainer.clock.total_steps:,}.")
            if execution != before:
                announce(f"The run began with {before} and goes on with {execution}.")
        if config.get("format_version") != FORMAT_VERSION:
            journal.unsaved_config = {**plan.record(), "execution": before or execution}
        controller = Controller(
            trainer.run.controller_state,
            trainer.clock,
            restore_best_weights=monitor.restore_best_weights,
            interventions=history.interventions,
            is_enabled=method.has_controller,
            has_time_limit=plan.time_plan is not None,
        )
        fit(
            monitor,
            controller,
            save=lambda: journal.save(monitor) if ranks.leads else None,
            progress=progress,
        )
    if history.ends_on_best:  # after the last save, which may keep the last epoch's weights
        history.discard_final()
    return monitor


def _keep_execution(plan: Plan, execution: dict[str, Any]) -> TrainConfig:
    """Automatic choices stay as they were on the same kind of device, for an exact resume."""
    config = plan.config
    if execution["device"] != plan.device.type:
        return config
    return replace(
        config,
        precision="fp32" if execution["precision"] == "fp32" else config.precision,
        compile=execution["compiled"] if config.compile == "auto" else config.compile,
    )


def _begin(trainer: Trainer, plan: Plan) -> History:
    if plan.has_new_head:
        fitted = with_fitted_head(trainer.net, plan.splits.train, trainer.run.batches.size)
        trainer.restart_from(plan.ranks.from_leader(lambda: snapshot(fitted)))
    return History.starting_from(trainer.run.reported.model, keep_initial=plan.task.fine_tunes)


def _upgrade_format_1(
    state: dict[str, Any], config: dict[str, Any], fresh: TrainingMonitor
) -> None:
    state["trainer"]["peak_lr"] = 0.0
    state["oversight"] = fresh.state_dict()
    state["oversight"]["watch"]["readings"] = monitor_of_format_1(config, fresh.history.rows)[
        "readings"
    ]


def _execution(trainer: Trainer) -> dict[str, Any]:
    net = trainer.net
    return {
        "device": trainer.run.eps.device.type,
        "threads": torch.get_num_threads(),
        "ranks": trainer.run.ranks.size,
        "channels_last": net.channels_last,
        "precision": "bf16" if net.bf16 else "fp32",
        "compiled": net.compiled,
        "cuda_graphs": trainer.cuda_graphs,
    }
