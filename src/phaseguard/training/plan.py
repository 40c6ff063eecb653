"""Everything that a run needs, read and checked before any long work."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phaseguard.accel import pick_device
from phaseguard.auto.networks import get_default_network
from phaseguard.data import Source, Splits, load_source
from phaseguard.data.named import NAMED_SETS
from phaseguard.errors import InputError
from phaseguard.memory import if_out_of_memory
from phaseguard.methods import CrossEntropy, Distillation, Method, Task
from phaseguard.models import Shape, copy_model, load_weights, pretrained_config
from phaseguard.randomness import private_randomness
from phaseguard.ranks import ALONE, Ranks, join_ranks
from phaseguard.runs import describe, describe_model, digest, hash_split
from phaseguard.threat import Threat, format_eps
from phaseguard.training.config import TrainConfig
from phaseguard.training.start import check_fit, given_teacher, initial_model, may_normalise
from phaseguard.validated import Count, validated

MUON_REVISION_KEY = "muon_revision"
INPUTS = ("model", "data", "val", "test")
_GIVEN_TO_TEACHERS = ("protocol", "optimizer", "lr", "momentum", "max_gradient_norm", "eps_warmup")
_CHANGE_WHAT_IS_KEPT = ("monitor", "probe_size", "stop_on_collapse", "keep_epochs", "keep_every")
_SHARED_WITH_TEACHERS = ("epochs", "batch_size", "augmentation", "normalise")


@validated
class TimePlan:
    """What `train_minutes` resolved to on the machine that began the run."""

    batch_size: Count
    epochs: Count
    total_steps: Count
    compile: bool


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    threat: Threat
    method: Method
    splits: Splits
    model: nn.Module
    """The initial weights, on the CPU. Never trained itself."""
    shape: Shape
    device: torch.device
    task: Task
    origins: dict[str, str | None]
    """The model's name, and each given data set's name or path. None for Python objects."""
    ranks: Ranks = ALONE
    has_new_head: bool = False
    shared_by: int = 1
    """How many runs this process will train, which share the cost of compiling."""
    home: Path | None = None
    """Where the run folder will lie, if it is trained elsewhere."""
    has_auto_model: bool = False
    time_plan: TimePlan | None = None
    fixed_identity: dict[str, Any] | None = None
    """That of the request, once choices that depend on the machine have been applied."""

    def folder_name(self, digits: int = 8) -> str:
        name = re.sub(r"[^\w-]", "_", self.method.name)[:40]
        return f"{name}-{digest(self.identity)[:digits]}"

    def sample(self) -> Tensor:
        return self.splits.train[:2].pixels().to(self.device)

    def class_weights(self) -> Tensor | None:
        """Scaled so that a training image's weight is 1 on average."""
        if (given := self.config.class_weights) is None:
            return None
        if not any(isinstance(term, CrossEntropy) for term in self.method.losses):
            raise InputError("class_weights applies to cross-entropy, which this method lacks.")
        counts = self.splits.train.labels.bincount(minlength=self.shape.classes)
        weights = (counts > 0) / counts.clamp_min(1) if given == "balanced" else torch.tensor(given)
        if len(weights) != len(counts) or weights.min() < 0 or not (weights * counts).any():
            raise InputError(
                f"class_weights must be 'balanced', or a weight of 0 or more for each of the "
                f"{len(counts)} classes, not {given}."
            )
        return weights * counts.sum() / (weights * counts).sum()

    def with_weights(self, weights: Mapping[str, Tensor]) -> nn.Module:
        return load_weights(copy_model(self.model), weights).to(self.device).eval()

    def with_model(self, name: str) -> "Plan":
        """The same run with another of the networks that `model="auto"` stands for."""
        if name == self.origins["model"]:
            return self
        model, _ = _build_initial_model(
            name,
            self.shape,
            self.splits,
            self.config,
            self.method.normalise,
            self.device,
            self.ranks,
        )
        origins = self.origins | {"model": name}
        return replace(self, model=model, origins=origins, fixed_identity=self.identity)

    def with_time_plan(self, time_plan: TimePlan) -> "Plan":
        method = self.method.replace(epochs=time_plan.epochs, batch_size=time_plan.batch_size)
        return replace(self, method=method, time_plan=time_plan, fixed_identity=self.identity)

    def for_teacher(self, recipe: str) -> "Plan":
        """The same model, data and length of training, under another recipe."""
        config = TrainConfig(
            eps=self.threat.eps,
            method=recipe,
            **{name: getattr(self.config, name) for name in _GIVEN_TO_TEACHERS},
            **{name: getattr(self.method, name) for name in _SHARED_WITH_TEACHERS},
        )
        # A teacher is picked by the default rule, and keeps no more than its two checkpoints.
        usual = {name: getattr(config, name) for name in (*_CHANGE_WHAT_IS_KEPT, "tensorboard")}
        method = config.resolve_method(self.task)
        return replace(
            self, method=method, config=replace(self.config, **usual), fixed_identity=None
        )

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the result, apart from the hardware and the libraries."""
        if self.fixed_identity is not None:
            return self.fixed_identity
        given = self.config.given() | {"fine_tune": self.task.fine_tunes}
        optional = [*_CHANGE_WHAT_IS_KEPT, "class_weights", "train_minutes"]
        optional += ["fine_tune"] * self.task.fine_tunes
        optional += ["mean", "std", "classes"] * self.has_auto_model
        optional += ["batch_size"] * ("train_minutes" in given)
        if self.method.optimizer == "muon":
            given[MUON_REVISION_KEY] = 2
            optional.append(MUON_REVISION_KEY)
        return {
            "threat": describe(asdict(self.threat)),
            "seed": self.config.seed,
            "precision": self.config.precision,
            "method": describe(self.method),
            "model": "auto" if self.has_auto_model else describe_model(self.model),
            "data": {name: hash_split(split) for name, split in self.splits.by_name().items()},
        } | {name: describe(given[name]) for name in optional if name in given}

    def settings(self) -> dict[str, Any]:
        """The call that asked for this run. None stands for a Python object."""
        given = self.config.given() | {"eps": format_eps(self.threat.eps)}
        if not isinstance(given.get("groups", ""), str):
            given["groups"] = None  # they may be patients' numbers, and folders get shared
        plain = {name: _as_json(value) for name, value in given.items()}
        return (
            self.origins | plain | ({"device": str(given["device"])} if "device" in given else {})
        )

    def record(self) -> dict[str, Any]:
        """What the run folder says of the run."""
        libraries = ("phaseguard", "torch", "torchvision", "timm", "numpy")
        return {
            "identity": self.identity,
            "origins": self.origins,
            "settings": self.settings(),
            "shape": asdict(self.shape),
            "image_size": self.config.image_size,
            "class_names": self.splits.class_names,
            "split_sizes": {name: len(split) for name, split in self.splits.by_name().items()},
            # A source tree that is not installed has no version.
            "versions": {"python": platform.python_version()}
            | {name: d.version for name in libraries for d in list(distributions(name=name))[:1]},
        } | ({"time_plan": asdict(self.time_plan)} if self.time_plan else {})


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=os.fspath))
    except (TypeError, ValueError):
        return None


def make_plan(
    model: Any,
    data: Any,
    val: Any,
    test: Any,
    config: TrainConfig,
    read: Callable[..., Source] = load_source,
) -> Plan:
    """`read` may be a `load_source` that remembers, so that many runs read their data once."""
    threat, device = config.threat(), pick_device(config.device)
    ranks = join_ranks(device)
    config.resolve_method(Task(threat))  # a misspelt name should not wait for a download
    has_auto_model = isinstance(model, str) and model == "auto"
    if has_auto_model and config.weights is not None:
        raise InputError("weights need their architecture: give model (--model) as well.")
    published = pretrained_config(model)
    if published and config.image_size is None:
        config = replace(config, image_size=published.input_size[-1])
    source = read(
        data,
        val=val,
        test=test,
        root=config.data_root,
        bounds=threat.bounds,
        image_size=config.image_size,
        groups=config.groups,
        stream=config.stream,
    )
    threat.check_budget(source.train.image_shape)
    origins = {"model": model if isinstance(model, str) else None, "data": _origin(data)}
    origins |= {
        role: _origin(each) for role, each in (("val", val), ("test", test)) if each is not None
    }
    data_name = origins["data"] if origins["data"] in NAMED_SETS else None
    trained = bool(published) or config.weights is not None
    fine_tunes = trained if config.fine_tune is None else config.fine_tune
    task = Task(threat, data_name, origins["model"], source.augmentation, fine_tunes)
    method = config.resolve_method(task)
    normalise = may_normalise(model, config) and method.normalise
    splits = source.splits(
        train_size=config.train_size,
        val_size=config.val_size,
        usual_val_size=method.val_size,
        test_size=config.test_size,
        classes=config.classes,
    )
    if max(config.keep_epochs, default=0) > method.epochs:
        raise InputError(f"keep_epochs goes past the run's {method.epochs} epochs.")
    shape = Shape(*splits.train.image_shape, len(splits.class_names))
    if has_auto_model:
        model = origins["model"] = get_default_network(shape, device.type)
    initial, new_head = _build_initial_model(model, shape, splits, config, normalise, device, ranks)
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in initial.modules())
    task = replace(task, batch_norm=has_batch_norm)
    with _model_build_context(device, config.seed):
        method = config.resolve_method(task).replace(normalise=normalise)
        method = method.with_teachers(lambda term: given_teacher(term, initial, splits, device))
    terms = [term for term in method.losses if isinstance(term, Distillation)]
    if config.train_minutes and any(term.teacher is None for term in terms):
        raise InputError("train_minutes does not cover training a teacher. Give epochs instead.")
    if method.batch_size == 1 and any(isinstance(m, nn.BatchNorm1d) for m in initial.modules()):
        raise InputError("This model's BatchNorm needs a batch_size of at least 2.")
    plan = Plan(config, threat, method, splits, initial, shape, device, task, origins, ranks)
    plan = replace(plan, has_new_head=new_head, has_auto_model=has_auto_model)
    plan.class_weights()  # refused now, if at all
    if ranks.size > 1 and ranks.from_leader(lambda: plan.identity) != plan.identity:
        raise InputError("Under torchrun, every rank must ask for the same run on the same data.")
    return plan


@contextmanager
def _model_build_context(device: torch.device, seed: int) -> Iterator[None]:
    with (
        if_out_of_memory("Choose a smaller model, or lower image_size (--image-size)."),
        torch.inference_mode(False),
        private_randomness(device, seed, "weights"),
    ):
        yield


def _build_initial_model(
    model: Any,
    shape: Shape,
    splits: Splits,
    config: TrainConfig,
    normalise: bool,
    device: torch.device,
    ranks: Ranks,
) -> tuple[nn.Module, bool]:
    with _model_build_context(device, config.seed):
        initial, has_new_head = initial_model(model, shape, splits, config, normalise)
        check_fit(initial, splits, device)
        if ranks.size > 1:  # each rank built a module of its own
            initial.load_state_dict(ranks.from_leader(initial.state_dict))
    return initial, has_new_head


def plan_of(settings: dict[str, Any], read: Callable[..., Source] = load_source) -> Plan:
    """From the keywords of `train`, with `model` and `data` among them."""
    rest: dict[str, Any] = {"model": "auto", **settings}
    model, data, val, test = (rest.pop(name, None) for name in INPUTS)
    return make_plan(model, data, val, test, TrainConfig(**rest), read)


def _origin(data: Any) -> str | None:
    if isinstance(data, str) and data in NAMED_SETS:
        return data
    return str(Path(data).expanduser().resolve()) if isinstance(data, str | Path) else None
