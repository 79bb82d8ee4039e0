"""The running softmax and its gradient. Log2 units stay inside this file."""

from typing import NamedTuple

import triton
import triton.language as tl

_LN2 = tl.constexpr(0.6931471805599453)
_LOG2E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def floor(SPEC: tl.constexpr) -> float:
    """Where a row's maximum starts. Being finite, it spares rows that have met no key from -inf minus -inf.

    Under a slope, far keys may score so low that the fused exponent's rounding would overflow float16. They weigh 0.
    """
    return -2.6e8 if SPEC.additive and not SPEC.scaled else -1e30


class Softmax(NamedTuple):
    row_max: tl.tensor  # scaled, and unless scores are `UNBOUNDED` in log2 units; starts at `floor`
    row_sum: tl.tensor  # starts at 0


@triton.jit
def update(
    state: Softmax, s: tl.tensor, scale_log2: tl.tensor, UNBOUNDED: tl.constexpr
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Fold a tile of scores, -inf where masked, into the running softmax of its rows.

    Returns the new state, the unnormalised weights, and the factor for each row of the output so far.
    `UNBOUNDED` scores are scaled already, and a whole tile of them may be something like -1e9.
    """
    if UNBOUNDED:
        row_max = tl.maximum(state.row_max, tl.max(s, axis=1))
        p = tl.exp2((s - row_max[:, None]) * _LOG2E)
        rescale = tl.exp2((state.row_max - row_max) * _LOG2E)
    else:
        row_max = tl.maximum(state.row_max, tl.max(s, axis=1) * scale_log2)
        # One fused multiply-add a score. It rounds unlike the maximum, which is harmless for scaled scores up to 1e8.
        p = tl.exp2(s * scale_log2 - row_max[:, None])
        rescale = tl.exp2(state.row_max - row_max)
    return Softmax(row_max, state.row_sum * rescale + tl.sum(p, axis=1)), p, rescale


@triton.jit
def merge(state: Softmax, pieces: Softmax, UNBOUNDED: tl.constexpr) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """As `update`, for one row and a vector of its states over other keys. The weights are those of their outputs."""
    row_max = tl.maximum(state.row_max, tl.max(pieces.row_max, axis=0))
    weights = tl.exp2((pieces.row_max - row_max) * (_LOG2E if UNBOUNDED else 1.0))
    rescale = tl.exp2((state.row_max - row_max) * (_LOG2E if UNBOUNDED else 1.0))
    return Softmax(row_max, state.row_sum * rescale + tl.sum(weights * pieces.row_sum, axis=0)), weights, rescale


@triton.jit
def finish(state: Softmax, UNBOUNDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises each row of the output, and the LSE. A row that saw nothing gets 0 and -inf."""
    log2_sum = tl.log2(state.row_sum)
    lse = state.row_max + log2_sum * _LN2 if UNBOUNDED else (state.row_max + log2_sum) * _LN2
    return tl.where(state.row_sum == 0, 0.0, 1 / state.row_sum), lse


@triton.jit
def with_sink(norm: tl.tensor, lse: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The results of `finish`, had each row had one more score."""
    lesser = tl.where(lse == float("-inf"), 0.0, tl.exp(-tl.abs(lse - sink)))
    return norm * tl.where(lse < sink, lesser, 1.0) / (1 + lesser), tl.maximum(lse, sink) + tl.log(1 + lesser)


@triton.jit
def statistics(out: tl.tensor, dout: tl.tensor, lse: tl.tensor, dlse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two numbers a query needs in the backward, for `weights` and `score_gradient`; zeros if it saw nothing."""
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), axis=1) - dlse
    blind = lse == float("-inf")
    return tl.where(blind, 0.0, lse * _LOG2E), tl.where(blind, 0.0, delta)


@triton.jit
def raised(lse_log2: tl.tensor) -> tl.tensor:
    """Rounding may cost the statistic 2**-22 of itself. Raised by what that has over 4, it keeps weights finite."""
    return lse_log2 + tl.maximum(tl.abs(lse_log2) * 2.0**-22 - 4, 0.0)


@triton.jit
def weights(
    s: tl.tensor,
    lse_log2: tl.tensor,
    scale_log2: tl.tensor,
    DTYPE: tl.constexpr,
    UNBOUNDED: tl.constexpr,
    RAISED: tl.constexpr = False,
) -> tl.tensor:
    """The softmax again, from scores and a broadcast statistic. Masking is the caller's."""
    exponent = s * scale_log2 - lse_log2
    if UNBOUNDED or (tl.bfloat16 != DTYPE and not RAISED):
        # With scores near 1e8, rounding can leave this above 20. bfloat16 has the range, and saves the instruction.
        exponent = tl.minimum(exponent, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.exp2(exponent)


@triton.jit
def score_gradient(p: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """With respect to the scaled scores."""
    return p * (dp - delta)
