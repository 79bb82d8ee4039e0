"""RMSNorm with gradients. It keeps only its input, in that input's dtype."""

from typing import Any

import torch
from torch import Tensor

from warpwave.layers import launching
from warpwave.layers.first_order import first_order
from warpwave.layers.operands import tidied
from warpwave.layers.rms_norm import execute, reference
from warpwave.runtime import queues

_SUMS_A_UNIT = 4


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """x over its root mean square along the last axis, times `offset + weight`, in `dtype` or else in x's."""
    execute.check(x, weight)
    return _Norm.apply(x, weight, eps, offset, dtype or x.dtype, launching.uses_kernels(x, backend))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.constants = eps, offset, fused
        if not fused:
            return reference.normed(x, weight.float() + offset, eps).to(dtype)
        from warpwave.layers.rms_norm import portable  # This needs Triton.

        out, sizes = x.new_empty(x.shape, dtype=dtype), (x.numel() // len(weight), len(weight), eps, offset)
        launching.launch(portable.training_launch, sizes, tidied(x), None, tidied(weight), out, None)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (eps, offset, fused) = ctx.saved_tensors, ctx.constants
        if not fused:
            return *reference.gradients(grad, x, weight.float() + offset, eps), None, None, None, None
        from warpwave.layers.rms_norm import portable

        rows, width, dx = x.numel() // len(weight), len(weight), x.new_empty(x.shape)
        count = min(rows, _SUMS_A_UNIT * queues.queue_of(x.device).target.units) if ctx.needs_input_grad[1] else None
        sums = None if count is None else x.new_empty(count, width, dtype=torch.float32)
        sizes = rows, width, eps, offset, count
        launching.launch(portable.backward_launch, sizes, tidied(grad), tidied(x), tidied(weight), dx, sums)
        return dx, None if sums is None else sums.sum(0), None, None, None, None
