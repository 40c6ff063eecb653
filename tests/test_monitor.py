import logging
import math
import random

import pytest
import torch
from helpers import Lambda, assert_same_weights, blobs, linear_problem, quick, tiny_cnn
from torch import nn
from torch.nn import functional

import phaseguard as pg
from phaseguard.accel import Net
from phaseguard.data import Split
from phaseguard.monitoring.probe import Prober, most_passes
from phaseguard.monitoring.signals import AttackStep, Signals, measure, turn
from phaseguard.threat import Threat


def signals_of(model, x, y, eps):
    def probe(point):
        return Net(model).input_gradient(
            point, lambda z: functional.cross_entropy(z, y, reduction="none")
        )

    gradient, logits = probe(x)
    end = x + eps * gradient.sign()
    step = AttackStep(y, x, logits, gradient, end, *reversed(probe(end)))
    return Signals.from_sums(1, measure(step))


def test_a_linear_model_realises_all_of_its_predicted_gain():
    found = signals_of(*linear_problem(classes=2), eps=0.2)
    assert (found.realised, found.abnormal) == (pytest.approx(1, abs=1e-4), 0)
    assert found.agreement > 0.95


def test_a_step_over_a_whole_crest_is_all_loss():
    # The rival's logit is sin(x): from 0, a step of 4 predicts 4 and gains sin(4).
    model = Lambda(lambda x: torch.cat([0 * x, x.sin()], 1))
    found = signals_of(model, torch.zeros(1, 1), torch.tensor([0]), eps=4)
    assert (found.realised, found.abnormal) == (pytest.approx(math.sin(4) / 4), 1)
    assert found.agreement == pytest.approx(-1)


@pytest.mark.parametrize(
    ("now", "reason"),
    [
        ((0.85, 0.05, 0.7), None),
        ((0.5, 0, 0.8), "realised"),
        ((0.9, 0.2, 0.8), "loss fell"),
        ((0.9, 0, 0.4), "agreement"),
    ],
)
def test_each_signal_can_turn(now, reason):
    found = turn([Signals(step, 0.9, 0.01, 0.8) for step in range(6)] + [Signals(7, *now)])
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_probe_finds_a_two_class_linear_model_s_exact_figure(norm):
    from helpers import distance_to_boundary, splitting_budget

    model, x, y = linear_problem(classes=2)
    eps, net = splitting_budget(distance_to_boundary(model, x, y, norm)), Net(model)
    reading = Prober(Threat(eps, norm), 0, 32).read(net, Split(x, y), 7)
    assert (reading.clean, reading.weak, reading.strong) == (1, 0.5, 0.5)
    assert net.meter.passes == 40 * 3 + 40 * most_passes()


@pytest.mark.parametrize("method", ["fgsm", "n-fgsm", "pgd", "elle-a", "aaer", "cure", "rebat"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_watching_changes_no_weight(method, dropout):
    on, off = (
        quick(tiny_cnn(dropout=dropout), method=method, epochs=3, monitor=m) for m in (True, False)
    )
    assert_same_weights(on.final_model, off.final_model)
    assert on.passes - on.monitor["passes"] == off.passes and not off.monitor["readings"]
    assert (on.metrics[-1]["agreement"] is None) == bool(dropout) and off.best.epoch == 3


def test_a_user_s_part_sees_plain_images_while_watched():
    class Reads(pg.LossTerm):
        def loss(self, batch):
            return 0 * batch.logits.sum() * float(batch.adversarial.numpy().max())

    assert quick(parts=[Reads()]).metrics[0]["agreement"] > 0


def test_a_checkpoint_of_nan_has_diverged():
    model = tiny_cnn()
    nn.init.constant_(model[0].weight, math.nan)
    assert pg.diagnose(model, *blobs(9), 0.1).verdict.kind == "diverged"


def test_monitoring_a_large_set_costs_at_most_a_twentieth():
    x, y = blobs(21_000, side=4)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    run = quick(model, (x, y), method="fgsm", epochs=3, batch_size=500, test_size=30, val_size=1970)
    assert run.final.robust_accuracy == 1  # the dearest case: no image drops out of a probe
    assert 0.03 < run.monitor["passes"] / (run.passes - run.monitor["passes"]) <= 0.05


class Collapsible(nn.Module):
    """Reads the sign of one pixel. Once collapsed, it is wrong only halfway to FGSM's point."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("dip", torch.zeros(()))

    def forward(self, x):
        z = x.flatten(1)[:, 0] - 0.5
        lead = self.scale * (z - self.dip * z.sign() * torch.exp(-(((z.abs() - 0.25) / 0.04) ** 2)))
        return 10 * torch.stack([-lead, lead], 1)


def two_pixels(count=64):
    y = torch.arange(count) % 2
    return (0.2 + 0.6 * y).view(-1, 1, 1, 1).repeat(1, 1, 2, 2), y


def attack_tensors(model, x, y):
    start = x.clone().requires_grad_()
    before = model(start)
    (gradient,) = torch.autograd.grad(functional.cross_entropy(before, y), start)
    end = x + 0.1 * gradient.sign()
    return {
        "labels": y,
        "start": x,
        "start_logits": before,
        "start_gradient": gradient,
        "adversarial": end,
        "logits": model(end),
    }


@pytest.mark.parametrize(("with_signals", "seen_at"), [(False, 60), (True, 48)])
def test_a_user_s_loop_learns_of_a_collapse(with_signals, seen_at):
    model, (x, y) = Collapsible(), two_pixels()
    monitor = pg.Monitor(model, x, y, 0.1, batch_size=512, every=30)
    assert monitor.verdict.kind == "undetermined"
    while monitor.verdict.kind != "catastrophic-overfitting" and monitor.steps < 100:
        model.dip.fill_(0.6 * (monitor.steps >= 40))
        monitor.step(**attack_tensors(model, x, y) if with_signals else {})
    assert monitor.steps == monitor.verdict.onset == seen_at
    assert "method='auto'" in monitor.verdict.next_step
    restored = pg.Monitor(model, x, y, 0.1)
    restored.load_state_dict(monitor.state_dict())
    assert restored.verdict == monitor.verdict


def test_a_user_s_model_gradients_and_random_state_are_untouched():
    model, (x, y) = tiny_cnn(dropout=0.5), blobs(300)
    model(x).sum().backward()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    gradient, states = model[0].weight.grad.clone(), (torch.get_rng_state(), random.getstate())
    monitor = pg.Monitor(model, x, y, "8/255")
    with torch.inference_mode():
        readings = [monitor.step() for _ in range(400)]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(model[0].weight.grad, gradient)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert sum(map(bool, readings)) == 3 and monitor.passes <= 0.05 * 400 * 128 * 5
    nn.init.constant_(model[0].weight, math.nan)
    monitor.probe()
    assert (monitor.verdict.kind, monitor.verdict.onset) == ("diverged", 400)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"beta": 0.1}, "both beta and eta"),
        ({"evry": 3}, "'every'"),
        ({"y_val": blobs()[1] + 1}, "Label 3"),
    ],
)
def test_mistakes_are_named_at_once(mistake, message):
    x, y = blobs()
    with pytest.raises(pg.InputError, match=message):
        pg.Monitor(tiny_cnn(), **{"x_val": x, "y_val": y, "eps": 0.1} | mistake)


class Sabotage(pg.Part):
    def __init__(self, step):
        self.step = step

    def after_step(self, batch):
        if self.run.clock.step == self.step:
            for net in (self.run.net, self.run.reported):
                net.model.dip.fill_(0.6)


def sabotaged(step=50, **settings):
    splits = {"data": two_pixels(256), "val": two_pixels(), "test": two_pixels()}
    return quick(
        Collapsible(), eps=0.1, epochs=8, lr=1e-4, parts=[Sabotage(step)], **splits | settings
    )


def test_a_named_method_is_warned_about_and_left_alone(caplog):
    run = sabotaged(method="fgsm")
    assert (run.verdict.kind, run.verdict.onset) == ("catastrophic-overfitting", 52)
    assert (run.best.robust_accuracy, run.final.robust_accuracy, run.final.epoch) == (1, 0, 8)
    assert caplog.text.count("Catastrophic overfitting at step") == 1 and not run.interventions
    stopped = sabotaged(method="fgsm", stop_on_collapse=True)
    assert (stopped.verdict.kind, stopped.final.epoch) == ("catastrophic-overfitting", 5)


def test_auto_rolls_back_when_it_was_too_late():
    run = sabotaged(method="auto")
    assert any(each["action"].startswith("rolled back") for each in run.interventions)
    assert (run.verdict.kind, run.final.robust_accuracy) == ("healthy", 1)


def test_auto_ends_on_the_best_weights_after_a_collapse_in_the_last_steps(tmp_path):
    run = sabotaged(step=127, method="auto", keep_epochs=[8], out=tmp_path)
    assert pg.load(tmp_path, 8, model=Collapsible()).dip > run.final_model.dip.cpu()
    assert run.interventions[-1]["action"].endswith("ended there")
    assert run.final.epoch == run.best.epoch < len(run.metrics) and run.final.robust_accuracy == 1


def test_the_lightning_callback(tmp_path):
    import lightning

    from phaseguard.lightning import MonitorCallback

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Collapsible()

        def forward(self, x):
            return self.model(x)

        def training_step(self, batch):
            self.model.dip.fill_(0.6 * (self.global_step >= 40))
            attack = attack_tensors(self, *batch)
            return {"loss": functional.cross_entropy(attack["logits"], batch[1]), "attack": attack}

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    def fit(epochs, checkpoint=None):
        callback = MonitorCallback(*two_pixels(), 0.1, batch_size=512)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            max_epochs=epochs,
            callbacks=[callback],
            accelerator="cpu",
            default_root_dir=tmp_path,
            accumulate_grad_batches=2,
            **quiet,
        )
        batches = torch.utils.data.DataLoader([two_pixels(8)] * 60, batch_size=None)
        trainer.fit(Module(), batches, ckpt_path=checkpoint)
        return callback, trainer.checkpoint_callback.best_model_path

    first, checkpoint = fit(1)
    assert (first.monitor.steps, first.verdict.kind) == (30, "healthy")
    resumed, _ = fit(2, checkpoint)
    assert (resumed.monitor.steps, resumed.verdict.kind) == (60, "catastrophic-overfitting")
    assert resumed.verdict.onset == 48
