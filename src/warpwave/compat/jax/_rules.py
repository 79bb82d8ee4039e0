"""Attention under JAX's transformations: `jit`, `grad`, `vmap` and `shard_map`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from warpwave.compat.jax import _execute
from warpwave.compat.jax._call import Inputs, Setting
from warpwave.compat.jax._sharding import shard_by_shard, varying_alike


@partial(jax.jit, static_argnums=0)
def attend(setting: Setting, inputs: Inputs) -> tuple[Array, Array]:
    """The output, and the LSE as (batch, heads, length). The LSE's gradient is dropped."""
    return shard_by_shard(lambda own: _attend(setting, varying_alike(own)), inputs)


def _forward(setting: Setting, inputs: Inputs) -> tuple[Array, Array]:
    forward = custom_vmap(partial(_execute.forward, setting))

    @forward.def_vmap
    def mapped(size: int, batched: Any, inputs: Inputs) -> Any:
        batch = inputs.q.shape[batched[0].q]
        results = _forward(setting, _folded_inputs(inputs, batched[0], size, batch, shared_bias=True))
        return tuple(_unfolded(x, size, batch) for x in results), (True, True)

    return forward(inputs)


def _backward(setting: Setting, inputs: Inputs, *results: Array) -> tuple[Array, ...]:
    """From out, the LSE and dout to dq, dk, dv, and the bias's gradient if it is trained."""
    backward = custom_vmap(partial(_execute.backward, setting))

    @backward.def_vmap
    def mapped(size: int, batched: Any, inputs: Inputs, *results: Array) -> Any:
        batch = inputs.q.shape[batched[0].q]
        folded = _folded_inputs(inputs, batched[0], size, batch, shared_bias=not setting.trains_bias)
        others = (_folded(x, is_batched, size, batch) for x, is_batched in zip(results, batched[1:], strict=True))
        grads = [_unfolded(x, size, batch) for x in _backward(setting, folded, *others)]
        if setting.trains_bias and inputs.bias.shape[batched[0].bias] == 1:
            grads[3] = grads[3].sum(1, keepdims=True)
        return tuple(grads), (True,) * len(grads)

    return backward(inputs, *results)


def _folded_inputs(inputs: Inputs, batched: Inputs, size: int, batch: int, shared_bias: bool) -> Inputs:
    """The mapped axis joins the batch. A mask or a bias that all rows share is not repeated."""
    shareable = ("mask", "bias") if shared_bias else ("mask",)
    return Inputs(
        *(
            x if x is None or (name in shareable and not mapped and len(x) == 1) else _folded(x, mapped, size, batch)
            for name, x, mapped in zip(Inputs._fields, inputs, batched, strict=True)
        )
    )


def _folded(x: Array, mapped: Any, size: int, batch: int) -> Array:
    rest = x.shape[1 + mapped :]
    return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)


def _unfolded(x: Array, size: int, batch: int) -> Array:
    return x.reshape(size, batch, *x.shape[1:])


def _record(setting: Setting, given: Any) -> Any:
    inputs = Inputs(*(x if x is None else x.value for x in given))
    results = _forward(setting, inputs)
    # The flag is the width of an empty array. It cannot be in the tree's shape: of a cached trace, JAX remembers only
    # the last tree, whichever inputs that was made for.
    trains_bias = given.bias is not None and given.bias.perturbed
    return results, (inputs, results, jnp.zeros((0, int(trains_bias)), bool))


def _differentiate(setting: Setting, kept: Any, grads: Any) -> tuple[Inputs]:
    inputs, results, flag = kept
    dout = jnp.zeros_like(results[0]) if isinstance(grads[0], SymbolicZero) else grads[0]
    return (Inputs(*_backward(setting._replace(trains_bias=bool(flag.shape[1])), inputs, *results, dout)),)


_attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend.defvjp(_record, _differentiate, symbolic_zeros=True)
