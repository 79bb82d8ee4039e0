"""Sharing out the keys of a batch of requests among workers, by lengths that only the device knows.

A worker is one program for each kv head and tile of queries. Either every request has the same number of workers, or
the blocks of all requests are laid end to end and cut into equal shares. A request that is cut has a piece in each of
some consecutive workers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.attn.operands import Divisor, Sizes
from warpwave.attn.tiles import pages, scores, sequence, table
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Reach, Tile
from warpwave.attn.tiles.table import Given


class Sharing(NamedTuple):
    requests: int
    workers: int
    each: int  # workers of each request; 0 for equal shares
    least: int  # blocks in a share
    kv_heads: Divisor
    tiles: Divisor  # of queries
    rows: Divisor  # queries x group, at most, of a request that may be cut
    ways: int  # places for a worker's pieces: 2 if it may both continue a request and open another
    by_request: int  # 1 if the list of cut requests has an entry for each request, and 0 if for each worker
    entries_at: int  # in the scratch buffer


class Batch(NamedTuple):
    queries: Given
    keys: Given
    spans: Spans
    added: tl.tensor


@triton.jit
def request(number: tl.tensor, batch: Batch, sizes: Sizes, SPEC: tl.constexpr) -> Tile:
    """One request or a vector of them. Its `reach` is the keys that any of its queries may see, and may be empty."""
    zero = number * 0
    q_start, q_len = _extent(batch.queries, number, SPEC)
    if SPEC.cached:
        kv_start, kv_len = pages.extent(batch.keys.lengths, batch.keys.starts, number, batch.added, sizes.kv_rows)
    else:
        kv_start, kv_len = _extent(batch.keys, number, SPEC)
    row = zero if SPEC.packed else number
    tile = Tile(number, row, zero, q_start, q_len, kv_start, kv_len, Reach(zero, zero, zero, zero), zero)
    lo, hi = zero, tl.where(q_len > 0, kv_len, 0)
    if batch.spans.first is not None:
        lo, hi = kv_len, zero
        for q_idx in range(tl.minimum(batch.spans.strides[0].width, sizes.q_rows)):
            first, end = scores.span_of(zero + q_idx, tile, batch.spans)
            seeing = (q_idx < q_len) & (first < end)
            lo, hi = tl.where(seeing, tl.minimum(lo, first), lo), tl.where(seeing, tl.maximum(hi, end), hi)
    if SPEC.left:
        lo = tl.maximum(lo, sequence.diagonal(tile, sizes) - sizes.left)
    if SPEC.right:
        hi = tl.maximum(tl.minimum(hi, q_len + sequence.diagonal(tile, sizes) + sizes.right), 0)
    lo = tl.minimum(lo, hi)
    return Tile(number, row, zero, q_start, q_len, kv_start, kv_len, Reach(lo, zero, zero, hi), zero)


@triton.jit
def _extent(given: Given, number: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = number * 0
    if SPEC.packed and given.starts is None:
        start = tl.load(given.cu_seqlens + number)
    return table.extent(given, number, number >= 0, start)


@triton.jit
def blocks_of(tile: Tile, SPEC: tl.constexpr) -> tl.tensor:
    """At least one, so that a request with nothing to see has a worker to write its zeros."""
    return tl.maximum(tl.cdiv(tile.reach.hi, SPEC.block_kv) - tile.reach.lo // SPEC.block_kv, 1)


@triton.jit
def sweeps_of(tile: Tile, sharing: Sharing, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    """A packed request with several queries has no room for pieces. Equal shares take whole sweeps of it instead."""
    if SPEC.packed:
        sweeps = tl.cdiv(tile.q_len * sizes.group.value, sharing.tiles.value * SPEC.block_q)
        return tl.where(sharing.each > 0, 1, tl.maximum(sweeps, 1))
    else:
        return 1


@triton.jit
def share_of(
    worker: tl.tensor, batch: Batch, sharing: Sharing, sizes: Sizes, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The worker's first request, the blocks of it that others take, its own blocks, and those in a whole share."""
    if sharing.each > 0:
        number = worker // sharing.each
        blocks = blocks_of(request(number, batch, sizes, SPEC), SPEC)
        share = tl.maximum(tl.cdiv(blocks, sharing.each), sharing.least)
        skipped = (worker - number * sharing.each) * share
        own = tl.minimum(share, blocks - skipped)
    else:
        totals = tl.zeros([SPEC.scan], tl.int32)
        for base in range(0, sharing.requests, SPEC.scan):
            totals += _blocks_from(base, batch, sharing, sizes, SPEC)
        share = tl.maximum(tl.cdiv(tl.sum(totals), sharing.workers), sharing.least)
        number, skipped, own = worker * 0, worker * share, share
        chunk = worker * 0
        while (chunk == number) & (chunk < sharing.requests):
            counts = _blocks_from(chunk, batch, sharing, sizes, SPEC)
            passed = (tl.cumsum(counts, 0) <= skipped) & (counts > 0)
            number += tl.sum(passed.to(tl.int32))
            skipped -= tl.sum(tl.where(passed, counts, 0))
            chunk += SPEC.scan
    return number, skipped, own, share


@triton.jit
def _blocks_from(base: tl.tensor, batch: Batch, sharing: Sharing, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    numbers = base + tl.arange(0, SPEC.scan)
    tile = request(tl.minimum(numbers, sharing.requests - 1), batch, sizes, SPEC)
    return tl.where(numbers < sharing.requests, blocks_of(tile, SPEC) * sweeps_of(tile, sharing, sizes, SPEC), 0)


@triton.jit
def piece(
    scratch: tl.tensor,
    worker: tl.tensor,
    opens: tl.tensor,
    kv_head: tl.tensor,
    row: tl.tensor,
    sharing: Sharing,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Where a row of a piece lies: its sum of weighted values, and past their width its maximum and sum of weights."""
    place = worker * sharing.ways + tl.where(opens, sharing.ways - 1, 0)
    number = (place * sharing.kv_heads.value + kv_head) * sharing.rows.value + row
    return scratch + number.to(tl.int64) * (SPEC.v_width + 4)


class Cut(NamedTuple):
    """An entry of the list of cut requests."""

    pieces: tl.tensor  # 0 if there is nothing to merge
    worker: tl.tensor  # of the first
    batch: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor


CUT_WIDTH = tl.constexpr(len(Cut._fields))


@triton.jit
def write_cut(scratch: tl.tensor, entry: tl.tensor, cut: Cut, sharing: Sharing) -> None:
    for field in tl.static_range(CUT_WIDTH):
        tl.store(scratch + sharing.entries_at + entry * CUT_WIDTH + field, cut[field].to(tl.float32, bitcast=True))


@triton.jit
def read_cut(scratch: tl.tensor, entry: tl.tensor, sharing: Sharing) -> Cut:
    at = scratch + sharing.entries_at + entry * CUT_WIDTH
    return Cut(_whole(at), _whole(at + 1), _whole(at + 2), _whole(at + 3), _whole(at + 4))


@triton.jit
def _whole(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32, bitcast=True)
