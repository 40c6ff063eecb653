"""`phaseguard demo`."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from phaseguard.cli import options as shared
from phaseguard.cli import output

_EPS, _EPOCHS = 0.3, 10
_RUNS: dict[str, dict[str, Any]] = {
    # On the cyclic schedule FGSM collapses too, but how well it then scores under FGSM is luck.
    "fgsm": {"schedule": "cosine", "lr": 0.1},
    "auto": {},
}


def demo(
    out: Annotated[Path, Option(help="Where the runs and the report go.")] = Path("runs/demo"),
    seed: int = 0,
    as_json: shared.Json = False,
) -> None:
    """Watch FGSM training collapse beside `auto` holding, on bundled digits."""
    began = time.perf_counter()
    with output.working():
        from phaseguard.report.runs import write_report

        runs = {name: _run(out / name, name, seed) for name in _RUNS}
        page = write_report([out / name for name in _RUNS], out / "report.html")
    if as_json:
        output.print_json(
            {"runs": runs, "report": str(page), "seconds": time.perf_counter() - began}
        )
        return
    output.say(f"small-cnn on mnist-5k at eps = {_EPS}. Test accuracy of the final weights:")
    output.print_table(
        ("trained with", "FGSM", *output.FIGURE_COLUMNS, "verdict"),
        (
            [name, f"{run['fgsm']:.1%}", *output.figures(run["final"]), run["verdict"]]
            for name, run in runs.items()
        ),
    )
    for name, run in runs.items():
        output.say(f"{name}: {run['evidence']}")
    output.say(f"Both had {_EPOCHS} epochs: fgsm on the cosine schedule, and auto on its own.")
    output.say(f"Took {time.perf_counter() - began:.0f} s. Report: {page}")


def _run(out: Path, method: str, seed: int) -> dict[str, Any]:
    from phaseguard import diagnose, evaluate, train
    from phaseguard.data import load_split

    settings = {"method": method, "epochs": _EPOCHS, "seed": seed, "out": out, **_RUNS[method]}
    run, test = train("small-cnn", "mnist-5k", _EPS, **settings), load_split("mnist-5k", "test")
    pgd = evaluate(run.final_model, test.images, test.labels, _EPS, attack="pgd-50", progress=False)
    fgsm = diagnose(out).figures["weak"]["fgsm"]
    return run.to_dict() | {"fgsm": fgsm, "pgd-50": pgd.robust_accuracy}
