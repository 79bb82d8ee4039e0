"""A call in its one form, and the problem that it poses to the planner."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from warpwave.attn import variant
from warpwave.attn.problem import Indices, Options, Problem, validate
from warpwave.runtime import backends
from warpwave.runtime.launch import contiguous_strides
from warpwave.runtime.target import Target


class Inputs(NamedTuple):
    """Each has the batch as its first axis, which for `bias` and `mask` may be 1. With starts, rows are packed."""

    q: Array
    k: Array
    v: Array
    bias: Any = None
    mask: Any = None
    q_lengths: Any = None
    kv_lengths: Any = None
    q_starts: Any = None
    kv_starts: Any = None


class Setting(NamedTuple):
    left: int | None
    right: int | None
    scale: float | None
    deterministic: bool
    implementation: str | None
    best_allowed: str | None
    target: Target
    trains_bias: bool = False


class Posed(NamedTuple):
    """In the terms of `attn`. Packed rows are laid end to end, as "thd"."""

    problem: Problem
    qkv: tuple[Array, Array, Array]
    indices: Indices
    extras: tuple[Array, ...]


def pose(setting: Setting, inputs: Inputs) -> Posed:
    q, k, v = inputs[:3]
    packed, indices = inputs.q_starts is not None, Indices(q_lengths=inputs.q_lengths, kv_lengths=inputs.kv_lengths)
    if packed:
        queries = _end_to_end(inputs.q_lengths, inputs.q_starts, q.shape[1])
        indices = Indices(None, *queries, None, *_end_to_end(inputs.kv_lengths, inputs.kv_starts, k.shape[1]))
        q, k, v = (x.reshape(len(x) * x.shape[1], *x.shape[2:]) for x in (q, k, v))
    named = {name: x for name, x in (("bias", inputs.bias), ("mask", inputs.mask)) if x is not None}
    options = Options(
        layout="thd" if packed else "bshd",
        left=setting.left,
        right=setting.right,
        bottom_right=False,
        scale=setting.scale,
        deterministic=setting.deterministic,
        backend=setting.implementation if setting.implementation in backends.BACKENDS else None,
        variant=variant.Variant(" ".join(named), gradients=(0,) if setting.trains_bias else ()),
    )
    extras, described = tuple(named.values()), Indices(*(x if x is None else _described(x) for x in indices))
    problem = validate(_described(q), _described(k), _described(v), described, options, tuple(map(_described, extras)))
    return Posed(problem, (q, k, v), indices, extras)


def _end_to_end(lengths: Array, starts: Array, rows: int) -> tuple[Array, Array]:
    """No segment reaches past its own batch row."""
    inside = jnp.clip(starts, 0, rows)
    lengths = jnp.where(starts < 0, 0, jnp.clip(lengths, 0, rows - inside))
    return lengths.ravel(), (inside + rows * jnp.arange(len(starts), dtype=jnp.int32)[:, None]).ravel()


def _described(x: Array) -> variant.Array:
    return variant.Array(x.shape, contiguous_strides(x.shape), x.dtype.name, "jax")
