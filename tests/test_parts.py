"""Each part against its definition, written out again in float64 on a tiny model.

A step is compared through the weights that it produces, so the direction of every KL and whatever
is detached are checked along with the value.
"""

import math

import numpy as np
import pytest
import torch
from helpers import Lambda, blobs, plain_method, tiny_cnn, trainer_for
from torch import nn
from torch.testing import assert_close

from phaseguard import InputError
from phaseguard import methods as m
from phaseguard.randomness import Noise
from phaseguard.threat import Threat

EPS, LR = 0.1, 0.1
DATA = torch.rand(8, 1, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3
CLEAN_CE = (m.CrossEntropy(on="clean"),)


def mlp(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    for weight in model.parameters():
        nn.init.normal_(weight)
    return model


def weights_of(model):
    return [weight.detach().clone().requires_grad_() for weight in model.parameters()]


def logits(w, x):
    return torch.tanh(x.flatten(1) @ w[0].T + w[1]) @ w[2].T + w[3]


def p(w, x, temperature=1):
    scores = (logits(w, x) / temperature).exp()
    return scores / scores.sum(1, keepdim=True)


def loss(w, x, y):
    return -p(w, x)[range(len(y)), y].log()


def kl(a, b):
    return (a * (a / b).log()).sum(1)


def slope(objective, x, differentiable=False):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(objective(x).sum(), x, create_graph=differentiable)[0]


def g(w, x, y, differentiable=False):
    return slope(lambda u: loss(w, u, y), x, differentiable)


def inside(x, point, radius=EPS):
    return (x + (point - x).clamp(-radius, radius)).clamp(0, 1)


def uniform_offsets(purpose, count=1, step=0):
    noise = Noise(0)
    noise.start_step(step)
    shape = (8, 4, 4, 1)
    drawn = [2 * noise.uniform(purpose, shape).double().movedim(3, 1) - 1 for _ in range(count)]
    return noise, *drawn


def start(*parts, threat=None, **settings):
    return trainer_for(plain_method(*parts, **settings), mlp(), data=DATA, threat=threat)


def check_step(trainer, expected_loss):
    """`expected_loss(w, x, adversarial, y)` must explain the step's loss and its update."""
    w, total = weights_of(trainer.net.model), trainer.totals[1].item()
    batch = trainer.train_step().batch
    value = expected_loss(w, batch.images, batch.adversarial.detach(), batch.labels)
    assert trainer.totals[1].item() - total == pytest.approx(value.item(), rel=1e-9)
    updated = [
        old - trainer.lr * d for old, d in zip(w, torch.autograd.grad(value, w), strict=True)
    ]
    assert_close(weights_of(trainer.net.model), updated, rtol=1e-9, atol=1e-10)
    return w, batch


def plain_ce(w, x, adversarial, y):
    return loss(w, adversarial, y).mean()


@pytest.mark.parametrize(
    ("attack", "noise", "steps", "radius"),
    [
        ({}, 0, [1], 1),
        ({"step_size": 1.25, "start_radius": 1}, 1, [1.25], 1),
        ({"start_radius": 2, "radius": None}, 2, [1], 99),
        ({"steps": 10, "step_size": 0.25, "start_radius": 1}, 1, [0.25] * 10, 1),
        ({"steps": 2, "step_size": (0.7, 0.2)}, 0, [0.7, 0.2], 1),
    ],
    ids=["fgsm", "rs-fgsm", "n-fgsm", "pgd", "sizes"],
)
def test_algorithm_1(attack, noise, steps, radius):
    w, batch = check_step(start(m.SignedGradient(**attack)), plain_ce)
    x = batch.images
    point = (x + noise * EPS * uniform_offsets("start")[1]).clamp(0, 1)
    for size in steps:
        point = inside(x, point + size * EPS * g(w, point, batch.labels).sign(), radius * EPS)
    assert_close(batch.adversarial, point)


def test_l2_steps_without_clipping():
    w, batch = check_step(start(threat=Threat(2, "l2"), clip=False), plain_ce)
    gradient = g(w, batch.images, batch.labels)
    length = gradient.square().sum((1, 2, 3), keepdim=True).sqrt()
    assert_close(batch.adversarial, batch.images + 2 * gradient / length)
    assert batch.adversarial.min() < 0


def test_zerograd():
    w, batch = check_step(start(m.SignedGradient(zero_below=0.35)), plain_ce)
    gradient = g(w, batch.images, batch.labels)
    bar = gradient.abs().flatten(1).quantile(0.35, dim=1).view(-1, 1, 1, 1)
    step = EPS * gradient.sign() * (gradient.abs() >= bar)
    assert_close(batch.adversarial, inside(batch.images, batch.images + step))


def test_free_replays_each_batch_and_carries_its_perturbation_over():
    trainer, delta, seen = start(m.Free(replays=2)), 0, []
    for _ in range(4):
        w, batch = check_step(trainer, plain_ce)
        x, point = batch.images, (batch.images + delta).clamp(0, 1)
        assert_close(batch.adversarial, point)
        delta = inside(x, point + EPS * g(w, point, batch.labels).sign()) - x
        seen.append(batch.indices.tolist())
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert trainer.net.meter.passes == 4 * 8 * 3


def test_switch_strengthens_the_attack():
    stronger = m.SignedGradient(steps=2, radius=1.25)
    trainer = start(m.Switch(before=m.SignedGradient(), after=stronger, at=0.5))
    batches = [trainer.train_step().batch for _ in range(4)]
    moved = [(batch.adversarial - batch.images).abs().max().item() for batch in batches]
    assert moved == pytest.approx([0.1, 0.1, 0.125, 0.125])


def test_gradalign():
    def expected(w, x, adversarial, y):
        a = g(w, x, y).flatten(1)
        b = g(w, x + EPS * uniform_offsets("gradalign")[1], y, True).flatten(1)
        cosine = (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))
        return plain_ce(w, x, adversarial, y) + 2 * (1 - cosine.mean())

    check_step(start(m.GradAlign(weight=2)), expected)


def elle_measure(w, x, y, step=0):
    noise, first, second = uniform_offsets("elle", 2, step)
    a, b, mix = x + EPS * first, x + EPS * second, noise.uniform("elle", (8,)).double()
    c = (1 - mix.view(-1, 1, 1, 1)) * a + mix.view(-1, 1, 1, 1) * b
    return ((loss(w, c, y) - (1 - mix) * loss(w, a, y) - mix * loss(w, b, y)) ** 2).mean()


def test_elle():
    check_step(
        start(m.Elle(weight=50)),
        lambda w, x, u, y: plain_ce(w, x, u, y) + 50 * elle_measure(w, x, y),
    )


def test_elle_a_follows_spikes_from_the_next_step_on():
    trainer, seen, weights = start(m.Elle(weight=50, adaptive=True), epochs=200, lr=1e-4), [], [0]

    def expected(w, x, adversarial, y):
        seen.append((measure := elle_measure(w, x, y, len(seen))).item())
        return plain_ce(w, x, adversarial, y) + weights[-1] * measure

    for _ in range(200):
        check_step(trainer, expected)
        spiked = len(seen) > 3 and seen[-1] > np.mean(seen[:-1]) + 2 * np.std(seen[:-1])
        weights.append(50 if spiked else 0.99 * weights[-1])
    assert {0, 50, 49.5} <= set(weights)


def test_llr():
    def expected(w, x, adversarial, y):
        a, b = (x + EPS * offset for offset in uniform_offsets("llr", 2)[1:])
        error = loss(w, b, y) - loss(w, a, y) - ((b - a) * g(w, a, y, True)).sum((1, 2, 3))
        return plain_ce(w, x, adversarial, y) + 7 * (error**2).mean()

    check_step(start(m.Llr(weight=7)), expected)


@pytest.mark.parametrize("start_radius", [0, 1])
def test_cure(start_radius):
    def expected(w, x, adversarial, y):
        change = g(w, x, y) - g(w, adversarial, y, True)
        return plain_ce(w, x, adversarial, y) + 0.3 * (change**2).sum((1, 2, 3)).mean()

    check_step(start(m.SignedGradient(start_radius=start_radius), m.Cure(weight=0.3)), expected)


def test_aaer():
    class Mixed(m.SignedGradient):
        """Sends three examples far downhill, which makes them abnormal."""

        def perturb(self, batch):
            step = super().perturb(batch) - batch.images
            return batch.images + step * torch.tensor([-3] * 3 + [0.1] * 5).view(-1, 1, 1, 1)

    def expected(w, x, adversarial, y):
        fall = loss(w, x, y).detach() - loss(w, adversarial, y)
        shift = ((logits(w, adversarial) - logits(w, x).detach()) ** 2).sum(1)
        excess = shift[:3].mean() - shift[3:].mean().detach()
        assert (fall > 0).tolist() == [True] * 3 + [False] * 5 and excess > 0
        return plain_ce(w, x, adversarial, y) + 3 / 8 * (2 * fall[:3].mean() + 1.5 * excess)

    term = m.Aaer(loss_weight=2, logit_weight=1.5)
    check_step(start(Mixed(), term), expected)
    check_step(start(m.SignedGradient(step_size=0.01), term), plain_ce)  # none is abnormal


@pytest.mark.parametrize(
    ("term", "weights", "distance"),
    [
        (m.Gat(boost_from=0.5), [10, 10, 40], lambda w, u, v, x: ((p(w, u) - p(v, x)) ** 2).sum()),
        (
            m.Nuat(weight=4, ramp=0.5),
            [2, 4, 4],
            lambda w, u, v, x: torch.linalg.matrix_norm(logits(w, u) - logits(v, x), "nuc"),
        ),
    ],
    ids=["gat", "nuat"],
)
def test_guided_terms_join_every_second_attack(term, weights, distance):
    attack = m.SignedGradient(start_radius=0.5, start_shape="corner", mode="eval")
    trainer = start(attack, term, losses=CLEAN_CE)

    def check(step, weight):
        w, batch = check_step(
            trainer, lambda w, x, u, y: loss(w, x, y).mean() + weight * distance(w, u, w, x) / 8
        )
        x, guide = batch.images, weight * (step % 2 == 0)
        first = (x + EPS / 2 * uniform_offsets("start", 1, step)[1].sign()).clamp(0, 1)
        uphill = slope(
            lambda u: loss(w, u, batch.labels).sum() + guide * distance(w, u, w, x), first
        )
        assert_close(batch.adversarial, inside(x, first + EPS * uphill.sign()))

    for step, weight in enumerate(weights):
        check(step, weight)


def test_trades():
    attack = m.SignedGradient(start_radius=0.03, start_shape="normal", objective="kl")
    w, batch = check_step(
        start(attack, m.Trades(), losses=CLEAN_CE),
        lambda w, x, u, y: loss(w, x, y).mean() + 6 * kl(p(w, x), p(w, u)).mean(),
    )
    x = batch.images
    first = (x + 0.003 * Noise(0).normal("start", x.shape)).clamp(0, 1)
    uphill = slope(lambda u: kl(p(w, x), p(w, u)), first)
    assert_close(batch.adversarial, inside(x, first + EPS * uphill.sign()))


def test_mart():
    def expected(w, x, u, y):
        rival = torch.stack(
            [row[torch.arange(3) != k].max() for row, k in zip(p(w, u), y, strict=True)]
        )
        doubt = 1 - p(w, x)[range(8), y]
        return (loss(w, u, y) - (1.0001 - rival).log() + 5 * doubt * kl(p(w, x), p(w, u))).mean()

    check_step(start(m.Mart()), expected)


def test_temporal_ensemble():
    trainer, table = start(m.TemporalEnsemble(start=0.25, ramp=0.5)), torch.zeros(8, 3).double()
    check_step(trainer, plain_ce)

    def check(weight):
        _, _, rows = trainer.run.batches.get(trainer.clock.epoch, 0)
        w = weights_of(trainer.net.model)
        table[rows] = 0.9 * table[rows] + 0.1 * p(w, DATA[0][rows].double()).detach()
        target = table[rows] / table[rows].sum(1, keepdim=True)

        def expected(w, x, u, y):
            return loss(w, u, y).mean() + weight * ((p(w, u) - target) ** 2).mean()

        _, batch = check_step(trainer, expected)
        x = batch.images
        uphill = slope(lambda u: expected(w, x, u, batch.labels), x)
        assert_close(batch.adversarial, inside(x, x + EPS * uphill.sign()))

    for risen in (0, 0.5, 1):
        check(300 * math.exp(-5 * (1 - risen) ** 2))


@pytest.mark.parametrize(
    ("boat", "weights"),
    [
        (m.Boat(weight=2), [0, 2, 2, 2]),
        (m.Boat(weight=(10, 60), milestones=(1,)), [0, 10, 10, 60]),
        (m.Boat(rising=True), [0, 0, 4.5, 49.5]),
    ],
)
def test_boat_and_averaging(boat, weights):
    schedule = m.Piecewise(milestones=(0.75, 1))
    trainer = start(boat, m.Averaging(start=0.25, decay=0.8), schedule=schedule)
    average = weights_of(trainer.net.model)

    def check(weight):
        def expected(w, x, u, y):
            return plain_ce(w, x, u, y) + weight * kl(p(average, u).detach(), p(w, u)).mean()

        check_step(trainer, expected)

    for step, weight in enumerate(weights):
        check(weight)
        kept, live = 0.8 * (step > 0), weights_of(trainer.net.model)
        average = [kept * old + (1 - kept) * new for old, new in zip(average, live, strict=True)]
        assert_close(weights_of(trainer.run.reported.model), average)


def test_boat_drops_a_kl_that_is_not_finite():
    trainer = start(m.Boat(), m.Averaging(start=0))
    trainer.run.reported.model[1].bias.fill_(math.nan)
    check_step(trainer, plain_ce)


def test_boat_needs_an_average():
    with pytest.raises(InputError, match="Averaging"):
        start(m.Boat())


def test_the_average_covers_batchnorm_and_its_horizon_scales_with_the_run():
    trainer = trainer_for(plain_method(m.Averaging(start=0, horizon=0.5)))  # 4 of 8 steps
    trainer.train_step()
    live, average = trainer.net.model[1], trainer.run.reported.model[1]
    assert_close(average.running_mean, live.running_mean / 4)
    assert average.num_batches_tracked == live.num_batches_tracked == 2
    assert m.Averaging().horizon * 200 * (49_000 // 128) == pytest.approx(1 / (1 - 0.999))


def test_swa_averages_epoch_ends_and_measures_batchnorm_anew():
    trainer, ends = trainer_for(plain_method(m.Swa(start=0.25)), tiny_cnn().double()), []
    for _ in range(4):
        trainer.train_step(), trainer.train_step(), trainer.end_epoch()
        ends.append(trainer.net.model[0].weight.detach().clone())
    average = trainer.run.reported.model
    assert_close(average[0].weight, sum(ends[1:]) / 3)
    assert_close(average[1].running_mean, average[0](blobs(16)[0].double()).mean((0, 2, 3)))


def test_distillation():
    teacher = weights_of(mlp(5))
    check_step(
        start(m.Distillation(weight=0.6, temperature=2, teacher=mlp(5))),
        lambda w, x, u, y: plain_ce(w, x, u, y) + 2.4 * kl(p(teacher, u, 2), p(w, u, 2)).mean(),
    )


def shifted(w, v):
    return [w[0] + v[0], w[1], w[2] + v[1], w[3]]


def test_awp():
    def expected(w, x, u, y):
        gradients = torch.autograd.grad(plain_ce(w, x, u, y), [w[0], w[2]])
        v = [0.05 * a.norm().item() * d / d.norm() for a, d in zip(w[::2], gradients, strict=True)]
        return plain_ce(shifted(w, v), x, u, y)

    check_step(start(m.Awp(size=0.05)), expected)


def test_mlcat():
    def length(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()

    def expected(w, x, u, y):
        heading = v = [0, 0]
        for _ in range(10):
            losses = loss(shifted(w, v), u, y)
            assert 0 < (losses < 1.5).sum() < 8
            gradients = torch.autograd.grad(losses[losses < 1.5].sum() / 8, [w[0], w[2]])
            heading = [a + b for a, b in zip(heading, gradients, strict=True)]
            v = [0.01 * length(w[::2]) * each / length(heading) for each in heading]
        return plain_ce(shifted(w, v), x, u, y)

    check_step(start(m.Mlcat(threshold=1.5)), expected)


def test_cutmix_mixes_targets_by_the_pasted_area():
    shades = (torch.arange(8) / 8).view(8, 1, 1, 1).expand(8, 1, 4, 4)
    method, shares = plain_method(m.CutMix(), epochs=20), set()
    trainer = trainer_for(method, mlp(), data=(shades, DATA[1]))

    def mixed_losses(w, x, u):
        origin_of_pixels = DATA[1][(8 * x.flatten(1)).round().long()]
        return torch.stack([loss(w, u, labels) for labels in origin_of_pixels.T]).mean(0)

    for _ in range(20):
        w, batch = check_step(trainer, lambda w, x, u, y: mixed_losses(w, x, u).mean())
        x = batch.images
        uphill = slope(lambda u, w=w, x=x: mixed_losses(w, x, u), x)
        assert_close(batch.adversarial, inside(x, x + EPS * uphill.sign()))
        shares.add(batch.targets.amax(1).min().item())
    assert len(shares) > 2


@pytest.mark.parametrize(
    ("parts", "updates"),
    [
        ([m.SignedGradient(steps=3, mode="train")], 4),
        ([m.SignedGradient(steps=3, mode="eval")], 1),
        ([m.SignedGradient(mode="eval"), m.Awp(), m.Averaging(start=0), m.Boat()], 1),
    ],
)
def test_batchnorm_updates_per_step(parts, updates):
    trainer = trainer_for(plain_method(*parts))
    trainer.train_step()
    assert trainer.net.model[1].num_batches_tracked == updates


@pytest.mark.parametrize("name", m.RECIPES)
def test_losses_stay_finite_at_logit_gaps_of_200(name):
    def confident():
        return nn.Sequential(mlp().float(), Lambda(lambda z: z + torch.tensor([200.0, 0, -200])))

    method = m.build_recipe(name, m.Task(Threat(EPS))).with_teachers(lambda term: confident())
    trainer = trainer_for(method.replace(epochs=4, lr=1e-4), confident(), data=DATA)
    for _ in range(4):
        trainer.train_step()
    assert 100 < trainer.totals[1] < math.inf
    assert all(weight.isfinite().all() for weight in trainer.net.weights)
