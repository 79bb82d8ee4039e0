"""Text into and out of the commands that run a model, whatever the terminal, the pipe or the file."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

_CLOSED_PIPE = 141  # as a shell reports SIGPIPE


def write(text: str) -> None:
    """To stdout, at once. A character that it cannot encode becomes "?". If the reader has gone, exit quietly."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        raise SystemExit(_CLOSED_PIPE) from None


def write_line(pieces: Generator[str, None, None]) -> None:
    """Each piece as it comes. The line is ended even if they are broken off, so that what follows starts on its own."""
    begun = False
    try:
        with contextlib.closing(pieces):
            for piece in pieces:
                begun = True
                write(piece)
        begun = True
    finally:
        write("\n" * begun)


def complain(command: str, kind: str, message: object) -> None:
    print(f"warpwave {command}: {kind}: {' '.join(str(message).split())}", file=sys.stderr, flush=True)


def read(path: Path) -> str:
    """A file's text, or for "-" that of stdin, without the line end that editors and `echo` add."""
    name, data = ("stdin", sys.stdin.buffer.read()) if str(path) == "-" else (path, path.read_bytes())
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot decode {name} at byte {error.start}; it must be text, saved as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"cannot decode {name}: it holds binary data; it must be text, saved as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


@contextlib.contextmanager
def plain_warnings(command: str) -> Iterator[None]:
    """Each is one line, and those that speak to programmers are left out."""

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, DeprecationWarning | FutureWarning | ResourceWarning):
            complain(command, "warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def quieten_libraries() -> None:
    """What matters in their warnings, we report as errors. Their download bars stay, on a terminal."""
    import huggingface_hub.utils.logging
    import transformers.utils.logging

    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
