"""Holding Ctrl-C and SIGTERM back until a step has ended. Within one, the optimizer may be half way through."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_USUAL = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_ECHO = 0.5  # seconds. A launcher such as `timeout` passes on a signal that its child has also received.


@dataclass
class Stop:
    number: int = 0  # of the signal that is waiting
    since: float = 0.0

    def obey(self) -> None:
        """Raise what the waiting signal stands for, if there is one."""
        if self.number:
            raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if not self.number:
            self.number, self.since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.since > _ECHO:
            raise KeyboardInterrupt


@contextmanager
def deferred() -> Iterator[Stop]:
    """Signals wait for `obey` or for the block's end, except a second Ctrl-C. A program's own handlers are kept."""
    stop, main = Stop(), threading.current_thread() is threading.main_thread()
    taken = [number for number, usual in _USUAL.items() if main and signal.getsignal(number) == usual]
    try:
        for number in taken:
            signal.signal(number, stop._note)
        yield stop
    finally:
        for number in taken:
            signal.signal(number, _USUAL[number])  # type: ignore[arg-type]
    stop.obey()
