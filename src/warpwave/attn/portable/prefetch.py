"""Bringing what a decode first waits for into the L2, on NVIDIA. None of this can change a result."""

import triton
import triton.language as tl

from warpwave.attn.operands import Sizes
from warpwave.attn.tiles import pages
from warpwave.attn.tiles.pages import Paging
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.shares import Sharing
from warpwave.layers.layout import Axes


@triton.jit
def request(
    queries: tl.tensor,
    strides: Axes,
    lengths: tl.tensor,
    number: tl.tensor,
    kv_head: tl.tensor,
    sharing: Sharing,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """A request's length and first query, so that their trips to memory do not follow each other."""
    if number < sharing.requests:
        line = tl.arange(0, 128)
        head = (kv_head * sizes.group.value + line // 8).to(tl.int64)
        at = queries + (number.to(tl.int64) * strides.batch + head * strides.head) * SPEC.q_unit + line % 8 * 32
        _prefetch(at, (line // 8 < sizes.group.value) & (line % 8 * 32 < SPEC.qk_dim))
        if lengths is not None:
            _prefetch(lengths + number, number >= 0)


@triton.jit
def table(page_table: tl.tensor, paging: Paging, sharing: Sharing, sizes: Sizes) -> None:
    """A thousand entries for each program, the first of every row first, before any length is known."""
    run, row = tl.program_id(0) // sharing.requests, tl.program_id(0) % sharing.requests
    index = (run.to(tl.int64) * 128 + tl.arange(0, 128)) * 8
    last = pages.page_index(sizes.kv_rows - 1, paging.size)
    _prefetch(page_table + row.to(tl.int64) * paging.table_stride + index, index <= last)


@triton.jit
def piece(
    k: tl.tensor,
    v: tl.tensor,
    page_table: tl.tensor,
    paging: Paging,
    tile: Tile,
    kv_head: tl.tensor,
    begin: tl.tensor,
    stop: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """What blocks [begin, stop) need first, so that memory works while the sweep is set up."""
    first, end = begin * SPEC.block_kv, tl.minimum(stop * SPEC.block_kv, tile.reach.hi)
    if page_table is not None:
        _page_ids(page_table, paging, tile, first, end)
    elif SPEC.cache_unit:
        LINE: tl.constexpr = 1024 // k.dtype.element_ty.primitive_bitwidth
        kv_idx = first + tl.arange(0, SPEC.block_kv)
        where = pages.Places(tile.batch, tile.kv_start + kv_idx, (kv_idx >= tile.reach.lo) & (kv_idx < end))
        for column in tl.static_range(0, SPEC.qk_dim, LINE):
            _prefetch(pages.pointers(k, paging.k_strides, where, kv_head, 1, SPEC) + column, where.real[:, None])
        for column in tl.static_range(0, SPEC.v_dim, LINE):
            _prefetch(pages.pointers(v, paging.v_strides, where, kv_head, 1, SPEC) + column, where.real[:, None])


@triton.jit
def _page_ids(page_table: tl.tensor, paging: Paging, tile: Tile, first: tl.tensor, end: tl.tensor) -> None:
    """Those of the keys [first, end), or the first thousand: the sweep would wait for each sector of them in turn."""
    index = pages.page_index(tile.kv_start + first, paging.size) + 8 * tl.arange(0, 128)
    last = pages.page_index(tile.kv_start + tl.maximum(end - 1, 0), paging.size)
    _prefetch(page_table + tile.batch.to(tl.int64) * paging.table_stride + index, (index <= last) & (first < end))


@triton.jit
def _prefetch(at: tl.tensor, wanted: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [at.to(tl.int64), wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
