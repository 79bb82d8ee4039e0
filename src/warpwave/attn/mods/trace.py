"""Run a score or mask function on stand-ins, and keep what it did as a `Mod`.

Under `torch.compile` Dynamo inlines all of this, so the tracer keeps to plain Python and has no global state.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from warpwave.attn.mods.graph import ARGUMENTS, Mod
from warpwave.attn.mods.proxy import Tape, Value

_CPU = torch.device("cpu")


def trace_score(fn: Callable[..., Any], device: torch.device = _CPU) -> Mod:
    """Trace f(score, b, h, q_idx, kv_idx). `device` is what the function sees as its arguments' `.device`."""
    tape = Tape("score_mod", device)
    return _finish(tape, "as_float", _run(tape, fn, ARGUMENTS))


def trace_mask(fn: Callable[..., Any], device: torch.device = _CPU) -> Mod:
    """Trace f(b, h, q_idx, kv_idx). `device` is what the function sees as its arguments' `.device`."""
    tape = Tape("mask", device)
    result = _run(tape, fn, ARGUMENTS[1:])
    if result.kind == "float":
        raise TypeError(
            "mask returned a float; it must return a bool, True to attend, such as `q_idx >= kv_idx`. "
            "To add to the scores, use score_mod"
        )
    return _finish(tape, "as_bool", result)


def _run(tape: Tape, fn: Callable[..., Any], names: tuple[str, ...]) -> Value:
    if not callable(fn):
        raise TypeError(f"{tape.name} must be a function f({', '.join(names)}), not {type(fn).__name__}")
    arguments = [tape.record(name, "float" if name == "score" else "int") for name in names]
    try:
        result = fn(*arguments)
    except TypeError:
        _check_signature(tape.name, fn, names)
        raise
    if result is None or isinstance(result, (tuple, list)):
        example = "score + bias[h]" if tape.name == "score_mod" else "q_idx >= kv_idx"
        found = "None" if result is None else f"a {type(result).__name__}"
        raise TypeError(f"{tape.name} returned {found}; it must return one value, as in `return {example}`")
    return tape.value(result)


def _check_signature(name: str, fn: Callable[..., Any], names: tuple[str, ...]) -> None:
    signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    try:
        signature.bind(*names)
    except TypeError:
        raise TypeError(
            f"{name} takes ({', '.join(signature.parameters)}); it must take {len(names)} arguments: "
            f"f({', '.join(names)})"
        ) from None


def _finish(tape: Tape, cast: str, result: Value) -> Mod:
    tape.apply(cast, result)
    return Mod(";".join(tape.steps), tuple(tape.ints), tuple(tape.floats), tuple(tape.tensors))
