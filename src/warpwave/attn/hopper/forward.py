"""The forward pass: one warp picks tiles and loads, and each of two warpgroups attends 64 of a tile's queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from warpwave.attn.hopper import copies, dropout, pieces, positions
from warpwave.attn.hopper.copies import Tensor
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import lists, ranges, schedule, scores, sequence, softmax, variation
from warpwave.attn.tiles.dropout import streams_of
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Reach, Tile
from warpwave.attn.tiles.softmax import Softmax
from warpwave.attn.tiles.variation import Extras, Numbers, Variation
from warpwave.runtime import pipeline
from warpwave.runtime.pipeline import GROUP_ROWS, Cursor, Ring

GROUPS = gl.constexpr(2)


class Shared(NamedTuple):
    work: gl.tensor
    q: gl.tensor  # a buffer for each slot and warpgroup
    k: gl.tensor
    v: gl.tensor
    out: gl.tensor  # a buffer for each warpgroup
    q_ring: Ring  # for work and q
    k_ring: Ring
    v_ring: Ring


class Queries(NamedTuple):
    """A warpgroup's rows of a tile, and what they see."""

    tile: Tile
    head: gl.tensor
    first: gl.tensor
    bounds: gl.tuple
    blocks: Reach


@gluon.jit(do_not_specialize_on_alignment=["first", "end", "valid"])
def hopper_forward(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    out: gl.tensor,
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
    queries, keys, values = Tensor(queries, planes[0]), Tensor(keys, planes[1]), Tensor(values, planes[2])
    out, spans, varied = Tensor(out, planes[3]), Spans(first, end, valid, span_strides), Variation(extras, numbers)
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
    keys: Tensor,
    values: Tensor,
    varied: Variation,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
) -> None:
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
            for n in range(hi - lo):
                at = lists.block(hi - 1 - n, tile, head, varied, SPEC) * SPEC.block_kv
                pipeline.acquire(shared.k_ring, kv_at)
                pipeline.expect(shared.k_ring, kv_at, 2 * SPEC.block_kv * SPEC.qk_width)
                copies.load(keys, source, at, pieces.block(shared.k, kv_at.slot, SPEC.qk_width), shared.k_ring, kv_at)
                pipeline.acquire(shared.v_ring, kv_at)
                pipeline.expect(shared.v_ring, kv_at, 2 * SPEC.block_kv * SPEC.v_width)
                copies.load(values, source, at, pieces.block(shared.v, kv_at.slot, SPEC.v_width), shared.v_ring, kv_at)
                kv_at = pipeline.advance(shared.k_ring, kv_at)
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
    """One warpgroup's queries of every tile. Keys go last to first, so a causal mask meets only the first block."""
    ROW: gl.constexpr = gl.SliceLayout(1, pipeline.accumulator(SPEC.block_kv))
    # With one slot for q, the sooner it is let go the sooner the next tile's queries arrive.
    FREES_Q_AT_ONCE: gl.constexpr = _holds_queries(SPEC) and pieces.wide(SPEC)
    q_at, at = pipeline.start(), pipeline.start()
    work = pipeline.receive(shared.work, shared.q_ring, q_at)
    while work < order.total:
        tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_q, False)
        first = tile.first + GROUP * GROUP_ROWS
        q_idx = first + gl.arange(0, GROUP_ROWS, ROW)
        bounds = scores.bounds(q_idx[:, None], tile, spans, sizes, SPEC)
        loaded_lo, loaded_hi = _loaded_blocks(tile, head, varied, sizes, SPEC)
        blocks = lists.ranks(ranges.key_blocks(tile, first, GROUP_ROWS, sizes, SPEC), tile, head, varied, SPEC)
        # Queries that see nothing still take one block, wholly masked, so that the loop has no empty case.
        hi = gl.where(blocks.lo < blocks.hi, blocks.hi, loaded_hi)
        lo = gl.where(blocks.lo < blocks.hi, blocks.lo, loaded_hi - 1)
        at = _skip(shared, at, loaded_hi - hi)
        rows = Queries(tile, head, first, bounds, blocks)
        q = _own_queries(shared, q_at.slot, SPEC, GROUP)
        if _holds_queries(SPEC):
            q = pieces.in_registers(q, SPEC.block_kv)
        if FREES_Q_AT_ONCE:
            pipeline.release(shared.q_ring, q_at)

        kv_first = lists.block(hi - 1, tile, head, varied, SPEC) * SPEC.block_kv
        s_next = _start_scores(q, shared, at, SPEC)
        if SPEC.dropout:
            streams = streams_of(tile, head, varied)
            words = dropout.draw(first, kv_first, streams, varied.numbers.rate, SPEC.block_kv, False)
        s = warpgroup_mma_wait(0, deps=[s_next])
        pipeline.release(shared.k_ring, at)
        state = Softmax(
            gl.full([GROUP_ROWS], softmax.floor(SPEC), gl.float32, ROW), gl.zeros([GROUP_ROWS], gl.float32, ROW)
        )
        s = _modified(s, hi - 1, kv_first, rows, spans, varied, sizes, SPEC)
        state, s, _ = softmax.update(state, s, sizes.scale_log2, SPEC.unbounded)
        p = _as_operand(s, words if SPEC.dropout else None, shared.v.dtype, SPEC)
        acc = pieces.zeros(SPEC.v_width)
        for n in range(1, hi - lo):
            # This block's scores are issued ahead of the product of the last one's weights and values.
            last, at = at, pipeline.advance(shared.k_ring, at)
            kv_first = lists.block(hi - 1 - n, tile, head, varied, SPEC) * SPEC.block_kv
            if pieces.wide(SPEC) and not _holds_queries(SPEC):
                s_next = _start_scores(_own_queries(shared, pipeline.unhoisted(0, at), SPEC, GROUP), shared, at, SPEC)
            else:
                s_next = _start_scores(q, shared, at, SPEC)
            acc_next = _start_values(p, acc, shared, last, SPEC)
            if SPEC.dropout:
                words = dropout.draw(first, kv_first, streams, varied.numbers.rate, SPEC.block_kv, False)
            s = warpgroup_mma_wait(len(acc), deps=[s_next])
            pipeline.release(shared.k_ring, at)
            s = _modified(s, hi - 1 - n, kv_first, rows, spans, varied, sizes, SPEC)
            state, s, rescale = softmax.update(state, s, sizes.scale_log2, SPEC.unbounded)
            acc = pieces.finish_sums(acc_next, p)
            pipeline.release(shared.v_ring, last)
            p = _as_operand(s, words if SPEC.dropout else None, shared.v.dtype, SPEC)
            acc = _scale_rows(acc, rescale)
        acc_last = _start_values(p, acc, shared, at, SPEC)
        if not FREES_Q_AT_ONCE:
            pipeline.release(shared.q_ring, q_at)

        norm, row_lse = variation.finish(state, head, varied, SPEC)
        wanted = q_idx < sequence.unless_null(lse, tile.q_len)
        gl.store(lse + sequence.statistics_offset(tile, head, sizes) + q_idx, row_lse, mask=wanted)
        tma.store_wait(0)
        acc = pieces.finish_sums(acc_last, p)
        pipeline.release(shared.v_ring, at)
        copies.store_through(out, copies.queries_of(tile, head), first, shared.out.index(GROUP), _scale_rows(acc, norm))
        at = _skip(shared, pipeline.advance(shared.k_ring, at), lo - loaded_lo)
        q_at = pipeline.advance(shared.q_ring, q_at)
        work = pipeline.receive(shared.work, shared.q_ring, q_at)
    tma.store_wait(0)


@gluon.constexpr_function
def _holds_queries(SPEC: gl.constexpr) -> bool:
    """Whether q fits in registers, where each product reads a third less shared memory or better."""
    taken = SPEC.qk_width.value // 4 + SPEC.v_width.value // 2 + 3 * SPEC.block_kv.value // 4
    return taken <= (160 if SPEC.unbounded.value else 192)  # Such a mod may well need the registers.


@gluon.jit
def _own_queries(shared: Shared, slot: gl.tensor, SPEC: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    return pieces.down_to(pieces.block(shared.q, slot * GROUPS + GROUP, SPEC.qk_width), SPEC.qk_dim)


@gluon.jit
def _start_scores(q: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr) -> gl.tensor:
    unused = gl.zeros([GROUP_ROWS, SPEC.block_kv], gl.float32, pipeline.accumulator(SPEC.block_kv))
    pipeline.wait(shared.k_ring, at)
    k = pieces.down_to(pieces.block(shared.k, at.slot, SPEC.qk_width), SPEC.qk_dim)
    return pieces.start_dots(q, k, unused, False)


@gluon.jit
def _start_values(p: gl.tensor, acc: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr) -> gl.tuple:
    pipeline.wait(shared.v_ring, at)
    return pieces.start_sums(p, pieces.block(shared.v, at.slot, SPEC.v_width), acc)


@gluon.jit
def _as_operand(p: gl.tensor, words: gl.tuple, DTYPE: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    if SPEC.dropout:
        p = pipeline.narrow(p, DTYPE)
        p = dropout.where_kept(p, gl.zeros_like(p), words, False)
    return pieces.as_weights(p.to(DTYPE), SPEC.v_width)


@gluon.jit
def _scale_rows(acc: gl.tuple, by: gl.tensor) -> gl.tuple:
    by = gl.convert_layout(by, gl.SliceLayout(1, acc[0].type.layout))[:, None]
    return [x * by for x in acc]


@gluon.jit
def _modified(
    s: gl.tensor,
    rank: gl.tensor,
    kv_first: gl.tensor,
    rows: Queries,
    spans: Spans,
    varied: Variation,
    sizes: Sizes,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """A block's scores after the mod and the masks."""
    site = positions.site_of(rows.tile, rows.head, rows.first, kv_first, SPEC.block_kv, False)
    s, _slope = variation.modified(s, site, varied, sizes, SPEC)
    if (rank < rows.blocks.full_lo) | (rank >= rows.blocks.full_hi):
        start = rows.bounds[0] if SPEC.left or spans.first is not None else None
        seen = positions.between(start, rows.bounds[1], kv_first, SPEC.block_kv)
        if spans.valid is not None:
            seen &= scores.is_valid(site.kv_idx, rows.tile, spans)
        s = gl.where(variation.allowed(seen, site, varied, SPEC), s, float("-inf"))
    return s


@gluon.jit
def _skip(shared: Shared, at: Cursor, blocks: gl.tensor) -> Cursor:
    """Pass over blocks that only the other warpgroup sees."""
    for _block in range(blocks):
        pipeline.skip(shared.k_ring, at)
        pipeline.skip(shared.v_ring, at)
        at = pipeline.advance(shared.k_ring, at)
    return at
