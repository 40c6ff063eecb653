"""Self-contained HTML pages. Everything that is put into one is escaped."""

import base64
import functools
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from phaseguard.errors import InputError, first_line
from phaseguard.report.style import encode
from phaseguard.runs.storage import write_atomically
from phaseguard.text import printable


def _embedded(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(encode(figure)).decode()


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("phaseguard.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"embedded": _embedded, "percent": "{:.1%}".format, "text": printable}
    return environment


def write_page(path: Path, template: str, **content: Any) -> Path:
    page = _environment().get_template(template).render(content)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise InputError(f"Cannot write {path} ({first_line(error)}).") from None
    return path
