"""The figures of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from phaseguard.report.style import as_text, in_percent, line_style, new_figure
from phaseguard.runs import Record

_MOST_MARKERS = 30


def _curve(panel: Any, rows: Sequence[dict[str, Any]], key: str, label: str, number: int) -> None:
    points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
    if points:
        every = max(1, len(points) // _MOST_MARKERS)
        panel.plot(*zip(*points, strict=True), label=label, markevery=every, **line_style(number))


def _finish(figure: Figure, panel: Any, label: str) -> Figure:
    panel.set(xlabel="Step", ylabel=label)
    panel.set_xlim(left=0)
    in_percent(panel)
    if any(each.get_legend_handles_labels()[0] for each in figure.axes):
        figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def _mark_events(panel: Any, record: Record) -> None:
    onset = record.result["verdict"].get("onset") if record.result else None
    if onset is not None:
        panel.axvline(onset, color="black", linewidth=1.5, label="onset")
    for number, each in enumerate(record.monitor["interventions"]):
        label = None if number else "intervention"
        panel.axvline(each["step"], color="grey", linewidth=0.8, linestyle=":", label=label)


def _series(record: Record) -> list[dict[str, Any]]:
    return [reading for reading in record.monitor["readings"] if reading["routine"]]


def weak_against_strong(record: Record) -> Figure:
    figure, (panel,) = new_figure(size=(4.6, 3.5))
    series = _series(record)
    for number, (key, label) in enumerate(
        [("strong", "robust (probe)"), ("weak", "FGSM"), ("clean", "clean")]
    ):
        _curve(panel, series, key, label, number)
    if record.result and record.metrics:
        closing = record.result["final"]["evaluation"]["robust_accuracy"]
        style = {"color": "black", "markersize": 10, "clip_on": False, "zorder": 5}
        panel.plot(record.metrics[-1]["step"], closing, "*", label="robust (test)", **style)
    _mark_events(panel, record)
    panel.set_ylim(0, 1)
    return _finish(figure, panel, "Validation accuracy")


def train_against_validation(record: Record) -> Figure:
    figure, (panel,) = new_figure(size=(4.6, 3.5))
    _curve(panel, _series(record), "strong", "validation, robust", 0)
    _curve(panel, record.metrics, "train_accuracy", "training, under its attack", 1)
    rates = panel.twinx()
    _curve(rates, record.metrics, "lr", "learning rate", 3)
    rates.set(ylabel="Learning rate", ylim=(0, None))
    rates.spines["top"].set_visible(False)
    panel.set_ylim(0, 1)
    return _finish(figure, panel, "Accuracy")


def signals(record: Record) -> Figure:
    figure, (panel,) = new_figure(size=(4.6, 3.5))
    names = {"realised": "gain realised", "abnormal": "loss fell", "agreement": "gradient cosine"}
    for number, (key, label) in enumerate(names.items()):
        _curve(panel, record.monitor["signals"], key, label, number)
    _mark_events(panel, record)
    panel.set_ylim(max(-1, min(0, panel.get_ylim()[0])), 1.3)
    return _finish(figure, panel, "The attack's first step")


def robustness_of_each(records: Sequence[Record], names: Sequence[str]) -> Figure:
    figure, (panel,) = new_figure(size=(4.6, 3.5))
    for number, (record, name) in enumerate(zip(records, names, strict=True)):
        # The space keeps a name that starts with an underscore in the legend.
        _curve(panel, _series(record), "strong", " " + as_text(name[-24:]), number)
    panel.set_ylim(0, None)
    return _finish(figure, panel, "Robust validation accuracy (probe)")


def draw_surface(panel: Any, surface: dict[str, Any]) -> None:
    """Blue where the prediction is right, and red with crosses where not. Darker is more loss."""
    loss = np.array(surface["loss"]).T
    correct = np.array([[mark == "1" for mark in row] for row in surface["correct"]]).T
    offsets, low, high = np.linspace(-1, 1, len(loss)), loss.min(), loss.max()
    edge, spread = 1 + 1 / (len(loss) - 1), max(high - low, 1e-9)
    for colours, hidden in (("Blues", ~correct), ("Reds", correct)):
        panel.imshow(
            np.ma.masked_where(hidden, loss),
            cmap=colours,
            vmin=low - 0.2 * spread,
            vmax=high + 0.2 * spread,
            origin="lower",
            extent=(-edge, edge, -edge, edge),
            interpolation="none",
        )
    rows, columns = np.nonzero(~correct)
    panel.plot(offsets[columns], offsets[rows], "x", color="black", markersize=2.5, mew=0.5)
    panel.plot([0, 1], [0, 0], "o", color="white", markeredgecolor="black", markersize=5)
    panel.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    panel.set_title(f"loss {low:.2g} to {high:.2g}", fontsize=9)


def surfaces(stored: Sequence[dict[str, Any]], class_names: Sequence[str]) -> Figure:
    figure, panels = new_figure(2, 2, size=(2.3, 2.3), sharex=True, sharey=True)
    for panel, surface in zip(panels, stored, strict=False):
        draw_surface(panel, surface)
        name = as_text(class_names[surface["label"]][:20])
        panel.set_title(f"class {name}\n{panel.get_title()}", fontsize=9)
    for panel in panels[len(stored) :]:
        panel.set_visible(False)
    figure.supxlabel("Along FGSM, in budgets", fontsize=10)
    figure.supylabel("Along a random direction", fontsize=10)
    return figure


def draw_confusion(panel: Any, counts: Any) -> Any:
    """The diagonal is left blank, so that the scale shows the mistakes."""
    mistakes = np.ma.masked_where(np.eye(len(counts), dtype=bool), counts)
    panel.set(xlabel="Predicted class", ylabel="True class")
    panel.locator_params(integer=True)
    return panel.imshow(mistakes, cmap="Greys", vmin=0, interpolation="none")


def confusion(counts: Any) -> Figure:
    figure, (panel,) = new_figure(size=(4.6, 3.9))
    figure.colorbar(draw_confusion(panel, counts), label="Images")
    return figure
