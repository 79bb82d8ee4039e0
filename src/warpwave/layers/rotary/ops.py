"""The rotation as PyTorch sees it: one `torch.library` op, its fake kernel, autograd and vmap."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from warpwave.layers import eager
from warpwave.layers.mapping import one_at_a_time
from warpwave.layers.rotary import execute
from warpwave.layers.rotary.problem import NO_EXTENTS, Extents, Setting, check_constant

_SCHEMA = (
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? q_cu_seqlens, Tensor? q_lengths, Tensor? q_starts, "
    "Tensor? kv_cu_seqlens, Tensor? kv_lengths, Tensor? kv_starts, str layout, bool interleaved, bool bottom_right, "
    "SymInt q_offset, SymInt kv_offset, str? backend, bool transposed) -> (Tensor, Tensor)"
)
_EXTENT_COUNT = len(NO_EXTENTS)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, extents: Extents, setting: Setting) -> tuple[Tensor, Tensor]:
    """q and k with each pair of channels turned by the angle of its position: contiguous, and differentiable.

    `cos` and `sin` are (positions, pairs). A negative position turns the other way. Padding is never read, and is 0
    in the results. A position past the tables raises if the host may know of it, and otherwise gives NaN.
    """
    if torch.is_grad_enabled():
        check_constant(cos.requires_grad, sin.requires_grad)
    if not eager.unobserved(q, k, cos, sin, *extents):
        return _dispatched(q, k, cos, sin, *extents, *setting)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        return _apply_direct(q, k, (cos, sin, extents, setting))
    return execute.rotate(q, k, cos, sin, extents, setting)


def _dispatched(*args: Any) -> tuple[Tensor, Tensor]:
    if not eager.transformed():
        return rotary(*args)
    if torch.compiler.is_compiling():
        from warpwave.layers.rotary.opaque import transformed

        return transformed(*args)
    return Transformed.apply(*args)


def _unpack(rest: Sequence[Any]) -> tuple[Extents, Setting]:
    extents = tuple(rest[:_EXTENT_COUNT])
    return NO_EXTENTS if all(x is None for x in extents) else extents, Setting(*rest[_EXTENT_COUNT:])


@torch.library.custom_op("warpwave::rotary", mutates_args=(), schema=_SCHEMA)
def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return execute.rotate(q, k, cos, sin, *_unpack(rest))


@rotary.register_fake
def _(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    execute.validate(q, k, cos, sin, *_unpack(rest))
    return q.new_empty(q.shape), k.new_empty(k.shape)


@rotary.register_vmap
def _(info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The mapped axis joins the heads, unless the tables or the sequences have it: heads cannot differ in those."""
    size = info.batch_size
    if size == 0:
        raise ValueError("vmap cannot map a rotation over an axis of size 0")
    if any(dim is not None for dim in in_dims[2:]):
        results = [rotary(*one) for one in one_at_a_time(args, in_dims, size)]
        return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)
    axis, dims = _unpack(args[4:])[1].layout.index("h"), in_dims[:2]
    folded = (
        x if dim is None else x.movedim(dim, axis).flatten(axis, axis + 1)
        for x, dim in zip(args[:2], dims, strict=True)
    )
    turned = zip(rotary(*folded, *args[2:]), dims, strict=True)
    unfolded = tuple(x if dim is None else x.unflatten(axis, (size, -1)) for x, dim in turned)
    return unfolded, tuple(None if dim is None else axis for dim in dims)


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    check_constant(*ctx.needs_input_grad[2:4])  # Under vmap a tensor does not tell whether it requires gradients.
    extents, ctx.setting = _unpack(inputs[4:])
    ctx.save_for_backward(*inputs[2:4], *extents)


def _transposed(setting: Setting) -> Setting:
    return Setting(*setting[:-1], not setting.transposed)


def _gradients(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    rest = (*ctx.saved_tensors, *_transposed(ctx.setting))
    return *_dispatched(dq, dk, *rest), *(None,) * len(rest)


rotary.register_autograd(_gradients, setup_context=_save)


class Transformed(torch.autograd.Function):
    """The op under `torch.func`, whose `grad` does not see an op's own autograd formula."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        return rotary(*args)


class _Direct(torch.autograd.Function):
    """The same gradient, for calls that skip the dispatcher."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, rest: tuple[Tensor, Tensor, Extents, Setting]) -> tuple[Tensor, Tensor]:
        cos, sin, extents, ctx.setting = rest
        ctx.save_for_backward(cos, sin, *(() if extents is NO_EXTENTS else extents))
        return execute.rotate(q, k, *rest)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *saved = ctx.saved_tensors
        extents, setting = tuple(saved) or NO_EXTENTS, _transposed(ctx.setting)
        if eager.holds_its_values(dq) and eager.holds_its_values(dk):
            return *rotate(dq, dk, cos, sin, extents, setting), None
        return *_dispatched(dq, dk, cos, sin, *extents, *setting), None


# What Function.apply calls after its handling of torch.func, which `unobserved` has ruled out.
_apply_direct = cast(Any, super(torch.autograd.Function, _Direct)).apply
