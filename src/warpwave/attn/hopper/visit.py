"""The arithmetic of the backward pass: a warpgroup's 64 keys against one block of queries, keys by queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from warpwave.attn.hopper import copies, dropout, pieces, positions
from warpwave.attn.hopper.copies import Source, Tensor
from warpwave.attn.hopper.pieces import narrow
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
    ds: gl.tensor  # With wide heads it holds the weights instead.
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


@gluon.jit
def add_block(
    dk: gl.tuple,
    dv: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    visit: Visit,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    sizes: Sizes,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
    EDGE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Add one block of queries to dk and dv, and hand the scores' gradient on."""
    QUERY: gl.constexpr = gl.SliceLayout(0, pipeline.accumulator(SPEC.block_q))
    at, ds_at = visit.at, visit.ds_at
    q = pieces.addends(shared.q, at.slot, SPEC.qk_dim, SPEC.qk_width)
    dout = pieces.addends(shared.dout, at.slot, SPEC.v_dim, SPEC.v_width)
    p, sloped, dp_early, words = weights(k, v if narrow(SPEC) else (), visit, spans, varied, shared, sizes, SPEC, EDGE)
    if narrow(SPEC):
        _acquire_ds(shared, ds_at)
        delta = shared.delta.index(at.slot).load(QUERY)[None, :]
        dp = warpgroup_mma_wait(0, deps=dp_early)
        dv = pieces.start_sums(p, dout, dv)
    else:  # Beside dk and dv there is no room for two float32 tiles, so the weights are narrowed before dp is made.
        if SPEC.sloped or SPEC.dropout:  # Nor for dp beside two narrow ones.
            dv = pieces.start_sums(p, dout, dv)
            _acquire_ds(shared, ds_at)
            dv = pieces.finish_sums(dv, p)
            dp = warpgroup_mma_wait(0, deps=[start_dp(v, shared, at, SPEC)])
        else:
            dp_next = start_dp(v, shared, at, SPEC)
            dv = pieces.start_sums(p, dout, dv)
            _acquire_ds(shared, ds_at)
            dp = warpgroup_mma_wait(len(dv), deps=[dp_next])
        delta = shared.delta.index(at.slot).load(QUERY)[None, :]
    ds = score_gradient(sloped, dp, delta, words, varied, shared.q.dtype, SPEC)

    ds_left = pieces.as_weights(ds, SPEC.qk_width)
    dk = pieces.start_sums(ds_left, q, dk)
    if shared.ds is not None:
        shared.ds.index(ds_at.slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(ds)
        fence_async_shared()
        pipeline.publish(shared.ds_ring, ds_at)
    if not narrow(SPEC) and (SPEC.sloped or SPEC.dropout):
        dk = pieces.finish_sums(dk, ds_left)
    else:
        both = warpgroup_mma_wait(0, deps=dk + dv + (p, ds_left))
        dk, dv = both[: len(dk)], both[len(dk) : len(dk) + len(dv)]
    pipeline.release(shared.q_ring, at)
    return dk, dv


@gluon.jit
def weights(
    k: gl.tuple,
    v: gl.tuple,
    visit: Visit,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    sizes: Sizes,
    SPEC: gl.constexpr,
    EDGE: gl.constexpr,
) -> gl.tuple:
    """Wait for the block. Gives its weights after dropout, for dv; and before it, times the mod's slope, for dk.

    Then come dp in a tuple, which is started meanwhile unless `v` is empty, and dropout's words.
    """
    SCORES: gl.constexpr = pipeline.accumulator(SPEC.block_q)
    QUERY: gl.constexpr = gl.SliceLayout(0, SCORES)
    DTYPE: gl.constexpr = shared.q.dtype
    at = visit.at
    site = positions.site_of(visit.tile, visit.head, visit.q_first, visit.kv_first, SPEC.block_q, True)
    # The mask, and a mod that only adds, are the product's addend, so are made while the scores' registers are free.
    AHEAD: gl.constexpr = SPEC.score is None or SPEC.additive
    mask = pieces.zero_part(SPEC.block_q)
    if SPEC.additive:
        mask = variation.addend(mask, site, varied, sizes, SPEC)
    if AHEAD and EDGE:
        mask = gl.where(variation.seen_from_keys(site, spans, varied, sizes, SPEC), mask, float("-inf"))
    q = pieces.down_to(pieces.block(shared.q, at.slot, SPEC.qk_width), SPEC.qk_dim)
    pipeline.wait(shared.q_ring, at)
    s_next = pieces.start_dots(k, q, mask, (AHEAD and EDGE) or SPEC.additive)
    if AHEAD and not SPEC.dropout:
        lse_log2 = shared.lse_log2.index(at.slot).load(QUERY)[None, :]
    dp_next = (start_dp(v, shared, at, SPEC),) if len(v) > 0 else ()
    words = dropped(visit, varied, SPEC)
    s = warpgroup_mma_wait(len(v), deps=[s_next])
    if SPEC.dropout or not AHEAD:  # Until now there were no registers for it.
        lse_log2 = shared.lse_log2.index(at.slot).load(QUERY)[None, :]
    if AHEAD:
        scale_log2 = sizes.scale_log2 * sizes.scale if SPEC.scaled else sizes.scale_log2
        RAISED: gl.constexpr = shared.dq is not None and SPEC.score is None  # by `hopper_begin_backward`
        p = softmax.weights(s, lse_log2, scale_log2, DTYPE, SPEC.unbounded, RAISED)
        sloped = p
    else:
        p, sloped = variation.weights(s, lse_log2, site, varied, sizes, DTYPE, SPEC)
    if EDGE and not AHEAD:
        seen = variation.seen_from_keys(site, spans, varied, sizes, SPEC)
        p, sloped = gl.where(seen, p, 0.0), gl.where(seen, sloped, 0.0)
    p = pipeline.narrow(p, DTYPE)
    if SPEC.dropout:
        p = dropout.where_kept(p, gl.zeros_like(p), words, True)
    p = pieces.as_weights(p, SPEC.v_width)
    if not narrow(SPEC) or SPEC.dropout or SPEC.sloped:
        sloped = pipeline.narrow(sloped, DTYPE)
    return p, sloped, dp_next, words


@gluon.jit
def start_dp(v: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr) -> gl.tensor:
    dout = pieces.down_to(pieces.block(shared.dout, at.slot, SPEC.v_width), SPEC.v_dim)
    return pieces.start_dots(v, dout, pieces.zero_part(SPEC.block_q), False)


@gluon.jit
def dropped(visit: Visit, varied: Variation, SPEC: gl.constexpr) -> gl.tuple:
    """Dropout's words for the block; without dropout, none."""
    if SPEC.dropout:
        return dropout.draw(visit.q_first, visit.kv_first, visit.streams, varied.numbers.rate, SPEC.block_q, True)
    else:
        return ()


@gluon.jit
def score_gradient(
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


@gluon.jit
def store_dk(
    dks: Tensor,
    source: Source,
    first: gl.tensor,
    dk: gl.tuple,
    sizes: Sizes,
    shared: Shared,
    at: Cursor,
    SPEC: gl.constexpr,
) -> None:
    """Through an empty slot of q."""
    copies.store(dks, source, first, pieces.block(shared.q, at.slot, SPEC.qk_width), [x * sizes.scale for x in dk])


@gluon.jit
def store_dv(
    dvs: Tensor,
    source: Source,
    first: gl.tensor,
    dv: gl.tuple,
    varied: Variation,
    shared: Shared,
    at: Cursor,
    SPEC: gl.constexpr,
) -> None:
    """Through an empty slot of dout."""
    dv = [variation.rescaled(x, varied, SPEC) for x in dv]
    copies.store(dvs, source, first, pieces.block(shared.dout, at.slot, SPEC.v_width), dv)
