"""Attention as PyTorch sees it: `torch.library` ops, their fake kernels, autograd and vmap."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _transforms_active
from torch._C import _is_tracing
from torch._C import _len_torch_dispatch_stack as _dispatch_modes
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from warpwave.attn import batching, execute
from warpwave.attn.checks import MaxLengths, check_values
from warpwave.attn.problem import NO_INDICES, Indices, Options

_INDICES = ", ".join(f"Tensor? {name}" for name in Indices._fields)
_OPTIONS = (
    "str layout, SymInt? left, SymInt? right, bool bottom_right, float? scale, bool deterministic, str? backend, "
    "SymInt q_offset, SymInt kv_offset"
)
_INDEX_COUNT, _OPTION_COUNT = len(Indices._fields), len(Options._fields)
_PLAIN = (Tensor, torch.nn.Parameter)


def attend(
    q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options, max_lengths: MaxLengths, with_lse: bool
) -> Any:
    """The output, or (out, lse); differentiable."""
    if _unobserved(q, k, v) and (indices is NO_INDICES or all(x is None or type(x) in _PLAIN for x in indices)):
        problem, backend = execute.prepare(q, k, v, indices, options)
        if indices is not NO_INDICES:
            check_values(problem, indices, max_lengths, q.device)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _apply_direct(q, k, v, (backend, indices, options, with_lse))
        results = backend.forward(q, k, v, indices, with_lse)
    elif not _transforms_active() and forward_ad._current_level < 0:
        results = forward(q, k, v, *indices, *options, *max_lengths)
    elif is_compiling():
        from warpwave.attn.opaque import transformed

        results = transformed(q, k, v, *indices, *options, *max_lengths)
    else:
        results = Transformed.apply(q, k, v, *indices, *options, *max_lengths)
    return results if with_lse else results[0]


def _unobserved(a: Tensor, b: Tensor, c: Tensor) -> bool:
    """Whether nothing traces or transforms the call, so that it may skip the dispatcher and its cost."""
    return (
        not is_compiling()
        and type(a) in _PLAIN
        and type(b) in _PLAIN
        and type(c) in _PLAIN
        and not (a.is_meta or _dispatch_modes() or _transforms_active() or _is_tracing())
        and forward_ad._current_level < 0  # Tangents must meet an autograd.Function, which refuses them.
    )


def _holds_its_values(grad: Tensor) -> bool:
    """Autograd also hands over tensors that look plain but are batched, or zero or negated by a flag alone."""
    return type(grad) is Tensor and torch._C._has_storage(grad) and not (grad._is_zerotensor() or grad.is_neg())


def _for_backward(options: Options) -> Options:
    """PyTorch's deterministic mode may have been turned on since the forward."""
    return options._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else options


def _unpack(rest: Sequence[Any]) -> tuple[Indices, Options]:
    return Indices(*rest[:_INDEX_COUNT]), Options(*rest[_INDEX_COUNT : _INDEX_COUNT + _OPTION_COUNT])


@torch.library.custom_op(
    "warpwave::attention_forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_INDICES}, {_OPTIONS}, SymInt? max_q, SymInt? max_kv) -> (Tensor, Tensor)",
)
def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    indices, options = _unpack(rest)
    problem, backend = execute.prepare(q, k, v, indices, options)
    check_values(problem, indices, rest[-2:], q.device)
    return backend.forward(q, k, v, indices, True)


@torch.library.custom_op(
    "warpwave::attention_backward",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"{_INDICES}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`out` and `lse` are plain inputs: given those of a whole row of keys, this is the gradient of a piece of it."""
    indices, options = _unpack(rest)
    backend = execute.prepare(q, k, v, indices, _for_backward(options)).backend
    return backend.backward(q, k, v, out, lse, dout, dlse, indices)


@forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    problem = execute.describe(q, k, v, *_unpack(rest))
    return q.new_empty(problem.laid_out(problem.out)), q.new_empty(problem.lse_shape, dtype=torch.float32)


@backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@forward.register_vmap
def _(info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    return batching.mapped(forward, info.batch_size, in_dims, args, inputs="xxx", outputs="xr")


@backward.register_vmap
def _(info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    return batching.mapped(backward, info.batch_size, in_dims, args, inputs="xxxxrxr", outputs="xxx")


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    indices, ctx.options = _unpack(inputs[3:])
    ctx.save_for_backward(*inputs[:3], *output, *indices)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *indices = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    # The ops are differentiable once. torch.func records every backward, which only this Function allows.
    run = _Gradients.apply if torch.is_grad_enabled() else backward
    return *run(q, k, v, out, lse, dout, dlse, *indices, *ctx.options), *(None,) * (_INDEX_COUNT + _OPTION_COUNT + 2)


forward.register_autograd(_gradients, setup_context=_save)


class Transformed(torch.autograd.Function):
    """The ops under `torch.func`, whose `grad` does not see an op's own autograd formula."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        return forward(*args)


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return backward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept, since there is no backward."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("warpwave.attention has no second derivative")


class _Direct(torch.autograd.Function):
    """The same gradient, for calls that skip the dispatcher."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[execute.Backend, Indices, Options, bool]) -> Any:
        backend, indices, ctx.options, with_lse = rest
        out, lse = backend.forward(q, k, v, indices, True)
        ctx.save_for_backward(q, k, v, out, lse, *(() if indices is NO_INDICES else indices))
        if not with_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *saved = ctx.saved_tensors
        indices = Indices(*saved) if saved else NO_INDICES
        dout = torch.zeros_like(out) if dout is None else dout
        tensors = (q, k, v, out, lse, dout, dlse)
        if torch.is_grad_enabled():
            return *_Gradients.apply(*tensors, *indices, *ctx.options), None
        if not (_unobserved(q, k, v) and _holds_its_values(dout) and (dlse is None or _holds_its_values(dlse))):
            return *backward(*tensors, *indices, *ctx.options), None
        # Prepared anew: a saved-tensor hook may hand the tensors back with other strides.
        return *execute.prepare(q, k, v, indices, _for_backward(ctx.options)).backend.backward(*tensors, indices), None


# What Function.apply calls after its handling of torch.func, which `_unobserved` has ruled out.
_apply_direct = cast(Any, super(torch.autograd.Function, _Direct)).apply
