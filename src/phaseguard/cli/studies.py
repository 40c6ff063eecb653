"""`phaseguard sweep` and `phaseguard critical-eps`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from phaseguard.cli import options as shared
from phaseguard.cli import output
from phaseguard.cli.settings import check_names, takes_settings
from phaseguard.errors import InputError

_PLACES = ("out", "workers", "ray", "cpus", "gpus")


def _values(text: str) -> list[Any]:
    """Values between commas, read as TOML where they are TOML and otherwise as text."""

    def parsed(item: str, otherwise: Any) -> Any:
        try:
            return tomllib.loads(f"value = {item}")["value"]
        except tomllib.TOMLDecodeError:
            return otherwise

    items = [item.strip() for item in text.split(",") if item.strip()]
    return parsed(f"[{text}]", [parsed(item, item) for item in items])


@takes_settings()
def sweep(
    settings: dict[str, Any],
    axes: Annotated[
        list[str] | None,
        Option("--grid", metavar="NAME=A,B,...", help="A setting and its values. Repeat it."),
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, help="Train each point with this many seeds.")
    ] = None,
    out: Annotated[Path | None, Option(help="[default: runs/sweep]")] = None,
    workers: shared.Workers = None,
    ray: shared.Ray = None,
    cpus: shared.Cpus = None,
    gpus: shared.Gpus = None,
    as_json: shared.Json = False,
) -> None:
    """Train a grid of settings. Finished runs are never repeated."""
    with output.working():
        from phaseguard import studies

        grid = _grid(settings)
        check_names(grid | settings, ("model", "data", "eps"), _PLACES)
        settings.setdefault("out", "runs/sweep")
        result = studies.sweep(grid=grid, **settings)
    if as_json:
        output.print_json(result.to_dict())
    else:
        _print_means(result.means, [name for name in grid if name != "seed"])
        for row in result.failed:
            output.say(f"{row['run']} failed: {row['error']}")
        output.say(f"Tables and report.html are in {result.path}")
    if result.failed:
        raise Exit(1)


def _grid(settings: dict[str, Any]) -> dict[str, Any]:
    grid = settings.pop("grid", {})
    if not isinstance(grid, dict):
        raise InputError(
            "In a config file, grid is a table: [grid], then lines like eps = [0.1, 0.2]."
        )
    axes = [shared.pair(each, "--grid") for each in settings.pop("axes", ())]
    if len(dict(axes)) < len(axes):
        raise InputError("--grid names a setting twice. Give its values together: NAME=A,B.")
    grid |= {name: _values(text) for name, text in axes}
    if "seeds" in settings:
        count, first = settings.pop("seeds"), settings.get("seed", 0)
        if not (isinstance(count, int) and isinstance(first, int)):
            raise InputError("seeds is a count. To list them, put seed in the grid.")
        if "seed" in grid:
            raise InputError("Give either --seeds or seed in the grid, not both.")
        grid["seed"] = range(first, first + count)
    return grid


def _print_means(means: list[dict[str, Any]], names: list[str]) -> None:
    def shown(row: dict[str, Any], name: str) -> str:
        mean, low, high = (row.get(name + end) for end in ("", "_low", "_high"))
        spread = "" if low is None else f" ({low:.1%} to {high:.1%})"
        return "" if mean is None else f"{mean:.1%}{spread}"

    columns = {
        "robust, best": "best_robust_accuracy",
        "robust, final": "final_robust_accuracy",
        "majority": "majority_baseline",
        "worst class": "final_worst_class_accuracy",
    }
    output.print_table(
        (*names, *columns, "verdicts"),
        (
            [*(row[n] for n in names), *(shown(row, c) for c in columns.values()), row["verdicts"]]
            for row in means
        ),
    )


@takes_settings("eps")
def critical_eps(
    settings: dict[str, Any],
    low: Annotated[str | None, Option(help="The least budget to try.")] = None,
    high: Annotated[str | None, Option(help="The greatest budget to try.")] = None,
    method: Annotated[str | None, Option(help="[default: fgsm]")] = None,
    steps: Annotated[
        str | None, Option(metavar="S,S,...", help="Search for each of these step counts.")
    ] = None,
    tolerance: Annotated[
        str | None, Option(help="The widest interval to accept. [default: range / 7]")
    ] = None,
    max_runs: Annotated[int | None, Option(help="For each search. [default: 24]")] = None,
    out: Annotated[Path | None, Option(help="[default: runs/critical-eps]")] = None,
    workers: shared.Workers = None,
    ray: shared.Ray = None,
    cpus: shared.Cpus = None,
    gpus: shared.Gpus = None,
    as_json: shared.Json = False,
) -> None:
    """Find the budget at which half of the runs collapse."""
    if isinstance(settings.get("steps"), str):
        settings["steps"] = _values(settings["steps"])
    settings.setdefault("out", "runs/critical-eps")
    with output.working():
        from phaseguard import studies

        check_names(settings, ("model", "data", "low", "high"), ("tolerance", "max_runs", *_PLACES))
        found = studies.critical_eps(**settings)
    searches = [each.to_dict() for each in (found if isinstance(found, list) else [found])]
    if as_json:
        output.print_json(searches[0] if len(searches) == 1 else {"searches": searches})
        return
    for each in searches:
        heading = f"{each['steps']}-step attack: " if each["steps"] else ""
        output.say(f"{heading}{each['finding']} {each['runs']} runs, {each['passes']:,} passes.")
    output.say(f"The set-up and the phase diagram are in {Path(settings['out']) / 'report.html'}")
