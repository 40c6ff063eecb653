"""Describing what a run depends on, so that an edit never returns a stale result."""

import dataclasses
import dis
import functools
import hashlib
import itertools
import json
import math
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from phaseguard.data import Split

# Code from these is named, not hashed; their versions are recorded with the run.
_LIBRARIES = {"phaseguard", "torch", "torchvision", "timm", "numpy", *sys.stdlib_module_names}
_MODULE_INTERNALS = set(vars(nn.Module()))
# Python 3.14 generates these for class annotations. Their closure is the whole class namespace,
# which includes __firstlineno__.
_ANNOTATION_FUNCTIONS = {"__annotate__", "__annotate_func__"}
_HASHES: WeakKeyDictionary[Split, str] = WeakKeyDictionary()


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for name, tensor in tensors.items():
        _feed(hasher, name, tensor.shape, [tensor])
    return hasher.hexdigest()[:32]


def hash_split(split: Split) -> str:
    """The same whether the images are in memory or streamed."""
    if split not in _HASHES:
        hasher, (channels, *size) = hashlib.sha256(), split.image_shape
        pieces = (piece.permute(0, 2, 3, 1) for piece in split.in_pieces())
        _feed(hasher, "x", (len(split), *size, channels), pieces)
        _feed(hasher, "y", split.labels.shape, [split.labels])
        _HASHES[split] = hasher.hexdigest()[:32]
    return _HASHES[split]


def _feed(hasher: Any, name: str, shape: Iterable[int], pieces: Iterable[Tensor]) -> None:
    for number, piece in enumerate(pieces):
        if not number:
            hasher.update(repr((name, piece.dtype, tuple(shape))).encode())
        hasher.update(piece.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def describe(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """A method or setting as JSON. Users' code, and the values that it reads, become a hash."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, bool | int | float | str | None):
        return value
    if id(value) in _within:
        return "cycle"
    inner = functools.partial(describe, _within=(*_within, id(value)))
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, dict):
        return {str(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return {"tensor": hash_tensors({"": value})}
    if isinstance(value, np.ndarray | np.generic):
        return {"array": digest([value.shape, hashlib.sha256(value.tobytes()).hexdigest()])}
    if isinstance(value, nn.Module):
        return describe_model(value, _within)
    if isinstance(value, functools.partial):
        return {"partial": inner([value.func, value.args, value.keywords])}
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, Path | torch.dtype | torch.device | range | types.BuiltinFunctionType):
        return str(value).partition(" at 0x")[0]
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, type | types.FunctionType):
        if _is_library(value):
            return value.__qualname__
        read = [[_code(each.__code__), inner(_read_by(each))] for each in _functions(value)]
        return f"{value.__qualname__} {digest([read, inner(_class_settings(value))])}"
    if dataclasses.is_dataclass(value) or not _is_library(type(value)):
        return {"kind": inner(type(value)), **inner(getattr(value, "__dict__", {}))}
    return type(value).__qualname__


def describe_model(model: nn.Module, _within: tuple[int, ...] = ()) -> dict[str, str]:
    """Hashes of a module's weights, and of its layers: their code, settings and hooks."""
    within = (*_within, *map(id, model.modules()))
    kinds = list(dict.fromkeys(map(type, model.modules())))
    layers = [
        [
            name,
            kinds.index(type(layer)),
            {key: value for key, value in vars(layer).items() if key not in _MODULE_INTERNALS},
            [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()],
            [weight.requires_grad for weight in layer.parameters(recurse=False)],
        ]
        for name, layer in model.named_modules()
    ]
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {
        "weights": hash_tensors(tensors),
        "structure": digest(describe([kinds, layers], within)),
    }


def _is_library(definition: type | types.FunctionType) -> bool:
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES


def _members(definition: type | types.FunctionType) -> Iterator[tuple[str, Any]]:
    for owner in getattr(definition, "__mro__", ()):
        if not _is_library(owner):
            for name in sorted(vars(owner).keys() - _ANNOTATION_FUNCTIONS):
                yield name, vars(owner)[name]


def _functions(definition: type | types.FunctionType) -> list[types.FunctionType]:
    """The function itself, or the methods that a user wrote for a class."""
    members = [definition, *(member for _, member in _members(definition))]
    inside = [getattr(each, "__func__", None) or getattr(each, "fget", each) for each in members]
    inside += [each.__wrapped__ for each in inside if hasattr(each, "__wrapped__")]
    return [
        each for each in inside if isinstance(each, types.FunctionType) and not _is_library(each)
    ]


def _class_settings(definition: type | types.FunctionType) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for name, member in _members(definition)
        if not name.startswith(("__", "_abc")) and not isinstance(member, types.FunctionType)
    ]


def _code(code: Any) -> Any:
    """Bytecode, which a notebook's functions have too, and which ignores comments and lines."""
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    if not isinstance(code, types.CodeType):
        return repr(code)
    if "__firstlineno__" in code.co_names:
        return _list_class_instructions(code)
    return [code.co_code.hex(), code.co_names, [_code(constant) for constant in code.co_consts]]


def _list_class_instructions(class_body: types.CodeType) -> list[Any]:
    """The instructions of a nested class statement, without the one that loads its line number."""
    # The line number can shift constant indices and byte offsets, so neither is hashed.
    instructions = [
        item for item in dis.get_instructions(class_body) if item.opname != "EXTENDED_ARG"
    ]
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    return [
        [
            instruction.opname,
            indices.get(instruction.argval)
            if instruction.opcode in dis.hasjrel
            else _code(instruction.argval),
        ]
        for instruction, following in itertools.pairwise(instructions)
        if (following.opname, following.argval) != ("STORE_NAME", "__firstlineno__")
    ]


def _names(code: types.CodeType) -> set[str]:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names, nested))


def _read_by(function: types.FunctionType) -> list[Any]:
    """The defaults, closure and globals of a function, and what it takes from users' modules."""
    if "site-packages" in function.__code__.co_filename:  # would lead through a whole library
        return []
    names = sorted(_names(function.__code__))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in list(found):
        if isinstance(module, types.ModuleType) and _is_users(module):
            found += [vars(module)[name] for name in names if name in vars(module)]
    return [function.__defaults__, function.__kwdefaults__, found]


def _is_users(module: types.ModuleType) -> bool:
    """Whether a module is the user's own, and not an installed one."""
    file = getattr(module, "__file__", None) or "site-packages"
    return "site-packages" not in file and module.__name__.partition(".")[0] not in _LIBRARIES
