"""How data is to be read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phaseguard.data.arrays import check_side
from phaseguard.threat import UNIT, Bounds


@dataclass(frozen=True)
class Wanted:
    root: str | Path | None = None
    """Where named sets live."""
    bounds: Bounds = UNIT
    image_size: int | None = None
    groups: Any = None
    stream: bool | None = None
    """None streams only what does not fit in memory."""
    needs_train: bool = True

    def __post_init__(self) -> None:
        if self.image_size is not None:
            check_side([self.image_size])
