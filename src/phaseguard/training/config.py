"""Every setting of a run, and how those that a user gives change the method."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from phaseguard.errors import InputError
from phaseguard.methods import Method, Part, Schedule, Task, build_recipe, under_protocol
from phaseguard.methods.catalogue import make_part, make_schedule
from phaseguard.methods.method import Selection
from phaseguard.methods.perturbations import Mode
from phaseguard.plugins import call_offering, import_callable, open_parameters
from phaseguard.threat import UNIT, Bounds, Threat
from phaseguard.validated import Count, NonNegative, Numbers, Positive, Share, validated

ATTACK_SETTINGS = {
    "steps": "steps",
    "step_size": "step_size",
    "start_radius": "start_radius",
    "attack_mode": "mode",
}


@validated
class TrainConfig:
    """None leaves a setting to the method or the data."""

    eps: Any
    norm: Any = "linf"
    bounds: Bounds | None = UNIT
    seed: Annotated[int, pydantic.Field(ge=0)] = 0

    weights: Path | Mapping[str, Any] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    fine_tune: bool | None = None

    method: Any = "auto"
    parts: tuple[Any, ...] = ()
    protocol: Any = None
    epochs: Count | None = None
    train_minutes: Positive | None = None
    batch_size: Count | None = None
    optimizer: Any = None
    lr: Positive | None = None
    momentum: Share | None = None
    weight_decay: NonNegative | None = None
    max_gradient_norm: Positive | None = None
    schedule: Any = None
    eps_warmup: Share | None = None
    augmentation: str | None = None
    normalise: bool | None = None
    clip: bool | None = None
    select_by: Selection | None = None
    class_weights: Literal["balanced"] | Numbers | None = None

    steps: Count | None = None
    step_size: Positive | tuple[Positive, ...] | None = None
    start_radius: NonNegative | None = None
    attack_mode: Mode | None = None

    monitor: bool = True
    probe_size: Count | None = None
    stop_on_collapse: bool = False
    keep_epochs: tuple[Annotated[int, pydantic.Field(ge=1)], ...] = ()
    keep_every: Count | None = None
    include_images: bool = False
    tensorboard: bool = False

    data_root: Path | None = None
    image_size: Count | None = None
    classes: Count | None = None
    groups: Any = None
    stream: bool | None = None
    train_size: Annotated[int, pydantic.Field(ge=2)] | None = None
    val_size: Count | None = None
    test_size: Count | None = None

    device: Any = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        for name in ("epochs", "keep_epochs"):
            if self.train_minutes is not None and getattr(self, name):
                raise InputError(f"train_minutes sets the epoch count, so omit {name}.")

    def threat(self) -> Threat:
        return Threat.parse(self.eps, self.norm, self.bounds)

    def keeps(self, epoch: int) -> bool:
        """Whether the weights at the end of this epoch stay in the run folder."""
        return epoch in self.keep_epochs or bool(self.keep_every and epoch % self.keep_every == 0)

    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {
            name: value
            for name, value in vars(self).items()
            # An array has no single answer to !=.
            if (value is not None if defaults[name] is None else value != defaults[name])
        }

    def resolve_method(self, task: Task) -> Method:
        """The named or given method, with this config's parts and settings laid over it."""
        method = _base_method(self.method, task)
        has_controller = method.has_controller
        method = method.adding(*(p if isinstance(p, Part) else make_part(p) for p in self.parts))
        if has_controller and not method.has_controller:
            raise InputError(
                f"{method.name} chooses its own attack. To use yours, name a method such as pgd."
            )
        if method.has_controller and not self.monitor:
            raise InputError(f"The method {method.name!r} requires monitor=True.")
        if self.protocol is not None:
            method = under_protocol(method, self.protocol, task)
        names = {field.name for field in dataclasses.fields(Method)} & set(vars(self)) - {
            "val_size"
        }
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if "schedule" in given and not isinstance(self.schedule, Schedule):
            given["schedule"] = make_schedule(self.schedule)
        if self.class_weights is not None and method.select_by == "robust":
            given.setdefault("select_by", "balanced")
        given.setdefault("augmentation", method.augmentation or task.augmentation)
        method = self._with_attack_settings(method.replace(**given))
        for name in {"lr", "momentum", "weight_decay"} & set(given):
            if name not in open_parameters(method.optimizer_factory()):
                raise InputError(f"{name} was given, but the optimizer has no use for it.")
        return method

    def _with_attack_settings(self, method: Method) -> Method:
        attack: Any = method.perturbation
        changes = {}
        for setting, name in ATTACK_SETTINGS.items():
            if (value := getattr(self, setting)) is not None:
                if not (dataclasses.is_dataclass(attack) and hasattr(attack, name)):
                    raise InputError(
                        f"{setting} does not apply to the method {method.name!r}. Try pgd."
                    )
                changes[name] = value
        return method.adding(dataclasses.replace(attack, **changes)) if changes else method


def _base_method(method: Any, task: Task) -> Method:
    if isinstance(method, str) and ":" not in method:
        return build_recipe(method, task)
    factory = import_callable(method) if isinstance(method, str) else method
    built = call_offering(factory, task=task) if callable(factory) else factory
    if not isinstance(built, Method):
        raise InputError(f"A method must be a name or a Method, not {type(built).__name__}.")
    return built
