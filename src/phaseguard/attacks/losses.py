"""Per-example functions of logits."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Against class indices, or against rows of probabilities."""
    return functional.cross_entropy(logits, targets, reduction="none")


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(softmax(target_logits) ‖ softmax(logits)), in log space so that it stays finite."""
    log_target = target_logits.log_softmax(1)
    return (log_target.exp() * (log_target - logits.log_softmax(1))).sum(1)


def wrong_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits with the true class's set to -inf."""
    return logits.scatter(1, labels[:, None], -math.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the true class leads the best wrong one."""
    return logits.gather(1, labels[:, None])[:, 0] - wrong_logits(logits, labels).amax(1)


def is_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """The argmax of NaN is 0, which must not pass for a prediction."""
    return (logits.argmax(1) == labels) & ~torch.isnan(logits).any(1)
