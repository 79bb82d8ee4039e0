"""The backward's two warpgroups at head dims past 128, where neither has the registers for both dk and dv.

They take the same 64 keys. The first makes the weights, sums dv, and leaves the weights in a slot of `ds`. The second
turns them into the scores' gradient, and sums dk. Each does two products a block, one's beside the other's arithmetic.
Another kernel makes dq: with so few keys to a tile, the L2 could not keep up with the atomic adds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from warpwave.attn.hopper import copies, pieces, visit
from warpwave.attn.hopper.copies import Tensor
from warpwave.attn.hopper.visit import Shared, Visit
from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import lists, ranges, schedule
from warpwave.attn.tiles.dropout import streams_of
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.variation import Variation
from warpwave.runtime import pipeline


@gluon.jit
def dv_or_dk(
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
    kv_at, at, ds_at = pipeline.start(), pipeline.start(), pipeline.start()
    work = pipeline.receive(shared.work, shared.kv_ring, kv_at)
    while work < order.total:
        tile, head, _kv_head = schedule.locate(work, table, order, sizes, SPEC.block_kv, True)
        reach = ranges.query_blocks(tile, sizes, SPEC)
        total = pieces.zeros(SPEC.v_dim, SPEC.v_width) if GROUP == 0 else pieces.zeros(SPEC.qk_dim, SPEC.qk_width)
        for q_head in range(head * order.share, (head + 1) * order.share):
            blocks = lists.ranks(reach, tile, q_head, varied, SPEC)
            streams = streams_of(tile, q_head, varied) if SPEC.dropout else None
            for EDGE in gl.static_range(1 - GROUP, -1, -1):  # The second needs no mask, so has one loop for all blocks.
                for n in range(ranges.count(blocks, EDGE) if GROUP == 0 else blocks.hi - blocks.lo):
                    rank = ranges.nth(blocks, n, EDGE) if GROUP == 0 else ranges.edges_first(blocks, n)
                    q_first = lists.block(rank, tile, q_head, varied, SPEC) * SPEC.block_q
                    slot = pipeline.unhoisted(kv_at.slot, at)
                    place = Visit(tile, q_head, q_first, tile.first, streams, at, ds_at)
                    if GROUP == 0:
                        total = _add_to_dv(total, slot, place, spans, varied, shared, sizes, SPEC, EDGE == 1)
                    else:
                        total = _add_to_dk(total, slot, place, varied, shared, SPEC)
                    pipeline.release(shared.q_ring, at)
                    at, ds_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.ds_ring, ds_at)
        pipeline.release(shared.kv_ring, kv_at)

        pipeline.wait(shared.q_ring, at)
        if GROUP == 0:
            visit.store_dv(dvs, copies.keys_of(tile, head), tile.first, total, varied, shared, at, SPEC)
        else:
            visit.store_dk(dks, copies.keys_of(tile, head), tile.first, total, sizes, shared, at, SPEC)
        tma.store_wait(0)
        pipeline.release(shared.q_ring, at)
        at, kv_at = pipeline.advance(shared.q_ring, at), pipeline.advance(shared.kv_ring, kv_at)
        work = pipeline.receive(shared.work, shared.kv_ring, kv_at)


@gluon.jit
def _add_to_dv(
    dv: gl.tuple,
    kv_slot: gl.tensor,
    place: Visit,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    sizes: Sizes,
    SPEC: gl.constexpr,
    EDGE: gl.constexpr,
) -> gl.tuple:
    k = pieces.down_to(pieces.block(shared.k, kv_slot, SPEC.qk_width), SPEC.qk_dim)
    p, sloped, _dp, _words = visit.weights(k, (), place, spans, varied, shared, sizes, SPEC, EDGE)
    dv_next = pieces.start_sums(p, pieces.addends(shared.dout, place.at.slot, SPEC.v_dim, SPEC.v_width), dv)
    pipeline.acquire(shared.ds_ring, place.ds_at)
    shared.ds.index(place.ds_at.slot).store(sloped)
    pipeline.publish(shared.ds_ring, place.ds_at)
    return pieces.finish_sums(dv_next, p)


@gluon.jit
def _add_to_dk(
    dk: gl.tuple, kv_slot: gl.tensor, place: Visit, varied: Variation, shared: Shared, SPEC: gl.constexpr
) -> gl.tuple:
    SCORES: gl.constexpr = pipeline.accumulator(SPEC.block_q)
    v = pieces.down_to(pieces.block(shared.v, kv_slot, SPEC.v_width), SPEC.v_dim)
    buffer = shared.ds.index(place.ds_at.slot)
    pipeline.wait(shared.q_ring, place.at)
    dp_next = visit.start_dp(v, shared, place.at, SPEC)
    words = visit.dropped(place, varied, SPEC)
    pipeline.wait(shared.ds_ring, place.ds_at)
    sloped = buffer.load(SCORES)
    delta = shared.delta.index(place.at.slot).load(gl.SliceLayout(0, SCORES))[None, :]
    ds = visit.score_gradient(sloped, warpgroup_mma_wait(0, deps=[dp_next]), delta, words, varied, buffer.dtype, SPEC)

    weights = pieces.as_weights(ds, SPEC.qk_width)
    dk_next = pieces.start_sums(weights, pieces.addends(shared.q, place.at.slot, SPEC.qk_dim, SPEC.qk_width), dk)
    pipeline.release(shared.ds_ring, place.ds_at)
    return pieces.finish_sums(dk_next, weights)
