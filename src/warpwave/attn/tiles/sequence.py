"""Where a tile lies: its sequence, that sequence's rows, and the diagonal."""

from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.attn.operands import Sizes

TABLE_WIDTH = tl.constexpr(12)
"""int32s in a row of the table of tiles."""


class Reach(NamedTuple):
    """What a tile meets on the other axis: nothing outside [lo, hi), and all of [full_lo, full_hi)."""

    lo: tl.tensor
    full_lo: tl.tensor
    full_hi: tl.tensor
    hi: tl.tensor


class Tile(NamedTuple):
    """A block of queries, or of keys, in one sequence. In an unused slot of the table both lengths are 0."""

    sequence: tl.tensor
    batch: tl.tensor  # row of the tensors
    first: tl.tensor  # position in the sequence
    q_start: tl.tensor
    q_len: tl.tensor
    kv_start: tl.tensor
    kv_len: tl.tensor
    reach: Reach  # in positions, before the window is applied
    slot: tl.tensor  # of the table, if there is one


@triton.jit
def dense_tile(batch: tl.tensor, first: tl.tensor, sizes: Sizes, OF_KEYS: tl.constexpr) -> Tile:
    """A tile of a sequence that fills its batch row."""
    zero = batch * 0
    other = sizes.q_rows if OF_KEYS else sizes.kv_rows
    return Tile(batch, batch, first, zero, sizes.q_rows, zero, sizes.kv_rows, Reach(zero, zero, other, other), zero)


@triton.jit
def taken(table: tl.tensor) -> tl.tensor:
    """A counter of the tiles that programs have claimed: the spare last field of the table's first row."""
    return table + TABLE_WIDTH - 1


@triton.jit
def read_tile(table: tl.tensor, slot: tl.tensor) -> Tile:
    row = table + slot.to(tl.int64) * TABLE_WIDTH
    reach = Reach(tl.load(row + 7), tl.load(row + 8), tl.load(row + 9), tl.load(row + 10))
    q_start, q_len, kv_start, kv_len = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5), tl.load(row + 6)
    return Tile(tl.load(row), tl.load(row + 1), tl.load(row + 2), q_start, q_len, kv_start, kv_len, reach, slot)


@triton.jit
def write_tile(table: tl.tensor, tile: Tile) -> None:
    row = table + tile.slot.to(tl.int64) * TABLE_WIDTH
    for field in tl.static_range(7):
        tl.store(row + field, tile[field])
    for field in tl.static_range(4):
        tl.store(row + 7 + field, tile.reach[field])
    tl.store(taken(row), 0)


@triton.jit
def diagonal(tile: Tile, sizes: Sizes) -> tl.tensor:
    """Query i lies on the diagonal at key i + diagonal."""
    return (tile.kv_len - tile.q_len) * sizes.bottom_right + sizes.shift


@triton.jit
def unless_null(buffer: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`rows`, or 0 for a null pointer, which stands for an unwanted result without costing a second compile."""
    return tl.where(buffer.to(tl.int64) == 0, 0, rows)


@triton.jit
def statistics_offset(tile: Tile, head: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Where the sequence's first query lies in a contiguous (batch, heads, rows) tensor, such as the LSE."""
    return (tile.batch.to(tl.int64) * sizes.q_heads + head) * sizes.q_rows + tile.q_start
