"""The record of one trace: its steps in the text form of `graph`, and the numbers and tensors that they captured."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from warpwave.attn.mods.functions import ELEMENTWISE, IN_PLACE, LOWERINGS
from warpwave.attn.mods.graph import BITWISE, COMPARISONS, FUNCTIONS, ROUNDINGS, Mod
from warpwave.attn.mods.proxy import Row, Value, Vector

LONGEST_ROW = 128
"""Each element of a row that is summed becomes code of its own."""

_ON_BITS = (*BITWISE, "not", "shl", "shr")
_KEEP_BOOLS = (*BITWISE, "not", "add", "mul", "min", "max", "floor", "ceil", "detach")
_RESULT_KINDS = {
    **dict.fromkeys((*FUNCTIONS, *ROUNDINGS, "div", "as_float"), "float"),
    **dict.fromkeys((*COMPARISONS, "as_bool"), "bool"),
    "as_int": "int",
}


class Tape:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.differentiable = name == "score_mod" and is_grad_enabled()
        self.steps: list[str] = []
        self.ints: list[Any] = []
        self.floats: list[Any] = []
        self.tensors: list[Tensor] = []
        self.flattened = False  # Whether a row of one element has been taken for a value, which may then be reduced.

    def refuse(self, cause: str) -> NoReturn:
        raise TypeError(f"{self.name} {cause}") from None

    def finish(self, cast: str, result: Value) -> Mod:
        self.apply(cast, result)
        if not torch.compiler.is_compiling():
            for number in self.ints:
                if not -(2**63) <= number < 2**63:
                    raise ValueError(f"{self.name} uses {number}, which does not fit in 64 bits; write it as a float")
        return Mod(";".join(self.steps), tuple(self.ints), tuple(self.floats), tuple(self.tensors))

    def record(self, step: str, kind: str) -> Value:
        self.steps.append(step)
        return Value(self, len(self.steps) - 1, kind)

    def literal(self, number: int) -> Value:
        return self.record(f"literal {number}", "int")

    def value(self, x: Any) -> Value:
        """Anything that may be an operand, as a step of this tape."""
        if isinstance(x, Value):
            if x.tape is not self:
                self.refuse(
                    "uses a value kept from another call of a score or mask function. Its arguments stand for "
                    "positions during one call only: compute from them anew, and store or cache nothing"
                )
            return x
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, bool):
            return self.record("true" if x else "false", "bool")
        if isinstance(x, (int, torch.SymInt)):
            self.ints.append(x)
            return self.record(f"int {len(self.ints) - 1}", "int")
        if isinstance(x, (float, torch.SymFloat)):
            self.floats.append(x)
            return self.record(f"float {len(self.floats) - 1}", "float")
        if isinstance(x, np.ndarray) and x.ndim == 0:  # Dynamo's form of a NumPy scalar.
            x = torch.as_tensor(x)
        if not isinstance(x, (Tensor, Row, Vector)):
            self.refuse(
                f"computes with a {type(x).__name__}. It can use its arguments, numbers, and elements of tensors such "
                "as `table[h]`"
            )
        row = self.row(x)
        if any(size != 1 for size in row.shape):
            self._too_few_indices(row)
        self.flattened |= len(row.shape) > 0
        return self._load(row.tensor, [self.literal(0) if index is None else index for index in row.indices])

    def apply(self, op: str, *operands: Any) -> Value:
        """One of the graph's `UNARY` or `BINARY` operations."""
        x = self.value(operands[0])
        if len(operands) == 1:
            step, kind = f"{op} {x.number}", x.kind
        else:
            y = self.value(operands[1])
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

    def where(self, condition: Any, chosen: Any, other: Any) -> Value:
        c, x, y = self.value(condition), self.value(chosen), self.value(other)
        return self.record(f"where {c.number} {x.number} {y.number}", _wider(x.kind, y.kind))

    def call(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator, a function of torch, or a method of its tensors."""
        # The op of attn-gym's fast tanh lies in an autograd.Function whose backward is that of tanh.
        if self.differentiable and not is_grad_enabled() and name != "approx.tanh":
            self.refuse(
                f"calls `{name}` under torch.no_grad or in an autograd.Function, whose backward cannot be traced. "
                "Use detach: `x + (y - x).detach()` has the value of y and the gradient of x"
            )
        if name == "__getitem__":
            return self.index(args[0], args[1])
        if name not in LOWERINGS or "out" in kwargs:
            raise NotImplementedError(
                f"{self.name} calls `{name}`{' with out=' if 'out' in kwargs else ''}, which cannot be traced. It "
                "works on one score at a time, with operators and elementwise functions such as torch.where, clamp, "
                "abs, exp and tanh. Compute anything else beforehand into a tensor, and index that: `table[h, q_idx]`"
            )
        result = None
        if name in ELEMENTWISE:
            for x in (*args, *kwargs.values()) if kwargs else args:
                if result is None and not isinstance(x, _SCALARS) and _is_row(x):
                    result = self._each(name, args, kwargs, self.row(x))
        if result is None:
            result = LOWERINGS[name](self, *args, **kwargs)
        return self._overwrite(args[0], result) if name in IN_PLACE or kwargs.get("inplace") else result

    def row(self, x: Any) -> Row:
        return Row(self, x, [None] * x.dim()) if isinstance(x, Tensor) else x.source if isinstance(x, Vector) else x

    def unroll(self, x: Any) -> list[Value]:
        """The elements along the one axis that is left."""
        if isinstance(x, Vector):
            return x.items
        if isinstance(x, Value) and self.flattened:
            return [x]
        if not isinstance(x, (Tensor, Row)):
            self.refuse("loops over a single value, or reduces one. Its arguments are scalars: it sees no other score")
        row = self.row(x)
        if len(row.shape) != 1 or not 0 < row.shape[0] <= LONGEST_ROW:
            self._too_few_indices(row)
        return [self.index(row, self.literal(i)) for i in range(row.shape[0])]

    def index(self, x: Any, key: Any) -> Any:
        """x[key]: an element, or a `Row` while some axes are left."""
        keys = key if isinstance(key, tuple) else (key,)
        if isinstance(x, (Value, Vector)):
            return self._index_computed(x, keys)
        tensor = x.tensor if isinstance(x, Row) else x
        indices: list[Any] = list(x.indices) if isinstance(x, Row) else [None] * x.dim()
        axes = [axis for axis, index in enumerate(indices) if index is None]
        spare = len(axes) - len([k for k in keys if k is not Ellipsis])
        if spare < 0:
            self.refuse(
                f"gives {len(indices) - spare} indices to a tensor of shape {tuple(tensor.shape)}; "
                "give one for each axis, as in `table[h, q_idx]` for two"
            )
        left = len(axes)
        for k in keys:
            if k is Ellipsis:
                axes, spare = axes[spare:], 0
                continue
            if not (isinstance(k, slice) and k.start is None and k.stop is None and k.step is None):
                indices[axes[0]], left = self._position(k), left - 1
            axes = axes[1:]
        return Row(self, tensor, indices) if left else self._load(tensor, indices)

    def _index_computed(self, x: Value | Vector, keys: tuple[Any, ...]) -> Value:
        keys = tuple([k for k in keys if k is not None and k is not Ellipsis])
        if isinstance(x, Value) and not keys:
            return x
        if isinstance(x, Vector) and len(keys) == 1 and isinstance(keys[0], int):
            return x.items[keys[0]]
        self.refuse(
            "indexes a value that it computed, or gives a tensor more indices than axes. Only a captured tensor takes "
            "indices, one for each axis and before any arithmetic: write `2 * table[h, q_idx]`"
        )

    def _position(self, key: Any) -> Value:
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
        return Value(self, position.number, "int")  # A copy, since `index += 1` must not move a row.

    def _each(self, name: str, args: Any, kwargs: dict[str, Any], source: Row) -> Vector:
        length = source.shape[0]
        columns = [self.unroll(x) if _is_row(x) else None for x in (*args, *kwargs.values())]
        if any(column is not None and len(column) != length for column in columns):
            self.refuse(
                "combines rows of different lengths; give each tensor an index for each axis: `table[h, q_idx]`"
            )
        items = []
        for i in range(length):
            given = [x if c is None else c[i] for x, c in zip((*args, *kwargs.values()), columns, strict=True)]
            items.append(
                LOWERINGS[name](self, *given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            )
        return Vector(items, source)

    def _overwrite(self, target: Any, result: Any) -> Any:
        if not isinstance(target, Value):
            self.refuse("changes a tensor in place; it may only read those it captures. Write `x = x + y`")
        result = self.value(result)
        target.number, target.kind = result.number, result.kind
        return target

    def _too_few_indices(self, row: Row) -> NoReturn:
        rank = len(row.indices)
        self.refuse(
            f"uses a tensor of shape {tuple(row.tensor.shape)} with {rank - len(row.shape)} of its {rank} axes "
            "indexed. Give an index for each axis, as in `table[h, q_idx]` for two. One axis of up to "
            f"{LONGEST_ROW} elements may be left for sum, dot, any or all"
        )

    def _load(self, tensor: Tensor, indices: list[Any]) -> Value:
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


_SCALARS = (Value, int, float)


def _is_row(x: Any) -> bool:
    return isinstance(x, (Tensor, Row, Vector)) and any(size != 1 for size in x.shape)


def _wider(a: str, b: str) -> str:
    return a if a == "float" or b == "bool" else b
