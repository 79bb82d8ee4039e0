"""The product as PyTorch sees it: one `torch.library` op, its fake kernel, autograd and vmap.

The gradient of the op is the same op transposed, so nothing is saved but the packed weights.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from warpwave.layers import eager
from warpwave.layers.mapping import one_at_a_time
from warpwave.quant import execute
from warpwave.quant.packed import Packed
from warpwave.quant.problem import Packing

_SCHEMA = (
    "(Tensor x, Tensor? bias, Tensor words, Tensor pairs, Tensor? order, Tensor? groups, SymInt bits, SymInt inputs, "
    "SymInt outputs, SymInt group_size, SymInt group_count, str? backend, bool transposed) -> Tensor"
)


def multiply(x: Tensor, bias: Tensor | None, packed: Packed, backend: str | None, transposed: bool = False) -> Tensor:
    """`x @ W.T + bias`, or `x @ W` if `transposed`: contiguous, and differentiable in x and the bias."""
    if not eager.unobserved(x, packed.words, packed.pairs, bias):
        return _dispatched(x, bias, *packed[:4], *packed.packing, backend, transposed)
    if (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
        return _apply_direct(x, bias, (packed, backend, transposed))
    return execute.multiply(x, bias, packed, backend, transposed)


def _dispatched(*args: Any) -> Tensor:
    if not eager.transformed():
        return quant_linear(*args)
    if torch.compiler.is_compiling():
        from warpwave.quant.opaque import transformed

        return transformed(*args)
    return Transformed.apply(*args)


def _unpack(rest: Sequence[Any]) -> tuple[Packed, str | None, bool]:
    words, pairs, order, groups, *sizes, backend, transposed = rest
    return Packed(words, pairs, order, groups, Packing(*sizes)), backend, transposed


@torch.library.custom_op("warpwave::quant_linear", mutates_args=(), schema=_SCHEMA)
def quant_linear(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return execute.multiply(x, bias, *_unpack(rest))


@quant_linear.register_fake
def _(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    packed, _backend, transposed = _unpack(rest)
    execute.validate(x, bias, packed, transposed)
    return x.new_empty(*x.shape[:-1], packed.packing.inputs if transposed else packed.packing.outputs)


@quant_linear.register_vmap
def _(info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    """The mapped axis joins the rows, unless the weights or the bias have it."""
    if in_dims[0] is not None and all(dim is None for dim in in_dims[1:]):
        return quant_linear(args[0].movedim(in_dims[0], 0), *args[1:]), 0
    if info.batch_size == 0:
        raise ValueError("vmap cannot map a QuantLinear's weights over an axis of size 0")
    return torch.stack([quant_linear(*one) for one in one_at_a_time(args, in_dims, info.batch_size)]), 0


def _bias_gradient(ctx: Any, grad: Tensor) -> Tensor | None:
    if not ctx.needs_input_grad[1]:
        return None
    return grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:6])
    ctx.save_for_forward(*inputs[2:6])
    ctx.constants, ctx.transposed = inputs[6:-1], inputs[-1]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rest = (*ctx.saved_tensors, *ctx.constants, not ctx.transposed)
    dx = _dispatched(grad, None, *rest) if ctx.needs_input_grad[0] else None
    return dx, _bias_gradient(ctx, grad), *(None,) * len(rest)


quant_linear.register_autograd(_gradients, setup_context=_save)


class Transformed(torch.autograd.Function):
    """The op under `torch.func`, whose `grad` does not see an op's own autograd formula."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return quant_linear(*args)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return _dispatched(*tangents[:2], *ctx.saved_tensors, *ctx.constants, ctx.transposed)


class _Direct(torch.autograd.Function):
    """The same gradient, for calls that skip the dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, rest: tuple[Packed, str | None, bool]) -> Tensor:
        ctx.rest = rest  # Not saved tensors: hooks that move those to the host would copy the model.
        return execute.multiply(x, bias, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (packed, backend, transposed), dx = ctx.rest, None
        if ctx.needs_input_grad[0] and eager.holds_its_values(grad):
            dx = multiply(grad, None, packed, backend, not transposed)
        elif ctx.needs_input_grad[0]:
            dx = _dispatched(grad, None, *packed[:4], *packed.packing, backend, not transposed)
        return dx, _bias_gradient(ctx, grad), None


# What Function.apply calls after its handling of torch.func, which `unobserved` has ruled out.
_apply_direct = cast(Any, super(torch.autograd.Function, _Direct)).apply
