"""One training step, for any method."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phaseguard.accel import GraphedStep, Net
from phaseguard.data import Batches
from phaseguard.errors import InputError
from phaseguard.methods import Batch, Context, Method, Part, TrainingProgress
from phaseguard.methods.parts import is_plain
from phaseguard.monitoring.signals import AttackStep, measure
from phaseguard.optim import Muon
from phaseguard.randomness import Noise, seed_globals
from phaseguard.threat import UNBOUNDED, Threat

_END_GRADIENT_INTERVAL = 4


class StepOutput(NamedTuple):
    """On the device. A CUDA graph overwrites it in the next step."""

    batch: Batch
    signal_terms: Tensor | None
    """For `Signals.from_sums`."""


class Trainer:
    """The state that a step reads and changes."""

    def __init__(
        self,
        net: Net,
        method: Method,
        batches: Batches,
        threat: Threat,
        *,
        classes: int,
        seed: int,
        class_weights: Tensor | None = None,
        cuda_graphs: bool = False,
        total_steps: int | None = None,
        measures_signals: bool = False,
    ) -> None:
        """`total_steps` replaces the method's epoch count."""
        self.net = net
        self.method = method = _with_own_parts(method)
        steps_per_epoch = batches.per_epoch * method.perturbation.replays
        total_steps = total_steps or method.epochs * steps_per_epoch
        self.clock = TrainingProgress(total_steps, steps_per_epoch)
        self.optimizer = method.make_optimizer(net.model, classes, self.clock)
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.lr = self._base_lr = rates[0]
        """The first parameter group's rate in the latest update."""
        self._group_shares = [rate / rates[0] for rate in rates]
        self._set_rates = method.schedule.bind(self.optimizer, self.clock)
        eps = net.weights[0].new_tensor(threat.eps)
        self.run = Context(
            net=net,
            optimizer=self.optimizer,
            threat=threat if method.clip else replace(threat, bounds=UNBOUNDED),
            eps=eps,
            noise=Noise(seed, eps.device, batches.ranks),
            clock=self.clock,
            batches=batches,
            classes=classes,
            parts=method.parts,
            class_weights=None if class_weights is None else class_weights.to(eps.device),
        )
        self._peak_lr = 0.0
        self.totals = eps.new_zeros(3)
        """This epoch's steps, summed loss and summed accuracy, kept on the device."""
        everyone = [member for part in method.parts for member in part.family()]
        seed_globals(eps.device, seed, "setup")
        for part in everyone:
            part.run = self.run
            part.setup()
        # Each class vouches for itself: a subclass may have added anything.
        self.cuda_graphs = cuda_graphs and all(vars(type(p)).get("capturable") for p in everyone)
        if batches.ranks.size > 1 and any(type(p).shift is not Part.shift for p in everyone):
            self.cuda_graphs = False  # a shift exchanges gradients in the middle of the step
        random = net.is_random(batches.get(0, 0)[0])
        self._shares_masks = random and method.perturbation.shares_masks
        # Under different dropout masks, the change of the logits is mostly noise.
        self._measures_signals = measures_signals and (self._shares_masks or not random)
        self.cuda_graphs &= not self._shares_masks  # a graph cannot reseed
        self.captures_update = (
            self.cuda_graphs
            and isinstance(self.optimizer, Muon)
            and batches.ranks.size == 1
            and all(map(_has_capturable_after_step, method.parts))
        )
        """Whether the graph also holds the optimiser and the `after_step` stage."""
        self.graph = (
            GraphedStep(self._run_on_device, net, self.run.noise) if self.cuda_graphs else None
        )

    def train_step(self) -> StepOutput:
        """The host sets this step's scalars and noise, and never waits for the device."""
        phase = self._advance()
        epoch, step = divmod(self.clock.step, self.clock.steps_per_epoch)
        inputs = self.run.batches.select_inputs(epoch, step // self.method.perturbation.replays)
        passes = self.net.meter.passes
        with self._apply_min_lr():
            if isinstance(self.optimizer, Muon) and self.captures_update:
                self.optimizer.upload_hyperparameters()
            output = self.graph(phase, *inputs) if self.graph else self._run_on_device(*inputs)
            self._count_other_ranks(passes)
            if not self.captures_update:
                self._update_weights(output.batch)
        self.clock.step += 1
        return output

    def _run_on_device(self, *inputs: Tensor) -> StepOutput:
        """All that a CUDA graph captures."""
        batch = self._compute_gradients(*self.run.batches.assemble_batch(*inputs))
        attack_step = _get_first_attack_step(batch) if self._measures_signals else None
        signal_terms = None if attack_step is None else measure(attack_step)
        if self.captures_update:
            self._update_weights(batch)
        return StepOutput(batch, signal_terms)

    def _update_weights(self, batch: Batch) -> None:
        gradients = [weight.grad for weight in self.net.weights if weight.grad is not None]
        self.run.ranks.average([*gradients, self.totals])
        if self.method.max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.net.weights, self.method.max_gradient_norm)
        if isinstance(self.optimizer, Muon) and self.captures_update:
            self.optimizer.update_weights()
        else:
            self.optimizer.step()
        with torch.no_grad():
            for part in self.run.parts:
                part.after_step(batch)

    def _count_other_ranks(self, since: int) -> None:
        self.net.meter.passes += (self.net.meter.passes - since) * (self.run.ranks.size - 1)

    @contextmanager
    def _apply_min_lr(self) -> Iterator[None]:
        """The schedule's own rates are restored, since some schedulers build on them."""
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        self._peak_lr = max(self._peak_lr, float(rates[0]))
        min_lr = self.run.controller_state.regularization.min_lr_ratio * self._peak_lr
        self.lr = max(float(rates[0]), min_lr)
        if self.lr <= float(rates[0]):
            yield
            return
        for group, share in zip(groups, self._group_shares, strict=True):
            group["lr"] = self.lr * share
        yield
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def restart_from(self, weights: Mapping[str, Tensor]) -> None:
        """Go on from other weights, at the same point of the schedule and without momentum."""
        for net in (self.net, self.run.reported):
            net.model.load_state_dict(weights)
        self.optimizer.state.clear()
        if self.graph:
            self.graph.discard_recordings()  # they refer to the optimiser's previous state

    def _advance(self) -> Hashable:
        """Everything that depends on the step's number, worked out on the host."""
        run, warmup = self.run, self.method.eps_warmup
        # The ranks differ, so that dropout does not repeat one mask for each share of the batch.
        stream = "step" if run.ranks.leads else f"step of rank {run.ranks.rank}"
        reseed = partial(seed_globals, run.eps.device, run.noise.seed, stream, self.clock.step)
        reseed()
        self.net.reseed = reseed if self._shares_masks else None
        run.noise.start_step(self.clock.step)
        self._set_rates()
        run.lr_factor = float(self.optimizer.param_groups[0]["lr"]) / self._base_lr
        run.eps_fraction = min(1, self.clock.progress / warmup) if warmup else 1
        run.eps_fraction *= run.controller_state.get_ramp_fraction(self.clock.progress)
        if warmup:
            run.eps.fill_(run.threat.eps * run.eps_fraction)
        return tuple(part.advance() for part in run.parts)

    def _compute_gradients(self, images: Tensor, labels: Tensor, indices: Tensor) -> Batch:
        method, parts = self.method, self.run.parts
        batch = Batch(self.net, images, labels, indices, targets=labels, adversarial=images)
        for part in parts:
            part.transform(batch)
        adversarial = method.perturbation.perturb(batch)
        # The images are a constant of the loss, however a user's attack computed them.
        batch.adversarial = adversarial if adversarial.is_leaf else adversarial.detach()
        if batch.first_step and batch.first_step[1] is None:
            # Compiled or captured code would need a second variant, which may round otherwise.
            is_eager = not (self.net.compiled or self.cuda_graphs)
            is_due = self.clock.step % _END_GRADIENT_INTERVAL == 0
            batch.keep_end_gradient = self._measures_signals and is_eager and is_due
        for part in parts:
            part.shift(batch)
        terms = [term.loss(batch) for term in method.losses]
        loss = sum(terms[1:], terms[0])
        if loss.numel() != 1:
            raise InputError(f"Loss terms must return scalars, not shape {tuple(loss.shape)}.")
        for weight in self.net.weights:
            weight.grad = None
        loss.backward()
        with torch.no_grad():
            for part in reversed(parts):
                part.restore(batch)
            self._count(batch, loss.reshape(()))
        return batch

    def _count(self, batch: Batch, loss: Tensor) -> None:
        logits = batch.logits_if_computed()
        hits = 0 * loss if logits is None else (logits.argmax(1) == batch.labels).float().mean()
        self.totals += torch.stack([torch.ones_like(loss), loss, hits])

    def end_epoch(self) -> None:
        self.totals.zero_()
        seed_globals(self.run.eps.device, self.run.noise.seed, "epoch", self.clock.epoch)
        passes = self.net.meter.passes
        for part in self.run.parts:
            part.after_epoch()
        self._count_other_ranks(passes)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.clock.step,
            "passes": self.net.meter.passes,
            "totals": self.totals,
            "peak_lr": self._peak_lr,
            "model": self.net.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "groups": [
                {key: value for key, value in group.items() if key != "params" and is_plain(value)}
                for group in self.optimizer.param_groups
            ],
            "parts": [part.state_dict() for part in self.run.parts],
            "progress": self.clock.state_dict(),
            "controller": asdict(self.run.controller_state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clock.load_state_dict(state.get("progress", self.clock.state_dict()))
        vars(self.run.controller_state).update(state.get("controller", {}))
        self.clock.step = state["step"] - 1
        self._set_rates()  # brings a scheduler to where it stood
        self.clock.step, self.net.meter.passes = state["step"], state["passes"]
        self.totals.copy_(state["totals"])
        self._peak_lr = state["peak_lr"]
        self.net.model.load_state_dict(state["model"])
        groups = self.optimizer.param_groups
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        self.optimizer.param_groups = groups  # a scheduler may hold on to these
        for group, saved in zip(groups, state["groups"], strict=True):
            group.update(saved)
        # Fused optimisers walk raw memory, so their state needs the weights' layout again.
        for weight, slots in self.optimizer.state.items():
            for name, value in slots.items():
                if isinstance(value, Tensor) and value.shape == weight.shape and value.ndim > 1:
                    slots[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        for part, saved in zip(self.run.parts, state["parts"], strict=True):
            part.load_state_dict(saved)


def _has_capturable_after_step(part: Part) -> bool:
    is_overridden = type(part).after_step is not Part.after_step
    return not is_overridden or bool(vars(type(part)).get("after_step_capturable"))


def _get_first_attack_step(batch: Batch) -> AttackStep | None:
    if batch.first_step is None:
        return None
    end, logits, gradient = batch.first_step
    if logits is None:  # a single step ends where the training forward begins
        logits = vars(batch).get("logits")
        gradient = None if batch.watched is None else batch.watched.grad
    assert batch.start is not None and batch.start_logits is not None
    assert batch.start_gradient is not None
    start = batch.start, batch.start_logits, batch.start_gradient
    return None if logits is None else AttackStep(batch.targets, *start, end, logits, gradient)


def _with_own_parts(method: Method) -> Method:
    """Parts gather state, and the caller's method must stay fit for another run."""
    parts = copy.deepcopy((method.perturbation, method.losses, method.hooks))
    return method.replace(perturbation=parts[0], losses=parts[1], hooks=parts[2])
