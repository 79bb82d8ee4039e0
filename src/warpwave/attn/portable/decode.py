"""Attention for few queries: the keys are shared out, and a tile's rows are a kv head's group at every query."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.attn.operands import Sizes, Strides
from warpwave.attn.portable import prefetch
from warpwave.attn.tiles import float8, pages, products, schedule, scores, sequence, shares, softmax, variation
from warpwave.attn.tiles.pages import Paging
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.shares import Batch, Cut, Sharing
from warpwave.attn.tiles.softmax import Softmax
from warpwave.attn.tiles.table import Given
from warpwave.attn.tiles.variation import Extras, Numbers, Variation
from warpwave.layers.layout import Axes


class Cache(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    page_table: tl.tensor
    k_scale: tl.tensor
    v_scale: tl.tensor
    paging: Paging


class Rows(NamedTuple):
    """What each row of a tile stands for."""

    q_idx: tl.tensor
    head: tl.tensor


@triton.jit(do_not_specialize_on_alignment=range(6, 18))
def portable_decode(
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scratch: tl.tensor,
    queries: tl.tensor,
    q_cu_seqlens: tl.tensor,
    q_lengths: tl.tensor,
    q_starts: tl.tensor,
    kv_cu_seqlens: tl.tensor,
    kv_lengths: tl.tensor,
    kv_starts: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    valid: tl.tensor,
    page_table: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    extras: Extras,
    q_strides: Axes,
    out_strides: Strides,
    span_strides: tl.tuple,
    paging: Paging,
    numbers: Numbers,
    sizes: Sizes,
    sharing: Sharing,
    SPEC: tl.constexpr,
) -> None:
    """Attend to one worker's share of the keys. A whole request gets its results, and a piece goes to `scratch`."""
    rest, kv_head = schedule.divide(tl.program_id(0), sharing.kv_heads)  # Neighbours read neighbouring memory.
    worker, first_tile = schedule.divide(rest, sharing.tiles)
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    given = Given(q_cu_seqlens, q_lengths, q_starts, sizes.q_rows)
    batch = Batch(given, Given(kv_cu_seqlens, kv_lengths, kv_starts, sizes.kv_rows), spans, paging.added)
    cache = Cache(keys, values, page_table, k_scale, v_scale, paging)
    if SPEC.early:
        if SPEC.q_unit > 0 and not SPEC.packed:
            prefetch.request(queries, q_strides, kv_lengths, worker, kv_head, sharing, sizes, SPEC)
        if page_table is not None:
            prefetch.table(page_table, paging, sharing, sizes)
        gdc_wait()
        gdc_launch_dependents()
    number, skipped, own, share = shares.share_of(worker, batch, sharing, sizes, SPEC)
    lists = (kv_head == 0) & (first_tile == 0)
    if lists & (sharing.by_request == 0):
        shares.write_cut(scratch, worker, Cut(worker * 0, worker, worker, worker, worker), sharing)

    # These two loops mostly take one turn, and constants hoisted from them would take the sweep's registers.
    while tl.condition((own > 0) & (number < sharing.requests), disable_licm=True):
        tile = shares.request(number, batch, sizes, SPEC)
        blocks, rows = shares.blocks_of(tile, SPEC), tile.q_len * sizes.group.value
        sweeps = shares.sweeps_of(tile, sharing, sizes, SPEC)
        taken = tl.minimum(blocks * sweeps - skipped, own)
        whole, begin, first_row = taken == blocks, tile.reach.lo // SPEC.block_kv + skipped, first_tile * SPEC.block_q
        stop = begin + taken
        if SPEC.packed:  # noqa: SIM102  (the first is decided as it compiles)
            if rows > sharing.rows.value:  # This worker takes the sweeps that start in its share.
                span = tl.where(sweeps > 1, sharing.tiles.value * SPEC.block_q, rows)
                whole, begin = rows > 0, begin - skipped
                stop = begin + blocks
                first_row += tl.cdiv(skipped, blocks) * span
                rows = tl.minimum(rows, tl.cdiv(skipped + taken, blocks) * span)
        if SPEC.early:
            prefetch.piece(keys, values, page_table, paging, tile, kv_head, begin, stop, SPEC)
        for top in tl.range(first_row, rows, sharing.tiles.value * SPEC.block_q, disable_licm=True):
            row = top + tl.arange(0, SPEC.block_q)
            asking = _rows_of(row, kv_head, sizes)
            q = _load_queries(queries, q_strides, tile, asking, SPEC)
            state, acc = _sweep(q, asking, kv_head, cache, tile, begin, stop, spans, varied, sizes, SPEC)
            column = tl.arange(0, SPEC.v_width)
            if whole:
                uncut = Cut(blocks, worker, tile.batch, tile.q_start, tile.q_len)
                _finish(out, lse, out_strides, uncut, asking, column, state, acc, varied, sizes, SPEC)
            else:
                at = shares.piece(scratch, worker, skipped == 0, kv_head, row, sharing, SPEC)
                tl.store(at[:, None] + column[None, :], acc, mask=(row < rows)[:, None])
                tl.store(at + SPEC.v_width, state.row_max, mask=row < rows)
                tl.store(at + SPEC.v_width + 1, state.row_sum, mask=row < rows)
        if lists & (skipped == 0):
            count = tl.where(whole, 0, 1 + tl.cdiv(blocks - taken, share))
            cut = Cut(count, worker, tile.batch, tile.q_start, tile.q_len)
            shares.write_cut(scratch, tl.where(sharing.by_request == 0, worker, number), cut, sharing)
        number, skipped, own = number + 1, skipped * 0, own - taken


@triton.jit
def _rows_of(row: tl.tensor, kv_head: tl.tensor, sizes: Sizes) -> Rows:
    q_idx, member = schedule.divide(row, sizes.group)
    return Rows(q_idx, kv_head * sizes.group.value + member)


@triton.jit
def _load_queries(queries: tl.tensor, strides: Axes, tile: Tile, asking: Rows, SPEC: tl.constexpr) -> tl.tensor:
    q_idx, head = asking.q_idx, asking.head
    offset = tile.batch.to(tl.int64) * strides.batch + (tile.q_start + q_idx).to(tl.int64) * strides.row
    offset += head.to(tl.int64) * strides.head
    column = tl.arange(0, SPEC.qk_width)[None, :]
    wanted = (q_idx < tile.q_len)[:, None] & (column < SPEC.qk_dim)
    if SPEC.q_unit:
        return tl.load(queries + offset[:, None] * SPEC.q_unit + column, mask=wanted, other=0.0)
    else:
        return tl.load(queries + offset[:, None] + column.to(tl.int64) * strides.dim, mask=wanted, other=0.0)


@triton.jit
def _sweep(
    q: tl.tensor,
    asking: Rows,
    kv_head: tl.tensor,
    cache: Cache,
    tile: Tile,
    begin: tl.tensor,
    stop: tl.tensor,
    spans: Spans,
    varied: Variation,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> tuple[Softmax, tl.tensor]:
    """The softmax and the weighted values over blocks [begin, stop). Memory sets the pace, so every block is masked."""
    if SPEC.mantissa:
        q, factor = float8.queries_for(q)
        factor *= pages.scale_of(cache.k_scale, cache.paging.k_scale, kv_head)
    state = Softmax(tl.full([SPEC.block_q], softmax.floor(SPEC), tl.float32), tl.zeros([SPEC.block_q], tl.float32))
    acc = tl.zeros([SPEC.block_q, SPEC.v_width], tl.float32)
    kv_first, kv_end = scores.bounds(asking.q_idx[:, None], tile, spans, sizes, SPEC)
    step = tl.arange(0, SPEC.block_kv)
    # Pages are looked up a turn ahead, or Triton would spend a stage of the loop on it.
    upcoming = _pages_of(cache, tile, begin * SPEC.block_kv + step)
    for block in range(begin, stop):
        kv_idx = block * SPEC.block_kv + step
        page = _pages_of(cache, tile, kv_idx) if cache.page_table is None else upcoming
        upcoming = _pages_of(cache, tile, kv_idx + SPEC.block_kv)
        where = pages.places(cache.page_table, tile.batch, page, tile.kv_start + kv_idx, cache.paging)
        site = variation.site_of(tile, asking.head[:, None], asking.q_idx[:, None], kv_idx[None, :])
        seen = variation.allowed(scores.visible(kv_first, kv_end, site.kv_idx, tile, spans, SPEC), site, varied, SPEC)
        k = pages.load(cache.k, cache.paging.k_strides, where, kv_head, SPEC.qk_dim, SPEC.qk_width, SPEC)
        s = products.dot(q, float8.widened(k, SPEC).to(q.dtype).T, None, SPEC)
        if SPEC.mantissa:
            s *= factor[:, None]
        s, _slope = variation.modified(s, site, varied, sizes, SPEC)
        s = tl.where(seen, s if SPEC.unbounded else s * sizes.scale_log2, float("-inf"))
        state, p, rescale = softmax.update(state, s, 1.0, SPEC.unbounded)
        v = pages.load(
            cache.v,
            cache.paging.k_strides if SPEC.alike else cache.paging.v_strides,
            where,
            kv_head,
            SPEC.v_dim,
            SPEC.v_width,
            SPEC,
        )
        v = float8.widened(v, SPEC)
        acc = products.dot(products.narrowed(p, q.dtype, SPEC), v.to(q.dtype), acc * rescale[:, None], SPEC)
    if SPEC.mantissa:
        acc *= pages.scale_of(cache.v_scale, cache.paging.v_scale, kv_head)
    return state, acc


@triton.jit
def _pages_of(cache: Cache, tile: Tile, kv_idx: tl.tensor) -> tl.tensor:
    wanted = (kv_idx >= tile.reach.lo) & (kv_idx < tile.reach.hi)
    return pages.page_of(cache.page_table, tile.batch, tile.kv_start + kv_idx, wanted, cache.paging)


@triton.jit
def _finish(
    out: tl.tensor,
    lse: tl.tensor,
    strides: Strides,
    request: Cut,
    asking: Rows,
    column: tl.tensor,
    state: Softmax,
    acc: tl.tensor,
    varied: Variation,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    q_idx, head = asking.q_idx, asking.head
    norm, row_lse = variation.finish(state, head, varied, SPEC)
    batch, row, real = request.batch.to(tl.int64), (request.q_start + q_idx).to(tl.int64), q_idx < request.q_len
    at = out + (batch * strides.batch + row * strides.row + head.to(tl.int64) * strides.head) * SPEC.unit
    result = (acc * norm[:, None]).to(out.dtype.element_ty)
    tl.store(at[:, None] + column[None, :], result, mask=real[:, None] & (column < SPEC.v_dim)[None, :])
    wanted = q_idx < sequence.unless_null(lse, request.q_len)
    tl.store(lse + (batch * sizes.q_heads + head) * sizes.q_rows + row, row_lse, mask=wanted)


@triton.jit
def merge_pieces(
    out: tl.tensor,
    lse: tl.tensor,
    scratch: tl.tensor,
    extras: Extras,
    out_strides: Strides,
    sizes: Sizes,
    sharing: Sharing,
    SPEC: tl.constexpr,
) -> None:
    """Merge `SPEC.block_q` columns of one row of a cut request, `SPEC.block_kv` pieces at a time and in their order."""
    RUNS: tl.constexpr = (SPEC.v_dim + SPEC.block_q - 1) // SPEC.block_q
    column = tl.program_id(0) % RUNS * SPEC.block_q + tl.arange(0, SPEC.block_q)
    rest, kv_head = schedule.divide(tl.program_id(0) // RUNS, sharing.kv_heads)
    entry, row = schedule.divide(rest, sharing.rows)
    if SPEC.early:
        gdc_wait()
        gdc_launch_dependents()
    cut = shares.read_cut(scratch, entry, sharing)
    if (cut.pieces == 0) | (row >= cut.q_len * sizes.group.value):
        return
    state = Softmax(tl.full([1], softmax.floor(SPEC), tl.float32), tl.zeros([1], tl.float32))
    acc = tl.zeros([1, SPEC.block_q], tl.float32)
    for base in range(0, cut.pieces, SPEC.block_kv):
        n = base + tl.arange(0, SPEC.block_kv)
        at, real = shares.piece(scratch, cut.worker + n, n == 0, kv_head, row, sharing, SPEC), n < cut.pieces
        values = tl.load(at[:, None] + column[None, :], mask=real[:, None], other=0.0)
        maxima = tl.load(at + SPEC.v_width, mask=real, other=softmax.floor(SPEC))
        sums = tl.load(at + SPEC.v_width + 1, mask=real, other=0.0)
        state, weights, rescale = softmax.merge(state, Softmax(maxima, sums), SPEC.unbounded)
        acc = acc * rescale[:, None] + tl.sum(values * weights[:, None], axis=0)[None, :]
    asking = _rows_of(row + tl.zeros([1], tl.int32), kv_head, sizes)
    _finish(out, lse, out_strides, cut, asking, column, state, acc, Variation(extras, None), sizes, SPEC)
