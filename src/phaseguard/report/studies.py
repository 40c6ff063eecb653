"""The pages of a sweep and of a search for the critical budget."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from phaseguard.errors import InputError
from phaseguard.report.pages import write_page
from phaseguard.report.style import as_text, in_percent, line_style, new_figure
from phaseguard.sweeps.tables import Row
from phaseguard.threat import parse_eps

_MOST_LINES = 12
_MARKS = {
    True: ("X", "#d55e00", "collapsed"),
    False: ("o", "#0072b2", "safe"),
    None: ("s", "grey", "neither"),
}


def _position(value: Any) -> float | None:
    try:
        return parse_eps(value)
    except InputError:
        return None


def _means_chart(means: Sequence[Row], names: Sequence[str], which: str) -> Figure | None:
    """Along the numeric setting with the most values, with a line for each choice of the others."""

    def suitability(name: str) -> tuple[bool, int]:
        values = {row[name] for row in means}
        return all(_position(value) is not None for value in values), len(values)

    if not names:
        return None
    along, column = max(names, key=suitability), f"{which}_robust_accuracy"
    numeric, lines = suitability(along)[0], dict[str, list[Row]]()
    for row in (row for row in means if row[column] is not None):
        label = ", ".join(f"{name} {row[name]}" for name in names if name != along)
        lines.setdefault(as_text(label), []).append(row)
    if not 0 < len(lines) <= _MOST_LINES:
        return None
    figure, (panel,) = new_figure(size=(4.6, 3.4))
    for number, (label, rows) in enumerate(lines.items()):
        rows = sorted(rows, key=lambda row: _position(row[along]) or 0) if numeric else rows
        x = [_position(row[along]) if numeric else as_text(row[along]) for row in rows]
        errors = [
            [0 if row[end] is None else abs(row[end] - row[column]) for row in rows]
            for end in (f"{column}_low", f"{column}_high")
        ]
        style = line_style(number) | ({} if numeric else {"linestyle": "none"})
        panel.errorbar(x, [row[column] for row in rows], errors, label=label, capsize=3, **style)
    panel.set(xlabel=along, ylabel=f"Robust accuracy, {which} weights")
    in_percent(panel)
    if len(lines) > 1:
        figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    return figure


def write_sweep_page(
    path: Path, rows: Sequence[Row], means: Sequence[Row], swept: Sequence[str], shared: Row
) -> Path:
    names = [name for name in swept if name != "seed"]
    charts = {which: _means_chart(means, names, which) for which in ("best", "final")}
    content = {"rows": rows, "means": means, "swept": swept, "names": names, "shared": shared}
    return write_page(
        path, "sweep.html", title=f"a sweep of {len(rows)} runs", charts=charts, **content
    )


def phase_diagram(searches: Sequence[dict[str, Any]]) -> Figure:
    """For each search, its runs' accuracies above and the chance of collapse below."""
    figure, panels = new_figure(2, len(searches), size=(4.6, 2.5), sharex="col")
    for search, top, bottom in zip(searches, panels, panels[len(searches) :], strict=False):
        trials = search["trials"]
        budgets = [each["eps"] for each in trials]
        weak = [each["final_fgsm_accuracy"] for each in trials]
        top.plot(budgets, weak, "+", color="black", label="FGSM accuracy")
        for outcome, (marker, colour, label) in _MARKS.items():
            if found := [each for each in trials if each["collapsed"] is outcome]:
                x, robust = ([each[k] for each in found] for k in ("eps", "final_robust_accuracy"))
                top.plot(x, robust, marker, color=colour, label=f"robust, {label}", alpha=0.8)
        bottom.plot(search["curve"]["eps"], search["curve"]["chance"], color="black")
        top.set(ylabel="Final test accuracy", ylim=(-0.04, 1.04))
        top.set_title(f"{search['steps']}-step attack" if search["steps"] else "", fontsize=10)
        bottom.set(xlabel="Budget ε", ylabel="Chance of collapse", ylim=(-0.04, 1.04))
        for panel in (top, bottom):
            in_percent(panel)
            if search["eps"] is not None:
                panel.axvspan(*search["interval"], color="0.88", zorder=0)
                panel.axvline(search["eps"], color="grey", linestyle="--")
        if trials:
            top.legend(fontsize=8, frameon=False)
    return figure


def write_search_page(path: Path, searches: Sequence[dict[str, Any]]) -> Path:
    diagram = phase_diagram(searches)
    return write_page(
        path, "search.html", title="the critical budget", searches=searches, diagram=diagram
    )
