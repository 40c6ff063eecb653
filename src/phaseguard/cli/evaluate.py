"""`phaseguard evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from phaseguard.cli import options as shared
from phaseguard.cli import output


def evaluate(
    run: Annotated[
        Path | None, Argument(help="A run folder; or give --model and --weights.")
    ] = None,
    which: Annotated[str | None, Option(help="best, final or a kept epoch.")] = None,
    model: shared.Model = None,
    weights: shared.Weights = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    data: shared.Data = None,
    eps: Annotated[
        list[str] | None, Option(help="The budget, such as 8/255. Repeat it for a curve.")
    ] = None,
    norm: shared.Norm = None,
    bounds: shared.PixelBounds = None,
    attack: Annotated[
        str, Option(help="cascade, autoattack, fgsm, pgd-STEPS or pgd-STEPS-RESTARTS.")
    ] = "cascade",
    step_size: Annotated[float | None, Option(help="PGD's step, in budgets.")] = None,
    test_size: shared.TestSize = None,
    image_size: shared.ImageSize = None,
    batch_size: shared.BatchSize = None,
    seed: shared.Seed = None,
    data_root: shared.DataRoot = None,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Measure robust accuracy on test images."""
    flags = shared.given(locals())
    del flags["as_json"]
    with output.working():
        from phaseguard.stored import evaluate_run, evaluate_weights

        results, class_names = (evaluate_run if run else evaluate_weights)(**flags)
    documents = [result.to_dict() for result in results]
    if as_json:
        output.print_json(documents[0] if len(documents) == 1 else {"curve": documents})
        return
    output.print_table(
        ("threat", *output.FIGURE_COLUMNS),
        ([result.threat, *output.figures(result.to_dict(), class_names)] for result in results),
    )
    if len(documents) == 1:
        _print_details(documents[0])
    output.say_doubts(documents)


def _print_details(result: dict[str, Any]) -> None:
    output.say("")
    output.print_table(
        ("stage", "attacked", "broken", "passes", "seconds"),
        (
            [s["name"], s["attacked"], s["broken"], f"{s['passes']:,}", f"{s['seconds']:.1f}"]
            for s in result["stages"]
        ),
    )
    for note in result["notes"]:
        output.say(note)
