"""One line of status: rewritten in place on a terminal, and repeated now and then in a log."""

import shutil
import sys
import time

LOG_SECONDS = 5.0


class Progress:
    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._width, self._due = 0, 0.0

    def show(self, text: str) -> None:
        if self._terminal:
            text = text[: shutil.get_terminal_size().columns - 1]
            print(f"\r{text:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(text)
        elif time.monotonic() >= self._due:
            print(text, file=sys.stderr, flush=True)
            self._due = time.monotonic() + LOG_SECONDS

    def clear(self) -> None:
        """Make room for other output."""
        if self._width:
            print(f"\r{'':<{self._width}}\r", end="", file=sys.stderr, flush=True)
            self._width = 0
