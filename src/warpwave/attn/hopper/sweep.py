"""The arithmetic of the forward pass: a warpgroup's 64 queries against their blocks of keys.

Each step makes one block's scores, and the product of the last block's weights and values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from warpwave.attn.hopper import dropout, pieces, positions, steady, turns
from warpwave.attn.operands import Sizes
from warpwave.attn.tiles import lists, scores, softmax, variation
from warpwave.attn.tiles.dropout import streams_of
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Reach, Tile
from warpwave.attn.tiles.softmax import Softmax
from warpwave.attn.tiles.variation import Variation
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
    blocks: Reach  # at least one
    skipped: gl.tuple  # how many more are loaded for the other warpgroup, ahead of those and after them


@gluon.constexpr_function
def holds_queries(SPEC: gl.constexpr) -> bool:
    """Whether q fits in registers, where each product reads a third less shared memory or better."""
    taken = SPEC.qk_width.value // 4 + SPEC.v_width.value // 2 + 3 * SPEC.block_kv.value // 4
    crowded = SPEC.unbounded.value or (SPEC.mask.value is not None and steady.serves(SPEC))
    return taken <= (160 if crowded else 192)


@gluon.constexpr_function
def descends(SPEC: gl.constexpr) -> bool:
    """Whether ranks go last to first: a causal mask then meets only the first block, and a list's full blocks lead.

    Otherwise a sequence's last block comes last. It may have few keys, whose maximum the rows would outgrow one by one.
    """
    return SPEC.right.value or SPEC.mask.value is not None


@gluon.jit
def _rank(lo: gl.tensor, hi: gl.tensor, step: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return hi - 1 - step if descends(SPEC) else lo + step


@gluon.jit
def first_key(
    tile: Tile, head: gl.tensor, lo: gl.tensor, hi: gl.tensor, step: gl.tensor, varied: Variation, SPEC: gl.constexpr
) -> gl.tensor:
    """Of the block at this step through the ranks [lo, hi)."""
    return lists.block(_rank(lo, hi, step, SPEC), tile, head, varied, SPEC) * SPEC.block_kv


@gluon.jit
def own_queries(shared: Shared, slot: gl.tensor, SPEC: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    return pieces.down_to(pieces.block(shared.q, slot * GROUPS + GROUP, SPEC.qk_width), SPEC.qk_dim)


@gluon.jit
def skip(shared: Shared, at: Cursor, blocks: gl.tensor, SPEC: gl.constexpr, GROUP: gl.constexpr) -> Cursor:
    """Pass over blocks that only the other warpgroup sees."""
    for _block in range(blocks):
        if steady.serves(SPEC):
            turns.take(GROUP)
            turns.hand_on(GROUP)
        pipeline.skip(shared.k_ring, at)
        pipeline.skip(shared.v_ring, at)
        at = pipeline.advance(shared.k_ring, at)
    return at


@gluon.jit
def start(q: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """Start the first block's scores, for `steadily` or `rescaling`."""
    IN_TURN: gl.constexpr = steady.serves(SPEC) and not pieces.narrow(SPEC)
    if IN_TURN:
        turns.take(GROUP)
    s_next = _start_scores(q, shared, at, SPEC)
    if IN_TURN:
        turns.hand_on(GROUP)
    return s_next


@gluon.jit
def steadily(
    s_next: gl.tensor,
    q: gl.tuple,
    rows: Queries,
    at: Cursor,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    sizes: Sizes,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tuple, Cursor]:
    """The softmax, the last block's weights, the output of all blocks but that one, and its place in the rings.

    A turn is at the busier unit: for narrow heads that of the exponentials, and otherwise that of the products.
    """
    s = warpgroup_mma_wait(0, deps=[s_next])
    pipeline.release(shared.k_ring, at)
    kv_first = _first_key(rows, 0, varied, SPEC)
    s = _modified(s, 0, kv_first, rows, spans, varied, sizes, SPEC)
    if pieces.narrow(SPEC):
        turns.take(GROUP)
    row_max = steady.first_max(s, sizes.scale_log2, SPEC)
    s = steady.weights(row_max, s, sizes.scale_log2)
    if pieces.narrow(SPEC):
        turns.hand_on(GROUP)
    p, shares = pieces.as_weights(s.to(shared.v.dtype), SPEC.v_width), steady.shares(s)
    acc = pieces.zeros(SPEC.v_dim, SPEC.v_width)
    for n in range(1, rows.blocks.hi - rows.blocks.lo):
        last, at = at, pipeline.advance(shared.k_ring, at)
        kv_first = _first_key(rows, n, varied, SPEC)
        if pieces.narrow(SPEC):
            s_next = _start_scores(q, shared, at, SPEC)
            pipeline.wait(shared.v_ring, last)
            s = _modified(warpgroup_mma_wait(0, deps=[s_next]), n, kv_first, rows, spans, varied, sizes, SPEC)
            acc_next = _values_among_exponentials(p, acc, shared, last, SPEC, GROUP)
        else:
            turns.take(GROUP)
            s_next = _start_scores(_anew(q, shared, at, SPEC, GROUP), shared, at, SPEC)
            acc_next = start_values(p, acc, shared, last, SPEC)
            turns.hand_on(GROUP)
            s = _modified(warpgroup_mma_wait(len(acc), deps=[s_next]), n, kv_first, rows, spans, varied, sizes, SPEC)
        s = steady.weights(row_max, s, sizes.scale_log2)
        added = steady.shares(s)
        outgrown = steady.any_past(added, steady.OUTGROWN, GROUP)
        acc = pieces.finish_sums(acc_next, p)
        shares, before = shares + added, shares
        if outgrown:
            old_max = row_max
            if steady.any_past(added, steady.OVERFLOWN, GROUP):
                again = Cursor(pipeline.unhoisted(at.slot, last), at.phase)
                s_next = _start_scores(_anew(q, shared, last, SPEC, GROUP), shared, again, SPEC)
                s = warpgroup_mma_wait(0, deps=[s_next])
                s = _modified(s, n, pipeline.unhoisted(kv_first, last), rows, spans, varied, sizes, SPEC)
                row_max, s = steady.anew(row_max, s, added, sizes.scale_log2)
            row_max, s = steady.lowered(row_max, s)
            rescale = gl.exp2(old_max - row_max)
            acc = pieces.scale_rows(acc, rescale)
            shares = pieces.scale_rows((before,), rescale)[0] + steady.shares(s)
        pipeline.release_both(shared.k_ring, at, shared.v_ring, last)
        p = pieces.as_weights(s.to(shared.v.dtype), SPEC.v_width)
    return steady.settled(row_max, shares), p, acc, at


@gluon.jit
def _values_among_exponentials(
    p: gl.tensor, acc: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """ptxas spreads this product over the exponentials that follow, so the turn ends three quarters through those."""
    QUARTER: gl.constexpr = SPEC.block_kv // 4
    (v,) = pieces.addends(shared.v, at.slot, SPEC.v_dim, SPEC.v_width)
    half, rest = pipeline.halves(p)
    third, fourth = pipeline.halves(rest)
    turns.take(GROUP)
    started = pieces.start_sums(half, (v.slice(0, 2 * QUARTER),), acc)
    started = pieces.start_sums(third, (v.slice(2 * QUARTER, QUARTER),), started)
    turns.hand_on(GROUP)
    return pieces.start_sums(fourth, (v.slice(3 * QUARTER, QUARTER),), started)


@gluon.jit
def rescaling(
    s_next: gl.tensor,
    q: gl.tuple,
    rows: Queries,
    at: Cursor,
    spans: Spans,
    varied: Variation,
    shared: Shared,
    sizes: Sizes,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple[Softmax, gl.tensor, gl.tuple, Cursor]:
    """As `steadily`, where that does not serve: with a new maximum for every block, and no turns."""
    kv_first = _first_key(rows, 0, varied, SPEC)
    if SPEC.dropout:
        streams = streams_of(rows.tile, rows.head, varied)
        words = dropout.draw(rows.first, kv_first, streams, varied.numbers.rate, SPEC.block_kv, False)
    s = warpgroup_mma_wait(0, deps=[s_next])
    pipeline.release(shared.k_ring, at)
    s = _modified(s, 0, kv_first, rows, spans, varied, sizes, SPEC)
    zeros = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, s.type.layout))
    state = Softmax(gl.full_like(zeros, softmax.floor(SPEC)), zeros)
    state, s, _ = softmax.update(state, s, sizes.scale_log2, SPEC.unbounded)
    p = _as_operand(s, words if SPEC.dropout else None, shared.v.dtype, SPEC)
    acc = pieces.zeros(SPEC.v_dim, SPEC.v_width)
    for n in range(1, rows.blocks.hi - rows.blocks.lo):
        last, at = at, pipeline.advance(shared.k_ring, at)
        kv_first = _first_key(rows, n, varied, SPEC)
        s_next = _start_scores(_anew(q, shared, at, SPEC, GROUP), shared, at, SPEC)
        acc_next = start_values(p, acc, shared, last, SPEC)
        if SPEC.dropout:
            words = dropout.draw(rows.first, kv_first, streams, varied.numbers.rate, SPEC.block_kv, False)
        s = warpgroup_mma_wait(len(acc), deps=[s_next])
        pipeline.release(shared.k_ring, at)
        s = _modified(s, n, kv_first, rows, spans, varied, sizes, SPEC)
        state, s, rescale = softmax.update(state, s, sizes.scale_log2, SPEC.unbounded)
        acc = pieces.finish_sums(acc_next, p)
        pipeline.release(shared.v_ring, last)
        p = _as_operand(s, words if SPEC.dropout else None, shared.v.dtype, SPEC)
        acc = pieces.scale_rows(acc, rescale)
    return state, p, acc, at


@gluon.jit
def start_values(p: gl.tensor, acc: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr) -> gl.tuple:
    pipeline.wait(shared.v_ring, at)
    return pieces.start_sums(p, pieces.addends(shared.v, at.slot, SPEC.v_dim, SPEC.v_width), acc)


@gluon.jit
def _start_scores(q: gl.tuple, shared: Shared, at: Cursor, SPEC: gl.constexpr) -> gl.tensor:
    pipeline.wait(shared.k_ring, at)
    k = pieces.down_to(pieces.block(shared.k, at.slot, SPEC.qk_width), SPEC.qk_dim)
    return pieces.start_dots(q, k, pieces.zero_part(SPEC.block_kv), False)


@gluon.jit
def _anew(q: gl.tuple, shared: Shared, moving: Cursor, SPEC: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    """`q`, for a product in a loop. See `pipeline.unhoisted`."""
    if pieces.wide(SPEC) and not holds_queries(SPEC):
        return own_queries(shared, pipeline.unhoisted(0, moving), SPEC, GROUP)
    else:
        return q


@gluon.jit
def _first_key(rows: Queries, step: gl.tensor, varied: Variation, SPEC: gl.constexpr) -> gl.tensor:
    return first_key(rows.tile, rows.head, rows.blocks.lo, rows.blocks.hi, step, varied, SPEC)


@gluon.jit
def _as_operand(p: gl.tensor, words: gl.tuple, DTYPE: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    if SPEC.dropout:
        p = pipeline.narrow(p, DTYPE)
        p = dropout.where_kept(p, gl.zeros_like(p), words, False)
    return pieces.as_weights(p.to(DTYPE), SPEC.v_width)


@gluon.jit
def _modified(
    s: gl.tensor,
    step: gl.tensor,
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
    rank = _rank(rows.blocks.lo, rows.blocks.hi, step, SPEC)
    if (rank < rows.blocks.full_lo) | (rank >= rows.blocks.full_hi):
        first = rows.bounds[0] if SPEC.left or spans.first is not None else None
        seen = positions.between(first, rows.bounds[1], kv_first, SPEC.block_kv)
        if spans.valid is not None:
            seen &= scores.is_valid(site.kv_idx, rows.tile, spans)
        s = gl.where(variation.allowed(seen, site, varied, SPEC), s, float("-inf"))
    return s
