"""The backward pass over tiles of 128 keys and blocks of 64 queries, in four roles.

One warp picks tiles and loads. Two warpgroups take 64 keys each, keep their dk and dv in registers, and leave the
scores' gradient in shared memory. A third multiplies that by K and adds it to dq in global memory. With dq a role of
its own the first two never wait for each other, so one's exponentials overlap the other's products.
Without `dq_sum` there is no such role, and another kernel makes dq. Scores are transposed: keys by queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from warpwave.attn.hopper import copies
from warpwave.attn.hopper.copies import Tensor
from warpwave.attn.hopper.visit import Shared, Visit, add_block, roomy
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import lists, ranges, schedule, sequence, variation
from warpwave.attn.tiles.dropout import streams_of
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.variation import Extras, Numbers, Variation
from warpwave.runtime import pipeline
from warpwave.runtime.pipeline import GROUP_ROWS, Cursor
from warpwave.runtime.renamed import async_load

DQ_COLUMNS = gl.constexpr(64)
"""dq is made in pieces this wide, which is all that its warpgroup has registers for."""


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
    KV_SLOTS: gl.constexpr = 2 if roomy(SPEC) or dq_sum is None else 1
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
    async_load(shared.lse_log2.index(at.slot), pairs, row < tile.q_len - first)
    async_load(shared.delta.index(at.slot), pairs + 1, row < tile.q_len - first)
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
    KEYS_IN_REGISTERS: gl.constexpr = roomy(SPEC) and (SPEC.score is None or SPEC.additive)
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
                    dk, dv = add_block(dk, dv, k, v, visit, spans, varied, shared, sizes, SPEC, GROUP, EDGE == 1)
                    at, ds_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.ds_ring, ds_at)
        pipeline.release(shared.kv_ring, kv_at)

        second = pipeline.advance(shared.q_ring, at)
        own, other = (at, second) if GROUP == 0 else (second, at)
        pipeline.wait(shared.q_ring, own)
        dv = variation.rescaled(dv, varied, SPEC)
        copies.store(dvs, copies.keys_of(tile, head), first, shared.dout.index(own.slot), dv)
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
