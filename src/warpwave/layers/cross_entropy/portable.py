"""The kernel of cross-entropy, for every GPU. A program reads one row twice: for its sum, then for its gradient."""

import dataclasses

import triton
import triton.language as tl

from warpwave.layers.cross_entropy.problem import Squash
from warpwave.layers.tanh import tanh
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

_COLUMNS = tl.constexpr(4096)
_LOWEST = tl.constexpr(-3.0e38)  # Finite, so that a run of logits at -inf gives no NaN.


@dataclasses.dataclass(frozen=True)
class Spec:
    unit: int  # that the width counts in
    capped: bool


def launch(rows: int, width: int, ignored: int, squash: Squash, target: Target) -> Launch:
    spec = Spec(1 if width % 8 else 8, squash.cap is not None)
    operands = width // spec.unit, ignored, float(squash.scale), float(1 if squash.cap is None else squash.cap)
    return Launch(cross_entropy, rows, operands, spec, {"num_warps": 256 // target.wave_size})


@triton.jit
def _squashed(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and their slopes."""
    scores, slope = logits.to(tl.float32) * scale, scale
    if SPEC.capped:
        unit = tanh(scores)
        scores, slope = unit * cap, (1 - unit * unit) * (scale * cap)
    return scores, slope


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    weight: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    units: tl.tensor,
    ignored: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """`weight` and `grad` are None together. A label that is neither ignored nor a column makes its row NaN."""
    width, lanes = units * SPEC.unit, tl.arange(0, _COLUMNS)
    start = tl.program_id(0).to(tl.int64) * width
    label = tl.load(labels + tl.program_id(0))
    used, known = label != ignored, (label >= 0) & (label < width)
    top, total = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, width, _COLUMNS):
        real = first + lanes < width
        scores, _ = _squashed(tl.load(logits + start + first + lanes, mask=real & used, other=0.0), scale, cap, SPEC)
        scores = tl.where(real, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 0))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(scores - higher), 0)
    total = tl.where(known, total, float("nan"))
    right, _ = _squashed(tl.load(logits + start + label, mask=known, other=0.0), scale, cap, SPEC)
    tl.store(losses + tl.program_id(0), tl.where(used, top - right + tl.log(total), 0.0))
    if grad is not None:
        factor, inverse, column = tl.load(weight), 1 / total, label.to(tl.int32)
        for first in range(0, width, _COLUMNS):
            real = first + lanes < width
            again = tl.load(logits + start + first + lanes, mask=real & used, other=0.0)
            scores, slope = _squashed(again, scale, cap, SPEC)
            chance = tl.exp(tl.where(real, scores - top, 0.0)) * inverse
            result = tl.where(used, tl.where(first + lanes == column, chance - 1, chance) * slope * factor, 0.0)
            tl.store(grad + start + first + lanes, result.to(grad.dtype.element_ty), mask=real)
