"""The backward pass over tiles of 128 keys and blocks of 64 queries, in four roles.

One warp picks tiles and loads. Two warpgroups take 64 keys each, keep their dk and dv in registers, and leave the
scores' gradient in shared memory. A third multiplies that by K and adds it to dq in global memory. With dq a role of
its own the first two never wait for each other, so one's exponentials overlap the other's products.
Without `dq_sum` there is no such role, and another kernel makes dq. Scores are transposed: keys by queries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from warpwave.attn.hopper import copies, dropout, pipeline, positions
from warpwave.attn.hopper.copies import Tensor
from warpwave.attn.hopper.pipeline import GROUP_ROWS, Cursor, Ring
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import lists, ranges, schedule, sequence, softmax, variation
from warpwave.attn.tiles.dropout import streams_of
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.variation import Extras, Numbers, Variation

DQ_COLUMNS = gl.constexpr(64)
"""dq is made in pieces this wide, which is all that its warpgroup has registers for."""


class Shared(NamedTuple):
    work: gl.tensor
    k: gl.tensor
    v: gl.tensor
    q: gl.tensor  # At a tile's end, one slot of q and dout for each warpgroup carries its dk and dv out.
    dout: gl.tensor
    lse_log2: gl.tensor
    delta: gl.tensor
    ds: gl.tensor
    dq: gl.tensor
    kv_ring: Ring  # for work, k and v
    q_ring: Ring  # for q, dout and both statistics
    ds_ring: Ring


class Visit(NamedTuple):
    """A warpgroup's keys against one block of queries."""

    tile: Tile
    head: gl.tensor
    q_first: gl.tensor
    kv_first: gl.tensor
    streams: gl.tuple  # for dropout
    at: Cursor
    ds_at: Cursor


@gluon.constexpr_function
def _roomy(SPEC: gl.constexpr) -> bool:
    """Whether both head dims are 64 wide, which leaves registers and shared memory to spare."""
    return SPEC.qk_width.value + SPEC.v_width.value == 128


@gluon.jit(do_not_specialize_on_alignment=["first", "end", "valid"])
def hopper_backward(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    douts: gl.tensor,
    dks: gl.tensor,
    dvs: gl.tensor,
    dq_sum: gl.tensor,
    statistics: gl.tensor,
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
    gl.static_assert(SPEC.block_q == GROUP_ROWS and SPEC.block_kv == 2 * GROUP_ROWS)
    KV_SLOTS: gl.constexpr = 2 if _roomy(SPEC) or dq_sum is None else 1
    LINE: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    shared = Shared(
        pipeline.mailboxes(KV_SLOTS),
        pipeline.buffers(keys.dtype, KV_SLOTS, SPEC.block_kv, SPEC.qk_width),
        pipeline.buffers(values.dtype, KV_SLOTS, SPEC.block_kv, SPEC.v_width),
        pipeline.buffers(queries.dtype, SPEC.stages, SPEC.block_q, SPEC.qk_width),
        pipeline.buffers(douts.dtype, SPEC.stages, SPEC.block_q, SPEC.v_width),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, SPEC.block_q], LINE),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, SPEC.block_q], LINE),
        None if dq_sum is None else pipeline.buffers(queries.dtype, KV_SLOTS + 1, SPEC.block_kv, SPEC.block_q),
        None if dq_sum is None else pipeline.buffers(gl.float32, 2, SPEC.block_q, DQ_COLUMNS),
        pipeline.ring(KV_SLOTS, 1, 2 if dq_sum is None else 3),
        pipeline.ring(SPEC.stages, 1, 2),
        pipeline.ring(KV_SLOTS + 1, 2, 1),
    )
    queries, keys, values = Tensor(queries, planes[0]), Tensor(keys, planes[1]), Tensor(values, planes[2])
    douts, dks, dvs = Tensor(douts, planes[3]), Tensor(dks, planes[4]), Tensor(dvs, planes[5])
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    if dq_sum is None:
        gl.warp_specialize(
            [
                (_dk_dv, (dks, dvs, spans, varied, shared, table, sizes, order, SPEC, gl.constexpr(0))),
                (_dk_dv, (dks, dvs, spans, varied, shared, table, sizes, order, SPEC, gl.constexpr(1))),
                (_load, (queries, keys, values, douts, statistics, varied, shared, table, sizes, order, SPEC)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_dk_dv, (dks, dvs, spans, varied, shared, table, sizes, order, SPEC, gl.constexpr(0))),
                (_dk_dv, (dks, dvs, spans, varied, shared, table, sizes, order, SPEC, gl.constexpr(1))),
                (_dq, (Tensor(dq_sum, planes[6]), varied, shared, table, sizes, order, SPEC)),
                (_load, (queries, keys, values, douts, statistics, varied, shared, table, sizes, order, SPEC)),
            ],
            [4, 4, 1],
            [208, 64, 32],  # Registers a thread. ptxas needs 26 beside a role's accumulators, so dq cannot do with 56.
        )


@gluon.jit
def _load(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    douts: Tensor,
    statistics: gl.tensor,
    varied: Variation,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
) -> None:
    KV_BYTES: gl.constexpr = keys.descriptor.block_type.nbytes + values.descriptor.block_type.nbytes
    Q_BYTES: gl.constexpr = queries.descriptor.block_type.nbytes + douts.descriptor.block_type.nbytes
    work, kv_at, at = schedule.first_work(order), pipeline.start(), pipeline.start()
    while work < order.total:
        tile, head, kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        if table is None or tile.kv_len > 0:
            reach = ranges.query_blocks(tile, sizes, SPEC)
            source = copies.keys_of(tile, kv_head)
            pipeline.post(shared.work, shared.kv_ring, kv_at, work)
            pipeline.expect(shared.kv_ring, kv_at, KV_BYTES)
            copies.load(keys, source, tile.first, shared.k.index(kv_at.slot), shared.kv_ring, kv_at)
            copies.load(values, source, tile.first, shared.v.index(kv_at.slot), shared.kv_ring, kv_at)
            kv_at = pipeline.advance(shared.kv_ring, kv_at)
            for q_head in range(head * order.share, (head + 1) * order.share):
                blocks, rows = lists.ranks(reach, tile, q_head, varied, SPEC), copies.queries_of(tile, q_head)
                for n in range(blocks.hi - blocks.lo):
                    first = lists.block(ranges.edges_first(blocks, n), tile, q_head, varied, SPEC) * SPEC.block_q
                    pipeline.acquire(shared.q_ring, at)
                    _load_statistics(statistics, tile, q_head, first, shared, at, sizes)
                    pipeline.expect(shared.q_ring, at, Q_BYTES)
                    copies.load(queries, rows, first, shared.q.index(at.slot), shared.q_ring, at)
                    copies.load(douts, rows, first, shared.dout.index(at.slot), shared.q_ring, at)
                    at = pipeline.advance(shared.q_ring, at)
            for _group in gl.static_range(2):  # Empty slots for dk and dv.
                pipeline.acquire(shared.q_ring, at)
                pipeline.publish(shared.q_ring, at)
                at = pipeline.advance(shared.q_ring, at)
        work = schedule.next_work(work, table, order)
    pipeline.post(shared.work, shared.kv_ring, kv_at, work)
    pipeline.publish(shared.kv_ring, kv_at)


@gluon.jit
def _load_statistics(
    statistics: gl.tensor, tile: Tile, head: gl.tensor, first: gl.tensor, shared: Shared, at: Cursor, sizes: Sizes
) -> None:
    """Not by TMA, since a sequence may start at any alignment. Queries past its end get zeros, and so add nothing."""
    row = gl.arange(0, GROUP_ROWS, gl.BlockedLayout([1], [32], [1], [0]))
    pairs = statistics + 2 * (sequence.statistics_offset(tile, head, sizes) + first) + 2 * row
    async_copy.async_copy_global_to_shared(shared.lse_log2.index(at.slot), pairs, row < tile.q_len - first)
    async_copy.async_copy_global_to_shared(shared.delta.index(at.slot), pairs + 1, row < tile.q_len - first)
    async_copy.mbarrier_arrive(shared.q_ring.full.index(at.slot))


@gluon.jit
def _dk_dv(
    dks: Tensor,
    dvs: Tensor,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    KEYS_IN_REGISTERS: gl.constexpr = _roomy(SPEC) and (SPEC.score is None or SPEC.additive)
    kv_at, at, ds_at = pipeline.start(), pipeline.start(), pipeline.start()
    work = pipeline.receive(shared.work, shared.kv_ring, kv_at)
    while work < order.total:
        tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        reach = ranges.query_blocks(tile, sizes, SPEC)
        first = tile.first + GROUP * GROUP_ROWS
        if KEYS_IN_REGISTERS:
            k, v = _own_keys(shared, kv_at.slot, GROUP)
            k, v = k.load(pipeline.left_operand(SPEC.block_q)), v.load(pipeline.left_operand(SPEC.block_q))
        dk = gl.zeros([GROUP_ROWS, SPEC.qk_width], gl.float32, pipeline.accumulator(SPEC.qk_width))
        dv = gl.zeros([GROUP_ROWS, SPEC.v_width], gl.float32, pipeline.accumulator(SPEC.v_width))
        for q_head in range(head * order.share, (head + 1) * order.share):
            blocks = lists.ranks(reach, tile, q_head, varied, SPEC)
            streams = streams_of(tile, q_head, varied) if SPEC.dropout else None
            for EDGE in gl.static_range(1, -1, -1):
                for n in range(ranges.count(blocks, EDGE)):
                    q_first = lists.block(ranges.nth(blocks, n, EDGE), tile, q_head, varied, SPEC) * SPEC.block_q
                    if not KEYS_IN_REGISTERS:
                        k, v = _own_keys(shared, _unhoisted(kv_at.slot, at), GROUP)
                    visit = Visit(tile, q_head, q_first, first, streams, at, ds_at)
                    dk, dv = _visit(dk, dv, k, v, visit, spans, varied, shared, sizes, SPEC, GROUP, EDGE == 1)
                    at, ds_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.ds_ring, ds_at)
        pipeline.release(shared.kv_ring, kv_at)

        second = pipeline.advance(shared.q_ring, at)
        own, other = (at, second) if GROUP == 0 else (second, at)
        pipeline.wait(shared.q_ring, own)
        copies.store(
            dvs, copies.keys_of(tile, head), first, shared.dout.index(own.slot), variation.rescaled(dv, varied, SPEC)
        )
        copies.store(dks, copies.keys_of(tile, head), first, shared.q.index(own.slot), dk * sizes.scale)
        pipeline.skip(shared.q_ring, other)
        tma.store_wait(0)
        pipeline.release(shared.q_ring, own)
        at, kv_at = pipeline.advance(shared.q_ring, second), pipeline.advance(shared.kv_ring, kv_at)
        work = pipeline.receive(shared.work, shared.kv_ring, kv_at)


@gluon.jit
def _own_keys(shared: Shared, slot: gl.tensor, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    k, v = shared.k.index(slot), shared.v.index(slot)
    return k.slice(GROUP * GROUP_ROWS, GROUP_ROWS), v.slice(GROUP * GROUP_ROWS, GROUP_ROWS)


@gluon.jit
def _unhoisted(slot: gl.tensor, moving: Cursor) -> gl.tensor:
    """`slot`, made to look as if it changed with a cursor.

    Otherwise the addresses of all 16 pieces of K and V are worked out ahead of the loop, and spill.
    """
    return slot + (moving.slot >> 8)


@gluon.jit
def _visit(
    dk: gl.tensor,
    dv: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    visit: Visit,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    sizes: Sizes,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
    EDGE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Add one block of queries to dk and dv, and hand the scores' gradient on."""
    SCORES: gl.constexpr = pipeline.accumulator(SPEC.block_q)
    QUERY: gl.constexpr = gl.SliceLayout(0, SCORES)
    at, ds_at = visit.at, visit.ds_at
    site = positions.site_of(visit.tile, visit.head, visit.q_first, visit.kv_first, SPEC.block_q, True)
    # The mask, and a mod that only adds, are the product's addend, so are made while the scores' registers are free.
    AHEAD: gl.constexpr = SPEC.score is None or SPEC.additive
    mask = gl.zeros([GROUP_ROWS, SPEC.block_q], gl.float32, SCORES)
    if SPEC.additive:
        mask = variation.addend(mask, site, varied, sizes, SPEC)
    if AHEAD and EDGE:
        mask = gl.where(variation.seen_from_keys(site, spans, varied, sizes, SPEC), mask, float("-inf"))
    q, dout = shared.q.index(at.slot), shared.dout.index(at.slot)
    pipeline.wait(shared.q_ring, at)
    s_next = warpgroup_mma(k, q.permute((1, 0)), mask, use_acc=(AHEAD and EDGE) or SPEC.additive, is_async=True)
    if AHEAD and not SPEC.dropout:
        lse_log2 = shared.lse_log2.index(at.slot).load(QUERY)[None, :]
    if _roomy(SPEC):
        dp_next = warpgroup_mma(v, dout.permute((1, 0)), gl.zeros_like(mask), use_acc=False, is_async=True)
    if SPEC.dropout:
        words = dropout.draw(visit.q_first, visit.kv_first, visit.streams, varied.numbers.rate, SPEC.block_q, True)
    s = warpgroup_mma_wait(1 if _roomy(SPEC) else 0, deps=[s_next])
    if SPEC.dropout or not AHEAD:  # Until now there were no registers for it.
        lse_log2 = shared.lse_log2.index(at.slot).load(QUERY)[None, :]
    if AHEAD:
        scale_log2 = sizes.scale_log2 * sizes.scale if SPEC.scaled else sizes.scale_log2
        p = softmax.weights(s, lse_log2, scale_log2, q.dtype, SPEC.unbounded)
        sloped = p
    else:
        p, sloped = variation.weights(s, lse_log2, site, varied, sizes, q.dtype, SPEC)
    if EDGE and not AHEAD:
        seen = variation.seen_from_keys(site, spans, varied, sizes, SPEC)
        p, sloped = gl.where(seen, p, 0.0), gl.where(seen, sloped, 0.0)
    p = pipeline.narrow(p, q.dtype)
    p_left = gl.convert_layout(
        dropout.apply(p, words, True) if SPEC.dropout else p, pipeline.left_operand(SPEC.v_width)
    )
    if not _roomy(SPEC) or SPEC.dropout or SPEC.sloped:
        sloped = pipeline.narrow(sloped, q.dtype)

    if _roomy(SPEC):
        _acquire_ds(shared, ds_at)
        delta = shared.delta.index(at.slot).load(QUERY)[None, :]
        dp = warpgroup_mma_wait(0, deps=[dp_next])
        dv = warpgroup_mma(p_left, dout, dv, is_async=True)
    else:  # Beside dk and dv there is no room for two float32 tiles, so the weights are narrowed before dp is made.
        if SPEC.sloped or SPEC.dropout:  # Nor for dp beside two narrow ones.
            dv = warpgroup_mma(p_left, dout, dv, is_async=True)
            _acquire_ds(shared, ds_at)
            dv, p_left = warpgroup_mma_wait(0, deps=[dv, p_left])
            dp_next = warpgroup_mma(v, dout.permute((1, 0)), gl.zeros_like(mask), use_acc=False, is_async=True)
            dp = warpgroup_mma_wait(0, deps=[dp_next])
        else:
            dp_next = warpgroup_mma(v, dout.permute((1, 0)), gl.zeros_like(mask), use_acc=False, is_async=True)
            dv = warpgroup_mma(p_left, dout, dv, is_async=True)
            _acquire_ds(shared, ds_at)
            dp = warpgroup_mma_wait(1, deps=[dp_next])
        delta = shared.delta.index(at.slot).load(QUERY)[None, :]
    if SPEC.dropout:
        dp = variation.rescaled(dropout.apply(dp, words, True), varied, SPEC)
    if sloped.dtype == gl.bfloat16:  # Widening the weights again would spill. In float16 the difference could overflow.
        ds = sloped * pipeline.narrow(dp - delta, q.dtype)
    else:
        ds = softmax.score_gradient(sloped.to(gl.float32), dp, delta).to(q.dtype)

    ds_left = gl.convert_layout(ds, pipeline.left_operand(SPEC.qk_width))
    dk_next = warpgroup_mma(ds_left, q, dk, is_async=True)
    if shared.ds is not None:
        shared.ds.index(ds_at.slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(ds)
        fence_async_shared()
        pipeline.publish(shared.ds_ring, ds_at)
    if not _roomy(SPEC) and (SPEC.sloped or SPEC.dropout):
        dk, ds_left = warpgroup_mma_wait(0, deps=[dk_next, ds_left])
    else:
        dk, dv, p_left, ds_left = warpgroup_mma_wait(0, deps=[dk_next, dv, p_left, ds_left])
    pipeline.release(shared.q_ring, at)
    return dk, dv


@gluon.jit
def _acquire_ds(shared: Shared, at: Cursor) -> None:
    if shared.ds is not None:
        pipeline.acquire(shared.ds_ring, at)


@gluon.jit
def _dq(
    dq_sum: Tensor, varied: Variation, shared: Shared, table: gl.tensor, sizes: Sizes, order: Order, SPEC: gl.constexpr
) -> None:
    unused = gl.zeros([GROUP_ROWS, DQ_COLUMNS], gl.float32, pipeline.accumulator(DQ_COLUMNS))
    kv_at, at, turn = pipeline.start(), pipeline.start(), gl.to_tensor(0)
    work = pipeline.receive(shared.work, shared.kv_ring, kv_at)
    while work < order.total:
        tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        reach = ranges.query_blocks(tile, sizes, SPEC)
        for q_head in range(head * order.share, (head + 1) * order.share):
            blocks = lists.ranks(reach, tile, q_head, varied, SPEC)
            for n in range(blocks.hi - blocks.lo):
                first = lists.block(ranges.edges_first(blocks, n), tile, q_head, varied, SPEC) * SPEC.block_q
                ds = shared.ds.index(at.slot).permute((1, 0))
                pipeline.wait(shared.ds_ring, at)
                for COLUMN in gl.static_range(0, SPEC.qk_width, DQ_COLUMNS):
                    k = shared.k.index(_unhoisted(kv_at.slot, at)).slice(COLUMN, DQ_COLUMNS, dim=1)
                    dq_next = warpgroup_mma(ds, k, unused, use_acc=False, is_async=True)
                    tma.store_wait(1)
                    dq = warpgroup_mma_wait(0, deps=[dq_next])
                    if SPEC.qk_width == COLUMN + DQ_COLUMNS:
                        pipeline.release(shared.ds_ring, at)
                    copies.add(dq_sum, copies.queries_of(tile, q_head), first, COLUMN, shared.dq.index(turn), dq)
                    turn ^= 1
                at = pipeline.advance(shared.ds_ring, at)
        pipeline.release(shared.kv_ring, kv_at)
        kv_at = pipeline.advance(shared.kv_ring, kv_at)
        work = pipeline.receive(shared.work, shared.kv_ring, kv_at)
    tma.store_wait(0)
