"""Attention's `torch.library` ops, with their fake kernels and vmap rules. `autograd` differentiates them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import batching, execute
from warpwave.attn.checks import check_values
from warpwave.attn.problem import Indices, Options
from warpwave.attn.variant import PLAIN, Variant

VARIED = (
    "Tensor[] extras, "
    "str layout, SymInt? left, SymInt? right, bool bottom_right, float? scale, bool deterministic, str? backend, "
    "SymInt q_offset, SymInt kv_offset, str names, float dropout, float? softcap, "
    "str? score_mod, SymInt[] score_ints, float[] score_floats, str? mask, SymInt[] mask_ints, float[] mask_floats, "
    "SymInt[] mask_shape, SymInt[] max_lengths, int[] gradients"
)
"""The schema of the extras and the `Options`."""
_SETTINGS = ", ".join(f"Tensor? {name}" for name in Indices._fields) + ", " + VARIED
EXTRAS = len(Indices._fields)
"""Where the extras lie among the settings."""
_VARIANT = EXTRAS + len(Options._fields) - 1
_INFERENCE = " inference"  # Exported programs hold the ops' schemas, so this option travels as the end of `names`.


def pack(indices: Sequence[Tensor | None], extras: Sequence[Tensor], options: Options) -> tuple[Any, ...]:
    """The settings: what both ops take after their own tensors."""
    names = options.variant.names + _INFERENCE if options.inference else options.variant.names
    fields = [list(x) if isinstance(x, tuple) else x for x in options.variant[1:]]
    return (*indices, list(extras), *options[:-2], names, *fields)


def unpack(settings: Sequence[Any]) -> tuple[Indices, Options, tuple[Tensor, ...]]:
    names, *fields = settings[_VARIANT : _VARIANT + len(Variant._fields)]
    variant = Variant._make([names.removesuffix(_INFERENCE), *(tuple(x) if isinstance(x, list) else x for x in fields)])
    options = Options._make((*settings[EXTRAS + 1 : _VARIANT], names.endswith(_INFERENCE), variant))
    return Indices(*settings[:EXTRAS]), options, tuple(settings[EXTRAS])


def for_backward(options: Options) -> Options:
    """PyTorch's deterministic mode may have been turned on since the forward."""
    if options.inference:  # Under vmap a tensor may not show that it wants a gradient.
        options = options._replace(inference=False)
    return options._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else options


@torch.library.custom_op(
    "warpwave::attention_forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}, SymInt? max_q, SymInt? max_kv) -> (Tensor, Tensor)",
)
def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    indices, options, extras = unpack(rest)
    problem, backend, _ = execute.prepare(q, k, v, indices, options, extras)
    check_values(problem, indices, rest[-2:], q.device)
    return backend.forward(q, k, v, indices, extras, True)


@torch.library.custom_op(
    "warpwave::attention_backward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"{_SETTINGS}) -> Tensor[]",
)
def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *rest: Any
) -> list[Tensor]:
    """`out` and `lse` are plain inputs: given those of a whole row of keys, this is the gradient of a piece of it."""
    indices, options, extras = unpack(rest)
    backend = execute.prepare(q, k, v, indices, for_backward(options), extras).backend
    return list(backend.backward(q, k, v, out, lse, dout, dlse, indices, extras))


@torch.library.custom_op(
    "warpwave::attention_backward_without_extras",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"{_SETTINGS.replace('Tensor[] extras, ', '')}) -> (Tensor, Tensor, Tensor)",
)
def backward_without_extras(*args: Any) -> tuple[Tensor, ...]:
    """For `is_grads_batched`, whose loop over an op takes no list of tensors."""
    return tuple(backward(*args[: 7 + EXTRAS], [], *args[7 + EXTRAS :]))


@forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    problem = execute.describe(q, k, v, *unpack(rest))
    return q.new_empty(problem.laid_out(problem.out)), q.new_empty(problem.lse_shape, dtype=torch.float32)


@backward.register_fake
def _(*args: Any) -> list[Tensor]:
    _, options, extras = unpack(args[7:])
    return [x.new_empty(x.shape) for x in (*args[:3], *(extras[slot] for slot in options.variant.gradients))]


@forward.register_vmap
def _(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    varied = unpack(args[3:])[1].variant != PLAIN
    results, axes = batching.mapped(forward, info.batch_size, in_dims, args, "xxx", "xr", varied)
    return tuple(results), tuple(axes)


@backward.register_vmap
def _(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    varied = unpack(args[7:])[1].variant != PLAIN
    return batching.mapped(backward, info.batch_size, in_dims, args, "xxxxrxr", "xxx", varied)
