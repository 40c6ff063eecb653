"""Dataclasses that check their fields when built and report mistakes as `InputError`."""

import dataclasses
import functools
from typing import Annotated, Any, dataclass_transform

import pydantic

from phaseguard.errors import InputError, unknown

Count = Annotated[int, pydantic.Field(ge=1)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip("()[] ").replace(",", " ").split()
    value = value.flatten().tolist() if hasattr(value, "flatten") else value
    return [value] if isinstance(value, int | float) else value


Numbers = Annotated[
    tuple[Annotated[float, pydantic.Field(allow_inf_nan=False)], ...],
    pydantic.BeforeValidator(_listed),
]
"""One number, a list or an array of them, or text such as `0.5,0.4,0.4`."""

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True)


@dataclass_transform(kw_only_default=True)
def validated[T](cls: type[T]) -> type[T]:
    """Make `cls` a keyword-only dataclass whose annotations are enforced."""
    built: Any = pydantic.dataclasses.dataclass(cls, config=_CONFIG, kw_only=True)
    names = [field.name for field in dataclasses.fields(built)]
    validate = built.__init__

    @functools.wraps(validate)
    def init(self: T, **values: Any) -> None:
        for name in values:
            if name not in names:
                raise unknown("setting", name, names)
        try:
            validate(self, **values)
        except pydantic.ValidationError as error:
            raise _explain(error) from None

    built.__init__ = init
    return built


def _explain(error: pydantic.ValidationError) -> InputError:
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    name = problem["loc"][0]
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return InputError(f"The setting {name!r} is required.")
    return InputError(f"{name} = {problem['input']!r} is not valid. {problem['msg']}.")
