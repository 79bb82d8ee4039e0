"""The forward pass: one warp picks tiles and loads, and each of two warpgroups attends 64 of a tile's queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from warpwave.attn.hopper import copies, pieces, steady, sweep, turns
from warpwave.attn.hopper.copies import Source, Tailed, Tensor
from warpwave.attn.hopper.sweep import GROUPS, Queries, Shared
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import lists, ranges, schedule, scores, sequence, variation
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Reach, Tile
from warpwave.attn.tiles.variation import Extras, Numbers, Variation
from warpwave.runtime import pipeline
from warpwave.runtime.pipeline import GROUP_ROWS


class Result(NamedTuple):
    """A warpgroup's rows of the output, before they are normalised and stored."""

    source: Source
    first: gl.tensor
    acc: gl.tuple
    norm: gl.tensor


@gluon.jit(do_not_specialize_on_alignment=["first", "end", "valid"])
def hopper_forward(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    out: gl.tensor,
    key_tails: gl.tensor,
    value_tails: gl.tensor,
    lse: gl.tensor,
    table: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    valid: gl.tensor,
    extras: Extras,
    planes: gl.tuple,
    span_strides: gl.tuple,
    numbers: Numbers,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
) -> None:
    gl.static_assert(SPEC.block_q == GROUPS * GROUP_ROWS)
    Q_SLOTS: gl.constexpr = 1 if pieces.wide(SPEC) else 2
    shared = Shared(
        pipeline.mailboxes(Q_SLOTS),
        pieces.buffers(queries.dtype, Q_SLOTS * GROUPS, GROUP_ROWS, SPEC.qk_width),
        pieces.buffers(keys.dtype, SPEC.stages, SPEC.block_kv, SPEC.qk_width),
        pieces.buffers(values.dtype, SPEC.stages, SPEC.block_kv, SPEC.v_width),
        pipeline.buffers(out.dtype, GROUPS, GROUP_ROWS, out.block_shape[4]),
        pipeline.ring(Q_SLOTS, 1, GROUPS),
        pipeline.ring(SPEC.stages, 1, GROUPS),
        pipeline.ring(SPEC.stages, 1, GROUPS),
    )
    if SPEC.k_tail:
        copies.clear_tails(shared.k, SPEC.qk_width)
    if SPEC.v_tail:
        copies.clear_tails(shared.v, SPEC.v_width)
    queries, out = Tensor(queries, planes[0]), Tensor(out, planes[3])
    keys, values = Tailed(Tensor(keys, planes[1]), key_tails), Tailed(Tensor(values, planes[2]), value_tails)
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    gl.warp_specialize(
        [
            (_attend, (out, lse, spans, varied, shared, table, sizes, order, SPEC, gl.constexpr(0))),
            (_attend, (out, lse, spans, varied, shared, table, sizes, order, SPEC, gl.constexpr(1))),
            (_load, (queries, keys, values, varied, shared, table, sizes, order, SPEC)),
        ],
        [4, 1],
        [232, 40],  # Registers a thread. The first role gets what these leave, which is as much as the second.
    )


@gluon.jit
def _loaded_blocks(
    tile: Tile, head: gl.tensor, varied: Variation, sizes: Sizes, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The ranks [lo, hi) loaded for a tile. One that sees nothing gets a block past the keys' end, all zeros."""
    blocks = lists.ranks(ranges.key_blocks(tile, tile.first, SPEC.block_q, sizes, SPEC), tile, head, varied, SPEC)
    lo = gl.where(blocks.lo < blocks.hi, blocks.lo, gl.cdiv(tile.kv_len, SPEC.block_kv) if SPEC.mask is None else -1)
    return lo, lo + gl.maximum(blocks.hi - blocks.lo, 1)


@gluon.jit
def _load(
    queries: Tensor,
    keys: Tailed,
    values: Tailed,
    varied: Variation,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
) -> None:
    # A step needs its keys before the last block's values. With two slots, neither is asked for much sooner than that.
    KEYS_LEAD: gl.constexpr = SPEC.stages == 2
    work, q_at, kv_at = schedule.first_work(order), pipeline.start(), pipeline.start()
    while work < order.total:
        tile, head, kv_head = schedule.locate(work, table, order, sizes, SPEC.block_q, False)
        if table is None or tile.q_len > 0:
            pipeline.post(shared.work, shared.q_ring, q_at, work)
            pipeline.expect(shared.q_ring, q_at, 2 * SPEC.block_q * SPEC.qk_width)
            for group in gl.static_range(GROUPS):
                q = pieces.block(shared.q, q_at.slot * GROUPS + group, SPEC.qk_width)
                first = tile.first + group * GROUP_ROWS
                copies.load(queries, copies.queries_of(tile, head), first, q, shared.q_ring, q_at)
            q_at = pipeline.advance(shared.q_ring, q_at)
            lo, hi = _loaded_blocks(tile, head, varied, sizes, SPEC)
            source = copies.keys_of(tile, kv_head)
            if KEYS_LEAD:
                keys_at = sweep.first_key(tile, head, lo, hi, 0, varied, SPEC)
                copies.fetch(keys, source, keys_at, shared.k, shared.k_ring, kv_at, SPEC.qk_width, SPEC.k_tail)
            for n in range(hi - lo):
                at = sweep.first_key(tile, head, lo, hi, n, varied, SPEC)
                following = pipeline.advance(shared.k_ring, kv_at)
                if not KEYS_LEAD:
                    copies.fetch(keys, source, at, shared.k, shared.k_ring, kv_at, SPEC.qk_width, SPEC.k_tail)
                elif n + 1 < hi - lo:
                    ahead = sweep.first_key(tile, head, lo, hi, n + 1, varied, SPEC)
                    copies.fetch(keys, source, ahead, shared.k, shared.k_ring, following, SPEC.qk_width, SPEC.k_tail)
                copies.fetch(values, source, at, shared.v, shared.v_ring, kv_at, SPEC.v_width, SPEC.v_tail)
                kv_at = following
        work = schedule.next_work(work, table, order)
    pipeline.post(shared.work, shared.q_ring, q_at, work)
    pipeline.publish(shared.q_ring, q_at)


@gluon.jit
def _attend(
    out: Tensor,
    lse: gl.tensor,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """One warpgroup's queries of every tile."""
    ROW: gl.constexpr = gl.SliceLayout(1, pipeline.accumulator(SPEC.block_kv))
    # With one slot for q, the sooner it is let go the sooner the next tile's queries arrive.
    FREES_Q_AT_ONCE: gl.constexpr = sweep.holds_queries(SPEC) and pieces.wide(SPEC)
    # A tile is stored beside the next one's first product. With no table, the next is located beside its own last.
    STORES_LATE: gl.constexpr = steady.serves(SPEC) and not pieces.wide(SPEC)
    LOOKS_AHEAD: gl.constexpr = STORES_LATE and table is None
    if steady.serves(SPEC):
        turns.begin(GROUP)
    q_at, at = pipeline.start(), pipeline.start()
    work = pipeline.receive(shared.work, shared.q_ring, q_at)
    if STORES_LATE:  # A sequence of no rows, to which nothing is written.
        zero, acc = gl.to_tensor(0), pieces.zeros(SPEC.v_dim, SPEC.v_width)
        result = Result(Source(zero, zero, zero, zero), zero, acc, gl.zeros([GROUP_ROWS], gl.float32, ROW))
    if LOOKS_AHEAD:
        upcoming = _queries(work, spans, varied, table, sizes, order, SPEC, GROUP)
    while work < order.total:
        rows = upcoming if LOOKS_AHEAD else _queries(work, spans, varied, table, sizes, order, SPEC, GROUP)
        at = sweep.skip(shared, at, rows.skipped[0], SPEC, GROUP)
        q = sweep.own_queries(shared, q_at.slot, SPEC, GROUP)
        if sweep.holds_queries(SPEC):
            q = pieces.in_registers(q, SPEC.block_kv)
        if FREES_Q_AT_ONCE:
            pipeline.release(shared.q_ring, q_at)
        s_next = sweep.start(q, shared, at, SPEC, GROUP)
        if STORES_LATE:
            _store(out, result, shared, GROUP)
        if steady.serves(SPEC):
            state, p, acc, at = sweep.steadily(s_next, q, rows, at, spans, varied, shared, sizes, SPEC, GROUP)
        else:
            state, p, acc, at = sweep.rescaling(s_next, q, rows, at, spans, varied, shared, sizes, SPEC, GROUP)
        acc_last = sweep.start_values(p, acc, shared, at, SPEC)
        if not FREES_Q_AT_ONCE:
            pipeline.release(shared.q_ring, q_at)

        norm, row_lse = variation.finish(state, rows.head, varied, SPEC)
        q_idx = rows.first + gl.arange(0, GROUP_ROWS, ROW)
        wanted = q_idx < sequence.unless_null(lse, rows.tile.q_len)
        gl.store(lse + sequence.statistics_offset(rows.tile, rows.head, sizes) + q_idx, row_lse, mask=wanted)
        tma.store_wait(0)
        if LOOKS_AHEAD:
            work = schedule.next_work(work, table, order)
            upcoming = _queries(gl.minimum(work, order.total - 1), spans, varied, table, sizes, order, SPEC, GROUP)
        result = Result(copies.queries_of(rows.tile, rows.head), rows.first, pieces.finish_sums(acc_last, p), norm)
        pipeline.release(shared.v_ring, at)
        if not STORES_LATE:
            _store(out, result, shared, GROUP)
        at = sweep.skip(shared, pipeline.advance(shared.k_ring, at), rows.skipped[1], SPEC, GROUP)
        q_at = pipeline.advance(shared.q_ring, q_at)
        if LOOKS_AHEAD:
            pipeline.wait(shared.q_ring, q_at)
        else:
            work = pipeline.receive(shared.work, shared.q_ring, q_at)
    if STORES_LATE:
        _store(out, result, shared, GROUP)
    if steady.serves(SPEC):
        turns.end(GROUP)
    tma.store_wait(0)


@gluon.jit
def _queries(
    work: gl.tensor,
    spans: Spans,
    varied: Variation,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> Queries:
    tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_q, False)
    first = tile.first + GROUP * GROUP_ROWS
    q_idx = first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, pipeline.accumulator(SPEC.block_kv)))
    bounds = scores.bounds(q_idx[:, None], tile, spans, sizes, SPEC)
    loaded_lo, loaded_hi = _loaded_blocks(tile, head, varied, sizes, SPEC)
    blocks = lists.ranks(ranges.key_blocks(tile, first, GROUP_ROWS, sizes, SPEC), tile, head, varied, SPEC)
    # Queries that see nothing still take one block, wholly masked, so that a sweep has no empty case.
    hi = gl.where(blocks.lo < blocks.hi, blocks.hi, loaded_hi)
    lo = gl.where(blocks.lo < blocks.hi, blocks.lo, loaded_hi - 1)
    reach = Reach(lo, blocks.full_lo, blocks.full_hi, hi)
    above, below = loaded_hi - hi, lo - loaded_lo
    return Queries(tile, head, first, bounds, reach, (above, below) if sweep.descends(SPEC) else (below, above))


@gluon.jit
def _store(out: Tensor, result: Result, shared: Shared, GROUP: gl.constexpr) -> None:
    rows = pieces.scale_rows(result.acc, result.norm)
    copies.store_through(out, result.source, result.first, shared.out.index(GROUP), rows)
