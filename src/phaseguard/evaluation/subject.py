"""The model and images under evaluation, and what their clean outputs already reveal."""

import math

import torch
from torch import Tensor, nn

from phaseguard.accel import Net, eager_net
from phaseguard.attacks import margin
from phaseguard.data.arrays import to_pixels
from phaseguard.errors import InputError
from phaseguard.models import check_output, copy_model, logits_of
from phaseguard.models.output import are_probabilities, gradient_fault
from phaseguard.threat import Bounds

MAX_TARGETS = 9
_SAMPLE = 16
_RELATIVE_TOLERANCE, _BATCH_RELATIVE_TOLERANCE = 1e-4, 0.03
_ROUNDING_EPSILONS = 8


def _measure_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest absolute value, and its range. Entries that are not finite are ignored."""
    largest = logits.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1)
    smallest = logits.nan_to_num(math.inf, math.inf, math.inf).amin(1)
    return logits.nan_to_num(0, 0, 0).abs().amax(1), (largest - smallest).clamp_min(0)


def _compute_tolerances(magnitudes: Tensor, ranges: Tensor, relative_tolerance: float) -> Tensor:
    """For each row of logits, the largest difference that counts as a rounding error.

    An offset common to all classes raises `magnitudes` but changes no margin, so it contributes
    only its own floating-point resolution.
    """
    scales = ranges.maximum(ranges.median()).minimum(magnitudes)
    resolutions = _ROUNDING_EPSILONS * torch.finfo(magnitudes.dtype).eps * magnitudes
    return resolutions.maximum(relative_tolerance * scales)


class _LogOfOutput(nn.Module):
    """Differences of log-probabilities are the differences of the logits, short of saturation."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        probabilities = logits_of(self.model(x))
        return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


class _WithoutGradient(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x.detach())).detach()


class _HalfInput(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x.to(self.dtype))


class Subject:
    """Works on copies, so the caller's model cannot change."""

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        bounds: Bounds,
        device: torch.device,
        batch_size: int,
    ) -> None:
        self.images, self.labels, self.bounds = images, labels.to(device), bounds
        self.device, self.batch_size = device, batch_size
        self.everyone = torch.arange(len(images), device=device)
        self.reasons: list[str] = []
        self.notes: list[str] = []
        stored = next((w.dtype for w in model.parameters() if w.is_floating_point()), images.dtype)
        self.dtype = torch.float64 if stored == torch.float64 else torch.float32
        sample = self.pixels(self.everyone[:_SAMPLE])
        plain = self._working_copy(model, stored, sample)
        if fault := gradient_fault(plain, sample):
            self.reasons.append(f"The model cannot be differentiated ({fault}).")
            plain = _WithoutGradient(plain).eval()
        self.net = eager_net(plain, sample[:2])
        self.judge = Net(plain, meter=self.net.meter)
        """The model as the user runs it, with none of our optimisations. It has the last word."""
        self._check_repeatable(sample)
        self._read_clean_logits()

    def pixels(self, indices: Tensor) -> Tensor:
        images = self.images[indices.to(self.images.device)].to(self.device)
        return to_pixels(images, self.bounds).to(self.dtype)

    def batches(self, indices: Tensor) -> tuple[Tensor, ...]:
        return indices.split(self.batch_size) if len(indices) else ()

    def _working_copy(self, model: nn.Module, stored: torch.dtype, sample: Tensor) -> nn.Module:
        plain = copy_model(model).to(self.device).eval().requires_grad_(False)
        if stored in (torch.float16, torch.bfloat16):
            try:
                check_output(plain.float(), sample)
            except InputError:  # the model casts its own input, so it has to stay as it is
                plain = _HalfInput(copy_model(model), stored).to(self.device).eval()
        output = check_output(plain, sample)
        self.single_logit = output[0].numel() == 1
        if self.single_logit:
            self.notes.append("The single output is read as the logit of class 1.")
        if are_probabilities(output):
            self.reasons.append(
                "The model returns probabilities, and a saturated softmax hides gradients. "
                "Evaluate the logits that go into the softmax."
            )
            return _LogOfOutput(plain).eval()
        return plain

    def _check_repeatable(self, sample: Tensor) -> None:
        first = self.judge.logits(sample)

        def differs(logits: Tensor, relative_tolerance: float) -> bool:
            atol = _compute_tolerances(*_measure_logits(first), relative_tolerance).max().item()
            return not torch.allclose(first[: len(logits)], logits, 0, atol, equal_nan=True)

        if any(differs(self.judge.logits(sample), _RELATIVE_TOLERANCE) for _ in range(4)):
            self.reasons.append(
                "The model is random: it answers differently on the same images. These attacks "
                "do not average over its randomness."
            )
        elif len(sample) >= 4 and differs(
            self.judge.logits(sample[: len(sample) // 2]), _BATCH_RELATIVE_TOLERANCE
        ):
            self.reasons.append(
                "The model's answer for an image depends on the rest of the batch, as with "
                "BatchNorm that has no running statistics."
            )

    def _read_clean_logits(self) -> None:
        rows = [self._summarise(indices) for indices in self.batches(self.everyone)]
        self.predictions, self.margins, self.targets, self.gaps, self.sizes, ranges, peaks = (
            torch.cat(column) for column in zip(*rows, strict=True)
        )
        self.tolerances = _compute_tolerances(self.sizes, ranges, _RELATIVE_TOLERANCE)
        self.correct = self.predictions == self.labels
        if self.classes - 1 < MAX_TARGETS:
            self.notes.append(f"With {self.classes} classes there are {self.classes - 1} targets.")
        self._check_saturation(peaks)

    def _summarise(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Only the nearest wrong classes are kept, so memory does not grow with their number."""
        logits, labels = self.judge.logits(self.pixels(indices)), self.labels[indices]
        self.classes = logits.shape[1]
        if self.labels.max() >= self.classes:
            raise InputError(
                f"Label {int(self.labels.max())} is out of range: the model has "
                f"{self.classes} classes, numbered from 0."
            )
        has_nan = logits.isnan().any(1)
        gaps = (logits.gather(1, labels[:, None]) - logits).nan_to_num()
        nearest = gaps.scatter(1, labels[:, None], math.inf).topk(
            min(MAX_TARGETS, self.classes - 1), largest=False
        )
        targets, gaps = nearest.indices, nearest.values
        if self.classes - 1 > MAX_TARGETS:  # one untargeted search stands for all the others
            targets, gaps = (
                torch.cat([targets, labels[:, None]], 1),
                torch.cat([gaps, gaps[:, :1]], 1),
            )
        is_log_probability = logits.logsumexp(1).abs() < 1e-4
        return (
            logits.argmax(1).masked_fill(has_nan, -1),
            margin(logits, labels),
            targets,
            gaps,
            *_measure_logits(logits),
            logits.amax(1).masked_fill(is_log_probability | has_nan, -math.inf),
        )

    def _check_saturation(self, peaks: Tensor) -> None:
        leads = torch.where(self.labels == 1, self.margins, -self.margins)
        if self.single_logit and ((leads >= 0) & (leads <= 1)).all():
            self.reasons.append(
                "The single output always lies in [0, 1], like a sigmoid's. Read as a logit it "
                "means class 1 for every image. Evaluate the logit that goes into the sigmoid."
            )
        top = peaks.max()
        at_ceiling = self.gaps[peaks == top]
        pinned = len(at_ceiling) > max(2, len(peaks) / 50) and len(at_ceiling.unique(dim=0)) > 2
        if pinned and top > -math.inf and not (self.single_logit and top == 0):
            self.reasons.append(
                f"The model's outputs saturate at {top:g}, which hides gradients. "
                "Evaluate the logits before they are squashed or clipped."
            )
