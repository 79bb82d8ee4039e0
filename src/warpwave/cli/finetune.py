"""Fine-tune a language model with LoRA.

With no MODEL and DATA, runs a short demonstration: SmolLM2-135M learns from Python's language reference.
"""

import argparse
import dataclasses
import sys
from typing import Any

from warpwave.cli import console
from warpwave.llm.documents import read_documents
from warpwave.llm.settings import ATTENTIONS, DEFAULT_LENGTH, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = Settings()
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a Hub id or a folder with safetensors weights, which may be 4-bit")
    add("data", nargs="?", metavar="DATA", help='a text file, or JSONL with a "text" field in each record')
    add("--output", metavar="DIR", help="where to save the adapter (default: adapter, or demo-adapter)")
    add("--steps", type=int, metavar="N", help="optimizer steps (default: one pass over the data)")
    add("--length", type=int, metavar="N", help=f"tokens in a packed row (default: {DEFAULT_LENGTH})")
    add("--batch", type=int, metavar="N", help=f"rows in a step (default: {usual.batch})")
    add("--learning-rate", type=float, metavar="RATE", help=f"at its peak (default: {usual.learning_rate})")
    add("--rank", type=int, metavar="N", help=f"of the LoRA adapter (default: {usual.rank})")
    add("--seed", type=int, metavar="N", help=f"for the data order and the first weights (default: {usual.seed})")
    add("--checkpointing", action="store_true", help="recompute activations: slower, in far less memory")
    add("--attention", choices=ATTENTIONS, help=f"another implementation, to compare (default: {usual.attention})")


def run(args: argparse.Namespace) -> int:
    if args.output == "":  # As from an unset shell variable: the default folder may hold another adapter.
        raise ValueError("--output is empty; name a folder")
    if args.model is None:
        from warpwave.llm.training import demo

        model, documents, defaults, output = demo.MODEL, demo.documents(), demo.SETTINGS, "demo-adapter"
    elif args.data is None:
        raise ValueError("give both MODEL and DATA, or neither for the demonstration")
    else:
        model, documents, defaults, output = args.model, read_documents(args.data), Settings(), "adapter"
    given = {
        field.name: value for field in dataclasses.fields(Settings) if (value := getattr(args, field.name)) is not None
    }
    settings = dataclasses.replace(defaults, **given)

    from warpwave.llm.finetune import finetune

    console.quieten_libraries()
    if args.model is None:
        _say("Demonstration: fine-tuning on Python's language reference. The first run downloads 270 MB.")
    progress = _Progress()
    try:
        report = finetune(model, documents, args.output or output, settings, say=_say, on_step=progress.show)
    finally:
        progress.close()
    _say(str(report))
    return 0


def _say(line: str) -> None:
    print(line, flush=True)


class _Progress:
    """A bar on a terminal; in a log, about twenty lines for the whole run."""

    def __init__(self) -> None:
        self._bar: Any = None

    def show(self, step: int, steps: int, loss: float) -> None:
        if not sys.stderr.isatty():
            if step in (1, steps) or step % max(steps // 20, 1) == 0:
                _say(f"step {step}/{steps}".ljust(14) + f" loss {loss:.4f}")
        elif self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="training", total=steps, initial=step, unit="step", postfix=f"loss {loss:.4f}")
        else:
            self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
