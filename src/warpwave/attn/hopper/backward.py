"""The backward pass over tiles of 128 keys, in four roles.

One warp loads. Two warpgroups take 64 keys each, keep their dk and dv in registers, and leave the scores' gradient
in shared memory. A third multiplies that by K and adds it to dq in global memory. With dq a role of its own the first
two never wait for each other, so one's exponentials overlap the other's products. Scores are keys by queries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from warpwave.attn.hopper import copies, pipeline
from warpwave.attn.hopper.copies import Tensor
from warpwave.attn.hopper.pipeline import GROUP_ROWS, Cursor, Ring
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import ranges, schedule, scores, sequence, softmax
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile

DQ_COLUMNS = gl.constexpr(64)
"""dq is made in pieces this wide, which is all that its warpgroup has registers for."""


class Shared(NamedTuple):
    k: gl.tensor
    v: gl.tensor
    q: gl.tensor  # At a tile's end, one slot of q and dout for each warpgroup carries its dk and dv out.
    dout: gl.tensor
    lse_log2: gl.tensor
    delta: gl.tensor
    ds: gl.tensor
    dq: gl.tensor
    kv_ring: Ring
    q_ring: Ring  # for q, dout and both statistics
    ds_ring: Ring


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
    planes: gl.tuple,
    span_strides: gl.tuple,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
) -> None:
    SMALL: gl.constexpr = SPEC.qk_width + SPEC.v_width == 128
    KV_SLOTS: gl.constexpr = 2 if SMALL else 1
    DS_SLOTS: gl.constexpr = 4 if SMALL and SPEC.block_q == 64 else 2
    if SPEC.block_q == 128:
        KV_SLOTS_: gl.constexpr = 1
    else:
        KV_SLOTS_: gl.constexpr = KV_SLOTS
    LINE: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    shared = Shared(
        pipeline.buffers(keys.dtype, KV_SLOTS_, SPEC.block_kv, SPEC.qk_width),
        pipeline.buffers(values.dtype, KV_SLOTS_, SPEC.block_kv, SPEC.v_width),
        pipeline.buffers(queries.dtype, SPEC.stages, SPEC.block_q, SPEC.qk_width),
        pipeline.buffers(douts.dtype, SPEC.stages, SPEC.block_q, SPEC.v_width),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, SPEC.block_q], LINE),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, SPEC.block_q], LINE),
        pipeline.buffers(queries.dtype, DS_SLOTS, SPEC.block_kv, SPEC.block_q),
        pipeline.buffers(gl.float32, 2, GROUP_ROWS, DQ_COLUMNS),
        pipeline.ring(KV_SLOTS_, 1, 3),
        pipeline.ring(SPEC.stages, 1, 2),
        pipeline.ring(DS_SLOTS, 2, 1),
    )
    queries = Tensor(queries, planes[0])
    keys = Tensor(keys, planes[1])
    values = Tensor(values, planes[2])
    douts = Tensor(douts, planes[3])
    dks = Tensor(dks, planes[4])
    dvs = Tensor(dvs, planes[5])
    dq_sum = Tensor(dq_sum, planes[6])
    spans = Spans(first, end, valid, span_strides)
    gl.warp_specialize(
        [
            (_dk_dv, (dks, dvs, spans, shared, table, sizes, order, SPEC, gl.constexpr(0))),
            (_dk_dv, (dks, dvs, spans, shared, table, sizes, order, SPEC, gl.constexpr(1))),
            (_dq, (dq_sum, shared, table, sizes, order, SPEC)),
            (_load, (queries, keys, values, douts, statistics, shared, table, sizes, order, SPEC)),
        ],
        [4, 4, 1],
        [208, 64, 32],
    )


@gluon.jit
def _load(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    douts: Tensor,
    statistics: gl.tensor,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
) -> None:
    kv_at, at = pipeline.start(), pipeline.start()
    for step in range(schedule.steps(order)):
        tile, head, kv_head = schedule.locate(step, table, order, sizes, SPEC.block_kv, True)
        if table is None or tile.kv_len > 0:
            blocks = ranges.query_blocks(tile, sizes, SPEC)
            source = copies.keys_of(tile, kv_head)
            pipeline.acquire(shared.kv_ring, kv_at)
            pipeline.expect(shared.kv_ring, kv_at, keys.descriptor.block_type.nbytes + values.descriptor.block_type.nbytes)
            copies.load(keys, source, tile.first, shared.k.index(kv_at.slot), shared.kv_ring, kv_at)
            copies.load(values, source, tile.first, shared.v.index(kv_at.slot), shared.kv_ring, kv_at)
            kv_at = pipeline.advance(shared.kv_ring, kv_at)
            for q_head in range(head * order.share, (head + 1) * order.share):
                for n in range(blocks.hi - blocks.lo):
                    first = ranges.edges_first(blocks, n) * SPEC.block_q
                    pipeline.acquire(shared.q_ring, at)
                    _load_statistics(statistics, tile, q_head, first, shared, at, sizes, SPEC)
                    pipeline.expect(shared.q_ring, at, queries.descriptor.block_type.nbytes + douts.descriptor.block_type.nbytes)
                    rows = copies.queries_of(tile, q_head)
                    copies.load(queries, rows, first, shared.q.index(at.slot), shared.q_ring, at)
                    copies.load(douts, rows, first, shared.dout.index(at.slot), shared.q_ring, at)
                    at = pipeline.advance(shared.q_ring, at)
            for _ in gl.static_range(2):  # Empty slots for dk and dv.
                pipeline.acquire(shared.q_ring, at)
                pipeline.publish(shared.q_ring, at)
                at = pipeline.advance(shared.q_ring, at)


@gluon.jit
def _load_statistics(
    statistics: gl.tensor,
    tile: Tile,
    head: gl.tensor,
    first: gl.tensor,
    shared: Shared,
    at: Cursor,
    sizes: Sizes,
    SPEC: gl.constexpr,
) -> None:
    """Not by TMA, since a sequence may start at any alignment. Queries past its end get zeros, and so add nothing."""
    row = gl.arange(0, SPEC.block_q, gl.BlockedLayout([1], [32], [1], [0]))
    pairs = statistics + 2 * (sequence.statistics_offset(tile, head, sizes) + first) + 2 * row
    async_copy.async_copy_global_to_shared(shared.lse_log2.index(at.slot), pairs, row < tile.q_len - first)
    async_copy.async_copy_global_to_shared(shared.delta.index(at.slot), pairs + 1, row < tile.q_len - first)
    async_copy.mbarrier_arrive(shared.q_ring.full.index(at.slot))


@gluon.jit
def _dk_dv(
    dks: Tensor,
    dvs: Tensor,
    spans: Spans,
    shared: Shared,
    table: gl.tensor,
    sizes: Sizes,
    order: Order,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = pipeline.accumulator(SPEC.block_q)
    QUERY: gl.constexpr = gl.SliceLayout(0, SCORES)
    kv_at, at, ds_at = pipeline.start(), pipeline.start(), pipeline.start()
    for step in range(schedule.steps(order)):
        tile, head, _kv_head = schedule.locate(step, table, order, sizes, SPEC.block_kv, True)
        if table is None or tile.kv_len > 0:
            blocks = ranges.query_blocks(tile, sizes, SPEC)
            first = tile.first + GROUP * GROUP_ROWS
            dk = gl.zeros([GROUP_ROWS, SPEC.qk_width], gl.float32, pipeline.accumulator(SPEC.qk_width))
            dv = gl.zeros([GROUP_ROWS, SPEC.v_width], gl.float32, pipeline.accumulator(SPEC.v_width))
            pipeline.wait(shared.kv_ring, kv_at)
            k = shared.k.index(kv_at.slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
            v = shared.v.index(kv_at.slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
            if SPEC.variant & 1:
                k, v = k.load(pipeline.left_operand(SPEC.block_q)), v.load(pipeline.left_operand(SPEC.block_q))
            zeros = gl.zeros([GROUP_ROWS, SPEC.block_q], gl.float32, SCORES)
            for _member in range(order.share):
                for n in range(ranges.count(blocks, True)):
                    # The mask goes in as the product's addend: it is made while the scores' registers are still free.
                    q_idx = ranges.nth(blocks, n, True) * SPEC.block_q + gl.arange(0, SPEC.block_q, QUERY)
                    kv_idx = first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES))
                    kv_first, kv_end = scores.bounds(q_idx[None, :], tile, spans, sizes, SPEC)
                    mask = gl.where(scores.visible(kv_first, kv_end, kv_idx[:, None], tile, spans, SPEC), zeros, float("-inf"))
                    dk, dv = _visit(dk, dv, k, v, mask, shared, at, ds_at, sizes, SPEC, GROUP, True)
                    at, ds_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.ds_ring, ds_at)
                for _n in range(ranges.count(blocks, False)):
                    dk, dv = _visit(dk, dv, k, v, zeros, shared, at, ds_at, sizes, SPEC, GROUP, False)
                    at, ds_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.ds_ring, ds_at)
            pipeline.release(shared.kv_ring, kv_at)
            kv_at = pipeline.advance(shared.kv_ring, kv_at)

            second = pipeline.advance(shared.q_ring, at)
            own, other = (at, second) if GROUP == 0 else (second, at)
            pipeline.wait(shared.q_ring, own)
            rows = copies.keys_of(tile, head)
            copies.store(dvs, rows, first, shared.dout.index(own.slot).slice(0, GROUP_ROWS), dv)
            copies.store(dks, rows, first, shared.q.index(own.slot).slice(0, GROUP_ROWS), dk * sizes.scale)
            pipeline.skip(shared.q_ring, other)
            tma.store_wait(0)
            pipeline.release(shared.q_ring, own)
            at = pipeline.advance(shared.q_ring, second)


@gluon.jit
def _visit(
    dk: gl.tensor,
    dv: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    mask: gl.tensor,
    shared: Shared,
    at: Cursor,
    ds_at: Cursor,
    sizes: Sizes,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
    EDGE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Add one block of queries to dk and dv, and hand the scores' gradient on."""
    QUERY: gl.constexpr = gl.SliceLayout(0, mask.type.layout)
    q, dout = shared.q.index(at.slot), shared.dout.index(at.slot)
    pipeline.wait(shared.q_ring, at)
    s_next = warpgroup_mma(k, q.permute((1, 0)), mask, use_acc=EDGE, is_async=True)
    if SPEC.variant & 2:
        dp_next = warpgroup_mma(v, dout.permute((1, 0)), gl.zeros_like(mask), use_acc=False, is_async=True)
        lse_log2 = shared.lse_log2.index(at.slot).load(QUERY)
        p = softmax.weights(warpgroup_mma_wait(1, deps=[s_next]), lse_log2[None, :], sizes.scale_log2, q.dtype)
        pipeline.acquire(shared.ds_ring, ds_at)
        delta = shared.delta.index(at.slot).load(QUERY)
        dp = warpgroup_mma_wait(0, deps=[dp_next])
        p_left = gl.convert_layout(p.to(q.dtype), pipeline.left_operand(SPEC.v_width))
        dv_next = warpgroup_mma(p_left, dout, dv, is_async=True)
    else:
        lse_log2 = shared.lse_log2.index(at.slot).load(QUERY)
        p = softmax.weights(warpgroup_mma_wait(0, deps=[s_next]), lse_log2[None, :], sizes.scale_log2, q.dtype)
        p = _narrow(p, q.dtype)
        p_left = gl.convert_layout(p.to(q.dtype), pipeline.left_operand(SPEC.v_width))
        dp_next = warpgroup_mma(v, dout.permute((1, 0)), gl.zeros_like(mask), use_acc=False, is_async=True)
        dv_next = warpgroup_mma(p_left, dout, dv, is_async=True)
        pipeline.acquire(shared.ds_ring, ds_at)
        dp = warpgroup_mma_wait(1, deps=[dp_next])
        delta = shared.delta.index(at.slot).load(QUERY)
    if SPEC.variant & 4 and q.dtype == gl.bfloat16:
        ds = p * _narrow(dp - delta[None, :], q.dtype)
    else:
        ds = softmax.score_gradient(p.to(gl.float32), dp, delta[None, :]).to(q.dtype)
    ds_left = gl.convert_layout(ds, pipeline.left_operand(SPEC.qk_width))
    dk_next = warpgroup_mma(ds_left, q, dk, is_async=True)
    shared.ds.index(ds_at.slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(ds)
    fence_async_shared()
    pipeline.publish(shared.ds_ring, ds_at)
    dk, dv, p_left, ds_left = warpgroup_mma_wait(0, deps=[dk_next, dv_next, p_left, ds_left])
    pipeline.release(shared.q_ring, at)
    return dk, dv


@gluon.jit
def _narrow(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """`x.to(DTYPE)`, two values an instruction. LLVM converts them singly, at an eighth of the rate, if they are widened again."""
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [x], dtype=DTYPE.value, is_pure=True, pack=2)


@gluon.jit
def _dq(dq_sum: Tensor, shared: Shared, table: gl.tensor, sizes: Sizes, order: Order, SPEC: gl.constexpr) -> None:
    PIECES: gl.constexpr = SPEC.qk_width // DQ_COLUMNS
    unused = gl.zeros([GROUP_ROWS, DQ_COLUMNS], gl.float32, pipeline.accumulator(DQ_COLUMNS))
    kv_at, at, turn = pipeline.start(), pipeline.start(), gl.to_tensor(0)
    for step in range(schedule.steps(order)):
        tile, head, _kv_head = schedule.locate(step, table, order, sizes, SPEC.block_kv, True)
        if table is None or tile.kv_len > 0:
            blocks = ranges.query_blocks(tile, sizes, SPEC)
            pipeline.wait(shared.kv_ring, kv_at)
            for q_head in range(head * order.share, (head + 1) * order.share):
                for n in range(blocks.hi - blocks.lo):
                    first = ranges.edges_first(blocks, n) * SPEC.block_q
                    pipeline.wait(shared.ds_ring, at)
                    for part in gl.static_range(SPEC.block_q // GROUP_ROWS):
                        ds = shared.ds.index(at.slot).slice(part * GROUP_ROWS, GROUP_ROWS, dim=1).permute((1, 0))
                        for piece in gl.static_range(PIECES):
                            k = shared.k.index(kv_at.slot).slice(piece * DQ_COLUMNS, DQ_COLUMNS, dim=1)
                            dq_next = warpgroup_mma(ds, k, unused, use_acc=False, is_async=True)
                            tma.store_wait(1)
                            dq = warpgroup_mma_wait(0, deps=[dq_next])
                            if piece == PIECES - 1 and part == SPEC.block_q // GROUP_ROWS - 1:
                                pipeline.release(shared.ds_ring, at)
                            rows = copies.queries_of(tile, q_head)
                            copies.add(dq_sum, rows, first + part * GROUP_ROWS, piece * DQ_COLUMNS, shared.dq.index(turn), dq)
                            turn ^= 1
                    at = pipeline.advance(shared.ds_ring, at)
            pipeline.release(shared.kv_ring, kv_at)
            kv_at = pipeline.advance(shared.kv_ring, kv_at)
    tma.store_wait(0)
