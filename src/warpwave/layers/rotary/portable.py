"""The kernel that turns q and k in one launch. It is bound by memory, so one serves every GPU."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.layers.layout import Axes, axes
from warpwave.layers.rotary.positions import NO_POSITION
from warpwave.layers.rotary.problem import Setting, first_query
from warpwave.runtime.launch import Launch, contiguous_strides
from warpwave.runtime.target import Target

_TILE_PAIRS = 1024  # gives each of 128 threads whole 16-byte vectors
_MOST_ELEMENTS = 4096  # in a tile, with the channels that are only copied
_MOST_HEADS = 8  # that share one reading of the tables

Array = tuple[Sequence[int], Sequence[int]]
"""A shape and its strides."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """The facts that change generated code. No length is among them."""

    block: int  # rows of a tile
    dim: int
    pairs: int
    pairs_width: int  # of a tile
    rest_width: int  # of the tile of channels that are only copied; 0 if there are none
    interleaved: bool
    # Strides count in this many elements, which tells the compiler how loads are aligned.
    # A unit of 0 is for a last axis that is not contiguous: strides then count elements.
    unit: int
    table_unit: int


class Side(NamedTuple):
    """How q, or k, is read and written."""

    strides: Axes
    out_strides: Axes
    rows: int
    heads: int
    first_position: int  # when there is no buffer of positions
    first_slot: int  # in a batch row of that buffer


class Tables(NamedTuple):
    cos_strides: tuple[int, ...]
    sin_strides: tuple[int, ...]
    rows: int
    direction: float  # 1, or -1 to turn the other way


def rotate_launch(q: Array, k: Array, cos: Array, sin: Array, setting: Setting, target: Target) -> Launch:
    """Buffers: q, k, their contiguous results, cos, sin, and what `rotary_positions` wrote (or None)."""
    q_shape, k_shape = axes(setting.layout, q[0]), axes(setting.layout, k[0])
    dim, (table_rows, pairs) = q_shape.dim, cos[0]
    unit, strides = _in_units(q, k, *((shape, contiguous_strides(shape)) for shape, _ in (q, k)))
    q_in, k_in, q_out, k_out = (axes(setting.layout, x) for x in strides)
    table_unit, (cos_strides, sin_strides) = _in_units(cos, sin)
    widths = (triton.next_power_of_2(pairs), triton.next_power_of_2(dim - 2 * pairs))
    block = max(min(_TILE_PAIRS // widths[0], _MOST_ELEMENTS // triton.next_power_of_2(dim), 64), 1)
    spec = Spec(block, dim, pairs, *widths, setting.interleaved, unit, table_unit)

    def programs(shape: Axes, share: int) -> int:
        return shape.batch * triton.cdiv(shape.row, block) * triton.cdiv(shape.head, share)

    share = min(max(programs(q_shape, 1) // (16 * target.units), 1), _MOST_HEADS)  # A small call is spread thin.
    operands = (
        Side(q_in, q_out, q_shape.row, q_shape.head, first_query(q_shape, k_shape, setting), 0),
        Side(k_in, k_out, k_shape.row, k_shape.head, setting.kv_offset, q_shape.row),
        Tables(cos_strides, sin_strides, table_rows, -1.0 if setting.transposed else 1.0),
        q_shape.row + k_shape.row,
        share,
        programs(q_shape, share),
    )
    warps = 128 // target.wave_size
    return Launch(rotary, programs(q_shape, share) + programs(k_shape, share), operands, spec, {"num_warps": warps})


def _in_units(*arrays: Array) -> tuple[int, list[tuple[int, ...]]]:
    """The widest unit that serves all of the arrays, and their strides in it."""
    width = arrays[0][0][-1]
    strides = [[stride * (size > 1) for size, stride in zip(*array, strict=True)] for array in arrays]
    contiguous = width == 1 or all(x[-1] == 1 for x in strides)
    unit = math.gcd(8, width, *(stride for x in strides for stride in x[:-1])) if contiguous else 0
    return unit, [tuple(stride // (unit or 1) for stride in x) for x in strides]


@triton.jit
def turn(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Turn each pair (first, second) by its angle, in float32. Creates no tensors, so Gluon may call it too."""
    first, second = first.to(tl.float32), second.to(tl.float32)
    return first * cos - second * sin, first * sin + second * cos


@triton.jit
def rotary(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    queries: Side,
    keys: Side,
    tables: Tables,
    slots: tl.tensor,
    share: tl.tensor,
    q_programs: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Turn one block of rows of q or of k, in `share` heads."""
    program = tl.program_id(0)
    if program < q_programs:
        _turn_block(program, q, q_out, queries, cos, sin, tables, positions, slots, share, SPEC)
    else:
        _turn_block(program - q_programs, k, k_out, keys, cos, sin, tables, positions, slots, share, SPEC)


@triton.jit
def _turn_block(
    program: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    side: Side,
    cos: tl.tensor,
    sin: tl.tensor,
    tables: Tables,
    positions: tl.tensor,
    slots: tl.tensor,
    share: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    groups, blocks = tl.cdiv(side.heads, share), tl.cdiv(side.rows, SPEC.block)
    first_head, batch = program % groups * share, (program // groups // blocks).to(tl.int64)
    row = (program // groups % blocks).to(tl.int64) * SPEC.block + tl.arange(0, SPEC.block)[:, None]
    inside = row < side.rows
    if positions is None:
        position, real = row + side.first_position, inside
    else:
        position = tl.load(positions + batch * slots + side.first_slot + row, mask=inside, other=NO_POSITION)
        real = position != NO_POSITION
    cos = _look_up(cos, tables.cos_strides, tables.rows, tl.abs(position), real, SPEC)
    sin = _look_up(sin, tables.sin_strides, tables.rows, tl.abs(position), real, SPEC)
    sin *= tl.where(position < 0, -tables.direction, tables.direction)

    for head in range(first_head, tl.minimum(first_head + share, side.heads)):
        source = _rows(x, side.strides, batch, row, head, real, SPEC)
        result = _rows(out, side.out_strides, batch, row, head, inside, SPEC)
        if SPEC.interleaved:
            both = _load(source, 0, 2 * SPEC.pairs, 2 * SPEC.pairs_width, SPEC.unit)
            first, second = tl.split(both.reshape(SPEC.block, SPEC.pairs_width, 2))
            first, second = turn(first, second, cos, sin)
            _store(result, 0, 2 * SPEC.pairs, tl.join(first, second).reshape(SPEC.block, 2 * SPEC.pairs_width))
        else:
            first = _load(source, 0, SPEC.pairs, SPEC.pairs_width, SPEC.unit)
            second = _load(source, SPEC.pairs, SPEC.pairs, SPEC.pairs_width, SPEC.unit)
            first, second = turn(first, second, cos, sin)
            _store(result, 0, SPEC.pairs, first)
            _store(result, SPEC.pairs, SPEC.pairs, second)
        if SPEC.rest_width > 0:
            rest = _load(source, 2 * SPEC.pairs, SPEC.dim - 2 * SPEC.pairs, SPEC.rest_width, SPEC.unit)
            _store(result, 2 * SPEC.pairs, SPEC.dim - 2 * SPEC.pairs, rest)


class Rows(NamedTuple):
    """Some rows of one head, or of a table."""

    starts: tl.tensor  # [rows, 1] pointers
    step: tl.tensor  # between channels
    wanted: tl.tensor  # [rows, 1]; the others are neither read nor written


@triton.jit
def _rows(
    x: tl.tensor,
    strides: Axes,
    batch: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    SPEC: tl.constexpr,
) -> Rows:
    offset = batch * strides.batch + tl.cast(head, tl.int64) * strides.head + row * strides.row
    return Rows(x + offset * max(SPEC.unit, 1), strides.dim, wanted)


@triton.jit
def _look_up(
    table: tl.tensor, strides: tl.tuple, rows: tl.tensor, row: tl.tensor, real: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """In float32: 0 for padding, and NaN past the table's end, where any number would pass for an answer."""
    source = Rows(table + row * strides[0] * max(SPEC.table_unit, 1), strides[1], real & (row < rows))
    found = _load(source, 0, SPEC.pairs, SPEC.pairs_width, SPEC.table_unit).to(tl.float32)
    return tl.where(real & (row >= rows), float("nan"), found)


@triton.jit
def _load(rows: Rows, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH]: COUNT channels from FIRST, and zeros elsewhere."""
    column = tl.arange(0, WIDTH)[None, :]
    offset = FIRST + column if UNIT > 0 else (FIRST + column).to(tl.int64) * rows.step
    return tl.load(rows.starts + offset, mask=rows.wanted & (column < COUNT), other=0.0)


@triton.jit
def _store(rows: Rows, FIRST: tl.constexpr, COUNT: tl.constexpr, x: tl.tensor) -> None:
    column = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows.starts + FIRST + column, x.to(rows.starts.dtype.element_ty), mask=rows.wanted & (column < COUNT))
