"""Figures drawn from tidy rows, for the papers' experiments."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from phaseguard.report.charts import draw_confusion, draw_surface
from phaseguard.report.style import in_percent, line_style, new_figure
from phaseguard.sweeps.tables import Row, grouped, mean_and_interval

_MOST_MARKERS, _SMOOTH = 12, 200


def _name(key: Sequence[Any]) -> str:
    return ", ".join(map(str, key))


def lines(
    rows: Sequence[Row],
    x: tuple[str, str],
    *ys: tuple[str, str],
    series: Sequence[str] = (),
    panels: Sequence[str] = (),
    percent: bool = True,
) -> Figure:
    """Axes are (column, label). Each y is a row of panels; repeated x values give an interval."""
    columns = grouped(rows, panels)
    styles = {key: line_style(number) for number, key in enumerate(grouped(rows, series))}
    shape = (len(ys), len(columns)) if panels else (1, len(ys))
    figure, axes = new_figure(*shape, size=(4.0 if shape[1] > 1 else 5.0, 3.0))
    places = [(y, title, members) for y in ys for title, members in columns.items()]
    legend = {}
    for axis, ((y, label), title, members) in zip(axes, places, strict=True):
        for key, line in grouped(members, series).items():
            points = sorted(grouped([row for row in line if row[y] is not None], [x[0]]).items())
            along, values = (
                [at for (at,), _ in points],
                [[r[y] for r in same] for _, same in points],
            )
            every: Any = max(1, len(along) // _MOST_MARKERS) if len(along) < _SMOOTH else []
            (legend[_name(key)],) = axis.plot(
                along, list(map(fmean, values)), markevery=every, **styles[key]
            )
            if values and min(map(len, values)) > 1:
                _, low, high = zip(*map(mean_and_interval, values), strict=True)
                axis.fill_between(along, low, high, color=styles[key]["color"], alpha=0.15)
        axis.set(xlabel=x[1], ylabel=label, title=_name(title))
        if percent:
            axis.set_ylim(0, 1.05 * axis.get_ylim()[1])
            in_percent(axis)
    if series:
        across = min(len(legend), 2 * shape[1])
        figure.legend(
            legend.values(),
            legend.keys(),
            loc="outside upper center",
            ncols=across,
            frameon=False,
            fontsize=9,
        )
    return figure


def dots(
    rows: Sequence[Row],
    category: str,
    values: Mapping[str, str],
    label: str,
    panels: Sequence[str] = (),
    percent: bool = True,
) -> Figure:
    """A line for each category, with a marker for each of the columns in `values`."""
    columns = grouped(rows, panels)
    height = 1.3 + 0.28 * max(len(grouped(members, [category])) for members in columns.values())
    across = min(2, len(columns))
    figure, axes = new_figure(-(-len(columns) // across), across, size=(5.2, height))
    for axis, (title, members) in zip(axes, columns.items(), strict=False):
        groups = grouped(members, [category])
        for number, (column, name) in enumerate(values.items()):
            known = [
                [row[column] for row in same if row[column] is not None] for same in groups.values()
            ]
            means = [fmean(each) if each else np.nan for each in known]
            style = line_style(number) | {
                "linestyle": "none",
                "markersize": 7,
                "fillstyle": "none" if number % 2 else "full",
            }
            axis.plot(
                means,
                [_name(key) for key in groups],
                label=name if axis is axes[0] else None,
                **style,
            )
        axis.set(xlabel=label, title=_name(title), ylim=(len(groups) - 0.5, -0.5))
        axis.grid(axis="y", color="0.9")
        if percent:
            in_percent(axis, "x")
    for axis in axes[len(columns) :]:
        axis.set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def matrices(titled: Mapping[str, Any], across: int = 4) -> Figure:
    across = min(across, len(titled))
    figure, axes = new_figure(-(-len(titled) // across), across, size=(2.9, 2.7))
    for axis, (title, counts) in zip(axes, titled.items(), strict=True):
        figure.colorbar(draw_confusion(axis, np.asarray(counts)), shrink=0.7, label="Images")
        axis.set_title(title, fontsize=9)
    return figure


def surface_table(titled: Mapping[str, Sequence[dict[str, Any]]]) -> Figure:
    """A row of loss surfaces for each model."""
    across = len(next(iter(titled.values())))
    figure, axes = new_figure(len(titled), across, size=(2.3, 2.3), sharex=True, sharey=True)
    for row, (title, surfaces) in enumerate(titled.items()):
        for axis, surface in zip(axes[row * across :], surfaces, strict=False):
            draw_surface(axis, surface)
        axes[row * across].set_ylabel(title, fontsize=9)
    figure.supxlabel(
        "Along FGSM, in budgets. Darker is more loss, and crosses are wrong predictions.",
        fontsize=10,
    )
    figure.supylabel("Along a random direction, in budgets", fontsize=10)
    return figure
