"""The stand-ins that a traced function computes with. They act as tensors, and pass all they are asked to a tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from warpwave.attn.mods.functions import LOWERINGS

if TYPE_CHECKING:
    from warpwave.attn.mods.tape import Tape

_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_TENSOR_WHERE = Tensor.where


def name_of(func: Any) -> str:
    """The name under which `functions` would list what `__torch_function__` was given."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return str(func).removeprefix("aten.")
    return "Tensor.where" if func is _TENSOR_WHERE else func.__name__


def tapes_in(values: Any) -> list[Tape]:
    tapes = []
    for x in values:
        if isinstance(x, Proxy):
            tapes.append(x.tape)
        elif isinstance(x, (tuple, list)):
            tapes.extend(tapes_in(x))
    return tapes


class Proxy:
    tape: Tape
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return tapes_in([*args, *kwargs.values()])[0].call(name_of(func), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a value in a score_mod or mask has no attribute {name!r}")
        return lambda *args, **kwargs: self.tape.call(name_of(getattr(Tensor, name)), (self, *args), kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.tape.call("__getitem__", (self, key), {})

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tape.unroll(self))

    @property
    def device(self) -> torch.device:
        return self.tape.device


class Value(Proxy):
    """One step of a tape: a bool, an int or a float at each position."""

    shape, ndim = torch.Size(), 0

    def __init__(self, tape: Tape, number: int, kind: str) -> None:
        self.tape, self.number, self.kind = tape, number, kind

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.kind]

    def __repr__(self) -> str:
        return f"<traced {self.kind}>"


class Row(Proxy):
    """A captured tensor with only some of its indices given; the others are None."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: list[Value | None]) -> None:
        self.tape, self.tensor, self.indices, self.dtype = tape, tensor, indices, tensor.dtype
        self.shape = tuple([size for size, index in zip(tensor.shape, indices, strict=True) if index is None])


class Vector(Proxy):
    """The values computed from each element of a short row, on their way to a sum or another reduction."""

    def __init__(self, items: list[Value], source: Row) -> None:
        self.tape, self.items, self.source = source.tape, items, source
        self.shape, self.dtype = (len(items),), items[0].dtype


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0].tape.call(name, args, kwargs)


for _name in LOWERINGS:
    if _name.startswith("__"):
        setattr(Proxy, _name, _method(_name))
