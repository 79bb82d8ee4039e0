"""The operators, torch functions and tensor methods that a mod may use, in terms of the graph's operations.

Each lowering takes the tape and then torch's own arguments, under torch's names for them. It keeps torch's gradient
too: at a kink, and where the branch not taken would overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from warpwave.attn.mods.graph import FUNCTIONS

if TYPE_CHECKING:
    from warpwave.attn.mods.proxy import Value
    from warpwave.attn.mods.tape import Tape

Lowering = Callable[..., Any]


def _unary(op: str) -> Lowering:
    return lambda t, input: t.apply(op, input)


def _binary(op: str) -> Lowering:
    return lambda t, input, other: t.apply(op, input, other)


def _swapped(lowering: Lowering) -> Lowering:
    return lambda t, input, other: lowering(t, other, input)


def _scaled(op: str) -> Lowering:
    return lambda t, input, other, *, alpha=None: t.apply(
        op, input, other if alpha is None else t.apply("mul", other, alpha)
    )


def _logical(op: str) -> Lowering:
    return lambda t, input, other: t.apply(op, t.apply("as_bool", input), t.apply("as_bool", other))


def _negative(t: Tape, x: Any) -> Value:
    return t.apply("lt", x, t.literal(0))


def _positive(t: Tape, x: Any) -> Value:
    return t.apply("lt", t.literal(0), x)


def _reciprocal(t: Tape, input: Any) -> Value:
    return t.apply("div", t.literal(1), input)


def _half(t: Tape, x: Any) -> Value:
    return t.apply("mul", x, _reciprocal(t, t.literal(2)))


def _pow(t: Tape, input: Any, exponent: Any) -> Value:
    """The one place where a number's value changes the text: a few small exponents become products and roots."""
    x = t.value(input)
    if isinstance(exponent, (int, float)):
        if exponent == 0.5 or exponent == -0.5:
            return t.apply("sqrt" if exponent > 0 else "rsqrt", x)
        if isinstance(exponent, float) or x.kind == "float":
            x = t.apply("as_float", x)
        for count in (1, 2, 3, 4):
            if exponent == count or (exponent == -count and x.kind == "float"):
                product = _cast(t, x, torch.int64 if x.kind == "bool" else x.dtype)
                for _ in range(count - 1):
                    product = t.apply("mul", product, x)
                return product if exponent > 0 else _reciprocal(t, product)
    return t.apply("pow", x, exponent)


def _trunc(t: Tape, input: Any) -> Value:
    return t.where(_negative(t, input), t.apply("ceil", input), t.apply("floor", input))


def _round(t: Tape, input: Any, *, decimals: int = 0) -> Value:
    """Halves go to the even neighbour."""
    if decimals:
        return t.apply("div", _round(t, t.apply("mul", input, 10.0**decimals)), 10.0**decimals)
    low = t.apply("floor", input)
    if low.kind != "float":
        return low
    middle, odd = _half(t, t.literal(1)), t.apply("ne", _half(t, low), t.apply("floor", _half(t, low)))
    rest = t.apply("sub", input, low)
    return t.apply("add", low, t.where(odd, t.apply("le", middle, rest), t.apply("lt", middle, rest)))


def _fmod(t: Tape, input: Any, other: Any) -> Value:
    below = _negative(t, input)
    rest = t.apply("mod", t.where(below, t.apply("neg", input), input), t.apply("abs", other))
    return t.where(below, t.apply("neg", rest), rest)


def _div(t: Tape, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None or rounding_mode == "floor":
        return t.apply("div" if rounding_mode is None else "floordiv", input, other)
    if rounding_mode != "trunc":
        t.refuse(f"divides with rounding_mode={rounding_mode!r}; it must be None, 'floor' or 'trunc'")
    x, y = t.value(input), t.value(other)
    if x.kind == "float" or y.kind == "float":
        return _trunc(t, t.apply("div", x, y))
    size = t.apply("floordiv", t.apply("abs", x), t.apply("abs", y))
    return t.where(t.apply("xor", _negative(t, x), _negative(t, y)), t.apply("neg", size), size)


def _sign(t: Tape, input: Any) -> Value:
    x = t.value(input)
    return _cast(t, t.apply("sub", _positive(t, x), _negative(t, x)), x.dtype)


def _at_least(t: Tape, input: Any, min: Any) -> Value:
    x, bound = t.value(input), t.value(min)
    # On a tie all of the gradient goes to the input, where `max` would share it.
    return t.where(t.apply("lt", x, bound), bound, x) if x.kind == "float" else t.apply("max", x, bound)


def _at_most(t: Tape, input: Any, max: Any) -> Value:
    x, bound = t.value(input), t.value(max)
    return t.where(t.apply("lt", bound, x), bound, x) if x.kind == "float" else t.apply("min", x, bound)


def _clamp(t: Tape, input: Any, min: Any = None, max: Any = None) -> Value:
    x = input if min is None else _at_least(t, input, min)
    return t.value(x) if max is None else _at_most(t, x, max)


def _expm1(t: Tape, input: Any) -> Value:
    """Near 0 it is tanh(x / 2) * (exp(x) + 1), which cancels no digits."""
    grown, one = t.apply("exp", input), t.literal(1)
    near = t.apply("lt", t.apply("abs", input), one)
    small = t.apply("mul", t.apply("tanh", _half(t, input)), t.apply("add", t.where(near, grown, one), one))
    return t.where(near, small, t.apply("sub", grown, one))


def _decay(t: Tape, x: Any) -> Value:
    """exp(-|x|), with the slope of its right side at 0."""
    return t.apply("exp", t.where(_negative(t, x), x, t.apply("neg", x)))


def _sigmoid(t: Tape, input: Any) -> Value:
    decay, one = _decay(t, input), t.literal(1)
    return t.apply("div", t.where(_negative(t, input), decay, one), t.apply("add", decay, one))


def _log_sigmoid(t: Tape, input: Any) -> Value:
    return t.apply("sub", t.where(_negative(t, input), input, t.literal(0)), t.apply("log1p", _decay(t, input)))


def _softplus(t: Tape, input: Any, beta: Any = None, threshold: Any = 20) -> Value:
    x = t.value(input) if beta is None else t.apply("mul", input, beta)
    smooth = t.apply("neg", _log_sigmoid(t, t.apply("neg", x)))
    return t.where(t.apply("lt", threshold, x), input, smooth if beta is None else t.apply("div", smooth, beta))


def _relu(t: Tape, input: Any, inplace: bool = False) -> Value:
    return t.where(t.apply("le", input, t.literal(0)), t.literal(0), input)


def _elu(t: Tape, input: Any, alpha: Any = 1.0, inplace: bool = False) -> Value:
    above = _positive(t, input)
    return t.where(above, input, t.apply("mul", _expm1(t, t.where(above, t.literal(0), input)), alpha))


def _gelu(t: Tape, input: Any, approximate: str = "none") -> Value:
    if approximate == "tanh":
        cubic = t.apply("add", input, t.apply("mul", _pow(t, input, 3), 0.044715))
        step = t.apply("tanh", t.apply("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = t.apply("erf", t.apply("mul", input, math.sqrt(0.5)))
    return t.apply("mul", _half(t, input), t.apply("add", step, t.literal(1)))


def _cast(t: Tape, x: Any, dtype: torch.dtype) -> Value:
    if dtype == torch.float16 or dtype == torch.bfloat16:
        return t.apply("as_float16" if dtype == torch.float16 else "as_bfloat16", x)
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1):
        t.refuse(f"converts to {dtype}; it can use bools, ints, float16, bfloat16 and float32, as in `x.float()`")
    return t.apply("as_float" if dtype.is_floating_point else "as_bool" if dtype == torch.bool else "as_int", x)


def _to(t: Tape, input: Any, *args: Any, **kwargs: Any) -> Value:
    """Takes a dtype, or something that has one. Devices mean nothing here."""
    for x in (*args, *kwargs.values()):
        if isinstance(x, torch.dtype):
            return _cast(t, input, x)
        if isinstance(x, str) and x.startswith("torch."):
            t.refuse(f"converts to {x!r}; give a dtype, as in `x.to(torch.float32)`")
        if not (x is None or isinstance(x, (torch.device, torch.memory_format, str, int))):
            return _cast(t, input, x.dtype)
    return _same(t, input)


def _converter(dtype: torch.dtype) -> Lowering:
    return lambda t, input: _cast(t, input, dtype)


def _same(t: Tape, input: Any, *ignored: Any, **named: Any) -> Value:
    """A value broadcasts by itself, so a change of its shape changes nothing."""
    x = t.value(input)
    return _cast(t, x, x.dtype)


def _full_like(t: Tape, input: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    return _cast(t, fill_value, input.dtype if dtype is None else dtype)


def _new_tensor(t: Tape, input: Any, data: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    if isinstance(data, (list, tuple)):
        return torch.tensor(data, dtype=input.dtype if dtype is None else dtype, device=t.device)
    return _full_like(t, input, data, dtype=dtype)


def _filled(number: int) -> Lowering:
    return lambda t, input, *size, **options: _full_like(t, input, t.literal(number), **options)


def _fold(t: Tape, op: str, items: list[Value]) -> Value:
    total = items[0]
    for item in items[1:]:
        total = t.apply(op, total, item)
    return total


def _reduction(op: str, cast: str | None = None) -> Lowering:
    def lowering(t: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
        items = t.unroll(input)
        if cast is not None and (cast == "as_bool" or items[0].kind == "bool"):
            items = [t.apply(cast, x) for x in items]
        return _fold(t, op, items)

    return lowering


def _mean(t: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    items = t.unroll(input)
    return t.apply("div", _fold(t, "add", items), t.literal(len(items)))


def _dot(t: Tape, input: Any, tensor: Any) -> Value:
    return t.call("sum", (t.call("mul", (input, tensor), {}),), {})


def _extreme(op: str) -> Lowering:
    def lowering(t: Tape, input: Any, other: Any = None, **options: Any) -> Any:
        if options or isinstance(other, int):
            t.refuse(f"calls `{op}` with a number or an axis; write `x.clamp(...)` to bound a value, or `row.a{op}()`")
        return t.call(f"a{op}", (input,), {}) if other is None else t.call(f"{op}imum", (input, other), {})

    return lowering


def _embedding(
    t: Tape, input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *rest: Any, **options: Any
) -> Any:
    if padding_idx is not None or max_norm is not None or options.get("scale_grad_by_freq") or any(rest[1:2]):
        t.refuse(
            "uses an embedding with padding_idx, max_norm or scale_grad_by_freq; index its weight instead: "
            "`embedding.weight[bucket, h]`"
        )
    return t.index(weight, input)


def _refusal(cause: str) -> Lowering:
    return lambda t, *args, **kwargs: t.refuse(cause)


_AS_TRUTH = _refusal(
    "asks whether a score or an index is true, as Python's if, and, or, not, in, min, max and `a < b < c` do. It runs "
    "once for all positions, so write `torch.where(condition, x, y)`, `(a < b) & (b < c)`, `|`, `~`, torch.minimum or "
    "torch.maximum"
)
_AS_NUMBER = _refusal(
    "needs a score or an index as a Python number, as int(), float(), round(), .item() and the math module do. It runs "
    "once for all positions, so write `x.long()`, `x.float()` or `torch.exp(x)`"
)
_AS_KEY = _refusal(
    "needs a score or an index as a Python int, as a list, a dict, a NumPy array, a slice and range() do. It runs once "
    "for all positions, so make `table = torch.tensor(values, device=...)` beforehand and write `table[h]`"
)

ELEMENTWISE: dict[str, Lowering] = {
    **{op: _unary(op) for op in (*FUNCTIONS, "neg", "abs", "floor", "ceil", "detach")},
    **{op: _binary(op) for op in ("lt", "le", "eq", "ne", "mul")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    **{f"bitwise_{op}": _binary(op) for op in ("and", "or", "xor")},
    "logical_not": lambda t, input: t.apply("not", t.apply("as_bool", input)),
    "bitwise_not": _unary("not"),
    "bitwise_left_shift": _binary("shl"),
    "bitwise_right_shift": _binary("shr"),
    "gt": _swapped(_binary("lt")),
    "ge": _swapped(_binary("le")),
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "div": _div,
    "floor_divide": _binary("floordiv"),
    "remainder": _binary("mod"),
    "fmod": _fmod,
    "minimum": _binary("min"),
    "maximum": _binary("max"),
    "pow": _pow,
    "square": lambda t, input: _pow(t, input, 2),
    "reciprocal": _reciprocal,
    "positive": _same,
    "clone": _same,
    "sign": _sign,
    "round": _round,
    "trunc": _trunc,
    "frac": lambda t, input: t.apply("sub", input, _trunc(t, input)),
    "clamp": _clamp,
    "clamp_min": _at_least,
    "clamp_max": _at_most,
    "where": lambda t, condition, input, other: t.where(condition, input, other),
    "Tensor.where": lambda t, input, condition, other: t.where(condition, input, other),
    "masked_fill": lambda t, input, mask, value: t.where(mask, _cast(t, value, t.value(input).dtype), input),
    "lerp": lambda t, input, end, weight: t.apply("add", input, t.apply("mul", weight, t.apply("sub", end, input))),
    "isnan": lambda t, input: t.apply("ne", input, input),
    "isinf": lambda t, input: t.apply("eq", t.apply("abs", input), math.inf),
    "isfinite": lambda t, input: t.apply("lt", t.apply("abs", input), math.inf),
    "expm1": _expm1,
    "log10": lambda t, input: t.apply("mul", t.apply("log2", input), math.log10(2)),
    "tan": lambda t, input: t.apply("div", t.apply("sin", input), t.apply("cos", input)),
    "sinh": lambda t, input: _half(t, t.apply("sub", _expm1(t, input), _expm1(t, t.apply("neg", input)))),
    "cosh": lambda t, input: _half(t, t.apply("add", t.apply("exp", input), t.apply("exp", t.apply("neg", input)))),
    "sigmoid": _sigmoid,
    "log_sigmoid": _log_sigmoid,
    "softplus": _softplus,
    "relu": _relu,
    "leaky_relu": lambda t, input, negative_slope=0.01, inplace=False: t.where(
        _positive(t, input), input, t.apply("mul", input, negative_slope)
    ),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda t, input, inplace=False: t.apply("mul", input, _sigmoid(t, input)),
    "approx.tanh": _unary("tanh"),
    "to": _to,
    **{
        name: _converter(getattr(torch, name))
        for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")
    },
}
"""What may also be done to each element of a short row."""

_SYNONYMS = {
    "abs": ("absolute", "__abs__"),
    "neg": ("negative", "__neg__"),
    "positive": ("__pos__",),
    "bitwise_not": ("__invert__",),
    "lt": ("less", "__lt__"),
    "le": ("less_equal", "__le__"),
    "gt": ("greater", "__gt__"),
    "ge": ("greater_equal", "__ge__"),
    "eq": ("__eq__",),
    "ne": ("not_equal", "__ne__"),
    "sub": ("subtract",),
    "mul": ("multiply",),
    "div": ("divide", "true_divide"),
    "clamp": ("clip",),
    "trunc": ("fix",),
    "sign": ("sgn",),
    "sigmoid": ("special_expit",),
    "to": ("type", "type_as"),
    **{name: (f"special_{name}",) for name in ("erf", "exp2", "expm1", "log1p")},
}
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",  # Torch's own name for the next.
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
ELEMENTWISE |= {synonym: ELEMENTWISE[name] for name, synonyms in _SYNONYMS.items() for synonym in synonyms}
IN_PLACE = {f"{name}_": f for name, f in ELEMENTWISE.items() if hasattr(torch.Tensor, f"{name}_")}
IN_PLACE |= {f"__i{operator}__": ELEMENTWISE[name] for operator, name in _OPERATORS.items()}
ELEMENTWISE |= {f"__{operator}__": ELEMENTWISE[name] for operator, name in _OPERATORS.items()}
ELEMENTWISE |= {f"__r{operator}__": _swapped(ELEMENTWISE[name]) for operator, name in _OPERATORS.items()}

LOWERINGS: dict[str, Lowering] = {
    **ELEMENTWISE,
    **IN_PLACE,
    **dict.fromkeys(("unsqueeze", "squeeze", "contiguous", "view_as", "expand_as"), _same),
    **dict.fromkeys(("zeros_like", "new_zeros"), _filled(0)),
    **dict.fromkeys(("ones_like", "new_ones"), _filled(1)),
    "full_like": _full_like,
    "new_full": lambda t, input, size, fill_value, **options: _full_like(t, input, fill_value, **options),
    "new_tensor": _new_tensor,
    "size": lambda t, input, dim=None: input.shape if dim is None else input.shape[dim],
    "dim": lambda t, input: len(input.shape),
    "embedding": _embedding,
    "sum": _reduction("add", "as_int"),
    "any": _reduction("or", "as_bool"),
    "all": _reduction("and", "as_bool"),
    "amin": _reduction("min"),
    "amax": _reduction("max"),
    "mean": _mean,
    "min": _extreme("min"),
    "max": _extreme("max"),
    **dict.fromkeys(("dot", "matmul", "__matmul__", "__rmatmul__"), _dot),
    **dict.fromkeys(("__bool__", "__contains__"), _AS_TRUTH),
    **dict.fromkeys(("item", "tolist", "__int__", "__float__", "__round__", "__trunc__"), _AS_NUMBER),
    **dict.fromkeys(("__index__", "__hash__", "__array__"), _AS_KEY),
    "__len__": _refusal(
        "makes a tensor of a score or an index, or takes its length. It acts as a tensor already: write `x.to(dtype)`"
    ),
    "__setitem__": _refusal("assigns to an element; it may only read tensors. Write `torch.where(condition, x, y)`"),
}
