"""`phaseguard reproduce`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from phaseguard.cli import options as shared
from phaseguard.cli import output


def reproduce(
    names: Annotated[
        list[str] | None,
        Argument(help="Experiments, or the groups theory, co, rebat and all. None lists them."),
    ] = None,
    scale: Annotated[str, Option(help="small, or paper for the published settings.")] = "small",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the runs and a rough time, and train nothing.")
    ] = False,
    out: shared.PapersFolder = Path("runs/papers"),
    data: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="Read a named set from this file.")
    ] = None,
    data_root: shared.DataRoot = None,
    device: shared.Device = None,
    workers: shared.Workers = None,
    ray: shared.Ray = None,
    cpus: shared.Cpus = None,
    gpus: shared.Gpus = None,
    as_json: shared.Json = False,
) -> None:
    """List or run the papers' experiments. They share finished runs."""
    options = shared.given(
        {
            "device": device,
            "workers": workers,
            "ray": ray,
            "cpus": cpus,
            "gpus": gpus,
            "data_root": data_root,
        }
    )
    pairs = (shared.pair(each, "--data") for each in data or ())
    options |= {
        "scale": scale,
        "out": out,
        "data": {name.replace("_", "-"): path for name, path in pairs},
    }
    with output.working():
        from phaseguard import experiments

        if not names:
            key, show = "experiments", _print_list
            found = [
                {"name": name, "title": each.title}
                for name, each in experiments.EXPERIMENTS.items()
            ]
        elif dry_run:
            key, show, found = "runs", _print_plan, experiments.dry_run(names, **options)
        else:
            key, show, found = (
                "experiments",
                _print_results,
                experiments.reproduce(names, **options),
            )
    if as_json:
        output.print_json({key: found})
    else:
        show(found)


def _print_list(found: list[dict[str, Any]]) -> None:
    output.print_table(("experiment", "what it shows"), ([*each.values()] for each in found))


def _print_plan(found: list[dict[str, Any]]) -> None:
    columns = ("experiment", "run", "model", "epochs")
    output.print_table(
        (*columns, "time"),
        (
            [*(run[name] for name in columns), timedelta(seconds=round(run["seconds"]))]
            for run in found
        ),
    )
    total = timedelta(seconds=round(sum(run["seconds"] for run in found)))
    output.say(
        f"At most {len(found):,} runs, in very roughly {total} on this machine. The time comes "
        "from counting operations, and includes runs that may be finished or skipped."
    )


def _print_results(found: list[dict[str, Any]]) -> None:
    for each in found:
        output.say(f"{each['name']}: {each['title']} ({each['seconds']:.0f} s, {each['page']})")
        for claim in each["claims"]:
            output.say(f"  {claim['outcome']}: {claim['paper']} Ours: {claim['ours']}")
