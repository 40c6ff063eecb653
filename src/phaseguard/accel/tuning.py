"""Choosing the optimisations that a model tolerates. Each is tried on a copy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from phaseguard.accel.net import Meter, Net
from phaseguard.accel.runtime import has_native_bf16
from phaseguard.accel.stem import specialise_stems
from phaseguard.errors import first_line
from phaseguard.memory import is_out_of_memory
from phaseguard.models import copy_model
from phaseguard.progress import announce
from phaseguard.randomness import private_randomness

# Rough eager speeds: operations a second, and seconds a layer whatever the batch.
_EAGER_SPEED = {"cpu": (200e9, 150e-6), "cuda": (200e12, 20e-6)}
_FRACTION_SAVED_BY_COMPILING = {"cpu": 0.25, "cuda": 0.3}
_FRACTION_SAVED_IN_CPU_BF16 = 0.05
_COMPILE_SECONDS, _COMPILE_SECONDS_PER_LAYER, _CACHED_COMPILE_FRACTION = 20, 0.6, 0.25
_MIN_FLOPS_FOR_CPU_BF16 = 10e6


def eager_net(model: nn.Module, sample: Tensor) -> Net:
    """A copy of `model` on the sample's device, with the optimisations that cost nothing."""
    net = Net(copy_model(model).to(sample.device))
    specialise_stems(net.model)
    if sample.ndim == 4 and any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        trial = replace(net.adopt(net.model), channels_last=True)
        trial.model.to(memory_format=torch.channels_last)
        # Flattening with .view is the usual reason for failure, and costs little speed.
        if _failure(lambda: _same_logits(net, trial, sample)) is None:
            net = trial
    return replace(net, meter=Meter())


def tuned_net(
    model: nn.Module,
    sample: Tensor,
    *,
    bf16: bool,
    compiled: bool,
    rehearse: Callable[[Net], object],
) -> Net:
    """`eager_net`, in bf16 and compiled if wanted and if `rehearse` then works on a copy."""
    net = eager_net(model, sample)

    def rehearsal(**change: Any) -> Net:
        trial = replace(net.adopt(net.model), meter=Meter(), **change)
        rehearse(trial)
        return trial

    if bf16:
        error = _failure(lambda: rehearsal(bf16=True))
        net.bf16 = error is None
        if error is not None:
            announce(f"Training in fp32, because bf16 failed ({first_line(error)}).")
    if compiled:
        try:
            net.compiled = rehearsal(compiled=True).compiled
        except Exception as error:  # backward passes compile late, outside the Net's own guard
            rehearsal()  # a fault that is not the compiler's is the user's to see
            net.stop_compiling(error)
    return net


def _failure(attempt: Callable[[], object]) -> Exception | None:
    try:
        attempt()
    except Exception as error:  # a user's model may raise anything
        if is_out_of_memory(error):
            raise
        return error
    return None


def _same_logits(reference: Net, trial: Net, sample: Tensor) -> None:
    logits = []
    for net in (reference, trial):
        with private_randomness(sample.device, "tuning"):
            logits.append(net.input_gradient(sample, lambda logits: logits[:, -1]).logits)
    tolerance = 1e-2 * logits[0].nan_to_num().abs().max().item()
    torch.testing.assert_close(*logits, rtol=0, atol=tolerance, equal_nan=True)


def count_flops(model: nn.Module, sample: Tensor) -> float:
    """Floating-point operations in the forward pass of one image."""
    model = copy_model(model).to(sample.device).eval()
    x = sample.clone(memory_format=torch.contiguous_format)
    # The counter has no formula for the fused attention kernels of a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() / len(sample)


def _count_layers(model: nn.Module) -> int:
    return sum(1 for layer in model.modules() if not any(layer.children()))


def rough_seconds(
    model: nn.Module, sample: Tensor, passes: float, batch_size: int, device: str
) -> float:
    """For eager passes, judged from the amount of work and not by a clock."""
    flop_rate, seconds_per_layer = _EAGER_SPEED.get(device, _EAGER_SPEED["cpu"])
    overhead = _count_layers(model) * seconds_per_layer / batch_size
    return passes * (count_flops(model, sample) / flop_rate + overhead)


def is_compiling_profitable(
    model: nn.Module,
    device: torch.device,
    eager_seconds: float,
    *,
    is_bf16: bool = False,
    is_cached: bool = False,
) -> bool:
    compile_seconds = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_LAYER * _count_layers(model)
    compile_seconds *= _CACHED_COMPILE_FRACTION if is_cached else 1
    saved_fraction = _FRACTION_SAVED_BY_COMPILING.get(device.type, 0)
    if is_bf16 and device.type == "cpu":
        saved_fraction = _FRACTION_SAVED_IN_CPU_BF16
    return eager_seconds * saved_fraction > compile_seconds


def is_bf16_profitable(model: nn.Module, sample: Tensor) -> bool:
    """On a CPU, the casts cost a very small model more than bf16 saves."""
    if not has_native_bf16(sample.device):
        return False
    return not sample.is_cpu or count_flops(model, sample) >= _MIN_FLOPS_FOR_CPU_BF16
