"""Run a score or mask function on stand-ins, and keep what it did as a `Mod`.

Under `torch.compile` Dynamo inlines the whole tracer, which therefore keeps to plain Python and has no global state.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from warpwave.attn.mods.graph import ARGUMENTS, Mod
from warpwave.attn.mods.proxy import Value
from warpwave.attn.mods.tape import Tape

_CPU = torch.device("cpu")


def trace_score(fn: Callable[..., Any], device: torch.device = _CPU) -> Mod:
    """Trace f(score, b, h, q_idx, kv_idx). `device` is what the function sees as its arguments' `.device`."""
    tape = Tape("score_mod", device)
    return tape.finish("as_float", _run(tape, fn, ARGUMENTS))


def trace_mask(fn: Callable[..., Any], device: torch.device = _CPU) -> Mod:
    """Trace f(b, h, q_idx, kv_idx). `device` is what the function sees as its arguments' `.device`."""
    tape = Tape("mask", device)
    result = _run(tape, fn, ARGUMENTS[1:])
    if result.kind == "float":
        tape.refuse(
            "returned a float; it must return a bool, True to attend, such as `q_idx >= kv_idx`. "
            "To add to the scores, use score_mod"
        )
    return tape.finish("as_bool", result)


def _run(tape: Tape, fn: Callable[..., Any], names: tuple[str, ...]) -> Value:
    if not callable(fn):
        tape.refuse(f"must be a function f({', '.join(names)}), not {type(fn).__name__}")
    arguments = [tape.record(name, "float" if name == "score" else "int") for name in names]
    if is_dynamo_compiling():
        from warpwave.attn.mods.disguise import Disguise

        result = Disguise(tape).run(fn, arguments)
    else:
        try:
            result = fn(*arguments)
        except TypeError:
            _check_signature(tape, fn, names)
            raise
    if result is None or isinstance(result, (tuple, list)):
        example = "score + bias[h]" if tape.name == "score_mod" else "q_idx >= kv_idx"
        found = "None" if result is None else f"a {type(result).__name__}"
        tape.refuse(f"returned {found}; it must return one value, as in `return {example}`")
    return tape.value(result)


def _check_signature(tape: Tape, fn: Callable[..., Any], names: tuple[str, ...]) -> None:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except ValueError:
        tape.refuse(f"must be a Python function f({', '.join(names)}), not {fn!r}")
    try:
        signature.bind(*names)
    except TypeError:
        tape.refuse(f"takes ({', '.join(signature.parameters)}); it must take {len(names)}: f({', '.join(names)})")
