"""A kernel's entry point, which takes its buffers flat and in another order; and compiling that with no driver."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

from warpwave.attn.tiles.variation import Extras
from warpwave.runtime.source import define
from warpwave.runtime.target import Target

_ELEMENTS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int32": "i32", "bool": "u1"}


def entry(kernel: Any, places: tuple[Any, ...], operands: int) -> Any:
    """`places` has the shape of the kernel's buffers, with the position of each among the entry point's."""
    buffers = [f"b{i}" for i in range(sum(x is not None for _, x in leaves(places)))]
    rest = [f"o{i}" for i in range(operands)]
    parameters, arguments = ", ".join([*buffers, *rest]), ", ".join([*map(_spelt, places), *rest])
    return _jit(kernel, f"def {kernel.__name__}({parameters}, SPEC: tl.constexpr):\n    kernel({arguments}, SPEC)\n")


def leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def _spelt(place: Any) -> str:
    if not isinstance(place, tuple):
        return "None" if place is None else f"b{place}"
    return f"{'Extras' * isinstance(place, Extras)}({''.join(f'{_spelt(x)}, ' for x in place)})"


def _is_gluon(kernel: Any) -> bool:
    return getattr(kernel, "is_gluon", bool)()  # The interpreter's kernels have no such method.


@functools.cache
def _jit(kernel: Any, source: str) -> Any:
    file = f"<warpwave entry {hashlib.sha256(source.encode()).hexdigest()[:24]}>"
    names = {"__name__": __name__, "tl": tl, "kernel": kernel, "Extras": Extras}
    function = define(kernel.__name__, source, file, names)
    if _is_gluon(kernel):
        from triton.experimental import gluon

        return gluon.jit(function)
    return triton.jit(function)


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Stands for a buffer as a kernel compiles. XLA aligns them all."""

    dtype: str
    size: int  # in bytes

    def data_ptr(self) -> int:
        return 0


def type_of(x: Any) -> Any:
    """In a kernel's signature. Triton 3.6 imports torch to say the same."""
    if isinstance(x, tuple):
        return type(x)(*map(type_of, x)) if hasattr(x, "_fields") else tuple(map(type_of, x))
    if isinstance(x, Pointer):
        return f"*{_ELEMENTS[x.dtype]}"
    if hasattr(x, "block_shape"):
        return f"tensordesc<{_ELEMENTS[x.base.dtype]}{x.block_shape},{x.layout!r}>"
    if type(x) is int:
        return "i32" if -(2**31) <= x < 2**31 else "i64"
    return {type(None): "constexpr", bool: "u1", float: "fp32"}[type(x)]


@dataclasses.dataclass(frozen=True)
class Driverless:
    """A kernel as `Launch.compile` takes one. Triton's own would ask torch for the device."""

    kernel: Any
    target: Target

    def warmup(self, *args: Any, grid: object, **options: int) -> Any:
        *values, spec = args
        amd, source = self.target.vendor == "amd", ASTSource
        signature = dict(zip(self.kernel.arg_names, [*map(type_of, values), "constexpr"], strict=True))
        constants = {path: None for path, x in leaves(tuple(values)) if x is None} | {(len(values),): spec}
        hints = {
            (index,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (amd and x.size < 2**31)]
            for index, x in enumerate(values)
            if isinstance(x, Pointer)
        }
        if _is_gluon(self.kernel):
            from triton.experimental.gluon._runtime import GluonASTSource as source  # type: ignore[no-redef]
        return triton.compile(source(self.kernel, signature, constants, hints), self.target.for_triton(), options)
