"""The page for one run, or for several side by side."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phaseguard.errors import InputError
from phaseguard.report import charts
from phaseguard.report.pages import write_page
from phaseguard.runs import Record

_MOST_RUNS_IN_DETAIL, _MOST_RUNS_IN_ONE_CHART = 4, 7
_MOST_CLASSES_IN_A_TABLE, _MOST_CLASSES_IN_A_PICTURE, _MISTAKES_LISTED = 16, 250, 8
_PAGE_MARK = b'<meta name="generator" content="Phaseguard">'


def write_report(
    runs: str | Path | Sequence[str | Path], out: str | Path, *, include_images: bool = False
) -> Path:
    """One page that works offline. It shows a user's own images only with `include_images`."""
    out = Path(out).expanduser()
    runs = [runs] if isinstance(runs, str | Path) else runs
    if not runs:
        raise InputError("Give at least one run folder.")
    if out.exists() and not (out.is_file() and _PAGE_MARK in out.read_bytes()[:1000]):
        raise InputError(f"{out} exists and is not a Phaseguard report. Choose another file.")
    records = [Record.read(run) for run in runs]
    return write_page(out, "runs.html", **compare(records, include_images))


def compare(records: Sequence[Record], include_images: bool = False) -> dict[str, Any]:
    names = _names(records)
    settings = [dict(_flat(_described(record))) for record in records]
    keys = sorted({key for each in settings for key in each})
    table = {key: [each.get(key, "") for each in settings] for key in keys}
    several, detailed = len(records) > 1, len(records) <= _MOST_RUNS_IN_DETAIL
    return {
        "title": f"{len(records)} runs" if several else names[0],
        "runs": [
            _summary(record, name) | {"detail": detailed and _detail(record, include_images)}
            for record, name in zip(records, names, strict=True)
        ],
        "differences": {key: values for key, values in table.items() if len(set(values)) > 1},
        "overview": 1 < len(records) <= _MOST_RUNS_IN_ONE_CHART
        and charts.robustness_of_each(records, names),
    }


def _names(records: Sequence[Record]) -> list[str]:
    """The paths, without the folders that they share."""
    paths = [record.path.resolve() for record in records]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _described(record: Record) -> dict[str, Any]:
    config, identity = record.config, record.config["identity"]
    given = {name: value or "from Python" for name, value in config["origins"].items()}
    sizes = {f"{name} images": size for name, size in config["split_sizes"].items()}
    rest = {name: value for name, value in identity.items() if name not in ("model", "data")}
    hashes = {"initial model": identity["model"], "data": identity["data"]}
    return (
        given
        | sizes
        | rest
        | {"hash": hashes, "execution": config["execution"], "version": config["versions"]}
    )


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}".lstrip("."))
    else:
        yield name, f"{value:.6g}" if isinstance(value, float) else str(value)


def _summary(record: Record, name: str) -> dict[str, Any]:
    result, checkpoints = record.result, []
    for which, figures in record.checkpoints().items():
        worst = min(figures["per_class"], key=lambda each: each["robust_accuracy"])
        worst_name = record.config["class_names"][worst["label"]]
        checkpoints.append(figures | {"which": which, "worst": worst, "worst_name": worst_name})
    unfinished = {
        "kind": "unfinished",
        "evidence": "Repeat its command to resume it.",
        "advice": "",
    }
    verdict = {"onset": None, "next_step": ""} | (result["verdict"] if result else unfinished)
    return {
        "name": name,
        "method": record.method["name"],
        "verdict": verdict,
        "checkpoints": checkpoints,
        "cost": result and f"{result['passes']:,} passes, {result['seconds']:.0f} s",
    }


def _detail(record: Record, include_images: bool) -> dict[str, Any]:
    analysis, names = record.analysis or {}, record.config["class_names"]
    hidden = analysis.get("own_images") and not (include_images and "examples" in analysis)
    return {
        "class_names": names,
        "curves": charts.weak_against_strong(record),
        "gap": charts.train_against_validation(record),
        "signals": record.monitor["signals"] and charts.signals(record),
        "interventions": record.monitor["interventions"],
        "surfaces": analysis and charts.surfaces(analysis["surfaces"], names),
        "examples": [] if hidden else analysis.get("examples", []),
        "images_hidden": hidden,
        "confusion": analysis and _confusion(analysis["confusion"], len(names)),
        "settings": dict(_flat(_described(record))),
    }


def _confusion(entries: list[list[int]], classes: int) -> dict[str, Any]:
    mistakes = sorted((each for each in entries if each[0] != each[1]), key=lambda each: -each[2])
    shown: dict[str, Any] = {
        "table": None,
        "picture": None,
        "commonest": mistakes[:_MISTAKES_LISTED],
    }
    if classes <= _MOST_CLASSES_IN_A_PICTURE:
        counts = np.zeros((classes, classes), int)
        for true, predicted, count in entries:
            counts[true, predicted] = count
        if classes <= _MOST_CLASSES_IN_A_TABLE:
            shown["table"] = counts.tolist()
        else:
            shown["picture"] = charts.confusion(counts)
    return shown | {"most": mistakes[0][2] if mistakes else 1}
