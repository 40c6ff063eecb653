"""`phaseguard report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from phaseguard.cli import options as shared
from phaseguard.cli import output


def report(
    runs: Annotated[list[Path], Argument(help="One or more run folders.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    include_images: shared.IncludeImages = None,
    as_json: shared.Json = False,
) -> None:
    """Write one HTML page that works offline, comparing the runs if there are several."""
    with output.working():
        from phaseguard.report.runs import write_report

        page = write_report(runs, out, include_images=bool(include_images))
    if as_json:
        output.print_json({"report": str(page)})
    else:
        output.say(f"Report: {page}")
