"""Talk with a language model.

Each line is a message, and a line that ends in a backslash goes on to the next. Ctrl-C stops a reply, /clear forgets
the conversation, and /exit or Ctrl-D ends it.
"""

import argparse
import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import warpwave
from warpwave.cli import console, loading, replying

_HINT = "Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D ends it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub id")
    replying.add_arguments(parser, 1024)
    loading.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    template = replying.template(args)
    with console.plain_warnings("chat"):
        warnings.filterwarnings("always", r"the reply was cut off|the first \d+ messages")
        console.quieten_libraries()
        settings = replying.settings(args)
        chat = warpwave.load(args.model, **loading.options(args)).chat(args.system, template=template)
        opening = len(chat.messages)
        for message in _messages():
            if (word := message.strip()) in ("/exit", "/quit"):
                break
            if word == "/clear":
                del chat.messages[opening:]
            elif word:
                try:
                    console.write_line(chat.stream(message, **settings))
                except KeyboardInterrupt:
                    pass
                except ValueError as error:
                    console.complain("chat", "error", error)
    return 0


def _messages() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # A bad byte then spoils one message, and not the chat.
        sys.stdin.reconfigure(errors="surrogateescape")
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` editing and a history.
        print(_HINT, file=sys.stderr)
    lines: list[str] = []
    while True:
        try:
            line = _typed(". " if lines else "> ") if typed else input()
        except KeyboardInterrupt:
            if not typed:
                raise
            print(f"\n{_HINT}", file=sys.stderr)
            lines = []
        except EOFError:
            print(end="\n" * typed, file=sys.stderr)
            yield "\n".join(lines)
            return
        else:
            line = line.removeprefix("\ufeff").removesuffix("\r")
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                yield "\n".join(lines)
                lines = []


def _typed(prompt: str) -> str:
    """If stdout goes to a file, that gets only the replies."""
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
