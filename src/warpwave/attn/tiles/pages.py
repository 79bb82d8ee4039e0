"""Where a request's keys and values lie, in a cache of pages or in a batch row."""

import dataclasses
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpwave.attn.cache.problem import FLOAT8
from warpwave.attn.operands import Divisor
from warpwave.attn.variant import Array
from warpwave.layers.layout import Axes, axes
from warpwave.runtime.launch import launch_options
from warpwave.runtime.target import Target


@dataclasses.dataclass(frozen=True)
class StoreSpec:
    """What the kernels' code needs to know of a `Store`."""

    cache_unit: int = 1  # As `Spec.unit`; 0 if the last axis is not contiguous, and strides then count elements.
    far: bool = False  # whether offsets need 64 bits, even in those units
    alike: bool = False  # whether keys and values have the same strides, so that one offset serves both
    mantissa: int = 0  # These four are a `Float8`. 0 for any other dtype.
    bias: int = 0
    largest: float = 0.0
    unsigned_zero: bool = False
    converts: bool = False  # whether the GPU has an instruction that widens it
    early: bool = False  # whether a launch may start while the one before it ends, and wait for that by itself

    def options(self) -> dict[str, int]:
        return launch_options(self.early)


class Scale(NamedTuple):
    stride: int  # of its tensor, if it is one
    factor: float


class Paging(NamedTuple):
    """The operands of a `Store`."""

    k_strides: Axes  # in units
    v_strides: Axes
    pages: int
    size: Divisor  # of a page
    table_stride: int  # Its rows are contiguous.
    k_scale: Scale
    v_scale: Scale
    added: int


class Store(NamedTuple):
    """Keys and values as they lie in memory."""

    k: Array
    v: Array
    page_table: Array | None = None
    k_scale: Array | None = None
    v_scale: Array | None = None
    k_factor: float = 1.0
    v_factor: float = 1.0
    added: int | None = None  # tokens that `lengths` leaves out; None if the lengths are those of a `Sequences`

    def lowered(self, layout: str, target: Target) -> tuple[dict[str, Any], Paging]:
        """The fields of a `StoreSpec`, and the operands."""
        shapes = [axes(layout, x.shape) for x in (self.k, self.v)]
        strides = [
            [stride * (size > 1) for stride, size in zip(axes(layout, x.strides, no_batch=0), shape, strict=True)]
            for x, shape in zip((self.k, self.v), shapes, strict=True)
        ]
        float8 = FLOAT8.get(self.k.dtype)
        unit = math.gcd(16 if float8 else 8, *(x.dim for x in shapes), *(stride for x in strides for stride in x[:3]))
        unit *= all(x[3] <= 1 for x in strides) and all(
            x[3] == 1 or y.dim == 1 for x, y in zip(strides, shapes, strict=True)
        )
        sm = int(target.arch[2:]) if target.takes_ptx else 0
        converts = self.k.dtype == "float8_e4m3fn" and sm >= 89
        fields = {"cache_unit": unit, "converts": converts, "early": target.starts_early}
        fields |= float8._asdict() if float8 else {}
        k_strides, v_strides = (Axes(*(stride // (unit or 1) for stride in x))._replace(dim=x[3]) for x in strides)
        spans = (
            sum((n - 1) * step for n, step in zip(*x, strict=True))
            for x in zip(shapes, (k_strides, v_strides), strict=True)
        )
        fields |= {"far": max(spans) >= 2**31, "alike": k_strides == v_strides}
        table = 0 if self.page_table is None else self.page_table.strides[0]
        scales = (_scale(self.k_scale, self.k_factor), _scale(self.v_scale, self.v_factor))
        size = Divisor.of(1 if self.page_table is None else shapes[0].row)
        return fields, Paging(k_strides, v_strides, shapes[0].batch, size, table, *scales, self.added or 0)


def _scale(given: Array | None, factor: float) -> Scale:
    return Scale(given.strides[0] if given is not None and math.prod(given.shape) > 1 else 0, factor)


@triton.jit
def extent(
    lengths: tl.tensor, starts: tl.tensor, request: tl.tensor, added: tl.tensor, capacity: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first slot and its number of tokens, the new ones included, cut to fit the cache."""
    end = tl.minimum(tl.maximum(tl.load(lengths + request), 0), capacity).to(tl.int32)
    end = tl.minimum(end + added, capacity)
    start = end * 0 if starts is None else tl.minimum(tl.maximum(tl.load(starts + request), 0), end).to(tl.int32)
    return start, end - start


@triton.jit
def page_index(slot: tl.tensor, size: Divisor) -> tl.tensor:
    """The quotient of `schedule.divide`, in 32 bits: this runs for every key."""
    return (
        tl.umulhi((slot * 2).to(tl.uint32), tl.cast(size.factor, tl.uint32)) >> tl.cast(size.shift - 31, tl.uint32)
    ).to(tl.int32)


@triton.jit
def page_of(page_table: tl.tensor, batch: tl.tensor, slot: tl.tensor, wanted: tl.tensor, paging: Paging) -> tl.tensor:
    """The id in the table, whatever it is, or -1 for a slot that is not wanted."""
    if page_table is None:
        return tl.where(wanted, batch, -1)
    else:
        index = page_index(slot, paging.size)
        at = page_table + batch.to(tl.int64) * paging.table_stride + index
        return tl.load(at, mask=wanted, other=-1)


class Places(NamedTuple):
    """Of some slots. Those that are not `real` are neither read nor written."""

    page: tl.tensor
    row: tl.tensor
    real: tl.tensor


@triton.jit
def places(page_table: tl.tensor, batch: tl.tensor, page: tl.tensor, slot: tl.tensor, paging: Paging) -> Places:
    """`page` is from `page_of`."""
    if page_table is None:
        return Places(batch, slot, page >= 0)
    else:
        row = slot - page_index(slot, paging.size) * paging.size.value
        return Places(page.to(tl.int32), row, (page >= 0) & (page < paging.pages))


@triton.jit
def pointers(
    cache: tl.tensor, strides: Axes, where: Places, head: tl.tensor, WIDTH: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """[rows, WIDTH], for places and heads, of which one at least is a vector."""
    KIND: tl.constexpr = tl.int64 if SPEC.far else tl.int32
    offset = where.page.to(KIND) * strides.batch + head.to(KIND) * strides.head + where.row.to(KIND) * strides.row
    offset = offset.to(tl.int64)
    if SPEC.cache_unit:
        return cache + offset[:, None] * SPEC.cache_unit + tl.arange(0, WIDTH)[None, :]
    else:
        return cache + offset[:, None] + tl.arange(0, WIDTH)[None, :].to(tl.int64) * strides.dim


@triton.jit
def load(
    cache: tl.tensor,
    strides: Axes,
    where: Places,
    head: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """As stored, with zeros for what is not real and past DIM."""
    wanted = where.real[:, None]
    if DIM < WIDTH:
        wanted = wanted & (tl.arange(0, WIDTH)[None, :] < DIM)
    return tl.load(pointers(cache, strides, where, head, WIDTH, SPEC), mask=wanted, other=0)


@triton.jit
def scale_of(tensor: tl.tensor, scale: Scale, head: tl.tensor) -> tl.tensor:
    if tensor is None:
        return tl.full(head.shape, 1.0, tl.float32) * scale.factor
    else:
        return tl.load(tensor + head.to(tl.int64) * scale.stride).to(tl.float32)
