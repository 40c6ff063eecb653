"""`sweep`: a grid of runs, with its tables and its report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phaseguard.errors import InputError
from phaseguard.report.studies import write_sweep_page
from phaseguard.studies.runner import Runner, prepare_folder, split_resources
from phaseguard.sweeps.grid import expand, label
from phaseguard.sweeps.tables import Row, means_over_seeds, write_csv

_FILES = ("runs.csv", "means.csv", "report.html")
_OUTSIDE_IDENTITY = {
    "device",
    "compile",
    "cuda_graphs",
    "data_root",
    "include_images",
    "stream",
    "tensorboard",
}


@dataclass(frozen=True)
class Sweep:
    rows: list[Row] = field(repr=False)
    """One for each run. Its folder is `path / "runs" / row["run"]`."""
    means: list[Row] = field(repr=False)
    """Over seeds, with 95% intervals."""
    path: Path

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["error"]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": self.rows,
            "means": self.means,
            "failed": len(self.failed),
            "out": str(self.path),
        }


def sweep(
    model: Any = None,
    data: Any = None,
    *,
    grid: Mapping[str, Any],
    out: str | Path,
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Train every combination in `grid`, which maps any of `train`'s arguments to a list.

    `settings` are `train`'s, and `workers`, or `ray` with `cpus` and `gpus`. Runs that are
    finished in `out` are not repeated, and one that fails is recorded and tried again next time.
    """
    resources, shared = split_resources({"model": model, "data": data, **settings})
    points = expand(grid)
    shared = {
        name: value
        for name, value in shared.items()
        if name not in grid and (value is not None or name == "bounds")
    }
    for name in {"model", "data", "eps"} - shared.keys() - grid.keys():
        raise InputError(f"Give {name}, as a setting or in the grid.")
    for name in _OUTSIDE_IDENTITY & grid.keys():
        raise InputError(f"{name} is no part of a run's identity, so it cannot be swept.")
    with Runner(Path(out) / "runs", resources, progress=progress) as runner:
        planned = runner.plan_all([shared | point for point in points])
        folder = prepare_folder(out, "sweep", _FILES)
        outcomes = runner.run(planned)
    # Two spellings of one value are one run, which must not count twice in a mean.
    by_run = {
        outcome.folder: {name: label(value) for name, value in point.items()} | outcome.row()
        for point, outcome in zip(points, outcomes, strict=True)
    }
    rows, swept = list(by_run.values()), list(points[0])
    means = means_over_seeds(rows, swept)
    write_csv(folder / "runs.csv", rows)
    write_csv(folder / "means.csv", means)
    described = {name: label(value) for name, value in shared.items()}
    write_sweep_page(folder / "report.html", rows, means, swept, described)
    return Sweep(rows, means, folder)
