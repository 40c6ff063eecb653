"""Holding back Ctrl-C and SIGTERM until the run has been saved."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """Within the block, the first signal waits for `deliver`. A second one acts at once."""

    def __init__(self, enabled: bool) -> None:
        self.pending: int | None = None
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            # None is a handler that C code set, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()
        number, self.pending = self.pending, None
        if number is not None:
            signal.raise_signal(number)

    def deliver(self) -> None:
        """Returns only if the program's own handler lets it go on."""
        self.__exit__()
        self.__enter__()

    def _hold(self, number: int, _: object) -> None:
        self.pending = number
        self._restore()

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
