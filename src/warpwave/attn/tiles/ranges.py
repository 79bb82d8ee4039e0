"""Which blocks of the other axis a tile must visit, and which of those need no mask."""

import triton
import triton.language as tl

from warpwave.attn.operands import Sizes
from warpwave.attn.tiles import sequence
from warpwave.attn.tiles.sequence import Reach, Tile


@triton.jit
def key_blocks(tile: Tile, first: tl.tensor, ROWS: tl.constexpr, sizes: Sizes, SPEC: tl.constexpr) -> Reach:
    """The blocks of keys seen by the tile's queries from position `first`, `ROWS` of them at most."""
    end = tl.minimum(first + ROWS, tile.q_len)
    diagonal = sequence.diagonal(tile, sizes)
    reach = _in_window(tile.reach, first + diagonal, end + diagonal, sizes.left, sizes.right, SPEC.left, SPEC.right)
    return _in_blocks(reach, first < end, SPEC.block_kv)


@triton.jit
def query_blocks(tile: Tile, sizes: Sizes, SPEC: tl.constexpr) -> Reach:
    """The blocks of queries that see the tile's keys."""
    end = tl.minimum(tile.first + SPEC.block_kv, tile.kv_len)
    diagonal = sequence.diagonal(tile, sizes)
    reach = _in_window(
        tile.reach, tile.first - diagonal, end - diagonal, sizes.right, sizes.left, SPEC.right, SPEC.left
    )
    # Keys past the end read as zeros, whose weights could overflow, so a ragged tile is masked throughout.
    full_hi = tl.where(end - tile.first < SPEC.block_kv, 0, reach.full_hi)
    return _in_blocks(Reach(reach.lo, reach.full_lo, full_hi, reach.hi), tile.first < end, SPEC.block_q)


@triton.jit
def count(blocks: Reach, EDGE: tl.constexpr) -> tl.tensor:
    """How many blocks need a mask (`EDGE`), or need none."""
    full = blocks.full_hi - blocks.full_lo
    return blocks.hi - blocks.lo - full if EDGE else full


@triton.jit
def nth(blocks: Reach, n: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """The `n`th of those blocks."""
    if EDGE:
        block = blocks.lo + n
        return tl.where(block < blocks.full_lo, block, block + blocks.full_hi - blocks.full_lo)
    else:
        return blocks.full_lo + n


@triton.jit
def edges_first(blocks: Reach, n: tl.tensor) -> tl.tensor:
    """The `n`th block of a sweep that takes all that need a mask, and then the rest."""
    edges = count(blocks, True)
    return tl.where(n < edges, nth(blocks, n, True), nth(blocks, n - edges, False))


@triton.jit
def _in_window(
    reach: Reach,
    first: tl.tensor,
    end: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    HAS_BEFORE: tl.constexpr,
    HAS_AFTER: tl.constexpr,
) -> Reach:
    """Narrow the reach of a tile whose rows meet the diagonal at [first, end)."""
    lo, full_lo, full_hi, hi = reach
    if HAS_BEFORE:
        lo = tl.maximum(lo, first - before)
        full_lo = tl.maximum(full_lo, end - 1 - before)
    if HAS_AFTER:
        hi = tl.minimum(hi, end + after)
        full_hi = tl.minimum(full_hi, first + 1 + after)
    return Reach(lo, full_lo, full_hi, hi)


@triton.jit
def _in_blocks(reach: Reach, has_rows: tl.tensor, BLOCK: tl.constexpr) -> Reach:
    """From positions to blocks, with lo <= full_lo <= full_hi <= hi."""
    lo = reach.lo // BLOCK
    hi = tl.where(has_rows & (reach.lo < reach.hi), (reach.hi + BLOCK - 1) // BLOCK, lo)
    full_lo = tl.minimum(tl.maximum((reach.full_lo + BLOCK - 1) // BLOCK, lo), hi)
    return Reach(lo, full_lo, tl.minimum(tl.maximum(reach.full_hi // BLOCK, full_lo), hi), hi)
