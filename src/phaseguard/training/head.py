"""Fitting a pretrained model's new last layer to its frozen features, before fine-tuning."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from phaseguard.accel import Net
from phaseguard.data import Split
from phaseguard.progress import announce

_LEAST_IMAGES, _IMAGES_A_CLASS, _ITERATIONS = 2000, 20, 100
_PRIOR_PRECISION = 100


def with_fitted_head(net: Net, train: Split, batch_size: int) -> dict[str, Tensor]:
    """The weights, with a logistic regression as the classifier.

    A random one would score chance before training, and its large gradients would wreck the
    features in the first steps.
    """
    net = replace(net.adopt(net.model), compiled=False)
    head = net.model.get_submodule("network").get_classifier()  # type: ignore[operator]
    if not isinstance(head, nn.Linear):
        announce("The model's last layer is not linear, so it starts unfitted.")
        return net.model.state_dict()
    few = train.at_most(max(_LEAST_IMAGES, _IMAGES_A_CLASS * head.out_features))
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].float())):
        for first in range(0, len(few), batch_size):
            net.logits(few[first : first + batch_size].pixels().to(head.weight.device))
    features, labels = torch.cat(seen), few.labels.to(head.weight.device)
    if features.ndim == 2:
        _fit(head, features, labels)
    return net.model.state_dict()


def _fit(head: nn.Linear, features: Tensor, labels: Tensor) -> None:
    """With a normal prior on the weights, over features that are centred and scaled."""
    mean, scale = features.mean(0) * (head.bias is not None), features.std(0).mean() + 1e-12
    standard = (features - mean) / scale
    for weight in head.parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = head.weight.square().sum() * _PRIOR_PRECISION / 2
        loss = functional.cross_entropy(head(standard), labels) + prior / len(labels)
        loss.backward()
        return loss

    optimizer.step(objective)
    with torch.no_grad():
        head.weight.div_(scale)
        if head.bias is not None:
            head.bias.sub_(head.weight @ mean)
