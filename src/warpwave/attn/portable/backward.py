"""The backward pass, with no atomics of its own: one kernel for dq and the statistics, then one for dk and dv."""

import triton
import triton.language as tl

from warpwave.attn.operands import Order, Sizes
from warpwave.attn.portable.loops import lean, stages
from warpwave.attn.tiles import dropout, lists, memory, products, ranges, schedule, scores, sequence, softmax, variation
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.variation import Extras, Numbers, Variation


@triton.jit(do_not_specialize_on_alignment=["lse", "dlse", "first", "end", "valid"])
def portable_dq(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    douts: tl.tensor,
    outs: tl.tensor,
    dqs: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    valid: tl.tensor,
    extras: Extras,
    strides: tl.tuple,
    span_strides: tl.tuple,
    numbers: Numbers,
    sizes: Sizes,
    order: Order,
    SPEC: tl.constexpr,
) -> None:
    """dq for one tile of queries, and its share of the gradients of the extras."""
    tile, head, kv_head = schedule.locate(tl.program_id(0), table, order, sizes, SPEC.block_q, False)
    if tile.q_len == 0:
        return
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    blocks = lists.ranks(ranges.key_blocks(tile, tile.first, SPEC.block_q, sizes, SPEC), tile, head, varied, SPEC)
    k_rows = memory.key_rows(keys, strides[1], tile, kv_head, SPEC)
    v_rows = memory.key_rows(values, strides[2], tile, kv_head, SPEC)
    q_rows = memory.query_rows(queries, strides[0], tile, head, SPEC)
    dout_rows = memory.query_rows(douts, strides[3], tile, head, SPEC)
    out_rows = memory.query_rows(outs, strides[4], tile, head, SPEC)
    q = memory.load(q_rows, tile.first, SPEC.block_q, SPEC.qk_dim, SPEC.qk_width)
    dout = memory.load(dout_rows, tile.first, SPEC.block_q, SPEC.v_dim, SPEC.v_width)
    out = memory.load(out_rows, tile.first, SPEC.block_q, SPEC.v_dim, SPEC.v_width)
    q_idx = tile.first + tl.arange(0, SPEC.block_q)
    row = sequence.statistics_offset(tile, head, sizes) + q_idx
    lse_log2, delta = memory.save_statistics(statistics, out, dout, lse, dlse, row, q_idx < tile.q_len)
    dq = tl.zeros([SPEC.block_q, SPEC.qk_width], tl.float32)
    if SPEC.dropout:
        streams = dropout.streams_of(tile, head, varied)

    for EDGE in tl.static_range(2):
        if EDGE:
            kv_first, kv_end = scores.bounds(q_idx[:, None], tile, spans, sizes, SPEC)
        upcoming = lists.nth(blocks, 0, tile, head, varied, EDGE, SPEC)
        for n in tl.range(ranges.count(blocks, EDGE), num_stages=stages(SPEC, EDGE), disable_licm=lean(SPEC, EDGE)):
            at = (ranges.nth(blocks, n, EDGE) if SPEC.mask is None else upcoming) * SPEC.block_kv
            upcoming = lists.nth(blocks, n + 1, tile, head, varied, EDGE, SPEC)
            site = variation.site_of(tile, head, q_idx[:, None], at + tl.arange(0, SPEC.block_kv)[None, :])
            if SPEC.chunk:
                s, dp = _in_chunks(
                    q_rows, dout_rows, tile.first, SPEC.block_q, k_rows, v_rows, at, SPEC.block_kv, SPEC, EDGE
                )
            else:
                k, _v, s, dp = _products(q, dout, k_rows, v_rows, at, SPEC.block_kv, SPEC, EDGE)
            p, sloped = variation.weights(s, lse_log2[:, None], site, varied, sizes, q.dtype, SPEC)
            if EDGE:
                seen = scores.visible(kv_first, kv_end, site.kv_idx, tile, spans, SPEC)
                seen = variation.allowed(seen, site, varied, SPEC)
                p, sloped = tl.where(seen, p, 0.0), tl.where(seen, sloped, 0.0)
            if SPEC.dropout:
                kept = dropout.kept(tile.first, at, streams, numbers.rate, SPEC, False)
                dp = tl.where(kept, variation.rescaled(dp, varied, SPEC), 0.0)
            if SPEC.scatter is not None:
                variation.scatter(s, softmax.score_gradient(p, dp, delta[:, None]), site, varied, sizes, SPEC)
            ds = products.narrowed(softmax.score_gradient(sloped, dp, delta[:, None]), q.dtype, SPEC)
            if SPEC.twice:
                k = memory.load(k_rows, at, SPEC.block_kv, SPEC.qk_dim, SPEC.qk_width, EDGE, AGAIN=True)
            dq = products.dot(ds, k, dq, SPEC)

    memory.store(memory.query_rows(dqs, strides[5], tile, head, SPEC), tile.first, dq * sizes.scale, SPEC.qk_dim)


@triton.jit(do_not_specialize_on_alignment=["first", "end", "valid"])
def portable_dkdv(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    douts: tl.tensor,
    dks: tl.tensor,
    dvs: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    valid: tl.tensor,
    extras: Extras,
    strides: tl.tuple,
    span_strides: tl.tuple,
    numbers: Numbers,
    sizes: Sizes,
    order: Order,
    SPEC: tl.constexpr,
) -> None:
    """dk and dv for one tile of keys, summed over its query heads. Either may be None, and then costs nothing.

    Scores are transposed: keys by queries.
    """
    tile, head, kv_head = schedule.locate(tl.program_id(0), table, order, sizes, SPEC.block_kv, True)
    if tile.kv_len == 0:
        return
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    reach = ranges.query_blocks(tile, sizes, SPEC)
    k_rows = memory.key_rows(keys, strides[1], tile, kv_head, SPEC)
    v_rows = memory.key_rows(values, strides[2], tile, kv_head, SPEC)
    k = memory.load(k_rows, tile.first, SPEC.block_kv, SPEC.qk_dim, SPEC.qk_width)
    v = memory.load(v_rows, tile.first, SPEC.block_kv, SPEC.v_dim, SPEC.v_width)
    kv_idx = tile.first + tl.arange(0, SPEC.block_kv)[:, None]
    dk = tl.zeros([SPEC.block_kv, SPEC.qk_width], tl.float32)
    dv = tl.zeros([SPEC.block_kv, SPEC.v_width], tl.float32)

    for EDGE in tl.static_range(2):
        for member in tl.range(order.share, disable_licm=lean(SPEC, True)):
            q_head = head * order.share + member
            q_rows = memory.query_rows(queries, strides[0], tile, q_head, SPEC)
            dout_rows = memory.query_rows(douts, strides[3], tile, q_head, SPEC)
            pairs = statistics + 2 * sequence.statistics_offset(tile, q_head, sizes)
            blocks = lists.ranks(reach, tile, q_head, varied, SPEC)
            if SPEC.dropout:
                streams = dropout.streams_of(tile, q_head, varied)
            upcoming = lists.nth(blocks, 0, tile, q_head, varied, EDGE, SPEC)
            for n in tl.range(ranges.count(blocks, EDGE), num_stages=stages(SPEC, EDGE), disable_licm=lean(SPEC, EDGE)):
                at = (ranges.nth(blocks, n, EDGE) if SPEC.mask is None else upcoming) * SPEC.block_q
                upcoming = lists.nth(blocks, n + 1, tile, q_head, varied, EDGE, SPEC)
                site = variation.site_of(tile, q_head, (at + tl.arange(0, SPEC.block_q))[None, :], kv_idx)
                lse_log2, delta = memory.load_statistics(pairs, at, tile.q_len, SPEC, EDGE)
                if SPEC.chunk:
                    s, dp = _in_chunks(
                        k_rows,
                        v_rows,
                        tile.first,
                        SPEC.block_kv,
                        q_rows,
                        dout_rows,
                        at,
                        SPEC.block_q,
                        SPEC,
                        EDGE,
                        dks is not None,
                    )
                else:
                    q, dout, s, dp = _products(k, v, q_rows, dout_rows, at, SPEC.block_q, SPEC, EDGE, dks is not None)
                p, sloped = variation.weights(s, lse_log2[None, :], site, varied, sizes, k.dtype, SPEC)
                if EDGE:
                    seen = variation.seen_from_keys(site, spans, varied, sizes, SPEC)
                    p, sloped = tl.where(seen, p, 0.0), tl.where(seen, sloped, 0.0)
                if SPEC.dropout:
                    kept = dropout.kept(at, tile.first, streams, numbers.rate, SPEC, True)
                    p, dp = tl.where(kept, p, 0.0), tl.where(kept, variation.rescaled(dp, varied, SPEC), 0.0)
                if dvs is not None:
                    if SPEC.twice:
                        dout = memory.load(dout_rows, at, SPEC.block_q, SPEC.v_dim, SPEC.v_width, EDGE, AGAIN=True)
                    dv = products.dot(products.narrowed(p, k.dtype, SPEC), dout, dv, SPEC)
                if dks is not None:
                    ds = softmax.score_gradient(sloped, dp, delta[None, :])
                    if SPEC.twice:
                        q = memory.load(q_rows, at, SPEC.block_q, SPEC.qk_dim, SPEC.qk_width, EDGE, AGAIN=True)
                    dk = products.dot(products.narrowed(ds, k.dtype, SPEC), q, dk, SPEC)

    if dks is not None:
        memory.store(memory.key_rows(dks, strides[4], tile, head, SPEC), tile.first, dk * sizes.scale, SPEC.qk_dim)
    if dvs is not None:
        dv = variation.rescaled(dv, varied, SPEC)
        memory.store(memory.key_rows(dvs, strides[5], tile, head, SPEC), tile.first, dv, SPEC.v_dim)


@triton.jit
def _products(
    own_qk: tl.tensor,
    own_v: tl.tensor,
    qk_rows: memory.Rows,
    v_rows: memory.Rows,
    at: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    EDGE: tl.constexpr,
    BOTH: tl.constexpr = True,
) -> tl.tuple:
    """A block of the other side, k and v or q and dout, and then the scores and the gradient of the weights.

    Unless `BOTH`, the last is not wanted, and is anything of its shape.
    """
    if own_v.dtype == tl.float32 and SPEC.qk_width + SPEC.v_width > 512:  # Four such tiles would overflow 99 KiB.
        v = memory.load(v_rows, at, ROWS, SPEC.v_dim, SPEC.v_width, EDGE)
        dp = tl.dot(own_v, v.T, input_precision="ieee")
        qk = memory.load(qk_rows, at, ROWS, SPEC.qk_dim, SPEC.qk_width, EDGE)
        return qk, v, tl.dot(own_qk, qk.T, input_precision="ieee"), dp
    else:
        qk = memory.load(qk_rows, at, ROWS, SPEC.qk_dim, SPEC.qk_width, EDGE)
        v = memory.load(v_rows, at, ROWS, SPEC.v_dim, SPEC.v_width, EDGE)
        s = products.dot(own_qk, qk.T, None, SPEC)
        return qk, v, s, products.dot(own_v, v.T, None, SPEC) if BOTH else s


@triton.jit
def _in_chunks(
    own_qk: memory.Rows,
    own_v: memory.Rows,
    first: tl.tensor,
    OWN: tl.constexpr,
    qk_rows: memory.Rows,
    v_rows: memory.Rows,
    at: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    EDGE: tl.constexpr,
    BOTH: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """The two products of `_products`, with no tile held whole."""
    s = products.in_chunks(own_qk, first, OWN, qk_rows, at, ROWS, SPEC.qk_dim, SPEC, EDGE)
    return s, products.in_chunks(own_v, first, OWN, v_rows, at, ROWS, SPEC.v_dim, SPEC, EDGE) if BOTH else s
