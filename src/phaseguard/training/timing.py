"""Fitting a run to `train_minutes`. It is measured once, on weights that are then discarded."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from phaseguard.accel import tuned_process
from phaseguard.accel.compile_cache import is_compile_cached
from phaseguard.accel.tuning import count_flops, is_compiling_profitable
from phaseguard.auto.networks import choose_network
from phaseguard.errors import InputError
from phaseguard.memory import if_out_of_memory
from phaseguard.models import build_model
from phaseguard.progress import announce, silence
from phaseguard.randomness import private_randomness
from phaseguard.training.history import History
from phaseguard.training.monitor import TrainingMonitor
from phaseguard.training.plan import Plan, TimePlan
from phaseguard.training.session import get_compile_key, make_trainer, should_use_bf16
from phaseguard.training.start import smaller_batches
from phaseguard.training.step import Trainer

_BATCH_PIXELS = {"cpu": 128 * 32 * 32, "cuda": 512 * 32 * 32}
_MIN_BATCH_SIZE, _MIN_STEPS_PER_EPOCH = 32, 32
_TRIAL_STEP_COUNT, _GRAPH_WARMUP_STEP_COUNT, _MIN_STEP_COUNT = 10**6, 5, 5
_TRIAL_FRACTION, _TRIAL_SECONDS = 0.02, (0.2, 20.0)
_FLOP_EXPONENT = 0.8
"""Wide layers are more efficient, so time grows more slowly than the operation count."""
_EXPECTED_PROBE_FRACTION = 0.7
"""Of its largest pass count, once the model is trained."""
_TRAINING_FRACTION = 0.97
"""The remainder is for saving and for checkpoint selection."""


class _Trial(NamedTuple):
    plan: Plan
    trainer: Trainer


def fit_to_time_limit(plan: Plan, start_time: float) -> Plan:
    """`plan` with the network, batch size and step count that take `train_minutes` in all."""
    assert plan.config.train_minutes is not None
    total_seconds = 60 * plan.config.train_minutes
    trial_seconds = min(max(_TRIAL_FRACTION * total_seconds, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
    batch_size = _choose_batch_size(plan)

    def get_remaining_seconds() -> float:
        return plan.ranks.from_leader(lambda: start_time + total_seconds - time.perf_counter())

    def start_trial(candidate: Plan, compile: bool) -> _Trial:
        epochs, total_steps = plan.method.epochs, _TRIAL_STEP_COUNT
        candidate = candidate.with_time_plan(
            TimePlan(batch_size=batch_size, epochs=epochs, total_steps=total_steps, compile=compile)
        )
        trainer = make_trainer(candidate)
        for _ in range(_GRAPH_WARMUP_STEP_COUNT if trainer.graph else 1):
            trainer.train_step()
        return _Trial(candidate, trainer)

    with (
        if_out_of_memory(smaller_batches(batch_size)),
        tuned_process(plan.device),
        private_randomness(plan.device, plan.config.seed),
        silence(),
    ):
        if plan.has_auto_model:
            # Only the chosen network is worth compiling, whatever the setting.
            reference = start_trial(
                replace(plan, config=replace(plan.config, compile=False)), False
            )
            step_seconds = _measure_step_seconds(reference.trainer, trial_seconds / 4)
            step_count = get_remaining_seconds() / step_seconds
            plan = plan.with_model(_choose_model(reference.plan, step_count))
            del reference
        trial = start_trial(plan, _should_compile(plan, batch_size, get_remaining_seconds()))
        step_seconds = _measure_step_seconds(trial.trainer, trial_seconds)
        epoch_end_seconds = _measure_epoch_end_seconds(trial)
    steps_per_epoch = trial.trainer.clock.steps_per_epoch
    seconds = _TRAINING_FRACTION * get_remaining_seconds() - epoch_end_seconds
    total_steps = int(seconds / (step_seconds + epoch_end_seconds / steps_per_epoch))
    if total_steps < _MIN_STEP_COUNT:
        raise InputError(
            f"train_minutes = {plan.config.train_minutes:g} is too short: starting took "
            f"{total_seconds - get_remaining_seconds():.0f} s, and a step takes "
            f"{step_seconds:.2g} s."
        )
    announce(
        f"Training {trial.plan.origins['model'] or 'the model'} for about "
        f"{total_steps / steps_per_epoch:,.1f} epochs with batch_size {batch_size}."
    )
    assert trial.plan.time_plan is not None
    epochs = math.ceil(total_steps / steps_per_epoch)
    return trial.plan.with_time_plan(
        replace(trial.plan.time_plan, epochs=epochs, total_steps=total_steps)
    )


def _choose_batch_size(plan: Plan) -> int:
    """A named method keeps its published batch size."""
    config, shape = plan.config, plan.shape
    if config.method != "auto" or config.batch_size or config.protocol or plan.task.fine_tunes:
        return plan.method.batch_size
    batch_pixels = _BATCH_PIXELS.get(plan.device.type, _BATCH_PIXELS["cpu"])
    limit = batch_pixels / max(32 * 32, shape.height * shape.width)
    limit = min(limit, len(plan.splits.train) / _MIN_STEPS_PER_EPOCH)
    return math.lcm(max(_MIN_BATCH_SIZE, 2 ** int(math.log2(limit))), plan.ranks.size)


def _choose_model(plan: Plan, step_count: float) -> str:
    """`step_count` is what the time allows for the model of `plan`."""
    sample = plan.sample().cpu()
    reference_count = step_count * plan.method.batch_size
    reference_flops = count_flops(plan.model, sample)

    def estimate_sample_count(name: str) -> float:
        flops = count_flops(build_model(name, plan.shape), sample)
        return reference_count * (reference_flops / flops) ** _FLOP_EXPONENT

    return choose_network(plan.shape, plan.device.type, estimate_sample_count)


def _should_compile(plan: Plan, batch_size: int, seconds: float) -> bool:
    key = get_compile_key(plan, batch_size)
    is_cached = plan.ranks.from_leader(lambda: is_compile_cached(key))
    return is_compiling_profitable(
        plan.model, plan.device, seconds, is_bf16=should_use_bf16(plan), is_cached=is_cached
    )


def _measure_step_seconds(trainer: Trainer, min_seconds: float) -> float:
    step_count, seconds = 0, 0.0
    while seconds < min_seconds:
        block_size = max(1, step_count // 4)
        seconds += _measure_seconds(trainer, trainer.train_step, block_size)
        step_count += block_size
    return seconds / step_count


def _measure_epoch_end_seconds(trial: _Trial) -> float:
    plan, trainer = trial.plan, trial.trainer
    monitor = TrainingMonitor(
        trainer, History.starting_from(plan.model), plan.splits.val, plan.config
    )
    trainer.clock.step = trainer.clock.steps_per_epoch

    row = {"epoch": 1, "step": trainer.clock.step, "train_accuracy": 0.0}
    for _ in range(1 if plan.device.type == "cpu" else 2):  # a GPU first loads its kernels
        initial_passes = monitor.watch.passes
        parts_seconds = _measure_seconds(trainer, trainer.end_epoch, 1)
        probe_seconds = _measure_seconds(trainer, lambda: monitor.observe_epoch(row), 1)
    # A probe stops attacking misclassified images, so it is cheap on these untrained weights.
    passes = plan.ranks.from_leader(lambda: monitor.watch.passes - initial_passes)
    expected_passes = _EXPECTED_PROBE_FRACTION * monitor.watch.routine_passes
    return parts_seconds + probe_seconds * (max(1, expected_passes / passes) if passes else 1)


def _measure_seconds(trainer: Trainer, function: Callable[[], object], call_count: int) -> float:
    """The first rank's elapsed seconds, so that all ranks decide alike."""
    synchronize = torch.get_device_module(trainer.run.eps.device).synchronize
    synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize()
    return trainer.run.ranks.from_leader(lambda: time.perf_counter() - start_time)
