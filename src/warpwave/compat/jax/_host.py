"""The reference backend, which is PyTorch on the host, behind a callback. It is what a CPU runs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from warpwave.attn.plan import Plan
from warpwave.compat.jax._call import Posed
from warpwave.compat.jax._manual import varying_alike


def forward(posed: Posed, plan: Plan) -> Sequence[Array]:
    problem = posed.problem
    out, lse = problem.laid_out(problem.out), problem.lse_shape
    if problem.empty:
        return varying_alike((jnp.zeros(out, problem.dtype), jnp.full(lse, -jnp.inf, jnp.float32)), posed.qkv)
    shapes = ShapeDtypeStruct(out, problem.dtype), ShapeDtypeStruct(lse, jnp.float32)
    return in_torch(lambda *args: _reference(posed).forward(*args, True), shapes, *posed.qkv, *_rest(posed))


def backward(posed: Posed, plan: Plan, out: Array, lse: Array, dout: Array) -> Sequence[Array]:
    trained = (*posed.qkv, *(posed.extras[slot] for slot in posed.problem.variant.gradients))
    if posed.problem.empty:
        return [jnp.zeros_like(x) for x in trained]
    shapes = [ShapeDtypeStruct(x.shape, x.dtype) for x in trained]
    given = (*posed.qkv, out, lse, dout, None, *_rest(posed))
    return in_torch(lambda *args: _reference(posed).backward(*args), shapes, *given)


def _rest(posed: Posed) -> tuple[Any, ...]:
    """The kernels clamp a length to its rows, as JAX's own attention in effect does."""
    indices, problem = posed.indices, posed.problem
    if indices.q_lengths is not None:
        q_lengths, kv_lengths = indices.q_lengths.clip(0, problem.q.row), indices.kv_lengths.clip(0, problem.k.row)
        indices = indices._replace(q_lengths=q_lengths, kv_lengths=kv_lengths)
    return indices, posed.extras


def _reference(posed: Posed) -> Any:
    from warpwave.attn.reference import Reference

    return Reference(posed.problem)


def in_torch(function: Callable[..., Sequence[Any]], shapes: Sequence[ShapeDtypeStruct], *args: Any) -> Sequence[Array]:
    """Call a function of CPU tensors, which are copies of the arrays in `args`."""

    def callback(*arrays: Any) -> list[np.ndarray]:
        import torch

        def tensor(x: Any) -> torch.Tensor:  # By its bytes, since NumPy has no bfloat16 of its own.
            raw = torch.from_numpy(np.array(x, order="C").reshape(-1).view(np.uint8))
            return raw.view(getattr(torch, x.dtype.name)).view(x.shape)

        results = function(*jax.tree.map(tensor, arrays))
        raw = (x.contiguous().view(-1).view(torch.uint8).numpy() for x in results)
        return [x.view(shape.dtype).reshape(shape.shape) for x, shape in zip(raw, shapes, strict=True)]

    return varying_alike(jax.pure_callback(callback, list(shapes), *args), args)
