"""The forward pass."""

import triton
import triton.language as tl

from warpwave.attn.operands import Order, Sizes
from warpwave.attn.tiles import memory, ranges, schedule, scores, sequence, softmax
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.softmax import Softmax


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
    strides: tl.tuple,
    span_strides: tl.tuple,
    sizes: Sizes,
    order: Order,
    SPEC: tl.constexpr,
) -> None:
    """Attend one tile of queries to every key it can see."""
    tile, head, kv_head = schedule.locate(tl.program_id(0), table, order, sizes, SPEC.block_q, False)
    if tile.q_len == 0:
        return
    spans = Spans(first, end, valid, span_strides)
    blocks = ranges.key_blocks(tile, tile.first, SPEC.block_q, sizes, SPEC)
    k_rows = memory.key_rows(keys, strides[1], tile, kv_head, SPEC)
    v_rows = memory.key_rows(values, strides[2], tile, kv_head, SPEC)
    q_rows = memory.query_rows(queries, strides[0], tile, head, SPEC)
    q = memory.load(q_rows, tile.first, SPEC.block_q, SPEC.qk_dim, SPEC.qk_width)
    q_idx = tile.first + tl.arange(0, SPEC.block_q)
    state = Softmax(tl.full([SPEC.block_q], softmax.FLOOR, tl.float32), tl.zeros([SPEC.block_q], tl.float32))
    acc = tl.zeros([SPEC.block_q, SPEC.v_width], tl.float32)

    for EDGE in tl.static_range(2):  # Blocks that are wholly visible pay for no mask.
        if EDGE:
            kv_first, kv_end = scores.bounds(q_idx[:, None], tile, spans, sizes, SPEC)
        for n in range(ranges.count(blocks, EDGE)):
            at = ranges.nth(blocks, n, EDGE) * SPEC.block_kv
            k = memory.load(k_rows, at, SPEC.block_kv, SPEC.qk_dim, SPEC.qk_width, EDGE)
            s = tl.dot(q, k.T, input_precision="ieee")
            if EDGE:
                kv_idx = at + tl.arange(0, SPEC.block_kv)[None, :]
                s = tl.where(scores.visible(kv_first, kv_end, kv_idx, tile, spans, SPEC), s, float("-inf"))
            state, p, rescale = softmax.update(state, s, sizes.scale_log2)
            v = memory.load(v_rows, at, SPEC.block_kv, SPEC.v_dim, SPEC.v_width, EDGE)
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    norm, row_lse = softmax.finish(state)
    memory.store(memory.query_rows(out, strides[3], tile, head, SPEC), tile.first, acc * norm[:, None], SPEC.v_dim)
    wanted = q_idx < sequence.unless_null(lse, tile.q_len)
    tl.store(lse + sequence.statistics_offset(tile, head, sizes) + q_idx, row_lse, mask=wanted)
