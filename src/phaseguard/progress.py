"""Progress bars and one-line notices, all on standard error."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from phaseguard.text import printable

Report = Callable[[float, str], None]
"""Takes the amount of work done so far and a status text."""

_SECONDS_BETWEEN_LOG_LINES = 10
# Under torchrun, the first rank speaks for all.
_silent = ContextVar(
    "silent", default="TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
)


def announce(notice: str) -> None:
    """Tell the user of a choice made on their behalf."""
    if not _silent.get():
        logging.getLogger("phaseguard").warning(printable(notice))


@contextmanager
def silence() -> Iterator[None]:
    """No notices, for one of many runs."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


@contextmanager
def progress_bar(title: str, total: float, *, show: bool, done: float = 0) -> Iterator[Report]:
    """A live bar on a terminal, and an occasional line in a log file."""
    console = Console(stderr=True, markup=False, highlight=False)
    if not show or _silent.get():
        yield lambda done, status: None
    elif console.is_terminal or console.is_jupyter:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=console, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, completed=int(done), status="")
            yield lambda done, status: bar.update(task, completed=done, status=status)
    else:
        yield _log_lines(console, title, total, done)


def _log_lines(console: Console, title: str, total: float, already_done: float) -> Report:
    began = printed = time.monotonic()

    def report(done: float, status: str) -> None:
        nonlocal printed
        now = time.monotonic()
        if now - printed >= _SECONDS_BETWEEN_LOG_LINES and done > already_done:
            printed = now
            left = timedelta(seconds=round((now - began) * (total - done) / (done - already_done)))
            console.print(f"{title} {done / total:.0%}, {left} left. {status}", soft_wrap=True)

    return report
