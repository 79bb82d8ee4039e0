"""The two passes around the backward kernel, in plain Triton. Both are bound by memory."""

import triton
import triton.language as tl

from warpwave.attn.operands import Divisor
from warpwave.attn.tiles import memory, schedule


@triton.jit(do_not_specialize_on_alignment=["lse", "dlse"])
def hopper_begin_backward(
    outs: tl.tensor,
    douts: tl.tensor,
    dq_sum: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    statistics: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    heads: Divisor,
    tiles: Divisor,
    SPEC: tl.constexpr,
) -> None:
    """Leave each query's statistics, and zero its dq. Padding gets the same; nothing reads its statistics."""
    rest, head = schedule.divide(tl.program_id(0), heads)
    batch, index = schedule.divide(rest, tiles)
    first, start = index * SPEC.block_q, index * 0
    out_rows = memory.rows_at(outs, strides[0], batch, head, start, rows, SPEC)
    dout_rows = memory.rows_at(douts, strides[1], batch, head, start, rows, SPEC)
    dq_rows = memory.rows_at(dq_sum, strides[2], batch, head, start, rows, SPEC)
    out = memory.load(out_rows, first, SPEC.block_q, SPEC.v_dim, SPEC.v_width)
    dout = memory.load(dout_rows, first, SPEC.block_q, SPEC.v_dim, SPEC.v_width)
    q_idx = first + tl.arange(0, SPEC.block_q)
    row = (batch.to(tl.int64) * heads.value + head) * rows + q_idx
    memory.save_statistics(
        statistics, out, dout, lse, dlse, row, q_idx < rows, out.dtype == tl.float16 and SPEC.score is None
    )
    memory.store(dq_rows, first, tl.zeros([SPEC.block_q, SPEC.qk_width], tl.float32), SPEC.qk_dim)


@triton.jit
def hopper_finish_backward(
    dq_sum: tl.tensor, dq: tl.tensor, eights: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Scale and narrow dq, which has `8 * eights` elements. The end goes first: it is still in the L2."""
    at = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < eights.to(tl.int64) * 8
    tl.store(dq + at, (tl.load(dq_sum + at, mask=inside) * scale).to(dq.dtype.element_ty), mask=inside)
