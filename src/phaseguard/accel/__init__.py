"""Fast primitives over a model: logits, input gradient, training forward."""

from phaseguard.accel.graphs import GraphedStep
from phaseguard.accel.net import Net, Objective, Probe
from phaseguard.accel.runtime import full_precision, has_native_bf16, pick_device, tuned_process
from phaseguard.accel.tuning import eager_net, is_bf16_profitable, tuned_net

__all__ = [
    "GraphedStep",
    "Net",
    "Objective",
    "Probe",
    "eager_net",
    "full_precision",
    "has_native_bf16",
    "is_bf16_profitable",
    "pick_device",
    "tuned_net",
    "tuned_process",
]
