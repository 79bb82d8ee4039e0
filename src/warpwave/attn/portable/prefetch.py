"""Bringing the small things that a decode waits for into the L2, on NVIDIA. None of this can change a result."""

import triton
import triton.language as tl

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
    lane: tl.tensor,
    sharing: Sharing,
    SPEC: tl.constexpr,
) -> None:
    """A request's length and first query, so that their trips to memory do not follow each other."""
    if number < sharing.requests:
        line = tl.arange(0, 128)
        head = (lane * sharing.group.value + line // 8).to(tl.int64)
        at = queries + (number.to(tl.int64) * strides.batch + head * strides.head) * SPEC.q_unit + line % 8 * 32
        _prefetch(at, (line // 8 < sharing.group.value) & (line % 8 * 32 < SPEC.qk_dim))
        if lengths is not None:
            _prefetch(lengths + number, number >= 0)


@triton.jit
def page_ids(page_table: tl.tensor, paging: Paging, tile: Tile, first: tl.tensor, end: tl.tensor) -> None:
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
