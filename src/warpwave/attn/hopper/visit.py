"""The arithmetic of the backward pass: a warpgroup's 64 keys against one block of queries, keys by queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from warpwave.attn.hopper import dropout, positions
from warpwave.attn.operands import Sizes
from warpwave.attn.tiles import softmax, variation
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.variation import Variation
from warpwave.runtime import pipeline
from warpwave.runtime.pipeline import GROUP_ROWS, Cursor, Ring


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
def roomy(SPEC: gl.constexpr) -> bool:
    """Whether both head dims are 64 wide, which leaves registers and shared memory to spare."""
    return SPEC.qk_width.value + SPEC.v_width.value == 128


@gluon.jit
def add_block(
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
    if roomy(SPEC):
        dp_next = warpgroup_mma(v, dout.permute((1, 0)), gl.zeros_like(mask), use_acc=False, is_async=True)
    if SPEC.dropout:
        words = dropout.draw(visit.q_first, visit.kv_first, visit.streams, varied.numbers.rate, SPEC.block_q, True)
    s = warpgroup_mma_wait(1 if roomy(SPEC) else 0, deps=[s_next])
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
    if SPEC.dropout:
        p = dropout.where_kept(p, gl.zeros_like(p), words, True)
    p_left = gl.convert_layout(p, pipeline.left_operand(SPEC.v_width))
    if not roomy(SPEC) or SPEC.dropout or SPEC.sloped:
        sloped = pipeline.narrow(sloped, q.dtype)

    if roomy(SPEC):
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
    ds = _score_gradient(sloped, dp, delta, words if SPEC.dropout else None, varied, q.dtype, SPEC)

    ds_left = gl.convert_layout(ds, pipeline.left_operand(SPEC.qk_width))
    dk_next = warpgroup_mma(ds_left, q, dk, is_async=True)
    if shared.ds is not None:
        shared.ds.index(ds_at.slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(ds)
        fence_async_shared()
        pipeline.publish(shared.ds_ring, ds_at)
    if not roomy(SPEC) and (SPEC.sloped or SPEC.dropout):
        dk, ds_left = warpgroup_mma_wait(0, deps=[dk_next, ds_left])
    else:
        dk, dv, p_left, ds_left = warpgroup_mma_wait(0, deps=[dk_next, dv, p_left, ds_left])
    pipeline.release(shared.q_ring, at)
    return dk, dv


@gluon.jit
def _score_gradient(
    p: gl.tensor,
    dp: gl.tensor,
    delta: gl.tensor,
    words: gl.tuple,
    varied: Variation,
    DTYPE: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """`softmax.score_gradient` after dropout, in `DTYPE`."""
    if p.dtype == gl.bfloat16:  # Widening the weights again would spill. In float16 the difference could overflow.
        difference = pipeline.narrow(variation.rescaled(dp, varied, SPEC) - delta, DTYPE)
        if SPEC.dropout:
            without_dp, _ = gl.broadcast(delta * -1.0, dp)
            difference = dropout.where_kept(difference, pipeline.narrow(without_dp, DTYPE), words, True)
        return p * difference
    else:
        if SPEC.dropout:
            dp = variation.rescaled(dropout.where_kept(dp, gl.zeros_like(dp), words, True), varied, SPEC)
        return softmax.score_gradient(p.to(gl.float32), dp, delta).to(DTYPE)


@gluon.jit
def _acquire_ds(shared: Shared, at: Cursor) -> None:
    if shared.ds is not None:
        pipeline.acquire(shared.ds_ring, at)
