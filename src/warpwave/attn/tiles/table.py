"""The scheduling kernel, for calls whose tiles depend on values that only the device knows.

It lists the real tiles of every sequence, finds what `KeySpans` lets each reach, and writes the results that belong
to padding, which no tile covers. Whatever the values, every sequence it lists lies inside its tensor.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.attn import operands
from warpwave.attn.operands import Sizes, Strides
from warpwave.attn.problem import Axes, Problem
from warpwave.attn.tiles import memory, scores, sequence
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Reach, Tile
from warpwave.runtime.launch import Launch

_CHUNK = tl.constexpr(512)
_FAR = tl.constexpr(2**30)


@dataclasses.dataclass(frozen=True)
class TableSpec:
    block: int
    rows: int  # `block`, rounded up to a power of two
    of_keys: bool
    packed: bool
    dims: tuple[int, ...]  # of the results to clear
    unit: int
    wide: bool = True


class Given(NamedTuple):
    """The tensors of one `Sequences`, each None if absent, and the rows that the sequences lie in."""

    cu_seqlens: tl.tensor
    lengths: tl.tensor
    starts: tl.tensor
    rows: tl.tensor


def table_launch(problem: Problem, block: int, results: tuple[Axes, ...], *, of_keys: bool) -> Launch:
    """Buffers: the table, the nine `Indices`, two results shaped as in `results` (or None), and the LSE (or None)."""
    dims = tuple(shape.dim for shape in results)
    spec = TableSpec(block, operands.tile_width(block), of_keys, problem.packed, dims, operands.stride_unit(problem))
    strides = tuple(operands.new_strides(problem, shape) for shape in results)
    counts = (problem.sequences, results[0].head)
    values = (strides, operands.span_strides(problem), operands.sizes_of(problem), *counts)
    return Launch(list_tiles, operands.table_slots(problem, results[0], block), values, spec, {"num_warps": 4})


@triton.jit(do_not_specialize_on_alignment=range(1, 10))
def list_tiles(
    table: tl.tensor,
    q_cu_seqlens: tl.tensor,
    q_lengths: tl.tensor,
    q_starts: tl.tensor,
    kv_cu_seqlens: tl.tensor,
    kv_lengths: tl.tensor,
    kv_starts: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    valid: tl.tensor,
    result: tl.tensor,
    second_result: tl.tensor,
    lse: tl.tensor,
    strides: tl.tuple,
    span_strides: tl.tuple,
    sizes: Sizes,
    sequences: tl.tensor,
    heads: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Fill one slot of the table, and clear the padding in one block of rows."""
    queries = Given(q_cu_seqlens, q_lengths, q_starts, sizes.q_rows)
    keys = Given(kv_cu_seqlens, kv_lengths, kv_starts, sizes.kv_rows)
    slot = tl.program_id(0)
    if SPEC.packed:
        batch, block = slot * 0, slot
        number, index, q_before, kv_before = _owner(slot, queries, keys, sequences, SPEC)
        q_before, kv_before = q_before + _origin(queries), kv_before + _origin(keys)
    else:
        blocks = tl.cdiv(sizes.kv_rows if SPEC.of_keys else sizes.q_rows, SPEC.block)
        batch, block = slot // blocks, slot % blocks
        number, index, q_before, kv_before = batch, block, slot * 0, slot * 0
    q_start, q_len = extent(queries, number, number < sequences, q_before)
    kv_start, kv_len = extent(keys, number, number < sequences, kv_before)
    used = index * SPEC.block < (kv_len if SPEC.of_keys else q_len)

    other = tl.where(used, q_len if SPEC.of_keys else kv_len, 0)
    reach = Reach(other * 0, other * 0, other, other)
    number, position = tl.where(used, number, 0), tl.where(used, index * SPEC.block, 0)
    q_used, kv_used = tl.where(used, q_len, 0), tl.where(used, kv_len, 0)
    if first is not None:
        tile = Tile(number, batch, position, q_start, q_used, kv_start, kv_used, reach, slot)
        spans = Spans(first, end, valid, span_strides)
        reach = _queries_reached(tile, spans, SPEC) if SPEC.of_keys else _keys_reached(tile, spans, SPEC)
    sequence.write_tile(table, Tile(number, batch, position, q_start, q_used, kv_start, kv_used, reach, slot))

    own = keys if SPEC.of_keys else queries
    if block < tl.cdiv(own.rows, SPEC.block):
        row = block * SPEC.block + tl.arange(0, SPEC.rows)
        padding = ~_in_a_sequence(row, own, batch, sequences, SPEC) & (
            row < tl.minimum((block + 1) * SPEC.block, own.rows)
        )
        if tl.max(padding.to(tl.int32)) > 0:
            for head in range(heads):
                _clear(result, strides[0], batch, head, block * SPEC.block, padding, SPEC.dims[0], SPEC)
                if second_result is not None:
                    _clear(second_result, strides[1], batch, head, block * SPEC.block, padding, SPEC.dims[1], SPEC)
                if lse is not None:
                    at = lse + (batch.to(tl.int64) * heads + head) * own.rows + row
                    tl.store(at, float("-inf"), mask=padding & (row < sequence.unless_null(lse, own.rows)))


@triton.jit
def _clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most).to(tl.int32)


@triton.jit
def _length(given: Given, i: tl.tensor, exists: tl.tensor) -> tl.tensor:
    if given.cu_seqlens is not None:
        at = given.cu_seqlens + i
        length = tl.load(at + 1, mask=exists, other=0) - tl.load(at, mask=exists, other=0)
    elif given.lengths is not None:
        length = tl.load(given.lengths + i, mask=exists, other=0)
    else:
        length = given.rows
    return _clamp(length, given.rows)


@triton.jit
def _origin(given: Given) -> tl.tensor:
    """Where packed sequences begin. Callers of flash-attention may slice their offsets, and a GPU's are not checked."""
    return given.rows * 0 if given.cu_seqlens is None else _clamp(tl.load(given.cu_seqlens), given.rows)


@triton.jit
def extent(given: Given, i: tl.tensor, exists: tl.tensor, default_start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of sequence `i`."""
    start = default_start if given.starts is None else tl.load(given.starts + i, mask=exists, other=0)
    start = _clamp(start, given.rows)
    return start, tl.minimum(_length(given, i, exists), given.rows - start)


@triton.jit
def _owner(
    slot: tl.tensor, queries: Given, keys: Given, sequences: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The packed sequence that owns a slot, which of its tiles the slot is, and the queries and keys before it."""
    count, slots = tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32)
    q_before, kv_before = tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32)
    base, passed = slot * 0, slot * 0
    while (base < sequences) & (passed <= slot):
        i = base + tl.arange(0, _CHUNK)
        q_len, kv_len = _length(queries, i, i < sequences), _length(keys, i, i < sequences)
        tiles = tl.cdiv(kv_len if SPEC.of_keys else q_len, SPEC.block)
        before = ((passed + tl.cumsum(tiles, 0) <= slot) & (i < sequences)).to(tl.int32)
        count += before
        slots += before * tiles
        q_before += before * q_len
        kv_before += before * kv_len
        base += _CHUNK
        passed += tl.sum(tiles)
    # The clamp matters only when lengths are so wrong that their sum wraps.
    return tl.sum(count), _clamp(slot - tl.sum(slots), _FAR // SPEC.block), tl.sum(q_before), tl.sum(kv_before)


@triton.jit
def _in_a_sequence(
    row: tl.tensor, given: Given, batch: tl.tensor, sequences: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    if not SPEC.packed:
        start, length = extent(given, batch, batch < sequences, batch * 0)
        inside = (row >= start) & (row < start + length)
    elif given.starts is None:
        total = tl.zeros([_CHUNK], tl.int32)
        for base in range(0, sequences, _CHUNK):
            i = base + tl.arange(0, _CHUNK)
            total += _length(given, i, i < sequences)
        inside = (row >= _origin(given)) & (row - _origin(given) < tl.sum(total))
    else:
        owners = tl.zeros([SPEC.rows, 16], tl.int32)
        for base in range(0, sequences, 16):
            j = base + tl.arange(0, 16)[None, :]
            starts, lengths = extent(given, j, j < sequences, j * 0)
            owners += ((row[:, None] >= starts) & (row[:, None] < starts + lengths)).to(tl.int32)
        inside = tl.sum(owners, 1) > 0
    return inside


@triton.jit
def _clear(
    x: tl.tensor,
    strides: Strides,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    padding: tl.tensor,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    rows = memory.rows_at(x, strides, batch, tl.cast(head, tl.int32), first, first * 0 + SPEC.rows, SPEC)
    at = memory.pointers(rows, first * 0, SPEC.rows, 32)
    for column in tl.static_range(0, DIM, 32):
        tl.store(at + column, 0.0, mask=padding[:, None] & (tl.arange(0, 32)[None, :] < DIM - column))


class Hull(NamedTuple):
    """The least interval around some positions, and their number. Each lane of a vector keeps its own."""

    lo: tl.tensor
    hi: tl.tensor
    members: tl.tensor


@triton.jit
def _empty_hull() -> Hull:
    return Hull(tl.full([_CHUNK], _FAR, tl.int32), tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32))


@triton.jit
def _grow(hull: Hull, position: tl.tensor, member: tl.tensor) -> Hull:
    lo = tl.minimum(hull.lo, tl.where(member, position, _FAR))
    return Hull(lo, tl.maximum(hull.hi, tl.where(member, position + 1, 0)), hull.members + member.to(tl.int32))


@triton.jit
def _close(hull: Hull) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The interval, (0, 0) if it is empty, and whether it has no holes."""
    hi = tl.max(hull.hi)
    lo = tl.minimum(tl.min(hull.lo), hi)
    return lo, hi, tl.sum(hull.members) == hi - lo


@triton.jit
def _valid_keys(lo: tl.tensor, hi: tl.tensor, tile: Tile, spans: Spans) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """[lo, hi) less the invalid keys at its ends, and whether every key between is valid."""
    if spans.valid is None:
        return lo, hi, lo <= hi
    else:
        hull = _empty_hull()
        for base in range(lo, hi, _CHUNK):
            kv_idx = base + tl.arange(0, _CHUNK)
            hull = _grow(hull, kv_idx, (kv_idx < hi) & scores.is_valid(kv_idx, tile, spans))
        return _close(hull)


@triton.jit
def _keys_reached(tile: Tile, spans: Spans, SPEC: tl.constexpr) -> Reach:
    q_idx = tile.first + tl.arange(0, SPEC.rows)
    first, end = scores.span_of(q_idx, tile, spans)
    real = q_idx < tl.minimum(tile.first + SPEC.block, tile.q_len)
    seeing = real & (first < end)
    hi = tl.max(tl.where(seeing, end, 0))
    lo, hi, solid = _valid_keys(tl.min(tl.where(seeing, first, hi)), hi, tile, spans)
    full_lo = tl.maximum(tl.max(tl.where(real, first, 0)), lo)
    full_hi = tl.minimum(tl.min(tl.where(real, end, hi)), hi)
    return Reach(lo, full_lo, tl.where(solid, full_hi, 0), hi)


@triton.jit
def _queries_reached(tile: Tile, spans: Spans, SPEC: tl.constexpr) -> Reach:
    tile_end = tl.minimum(tile.first + SPEC.block, tile.kv_len)
    kv_lo, kv_hi, solid = _valid_keys(tile.first, tile_end, tile, spans)
    touching, covering = _empty_hull(), _empty_hull()
    for base in range(0, tile.q_len, _CHUNK):
        q_idx = base + tl.arange(0, _CHUNK)
        first, end = scores.span_of(q_idx, tile, spans)
        real = q_idx < tile.q_len
        touching = _grow(touching, q_idx, real & (tl.maximum(first, kv_lo) < tl.minimum(end, kv_hi)))
        covering = _grow(covering, q_idx, real & (first <= tile.first) & (end >= tile_end))
    lo, hi, _ = _close(touching)
    full_lo, full_hi, unbroken = _close(covering)
    all_valid = solid & (kv_lo == tile.first) & (kv_hi == tile_end)
    return Reach(lo, full_lo, tl.where(unbroken & all_valid, full_hi, 0), hi)
