"""What a model takes and returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    channels: int
    height: int
    width: int
    classes: int
