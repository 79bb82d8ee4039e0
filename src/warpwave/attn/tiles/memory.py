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
    rows: Rows, first: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr = True
) -> tl.tensor:
    """[ROWS, WIDTH] from position `first`, with zeros past DIM and, for an `EDGE` tile, past the sequence's end."""
    at = pointers(rows, first, ROWS, WIDTH)
    if EDGE:
        return tl.load(at, mask=_inside(rows, first, ROWS, DIM, WIDTH), other=0.0)
    elif DIM < WIDTH:
        return tl.load(at, mask=tl.arange(0, WIDTH)[None, :] < DIM, other=0.0)
    else:
        return tl.load(at)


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
) -> tuple[tl.tensor, tl.tensor]:
    """Work out `softmax.statistics`, and store them as pairs in a tensor otherwise shaped like the LSE."""
    dlse = 0.0 if dlse is None else tl.load(dlse + row, mask=real, other=0.0)
    lse_log2, delta = softmax.statistics(out, dout, tl.load(lse + row, mask=real, other=0.0), dlse)
    tl.store(statistics + 2 * row, lse_log2, mask=real)
    tl.store(statistics + 2 * row + 1, delta, mask=real)
    return lse_log2, delta


@triton.jit
def load_statistics(
    pairs: tl.tensor, q_idx: tl.tensor, q_len: tl.tensor, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Zeros past the sequence's end. With zeros for q and dout too, such a query adds nothing to any gradient."""
    # Each pair is read twice. With fewer elements than threads, Triton would have every thread load all that it uses.
    at = pairs + 2 * q_idx[:, None] + tl.arange(0, 4)[None, :] % 2
    twice = tl.load(at, mask=q_idx[:, None] < q_len, other=0.0) if EDGE else tl.load(at)
    once, _ = tl.split(twice.reshape(q_idx.shape[0], 2, 2).permute(0, 2, 1))
    return tl.split(once)
