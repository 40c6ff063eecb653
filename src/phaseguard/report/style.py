"""What all figures share. Lines differ in dash and marker, so they read without colour."""

import io
from typing import Any
from warnings import catch_warnings, filterwarnings

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from phaseguard.text import printable

# Okabe and Ito's palette, which is safe for the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"


def line_style(number: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[number % len(_COLOURS)],
        "linestyle": _DASHES[number % len(_DASHES)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "markersize": 4,
    }


def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.2, 3.0), **shared: Any
) -> tuple[Figure, list[Any]]:
    """A figure and its panels in reading order, each `size` inches. Users' pyplot is untouched."""
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def as_text(label: object) -> str:
    """Matplotlib would read dollar signs as mathematics, and SVG cannot hold control characters."""
    return printable(str(label)).replace("$", r"\$")


def in_percent(panel: Any, axis: str = "y") -> None:
    getattr(panel, f"{axis}axis").set_major_formatter(PercentFormatter(1))


def encode(figure: Figure, kind: str = "svg") -> bytes:
    file = io.BytesIO()
    # Text stays text in SVG, so the viewer's fonts draw any script that Matplotlib's lack.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "phaseguard"}), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else {})
    return file.getvalue()
