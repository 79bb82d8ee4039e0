"""Bringing what a decode will read into the L2, on NVIDIA from sm90. None of this can change a result."""

import triton
import triton.language as tl

from warpwave.attn.operands import Sizes
from warpwave.attn.tiles import pages, shares
from warpwave.attn.tiles.pages import Paging
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.shares import Batch, Sharing
from warpwave.layers.layout import Axes


@triton.jit
def first_blocks(
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    paging: Paging,
    queries: tl.tensor,
    q_strides: Axes,
    worker: tl.tensor,
    kv_head: tl.tensor,
    batch: Batch,
    sharing: Sharing,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """The first `SPEC.warm` keys and values of a share, and its first query, while the launch before still runs.

    That launch may yet change the lengths and the pages, so what is read of them here is only a guess.
    """
    number, skipped, own, _share = shares.share_of(worker, batch, sharing, sizes, SPEC, GUESS=True)
    if (own > 0) & (number < sharing.requests):
        tile = shares.request(number, batch, sizes, SPEC, GUESS=True)
        begin = tile.reach.lo // SPEC.block_kv + skipped
        kv_idx = begin * SPEC.block_kv + tl.arange(0, SPEC.warm)
        wanted = (kv_idx >= tile.reach.lo) & (kv_idx < tl.minimum(tile.reach.hi, (begin + own) * SPEC.block_kv))
        slot = tile.kv_start + kv_idx
        page = pages.page_of(page_table, number, slot, wanted, paging, GUESS=True)
        where = pages.places(page_table, number, page, slot, paging)
        _rows(pages.pointers(keys, paging.k_strides, where, kv_head, 1, SPEC), where.real[:, None], SPEC.qk_dim)
        _rows(pages.pointers(values, paging.v_strides, where, kv_head, 1, SPEC), where.real[:, None], SPEC.v_dim)
        member = tl.arange(0, SPEC.warm)
        head = (kv_head * sizes.group.value + member).to(tl.int64)
        at = queries + (number.to(tl.int64) * q_strides.batch + head * q_strides.head) * SPEC.q_unit
        _rows(at, member < sizes.group.value, SPEC.qk_dim)


@triton.jit
def page_ids(
    page_table: tl.tensor, paging: Paging, tile: Tile, begin: tl.tensor, stop: tl.tensor, SPEC: tl.constexpr
) -> None:
    """Those of blocks [begin, stop), or the first thousand: the sweep would wait for each sector of them in turn."""
    last = pages.page_index(
        tile.kv_start + tl.maximum(tl.minimum(stop * SPEC.block_kv, tile.reach.hi) - 1, 0), paging.size
    )
    index = pages.page_index(tile.kv_start + begin * SPEC.block_kv, paging.size) + 8 * tl.arange(0, 128)
    at = page_table + tile.batch.to(tl.int64) * paging.table_stride + index
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [at.to(tl.int64), ((index <= last) & (tile.reach.lo < tile.reach.hi)).to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _rows(at: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    """The instruction takes whole, aligned runs of 16 bytes."""
    size = tl.where(wanted, DIM * at.dtype.element_ty.primitive_bitwidth // 128 * 16, 0)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [at.to(tl.int64) & -16, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )
