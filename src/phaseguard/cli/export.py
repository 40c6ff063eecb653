"""`phaseguard export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from phaseguard.cli import options as shared
from phaseguard.cli import output


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="The file to write.")] = Path("model.pt2"),
    which: Annotated[str, Option(help="best, final or a kept epoch.")] = "best",
    model: shared.Model = None,
    as_json: shared.Json = False,
) -> None:
    """Write the model as one file that plain PyTorch loads."""
    with output.working():
        from phaseguard import exporting

        path = exporting.export(run, out, which=which, model=model)
    if as_json:
        output.print_json({"model": str(path)})
    else:
        output.say(f"Load it with torch.export.load({str(path)!r}).module()")
