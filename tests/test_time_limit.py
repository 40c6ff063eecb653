"""`train_minutes` and `model="auto"`, on a simulated clock: no test depends on real time."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_weights, blobs, quick, tiny_cnn
from hypothesis import given
from hypothesis import strategies as st

import phaseguard as pg
from phaseguard import api
from phaseguard.accel.tuning import count_flops
from phaseguard.auto.networks import choose_network
from phaseguard.methods import TrainingProgress
from phaseguard.models import Shape, build_model
from phaseguard.runs import RunFolder
from phaseguard.training import loop, timing
from phaseguard.training.plan import plan_of
from phaseguard.training.step import Trainer

CIFAR = Shape(3, 32, 32, 10)


@pytest.fixture
def clock(monkeypatch):
    """Time advances by `pass_seconds` for each pass of a batch in a training step."""
    state = SimpleNamespace(now=0.0, pass_seconds=0.2, exit_step=None, attack_step=None)
    train_step = Trainer.train_step

    def timed_step(self):
        if self.clock.step == state.exit_step:
            sys.exit()
        passes = self.net.meter.passes
        output = train_step(self)
        state.now += state.pass_seconds * (self.net.meter.passes - passes) / self.run.batches.size
        if self.clock.step > (state.attack_step or float("inf")):
            output.signal_terms[1] *= 0.7  # lowers the linearity
        return output

    monkeypatch.setattr(Trainer, "train_step", timed_step)
    monkeypatch.setattr(loop, "_MAX_SHARE_OF_TIME_SAVING", float("inf"))
    for module in (api, timing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


def train_timed(model=None, minutes=1.0, **settings):
    defaults = {"method": "auto", "epochs": None, "lr": None, "compile": False, "device": "cpu"}
    return quick(model, train_minutes=minutes, **defaults | settings)


@pytest.mark.parametrize(("method", "minutes"), [("auto", 1), ("auto", 2), ("pgd", 4), ("free", 1)])
def test_training_ends_at_the_requested_time(method, minutes, clock):
    run = train_timed(method=method, minutes=minutes)
    assert run.training_seconds == pytest.approx(0.97 * 60 * minutes, rel=0.04)
    assert [row["epoch"] for row in run.metrics] == list(range(1, len(run.metrics) + 1))


def test_a_stronger_attack_shortens_the_run_and_the_schedule_still_ends(clock, tmp_path):
    clock.attack_step = 20
    run = train_timed(minutes=2, out=tmp_path)
    planned_steps = RunFolder(tmp_path).read_config()["time_plan"]["total_steps"]
    assert run.interventions[0]["attack_level"] == 1
    assert run.metrics[-1]["step"] < 0.9 * planned_steps and run.metrics[-1]["lr"] == 0
    assert run.training_seconds == pytest.approx(0.97 * 120, rel=0.04)


def test_resuming_uses_the_stored_plan_on_a_machine_of_another_speed(clock, tmp_path):
    clock.attack_step = 10
    uninterrupted = train_timed("auto", minutes=1.5, out=tmp_path / "uninterrupted")
    clock.exit_step = 45
    with pytest.raises(SystemExit):
        train_timed("auto", minutes=1.5, out=tmp_path / "resumed")
    clock.exit_step, clock.pass_seconds = None, 1e-6
    resumed = train_timed("auto", minutes=1.5, out=tmp_path / "resumed")
    assert uninterrupted.interventions[0]["step"] < 45
    assert_same_weights(resumed.final_model, uninterrupted.final_model)
    assert_same_weights(pg.load(tmp_path / "resumed", "final"), resumed.final_model)
    with pytest.raises(pg.InputError, match=r"train_minutes was 1\.5 and is now 3"):
        train_timed("auto", minutes=3, out=tmp_path / "resumed")


def test_too_short_a_time_is_refused_and_leaves_the_directory_usable(clock, tmp_path):
    with pytest.raises(pg.InputError, match=r"train_minutes = 0\.1 is too short"):
        train_timed(minutes=0.1, out=tmp_path)
    assert train_timed(out=tmp_path).verdict.kind == "healthy"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 3}, "omit epochs"),
        ({"keep_epochs": [1]}, "omit keep_epochs"),
        ({"train_minutes": 0}, "train_minutes = 0 is not valid"),
        ({"method": "kd-swa"}, "teacher"),
        ({"model": "auto", "weights": {}}, "give model"),
    ],
)
def test_contradictory_settings_are_refused(settings, message):
    defaults = {"model": tiny_cnn(), "data": blobs(), "eps": 0.1, "train_minutes": 1}
    with pytest.raises(pg.InputError, match=message):
        plan_of(defaults | settings)


def test_the_command_line_needs_no_model(cli):
    result = cli("train --data set.npz --eps 0.05 --epochs 1 --json")
    assert RunFolder(result["out"]).read_config()["origins"]["model"].startswith("resnet-s1-")
    assert cli(f"evaluate {result['out']} --json")


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_more_time_gives_a_network_with_more_operations(device_type):
    names = [choose_network(CIFAR, device_type, lambda _, n=n: 10**n) for n in (3, 6, 9)]
    flops = [count_flops(build_model(name, CIFAR), torch.rand(1, 3, 32, 32)) for name in names]
    assert flops[0] < flops[1] < flops[2]


@given(st.integers(1, 3), st.integers(1, 150), st.integers(1, 150))
def test_the_chosen_network_accepts_any_image_size(channels, height, width):
    shape = Shape(channels, height, width, 4)
    model = build_model(choose_network(shape, "cpu", lambda _: 0), shape)
    assert model(torch.rand(2, channels, height, width)).shape == (2, 4)


@given(st.integers(2, 60), st.dictionaries(st.integers(0, 60), st.floats(0.2, 3), max_size=4))
def test_progress_increases_to_one_whatever_the_rescaling(total_steps, factors):
    progress, values, epochs = TrainingProgress(total_steps, 7), [0.0], []
    while progress.step < progress.total_steps:
        if progress.step in factors:
            progress.scale_remaining_steps(factors[progress.step])
        values.append(progress.progress)
        progress.step += 1
        epochs += [progress.epoch] * progress.is_epoch_end
    assert values == sorted(set(values)) and values[-1] == pytest.approx(1, abs=1e-12)
    assert epochs == list(range(1, progress.epochs + 1))
