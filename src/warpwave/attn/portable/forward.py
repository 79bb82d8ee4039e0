"""The forward pass."""

import triton
import triton.language as tl

from warpwave.attn.operands import Order, Sizes
from warpwave.attn.portable.loops import lean, stages
from warpwave.attn.tiles import dropout, lists, memory, products, ranges, schedule, scores, sequence, softmax, variation
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.softmax import Softmax
from warpwave.attn.tiles.variation import Extras, Numbers, Variation


@triton.jit(do_not_specialize_on_alignment=["first", "end", "valid"])
def portable_forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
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
    """Attend one tile of queries to every key it can see."""
    tile, head, kv_head = schedule.locate(tl.program_id(0), table, order, sizes, SPEC.block_q, False)
    if tile.q_len == 0:
        return
    spans, varied = Spans(first, end, valid, span_strides), Variation(extras, numbers)
    blocks = lists.ranks(ranges.key_blocks(tile, tile.first, SPEC.block_q, sizes, SPEC), tile, head, varied, SPEC)
    k_rows = memory.key_rows(keys, strides[1], tile, kv_head, SPEC)
    v_rows = memory.key_rows(values, strides[2], tile, kv_head, SPEC)
    q_rows = memory.query_rows(queries, strides[0], tile, head, SPEC)
    q = memory.load(q_rows, tile.first, SPEC.block_q, SPEC.qk_dim, SPEC.qk_width)
    q_idx = tile.first + tl.arange(0, SPEC.block_q)
    state = Softmax(tl.full([SPEC.block_q], softmax.floor(SPEC), tl.float32), tl.zeros([SPEC.block_q], tl.float32))
    acc = tl.zeros([SPEC.block_q, SPEC.v_width], tl.float32)
    if SPEC.dropout:
        streams = dropout.streams_of(tile, head, varied)

    for EDGE in tl.static_range(2):  # Blocks that are wholly visible pay for no mask.
        if EDGE:
            kv_first, kv_end = scores.bounds(q_idx[:, None], tile, spans, sizes, SPEC)
        upcoming = lists.nth(blocks, 0, tile, head, varied, EDGE, SPEC)
        for n in tl.range(ranges.count(blocks, EDGE), num_stages=stages(SPEC, EDGE), disable_licm=lean(SPEC, EDGE)):
            at = (ranges.nth(blocks, n, EDGE) if SPEC.mask is None else upcoming) * SPEC.block_kv
            upcoming = lists.nth(blocks, n + 1, tile, head, varied, EDGE, SPEC)
            site = variation.site_of(tile, head, q_idx[:, None], at + tl.arange(0, SPEC.block_kv)[None, :])
            # What a mod loads comes before the product where it can. Otherwise Triton runs the softmax in that layout.
            if SPEC.additive and SPEC.scaled:
                zeros = tl.zeros([SPEC.block_q, SPEC.block_kv], tl.float32)
                term, _slope = variation.modified(zeros, site, varied, sizes, SPEC)
            if EDGE:
                seen = scores.visible(kv_first, kv_end, site.kv_idx, tile, spans, SPEC)
                seen = variation.allowed(seen, site, varied, SPEC)
            if SPEC.chunk:
                s = products.in_chunks(
                    q_rows, tile.first, SPEC.block_q, k_rows, at, SPEC.block_kv, SPEC.qk_dim, SPEC, EDGE
                )
            else:
                k = memory.load(k_rows, at, SPEC.block_kv, SPEC.qk_dim, SPEC.qk_width, EDGE)
                s = products.dot(q, k.T, None, SPEC)
            if SPEC.additive and SPEC.scaled:
                s = s * sizes.scale + term
            else:
                s, _slope = variation.modified(s, site, varied, sizes, SPEC)
            if EDGE:
                s = tl.where(seen, s, float("-inf"))
            state, p, rescale = softmax.update(state, s, sizes.scale_log2, SPEC.unbounded)
            if SPEC.dropout:
                p = tl.where(dropout.kept(tile.first, at, streams, numbers.rate, SPEC, False), p, 0.0)
            v = memory.load(v_rows, at, SPEC.block_kv, SPEC.v_dim, SPEC.v_width, EDGE)
            acc = products.dot(products.narrowed(p, v.dtype, SPEC), v, acc * rescale[:, None], SPEC)

    norm, row_lse = variation.finish(state, head, varied, SPEC)
    memory.store(memory.query_rows(out, strides[3], tile, head, SPEC), tile.first, acc * norm[:, None], SPEC.v_dim)
    wanted = q_idx < sequence.unless_null(lse, tile.q_len)
    tl.store(lse + sequence.statistics_offset(tile, head, sizes) + q_idx, row_lse, mask=wanted)
