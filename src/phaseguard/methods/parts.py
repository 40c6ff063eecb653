"""What a method is made of, and the records that its parts share."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from phaseguard.accel import Net
from phaseguard.data import Batches
from phaseguard.errors import InputError
from phaseguard.methods.control import ControllerState
from phaseguard.methods.progress import TrainingProgress
from phaseguard.randomness import Noise
from phaseguard.ranks import Ranks
from phaseguard.threat import Threat


@dataclass
class Context:
    """The run, as its parts see it."""

    net: Net
    optimizer: torch.optim.Optimizer
    threat: Threat
    eps: Tensor
    """This step's budget, after warm-up."""
    noise: Noise
    clock: TrainingProgress
    batches: Batches
    classes: int
    parts: tuple["Part", ...]
    class_weights: Tensor | None = None
    """Scaled so that a training image's weight is 1 on average."""
    lr_factor: float = 1.0
    """This step's learning rate over the method's."""
    eps_fraction: float = 1.0
    """The fraction of the threat's eps that a warm-up has reached."""
    controller_state: ControllerState = field(default_factory=ControllerState)
    """Constant for a method without a controller."""
    reported: Net = field(init=False)
    """The weights that are validated and kept. Averaging puts its own here."""

    def __post_init__(self) -> None:
        self.reported = self.net

    @property
    def ranks(self) -> Ranks:
        """Under torchrun, a part averages or gathers its own statistics through this."""
        return self.batches.ranks

    def scalar(self, value: float = 0.0) -> Tensor:
        """A number on the device: update it in place, and a CUDA graph sees the change."""
        return torch.full_like(self.eps, value)

    def find[P: "Part"](self, kind: type[P], needed_by: object) -> P:
        for part in self.parts:
            if isinstance(part, kind):
                return part
        raise InputError(f"{type(needed_by).__name__} needs a {kind.__name__} part in its method.")


@dataclass
class Batch:
    """One step's record. Each stage adds to it."""

    net: Net
    images: Tensor
    labels: Tensor
    indices: Tensor
    """Each example's place in the training split."""
    targets: Tensor
    """The labels, or rows of probabilities once a transform has mixed them."""
    adversarial: Tensor
    """What the perturbation returned."""
    start: Tensor | None = None
    """Where the attack began; `start_gradient` and `start_logits` are what it saw there."""
    start_gradient: Tensor | None = None
    start_logits: Tensor | None = None
    first_step: tuple[Tensor, Tensor | None, Tensor | None] | None = None
    """For the monitor: where the attack's first step ended, and any logits and gradient there."""
    keep_end_gradient: bool = False
    """Whether the backward pass goes on to `watched`, a copy of the adversarial images."""
    watched: Tensor | None = None

    @cached_property
    def logits(self) -> Tensor:
        """The training forward on the adversarial images, run once for all loss terms."""
        if self.keep_end_gradient and not self.adversarial.requires_grad:
            self.watched = self.adversarial.detach().requires_grad_()
        return self.net.forward(self.adversarial if self.watched is None else self.watched)

    @cached_property
    def clean_logits(self) -> Tensor:
        """The training forward on the clean images, run only if a loss term asks."""
        return self.logits if self.adversarial is self.images else self.net.forward(self.images)

    @cached_property
    def reference_logits(self) -> Tensor:
        """The clean images' logits in eval mode and without a gradient, for attacks to use."""
        return self.net.logits(self.images)

    def logits_if_computed(self) -> Tensor | None:
        return vars(self).get("logits", vars(self).get("clean_logits"))


class Part:
    """A piece of a method. Override the stages that you need; they run in the order below.

    Each run works on its own copy. Attributes that hold tensors, numbers, modules or other
    parts are saved and restored with the run, as are lists and dicts of tensors and numbers.
    """

    capturable: ClassVar[bool] = False
    """Set it if the stages from `transform` to `restore` run the same kernels on every step of a
    phase, never wait for the GPU and update state only in place. CUDA graphs need that."""
    after_step_capturable: ClassVar[bool] = False
    """Set it if the same holds for `after_step`, so that the weight update can be captured too."""

    run: Context

    def setup(self) -> None:
        """Create state. `self.run` is there from now on."""

    def advance(self) -> Hashable:
        """Before each step: follow `self.run.clock`. Return the phase, if the step has several."""
        return None

    def transform(self, batch: Batch) -> None:
        """Change `batch.images` and `batch.targets` before the attack."""

    def shift(self, batch: Batch) -> None:
        """Move the weights after the attack, for the loss alone."""

    def restore(self, batch: Batch) -> None:
        """Undo `shift`, after the backward pass and before the update."""

    def after_step(self, batch: Batch) -> None:
        """Run after the weight update."""

    def after_epoch(self) -> None:
        """Run before the epoch's validation."""

    def cost(self) -> float:
        """Passes per image that this part adds. Only an estimate: the run counts the real ones."""
        return 0

    def family(self) -> Iterator["Part"]:
        """This part and the parts that it holds."""
        yield self
        for value in vars(self).values():
            if isinstance(value, Part):
                yield from value.family()

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, value in vars(self).items():
            if isinstance(value, Net):
                state[name] = value.model.state_dict()
            elif isinstance(value, nn.Module | Part):
                state[name] = value.state_dict()
            elif is_plain(value):
                state[name] = value
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            held = getattr(self, name, None)
            if isinstance(held, Net):
                held.model.load_state_dict(saved)
            elif isinstance(held, nn.Module | Part):
                held.load_state_dict(saved)
            else:
                setattr(self, name, _restored(held, saved, self.run.eps.device))


def is_plain(value: object) -> bool:
    """Whether a value can be saved with the run as it is."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, Tensor | int | float | str | None)


def _restored(held: Any, saved: Any, device: torch.device) -> Any:
    """`saved` on the device, written into the tensors of `held` so that aliases stay whole."""
    if isinstance(saved, Tensor):
        if isinstance(held, Tensor) and (held.shape, held.dtype) == (saved.shape, saved.dtype):
            held.detach().copy_(saved)
            return held
        return saved.to(device)
    if isinstance(saved, dict):
        held = held if isinstance(held, dict) else {}
        held.update({key: _restored(held.get(key), item, device) for key, item in saved.items()})
        return held
    if isinstance(saved, list | tuple):
        same = isinstance(held, list | tuple) and len(held) == len(saved)
        pairs = zip(held if same else [None] * len(saved), saved, strict=True)
        return type(saved)(_restored(old, new, device) for old, new in pairs)
    return saved


class Perturbation(Part):
    """Makes the images that are trained on. A method has exactly one."""

    replays: int = 1
    """How many steps in a row use each batch."""
    shares_masks: ClassVar[bool] = False
    """Whether the attack and the loss see the same dropout masks."""

    def perturb(self, batch: Batch) -> Tensor:
        raise NotImplementedError


class LossTerm(Part):
    """One term of the training loss. The terms are summed."""

    def loss(self, batch: Batch) -> Tensor:
        """A scalar."""
        raise NotImplementedError

    def attack_term(self, batch: Batch, logits: Tensor) -> Tensor | None:
        """What the attack should maximise besides its own objective, summed over the batch."""
        return None
