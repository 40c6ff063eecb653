"""Jordan et al.'s Muon on renormalised weights, with a step that scales with the run's length."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel import has_native_bf16

_ITERATION_COUNT, _POLYNOMIAL = 3, (3.4445, -4.775, 2.0315)
_MAX_LINEAR_RANK = 512
"""Orthogonalising a larger linear layer can cost more than its forward and backward passes."""
_RELATIVE_STEP, _EPOCH_EXPONENT = 7.0, 0.33
_NORM_LR, _MAX_LOG_NORM_STEP = 0.5, 0.02
_ADAM_STEP, _ADAM_BETAS, _ADAM_EPS = 2.5, (0.9, 0.95), 1e-8


class Muon(torch.optim.Optimizer):
    """Orthogonalised updates for hidden weight matrices, and AdamW for all other parameters.

    A matrix moves by a fraction of its own norm, which a gradient step on the logarithm adjusts.
    torch's Muon takes no convolutions, and reads its hyperparameters from the host.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
        model: nn.Module,
        class_count: int,
        total_steps: int,
        epochs: float,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        (group,) = self.param_groups
        self._hidden_weights = _find_hidden_weights(model, class_count)
        # Noisy updates add up as a random walk, whose length then does not depend on total_steps.
        # Larger steps regularise, which a run of many epochs needs.
        self._matrix_step = _RELATIVE_STEP * epochs**_EPOCH_EXPONENT / total_steps**0.5
        self._adam_step = _ADAM_STEP / total_steps**0.5
        self._lr, self._momentum = (group["params"][0].new_zeros(()) for _ in range(2))

    def step(self, closure: Any = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        self.upload_hyperparameters()
        self.update_weights()
        return loss

    def upload_hyperparameters(self) -> None:
        """Copy the settings that a schedule changes to the device."""
        self._lr.fill_(self.param_groups[0]["lr"])
        self._momentum.fill_(self.param_groups[0]["momentum"])

    @torch.no_grad()
    def update_weights(self) -> None:
        """The device's part of `step`, which a CUDA graph can capture."""
        matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        other_weights: list[Tensor] = []
        for weight in self.param_groups[0]["params"]:
            if weight.grad is None:
                continue
            is_hidden = weight in self._hidden_weights
            if not self.state[weight]:
                self.state[weight] = _create_state(weight, is_hidden)
            (matrices_by_shape[weight.shape] if is_hidden else other_weights).append(weight)
        for weights in matrices_by_shape.values():
            self._update_matrices(weights)
        if other_weights:
            self._update_with_adamw(other_weights)

    def _update_matrices(self, weights: list[Any]) -> None:
        buffers, norms = (self._get_state(weights, name) for name in ("momentum_buffer", "norm"))
        matrices, gradients = _stack(weights), _stack([weight.grad for weight in weights])
        momenta = torch.addcmul(gradients, _stack(buffers), self._momentum)
        directions = orthogonalize_matrices(torch.addcmul(gradients, momenta, self._momentum))
        # The gradient for the log of the norm. It is zero in front of a normalisation layer.
        radial_gradients = (matrices * gradients).sum((1, 2), keepdim=True)
        log_steps = radial_gradients * (-_NORM_LR * self._lr)
        max_norms = torch.stack(norms).view(-1, 1, 1)
        max_norms *= log_steps.clamp_(-_MAX_LOG_NORM_STEP, _MAX_LOG_NORM_STEP).exp_()
        step_size = self._lr * (self._matrix_step / min(matrices.shape[1:]) ** 0.5)
        current_norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
        matrices *= (max_norms / current_norms).clamp_max_(1)
        matrices.addcmul_(directions, max_norms * step_size, value=-1)
        _unstack(matrices, weights)
        _unstack(momenta, buffers)
        torch._foreach_copy_(norms, list(max_norms.flatten()))

    def _update_with_adamw(self, weights: list[Any]) -> None:
        """Without bias correction: with these betas the first steps are shorter, not longer."""
        means, squares = (self._get_state(weights, name) for name in ("exp_avg", "exp_avg_sq"))
        gradients = [weight.grad.to_dense() for weight in weights]  # an embedding's may be sparse
        torch._foreach_lerp_(means, gradients, 1 - _ADAM_BETAS[0])
        torch._foreach_mul_(squares, _ADAM_BETAS[1])
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - _ADAM_BETAS[1])
        denominators = torch._foreach_sqrt(squares)
        torch._foreach_add_(denominators, _ADAM_EPS)
        updates = torch._foreach_div(means, denominators)
        torch._foreach_add_(updates, weights, alpha=self.param_groups[0]["weight_decay"])
        torch._foreach_mul_(updates, self._lr * self._adam_step)
        torch._foreach_sub_(weights, updates)

    def _get_state(self, weights: Sequence[Tensor], name: str) -> list[Tensor]:
        return [self.state[weight][name] for weight in weights]


def _find_hidden_weights(model: nn.Module, class_count: int) -> set[Tensor]:
    """The weights of convolutions and linear layers, apart from the classifier's."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    weights: list[Tensor] = [
        layer.weight for layer in layers if isinstance(layer.weight, nn.Parameter)
    ]
    classifier = [weight for weight in weights if len(weight) == class_count][-1:]
    orthogonalizable = (w for w in weights if w.ndim > 2 or min(w.shape) <= _MAX_LINEAR_RANK)
    return set(orthogonalizable) - set(classifier)


def _create_state(weight: Tensor, is_hidden: bool) -> dict[str, Tensor]:
    if not is_hidden:
        return {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
    # The lower bound is the norm under torch's default initialisation, so a zero matrix can grow.
    norm = torch.linalg.vector_norm(weight).clamp_min((len(weight) / 3) ** 0.5)
    return {"momentum_buffer": torch.zeros_like(weight), "norm": norm}


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """A stack of matrices with a row for each output. Channels-last tensors need no transpose."""
    return torch.stack([tensor.movedim(1, -1) for tensor in tensors]).flatten(2)


def _unstack(matrices: Tensor, tensors: Sequence[Tensor]) -> None:
    views = [tensor.movedim(1, -1) for tensor in tensors]
    torch._foreach_copy_(views, list(matrices.view(-1, *views[0].shape)))


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Each matrix with its larger singular values brought near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x, (linear, cubic, quintic) = matrices / (norms + 1e-12), _POLYNOMIAL
    if x.dtype == torch.float32 and has_native_bf16(x.device):
        x = x.bfloat16()
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.to(matrices.dtype)
