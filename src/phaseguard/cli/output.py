"""Printing results. Standard output holds the result and nothing else."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from phaseguard.text import printable


def working() -> AbstractContextManager[Any]:
    """Whatever users' code and other libraries print meanwhile goes to standard error."""
    return redirect_stdout(sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def say(line: str) -> None:
    Console(soft_wrap=True).print(_plain(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(_plain(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def _plain(text: str) -> Text:
    """Class names and paths are shown, never obeyed as markup or escape codes."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text).encode(encoding, "replace").decode(encoding))


FIGURE_COLUMNS = (
    "clean",
    "robust",
    "95% interval",
    "majority",
    "class mean",
    "worst class",
    "images",
    "reliable",
)


def figures(evaluation: dict[str, Any], class_names: Sequence[str] = ()) -> list[str]:
    worst = min(evaluation["per_class"], key=lambda each: each["robust_accuracy"])
    name = dict(enumerate(class_names)).get(worst["label"], worst["label"])
    low, high = evaluation["robust_interval"]
    return [
        f"{evaluation['clean_accuracy']:.1%}",
        f"{evaluation['robust_accuracy']:.1%}",
        f"{low:.1%} to {high:.1%}",
        f"{evaluation['majority_baseline']:.1%}",
        f"{evaluation['balanced_robust_accuracy']:.1%}",
        f"{worst['robust_accuracy']:.1%} ({name})",
        f"{evaluation['samples']:,}",
        "yes" if evaluation["reliable"] else "NO",
    ]


def say_verdict(result: dict[str, Any]) -> None:
    unit = result.get("unit", "step")
    onset = "" if result["onset"] is None else f" It began at {unit} {result['onset']:,}."
    say(f"Verdict: {result['verdict']}. {result['evidence']}{onset} {result['advice']}".strip())
    if result["next_step"]:
        say(f"Next: {result['next_step']}")


def print_checkpoints(result: dict[str, Any]) -> None:
    """The test figures of whichever checkpoints a run or a diagnosis has."""
    found = {which: result[which] for which in ("initial", "best", "final") if result.get(which)}
    if found:
        print_table(
            ("checkpoint", "epoch", *FIGURE_COLUMNS),
            (
                [which, each.get("epoch", ""), *figures(each, result["class_names"])]
                for which, each in found.items()
            ),
        )
        say_doubts(found.values())


def say_doubts(evaluations: Iterable[dict[str, Any]]) -> None:
    for reason in dict.fromkeys(reason for each in evaluations for reason in each["reasons"]):
        say(f"Unreliable: {reason}")
