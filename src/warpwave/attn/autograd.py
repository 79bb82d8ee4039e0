"""The gradient of attention, by whichever route a call's surroundings allow."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.compiler import is_compiling

from warpwave.attn import execute, ops
from warpwave.attn.checks import MaxLengths, check_values
from warpwave.attn.forms import FORMS
from warpwave.attn.ops import EXTRAS
from warpwave.attn.problem import NO_INDICES, Indices, Options
from warpwave.layers import eager
from warpwave.layers.eager import holds_its_values, unobserved


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Indices,
    extras: tuple[Tensor, ...],
    options: Options,
    max_lengths: MaxLengths,
    with_lse: bool,
) -> Any:
    """The output, or (out, lse); differentiable."""
    if unobserved(q, k, v) if indices is NO_INDICES and len(extras) == 0 else unobserved(q, k, v, *indices, *extras):
        if extras:
            extras = tuple([x.resolve_neg() for x in extras])
        problem, backend, needs_views = execute.prepare(q, k, v, indices, options, extras)
        if needs_views:
            return _through_views(q, k, v, indices, extras, options, max_lengths, with_lse)
        if indices is not NO_INDICES:
            check_values(problem, indices, max_lengths, q.device)
        if torch.is_grad_enabled() and (
            q.requires_grad or k.requires_grad or v.requires_grad or options.variant.gradients
        ):
            return _apply_direct(q, k, v, (backend, indices, options, with_lse), *extras)
        results = backend.forward(q, k, v, indices, extras, with_lse)
    elif options.layout in FORMS:
        return _through_views(q, k, v, indices, extras, options, max_lengths, with_lse)
    elif not eager.transformed():
        results = ops.forward(q, k, v, *ops.pack(indices, extras, options), *max_lengths)
    elif is_compiling():
        from warpwave.attn.opaque import transformed

        results = transformed(q, k, v, *ops.pack(indices, extras, options), *max_lengths)
    else:
        results = Transformed.apply(q, k, v, Constants(options, max_lengths), *indices, *extras)
    return results if with_lse else results[0]


def _through_views(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Indices,
    extras: tuple[Tensor, ...],
    options: Options,
    max_lengths: MaxLengths,
    with_lse: bool,
) -> Any:
    form = FORMS[options.layout]
    q, k, v, options = form.real(q), form.real(k), form.real(v), Options(form.layout, *options[1:])
    results = attend(q, k, v, indices, extras, options, max_lengths, with_lse)
    return (form.seen_output(results[0]), results[1]) if with_lse else form.seen_output(results)


@dataclasses.dataclass(frozen=True)
class Constants:
    """No tuple, which `torch.func` would take apart."""

    options: Options
    max_lengths: Sequence[int | None] = (None, None)


def _wanting(options: Options, needed: Sequence[bool]) -> Options:
    slots = tuple([slot for slot, wanted in enumerate(needed) if wanted])
    return options._replace(variant=options.variant._replace(gradients=slots))


def _by_slot(options: Options, count: int, grads: Sequence[Tensor]) -> list[Tensor | None]:
    found = dict(zip(options.variant.gradients, grads[3:], strict=True))
    return [found.get(slot) for slot in range(count)]


def _through_the_op(
    saved: Sequence[Any], dout: Tensor | None, dlse: Tensor | None, options: Options
) -> Sequence[Tensor]:
    """`saved` is q, k, v, out, lse, the indices and the extras."""
    tensors = (*saved[:5], torch.zeros_like(saved[3]) if dout is None else dout, dlse)
    # The ops are differentiable once. torch.func records every backward, which only this Function allows.
    run = _Gradients.apply if torch.is_grad_enabled() else _Gradients.forward
    return run(Constants(options), *tensors, *saved[5:])


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    indices, ctx.options, extras = ops.unpack(inputs[3:])
    # An empty list of numbers passes for a list of tensors, whose gradient must be a list too.
    ctx.no_gradients = [[] if isinstance(x, list) and not x else None for x in inputs[4 + EXTRAS :]]
    ctx.save_for_backward(*inputs[:3], *output, *indices, *extras)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[3 + EXTRAS] or ()
    options = _wanting(ctx.options, needed)
    grads = _through_the_op(ctx.saved_tensors, dout, dlse, options)
    return *grads[:3], *NO_INDICES, _by_slot(options, len(needed), grads), *ctx.no_gradients


ops.forward.register_autograd(_gradients, setup_context=_save)


class Transformed(torch.autograd.Function):
    """The ops under `torch.func`, whose `grad` does not see an op's own autograd formula."""

    generate_vmap_rule = True

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, constants: Constants, *rest: Any) -> tuple[Tensor, Tensor]:
        return ops.forward(q, k, v, *ops.pack(rest[:EXTRAS], rest[EXTRAS:], constants.options), *constants.max_lengths)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.options = inputs[3].options
        ctx.save_for_backward(*inputs[:3], *output, *inputs[4:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[4 + EXTRAS :]
        options = _wanting(ctx.options, needed)
        grads = _through_the_op(ctx.saved_tensors, dout, dlse, options)
        return *grads[:3], None, *NO_INDICES, *_by_slot(options, len(needed), grads)


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(constants: Constants, *tensors: Any) -> tuple[Tensor, ...]:
        settings = ops.pack(tensors[7 : 7 + EXTRAS], tensors[7 + EXTRAS :], constants.options)
        if is_compiling() or not any(x is not None and is_legacy_batchedtensor(x) for x in tensors[5:7]):
            return tuple(ops.backward(*tensors[:7], *settings))
        if settings[EXTRAS]:
            raise NotImplementedError(
                "is_grads_batched does not work with dropout, ALiBi, sinks, bias or captured tensors; "
                "use torch.func.vmap or torch.func.jacrev"
            )
        return ops.backward_without_extras(*tensors[:7], *settings[:EXTRAS], *settings[EXTRAS + 1 :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept, since there is no backward."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("warpwave.attention has no second derivative")


class _Direct(torch.autograd.Function):
    """The same gradient, for calls that skip the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[execute.Backend, Indices, Options, bool], *extras: Tensor
    ) -> Any:
        backend, indices, ctx.options, with_lse = rest
        out, lse = backend.forward(q, k, v, indices, extras, True)
        ctx.save_for_backward(q, k, v, out, lse, *(() if indices is NO_INDICES and not extras else (*indices, *extras)))
        if not with_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *rest = ctx.saved_tensors
        indices, extras, options = Indices(*rest[:EXTRAS]) if rest else NO_INDICES, rest[EXTRAS:], ctx.options
        if form := FORMS.get(options.layout):
            out, dout = (x if x is None else form.real_output(x, q, v) for x in (out, dout))
            q, k, v, options = form.real(q), form.real(k), form.real(v), options._replace(layout=form.layout)
        grads: Sequence[Tensor]
        if (
            dout is None
            or torch.is_grad_enabled()
            or not (unobserved(q, k, v) and holds_its_values(dout) and (dlse is None or holds_its_values(dlse)))
        ):
            grads = _through_the_op((q, k, v, out, lse, *indices, *extras), dout, dlse, options)
        else:  # Prepared anew: a saved-tensor hook may hand the tensors back with other strides.
            backend = execute.prepare(q, k, v, indices, ops.for_backward(options), extras).backend
            grads = backend.backward(q, k, v, out, lse, dout, dlse, indices, extras)
        if form:
            grads = (*map(form.seen, grads[:3]), *grads[3:])
        return (*grads[:3], None, *_by_slot(options, len(extras), grads)) if extras else (*grads, None)


# What Function.apply calls after its handling of torch.func, which `unobserved` has ruled out.
_apply_direct = cast(Any, super(torch.autograd.Function, _Direct)).apply
