"""Replaying a training step as one CUDA graph."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from phaseguard.accel.net import Net
from phaseguard.errors import first_line
from phaseguard.progress import announce
from phaseguard.randomness import Noise

_WARM_UP_STEPS, _MOST_GRAPHS = 3, 4


@dataclass
class _Recording[T]:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: T
    gradients: list[Tensor | None]
    passes: int


class GraphedStep[T]:
    """Calls `compute`, which must set the weights' gradients afresh, and soon replays it instead.

    Steps with the same `phase` must run the same kernels; each phase gets its own graph. The
    warm-up steps are real steps, so no state has to be rewound.
    """

    def __init__(self, compute: Callable[..., T], net: Net, noise: Noise) -> None:
        self.enabled = True
        self._compute = compute
        self._net = net
        self._noise = noise
        self._stream = torch.cuda.Stream()
        self._steps: dict[Hashable, int] = {}
        self._recordings: dict[Hashable, _Recording[T]] = {}

    def __call__(self, phase: Hashable, *inputs: Tensor) -> T:
        if self.enabled and phase not in self._recordings:
            self._steps[phase] = self._steps.get(phase, 0) + 1
            if self._steps[phase] <= _WARM_UP_STEPS:
                return self._warm_up(inputs, last=self._steps[phase] == _WARM_UP_STEPS)
            self._capture(phase, inputs)
        if not self.enabled:
            return self._compute(*inputs)
        recording = self._recordings[phase] = self._recordings.pop(phase)  # now the newest
        for static, fresh in zip(recording.inputs, inputs, strict=True):
            static.copy_(fresh)
        self._noise.refill_recorded()
        recording.graph.replay()
        for weight, gradient in zip(self._net.weights, recording.gradients, strict=True):
            weight.grad = gradient
        self._net.meter.passes += recording.passes
        return recording.output

    def discard_recordings(self) -> None:
        self._recordings.clear()
        self._steps.clear()

    def _warm_up(self, inputs: tuple[Tensor, ...], last: bool) -> T:
        """A failed capture can leave CUDA unusable, so look for synchronisation beforehand."""
        debug_mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with (
            torch.cuda.stream(self._stream),
            self._noise.recording(reuse=False),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            torch.cuda.set_sync_debug_mode("warn" if last else debug_mode)
            try:
                output = self._compute(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        if any("called a synchronizing CUDA operation" in str(each.message) for each in caught):
            self._give_up("the step waits for the GPU")
        return output

    def _capture(self, phase: Hashable, inputs: tuple[Tensor, ...]) -> None:
        if len(self._recordings) >= _MOST_GRAPHS:  # each holds a whole step's memory
            del self._recordings[next(iter(self._recordings))]
        graph, static = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        meter, passes_before = self._net.meter, self._net.meter.passes
        try:
            with (
                torch.cuda.stream(self._stream),  # torch stays on it if the capture fails
                self._noise.recording(reuse=True),
                torch.cuda.graph(graph, stream=self._stream),
            ):
                output = self._compute(*static)
            gradients = [weight.grad for weight in self._net.weights]
            passes = meter.passes - passes_before
            self._recordings[phase] = _Recording(graph, static, output, gradients, passes)
        except (RuntimeError, KeyError) as error:
            self._give_up(first_line(error))
        meter.passes = passes_before  # capturing runs nothing

    def _give_up(self, reason: str) -> None:
        self.enabled = False
        self._recordings.clear()
        announce(f"Training without CUDA graphs ({reason}).")
