"""`phaseguard train`."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from phaseguard.cli import options as shared
from phaseguard.cli import output
from phaseguard.cli.settings import check_names, takes_settings


@takes_settings()
def train(
    settings: dict[str, Any],
    out: Annotated[Path | None, Option(help="The run folder. [default: under runs/]")] = None,
    as_json: shared.Json = False,
) -> None:
    """Train one model. The same command resumes an unfinished run."""
    began = time.perf_counter()
    with output.working():
        from phaseguard.api import run_plan
        from phaseguard.training.plan import plan_of

        check_names(settings, ("data", "eps"), ("out",))
        given = settings.pop("out", None)
        plan = plan_of(settings)
        folder = Path(str(given or f"runs/{plan.folder_name()}"))
        result = run_plan(plan, folder, progress=True, began=began).to_dict()
    if not plan.ranks.leads:
        return
    if as_json:
        output.print_json(result)
        return
    output.print_checkpoints(result)
    output.say_verdict(result)
    where = result["report"] or result["out"]
    output.say(f"{result['passes']:,} passes in {result['seconds']:.0f} s. See {where}")
