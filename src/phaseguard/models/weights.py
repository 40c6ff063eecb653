"""Putting stored weights into a model, however its keys were wrapped."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from phaseguard.errors import InputError
from phaseguard.models.normalisation import behind_normalisation, has_normalisation

_WRAPPERS = ("module.", "_orig_mod.", "model.")
"""What DataParallel, torch.compile and Lightning modules put before every key."""
_KEYS_NAMED = 5


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """`model` with these weights, behind their normalisation if they have one and it has none."""
    spellings = [dict(weights)]
    while prefix := _shared_wrapper(spellings[-1]):
        spellings.append({key.removeprefix(prefix): each for key, each in spellings[-1].items()})
    mean = spellings[-1].get("normalise.mean")
    if mean is not None and "normalise.mean" not in model.state_dict():
        model = behind_normalisation(model, len(mean))
    targets = [model, model.get_submodule("network")] if has_normalisation(model) else [model]
    target, spelt = max(
        ((target, spelt) for target in targets for spelt in spellings),
        key=lambda pair: len(pair[0].state_dict().keys() & pair[1].keys()),
    )
    _load(target, spelt)
    return model


def _shared_wrapper(weights: Mapping[str, Tensor]) -> str | None:
    shared = (each for each in _WRAPPERS if all(key.startswith(each) for key in weights))
    return next(shared, None) if weights else None


def _load(model: nn.Module, weights: dict[str, Tensor]) -> None:
    own = model.state_dict()
    reshaped = {
        key: f"{key} is {tuple(weights[key].shape)}, not {tuple(own[key].shape)}"
        for key in own
        if key in weights and not nn.parameter.is_lazy(own[key])
        if weights[key].shape != own[key].shape
    }
    fitting = {key: each for key, each in weights.items() if key not in reshaped}
    missing, unexpected = model.load_state_dict(fitting, strict=False)
    faults = {
        "Missing": [key for key in missing if key not in reshaped],
        "Not in the model": unexpected,
        "Of another shape": list(reshaped.values()),
    }
    if listed := [f"{kind}: {_some(keys)}." for kind, keys in faults.items() if keys]:
        raise InputError(f"The weights do not fit the model. {' '.join(listed)}")


def _some(keys: Sequence[str]) -> str:
    rest = len(keys) - _KEYS_NAMED
    return "; ".join(keys[:_KEYS_NAMED]) + (f"; and {rest} more" if rest > 0 else "")
