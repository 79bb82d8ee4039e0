"""The stand-ins that a traced function computes with, and the tape that records what it does to them."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from warpwave.attn.mods.functions import LOWERINGS
from warpwave.attn.mods.graph import BITWISE, COMPARISONS, FUNCTIONS, ROUNDINGS

_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_ON_BITS = (*BITWISE, "not", "shl", "shr")
_KEEP_BOOLS = (*BITWISE, "not", "add", "mul", "min", "max", "floor", "ceil", "detach")
_RESULT_KINDS = {
    **dict.fromkeys((*FUNCTIONS, *ROUNDINGS, "div", "as_float"), "float"),
    **dict.fromkeys((*COMPARISONS, "as_bool"), "bool"),
    "as_int": "int",
}


class Tape:
    """The steps of one trace, in the text form of `graph`, and the values that they captured."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.steps: list[str] = []
        self.ints: list[int] = []
        self.floats: list[float] = []
        self.tensors: list[Tensor] = []

    def refuse(self, cause: str) -> NoReturn:
        raise TypeError(f"{self.name} {cause}")

    def record(self, step: str, kind: str) -> "Value":
        self.steps.append(step)
        return Value(self, len(self.steps) - 1, kind)

    def literal(self, number: int) -> "Value":
        return self.record(f"literal {number}", "int")

    def value(self, x: Any) -> "Value":
        """Anything that may be an operand, as a step of this tape."""
        if isinstance(x, Value):
            if x.tape is not self:
                self.refuse(
                    "uses a value kept from another call of a score or mask function. Its arguments stand for "
                    "positions during one call only: compute from them anew, and store or cache nothing"
                )
            return x
        if isinstance(x, bool):
            return self.record("true" if x else "false", "bool")
        if isinstance(x, (int, torch.SymInt)):
            self.ints.append(x)  # type: ignore[arg-type]
            return self.record(f"int {len(self.ints) - 1}", "int")
        if isinstance(x, (float, torch.SymFloat)):
            self.floats.append(x)  # type: ignore[arg-type]
            return self.record(f"float {len(self.floats) - 1}", "float")
        if isinstance(x, Tensor):
            return self._sole_element(x, [None] * x.dim())
        if isinstance(x, Row):
            return self._sole_element(x.tensor, x.indices)
        if isinstance(x, np.generic):
            return self.value(x.item())
        self.refuse(
            f"computes with a {type(x).__name__}. It can use its arguments, numbers, and elements of tensors such as "
            "`table[h]`"
        )

    def apply(self, op: str, first: Any, second: Any = None) -> "Value":
        """One of the graph's `UNARY` or `BINARY` operations."""
        x = self.value(first)
        if second is None:
            step, kind = f"{op} {x.number}", x.kind
        else:
            y = self.value(second)
            step, kind = f"{op} {x.number} {y.number}", _wider(x.kind, y.kind)
        if kind == "float" and op in _ON_BITS:
            self.refuse(
                "applies one of & | ^ ~ << >> to a float. They take bools and ints, and bind tighter than "
                "comparisons: write `(score > 0) & (q_idx >= kv_idx)`"
            )
        if op in _RESULT_KINDS:
            kind = _RESULT_KINDS[op]
        elif kind == "bool" and op not in _KEEP_BOOLS:
            kind = "int"
        return self.record(step, kind)

    def where(self, condition: Any, chosen: Any, other: Any) -> "Value":
        c, x, y = self.value(condition), self.value(chosen), self.value(other)
        return self.record(f"where {c.number} {x.number} {y.number}", _wider(x.kind, y.kind))

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        """A function of torch, or a method of its tensors."""
        if name == "__getitem__":
            return self.index(args[0], [None] * args[0].dim(), args[1])
        if name not in LOWERINGS:
            raise NotImplementedError(
                f"{self.name} calls `{name}`, which cannot be traced. It works on one score at a time, with operators "
                "and elementwise functions such as torch.where, clamp, abs, exp and tanh, none in place. Compute "
                "anything else beforehand into a tensor, and index that: `table[h, q_idx]`"
            )
        return LOWERINGS[name](self, *args, **kwargs)

    def index(self, tensor: Tensor, indices: list[Any], key: Any) -> Any:
        """Fill the open axes (None) of `indices` from `key`. Gives an element, or a `Row` while some stay open."""
        keys = list(key) if isinstance(key, tuple) else [key]
        axes = [axis for axis, index in enumerate(indices) if index is None]
        spare = len(axes) - len([k for k in keys if k is not Ellipsis])
        if spare < 0:
            self.refuse(
                f"gives {len(indices) - spare} indices to a tensor of shape {tuple(tensor.shape)}; "
                "give one for each axis, as in `table[h, q_idx]` for two"
            )
        indices = list(indices)
        for k in keys:
            if k is Ellipsis:
                axes, spare = axes[spare:], 0
            else:
                indices[axes[0]], axes = self._position(k), axes[1:]
        return Row(self, tensor, indices) if any(i is None for i in indices) else self._load(tensor, indices)

    def _position(self, key: Any) -> "Value | None":
        if isinstance(key, slice) and key.start is None and key.stop is None and key.step is None:
            return None
        if key is None or isinstance(key, (slice, list)):
            self.refuse(
                "indexes a tensor with a slice, a list or None. It reads one element at a time: "
                "write `table[h, start + q_idx]`, or slice the tensor beforehand"
            )
        position = self.value(key)
        if position.kind != "int":
            self.refuse(
                f"indexes a tensor with a {position.kind}; an index must be an int. "
                "Divide with //, or convert as in `table[x.long()]`"
            )
        return position

    def _sole_element(self, tensor: Tensor, indices: list[Any]) -> "Value":
        if any(index is None and size != 1 for index, size in zip(indices, tensor.shape, strict=True)):
            self.refuse(
                f"uses a tensor of shape {tuple(tensor.shape)} with {len([i for i in indices if i is not None])} of its "
                f"{len(indices)} axes indexed. It works on one element at a time: give an index for each axis, "
                "as in `table[h, q_idx]` for two"
            )
        return self._load(tensor, [self.literal(0) if index is None else self.value(index) for index in indices])

    def _load(self, tensor: Tensor, indices: list[Any]) -> "Value":
        dtype = tensor.dtype
        if dtype.is_complex:
            self.refuse(f"reads a tensor of {dtype}; capture its `.real` and `.imag` instead")
        kind = "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"
        numbers = "".join([f" {self.value(index).number}" for index in indices])
        return self.record(f"load {self._slot(tensor)}{numbers}", kind)

    def _slot(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return slot
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def _wider(a: str, b: str) -> str:
    return a if a == "float" or b == "bool" else b


def _operator(name: str) -> Callable[..., Any]:
    lowering = LOWERINGS[name]
    return lambda self, *others: lowering(self.tape, self, *others)


class Proxy:
    """Acts as a tensor towards Python's operators and torch's functions."""

    tape: Tape
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return _tapes_in([*args, *kwargs.values()])[0].call(func.__name__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a value in a score_mod or mask has no attribute {name!r}")
        return lambda *args, **kwargs: self.tape.call(name, (self, *args), kwargs)

    @property
    def device(self) -> torch.device:
        return self.tape.device

    def __bool__(self) -> NoReturn:
        self.tape.refuse(
            "asks whether a score or an index is true, as Python's if, and, or, not, in, min, max and `a < b < c` do. "
            "It runs once for all positions, so write `torch.where(condition, x, y)`, `(a < b) & (b < c)`, `|`, `~`, "
            "torch.minimum or torch.maximum"
        )

    def item(self) -> NoReturn:
        self.tape.refuse(
            "needs a score or an index as a Python number, as int(), float(), .item() and the math module do. "
            "It runs once for all positions, so write `x.long()`, `x.float()` or `torch.exp(x)`"
        )

    def __index__(self) -> NoReturn:
        self.tape.refuse(
            "needs a score or an index as a Python int, as a list, a dict, a NumPy array and range() do. It runs once "
            "for all positions, so make `table = torch.tensor(values, device=...)` beforehand and write `table[h]`"
        )

    __int__ = __float__ = __trunc__ = __floor__ = __ceil__ = tolist = item
    __hash__ = __index__


for _name in LOWERINGS:
    if (_name.startswith("__") and not _name.startswith("__i")) or _name == "__invert__":
        setattr(Proxy, _name, _operator(_name))


class Value(Proxy):
    """One step of a tape: a bool, an int or a float at each position."""

    shape, ndim = torch.Size(), 0

    def __init__(self, tape: Tape, number: int, kind: str) -> None:
        self.tape, self.number, self.kind = tape, number, kind

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.kind]

    def __getitem__(self, key: Any) -> NoReturn:
        self.tape.refuse(
            "indexes a single value. Its arguments are scalars, and a tensor takes one index for each axis and no "
            "more: write `q_idx - kv_idx` or `table[h]`"
        )

    def __repr__(self) -> str:
        return f"<traced {self.kind}>"


class Row(Proxy):
    """A captured tensor with only some of its indices given; the others are None."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: list[Value | None]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices

    def __getitem__(self, key: Any) -> Any:
        return self.tape.index(self.tensor, self.indices, key)


def _tapes_in(values: Any) -> list[Tape]:
    tapes = []
    for x in values:
        if isinstance(x, Proxy):
            tapes.append(x.tape)
        elif isinstance(x, (tuple, list)):
            tapes.extend(_tapes_in(x))
    return tapes
