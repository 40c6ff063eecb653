"""Reading another trainer's log of accuracies, as CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from phaseguard.errors import InputError

Rows = list[tuple[int, dict[str, Any]]]
"""Each row's line number and cells."""

_MOST_BYTES = 200 << 20
_LINES_SEARCHED_FOR_HEADER = 30
_SEPARATORS = ",;\t| "
_BLANKS = {"", "-", "--", "na", "n/a", "#n/a", "none", "null"}
_NUMBER_WITH_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?")
_GROUPED_COUNT = re.compile(r"0|[1-9]\d{0,2}([,. '\u00a0\u202f]\d{3})*")


def read_rows(path: Path) -> Rows:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(
                f"{path} is over {_MOST_BYTES >> 20} MB. Keep its validation rows alone."
            )
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    lines = [(number, line) for number, line in lines if not line.lstrip().startswith("#")]
    if not lines:
        raise InputError(f"{path} is empty.")
    starts = [line.lstrip()[0] for _, line in lines[:_LINES_SEARCHED_FOR_HEADER]]
    try:
        return list(_json_rows(lines) if starts[0] == "[" or "{" in starts else _table_rows(lines))
    except (csv.Error, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({error}).") from None


def _json_rows(lines: list[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    if lines[0][1].lstrip().startswith("["):
        lines = [(lines[0][0], " ".join(line for _, line in lines))]
    for number, line in lines:
        try:
            parsed = json.loads(line)
        except ValueError as error:
            raise InputError(f"Line {number} is not JSON ({error}). Mend or remove it.") from None
        for row in parsed if isinstance(parsed, list) else [parsed]:
            if not isinstance(row, dict):
                raise InputError(f"Line {number} must hold a JSON object for each measurement.")
            yield number, dict(_flattened(row))


def _flattened(row: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{within}{name}/")
        else:
            yield within + name.strip(), value


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _table_rows(lines: list[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    place, first_row, separator = _find_header(lines)
    header = _cells(lines[place][1], separator)
    names = [name for name in header if name]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two columns are called {name!r}. Rename one.")
    for number, line in lines[first_row:]:
        cells = _cells(line, separator)
        if cells == header:  # a resumed run writes it again
            continue
        if any(cells[len(header) :]) or (separator == " " and len(cells) != len(header)):
            raise InputError(
                f"Line {number} has {len(cells)} cells, but the header has {len(header)}. If "
                "commas are decimal marks, separate the columns with semicolons."
            )
        yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(lines: list[tuple[int, str]]) -> tuple[int, int, str]:
    """The places of the header and of the first numbers, and the separator.

    The header has the most names before the numbers: a title may be above it, and units below.
    """
    for separator in _SEPARATORS:
        header, most = None, 1
        for place, (_, line) in enumerate(lines[:_LINES_SEARCHED_FOR_HEADER]):
            cells = [cell for cell in _cells(line, separator) if cell]
            numbers = sum(bool(re.fullmatch(r"[-+\d.,%eE\s]*\d[\d.,%\s]*", cell)) for cell in cells)
            if len(set(cells)) > most and not numbers:
                header, most = place, len(set(cells))
            elif header is not None and numbers > 1:
                return header, place, separator
    raise InputError("Found no header of column names with rows of numbers below it.")


def groups_thousands(cells: Iterable[Any]) -> bool:
    """Whether a column of counts is written like 1,500 or 1.500. One cell alone cannot tell."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()]
    whole_floats = all(re.fullmatch(r"\d+[.,]000", text) for text in texts)
    return all(map(_GROUPED_COUNT.fullmatch, texts)) and not whole_floats


def number(cell: Any, line: int, column: str, *, grouped: bool = False) -> float | None:
    """None for a blank. A comma is a decimal mark, unless the thousands are `grouped`."""
    text = "" if cell is None else str(cell).strip().lower().replace("\u2212", "-")
    if text in _BLANKS:
        return None
    text = text.removesuffix("%").strip()
    if grouped:
        text = re.sub(r"\D", "", text)
    elif _NUMBER_WITH_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"Line {line}: {cell!r} in the column {column!r} is not a number."
        ) from None
