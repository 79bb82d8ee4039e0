"""Loading and storing tiles through pointers, in plain Triton."""

from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.attn.operands import Strides
from warpwave.attn.tiles import softmax
from warpwave.attn.tiles.sequence import Tile


class Rows(NamedTuple):
    """One head of one sequence."""

    base: tl.tensor
    stride: tl.tensor
    length: tl.tensor


@triton.jit
def rows_at(
    x: tl.tensor,
    strides: Strides,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    SPEC: tl.constexpr,
) -> Rows:
    offset = batch.to(tl.int64) * strides.batch + head.to(tl.int64) * strides.head + start.to(tl.int64) * strides.row
    stride = tl.cast(strides.row, tl.int64) if SPEC.wide else strides.row
    return Rows(x + offset * SPEC.unit, stride * SPEC.unit, length)


@triton.jit
def query_rows(x: tl.tensor, strides: Strides, tile: Tile, head: tl.tensor, SPEC: tl.constexpr) -> Rows:
    return rows_at(x, strides, tile.batch, head, tile.q_start, tile.q_len, SPEC)


@triton.jit
def key_rows(x: tl.tensor, strides: Strides, tile: Tile, head: tl.tensor, SPEC: tl.constexpr) -> Rows:
    return rows_at(x, strides, tile.batch, head, tile.kv_start, tile.kv_len, SPEC)


@triton.jit
def from_column(rows: Rows, COLUMN: tl.constexpr) -> Rows:
    return Rows(rows.base + COLUMN, rows.stride, rows.length)


@triton.jit
def pointers(rows: Rows, first: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, ROWS)[:, None] * rows.stride + tl.arange(0, WIDTH)[None, :]
    return rows.base + first.to(tl.int64) * rows.stride + within


@triton.jit
def _inside(rows: Rows, first: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    inside = tl.arange(0, ROWS)[:, None] < rows.length - first
    if DIM < WIDTH:
        inside = inside & (tl.arange(0, WIDTH)[None, :] < DIM)
    return inside


@triton.jit
def load(
    rows: Rows,
    first: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    EDGE: tl.constexpr = True,
    AGAIN: tl.constexpr = False,
) -> tl.tensor:
    """[ROWS, WIDTH] from position `first`, with zeros past DIM and, for an `EDGE` tile, past the sequence's end.

    `AGAIN` keeps the compiler from merging this with an earlier load of the same tile.
    """
    at = pointers(rows, first, ROWS, WIDTH)
    POLICY: tl.constexpr = "evict_last" if AGAIN else ""
    if EDGE:
        return tl.load(at, mask=_inside(rows, first, ROWS, DIM, WIDTH), other=0.0, eviction_policy=POLICY)
    elif DIM < WIDTH:
        return tl.load(at, mask=tl.arange(0, WIDTH)[None, :] < DIM, other=0.0, eviction_policy=POLICY)
    else:
        return tl.load(at, eviction_policy=POLICY)


@triton.jit
def store(rows: Rows, first: tl.tensor, x: tl.tensor, DIM: tl.constexpr) -> None:
    at = pointers(rows, first, x.shape[0], x.shape[1])
    tl.store(at, x.to(rows.base.dtype.element_ty), mask=_inside(rows, first, x.shape[0], DIM, x.shape[1]))


@triton.jit
def save_statistics(
    statistics: tl.tensor,
    out: tl.tensor,
    dout: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    RAISED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Work out `softmax.statistics`, and store them as pairs in a tensor otherwise shaped like the LSE."""
    dlse = 0.0 if dlse is None else tl.load(dlse + row, mask=real, other=0.0)
    lse_log2, delta = softmax.statistics(out, dout, tl.load(lse + row, mask=real, other=0.0), dlse)
    if RAISED:
        lse_log2 = softmax.raised(lse_log2)
    tl.store(statistics + 2 * row, lse_log2, mask=real)
    tl.store(statistics + 2 * row + 1, delta, mask=real)
    return lse_log2, delta


@triton.jit
def load_statistics(
    pairs: tl.tensor, first: tl.tensor, q_len: tl.tensor, SPEC: tl.constexpr, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Zeros past the sequence's end. With zeros for q and dout too, such a query adds nothing to any gradient."""
    # Each is read more than once. With fewer elements than threads, Triton has every thread load all that it uses.
    if SPEC.threads:  # One at a time, so that neither takes registers before it is needed.
        return _statistic(pairs, first, q_len, SPEC, EDGE), _statistic(pairs + 1, first, q_len, SPEC, EDGE)
    else:
        q_idx = first + tl.arange(0, SPEC.block_q)
        at = pairs + 2 * q_idx[:, None] + tl.arange(0, 4)[None, :] % 2
        twice = tl.load(at, mask=q_idx[:, None] < q_len, other=0.0) if EDGE else tl.load(at)
        once, _ = tl.split(twice.reshape(SPEC.block_q, 2, 2).permute(0, 2, 1))
        return tl.split(once)


@triton.jit
def _statistic(
    pairs: tl.tensor, first: tl.tensor, q_len: tl.tensor, SPEC: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    COPIES: tl.constexpr = max(SPEC.threads // SPEC.block_q, 1)
    row = tl.arange(0, SPEC.block_q * COPIES) // COPIES
    at = pairs + 2 * first + 2 * row
    copies = tl.load(at, mask=row < q_len - first, other=0.0) if EDGE else tl.load(at)
    return tl.reduce(copies.reshape(SPEC.block_q, COPIES), 1, _either)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a
