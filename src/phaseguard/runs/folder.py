"""The run folder, the only stored format."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from torch import Tensor

from phaseguard.errors import InputError, first_line, look_up
from phaseguard.progress import announce
from phaseguard.runs import storage

FORMAT_VERSION = 3
CHECKPOINTS = ("best", "final")
INITIAL = "initial"
"""A fine-tuning run keeps and evaluates these weights too."""
_LOCK = ".lock"
Optional = Literal["monitor", "analysis"]
"""The files that format 1 lacks."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.teachers = self.path / "teachers"
        self.report = self.path / "report.html"
        self._epochs = self.path / "epochs"
        self._config = self.path / "config.json"
        self._metrics = self.path / "metrics.jsonl"
        self._result = self.path / "result.json"
        self._state = self.path / "state.safetensors"
        self._previous_state = self.path / "state-before.safetensors"

    @property
    def started(self) -> bool:
        return self._config.exists()

    @property
    def finished(self) -> bool:
        return self._result.exists()

    @contextmanager
    def claim(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for the run with this identity, unless it belongs to anything else."""
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_owner(identity)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path} ({first_line(error)}).") from None
        try:
            self._check_owner(identity)  # another process may have come and gone meanwhile
            yield
        finally:
            lock.release()

    def _check_owner(self, identity: dict[str, Any]) -> None:
        if self.started:
            changes = list(_differences(self.read_config()["identity"], identity))
            if changes:
                changes.sort(key=lambda change: not change.startswith("method.name"))
                raise InputError(
                    f"{self.path} holds a different run: {'; '.join(changes[:5])}. "
                    "Choose another output folder, or delete this one."
                )
            return
        for entry in self.path.iterdir():
            ours = entry == self.teachers or entry.suffix == storage.PARTIAL
            if not (ours or entry.name.startswith(".")):
                raise InputError(
                    f"{self.path} is not a run folder and already holds {entry.name!r}. "
                    "Choose a new or empty folder."
                )

    def write_config(self, config: dict[str, Any]) -> None:
        storage.write_json(self._config, {"format_version": FORMAT_VERSION, **config})

    def read_config(self) -> dict[str, Any]:
        if not self.started:
            raise InputError(f"{self.path} is not a run folder: it has no {self._config.name}.")
        config = storage.read_json(self._config)
        version = config.get("format_version") if isinstance(config, dict) else None
        if not isinstance(version, int):
            raise InputError(f"{self._config} was not written by Phaseguard.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this Phaseguard reads up to "
                f"{FORMAT_VERSION}. Upgrade Phaseguard."
            )
        return config

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        storage.write_json_lines(self._metrics, rows)

    def read_metrics(self) -> list[dict[str, Any]]:
        started_only = not (self.finished or self._metrics.exists())
        return [] if started_only else storage.read_json_lines(self._metrics)

    def write_optional(self, name: Optional, document: dict[str, Any]) -> None:
        storage.write_json(self.path / f"{name}.json", document, indent=None)

    def read_optional(self, name: Optional) -> dict[str, Any] | None:
        path = self.path / f"{name}.json"
        return storage.read_json(path) if path.exists() else None

    def kept_epochs(self) -> list[int]:
        stems = (path.stem for path in self._epochs.glob("*.safetensors"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _weights(self, which: str | int) -> Path:
        return (self._epochs if isinstance(which, int) else self.path) / f"{which}.safetensors"

    def write_weights(self, which: str | int, weights: Mapping[str, Tensor]) -> None:
        self._weights(which).parent.mkdir(exist_ok=True)
        storage.write_weights(self._weights(which), weights)

    def read_weights(self, which: str | int) -> dict[str, Tensor]:
        """The "best", "final" or "initial" weights, or those kept at the end of an epoch."""
        choices: dict[str, str | int] = {str(each): each for each in self.kept_epochs()}
        named = (*CHECKPOINTS, INITIAL) if self._weights(INITIAL).exists() else CHECKPOINTS
        path = self._weights(look_up("checkpoint", str(which), choices | {n: n for n in named}))
        if not (self.finished or path.exists()):
            raise InputError(f"{self.path} is unfinished and has no {which} weights yet.")
        return storage.read_weights(path)

    def write_state(self, state: dict[str, Any]) -> None:
        """Two saves are kept, so that damage to the newer one costs only the work between them."""
        content = storage.pack_tree(state)
        storage.write_atomically(self._state, content, self._previous_state)
        if not self._previous_state.exists():
            storage.write_atomically(self._previous_state, content)

    def read_state(self) -> dict[str, Any] | None:
        saves = [path for path in (self._state, self._previous_state) if path.exists()]
        for path in saves:
            try:
                state = storage.read_tree(path)
            except InputError as error:
                if path == saves[-1]:
                    raise InputError(
                        f"{error} Restore it, or train in another folder: this one keeps the best "
                        "weights so far."
                    ) from None
                announce(f"{error} Going on from the save before it.")
            else:
                path.replace(self._state)  # or the next save would keep the damaged one
                return state
        return None

    def _drop_state(self) -> None:
        for path in (self._state, self._previous_state):
            path.unlink(missing_ok=True)

    def pack(self) -> dict[str, bytes]:
        """Every file, to send to a machine that cannot see this folder."""
        files = (path for path in self.path.rglob("*") if path.is_file() and path.name != _LOCK)
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in files}

    def unpack(self, files: Mapping[str, bytes]) -> None:
        """The config comes first and the result last, as in a run that was trained here."""
        for name in sorted(
            files, key=lambda n: (n == self._result.name) - (n == self._config.name)
        ):
            path = self.path / name
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise InputError(f"A worker sent the file {name!r}, which lies outside its run.")
            path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(path, files[name])
        if self.finished:
            self._drop_state()

    def finish(self, result: dict[str, Any]) -> None:
        storage.write_json(self._result, result)
        self._drop_state()

    def read_result(self) -> dict[str, Any]:
        return storage.read_json(self._result)


def _differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name} was {str(old)[:60]} and is now {str(new)[:60]}"
