"""SwiGLU with gradients. The kernels keep gate and up, and not the activation between them."""

from typing import Any

import torch
from torch import Tensor

from warpwave.layers import launching, operands
from warpwave.layers.first_order import first_order
from warpwave.layers.operands import tidied
from warpwave.layers.swiglu import execute, reference


def swiglu(gate: Tensor, up: Tensor | None = None, gelu: bool = False, backend: str | None = None) -> Tensor:
    """`silu(gate) * up`, or with GELU's tanh form. With no `up`, the two are the halves of `gate`'s last axis."""
    if up is None:
        execute.check(gate)
    else:
        operands.check_floats("gate", gate)
        if (up.shape, up.dtype, up.device) != (gate.shape, gate.dtype, gate.device):
            raise ValueError(f"up is {operands.described(up)}, but gate is {operands.described(gate)}")
    if not launching.uses_kernels(gate, backend):
        return reference.swiglu(gate, up, gelu)
    return _Gated.apply(gate, up, gelu)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, gelu: bool) -> Tensor:
        from warpwave.layers.swiglu import portable  # This needs Triton.

        width = gate.shape[-1] // 2 if up is None else gate.shape[-1]
        ctx.save_for_backward(gate, up)
        ctx.sizes = gate.numel() // gate.shape[-1], width, gelu
        out = gate.new_empty(*gate.shape[:-1], width)
        launching.launch(portable.launch, ctx.sizes, tidied(gate), up if up is None else tidied(up), out)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from warpwave.layers.swiglu import portable

        inputs = [x if x is None else tidied(x) for x in ctx.saved_tensors]
        results = [x if x is None else x.new_empty(x.shape) for x in inputs]
        launching.launch(portable.backward_launch, ctx.sizes, tidied(grad), *inputs, *results)
        return *results, None
