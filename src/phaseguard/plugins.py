"""Finding and calling users' own code."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from phaseguard.errors import InputError, first_line

_DISTRIBUTIONS = {"cv2": "opencv-python-headless"}


def import_callable(path: str) -> Callable[..., Any]:
    """The class or function that `package.module:name` names."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path!r} ({first_line(error)}).") from error
    if not callable(found):
        raise InputError(f"{path!r} is a {type(found).__name__}, not a class or function.")
    return found


def import_extra(package: str, purpose: str) -> Any:
    """An optional dependency."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        if package == "ray" and sys.version_info >= (3, 15):
            raise InputError(
                f"{purpose} needs the package ray, which has no build for Python 3.15 or later. "
                "Use Python 3.14, or omit ray (--ray) to run on local workers."
            ) from None
        name = _DISTRIBUTIONS.get(package, package)
        raise InputError(f"{purpose} needs an extra package: pip install {name}") from None


def open_parameters(factory: Callable[..., Any]) -> set[str]:
    """The parameters that `factory` names and that no `functools.partial` has fixed."""
    fixed = factory.keywords if isinstance(factory, functools.partial) else {}
    return set(inspect.signature(factory).parameters) - set(fixed)


def call_offering[T](factory: Callable[..., T], *arguments: Any, **offered: Any) -> T:
    """Call `factory`, passing only those of the offered keywords that it asks for."""
    wanted = {name: offered[name] for name in open_parameters(factory) & offered.keys()}
    try:
        inspect.signature(factory).bind(*arguments, **wanted)
    except TypeError as error:
        name = getattr(factory, "__name__", repr(factory))
        raise InputError(
            f"Cannot call {name}: {error}. It may ask for: {', '.join(offered) or 'nothing'}."
        ) from None
    return factory(*arguments, **wanted)
