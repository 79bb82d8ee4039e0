"""The flags that `generate` and `chat` share."""

import argparse
from pathlib import Path
from typing import Any

from warpwave.cli import console

_KEYWORDS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")


def add_arguments(parser: argparse.ArgumentParser, tokens: int) -> None:
    """`tokens` is the longest reply, by default."""
    parser.add_argument("--system", metavar="TEXT", help="a system message, to start the conversation")
    parser.add_argument("--template", metavar="FILE", help="a Jinja chat template or its file, if not the model's own")
    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=int, default=tokens, metavar="N", help=f"in a reply (default: {tokens})")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.7)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens whose chances add up to P")
    add("--min-p", type=float, metavar="P", help="leave out tokens less than P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourages tokens that have appeared")
    add("--seed", type=int, metavar="N", help="to get the same reply again")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this text; may be repeated")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `model.generate`, checked now so that a mistake does not wait for the model to load."""
    from warpwave.llm.generate import Settings
    from warpwave.llm.vocabulary import Vocabulary

    given = {name: value for name in _KEYWORDS if (value := getattr(args, name)) is not None}
    Settings.of(Vocabulary(None), **given)
    return given


def template(args: argparse.Namespace) -> str | None:
    if args.template is None or "{{" in args.template or "{%" in args.template:
        return args.template
    return console.read(Path(args.template))
