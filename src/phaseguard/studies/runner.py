"""Training many runs into one store of folders, each named by its identity."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from phaseguard.api import run_plan
from phaseguard.data import Source, load_source
from phaseguard.errors import InputError, first_line
from phaseguard.progress import progress_bar, silence
from phaseguard.runs import Record, RunFolder
from phaseguard.runs.storage import read_json, write_json
from phaseguard.sweeps.places import Place, Resources, open_place
from phaseguard.sweeps.tables import Row, row_of
from phaseguard.training.plan import plan_of

Settings = dict[str, Any]
"""Keywords of `train`, with `model` and `data`."""

_DIGITS, _MARKER = 16, "study.json"
_AN_OBJECT = False
"""Stands for data that came from Python, which travels apart from the job."""


@dataclass(frozen=True)
class _Job:
    settings: Settings
    fetch: Callable[[], Source]
    shared_by: int
    report: bool
    home: Path

    def __call__(self, device: torch.device, folder: Path) -> None:
        with silence():
            plan = plan_of(self.settings | {"device": device}, lambda *_, **__: self.fetch())
            plan = replace(plan, shared_by=self.shared_by, home=self.home)
            began = time.perf_counter()
            run_plan(plan, folder, progress=False, began=began, report=self.report)


@dataclass(frozen=True)
class Planned:
    """A run that has been checked and named."""

    folder: Path
    settings: Settings
    source: Source


@dataclass(frozen=True)
class Outcome:
    folder: Path
    error: str = ""

    def record(self) -> Record:
        return Record.read(self.folder)

    def row(self) -> Row:
        figures = {"verdict": "failed"} if self.error else row_of(self.record())
        return figures | {"run": self.folder.name, "error": self.error}


class Runner:
    """Its workers last until it is closed, and keep their data and compiled code meanwhile."""

    def __init__(
        self, store: Path, resources: Resources, *, progress: bool, reports: bool = True
    ) -> None:
        self.store, self._resources = store.expanduser().absolute(), resources
        self._progress, self._reports = progress, reports
        self._sources: dict[Any, tuple[Source, Any]] = {}
        self._shared: dict[int, Callable[[], Source]] = {}
        self._place: Place | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._place:
            self._place.close()

    def read(self, data: Any, **how: Any) -> Source:
        """`load_source`, once for each data set."""
        given = data, how["val"], how["test"], how["groups"]
        key: Any = tuple(each if isinstance(each, str | Path) else id(each) for each in given)
        key += (how["root"], how["bounds"], how["image_size"], how["stream"])
        if key not in self._sources:
            self._sources[key] = load_source(data, **how), given  # alive, so that no id is reused
        return self._sources[key][0]

    def plan(self, settings: Settings) -> Planned:
        sources: list[Source] = []

        def read(data: Any, **how: Any) -> Source:
            sources.append(self.read(data, **how))
            return sources[0]

        # The driver of a cluster may have no GPU, and the device is no part of the identity.
        with silence():
            plan = plan_of(settings | {"device": "cpu"}, read)
        light = {
            role: origin or _AN_OBJECT for role, origin in plan.origins.items() if role != "model"
        }
        return Planned(self.store / plan.folder_name(_DIGITS), settings | light, sources[0])

    def plan_all(self, runs: Sequence[Settings]) -> list[Planned]:
        planned = []
        with progress_bar("Checking", len(runs), show=self._progress) as report:
            for settings in runs:
                planned.append(self.plan(settings))
                report(len(planned), "")
        return planned

    def place(self, device: Any, runs: int) -> Place:
        self._place = self._place or open_place(self._resources, device, runs)
        return self._place

    def run(
        self, planned: Sequence[Planned], expected: int | None = None, shared_by: int | None = None
    ) -> list[Outcome]:
        """Train those that are unfinished.

        `expected` is how many runs there will be in all, and `shared_by` how many of a worker's
        will use the same compiled code.
        """
        distinct = {each.folder: each for each in planned}
        missing = [each for each in distinct.values() if not RunFolder(each.folder).finished]
        errors: dict[Path, str] = {}
        if missing:
            # From the whole study and not from what is left, so that resuming changes no rounding.
            expected = expected or len(distinct)
            place = self.place(missing[0].settings.get("device"), expected)
            futures = {
                place.submit(
                    self._job(each, place, shared_by or max(1, expected // place.size)), each.folder
                ): each.folder
                for each in missing
            }
            done = len(distinct) - len(missing)
            with progress_bar("Runs", len(distinct), show=self._progress, done=done) as report:
                for future in as_completed(futures) if place.size > 1 else list(futures):
                    folder = futures.pop(future)
                    try:
                        place.collect(future, folder)
                    except Exception as error:  # a user's model may raise anything
                        errors[folder] = (
                            str(error) if isinstance(error, InputError) else first_line(error)
                        )
                    done += 1
                    report(done, f"{done} of {len(distinct)}, {len(errors)} failed")
        return [Outcome(each.folder, errors.get(each.folder, "")) for each in planned]

    def _job(self, planned: Planned, place: Place, shared_by: int) -> _Job:
        if id(planned.source) not in self._shared:
            self._shared[id(planned.source)] = place.share(replace(planned.source))
        return _Job(
            planned.settings,
            self._shared[id(planned.source)],
            shared_by,
            self._reports,
            planned.folder,
        )


def split_resources(settings: Settings) -> tuple[Resources, Settings]:
    names = Resources.__annotations__
    rest = {name: value for name, value in settings.items() if name not in names}
    return Resources(**{name: settings[name] for name in names if name in settings}), rest


def prepare_folder(out: str | Path, kind: str, own: Sequence[str]) -> Path:
    """A study overwrites its own files, so the folder must be its own or lack those names."""
    folder = Path(out).expanduser()
    marker = folder / _MARKER
    if marker.exists() and read_json(marker) == {"kind": kind}:
        return folder
    for name in (*own, _MARKER):
        if (folder / name).exists():
            raise InputError(f"{folder} already holds {name}. Choose a new or empty folder.")
    try:
        (folder / "runs").mkdir(parents=True, exist_ok=True)
        write_json(marker, {"kind": kind})
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({first_line(error)}).") from None
    return folder
