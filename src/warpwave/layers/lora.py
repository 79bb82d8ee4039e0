"""A linear layer with LoRA's update folded into its product.

The update is written where the result will be, and BLAS adds the base product to it as it stores each tile. The
gradient of x is made the same way. Only x is kept, in its own dtype, with its product with A.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.layers.autocast import followed, without_autocast
from warpwave.layers.blas import summing_in_float32
from warpwave.layers.first_order import first_order
from warpwave.layers.operands import check_floats, described


class Frozen(NamedTuple):
    """A weight that is no plain tensor. `add(out, x, transposed)` adds `x @ W.T` to `out`, or `x @ W`."""

    add: Callable[[Tensor, Tensor, bool], object]
    outputs: int


class Adapter(NamedTuple):
    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float
    dropout: float = 0.0


def linear(
    x: Tensor, weight: Tensor | Frozen, bias: Tensor | None, adapter: Adapter | None, values: bool = True
) -> Tensor:
    """`x @ W.T + bias + scale * dropout(x) @ a.T @ b.T`, in x's dtype or autocast's, which the adapter is rounded to.

    Without `values` the result is uninitialised, and good only for taking gradients through.
    """
    x = followed(x)
    weight = followed(weight) if isinstance(weight, Tensor) else weight
    _check(x, weight, bias, adapter)
    bias = bias if bias is None else bias.to(x.dtype)
    dropped, a, b, scale = None, None, None, 0.0
    if adapter is not None:
        dropped = torch.nn.functional.dropout(x, adapter.dropout) if adapter.dropout else None
        a, b, scale = adapter.a.to(x.dtype), adapter.b.to(x.dtype), adapter.scale
    with without_autocast(x.device):
        low = None if a is None else _rows(x if dropped is None else dropped).detach() @ a.detach().T
        # The values come after the graph, so a checkpoint that is recomputing stops short of its last product.
        out = _Linear.apply(x, dropped, weight, bias, a, b, low, scale)
        if values:
            with torch.no_grad():
                _fill(_rows(out.data), low, b, scale, bias)
                _add(_rows(out.data), _rows(x), weight, False)
    return out


def _check(x: Tensor, weight: Tensor | Frozen, bias: Tensor | None, adapter: Adapter | None) -> None:
    check_floats("x", x)
    inputs, outputs = x.shape[-1], weight.outputs if isinstance(weight, Frozen) else len(weight)
    if isinstance(weight, Tensor) and (weight.shape[1:], weight.dtype, weight.device) != ((inputs,), x.dtype, x.device):
        raise ValueError(f"the weight is {described(weight)}, but x is {described(x)}")
    parts: list[tuple[str, Tensor | None, tuple[int, ...]]] = [("the bias", bias, (outputs,))]
    if adapter is not None:
        rank = len(adapter.a)
        parts += [("the adapter's a", adapter.a, (rank, inputs)), ("the adapter's b", adapter.b, (outputs, rank))]
    for name, part, shape in parts:
        if part is not None and (part.shape, part.device) != (shape, x.device):
            raise ValueError(f"{name} is {described(part)}; it must be {shape} on {x.device}")


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _fill(out: Tensor, low: Tensor | None, b: Tensor | None, scale: float, bias: Tensor | None) -> None:
    if low is None or b is None:
        out[:] = 0 if bias is None else bias
    elif bias is None:
        out.addmm_(low, b.T, beta=0, alpha=scale)
    else:
        torch.addmm(bias, low, b.T, alpha=scale, out=out)


def _add(out: Tensor, x: Tensor, weight: Tensor | Frozen, transposed: bool) -> None:
    if isinstance(weight, Frozen):
        weight.add(out, x, transposed)
    else:
        out.addmm_(x, weight if transposed else weight.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, dropped, weight, _, a, b, low, ctx.scale = inputs
        _, _, trains_weight, _, trains_a, *_ = ctx.needs_input_grad
        ctx.frozen, ctx.shape = weight if isinstance(weight, Frozen) else None, x.shape
        ctx.dropped, read = dropped is not None, x if dropped is None else dropped
        kept = x if trains_weight else None, read if trains_a else None, None if ctx.frozen else weight
        ctx.save_for_backward(*kept, a, b, low)
        return x.new_empty(*x.shape[:-1], weight.outputs if ctx.frozen else len(weight))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, read, weight, a, b, low = ctx.saved_tensors
        wants_x, _, wants_weight, wants_bias, wants_a, wants_b, *_ = ctx.needs_input_grad
        grad, dx, ddropped = _rows(grad).contiguous(), None, None
        with summing_in_float32(grad):
            dlow = None if a is None else _product(grad, b, ctx.scale)
            da = dlow.T @ _rows(read) if wants_a and dlow is not None else None
            db = _product(grad.T, low, ctx.scale) if wants_b else None
            dweight = grad.T @ _rows(x) if wants_weight else None
            dbias = grad.sum(0, dtype=torch.float32) if wants_bias else None
            if wants_x:
                through = None if dlow is None else (dlow @ a).view(ctx.shape)
                dx, ddropped = (None, through) if ctx.dropped else (through, None)
                dx = grad.new_zeros(ctx.shape) if dx is None else dx
                _add(_rows(dx), grad, ctx.frozen or weight, True)
        return dx, ddropped, dweight, dbias, da, db, None, None


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded, and with no pass of its own."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
