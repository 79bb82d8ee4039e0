"""The backward pass over tiles of 128 keys and blocks of 64 queries, in four roles.

One warp picks tiles and loads. Two warpgroups take 64 keys each, keep their dk and dv in registers, and leave the
scores' gradient in shared memory. A third multiplies that by K and adds it to dq in global memory. With dq a role of
its own the first two never wait for each other, so one's exponentials overlap the other's products.
Without `dq_sum` there is no such role, and another kernel makes dq. Scores are transposed: keys by queries.
Past head dim 128 it is always so, a tile has 64 keys, and the two warpgroups' roles are those of `wide`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from warpwave.attn.hopper import copies, pieces, walk, wide
from warpwave.attn.hopper.copies import Tensor
from warpwave.attn.hopper.visit import Shared, Visit, add_block, store_dk, store_dv
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import lists, ranges, schedule, sequence
from warpwave.attn.tiles.dropout import streams_of
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.variation import Extras, Numbers, Variation
from warpwave.runtime import pipeline, versions
from warpwave.runtime.pipeline import GROUP_ROWS, Cursor
from warpwave.runtime.renamed import async_load

DQ_COLUMNS = gl.constexpr(64)
"""dq is made in pieces this wide, which is all that its warpgroup has registers for."""
_ROOM_FOR_VALUES = gl.constexpr((versions.installed() or versions.OLDEST) < versions.FIRST_SHORT_OF_REGISTERS)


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
    WIDE: gl.constexpr = pieces.wide(SPEC)
    gl.static_assert(SPEC.block_q == GROUP_ROWS and SPEC.block_kv == (1 if WIDE else 2) * GROUP_ROWS)
    gl.static_assert(dq_sum is None or not WIDE)
    KV_SLOTS: gl.constexpr = 2 if pieces.narrow(SPEC) or (dq_sum is None and not WIDE) else 1
    LINE: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    shared = Shared(
        pipeline.mailboxes(KV_SLOTS),
        pieces.buffers(keys.dtype, KV_SLOTS, SPEC.block_kv, SPEC.qk_width),
        pieces.buffers(values.dtype, KV_SLOTS, SPEC.block_kv, SPEC.v_width),
        pieces.buffers(queries.dtype, SPEC.stages, SPEC.block_q, SPEC.qk_width),
        pieces.buffers(douts.dtype, SPEC.stages, SPEC.block_q, SPEC.v_width),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, SPEC.block_q], LINE),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, SPEC.block_q], LINE),
        None
        if dq_sum is None and not WIDE
        else pipeline.buffers(queries.dtype, KV_SLOTS + 1, SPEC.block_kv, SPEC.block_q),
        None if dq_sum is None else pipeline.buffers(gl.float32, 2, SPEC.block_q, DQ_COLUMNS),
        pipeline.ring(KV_SLOTS, 1, 2 if dq_sum is None else 3),
        pipeline.ring(SPEC.stages, 1, 2),
        pipeline.ring(KV_SLOTS + 1, 1 if WIDE else 2, 1),
    )
    queries, keys, values = Tensor(queries, planes[0]), Tensor(keys, planes[1]), Tensor(values, planes[2])
    douts, dks, dvs = Tensor(douts, planes[3]), Tensor(dks, planes[4]), Tensor(dvs, planes[5])
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    sums = (dks, dvs, spans, varied, shared, table, sizes, order)
    if dq_sum is None:
        gl.warp_specialize(
            [
                (_sum, (sums, SPEC, gl.constexpr(0))),
                (_sum, (sums, SPEC, gl.constexpr(1))),
                (_load, (queries, keys, values, douts, statistics, varied, shared, table, sizes, order, SPEC)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_sum, (sums, SPEC, gl.constexpr(0))),
                (_sum, (sums, SPEC, gl.constexpr(1))),
                (_dq, (Tensor(dq_sum, planes[6]), varied, shared, table, sizes, order, SPEC)),
                (_load, (queries, keys, values, douts, statistics, varied, shared, table, sizes, order, SPEC)),
            ],
            [4, 4, 1],
            [208, 64, 32],  # Registers a thread. ptxas needs 26 beside a role's accumulators, so dq cannot do with 56.
        )


@gluon.jit
def _sum(arguments: gl.tuple, SPEC: gl.constexpr, GROUP: gl.constexpr) -> None:
    if pieces.wide(SPEC):
        wide.dv_or_dk(*arguments, SPEC, GROUP)
    else:
        _dk_dv(*arguments, SPEC, GROUP)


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
    ROW_BYTES: gl.constexpr = 2 * (SPEC.qk_width + SPEC.v_width)
    ACROSS: gl.constexpr = walk.blind(SPEC) and shared.dq is not None  # Without dq, sums keep one order.
    work, kv_at, at = schedule.first_work(order), pipeline.start(), pipeline.start()
    while work < order.total:
        tile, head, kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        if table is None or tile.kv_len > 0:
            reach = ranges.query_blocks(tile, sizes, SPEC)
            source = copies.keys_of(tile, kv_head)
            pipeline.post(shared.work, shared.kv_ring, kv_at, work)
            pipeline.expect(shared.kv_ring, kv_at, SPEC.block_kv * ROW_BYTES)
            k, v = pieces.block(shared.k, kv_at.slot, SPEC.qk_width), pieces.block(shared.v, kv_at.slot, SPEC.v_width)
            copies.load(keys, source, tile.first, k, shared.kv_ring, kv_at)
            copies.load(values, source, tile.first, v, shared.kv_ring, kv_at)
            kv_at = pipeline.advance(shared.kv_ring, kv_at)
            place = walk.start(reach, work, order)
            for listed in range(head * order.share, (head + 1) * order.share):
                blocks = lists.ranks(reach, tile, listed, varied, SPEC)
                for n in range(blocks.hi - blocks.lo):
                    place, q_head, rank = walk.nth(place, blocks, head, listed, n, order, ACROSS)
                    first = lists.block(rank, tile, q_head, varied, SPEC) * SPEC.block_q
                    rows = copies.queries_of(tile, q_head)
                    pipeline.acquire(shared.q_ring, at)
                    _load_statistics(statistics, tile, q_head, first, shared, at, sizes)
                    pipeline.expect(shared.q_ring, at, SPEC.block_q * ROW_BYTES)
                    copies.load(queries, rows, first, pieces.block(shared.q, at.slot, SPEC.qk_width), shared.q_ring, at)
                    copies.load(douts, rows, first, pieces.block(shared.dout, at.slot, SPEC.v_width), shared.q_ring, at)
                    at = pipeline.advance(shared.q_ring, at)
            for _rows in gl.static_range(SPEC.block_kv // GROUP_ROWS):  # Empty slots for dk and dv.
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
    KEYS_IN_REGISTERS: gl.constexpr = pieces.narrow(SPEC) and (SPEC.score is None or SPEC.additive)
    kv_at, at, ds_at = pipeline.start(), pipeline.start(), pipeline.start()
    work = pipeline.receive(shared.work, shared.kv_ring, kv_at)
    while work < order.total:
        tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        reach = ranges.query_blocks(tile, sizes, SPEC)
        first = tile.first + GROUP * GROUP_ROWS
        if KEYS_IN_REGISTERS:
            k, v = _own_keys(shared, kv_at.slot, SPEC, GROUP)
            k = pieces.in_registers(k, SPEC.block_q)
            v = pieces.in_registers(v, SPEC.block_q) if _ROOM_FOR_VALUES else v
        dk, dv = pieces.zeros(SPEC.qk_dim, SPEC.qk_width), pieces.zeros(SPEC.v_dim, SPEC.v_width)
        for q_head in range(head * order.share, (head + 1) * order.share):
            blocks = lists.ranks(reach, tile, q_head, varied, SPEC)
            streams = streams_of(tile, q_head, varied) if SPEC.dropout else None
            for EDGE in gl.static_range(1, -1, -1):
                for n in range(ranges.count(blocks, EDGE)):
                    q_first = lists.block(ranges.nth(blocks, n, EDGE), tile, q_head, varied, SPEC) * SPEC.block_q
                    if not KEYS_IN_REGISTERS:
                        k, v = _own_keys(shared, pipeline.unhoisted(kv_at.slot, at), SPEC, GROUP)
                    visit = Visit(tile, q_head, q_first, first, streams, at, ds_at)
                    dk, dv = add_block(dk, dv, k, v, visit, spans, varied, shared, sizes, SPEC, GROUP, EDGE == 1)
                    at, ds_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.ds_ring, ds_at)
        pipeline.release(shared.kv_ring, kv_at)

        second = pipeline.advance(shared.q_ring, at)
        own, other = (at, second) if GROUP == 0 else (second, at)
        pipeline.wait(shared.q_ring, own)
        store_dv(dvs, copies.keys_of(tile, head), first, dv, varied, shared, own, SPEC)
        store_dk(dks, copies.keys_of(tile, head), first, dk, sizes, shared, own, SPEC)
        pipeline.skip(shared.q_ring, other)
        tma.store_wait(0)
        pipeline.release(shared.q_ring, own)
        at, kv_at = pipeline.advance(shared.q_ring, second), pipeline.advance(shared.kv_ring, kv_at)
        work = pipeline.receive(shared.work, shared.kv_ring, kv_at)


@gluon.jit
def _own_keys(shared: Shared, slot: gl.tensor, SPEC: gl.constexpr, GROUP: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    k, v = shared.k.index(slot), shared.v.index(slot)
    k, v = k.slice(GROUP * GROUP_ROWS, GROUP_ROWS), v.slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    return pieces.down_to((k,), SPEC.qk_dim), pieces.down_to((v,), SPEC.v_dim)


@gluon.jit
def _dq(
    dq_sum: Tensor, varied: Variation, shared: Shared, table: gl.tensor, sizes: Sizes, order: Order, SPEC: gl.constexpr
) -> None:
    kv_at, at, turn = pipeline.start(), pipeline.start(), gl.to_tensor(0)
    work = pipeline.receive(shared.work, shared.kv_ring, kv_at)
    while work < order.total:
        tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        reach = ranges.query_blocks(tile, sizes, SPEC)
        place = walk.start(reach, work, order)
        for listed in range(head * order.share, (head + 1) * order.share):
            blocks = lists.ranks(reach, tile, listed, varied, SPEC)
            for n in range(blocks.hi - blocks.lo):
                place, q_head, rank = walk.nth(place, blocks, head, listed, n, order, walk.blind(SPEC))
                first = lists.block(rank, tile, q_head, varied, SPEC) * SPEC.block_q
                ds = shared.ds.index(at.slot).permute((1, 0))
                pipeline.wait(shared.ds_ring, at)
                for COLUMN in gl.static_range(0, SPEC.qk_width, DQ_COLUMNS):
                    k = pieces.block(shared.k, pipeline.unhoisted(kv_at.slot, at), SPEC.qk_width)
                    dq_next = _start_dq(ds, k, COLUMN, SPEC)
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


@gluon.jit
def _start_dq(ds: gl.tensor, k: gl.tuple, FIRST: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    COLUMNS: gl.constexpr = min(pieces.summed(SPEC.qk_dim) - FIRST, DQ_COLUMNS)
    return warpgroup_mma(ds, pieces.cut(k, FIRST, COLUMNS), pieces.zero_part(COLUMNS), use_acc=False, is_async=True)
