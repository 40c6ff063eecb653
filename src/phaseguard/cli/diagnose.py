"""`phaseguard diagnose`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from phaseguard.cli import options as shared
from phaseguard.cli import output
from phaseguard.errors import InputError


def diagnose(
    source: Annotated[
        Path | None,
        Argument(help="A run folder, or a CSV or JSON Lines log; or give --model and --weights."),
    ] = None,
    beta: Annotated[float | None, Option(help="Definition 2.1: weak accuracy ≥ 1 - beta.")] = None,
    eta: Annotated[float | None, Option(help="Definition 2.1: robust accuracy ≤ eta.")] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE=NAME", help="A log's column for step, strong, weak, clean, train or loss."
        ),
    ] = None,
    scale: Annotated[str | None, Option(help="A log's unit: percent, fraction or mixed.")] = None,
    images: Annotated[
        int | None, Option(help="How many images a log's figures rest on. [default: 1000]")
    ] = None,
    chance: Annotated[
        float | None, Option(help="The commonest class's share, for a log. [default: 0.1]")
    ] = None,
    model: shared.Model = None,
    weights: shared.Weights = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    data: shared.Data = None,
    eps: Annotated[str | None, Option(help="The budget that the weights were trained at.")] = None,
    norm: shared.Norm = None,
    bounds: shared.PixelBounds = None,
    steps: Annotated[int | None, Option(help="Of their training attack. [default: 1]")] = None,
    step_size: Annotated[float | None, Option(help="In budgets. [default: 1/steps]")] = None,
    start_radius: Annotated[float | None, Option(help="In budgets. [default: 0]")] = None,
    test_size: shared.TestSize = None,
    image_size: shared.ImageSize = None,
    data_root: shared.DataRoot = None,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Say what went wrong, when it began and what to do next."""
    flags = shared.given(locals())
    del flags["as_json"]
    with output.working():
        result = _diagnose(flags)
    if as_json:
        output.print_json(result)
        return
    output.print_checkpoints(result)
    if "columns" in result:
        _print_log(result)
    for each in result.get("interventions", ()):
        output.say(f"Step {each['step']:,}: {each['action']}, because {each['reason']}.")
    output.say_verdict(result)


def _diagnose(flags: dict[str, Any]) -> dict[str, Any]:
    from phaseguard import diagnosis
    from phaseguard.accel import pick_device
    from phaseguard.monitoring import CollapseRule
    from phaseguard.stored import open_weights, take_source

    if "source" in flags:
        if "column" in flags:
            flags["columns"] = dict(shared.pair(each, "--column") for each in flags.pop("column"))
        return diagnosis.diagnose(flags.pop("source"), **flags).to_dict()
    if not {"model", "weights", "data", "eps"} <= flags.keys():
        raise InputError(
            "Give a run folder, a log, or all of --model, --weights, --data and --eps."
        )
    rule = CollapseRule(beta=flags.pop("beta", None), eta=flags.pop("eta", None))
    names = {name: flags[name] for name in ("model", "data")}
    network, split, classes = open_weights(**take_source(flags))
    network.to(pick_device(flags.pop("device", None)))
    given = diagnosis.ModelOptions(x=split.images, y=split.labels, bounds=split.bounds, **flags)
    return diagnosis.of_model(network, rule, given, names).to_dict() | {"class_names": classes}


def _print_log(result: dict[str, Any]) -> None:
    output.say(
        "Read " + ", ".join(f"{name!r} as {role}" for role, name in result["columns"].items()) + "."
    )
    for which in ("peak", "last"):
        if reading := result.get(which):
            when = f"{result['unit']} {reading['step']:,}"
            output.say(f"Robust accuracy, {which}: {reading['strong']:.1%} at {when}.")
    output.say(
        f"Assumed: {result['images']:,} images, and {result['chance']:.0%} for always answering "
        "one class (--images, --chance)."
    )
