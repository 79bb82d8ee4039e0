"""Continue a text with a language model.

One prompt's continuation is printed as it comes. Several prompts run as a batch. With none, stdin is the prompt.
"""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import warpwave
from warpwave.cli import console, loading, replying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    # With nargs="*", older Pythons refuse a prompt that follows a flag.
    add("prompts", nargs="+", action="extend", metavar="PROMPT", help="the text to continue").required = False
    add("--prompt", dest="prompts", action="append", metavar="TEXT", help="the same, as a flag; may be repeated")
    add("--prompt-file", dest="prompts", action="append", type=Path, metavar="FILE", help="a prompt; - is stdin")
    add("--chat", action="store_true", help="answer the prompt as a user's message; --system and --template imply it")
    add("--json", action="store_true", help='print a line of {"prompt": ..., "text": ...} for each prompt')
    replying.add_arguments(parser, 256)
    loading.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompts, template = _prompts(args.prompts), replying.template(args)
    with console.plain_warnings("generate"):
        console.quieten_libraries()
        settings = replying.settings(args)
        model = warpwave.load(args.model, **loading.options(args))
        chatting = args.chat or args.system is not None or template is not None
        chat = model.chat(args.system, template=template) if chatting else None
        if len(prompts) == 1 and not args.json:
            console.write_line((chat or model).stream(prompts[0], **settings))
        else:
            texts = chat.alternatives(prompts, **settings) if chat else model.generate(prompts, **settings)
            _write_batch(zip(prompts, texts, strict=True), args.json)
    return 0


def _prompts(given: list[str | Path] | None) -> list[str]:
    if given:
        return [console.read(one) if isinstance(one, Path) else one for one in given]
    if sys.stdin is None or sys.stdin.isatty() or not (text := console.read(Path("-"))):
        raise ValueError("there is no prompt; give one after MODEL, in --prompt-file or on stdin")
    return [text]


def _write_batch(results: Iterable[tuple[str, str]], as_json: bool) -> None:
    for number, (prompt, text) in enumerate(results, 1):
        if as_json:
            console.write(json.dumps({"prompt": prompt, "text": text}) + "\n")
        else:
            console.write(f"==> prompt {number} <==\n{text}\n")
