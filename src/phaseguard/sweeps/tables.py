"""A row for each run, means over seeds, and both as CSV."""

import csv
import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from phaseguard.runs import CHECKPOINTS, Record
from phaseguard.runs.storage import write_atomically

Row = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
AVERAGED = tuple(
    f"{which}_{kind}_accuracy" for which in CHECKPOINTS for kind in ("robust", "clean")
)


def row_of(record: Record) -> Row:
    """Nothing here depends on the clock, so a resumed sweep gives the table of an unbroken one."""
    result = record.result
    assert result
    row = {"verdict": result["verdict"]["kind"], "onset": result["verdict"].get("onset")}
    for which in CHECKPOINTS:
        figures = result[which]["evaluation"]
        row |= {
            f"{which}_epoch": result[which]["epoch"],
            f"{which}_robust_accuracy": figures["robust_accuracy"],
            f"{which}_clean_accuracy": figures["clean_accuracy"],
            f"{which}_worst_class_accuracy": min(
                c["robust_accuracy"] for c in figures["per_class"]
            ),
            f"{which}_reliable": figures["reliable"],
        }
    return row | {
        "final_fgsm_accuracy": result.get("weak", {}).get("fgsm"),
        "majority_baseline": figures["majority_baseline"],
        "passes": result["passes"],
    }


def mean_and_interval(values: Sequence[float]) -> tuple[float | None, float | None, float | None]:
    """Student's 95% interval for the mean of some accuracies. It needs two of them."""
    if len(values) < 2:
        return (values[0] if values else None), None, None
    mean, count = fmean(values), len(values)
    half = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return mean, max(0.0, mean - half), min(1.0, mean + half)


def grouped(rows: Sequence[Row], names: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    """By their values in these columns, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in names), []).append(row)
    return groups


def means_over_seeds(rows: Sequence[Row], swept: Sequence[str]) -> list[Row]:
    names = [name for name in swept if name != "seed"]
    groups = grouped(rows, names)
    return [dict(zip(names, key, strict=True)) | _summary(group) for key, group in groups.items()]


def _summary(group: list[Row]) -> Row:
    done = [row for row in group if not row["error"]]
    kinds = Counter(row["verdict"] for row in group)
    summary: Row = {"runs": len(done), "verdicts": ", ".join(f"{n} {k}" for k, n in kinds.items())}
    for name in AVERAGED:
        mean, low, high = mean_and_interval([row[name] for row in done])
        summary |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    for name in ("final_worst_class_accuracy", "majority_baseline"):
        summary[name] = fmean(row[name] for row in done) if done else None
    return summary


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    file = io.StringIO()
    writer = csv.DictWriter(
        file, list({name: None for row in sorted(rows, key=len, reverse=True) for name in row})
    )
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    write_atomically(path, file.getvalue().encode("utf-8", "backslashreplace"))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return float(f"{value:.10g}") if isinstance(value, float) else value
