"""CUDA graphs: on a GPU the real ones, and on a CPU a stand-in with the same rules."""

import copy
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_weights, plain_method, tiny_cnn, trainer_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from phaseguard.data import AUGMENTATIONS
from phaseguard.methods import RECIPES, Averaging, CrossEntropy, Task, build_recipe
from phaseguard.threat import Threat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class RecordedKernels(TorchDispatchMode):
    """Like a CUDA graph, it replays kernels on fixed memory with their host arguments frozen."""

    def __init__(self):
        super().__init__()
        self.kernels, self.contents_before = [], {}

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output} & set(kernel.tags) or "nonzero" in str(kernel):
            raise RuntimeError(f"{kernel} would wait for the GPU")
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.contents_before:
                self.contents_before[storage.data_ptr()] = storage, storage.clone()
        output = kernel(*args, **kwargs or {})
        if not (kernel.is_view or torch.Tag.inplace_view in kernel.tags):
            self.kernels.append((kernel, args, kwargs or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        for kernel, args, kwargs, output in self.kernels:
            fresh = kernel(*args, **kwargs)
            for old, new in zip(tree_leaves(output), tree_leaves(fresh), strict=True):
                if old is not None and old is not new:
                    old.copy_(new)


@contextmanager
def capturing(graph, stream):
    try:
        with graph:
            yield
    finally:
        for storage, contents in graph.contents_before.values():  # a capture runs nothing
            storage.copy_(contents)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    if DEVICE == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        return
    stream = SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "CUDAGraph": RecordedKernels,
        "graph": capturing,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def run_both_ways(method):
    trainers = [trainer_for(method, tiny_cnn().to(DEVICE), cuda_graphs=on) for on in (True, False)]
    for trainer in trainers:
        while trainer.clock.step < min(24, trainer.clock.total_steps):
            trainer.train_step()
    graphed, eager = trainers
    assert_same_weights(graphed.run.reported.model, eager.run.reported.model, rtol=1e-4, atol=1e-5)
    assert graphed.net.meter.passes == eager.net.meter.passes
    torch.testing.assert_close(graphed.totals, eager.totals)
    return graphed


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"nuat"}))
def test_a_replayed_step_equals_an_eager_one(name, caplog):
    method = build_recipe(name, Task(Threat(0.1))).with_teachers(lambda term: tiny_cnn())
    trainer = run_both_ways(method.replace(epochs=12, lr=0.01, eps_warmup=0.9))
    assert trainer.graph._recordings and not caplog.messages


def test_auto_s_graph_holds_the_whole_step_through_every_intervention(caplog):
    method = build_recipe("auto", Task(Threat(0.1))).replace(epochs=20)
    augmentation = AUGMENTATIONS["scaled-crop-flip"].scale_to_epochs(30)
    options = {"augmentation": augmentation, "measures_signals": True}
    graphed, eager = (
        trainer_for(method, tiny_cnn().to(DEVICE), cuda_graphs=is_on, **options)
        for is_on in (True, False)
    )
    initial_weights = copy.deepcopy(eager.net.model.state_dict())
    for step in range(30):
        terms = []
        for trainer in (graphed, eager):
            trainer.run.controller_state.attack_level = step >= 8
            trainer.run.controller_state.regularization_level = 2 * (step >= 14)
            if step == 22:
                trainer.restart_from(initial_weights)
            terms.append(trainer.train_step().signal_terms[:4])
        torch.testing.assert_close(*terms, rtol=1e-3, atol=1e-4)
    assert graphed.captures_update and graphed.graph._recordings and not caplog.messages
    assert_same_weights(graphed.run.reported.model, eager.run.reported.model, rtol=1e-4, atol=1e-5)


class CountsSteps(Averaging):
    capturable, count = True, 0

    def after_step(self, batch):
        self.count += 1


def test_after_step_is_captured_only_if_its_class_allows_it():
    trainer = run_both_ways(plain_method(CountsSteps(), optimizer="muon"))
    assert trainer.cuda_graphs and trainer.run.parts[0].count == 8


class Waits(CrossEntropy):
    def loss(self, batch):
        return super().loss(batch) * batch.images.max().item()


class ClaimsNotToWait(Waits):
    capturable = True


def test_a_user_s_part_is_captured_only_if_it_says_so():
    assert not run_both_ways(plain_method(Waits())).cuda_graphs


def test_a_step_that_waits_for_the_gpu_falls_back(caplog):
    run_both_ways(plain_method(ClaimsNotToWait()))
    assert "without CUDA graphs" in caplog.text
