"""Which training steps torch's on-disk cache of compiled code already holds."""

from pathlib import Path

import torch


def is_compile_cached(key: str) -> bool:
    return _get_marker_path(key).exists()


def mark_compile_cached(key: str) -> None:
    path = _get_marker_path(key)
    path.parent.mkdir(exist_ok=True)
    path.touch()


def _get_marker_path(key: str) -> Path:
    """Inside the cache's directory, so that clearing the cache removes the marker."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir()) / "phaseguard" / f"{torch.__version__}-{key}"
