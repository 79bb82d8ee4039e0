"""Inputs for JAX, and the comparison with its own attention in float32, on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from warpwave.compat.jax import dot_product_attention


def noise(seed, *shape, dtype=jnp.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def dtype_for(backend):
    return jnp.bfloat16 if backend == "hopper" else jnp.float32


def operands(dtype, *leading, queries=40, keys=70, heads=4, kv_heads=2, dim=64):
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, dim)
    return [noise(seed, *leading, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def with_gradients(function, *inputs):
    def both(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, *pull(jnp.asarray(noise(9, *out.shape, dtype=jnp.bfloat16), out.dtype))

    return [np.asarray(x) for x in jax.jit(both)(*inputs)]


def assert_matches(ours, theirs, *inputs):
    """The contract, for the output and every gradient. In 16 bits the yardstick is JAX's own error."""
    got = with_gradients(ours, *inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        exact = with_gradients(theirs, *(x.astype(np.float32) for x in inputs))
        stock = exact if inputs[0].dtype == np.float32 else with_gradients(theirs, *inputs)
    for index, (x, right, own) in enumerate(zip(got, exact, stock, strict=True)):
        assert (x.shape, x.dtype) == (own.shape, own.dtype), index
        allowed = 2e-5 * abs(right).max()
        if inputs[0].dtype != np.float32:
            allowed = (3 if index else 2) * abs(own - right).max() + jnp.finfo(inputs[0].dtype).eps * abs(right).max()
        assert abs(x - right).max() <= allowed, index


def pair(backend, **options):
    return partial(dot_product_attention, implementation=backend, **options), partial(
        jax.nn.dot_product_attention, **options
    )
