"""`export`: one file that plain PyTorch loads, without Phaseguard or the model's class."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from phaseguard.errors import InputError, first_line
from phaseguard.models import check_output, copy_model
from phaseguard.models.output import scores_of
from phaseguard.randomness import keyed_generator
from phaseguard.runs import RunFolder, load
from phaseguard.runs.storage import write_atomically

_SUFFIX = ".pt2"
_CHECKED_BATCHES = (1, 5)


class _Scores(nn.Module):
    """A tensor, since loading an output object would need the library that defines it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return scores_of(self.model(x.clone()))


def export(
    source: str | Path | nn.Module,
    out: str | Path,
    *,
    which: str | int = "best",
    model: str | nn.Module | None = None,
    image_shape: Sequence[int] | None = None,
) -> Path:
    """Write a run's model, or a module with its (C, H, W) `image_shape`, for `torch.export.load`.

    `which` and `model` are those of `load`.
    """
    out, extra = Path(out).expanduser(), {}
    if out.suffix != _SUFFIX:
        raise InputError(
            f"torch loads exported models from files that end in {_SUFFIX}, not {out}."
        )
    if not isinstance(source, nn.Module):
        config = RunFolder(source).read_config()
        image_shape = image_shape or [config["shape"][n] for n in ("channels", "height", "width")]
        extra["class_names.json"] = json.dumps(config["class_names"])
        source = load(source, which, model)
    if image_shape is None:
        raise InputError("To export a module, give its image_shape as (channels, height, width).")
    plain = _Scores(copy_model(source)).cpu().float().to(memory_format=torch.contiguous_format)
    images = torch.rand(max(_CHECKED_BATCHES), *image_shape, generator=keyed_generator("export"))
    check_output(plain.eval().requires_grad_(False), images)
    try:
        content = _traced(plain, images, extra)
    except Exception as error:  # a user's model may raise anything
        raise InputError(
            f"torch cannot export this model faithfully ({first_line(error)}). Load the run's "
            "best.safetensors into your own class instead."
        ) from error
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    return out


def _traced(model: nn.Module, images: Tensor, extra: dict[str, str]) -> bytes:
    any_batch = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (images[:2].clone(),), dynamic_shapes=any_batch)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths of this machine
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=extra)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for size in _CHECKED_BATCHES:
        torch.testing.assert_close(loaded(images[:size]), model(images[:size]))
    return file.getvalue()
