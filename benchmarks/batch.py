"""Many resumable runs, one thread each, without the reports that nobody would open."""

import functools
import logging
import multiprocessing
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from phaseguard.api import run_plan
from phaseguard.data import load_source
from phaseguard.runs import Record
from phaseguard.training.config import TrainConfig
from phaseguard.training.plan import make_plan

_read = functools.lru_cache(1)(load_source)


def parser_for(description: str | None, name: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, help="By default under runs/, for each device.")
    parser.set_defaults(name=name)
    parser.add_argument("--workers", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu")
    return parser


def folder_of(options: Any) -> Path:
    """A run's identity leaves the device out, so each device needs a folder of its own."""
    return options.out or Path(f"runs/benchmark-{options.name}-{options.device}")


def _run(folder: Path, settings: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    model, data = settings.pop("model"), settings.pop("data")
    plan = make_plan(model, data, None, None, TrainConfig(**settings), _read)
    run_plan(plan, folder, progress=False, began=time.perf_counter(), report=False)


def run_all(jobs: dict[Any, dict[str, Any]], options: Any) -> dict[Any, Record]:
    """`jobs` maps a tuple, which also names the folder, to a run's settings."""
    folders = {key: folder_of(options) / "-".join(map(str, key)).replace("/", "_") for key in jobs}
    settings = [job | {"device": options.device} for job in jobs.values()]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_run, folders.values(), settings))
    return {key: Record.read(folder) for key, folder in folders.items()}


def robust(record: Record, which: str = "best") -> float:
    return 100 * record.result[which]["evaluation"]["robust_accuracy"]
