"""The flags of every command that loads a model with `ww.load`."""

import argparse
import json
from typing import Any

_KEYWORDS = (
    *("device", "dtype", "backend", "gpu_split", "context", "cache_tokens", "cache_dtype", "chunk"),
    *("rope_scaling", "rope_theta", "adapter", "tokenizer", "revision", "fused", "graphs"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading").add_argument
    add("--device", help="such as cpu or cuda:1 (default: as many GPUs as the model needs, or else the CPU)")
    add("--dtype", help="float16, bfloat16 or float32 (default: the model's own on a GPU, float32 on a CPU)")
    add("--backend", help="hopper, portable or reference: run there, or fail (default: the best that serves)")
    add("--gpu-split", metavar="GIB,GIB", help="memory to use on each GPU, as in 20,24 or 20,cpu=64")
    add("--context", type=int, metavar="N", help="most tokens in a sequence (default: the model's own, up to 8192)")
    add("--cache-tokens", type=int, metavar="N", help="room that a batch's sequences share (default: the context)")
    add("--cache-dtype", metavar="DTYPE", help="float8 halves a 16-bit cache")
    add("--chunk", type=int, metavar="N", help="tokens of a prompt that are read at once (default: 2048)")
    add("--rope-scaling", type=_scaling, metavar="KIND:FACTOR", help="as in yarn:4; or JSON, as in a config; or none")
    add("--rope-theta", type=float, metavar="BASE", help="in place of the config's")
    add("--adapter", metavar="DIR", help="a LoRA adapter in PEFT's format: a folder or a Hub id")
    add("--tokenizer", metavar="DIR", help="a folder or a Hub id, if not the model's own")
    add("--revision", metavar="NAME", help="a branch or commit of the model on the Hub")
    add("--no-fusions", dest="fused", action="store_false", default=None, help="plain layers, to find a fault")
    add("--no-graphs", dest="graphs", action="store_false", default=None, help="launch each kernel, to find a fault")


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `ww.load` for the flags that were given."""
    return {name: value for name in _KEYWORDS if (value := getattr(args, name)) is not None}


def _scaling(text: str) -> dict[str, Any]:
    kind, _, factor = text.strip().lower().partition(":")
    if kind in ("none", "default") and not factor:
        return {"rope_type": "default"}
    try:
        return json.loads(text) if kind.startswith("{") else {"rope_type": kind, "factor": float(factor)}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f'{text!r} is neither like yarn:4 nor like {{"rope_type": "yarn", "factor": 4}}'
        ) from None
