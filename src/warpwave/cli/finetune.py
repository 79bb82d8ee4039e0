"""Fine-tune a language model with LoRA.

With no MODEL and DATA, runs a short demonstration: SmolLM2-135M learns from Python's language reference.
For several GPUs: torchrun --nproc-per-node N -m warpwave finetune MODEL DATA
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warpwave.cli import console
from warpwave.llm.settings import ATTENTIONS, DEFAULT_LENGTH, PARALLELS, SCHEDULES, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = Settings()
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a Hub id or a folder with safetensors weights, which may be 4-bit")
    add("data", nargs="?", metavar="DATA", help="a text file, or JSONL of texts, prompts and completions, or chats")
    add("--output", metavar="DIR", help="where to save the adapter (default: adapter, or demo-adapter)")
    add("--steps", type=int, metavar="N", help="optimizer steps (default: one pass over the data)")
    add("--length", type=int, metavar="N", help=f"tokens in a packed row (default: {DEFAULT_LENGTH})")
    add("--batch", type=int, metavar="N", help=f"rows at a time in each process (default: {usual.batch})")
    add("--accumulate", type=int, metavar="N", help=f"batches in a step (default: {usual.accumulate})")
    add("--learning-rate", type=float, metavar="RATE", help=f"at its peak (default: {usual.learning_rate})")
    add("--schedule", choices=SCHEDULES, help=f"how the rate falls from its peak (default: {usual.schedule})")
    add("--warmup", type=int, metavar="N", help="steps that the rate rises over (default: a tenth of them)")
    add("--rank", type=int, metavar="N", help=f"of the LoRA adapter (default: {usual.rank})")
    add("--seed", type=int, metavar="N", help=f"for the data order and the first weights (default: {usual.seed})")
    add("--checkpointing", action="store_true", help="recompute activations: slower, in far less memory")
    add("--offload", action="store_true", help="as --checkpointing, with what it keeps held in host memory")
    add("--save-every", type=int, metavar="N", help="steps between checkpoints (default: one on Ctrl-C or SIGTERM)")
    add("--resume", action="store_true", help="go on from the checkpoint in --output, given the same options")
    add("--parallel", choices=PARALLELS, help=f"under torchrun: fsdp shards the model (default: {usual.parallel})")
    add("--no-patch", dest="patch", action="store_false", help="run Transformers' own layers and loss, to compare")
    add("--attention", choices=ATTENTIONS, help=f"another implementation, to compare (default: {usual.attention})")


def run(args: argparse.Namespace) -> int:
    if "LOCAL_RANK" not in os.environ:
        return _run(args)
    from warpwave.llm.training import team

    try:
        team.join()
        return _run(args)
    except KeyboardInterrupt:
        team.abandon()
        raise
    except Exception:
        team.abandon()
        if team.first_to_fail():
            raise
        return 1


def _run(args: argparse.Namespace) -> int:
    if args.output == "":  # As from an unset shell variable: the default folder may hold another adapter.
        raise ValueError("--output is empty; name a folder")
    data: Sequence[str] | Path
    if args.model is None:
        from warpwave.llm.training import demo

        model, data, defaults, output = demo.MODEL, demo.documents(), demo.SETTINGS, "demo-adapter"
    elif not args.data:
        raise ValueError("give both MODEL and DATA, or neither for the demonstration")
    else:
        model, data, defaults, output = args.model, Path(args.data), Settings(), "adapter"
        data.expanduser().stat()  # A mistyped name is reported before anything heavy loads.
    given = {
        field.name: value for field in dataclasses.fields(Settings) if (value := getattr(args, field.name)) is not None
    }
    settings = dataclasses.replace(defaults, **given)

    from transformers.utils.logging import disable_progress_bar

    from warpwave.llm.finetune import finetune
    from warpwave.llm.training.team import join

    console.quieten_libraries()
    leads, progress = join().leads, _Progress()
    if not leads:
        disable_progress_bar()
    elif args.model is None:
        progress.say("Demonstration: fine-tuning on Python's language reference. The first run downloads 270 MB.")
    try:
        with console.plain_warnings("finetune"):
            report = finetune(model, data, args.output or output, settings, say=progress.say, on_step=progress.show)
    finally:
        progress.close()
    if leads:
        progress.say(str(report))
    return 0


class _Progress:
    """A bar on a terminal; in a log, about twenty lines for the whole run."""

    def __init__(self) -> None:
        self._bar: Any = None

    def say(self, line: str) -> None:
        self.close()
        console.write(f"{line}\n")

    def show(self, step: int, steps: int, loss: float) -> None:
        if not sys.stderr.isatty():
            if step in (1, steps) or step % max(steps // 20, 1) == 0:
                self.say(f"step {step}/{steps}".ljust(14) + f" loss {loss:.4f}")
        elif self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="training", total=steps, initial=step, unit="step", postfix=f"loss {loss:.4f}")
        else:
            self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
