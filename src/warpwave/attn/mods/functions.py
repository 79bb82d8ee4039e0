"""The torch functions, tensor methods and operators that a mod may use, in terms of the graph's operations.

Each lowering takes the tape and then torch's own arguments, under torch's names for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from warpwave.attn.mods.graph import FUNCTIONS

if TYPE_CHECKING:
    from warpwave.attn.mods.proxy import Tape, Value

Lowering = Callable[..., Any]


def _unary(op: str) -> Lowering:
    return lambda t, input: t.apply(op, input)


def _binary(op: str) -> Lowering:
    return lambda t, input, other: t.apply(op, input, t.value(other))


def _swapped(lowering: Lowering) -> Lowering:
    return lambda t, input, other: lowering(t, other, input)


def _scaled(op: str) -> Lowering:
    return lambda t, input, other, *, alpha=None: t.apply(
        op, input, t.value(other) if alpha is None else t.apply("mul", other, alpha)
    )


def _logical(op: str) -> Lowering:
    return lambda t, input, other: t.apply(op, t.apply("as_bool", input), t.apply("as_bool", other))


def _pow(t: Tape, input: Any, exponent: Any) -> Value:
    return t.apply("pow", input, exponent)


def _clamp(t: Tape, input: Any, min: Any = None, max: Any = None) -> Value:
    x = t.value(input) if min is None else t.apply("max", input, min)
    return x if max is None else t.apply("min", x, max)


def _cast(t: Tape, x: Any, dtype: torch.dtype | None) -> Value:
    if dtype is None:
        return t.value(x)
    if dtype == torch.float16 or dtype == torch.bfloat16:
        return t.apply("as_float16" if dtype == torch.float16 else "as_bfloat16", x)
    return t.apply("as_float" if dtype.is_floating_point else "as_bool" if dtype == torch.bool else "as_int", x)


def _filled(number: int) -> Lowering:
    return lambda t, input, size=(), *, dtype=None, device=None: _cast(t, t.literal(number), dtype or input.dtype)


LOWERINGS: dict[str, Lowering] = {
    **{op: _unary(op) for op in (*FUNCTIONS, "neg", "abs", "floor", "ceil", "detach")},
    **{op: _binary(op) for op in ("lt", "le", "eq", "ne", "mul", "div")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    **{f"bitwise_{op}": _binary(op) for op in ("and", "or", "xor")},
    "bitwise_not": _unary("not"),
    "bitwise_left_shift": _binary("shl"),
    "bitwise_right_shift": _binary("shr"),
    "gt": _swapped(_binary("lt")),
    "ge": _swapped(_binary("le")),
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "floor_divide": _binary("floordiv"),
    "remainder": _binary("mod"),
    "minimum": _binary("min"),
    "maximum": _binary("max"),
    "pow": _pow,
    "clamp": _clamp,
    "where": lambda t, condition, input, other: t.where(condition, input, other),
    "to": _cast,
    "float": _unary("as_float"),
    "long": _unary("as_int"),
    "new_ones": _filled(1),
    "new_zeros": _filled(0),
}

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
for _operator, _name in _ARITHMETIC.items():
    LOWERINGS[f"__{_operator}__"] = LOWERINGS[_name]
    LOWERINGS[f"__r{_operator}__"] = _swapped(LOWERINGS[_name])
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    LOWERINGS[f"__{_name}__"] = LOWERINGS[_name]
LOWERINGS["__invert__"] = LOWERINGS["bitwise_not"]
