"""Every combination of some settings' values."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from phaseguard.errors import InputError
from phaseguard.runs import describe, digest

MAX_RUNS = 10_000


def expand(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Seeds vary fastest. The other settings vary in the order given, the last one fastest."""
    if not isinstance(grid, Mapping) or not grid:
        raise InputError('A sweep needs a grid, such as {"eps": [0.1, 0.2], "seed": [0, 1]}.')
    axes = {}
    for name, values in sorted(grid.items(), key=lambda pair: pair[0] == "seed"):
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"The grid must give {name} a list of values, not {values!r}.")
        axes[name] = [_plain(value) for value in itertools.islice(values, MAX_RUNS + 1)]
        if not axes[name]:
            raise InputError(f"The grid gives {name} no values.")
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"A sweep can have at most {MAX_RUNS:,} runs. Split the grid.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _plain(value: Any) -> Any:
    """NumPy's and torch's scalars as Python's."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def label(value: Any) -> str | int | float:
    """A setting as one cell of a table."""
    if isinstance(value, str | int | float):
        return value
    described = describe(value)
    if isinstance(value, Mapping | list | tuple | None) and len(str(described)) <= 80:
        return str(described)
    if isinstance(described, str):
        return described
    return f"{getattr(value, 'name', type(value).__name__)} {digest(described)[:6]}"
