"""One contestant of step_time.py, in a process of its own.

It reads a line for each round and answers with a line of JSON. The peers run in another
environment, from which only Phaseguard's model definitions are imported.
"""

import json
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout

import torch
from torch import Tensor, nn
from torch.nn import functional

from phaseguard.models import Shape, build_model

EPS, LR, MOMENTUM, WEIGHT_DECAY, CLASSES = 8 / 255, 0.01, 0.9, 5e-4, 10

Round = Callable[[], None]
"""Trains once on every batch of the data."""


def batches(job: Namespace, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for rows in torch.randperm(len(x), device=x.device).split(job.batch_size):
        images = x[rows].to(job.device)
        yield (
            images.to(memory_format=torch.channels_last) if job.tuned else images,
            y[rows].to(job.device),
        )


class InBf16(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.model(x).float()


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=WEIGHT_DECAY)


def loop_around(
    attack: Callable[[Tensor, Tensor], Tensor],
    job: Namespace,
    model: nn.Module,
    x: Tensor,
    y: Tensor,
) -> Round:
    optimizer = sgd(model)

    def one_round() -> None:
        for images, labels in batches(job, x, y):
            adversarial = attack(images, labels)
            optimizer.zero_grad()
            functional.cross_entropy(model.train()(adversarial), labels).backward()
            optimizer.step()

    return one_round


def plain_attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    steps: int,
    step_size: float = 0.25,
) -> Tensor:
    point = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp(0, 1)
    for _ in range(steps):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(point), labels), point)
        point = point.detach() + step_size * eps * gradient.sign()
        point = (images + (point - images).clamp(-eps, eps)).clamp(0, 1)
    return point


def plain(job: Namespace, model: nn.Module, x: Tensor, y: Tensor) -> Round:
    def attack(images: Tensor, labels: Tensor) -> Tensor:
        model.train(job.attack_mode == "train")
        return plain_attack(model, images, labels, EPS, job.steps, job.step_size)

    return loop_around(attack, job, model, x, y)


def torchattacks(job: Namespace, model: nn.Module, x: Tensor, y: Tensor) -> Round:
    from torchattacks import PGD

    attack = PGD(model, eps=EPS, alpha=job.step_size * EPS, steps=job.steps, random_start=True)
    attack.set_model_training_mode(*[job.attack_mode == "train"] * 3)
    return loop_around(attack, job, model, x, y)


def art(job: Namespace, model: nn.Module, x: Tensor, y: Tensor) -> Round:
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model,
        nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        CLASSES,
        optimizer=sgd(model),
        clip_values=(0, 1),
        device_type="cpu" if job.device == "cpu" else "gpu",
    )
    trainer = AdversarialTrainerMadryPGD(
        classifier, 1, job.batch_size, EPS, job.step_size * EPS, job.steps, num_random_init=1
    )
    # ART would otherwise attack in pieces of 32 images.
    trainer.attack.set_params(batch_size=job.batch_size, verbose=False)
    images, labels = x.numpy(), functional.one_hot(y, CLASSES).float().numpy()
    return lambda: trainer.fit(images, labels)


def phaseguard(job: Namespace, model: nn.Module, x: Tensor, y: Tensor) -> Round:
    from phaseguard.accel import tuned_process
    from phaseguard.training.config import TrainConfig
    from phaseguard.training.plan import make_plan
    from phaseguard.training.session import make_trainer

    config = TrainConfig(
        eps=EPS,
        method="pgd",
        steps=job.steps,
        step_size=job.step_size,
        attack_mode=job.attack_mode,
        epochs=job.rounds + job.warm_up + 1,
        batch_size=job.batch_size,
        lr=LR,
        schedule="constant",
        normalise=False,
        classes=CLASSES,
        device=job.device,
        compile=True,
    )
    plan = make_plan(job.model, (x, y), (x, y), (x, y), config)
    job.cleanup.enter_context(tuned_process(plan.device))
    trainer = make_trainer(plan)

    def one_round() -> None:
        for _ in range(trainer.clock.steps_per_epoch):
            trainer.train_step()

    return one_round


CONTESTANTS = {"phaseguard": phaseguard, "plain": plain, "torchattacks": torchattacks, "art": art}


def timed(work: Round, device: str) -> float:
    began = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def shares(one_round: Round) -> dict[str, float]:
    """Of a round's time on a CPU: the library's convolutions, and compiled kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        one_round()
    spent = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    kinds = {
        "convolutions": ("aten::convolution_backward", "aten::mkldnn_convolution"),
        "compiled": ("## Call CompiledFxGraph",),
    }
    return {
        kind: sum(each for key, each in spent.items() if key.startswith(names))
        / sum(spent.values())
        for kind, names in kinds.items()
    }


def peak_megabytes(device: str) -> float:
    if device != "cpu":
        return torch.cuda.max_memory_reserved() / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main() -> None:
    job, answers = Namespace(**json.loads(sys.argv[1])), sys.stdout
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    x = torch.rand(job.batches * job.batch_size, *job.image_shape)
    y = torch.arange(len(x)) % CLASSES
    model = build_model(job.model, Shape(*job.image_shape, CLASSES)).network.to(job.device)
    if job.tuned:
        model, x, y = InBf16(model), x.to(job.device), y.to(job.device)
    with ExitStack() as job.cleanup, redirect_stdout(sys.stderr):
        began = time.perf_counter()
        one_round = CONTESTANTS[job.contestant](job, model, x, y)
        for _ in range(job.warm_up):
            timed(one_round, job.device)
        print(json.dumps({"setup": time.perf_counter() - began}), file=answers, flush=True)
        for line in sys.stdin:
            if line.strip() == "profile":
                answer = shares(one_round)
            else:
                answer = {"step": timed(one_round, job.device) / job.batches}
                answer["megabytes"] = peak_megabytes(job.device)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
