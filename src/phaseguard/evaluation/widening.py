"""Spending a search only on the candidates that it could break."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_USUAL_QUANTILE, _HIGH_QUANTILE, _SAFETY = 0.9, 0.98, 1.5


class Round(NamedTuple):
    attacked: Tensor
    usual_gain: float
    """What a good attempt gained."""
    reach: float
    """The distance beyond which this search is hopeless."""


def widen(
    distances: Tensor,
    credit: Tensor,
    attack: Callable[[Tensor], Tensor],
    is_open: Callable[[Tensor], Tensor],
    *,
    first_wave: int,
    reach: float = math.inf,
) -> Round:
    """Attack candidates in growing waves, closest first, while any are within reach.

    `distances` says how far each candidate is from breaking, and `attack` returns the same for
    the candidates that it was given. The reach is learnt from the difference. `credit` is what a
    candidate may be expected to gain on top, for having missed earlier searches.
    """
    waiting = distances.argsort(stable=True)
    attacked = torch.zeros_like(distances, dtype=torch.bool)
    needed = distances - credit
    gains, proven, size, usual = distances[:0], 0.0, first_wave, 0.0
    while True:
        waiting = waiting[is_open(waiting) & ~attacked[waiting]]
        wave = waiting[needed[waiting] <= reach][:size]
        if not len(wave):
            return Round(attacked, usual, reach)
        left = attack(wave)
        attacked[wave] = True
        # A search stops when it succeeds, so a success shows only the least that it can gain.
        broke = left < 0
        proven = max(proven, (needed[wave] * broke).max().item())
        gained = needed[wave] - left
        telling = ~broke & is_open(wave) & ((gained > 0) | (credit[wave] == 0))
        gains = torch.cat([gains, gained[telling]])
        if len(gains):
            ranked = gains.sort().values.tolist()
            usual, high = (ranked[int(q * len(ranked))] for q in (_USUAL_QUANTILE, _HIGH_QUANTILE))
            reach = max(_SAFETY * high, 2 * proven)
        size *= 2
