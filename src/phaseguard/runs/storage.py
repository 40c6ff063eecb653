"""Files that are whole or absent, and that hold no code."""

import json
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from phaseguard.errors import InputError, first_line

PARTIAL = ".partial"
_NESTS = ("state_dict", "model_state_dict", "model", "net")


def write_atomically(path: Path, content: bytes, previous: Path | None = None) -> None:
    """What was there is kept as `previous`, if that is given."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if previous and path.exists():
            path.replace(previous)
        partial.replace(path)
    except OSError as error:  # a failed write names no file
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, EOFError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}).") from None


def write_json(path: Path, document: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(document, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    with _reading(path):
        return json.loads(path.read_bytes())


def write_json_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    lines = (json.dumps(row, allow_nan=False) + "\n" for row in rows)
    write_atomically(path, "".join(lines).encode())


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    with _reading(path):
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def snapshot(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU. safetensors refuses channels-last and shared memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    write_atomically(path, save(snapshot(weights)))


def read_weights(source: Path | Mapping[str, Any]) -> dict[str, Tensor]:
    """From safetensors, or from a state dict that `torch.save` wrote. Never runs code."""
    saved = source if isinstance(source, Mapping) else _load(source.expanduser())
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in _NESTS if isinstance(saved.get(key), Mapping)), saved)
    if not isinstance(saved, Mapping) or not all(map(torch.is_tensor, saved.values())):
        held = f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise InputError(f"The weights hold {held}, not a state dict. Save model.state_dict().")
    return dict(saved)


def _load(path: Path) -> Any:
    with _reading(path):
        if path.suffix == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("it is not a plain state dict; save model.state_dict()") from None


def pack_tree(tree: Any) -> bytes:
    """Nested dicts, lists and tuples of tensors and plain values, as one safetensors file."""
    tensors: dict[str, Tensor] = {}

    def pack(node: Any) -> Any:
        if isinstance(node, Tensor):
            name = str(len(tensors))
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, dict):
            return {"dict": [[pack(key), pack(value)] for key, value in node.items()]}
        if isinstance(node, tuple):
            return {"tuple": [pack(item) for item in node]}
        return [pack(item) for item in node] if isinstance(node, list) else node

    outline = json.dumps(pack(tree))
    return save(snapshot(tensors), {"tree": outline})


def read_tree(path: Path) -> Any:
    with _reading(path), safe_open(path, "pt") as file:

        def unpack(node: dict[str, Any]) -> Any:
            if "tensor" in node:
                return file.get_tensor(node["tensor"]).clone()  # off the file, soon replaced
            return dict(node["dict"]) if "dict" in node else tuple(node["tuple"])

        return json.loads(file.metadata()["tree"], object_hook=unpack)
