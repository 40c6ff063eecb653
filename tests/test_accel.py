import copy
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import Lambda, assert_same_weights, blobs, plain_method, quick, tiny_cnn, trainer_for
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from phaseguard.accel import Net, eager_net, tuned_net
from phaseguard.accel.stem import specialise_stems
from phaseguard.accel.tuning import count_flops, is_compiling_profitable, rough_seconds
from phaseguard.methods import Cyclic, Llr, SignedGradient
from phaseguard.models import Shape, build_model, set_normalisation

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@given(
    *(st.integers(low, high) for low, high in [(1, 4), (1, 7), (1, 4), (0, 3), (7, 11), (7, 11)])
)
@example(1, 3, 2, 1, 8, 9)
@example(1, 3, 1, 0, 8, 9)
@example(1, 3, 2, 0, 8, 8)
@example(3, 7, 2, 3, 10, 11)
def test_the_stem_s_gradient_equals_torch_s(channels, kernel, stride, padding, height, width):
    plain = nn.Conv2d(channels, 5, kernel, stride, padding).double().requires_grad_(False)
    fast = copy.deepcopy(plain)
    specialise_stems(fast)
    x = torch.rand(2, channels, height, width, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn_like(plain(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, upstream)[0] for f in (fast, plain)))


def test_the_stem_reads_pixels_in_fp32_under_bf16():
    stem = nn.Conv2d(1, 1, 1)
    nn.init.ones_(stem.weight), nn.init.constant_(stem.bias, -0.75)
    specialise_stems(stem)
    with torch.autocast("cpu", torch.bfloat16):
        assert stem(torch.full((1, 1, 1, 1), 0.751)).item() == pytest.approx(0.001, rel=0.01)


def plain_step(model, optimizer, x, y, eps, steps, attack_in_train_mode):
    """Algorithm 1 as anyone would write it."""
    model.train(attack_in_train_mode)
    delta = torch.zeros_like(x)
    for _ in range(steps):
        delta.requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(x + delta), y), delta)
        delta = (delta.detach() + 0.6 * eps * gradient.sign()).clamp(-eps, eps)
        delta = (x + delta).clamp(0, 1) - x
    optimizer.zero_grad()
    functional.cross_entropy(model.train()(x + delta), y).backward()
    optimizer.step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_tuned_step_equals_a_plain_one_and_never_recompiles(device, mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    attack = SignedGradient(steps=3, step_size=0.6, mode=mode)
    method = plain_method(
        attack, lr=0.02, momentum=0.9, weight_decay=5e-4, schedule=Cyclic(), eps_warmup=1
    )
    model = tiny_cnn().to(device)
    net = tuned_net(
        model,
        blobs(2)[0].to(device),
        bf16=False,
        compiled=True,
        rehearse=lambda trial: trainer_for(method, net=trial).train_step(),
    )
    trainer = trainer_for(method, net=net, cuda_graphs=device == "cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9, weight_decay=5e-4)
    for step in range(1, 9):
        with torch.compiler.set_stance("fail_on_recompile"):
            batch = trainer.train_step().batch
        optimizer.param_groups[0]["lr"] = 0.02 * min(step / 3.2, (8 - step) / 4.8)
        images = batch.images.contiguous()
        plain_step(model, optimizer, images, batch.labels, 0.1 * step / 8, 3, mode == "train")
    assert net.compiled and net.channels_last
    assert_same_weights(net.model, model, rtol=1e-3, atol=1e-4)


def test_a_compiled_run_with_dropout_resumes_exactly():
    def start():
        net = Net(tiny_cnn(dropout=0.3), compiled=True)
        return trainer_for(plain_method(momentum=0.9), net=net)

    unbroken, resumed = start(), start()
    for _ in range(3):
        unbroken.train_step()
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    for trainer in (unbroken, resumed) * 3:
        trainer.train_step()
    assert resumed.net.compiled
    assert_same_weights(resumed.net.model, unbroken.net.model)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_keeps_images_and_loss_in_fp32(device):
    full, half = (
        trainer_for(plain_method(), net=Net(tiny_cnn().to(device), bf16=bf16)).train_step().batch
        for bf16 in (False, True)
    )
    assert half.adversarial.dtype == half.logits.dtype == torch.float32
    assert not torch.equal(half.logits, full.logits)
    assert (half.adversarial == full.adversarial).float().mean() > 0.95


def test_a_model_that_flattens_with_view_keeps_its_layout():
    model = tiny_cnn()
    model[5] = Lambda(lambda x: x.view(len(x), -1))
    assert not eager_net(model, blobs(2)[0]).channels_last
    assert quick(model, epochs=4).best.clean_accuracy == 1
    model[0] = nn.Conv2d(3, 6, 3, 2, 1)
    assert quick(model, blobs(channels=3), epochs=4, method="auto").best.clean_accuracy == 1


def test_a_model_that_cannot_compile_trains_eagerly_and_says_so_once(caplog):
    model = nn.Sequential(Lambda(lambda x: x if x.sum() > 0 else -x), tiny_cnn())
    assert_same_weights(quick(model, compile=True).model, quick(model, compile=False).model)
    notices = [message for message in caplog.messages if "eagerly" in message]
    assert len(notices) == 1 and "\n" not in notices[0]


def test_without_a_cpp_compiler_training_is_eager(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", "import helpers; print(helpers.quick(compile=True).final.epoch)"],
        env=os.environ
        | {
            "CXX": str(tmp_path / "missing"),
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
        capture_output=True,
        text=True,
    )
    assert done.stdout == "2\n", done.stderr
    assert done.stderr.count("Training eagerly") == 1 and "Traceback" not in done.stderr


def test_only_long_runs_are_compiled():
    sample = torch.rand(2, 3, 32, 32)

    def is_compiled(name, passes, is_cached=False):
        model = build_model(name, Shape(3, 32, 32, 10))
        seconds = rough_seconds(model, sample, passes, 128, "cpu")
        return is_compiling_profitable(model, sample.device, seconds, is_cached=is_cached)

    assert not is_compiled("small-cnn", 5 * 4000 * 10)
    assert is_compiled("small-cnn", 23 * 50_000 * 30)
    assert not is_compiled("preactresnet18", 5 * 128 * 25)
    assert is_compiled("preactresnet18", 5 * 128 * 25, is_cached=True)
    assert is_compiled("preactresnet18", 5 * 50_000)


def test_the_operation_count_includes_attention():
    token_count, width = 7, 8
    layer = nn.TransformerEncoderLayer(width, 2, dim_feedforward=16, batch_first=True)
    projections = token_count * (4 * width**2 + 2 * 16 * width)
    attention = 2 * token_count**2 * width
    assert count_flops(layer, torch.rand(2, token_count, width)) == 2 * (projections + attention)


def test_a_model_that_changes_its_input_in_place_spoils_no_image():
    net, x = Net(nn.Sequential(Lambda(lambda x: x.sub_(0.5)), tiny_cnn())), blobs(4)[0]
    net.logits(x), net.forward(x), net.input_gradient(x, torch.sum)
    assert torch.equal(x, blobs(4)[0])


def test_a_second_order_term_leaves_the_rest_compiled():
    trainer = trainer_for(plain_method(Llr(weight=1)), net=Net(tiny_cnn(), compiled=True))
    trainer.train_step()
    assert trainer.net.compiled


def test_a_compiled_colour_model_has_torch_s_input_gradient():
    model, x = build_model("small-cnn", Shape(3, 9, 8, 4)).eval(), torch.rand(5, 3, 9, 8)
    set_normalisation(model, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    net = replace(eager_net(model, x), compiled=True)
    x.requires_grad_()
    logits = model.network((x - model.normalise.mean) / model.normalise.std)
    expected = torch.autograd.grad(logits.square().sum(), x)[0]
    torch.testing.assert_close(net.input_gradient(x, torch.square).gradient, expected)
    assert net.compiled
